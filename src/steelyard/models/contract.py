"""What a model offers, and what it shares with the procedures that give it error bars."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np
import polars as pl
from scipy import sparse, special

from steelyard.contracts.arrays import Codes, Floats, Indices, Keys
from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.plan import Plan, Summary
from steelyard.contracts.source import Intent, Schema, Source, Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.columns import Coefficients
from steelyard.design.expression import Expression
from steelyard.design.inputs import Inputs
from steelyard.design.rows import Roles
from steelyard.design.variables import Variable
from steelyard.design.weights import Weights
from steelyard.kernels.matrix import Layout, Matrix
from steelyard.models.target import Target
from steelyard.solvers.factorisation import Factorisation
from steelyard.solvers.inverse import Square

RESAMPLING = ("blb", "bootstrap", "subsampling", "m-out-of-n")
INFERENCES = ("auto", "classical", "robust", "buckets", *RESAMPLING, "none")
_GRID = 2000


@dataclass(frozen=True)
class Capabilities:
    """Refusals and the contract tests both come from this record."""

    inference: tuple[str, ...]
    weights: tuple[str, ...]
    clusters: bool
    devices: tuple[str, ...] = ("cpu",)
    intervals: bool = True
    terms: tuple[str, ...] = ()
    """Which it takes of the kinds of term that need a penalty: s, rff, text and hash."""
    wide: bool = False
    """Whether `.` may stand for more columns than X'WX could hold."""
    plots: tuple[str, ...] = ("coefficients",)
    predicts: bool = True


@dataclass(frozen=True, eq=False)
class Scores:
    """Rows at the fitted coefficients. One copy of row i has score `score[i] * x[i]`, and information
    `information[i] * outer(x[i], x[i])`."""

    x: Matrix
    score: Floats
    information: Floats
    weights: Weights
    clusters: Keys | None
    kurtosis: Floats | None = None
    """The excess kurtosis of each outcome, where the model fixes it. It is large for a rare event."""


Revisit = Callable[[Callable[[], Summary[Scores]], str], Plan[Any]]
"""Another pass over the scores, given a summary and a label."""


@dataclass(frozen=True, eq=False)
class Curvature:
    """The information matrix in the working basis, and the way from there to the user's coefficients."""

    factors: Factorisation
    basis: sparse.csr_array

    @cached_property
    def variances(self) -> Floats:
        """Of the user's coefficients, for a dispersion of one."""
        return self.factors.inverse.variances(self.basis)


class Gatherer(Protocol):
    """The part of an inference that rides on the fit's last pass, and so costs no read of its own."""

    numbers_rows: bool
    """Whether rows without a cluster are to have their position as one."""

    @property
    def negligible_leverage(self) -> float:
        """Below this, a row without a score may go unseen."""

    def survey(self, table: Table, roles: Roles) -> Plan[None]:
        """Learn what is needed beforehand, sharing the model's first read."""

    def tolerance(self, rows: float) -> float:
        """How near the solution the last pass must be, as a multiple of the model's usual distance."""

    def summary(self, curvature: Curvature) -> Callable[[], Summary[Scores]] | None:
        """`curvature` is from the pass before, and so is slightly out of date."""

    def allowed_drift(self, leverage: float, gathered: Any = None) -> float:
        """How far out of date the curvature may be, as a share of itself.

        `leverage` is a guess at the largest; what was `gathered`, if anything yet, may know better.
        """


def gather(gatherer: Gatherer, curvature: Curvature, revisit: Revisit) -> Plan[Any]:
    """For a model that gives its error bars a pass of their own."""
    summary = gatherer.summary(curvature)
    return None if summary is None else (yield from revisit(summary, "Finding error bars"))


class Spread(Protocol):
    """The uncertainty of a fit, as a prediction needs it."""

    @property
    def residual_df(self) -> float: ...

    @property
    def df(self) -> Floats: ...

    @property
    def withheld(self) -> Mapping[int, str]: ...

    def standard_errors(self, basis: sparse.csr_array) -> Floats: ...

    def of_rows(self, x: Matrix) -> tuple[Floats, Floats]:
        """The standard error and degrees of freedom of each row's linear predictor."""


def critical_value(confidence: float, df: Floats) -> Floats:
    """Student's two-sided point. Many values are interpolated in 1 / df, in which it is smooth."""
    share = (1 + confidence) / 2
    if df.size <= _GRID:
        return special.stdtrit(df, share)
    inverse = 1 / df
    grid = np.unique(np.linspace(np.nanmin(inverse, initial=1.0), np.nanmax(inverse, initial=0.0), _GRID))
    return np.exp(np.interp(inverse, grid, np.log(special.stdtrit(1 / grid, share))))


@dataclass(frozen=True)
class Forecast:
    """What to predict."""

    interval: str | None
    confidence: float
    unseen: str


