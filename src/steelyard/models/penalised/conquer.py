"""`sy.SplitAndConquer`: a lasso on each random subset, and one round of communication (Chen and Xie, 2014)."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np
import polars as pl
from scipy import sparse

from steelyard.contracts.arrays import Codes, Floats
from steelyard.contracts.errors import SteelyardError, require_whole
from steelyard.contracts.plan import Plan, View, peek, run_here, run_tasks, summarise
from steelyard.contracts.source import POSITION, Source, Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.basis import undo_shifts
from steelyard.design.columns import Columns
from steelyard.design.design import Design
from steelyard.design.folds import Folds
from steelyard.design.rows import Encoder, Roles
from steelyard.design.variables import Variable
from steelyard.models.contract import Capabilities, Fitted, Gatherer
from steelyard.models.glm.census import Census
from steelyard.models.glm.evaluation import Evaluation, Probe, State
from steelyard.models.glm.families import Family, Tweedie
from steelyard.models.glm.model import glm_options
from steelyard.models.glm.recipe import GLMRecipe
from steelyard.models.penalised.lasso import Lasso
from steelyard.models.penalised.path import Path
from steelyard.models.penalised.selection import Selection, learn_variables
from steelyard.solvers.factorisation import Factorisation
from steelyard.sources.spool import frame_table
from steelyard.summaries.gram import Gram
from steelyard.summaries.partition import MOST_SHARDS, FramePartition, Store

MOST_COLUMNS = 3000
_SUBSETS, _ROWS_A_SUBSET, _VALUES_A_SUBSET = 10, 5000, 6_000_000
_ROWS_A_COEFFICIENT = 50
_MOST_THRESHOLDS = 40
_STEPS, _LEAST_SHARE = 16, 3e-3


@dataclass(frozen=True)
class SplitAndConquer:
    """Fits a lasso to each of some random subsets, keeps the columns that enough of them chose, and combines the fits.

    Each subset sends back just its votes and a quadratic for its deviance. The answer minimises the quadratics' sum
    over the columns that are kept, and so is not shrunk.

    Args:
        formula, family, link, offset, exposure, power, theta: As for `sy.Lasso`.
        subsets: How many. By default 10; fewer with under 50,000 rows, and more where each would exceed 50 MB.
        votes: How many must choose a column. By default, the number that gives the least BIC.
        penalty: For each subset's lasso. By default each chooses its own, by BIC.

    >>> import steelyard as sy
    >>> fit = sy.fit(sy.SplitAndConquer("y ~ .", subsets=4), sy.simulate("linear", rows=20_000, columns=8))
    >>> fit.path()["votes"].to_list()
    [4, 3, 2, 1]
    """

    formula: str
    _: KW_ONLY
    subsets: int | None = None
    votes: int | None = None
    penalty: float | Sequence[float] | None = None
    family: str = "gaussian"
    link: str | None = None
    offset: str | None = None
    exposure: str | None = None
    power: float | None = None
    theta: float | None = None

    capabilities: ClassVar[Capabilities] = Capabilities(
        ("auto", "none"), ("precision_weights",), False, intervals=False, plots=("path", "error", "coefficients")
    )

    def __post_init__(self) -> None:
        self._lasso()
        for name, least in (("subsets", 2), ("votes", 1)):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, require_whole(name, given, least, MOST_SHARDS))

    def _lasso(self) -> Lasso:
        options = glm_options(self)
        lasso = _Coarse(self.formula, penalty=self.penalty, folds=2, steps=_STEPS, frequencies=False, **options)
        return replace(lasso, rule="bic") if lasso.chooses else lasso

    def recipe(self, source: Source, roles: Roles) -> "_Recipe":
        lasso = self._lasso()
        checked = lasso.recipe(source, roles)
        if isinstance(checked.family, Tweedie) and lasso.chooses:
            raise SteelyardError(
                "Tweedie has no likelihood, and so no BIC for a subset to choose by. Give one penalty=."
            )
        if checked.family.coupled:
            raise SteelyardError("SplitAndConquer has no multinomial family. Use sy.Lasso.")
        return _Recipe.parse(self, checked.family, source, checked.roles, options=self, lasso=lasso)


class _Coarse(Lasso):
    looseness = 1e7

    def ladder(self, fitter: object, downhill: Floats) -> Floats:
        """A subset's BIC stops well before the end of the usual path."""
        return super().ladder(fitter, downhill)[0] * np.geomspace(1, _LEAST_SHARE, self.steps)  # type: ignore[arg-type]


