"""`sy.Huber`: Newton's method on the coefficients and the scale together, in which Huber's loss is convex."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from numbers import Real
from typing import ClassVar, Self

import numpy as np

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.plan import Plan, summarise, together
from steelyard.contracts.source import Source, Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.rows import Roles, Rows, parse_roles
from steelyard.design.weights import product, total, weighted
from steelyard.kernels.matrix import Layout
from steelyard.models.contract import Capabilities, Gatherer, Scores, Solution
from steelyard.models.glm.families import Gaussian
from steelyard.models.glm.recipe import GLMRecipe
from steelyard.models.robust.fitting import CAPABILITIES, Fitting, unconverged
from steelyard.models.robust.nearby import residuals
from steelyard.solvers.factorisation import Factorisation
from steelyard.solvers.newton import NotConverged, minimise
from steelyard.summaries.gram import Gram

_TOLERANCE, _CHEAP_TOLERANCE, _CHEAP_ROWS = 1e-5, 1e-9, 200_000
_LEAST_DAMPING = 1e-6
_COLLAPSED = 1e-7
# With more columns the intercept rests on few rows, and the scale's error is nothing beside its own.
_MOST_CORRECTED = 2000


@dataclass(frozen=True)
class Huber:
    """Regression in which a residual counts only up to `threshold` scales, so that outliers in y have little sway.

    The scale is estimated along with the coefficients, by Huber's proposal 2. See Huber (1981), *Robust Statistics*.

    Args:
        formula: As for `sy.GLM`.
        threshold: The default keeps 95% of the efficiency of least squares where the errors are normal.
        offset: An expression that is added to the fit.

    >>> import steelyard as sy
    >>> fit = sy.fit(sy.Huber("y ~ x1"), sy.simulate("linear", rows=5000, columns=1))
    >>> round(fit.statistics["scale"], 1)
    1.0
    """

    formula: str
    _: KW_ONLY
    threshold: float = 1.345
    offset: str | None = None

    capabilities: ClassVar[Capabilities] = CAPABILITIES

    def __post_init__(self) -> None:
        if not isinstance(self.threshold, Real) or not 0.1 <= self.threshold <= 100:
            raise SteelyardError(f"threshold must be from 0.1 to 100, not {quoted(self.threshold)}.")

    def recipe(self, source: Source, roles: Roles) -> _Recipe:
        roles = {**parse_roles({"offset": self.offset}, source), **roles}
        return _Recipe.parse(self, Gaussian("identity"), source, roles, threshold=float(self.threshold))


@dataclass(frozen=True, eq=False)
class _At:
    coefficients: Floats
    scale: float
    threshold: float
    damping: float
    """The share of the weight of reweighted least squares that an outlier keeps, so that no direction is flat."""

    def terms(self, rows: Rows) -> tuple[Floats, Floats, Floats]:
        """Residuals in scales; those cut off at the threshold; and the slope of the one in the other."""
        ratios = residuals(rows, self.coefficients) / self.scale
        cut = np.clip(ratios, -self.threshold, self.threshold)
        return ratios, cut, np.where(cut == ratios, 1.0, self.damping * cut / ratios)

    def scores(self, rows: Rows) -> Scores:
        (_, cut, slopes), each = self.terms(rows), rows.weights.each
        return Scores(rows.x, weighted(cut * self.scale, each), weighted(slopes, each), rows.weights, rows.units)


class _Sums:
    def __init__(self, layout: Layout, at: _At) -> None:
        self._at = at
        self.gram, self.downhill, self.cross = Gram(layout), np.zeros(layout.width), np.zeros(layout.width)
        self.loss = self.squares = self.inner_squares = 0.0

    def update(self, rows: Rows) -> None:
        (ratios, cut, slopes), weights = self._at.terms(rows), rows.weights.all
        inner = cut * (cut == ratios)
        self.gram.update((rows.x, weighted(slopes, weights)))
        self.downhill += rows.x.transposed_times(weighted(cut, weights))
        self.cross += rows.x.transposed_times(weighted(inner, weights))
        self.loss += total(cut * (ratios - cut / 2), weights)
        self.squares += total(cut * cut, weights)
        self.inner_squares += total(inner * inner, weights)

    def merge(self, other: Self) -> None:
        self.gram.merge(other.gram)
        for name in ("downhill", "cross", "loss", "squares", "inner_squares"):
            setattr(self, name, getattr(self, name) + getattr(other, name))


@dataclass(frozen=True, eq=False)
class _Point:
    """Steps are in units of the scale."""

    at: _At
    sums: _Sums
    factors: Factorisation
    value: float
    step: Floats
    growth: float
    change: float
    rate: float = 1.0

    @property
    def slack(self) -> float:
        return 1e-13 * self.value

    @property
    def conclusive(self) -> bool:
        return self.at.damping == _LEAST_DAMPING

    def moved(self, fraction: float, damping: float) -> _At:
        at, fraction = self.at, fraction * min(1.0, 0.75 / max(-self.growth, self.growth / 10, 1e-300))
        scale = at.scale * (1 + fraction * self.growth)
        return _At(at.coefficients + fraction * at.scale * self.step, scale, at.threshold, damping)


class _ScaleError:
    """Under skewed errors, the scale's own error passes into the coefficients. This is what it adds to the meat."""

    def __init__(self, point: _Point, mean_square: float) -> None:
        self._at, self._mean_square = point.at, mean_square
        self._cross, self._follow = point.sums.cross, point.factors.solve(point.sums.cross)
        self._bend = point.sums.inner_squares - self._cross @ self._follow
        self.products, self.squares = np.zeros(len(self._cross)), 0.0

    def update(self, rows: Rows) -> None:
        cut, weights = self._at.terms(rows)[1], product(rows.weights.all, rows.weights.each)
        passed = (cut * rows.x.times(self._follow) - (cut * cut - self._mean_square) / 2) / self._bend
        self.products += rows.x.transposed_times(weighted(passed * cut, weights))
        self.squares += total(passed * passed, weights)

    def merge(self, other: Self) -> None:
        self.products += other.products
        self.squares += other.squares

    def meat(self) -> Floats:
        half = np.outer(self._cross, self.products + self.squares / 2 * self._cross) * self._at.scale**2
        return half + half.T