class Predictor(Protocol):
    """The part of a fit that only its model understands."""

    kind: ClassVar[str]

    @property
    def trained_on(self) -> Inputs: ...

    @property
    def variables(self) -> Sequence[Variable]: ...

    @property
    def target(self) -> Target | None:
        """None if it was saved without its outcome."""

    @property
    def layout(self) -> Layout:
        """Of the fit's working coefficients."""

    @property
    def intervals(self) -> tuple[str, ...]:
        """Those that it can give, if the fit has error bars."""

    def inputs(self, forecast: Forecast) -> Sequence[str]:
        """The columns that new rows must have."""

    def prepare(
        self, schema: Schema, forecast: Forecast, spread: Spread | None
    ) -> Callable[[pl.DataFrame], pl.DataFrame]:
        """A function from new rows to their predictions."""

    def to_record(self) -> dict[str, Any]:
        """JSON values and arrays, from which the class's `from_record` makes it again."""


def target_of(predictor: Predictor, outcome: Expression | None = None) -> Target:
    """`outcome` is where new rows have it, if not where the training rows did."""
    if (target := predictor.target) is None:
        raise SteelyardError("This file does not say what its model predicts. Evaluate a column of its predictions.")
    if outcome is None:
        return target
    return replace(target, outcome=replace(target.outcome, name=outcome.text, expression=outcome))


@dataclass(frozen=True, eq=False)
class Units:
    """What is independent among some rows in memory. Each array has an entry for every row."""

    rows: int
    clusters: Keys | None = None
    copies: Floats | None = None
    """Only where rows are the units."""
    strata: Codes | None = None
    times: Floats | None = None


@dataclass(frozen=True, eq=False)
class Solved:
    values: Floats
    again: Callable[[Floats], Floats]
    """From lines of other weights for the same rows, to lines of values."""


class Problem(Protocol):
    """Some numbers that can be computed from weighted rows in memory, and so can be resampled."""

    @property
    def units(self) -> Units: ...

    def at(self, rows: Indices | None, weights: Floats) -> Solved:
        """On these rows, or on all. What cannot be computed is NaN."""


class Refit(Protocol):
    """How a fitted model is fitted again to some of its rows."""

    @property
    def table(self) -> Table: ...

    @property
    def columns(self) -> tuple[str, ...]: ...

    def problem(self, frames: Iterable[pl.DataFrame]) -> Problem:
        """Its values are changes in the working coefficients."""


class Detail(Protocol):
    """What one kind of fit has beyond its coefficients. It decides the class of the result."""

    kind: ClassVar[str]

    def to_record(self) -> dict[str, Any]:
        """As a predictor's; but `from_record` is also given the predictor and the coefficients."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Fitted:
    title: str
    predictor: Predictor
    coefficients: Coefficients
    estimates: Floats
    """In the working basis."""
    basis: sparse.csr_array
    """From there to the user's."""
    withheld: Mapping[int, str]
    """Why a stored column's coefficient has no estimate."""
    statistics: dict[str, float | None]
    rows_used: int
    dropped: dict[str, int]
    notes: list[str] = field(default_factory=list)
    detail: Detail | None = None
    doubts: Mapping[int, str] = field(default_factory=dict)
    """Why a stored column's coefficient has no interval, whatever the inference."""
    replicas: Floats | None = None
    """If it made its own: how far each lies from the estimates, one to a column."""


def named_values(values: Mapping[str, float]) -> dict[str, Any]:
    """The parts of a `Fitted` whose table is just these numbers."""
    names = list(values)
    return {
        "coefficients": Coefficients(names, names, np.arange(len(names)), {}, []),
        "estimates": np.array(list(values.values()), float),
        "basis": sparse.eye_array(len(names), format="csr"),
        "withheld": {},
    }


@dataclass(frozen=True, eq=False, kw_only=True)
class Solution(Fitted):
    """A fitted model that can be given error bars. It can still ask for passes."""

    curvature: Curvature
    rows: float
    """Those that inform the fit, counting each as often as its frequency weight says."""
    rank: float
    dispersion: float | None
    """None where the family fixes it at one."""
    cautious_dispersion: float
    """For intervals that must not rely on the family being right."""
    gathered: Any
    revisit: Revisit
    refit: Refit | None
    """None if some coefficient is infinite, or the model cannot be resampled."""
    extra_meat: Square | None = None
    """What the rows' scores leave out of the variance of their sum."""


class Recipe(Protocol):
    """A model whose text has been checked against a source's columns."""

    @property
    def columns(self) -> Sequence[str]:
        """What it must read."""

    @property
    def intent(self) -> Intent: ...

    @property
    def roles(self) -> Roles:
        """The verb's roles, and any of the model's own."""

    @property
    def capabilities(self) -> Capabilities:
        """The model's, less whatever its formula rules out."""

    @property
    def outcome(self) -> Expression: ...

    @property
    def watched(self) -> Sequence[Expression]:
        """What must not have bursts in the rows that go unread, if the fit stops early."""

    def factors(self, schema: Schema) -> Sequence[Expression]:
        """Those whose every level it must then see."""

    def plan(self, table: Table, gatherer: Gatherer, workspace: Workspace, seed: int) -> Plan[Fitted]: ...


@runtime_checkable
class Model(Protocol):
    """A description of what to fit. It owns no loop over the data and opens no file."""

    capabilities: ClassVar[Capabilities]

    def recipe(self, source: Source, roles: Roles) -> Recipe: ...


@runtime_checkable
class Timed(Protocol):
    """A model that meets a time limit by its choice of method, and not by reading fewer rows."""

    def within(self, seconds: float) -> Model: ...