class _Report:
    """What a subset sends back. Its deviance is about `level` - 2 `products` @ b + b @ `gram` @ b, at `centre` + b."""

    def __init__(self, family: Family, encoder: Encoder) -> None:
        layout = encoder.design.columns.layout
        self.gram, self.census = Gram(layout), Census(layout, family)
        self.votes, self.products, self.level = np.zeros(layout.width), np.zeros(layout.width), 0.0

    def merge(self, other: Self) -> None:
        self.gram.merge(other.gram)
        self.census.merge(other.census)
        self.votes += other.votes
        self.products += other.products
        self.level += other.level


@dataclass(frozen=True)
class _Recipe(GLMRecipe):
    options: SplitAndConquer
    lasso: Lasso

    def plan(self, table: Table, gatherer: Gatherer, workspace: Workspace, seed: int) -> Plan[Fitted]:
        outcome, *variables = yield from learn_variables(self, table)
        columns, rows = Columns(tuple(variables), self.formula.terms), sum(table.part_rows)
        if (width := sum(columns.widths.values())) > MOST_COLUMNS:
            raise SteelyardError(f"SplitAndConquer takes up to {MOST_COLUMNS:,} columns, not {width:,}. Use sy.Lasso.")
        usual = max(rows * len(self.columns) // _VALUES_A_SUBSET, min(rows // _ROWS_A_SUBSET, _SUBSETS), 2)
        count = self.options.subsets or min(usual, MOST_SHARDS)
        if (self.options.votes or 0) > count:
            raise SteelyardError(f"votes={self.options.votes} is more than the {count:,} subsets.")
        encoder, centre = self.encoder(table, Design.unshifted(columns), outcome), np.zeros(columns.layout.width)
        if glimpse := (yield from peek(encoder.view)):
            encoder = replace(encoder, design=encoder.design.centred_on(glimpse.x, slots=False))
            centre[0] = glimpse.y.mean() * self.family.is_linear
        folds, store = Folds(count, {}, table.schema, seed), Store(workspace)

        def dealt(frame: pl.DataFrame) -> tuple[pl.DataFrame, Codes]:
            return pl.DataFrame(list(map(frame.get_column, self.columns))), folds.cell_of(frame)

        view = View(table, (*self.columns, POSITION), dealt)
        shards = (yield from summarise(view, partial(FramePartition, count, store), "Dealing the rows")).flush()
        local = replace(encoder, table=replace(frame_table(pl.DataFrame()), schema=table.schema))
        work = [partial(self._subset, shards, shard, local, centre) for shard in range(count)]
        report = yield from run_tasks(work, "Fitting the subsets")
        store.discard()
        report.census.check(outcome.name, rows)
        return self._combined(encoder, report, centre, count)

    def _subset(self, shards: FramePartition, shard: int, encoder: Encoder, centre: Floats) -> _Report:
        report, frame = _Report(self.family, encoder), shards.whole(shard)
        if frame is None:
            return report
        table = replace(frame_table(frame), schema=encoder.table.schema)
        encoder, design = replace(encoder, table=table), encoder.design
        variables: list[Variable] = [encoder.outcome, *design.columns.variables]
        try:
            with Workspace() as workspace:
                fitted = run_here(
                    Selection(self.lasso, self, table, Folds(2, {}, table.schema, 0), workspace).plan(variables)
                )
        except SteelyardError as error:
            cause = str(error).removesuffix(" Use another rule.")
            raise SteelyardError(f"In one of the {shards.shards:,} subsets: {cause} Use fewer, or sy.Lasso.") from None
        point = fitted.basis @ fitted.estimates
        report.votes += point != 0
        point[0] += point[: design.columns.layout.dense] @ design.shifts[: design.columns.layout.dense]

        def evaluated(point: Floats) -> Evaluation:
            probe = Probe(State(self.family, point), design.columns.layout, last=True, census=True)
            return run_here(summarise(encoder.view, partial(Evaluation, probe), ""))

        found = evaluated(point)
        if found.gram and not self.family.is_linear:
            # A quadratic is truer about a fit that is not shrunk.
            chosen = (point != 0) | (np.arange(len(point)) == 0)
            relaxed = evaluated(point + Factorisation(found.gram, chosen).solve(found.gradient))
            found = relaxed if relaxed.deviance < found.deviance else found
        assert found.gram and found.census
        report.gram, report.census, point = found.gram, found.census, found.probe.state.coefficients - centre
        report.products = found.gram.times(point) + found.gradient
        report.level = found.deviance + float(point @ (report.products + found.gradient))
        return report

    def _combined(self, encoder: Encoder, report: _Report, centre: Floats, count: int) -> Fitted:
        census, gram, basis = report.census, report.gram, undo_shifts(encoder.design)
        coefficients = encoder.design.columns.coefficients(census.occupied)
        columns, given = coefficients.columns, self.options.votes
        thresholds = np.unique([*np.geomspace(1, count, _MOST_THRESHOLDS).round(), given or 1])[::-1]
        report.votes[0], points = count, []
        for threshold in thresholds:
            kept = np.isin(np.arange(len(centre)), columns) & (report.votes >= threshold)
            points.append(Factorisation(gram, kept).solve(report.products))
        lines = np.array(points)
        deviance = np.maximum(report.level - lines @ report.products + census.deviance_constant, 0)
        df = 1.0 + np.count_nonzero(lines[:, 1:], axis=1)
        dispersion = deviance[-1] / max(census.rows - df[-1], 1) or 1.0 if self.family.estimates_dispersion else 1.0
        measures = {"votes": thresholds, "nonzero": df - 1, "df": df, "deviance": deviance}
        measures["bic"] = deviance / dispersion + np.log(census.rows) * df
        chosen = int(np.argmax(thresholds == given) if given else np.argmin(measures["bic"].round(6)))
        means = gram.times(np.eye(1, len(centre))[0]) / gram.diagonal[0]
        scales = np.sqrt(np.maximum(gram.diagonal / gram.diagonal[0] - means**2, 0))[columns]
        how = f"{'as given' if given else 'chosen by BIC'}, from {count:,} subsets"
        notes, exact = self.notes(encoder, coefficients), self.family.is_linear
        if not exact and census.stored_rows - census.cells[0, 1:].max() < _ROWS_A_COEFFICIENT * count * df[chosen]:
            notes.append("The subsets have too few rows or events for their quadratics to be true. Use sy.Lasso.")
        # Beyond least squares, the deviance is only that of the quadratics.
        shown = [name for name in measures if exact or name not in ("deviance", "bic")]
        by_threshold = sparse.csr_array((basis @ (lines + centre).T)[columns].T)
        return Fitted(
            title=f"{self.family.title}, split and conquer: {self.shown}",
            predictor=self.predictor(encoder, State(self.family, lines[chosen] + centre), census.occupied, 1.0),
            coefficients=coefficients,
            estimates=lines[chosen] + centre,
            basis=basis,
            withheld={},
            statistics={"subsets": count, **{name: float(measures[name][chosen]) for name in shown}},
            rows_used=census.stored_rows,
            dropped=dict(census.dropped),
            notes=notes,
            detail=Path(measures, by_threshold, scales, chosen, "bic", how, report.votes[columns] / count),
        )
