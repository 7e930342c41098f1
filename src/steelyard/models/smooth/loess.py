"""`sy.Loess`. The working coefficients are the outcome's means in bins, and the basis is the smoother."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import polars as pl
from scipy import sparse

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.plan import Plan, Summary, View, summarise, summarise_as
from steelyard.contracts.source import Schema, Source, Table
from steelyard.contracts.workspace import Workspace
from steelyard.design import records
from steelyard.design.columns import Coefficients
from steelyard.design.inputs import Inputs
from steelyard.design.rows import WEIGHT_ROLES, Encoder, Roles
from steelyard.design.variables import Variable
from steelyard.design.weights import weighted
from steelyard.kernels.matrix import Dense, Layout, Matrix
from steelyard.models.contract import (
    Capabilities,
    Curvature,
    Forecast,
    Gatherer,
    Scores,
    Solution,
    Spread,
    critical_value,
    gather,
)
from steelyard.models.glm.evaluation import State
from steelyard.models.glm.families import Gaussian
from steelyard.models.glm.predictor import GLMPredictor
from steelyard.models.glm.preparation import prepare
from steelyard.models.glm.recipe import GLMRecipe
from steelyard.models.smooth.bins import LEAST_BINS, Binned, Bins, BinSums, bin_of, only_number
from steelyard.models.target import Target
from steelyard.solvers.factorisation import Factorisation
from steelyard.summaries.gram import Gram
from steelyard.summaries.quantiles import quantiles

# Shares of the rows below each edge. They crowd into the tails, where rows lie far apart.
_TAIL = np.geomspace(1e-6, 0.02, 25, endpoint=False)
_SHARES = [*_TAIL, *np.linspace(0.02, 0.98, 193), *(1 - _TAIL[::-1])]


@dataclass(frozen=True)
class Loess:
    """Local quadratic regression on one number, with tricube weights, computed from sums in about 240 bins.

    Args:
        formula: Such as ``"y ~ x"``.
        span: The share of the rows in each neighbourhood. By default it is chosen from the data.

    >>> import steelyard as sy
    >>> fit = sy.fit(sy.Loess("y ~ x1", span=0.5), sy.simulate("linear", rows=20_000, columns=1))
    >>> fit.effects().columns
    ['term', 'input', 'x', 'estimate', 'std_error', 'lower', 'upper']
    """

    formula: str
    _: KW_ONLY
    span: float | None = None

    capabilities: ClassVar[Capabilities] = Capabilities(
        ("auto", "robust", "none"), WEIGHT_ROLES, clusters=True, plots=("effects",)
    )

    def __post_init__(self) -> None:
        if self.span is not None and not (isinstance(self.span, Real) and 0.01 <= self.span <= 1):
            raise SteelyardError(f"span must be a share of the rows, from 0.01 to 1, not {quoted(self.span)}.")

    def recipe(self, source: Source, roles: Roles) -> _Recipe:
        recipe = _Recipe.parse(self, Gaussian("identity"), source, roles, span=self.span)
        if recipe.formula.terms != ((), (0,)) or not recipe.formula.variables[0].is_plain:
            raise _one_number()
        return recipe


def _one_number() -> SteelyardError:
    return SteelyardError("Loess takes one number, as in 'y ~ x'. For more, fit 'y ~ s(x) + s(z) + g' or rff(x, z).")


@dataclass(frozen=True, eq=False)
class Points:
    points: Floats
    centres: Floats
    """Of the bins."""

    kind: ClassVar[str] = "points"

    def to_record(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_record(cls, record: dict[str, Any], predictor: object, coefficients: Coefficients) -> Points:
        return cls(*(records.array(record[name], (len(coefficients.names),)) for name in ("points", "centres")))


@dataclass(frozen=True, eq=False)
class LocalPredictor:
    """Interpolates between the points, and predicts nothing beyond them."""

    reader: GLMPredictor
    """Its prediction is x."""
    points: Floats
    values: Floats
    basis: sparse.csr_array

    kind: ClassVar[str] = "loess"
    intervals: ClassVar[tuple[str, ...]] = ("mean",)

    @property
    def trained_on(self) -> Inputs:
        return self.reader.trained_on

    @property
    def target(self) -> Target | None:
        return self.reader.target

    @property
    def variables(self) -> Sequence[Variable]:
        return self.reader.variables

    @property
    def layout(self) -> Layout:
        return Layout(1, (len(self.points),))

    def inputs(self, forecast: Forecast) -> Sequence[str]:
        return self.reader.inputs(forecast)

    def prepare(
        self, schema: Schema, forecast: Forecast, spread: Spread | None
    ) -> Callable[[pl.DataFrame], pl.DataFrame]:
        read, lines = self.reader.prepare(schema, replace(forecast, interval=None), None), {"prediction": self.values}
        if forecast.interval and spread:
            reach = (critical_value(forecast.confidence, spread.df) * spread.standard_errors(self.basis))[1:]
            reach[[column - 1 for column in spread.withheld if column]] = np.nan
            lines |= {"lower": self.values - reach, "upper": self.values + reach}
        slack = 1e-12 * np.abs(self.points).max()

        def predict(frame: pl.DataFrame) -> pl.DataFrame:
            x = read(frame).to_series().to_numpy()
            x = np.where((x < self.points[0] - slack) | (x > self.points[-1] + slack), np.nan, x)
            return pl.DataFrame({name: np.interp(x, self.points, own) for name, own in lines.items()}, nan_to_null=True)

        return predict

    def to_record(self) -> dict[str, Any]:
        return vars(self) | {"reader": self.reader.to_record(), "basis": records.matrix_to_record(self.basis)}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> LocalPredictor:
        count = len(record["points"])
        points, values = (records.array(record[name], (count,)) for name in ("points", "values"))
        basis = sparse.csr_array(records.matrix_from_record(record["basis"], (count + 1, count + 1)))
        return cls(GLMPredictor.from_record(record["reader"]), points, values, basis)


@dataclass(frozen=True)
class _Recipe(GLMRecipe):
    span: float | None

    def plan(self, table: Table, gatherer: Gatherer, workspace: Workspace, seed: int) -> Plan[Solution]:
        if self.factors(table.schema):
            raise _one_number()
        prepared = yield from prepare(self, table, gatherer, workspace, pilot=True)
        encoder, glimpse = prepared.encoder, prepared.glimpse

        def counted(frame: pl.DataFrame) -> tuple[Floats, Floats]:
            rows = encoder.prepare(frame)
            return only_number(rows), weighted(np.ones(len(rows)), rows.weights.frequency)

        def binned(frame: pl.DataFrame) -> Binned:
            x = only_number(rows := encoder.prepare(frame))
            return rows, x, bin_of(edges, x)

        some = View((prepared.sample or encoder).table, encoder.view.columns, counted, at_hand=bool(prepared.sample))
        edges = np.unique(np.array((yield from quantiles(some, _SHARES)) if glimpse else [0.0]))
        view = View(table, encoder.view.columns, binned, 12 + (encoder.view.row_bytes or 0))
        new = partial(BinSums, edges, float(np.median(glimpse.y)) if glimpse else 0.0)
        sums = yield from summarise(view, new, "Adding up bins")
        sums.census.check(encoder.outcome.name, sum(table.part_rows))
        bins = sums.bins()
        if len(bins.centres) < LEAST_BINS:
            raise SteelyardError(
                f"{quoted(self.formula.variables[0].name)} has too few rows or distinct values for a curve. "
                "Fit a line, or treat it as a factor."
            )
        return (yield from self._solution(encoder, view, edges, sums, bins, gatherer))

    def _solution(
        self, encoder: Encoder, view: View[Binned], edges: Floats, sums: BinSums, bins: Bins, gatherer: Gatherer
    ) -> Plan[Solution]:
        span, census, count = self.span or bins.best_span(), sums.census, len(bins.centres)
        smoother, own = (next(bins.smoothers(at, np.array([span]), 2)) for at in (bins.points, bins.centres))
        layout, shift = Layout(1, (count,)), encoder.design.shifts[1]
        values, edf = smoother @ bins.means, float(np.trace(own))
        basis, gram = sparse.csr_array(np.pad(smoother, ((1, 0), (1, 0)))), Gram(layout)
        gram.diagonal[:], gram.lower[1:, 0] = np.append(census.weight, bins.weights), bins.weights
        curvature = Curvature(Factorisation(gram, np.arange(count + 1) > 0), basis)

        joined, slopes = np.searchsorted(bins.edges, np.append(edges, np.inf)), np.diff(values) / np.diff(bins.points)

        def scores(block: Binned) -> Scores:
            rows, x, places = block
            own, ones, each = joined[places], np.ones(len(rows)), rows.weights.each
            binned = Matrix(layout, Dense([ones]), (own + 1).astype(np.uint32)[None], np.empty((0, len(rows))))
            into = x - bins.points[own]
            gaps = rows.y - values[own] - into * slopes.take(own - (into < 0), mode="clip")
            return Scores(binned, weighted(gaps, each), weighted(ones, each), rows.weights, rows.units)

        def revisit(summary: Callable[[], Summary[Scores]], label: str) -> Plan[Any]:
            return summarise_as(view, scores, summary, label)

        name, points = self.formula.variables[0].name, bins.points + shift
        digits = next(d for d in range(4, 18) if d == 17 or len({f"{x:.{d}g}" for x in points}) == count)
        names = [f"{name} = {x:.{digits}g}" for x in points]
        coefficients = Coefficients(names, [name] * count, np.arange(1, count + 1), {}, [])
        reader = self.predictor(encoder, State(self.family, np.array([shift, 1.0])), census.occupied, np.nan)
        dispersion = float(bins.noise @ bins.rows) / census.population
        return Solution(
            title=f"Local regression (span {span:.2g}{', chosen' * (self.span is None)}): {self.shown}",
            predictor=LocalPredictor(reader, points, values, basis),
            coefficients=coefficients,
            estimates=np.append(0.0, bins.means),
            basis=basis,
            withheld={},
            statistics={"span": span, "edf": edf, "df_resid": census.rows - edf},
            rows_used=census.stored_rows,
            dropped=dict(census.dropped),
            notes=self.notes(encoder, coefficients),
            detail=Points(points, bins.centres + shift),
            curvature=curvature,
            rows=census.rows,
            rank=edf,
            dispersion=dispersion,
            cautious_dispersion=dispersion,
            gathered=(yield from gather(gatherer, curvature, revisit)),
            revisit=revisit,
            refit=None,
        )
