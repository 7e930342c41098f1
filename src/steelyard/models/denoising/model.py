"""`sy.Denoiser`: its options, and its plan."""

import math
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import (
    SteelyardError,
    counted,
    listed,
    quoted,
    require_choice,
    require_positive,
    require_whole,
    too_large,
)
from steelyard.contracts.plan import Plan, View, peek, summarise
from steelyard.contracts.source import NO_INTENT, Intent, Schema, Source, Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.dropping import no_usable_rows
from steelyard.design.expression import Expression
from steelyard.design.formula import ROW_INDEX
from steelyard.design.rows import Roles
from steelyard.design.syntax import require_columns
from steelyard.models.contract import Capabilities, Fitted, Gatherer, named_values
from steelyard.models.denoising.means import Means
from steelyard.models.denoising.relaxation import NoPredictor, Relaxation, choose, misfit
from steelyard.models.denoising.signals import FAMILIES, MOST_ELLIPTOPE, SETS, Signal, symmetric
from steelyard.solvers import projections

CAPABILITIES = Capabilities(
    ("auto", "none"), (), clusters=False, intervals=False, plots=("estimate", "tradeoff"), predicts=False
)
MOST_CELLS = 4_000_000
_SET_TITLES = {"l1": "l1 ball", "nuclear": "nuclear ball"}


