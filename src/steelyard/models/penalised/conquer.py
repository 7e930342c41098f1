"""`sy.SplitAndConquer`: a lasso on each random subset, and one round of communication (Chen and Xie, 2014)."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np
import polars as pl
from scipy import sparse

from steelyard.contracts.arrays import Flags, Floats
from steelyard.contracts.errors import SteelyardError, require_whole, too_large
from steelyard.contracts.plan import Plan, peek, run_tasks, summarise
from steelyard.contracts.source import Source, Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.basis import undo_shifts
from steelyard.design.columns import Columns
from steelyard.design.design import Design
from steelyard.design.folds import Folds
from steelyard.design.rows import Encoder, Roles
from steelyard.models.contract import Capabilities, Fitted, Gatherer
from steelyard.models.glm.census import Census
from steelyard.models.glm.evaluation import Evaluation, Probe, State
from steelyard.models.glm.families import Family
from steelyard.models.glm.model import glm_options
from steelyard.models.glm.null import null_intercept
from steelyard.models.glm.pilot import pilot
from steelyard.models.glm.recipe import GLMRecipe
from steelyard.models.glm.steps import objective
from steelyard.models.penalised.cells import Dealt
from steelyard.models.penalised.lasso import Lasso
from steelyard.models.penalised.path import Path
from steelyard.models.penalised.selection import learn_variables
from steelyard.models.penalised.subsets import Subset, Subsets
from steelyard.solvers.factorisation import Factorisation
from steelyard.solvers.penalty import ElasticNet, Quadratic
from steelyard.sources.spool import frame_table
from steelyard.summaries.gram import Gram
from steelyard.summaries.partition import MOST_SHARDS, Store
from steelyard.summaries.sample import sample_rows

MOST_COLUMNS = 3000
_SUBSETS, _ROWS_A_SUBSET, _SAMPLE_ROWS = 10, 5000, 10_000
_ROWS_A_COEFFICIENT, _SAMPLE_EVENTS = 50, 20
_MOST_THRESHOLDS = 40
_CERTAIN = 1e-14
_SHARES = np.geomspace(1, 1e-4, 60)


@dataclass(frozen=True)
class SplitAndConquer:
    """Fits a lasso to each of some random subsets, keeps the columns that enough of them chose, and combines the fits.

    Each subset sends back just its votes and a quadratic for its deviance. The answer minimises the quadratics' sum
    over the columns that are kept, and so is not shrunk.

    Args:
        formula, family, link, offset, exposure, power, theta: As for `sy.Lasso`.
        subsets: How many. By default 10, or fewer with under 50,000 rows.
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
        return Lasso(self.formula, penalty=self.penalty, **glm_options(self))

    def recipe(self, source: Source, roles: Roles) -> _Recipe:
        lasso = self._lasso()
        checked = lasso.recipe(source, roles)
        if checked.family.coupled:
            raise SteelyardError("SplitAndConquer has no multinomial family. Use sy.Lasso.")
        return _Recipe.parse(self, checked.family, source, checked.roles, options=self, penalties=lasso.given)


class _Report:
    """What a subset sends back. Its deviance is about `level` - 2 `products` @ b + b @ `gram` @ b, at `centre` + b."""

    def __init__(self, family: Family, encoder: Encoder) -> None:
        layout = encoder.design.columns.layout
        self.gram, self.census = Gram(layout), Census(layout, family)
        self.votes, self.products, self.level = np.zeros(layout.width), np.zeros(layout.width), 0.0
        self.pearson, self.least_curvature = 0.0, np.inf

    def merge(self, other: Self) -> None:
        self.gram.merge(other.gram)
        self.census.merge(other.census)
        self.votes += other.votes
        self.products += other.products
        self.level += other.level
        self.pearson += other.pearson
        self.least_curvature = min(self.least_curvature, other.least_curvature)


