"""Bases that expand one number into several columns. Both match R's."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.plan import Plan, View, summarise
from steelyard.summaries.moments import Moments
from steelyard.summaries.quantiles import quantiles

MOST_DEGREE = 20
MOST_SPLINE_COLUMNS = 200

Weighted = View[tuple[Floats, Floats]]


def floats(values: Iterable[Any]) -> tuple[float, ...]:
    return tuple(map(float, values))


@dataclass(frozen=True)
class Polynomial:
    """Powers, or polynomials orthonormal over the training rows, from their three-term recurrence."""

    degree: int
    raw: bool = False
    centres: tuple[float, ...] = ()
    norms: tuple[float, ...] = ()

    function: ClassVar[str] = "poly"

    @property
    def width(self) -> int:
        return self.degree

    def columns(self, x: Floats) -> list[Floats]:
        if self.raw:
            return [x**power for power in range(1, self.degree + 1)]
        return self._orthonormal(x)[1:]

    def _orthonormal(self, x: Floats) -> list[Floats]:
        """From degree zero, as far as the norms are known."""
        found = [np.full_like(x, 1 / self.norms[0])]
        for norm in self.norms[1:]:
            found.append(self._next(x, found) / norm)
        return found

    def _next(self, x: Floats, found: list[Floats]) -> Floats:
        degree = len(found) - 1
        product = (x - self.centres[degree]) * found[-1]
        return product - self.norms[degree] * found[-2] if degree else product

    def learn(self, name: str, view: Weighted, moments: Moments) -> Plan[Polynomial]:
        learned = replace(self, centres=(moments.mean,), norms=(moments.weight**0.5,))
        spread = (moments.squares / moments.weight) ** 0.5
        while not self.raw and len(learned.norms) <= self.degree:
            # The next polynomial's square, used as a weight, has the next norm and centre as moments.
            squared = replace(view, prepare=partial(learned._reweighted, view))
            found = yield from summarise(squared, Moments, f"Learning {name}")
            if found.weight**0.5 <= 1e-7 * spread:
                raise SteelyardError(f"{quoted(name)} needs more than {self.degree} distinct values. Lower its degree.")
            learned = replace(
                learned, centres=(*learned.centres, found.mean), norms=(*learned.norms, found.weight**0.5)
            )
        return learned

    def restored(self, saved: dict[str, Any]) -> Polynomial:
        return replace(self, centres=floats(saved["centres"]), norms=floats(saved["norms"]))

    def _reweighted(self, view: Weighted, frame: pl.DataFrame) -> tuple[Floats, Floats]:
        x, weights = view.prepare(frame)
        return x, weights * self._next(x, self._orthonormal(x)) ** 2


@dataclass(frozen=True)
class Spline:
    """B-splines. Beyond the bounds, the outermost polynomial pieces continue."""

    degree: int
    width: int
    intercept: bool = False
    knots: tuple[float, ...] | None = None
    lower: float | None = None
    upper: float | None = None

    function: ClassVar[str] = "bs"

    def columns(self, x: Floats) -> list[Floats]:
        order = self.degree + 1
        inner = np.array(self.knots, float)
        knots = np.concatenate([np.full(order, self.lower), inner, np.full(order, self.upper)])
        # Tied knots at a bound leave empty intervals, in which no row may be placed.
        first, last = np.searchsorted(inner, knots[0], "right"), np.searchsorted(inner, knots[-1], "left")
        interval = np.clip(np.searchsorted(inner, x, "right"), first, last)
        # The Cox-de Boor recurrence, on the splines that are not zero at each row.
        active = [np.ones_like(x)]
        for degree in range(1, order):
            carried = np.zeros_like(x)
            for place in range(degree):
                left, right = knots[interval + order + place - degree], knots[interval + order + place]
                scaled = active[place] / (right - left)
                active[place], carried = carried + (right - x) * scaled, (x - left) * scaled
            active.append(carried)
        basis = np.zeros((len(inner) + order, len(x)))
        for place, values in enumerate(active):
            basis[interval + place, np.arange(len(x))] = values
        basis[:, ~np.isfinite(x)] = np.nan
        return list(basis if self.intercept else basis[1:])

    def learn(self, name: str, view: Weighted, moments: Moments) -> Plan[Spline]:
        lower = moments.least if self.lower is None else self.lower
        upper = moments.greatest if self.upper is None else self.upper
        knots = self.knots
        if knots is None:
            shares = np.linspace(0, 1, self.width - self.degree - self.intercept + 2)[1:-1]
            knots = tuple((yield from quantiles(view, shares.tolist())))
        if lower >= upper or not all(lower <= knot <= upper for knot in knots):
            raise SteelyardError(
                f"{quoted(name)} needs its knots between two different bounds, which are {lower:g} and {upper:g}."
            )
        return replace(self, knots=knots, lower=lower, upper=upper)

    def restored(self, saved: dict[str, Any]) -> Spline:
        return replace(self, knots=floats(saved["knots"]), lower=float(saved["lower"]), upper=float(saved["upper"]))