@dataclass(frozen=True)
class Denoiser:
    """A structured matrix, from rows that are each a noisy copy of it: their mean, projected on a convex set.

    A looser set is quicker, but needs more rows for the same risk (Chandrasekaran and Jordan, 2013).

    Args:
        columns: The cells, row by row: names, "." for all, or such as ". - id". Or one column of lists.
        signal: Its family: "cut", "sparse-pca", "ordering" or "matching".
        risk: The expected sum of squared errors that will do. The cheapest set that gives it is used.
            Otherwise it is the tightest that there is time for, within any `time_limit=` of `sy.fit`.
        onto: Use this set: "l1", "hypersimplex", "nuclear", "elliptope" or "hull".
        amplitude: The size of the signal's entries. By default, such that its Frobenius norm is its number of rows.
        block: For sparse PCA, the rows in the block. By default, the root of all.
        band: For an ordering, the value on each diagonal from the main one out, in place of `amplitude`.
        noise: Each cell's standard deviation. By default, estimated.
        radius, height: For a signal of no family: the ball's radius or the hypersimplex's total; and the matrix's rows.

    >>> import numpy as np, steelyard as sy
    >>> signs = np.array([1, -1, -1, 1, 1, -1])
    >>> copies = np.outer(signs, signs).ravel() + np.random.default_rng(0).normal(size=(8, 36))
    >>> fit = sy.fit(sy.Denoiser("cells", signal="cut", risk=1), {"cells": copies})
    >>> fit.onto, fit.matrix()[0].round().tolist()
    ('elliptope', [1.0, -1.0, -1.0, 1.0, 1.0, -1.0])
    """

    columns: str | Sequence[str] = "."
    _: KW_ONLY
    signal: str | None = None
    risk: float | None = None
    onto: str | None = None
    amplitude: float | None = None
    block: int | None = None
    band: Sequence[float] | None = None
    noise: float | None = None
    radius: float | None = None
    height: int | None = None
    deadline: float = field(default=math.inf, init=False, repr=False, compare=False)

    capabilities: ClassVar[Capabilities] = CAPABILITIES

    def within(self, seconds: float) -> Denoiser:
        object.__setattr__(timed := replace(self), "deadline", time.monotonic() + seconds)
        return timed

    def _names(self, source: Source) -> list[str]:
        text = self.columns
        if not isinstance(text, str):
            names = list(map(str, text)) if isinstance(text, Iterable) else []
        elif text in source.columns:
            names = [text]
        elif text.split("-")[0].strip() == ".":
            require_columns(
                left := [name.strip().strip("`") for name in re.split(r"(?:\s|(?<=^\.))-\s*", text.strip())[1:]],
                source.columns,
                source.label,
            )
            names = [name for name in source.columns if name not in left and not ROW_INDEX.fullmatch(name)]
        else:
            names = [name.strip() for name in text.split(",")]
        if not names or len(set(names)) < len(names):
            raise SteelyardError("Denoiser takes the names of the cells' columns first, each once.")
        require_columns(names, source.columns, source.label)
        return names

    def recipe(self, source: Source, roles: Roles) -> _Recipe:
        for name in ("risk", "amplitude", "noise", "radius"):
            if (value := getattr(self, name)) is not None:
                require_positive(name, value)
        if self.onto is not None:
            require_choice("set", self.onto, SETS)
        if self.signal is not None:
            require_choice("signal", self.signal, FAMILIES)
        elif self.onto in (None, "hull"):
            raise SteelyardError(f"Denoiser needs signal=, one of {listed(FAMILIES)}; or onto= with its radius=.")
        elif self.onto != "elliptope" and self.radius is None:
            raise SteelyardError(f"Without signal=, onto={self.onto!r} needs radius=.")
        takers = {
            "block": self.signal == "sparse-pca",
            "band": self.signal == "ordering" and self.amplitude is None,
            "risk": self.signal,
            "amplitude": self.signal or self.onto in ("elliptope", "hypersimplex"),
            "radius": not self.signal and self.onto != "elliptope",
        }
        if strays := [name for name, takes in takers.items() if not takes and getattr(self, name) is not None]:
            raise SteelyardError(f"{strays[0]}= does not go with this Denoiser's other options. See its help.")
        return _Recipe(self, self._names(source), {})

    def family(self, shape: tuple[int, int]) -> Signal | None:
        if self.signal is None:
            return None
        block = None if self.block is None else require_whole("block", self.block, 1, MOST_CELLS)
        try:
            band = (
                ()
                if self.band is None
                else tuple(map(float, self.band.split(",") if isinstance(self.band, str) else self.band))
            )
        except TypeError, ValueError:
            band = (math.nan,)
        if self.band is not None and not (any(band[1:]) and np.isfinite(band).all()):
            raise SteelyardError(
                "band= takes a number for each diagonal, such as [2, 1], and one off the main must not be zero."
            )
        signal = Signal(self.signal, shape[0], self.amplitude and float(self.amplitude), block, band)
        if self.onto and (refusal := signal.refusal(self.onto)):
            raise SteelyardError(refusal)
        return signal

    def shape(self, cells: int) -> tuple[int, int]:
        if not 0 < cells <= MOST_CELLS:
            raise SteelyardError(f"A matrix may have from 1 to {MOST_CELLS:,} cells, not {cells:,}.")
        side, square = math.isqrt(cells), self.signal or self.onto == "elliptope"
        usual = side if square or side * side == cells or self.onto == "nuclear" else 1
        height = usual if self.height is None else require_whole("height", self.height, 1, cells)
        if height * height != cells if square or (self.height is None and usual > 1) else cells % height:
            remedy = "Name just the cells' columns" + ", or give height=" * (not square)
            raise SteelyardError(
                f"{counted(cells, 'cell')} do not make a {'square ' * bool(square)}matrix of {height:,} rows. {remedy}."
            )
        return height, cells // height

    def projected(self, mean: Floats) -> Floats:
        """For a signal of no family."""
        radius, amplitude = self.radius or 0.0, self.amplitude or 1.0
        if self.onto == "elliptope":
            if len(mean) > MOST_ELLIPTOPE:
                raise SteelyardError(f"The elliptope takes up to {MOST_ELLIPTOPE} rows.")
            return projections.onto_elliptope(symmetric(mean), amplitude)
        if self.onto != "hypersimplex":
            return (projections.onto_l1_ball if self.onto == "l1" else projections.onto_nuclear_ball)(mean, radius)
        if radius > amplitude * mean.size:
            raise SteelyardError(f"{counted(mean.size, 'cell')} of at most {amplitude:g} cannot add up to {radius:g}.")
        return projections.onto_hypersimplex(mean, amplitude, radius)


def _cell_type(dtype: Any) -> pl.DataType:
    return _cell_type(dtype.inner) if dtype == pl.Array else getattr(dtype, "inner", dtype)