@dataclass(frozen=True)
class _Recipe(GLMRecipe):
    options: SplitAndConquer
    penalties: float | Sequence[float] | None

    def plan(self, table: Table, gatherer: Gatherer, workspace: Workspace, seed: int) -> Plan[Fitted]:
        outcome, *variables = yield from learn_variables(self, table)
        columns, rows = Columns(tuple(variables), self.formula.terms), sum(table.part_rows)
        if (width := sum(columns.widths.values())) > MOST_COLUMNS:
            raise SteelyardError(f"SplitAndConquer takes up to {MOST_COLUMNS:,} columns, not {width:,}. Use sy.Lasso.")
        present = rows if self.options.subsets else (yield from sample_rows(table, self.columns[:1], 1))[1]
        count = self.options.subsets or max(min(present // _ROWS_A_SUBSET, _SUBSETS), 2)
        if (self.options.votes or 0) > count:
            raise SteelyardError(f"votes={self.options.votes} is more than the {count:,} subsets.")
        encoder, centre = self.encoder(table, Design.unshifted(columns), outcome), np.zeros(columns.layout.width)
        if glimpse := (yield from peek(encoder.view)):
            encoder = replace(encoder, design=encoder.design.centred_on(glimpse.x, slots=False))
            centre[0] = glimpse.y.mean() * self.family.is_linear
        dealt, store = Dealt(replace(encoder, numbered=True), Folds(count, {}, table.schema, seed)), Store(workspace)
        share = count * max(_SAMPLE_ROWS, _ROWS_A_COEFFICIENT * width) / max(present, 1)
        dealing = partial(Subsets, columns.layout, count, share, store)
        subsets = yield from summarise(dealt.view_once, dealing, "Dealing the rows")
        subsets.partition.flush()
        # Tasks travel to workers, which need none of the table.
        local = replace(encoder, table=replace(frame_table(pl.DataFrame()), schema=table.schema))
        each = (Subset(subsets, number, "precision_weights" in self.roles) for number in range(count))
        report = yield from run_tasks(
            [partial(self._subset, one, local, centre) for one in each], "Fitting the subsets"
        )
        store.discard()
        report.census.dropped = subsets.dropped
        report.census.check(outcome.name, rows)
        return self._combined(encoder, report, centre, count)

    def _subset(self, subset: Subset, encoder: Encoder, centre: Floats) -> _Report:
        report, design = _Report(self.family, encoder), encoder.design
        if (glimpse := next(subset.blocks(), None)) is None:
            return report

        def evaluated(point: Floats) -> Evaluation:
            probe = Probe(State(self.family, point), design.columns.layout, last=True, census=True)
            return subset.run(summarise(encoder.view, partial(Evaluation, probe), ""))

        start, linear = State(self.family, centre.copy()), self.family.is_linear
        if not linear:
            start.coefficients[0] = null_intercept(glimpse, self.family)
            counting = partial(Census, design.columns.layout, self.family)
            # A sample with few events, or few rows of some level, would be a poor start.
            for sample in (True, False):
                census = subset.run(summarise(encoder.view, counting, ""), sample)
                events = census.cells.sum(1) - census.cells[:, 1:].max(1)
                if events[0] >= _SAMPLE_EVENTS * len(centre) and events[census.occupied].min() >= _SAMPLE_EVENTS:
                    break
            start = subset.run(pilot(encoder, census.stored_rows, start, theta=False), sample)
        found = evaluated(start.coefficients)
        assert found.gram and found.census
        if not np.isfinite(objective(found)):
            raise too_large()
        chosen = self._chosen(found, design.columns, subset.subsets.count)
        report.votes += chosen
        if not linear:
            # A quadratic is truest near its own point, and the answer will be near the fit of the chosen columns.
            found = evaluated(
                Factorisation(found.gram, chosen).solve(found.gram.times(start.coefficients) + found.gradient)
            )
        assert found.gram and found.census
        report.gram, report.census, point = found.gram, found.census, found.probe.state.coefficients - centre
        report.pearson, report.least_curvature = found.pearson, found.least_curvature
        report.products = found.gram.times(point) + found.gradient
        report.level = found.deviance + float(point @ (report.products + found.gradient))
        return report

    def _chosen(self, found: Evaluation, columns: Columns, subsets: int) -> Flags:
        """By a lasso on the deviance's quadratic (Wang and Leng, 2007), which for least squares is exact."""
        assert found.gram and found.census
        gram, census, chosen = found.gram, found.census, np.arange(len(found.gradient)) == 0
        own = np.sort(columns.coefficients(census.occupied).columns) if census.stored_rows else np.zeros(1, int)
        if census.rows <= len(own):
            raise SteelyardError(
                f"One of the {subsets:,} subsets has no more rows than columns. Use fewer, or sy.Lasso."
            )
        factors = Factorisation(gram, np.isin(np.arange(len(chosen)), own))
        best = factors.solve(gram.times(found.probe.state.coefficients) + found.gradient)[own]
        least = found.pearson or found.deviance - float(found.gradient @ factors.solve(found.gradient))
        dispersion = (
            max(least, 1e-12 * found.deviance) / (census.rows - len(own)) if self.family.estimates_dispersion else 1
        )
        if not dispersion > 0:
            return chosen
        quadratic = Quadratic(gram.among(own) / census.weight)
        spreads = np.sqrt(np.maximum(quadratic.centred.diagonal(), 0) * census.weight / gram.diagonal[0])
        net = ElasticNet(np.append(0, np.where(spreads > 0, spreads, np.inf)[1:]), np.zeros(len(own)))
        steepest = np.max(np.abs(quadratic.centred @ best)[1:] / net.l1[1:], initial=0)
        ladder = steepest * (1 + 1e-9) * _SHARES if self.penalties is None else np.unique(self.penalties)[::-1]
        point, score, tolerance = np.zeros(len(own)), np.inf, 1e-8 * dispersion / census.weight
        for penalty in ladder:
            point = quadratic.minimise(net.times(penalty), best, 0 * best, point, tolerance)
            bic = 2 * census.weight * quadratic.gain(point - best) / dispersion + np.log(
                census.rows
            ) * np.count_nonzero(point[1:])
            if bic < score:
                score, chosen[own[1:]] = bic, point[1:] != 0
        return chosen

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
        dispersion = (
            (report.pearson or deviance[-1]) / max(census.rows - df[-1], 1) or 1.0
            if self.family.estimates_dispersion
            else 1.0
        )
        measures = {"votes": thresholds, "nonzero": df - 1, "df": df, "deviance": deviance}
        measures["bic"] = deviance / dispersion + np.log(census.rows) * df
        chosen = int(np.argmax(thresholds == given) if given else np.argmin(measures["bic"].round(6)))
        means = gram.times(np.eye(1, len(centre))[0]) / gram.diagonal[0]
        scales = np.sqrt(np.maximum(gram.diagonal / gram.diagonal[0] - means**2, 0))[columns]
        how = f"{'as given' if given else 'chosen by BIC'}, from {count:,} subsets"
        notes, exact = self.notes(encoder, coefficients), self.family.is_linear
        if self.family.name == "binomial" and report.least_curvature < _CERTAIN:
            notes.append(
                "Some fitted chances are all but 0 or 1. If terms predict the outcome perfectly, their estimates mean "
                "nothing: sy.GLM names such terms."
            )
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