@dataclass(frozen=True)
class _Recipe(GLMRecipe):
    threshold: float

    def plan(self, table: Table, gatherer: Gatherer, workspace: Workspace, seed: int) -> Plan[Solution]:
        fitting = yield from Fitting.begun(self, table, gatherer, workspace, seed)
        census, rank, view = fitting.search.census, fitting.squares.rank, fitting.search.encoder.view
        k, tail = self.threshold, math.erfc(self.threshold / math.sqrt(2))
        at_normal = 1 - tail + k * k * tail - 2 * k * math.exp(-k * k / 2) / math.sqrt(2 * math.pi)
        mean_square = at_normal * (1 - rank / census.rows)
        point = yield from self._search(fitting, mean_square * census.weight)
        final = point.moved(1.0, _LEAST_DAMPING)
        fitting.coefficients = final.coefficients
        dispersion = final.scale**2 * at_normal * census.weight / point.sums.gram.diagonal[0]
        finishing = fitting.solution(
            f"Huber regression (threshold {k:g})",
            point.factors,
            point.at.scores,
            dispersion * census.rows / census.population,
            statistics={"scale": final.scale, "df_resid": census.rows - rank},
        )
        if len(final.coefficients) > _MOST_CORRECTED:
            return (yield from finishing)
        solution, error = yield from together(
            [finishing, summarise(view, partial(_ScaleError, point, mean_square), "")]
        )
        return replace(solution, extra_meat=error.meat())

    def _search(self, fitting: Fitting, wanted_squares: float) -> Plan[_Point]:
        search, layout = fitting.search, fitting.squares.gram.layout
        typical = (yield from fitting.start(0.5))[2]

        def evaluate(at: _At) -> Plan[_Point]:
            if not at.scale > _COLLAPSED * typical or not wanted_squares:
                raise SteelyardError(
                    "Most outcomes can be fitted exactly, so the scale of the errors is zero. Use sy.Quantile."
                )
            sums = yield from summarise(search.encoder.view, partial(_Sums, layout, at), "Fitting")
            factors = Factorisation(sums.gram, search.active)
            step, follow = factors.solve(sums.downhill), factors.solve(sums.cross)
            bend = max(sums.inner_squares - float(sums.cross @ follow), 1e-3 * wanted_squares)
            growth = ((sums.squares - wanted_squares) / 2 - float(sums.cross @ step)) / bend
            step -= growth * follow
            # A rare level hardly shows in an average.
            levels = np.abs(step * search.encoder.design.columns.indicators).max() / 5
            change = max(np.sqrt(step @ sums.gram.times(step) / sums.gram.diagonal[0]), abs(growth), levels)
            return _Point(at, sums, factors, at.scale * (sums.loss + wanted_squares / 2), step, growth, float(change))

        def advance(point: _Point, fraction: float, last: bool) -> Plan[_Point]:
            return evaluate(point.moved(fraction, _LEAST_DAMPING if last else min(max(point.change, 1e-4), 1.0)))

        tolerance = _CHEAP_TOLERANCE if search.census.stored_rows <= _CHEAP_ROWS else _TOLERANCE
        try:
            first = yield from evaluate(_At(fitting.coefficients, typical / 0.6745, self.threshold, 0.02))
            return (yield from minimise(first, advance, tolerance))
        except NotConverged:
            raise unconverged() from None