@dataclass(frozen=True)
class _Recipe:
    model: Denoiser
    columns: Sequence[str]
    roles: Roles

    capabilities: ClassVar[Capabilities] = CAPABILITIES
    intent: ClassVar[Intent] = NO_INTENT
    watched: ClassVar[Sequence[Expression]] = ()

    @property
    def outcome(self) -> Expression:
        return NoPredictor().target

    def factors(self, schema: Schema) -> Sequence[Expression]:
        return ()

    def _cells(self, table: Table) -> Plan[int]:
        first, several = self.columns[0], len(self.columns) > 1
        for name in self.columns:
            dtype = table.schema[name] if several else _cell_type(table.schema[name])
            if dtype.is_nested() and not several:
                raise SteelyardError(f"{quoted(name)} holds lists of lists. Make each row one list, or an array.")
            if not (dtype.is_numeric() or dtype in (pl.Boolean, pl.Null)):
                raise SteelyardError(
                    f"{quoted(name)} holds {table.schema[name]}, not numbers. Leave it out, as in '. - {name}'."
                )
        if not table.schema[first].is_nested():
            return len(self.columns)
        found = yield from peek(View(table, (first,), lambda frame: frame.get_column(first).drop_nulls()))
        if found is None:
            raise no_usable_rows({}, sum(table.part_rows))
        return math.prod(getattr(found.dtype, "shape", [len(found[0])]))

    def plan(self, table: Table, gatherer: Gatherer, workspace: Workspace, seed: int) -> Plan[Fitted]:
        model, cells = self.model, (yield from self._cells(table))
        signal, places = model.family(shape := model.shape(cells)), np.arange(cells)
        mirror = places.reshape(shape).T.ravel() if signal else places
        view = View(table, tuple(self.columns), lambda frame: frame)
        found = yield from summarise(view, partial(Means, self.columns, mirror), "Averaging")
        if not found.rows:
            raise no_usable_rows(found.dropped, sum(table.part_rows))
        if not np.isfinite(found.squares.sum() + np.square(found.mean).sum()):
            raise too_large()
        mean, notes = found.mean.reshape(shape), list[str]()
        variance = model.noise**2 if model.noise else found.variance if found.rows > 1 else math.nan
        statistics: dict[str, float | None] = {"noise": math.sqrt(max(variance, 0))}
        if signal:
            onto, estimate = self._relaxed(signal, mean, found.rows, variance, seed, statistics, notes)
        else:
            onto, estimate = model.onto or "", model.projected(mean)
        names = (
            self.columns
            if len(self.columns) == cells
            else [f"{self.columns[0]}[{i}, {j}]" for i, j in np.ndindex(shape)]
        )
        subject = f"{shape[0]:,} x {shape[1]:,} {model.signal or 'matrix'}"
        return Fitted(
            title=f"Denoising on the {_SET_TITLES.get(onto, onto)}: {subject}",
            predictor=NoPredictor(),
            **named_values(dict(zip(names, estimate.ravel(), strict=True))),
            statistics=statistics,
            rows_used=found.rows,
            dropped=dict(found.dropped),
            notes=notes
            + ["Reading every row, and projecting their mean, took longer than the time limit."]
            * (time.monotonic() > model.deadline),
            detail=Relaxation(signal, onto, mean, model.risk and float(model.risk), seed),
        )

    def _relaxed(
        self,
        signal: Signal,
        mean: Floats,
        rows: int,
        variance: float,
        seed: int,
        statistics: dict[str, float | None],
        notes: list[str],
    ) -> tuple[str, Floats]:
        """Adds to the statistics and the notes."""
        model, risk, cells = self.model, self.model.risk, signal.size * (signal.size + 1) / 2
        if math.isnan(variance):
            raise SteelyardError("One row does not show how noisy it is. Give noise=.")
        choice = choose(
            signal, model.onto, (lambda g: g.risk(variance, rows) <= risk) if risk else None, model.deadline, seed
        )
        estimate, found = choice.project(mean), choice.complexity
        notes += choice.notes
        if found is None:
            return choice.name, estimate
        statistics |= {
            "complexity": found.value,
            "complexity_std_error": found.error,
            "risk_of_mean": variance * cells / rows,
        }
        if reason := misfit(
            signal, mean, estimate, variance / rows, 1e9 if model.noise else (rows - 1) * (cells - signal.size)
        ):
            notes.append(f"The risk is withheld, and the estimate is in doubt: {reason}. Check signal= and amplitude=.")
            return choice.name, estimate
        statistics["risk"] = found.risk(variance, rows)
        if risk:
            statistics["rows_needed"] = needed = found.rows_for(variance, risk)
            notes += [f"A risk of {risk:g} is out of reach of this set: it needs {needed:,} rows."] * (needed > rows)
        return choice.name, estimate
