"""Maximising a GLM's likelihood in as few passes as possible."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Flags, Floats
from steelyard.contracts.errors import SteelyardError, counted, quoted
from steelyard.contracts.plan import Plan, summarise, summarise_as
from steelyard.design.basis import user_basis
from steelyard.design.columns import Coefficients
from steelyard.design.rows import Encoder
from steelyard.models.contract import Curvature, Gatherer, Solution
from steelyard.models.glm.census import Census
from steelyard.models.glm.evaluation import Evaluation, Probe, State
from steelyard.models.glm.families import Family
from steelyard.models.glm.null import NullFit, null_intercept
from steelyard.models.glm.pilot import pilot, sharpened
from steelyard.models.glm.preparation import Prepared
from steelyard.models.glm.recipe import GLMRecipe
from steelyard.models.glm.steps import Iterate, iterate_at, objective
from steelyard.solvers.factorisation import Factorisation, independent_in_order
from steelyard.solvers.newton import MOST_EVALUATIONS, NotConverged, minimise
from steelyard.summaries.triangle import Triangle

# Coefficients take the last step, and are exact. Standard errors come from before it, and their relative
# error is at most a few times this. Where passes are cheap, one more is spent.
_TOLERANCE, _CHEAP_TOLERANCE = 5e-5, 1e-8
_CHEAP_ROWS, _CHEAP_WIDTH = 1_500_000, 100
_SMALL_DATA = 20_000
# A Gram matrix loses twice the digits that a QR does. Small data can afford to be fussy.
_LEAST_PIVOT, _SMALL_DATA_PIVOT = 1e-6, 0.05
_PASSES_BEFORE_SUSPECTING_SEPARATION = 4
_MOST_RANKS_LOST = 12
DEPENDENT = "dropped: earlier terms determine it, exactly or very nearly"
SEPARATED = "separation: some outcomes are predicted perfectly, so there is no finite estimate"


class Search:
    """The attributes declared here are settled by the first pass."""

    census: Census
    coefficients: Coefficients
    active: Flags
    """The stored columns that get a coefficient."""
    basis: sparse.csr_array
    _reach: Floats
    _leverage: float
    """A guess at the largest, from the rarest level."""
    _observed: Factorisation
    _rows_just_set_aside: bool

    def __init__(self, prepared: Prepared, family: Family, gatherer: Gatherer, theta: bool = False) -> None:
        self.encoder = encoder = prepared.encoder
        null_start = State(family, np.zeros(encoder.design.columns.layout.width))
        if encoder.design.columns.has_constant and prepared.glimpse:
            null_start.coefficients[0] = null_intercept(prepared.glimpse, family)
        self.null = NullFit(null_start.coefficients[0], encoder.design.columns.has_constant)
        self.passes = 0
        self._null_start = null_start
        self._gatherer = gatherer
        self.estimates_theta = theta
        self._layout = encoder.design.columns.layout
        self._recession_tolerance = 1e-6
        self._ranks_lost = 0

    def run(self, sample: Encoder | None) -> Plan[Iterate]:
        start = self._null_start
        if sample:
            start = yield from pilot(sample, sum(sample.table.part_rows), start, self.estimates_theta)
        point = yield from self.begin(start)
        if start.family.is_linear:
            point = replace(point, rate=0.0)
        elif sample and sample.design is self.encoder.design:
            point = yield from sharpened(sample, point)
        try:
            return (yield from minimise(point, self._advance, self.tolerance()))
        except NotConverged:
            raise SteelyardError(
                f"The fit did not converge in {MOST_EVALUATIONS} passes. Look for extreme values in the outcome "
                "and predictors, or choose another family or link."
            ) from None

    def tolerance(self) -> float:
        cheap = self.census.stored_rows * max(self._layout.dense, _CHEAP_WIDTH) ** 2 <= _CHEAP_ROWS * _CHEAP_WIDTH**2
        return _CHEAP_TOLERANCE if cheap else _TOLERANCE * self._gatherer.tolerance(self.census.rows)

    def freedom(self, final: Iterate) -> float:
        """The degrees of freedom that the rows not set aside have spent."""
        return final.factors.rank

    def finished(self, recipe: GLMRecipe, solution: Solution) -> Solution:
        return solution

    @property
    def left_out(self) -> dict[int, str]:
        """The coefficients that have no column of their own, and why."""
        dropped = self.coefficients.columns[~self.active[self.coefficients.columns]].tolist()
        return dict.fromkeys(dropped, DEPENDENT)

    def _evaluate(self, probe: Probe) -> Plan[Evaluation]:
        self.passes += 1
        if self.estimates_theta:
            self.null.restart()
        if self.null.deviance is None:
            probe = replace(probe, null_intercept=self.null.intercept)
        label = f"Fitting, pass {self.passes}"
        evaluation = yield from summarise(self.encoder.view, lambda: Evaluation(probe), label)
        self._complete(evaluation)
        if evaluation.null:
            self.null.learn(evaluation.null.sums, probe.state.family)
        return evaluation

    def _complete(self, evaluation: Evaluation) -> None:
        """Add whatever the objective has beyond these rows."""

    def _probe(self, state: State) -> Probe:
        return Probe(state, self._layout, theta=self.estimates_theta)

    def begin(self, start: State | None = None) -> Plan[Iterate]:
        """The first pass, which also settles which columns get a coefficient."""
        start = start or self._null_start
        first = yield from self._evaluate(replace(self._probe(start), census=True))
        assert first.census and first.null and first.gram
        self.census = census = first.census
        self._check_census(census)
        if not self.encoder.roles.keys() & {"offset", "exposure"}:
            self.null.settle_without_offset(first.null, census.mean, census.weight)

        if start is not self._null_start:
            # The sample may have missed extreme rows. And rank cannot be judged where weights vanish.
            lopsided = first.least_curvature < 1e-6 * first.gram.diagonal[0] / census.weight
            worse = not (np.isfinite(objective(first)) and first.deviance <= first.null.sums[0])
            if worse or (lopsided and (self._needs_rotation(first) or self._is_deficient(first))):
                first = yield from self._evaluate(self._probe(self._null_start))
        self._check_finite(first)
        if self._needs_rotation(first):
            first = yield from self._rotate(first.probe.state)
        return self._settle_columns(first)

    def _check_census(self, census: Census) -> None:
        columns, outcome = self.encoder.design.columns, self.encoder.outcome.name
        census.check(outcome, sum(self.encoder.table.part_rows))
        self.coefficients = columns.coefficients(census.occupied)
        if self._unpenalised() > census.rows:
            raise too_many_coefficients(len(self.coefficients.names), census.rows, columns.widths)

    def _unpenalised(self) -> int:
        return len(self.coefficients.names)

    def _check_finite(self, evaluation: Evaluation) -> None:
        if not np.isfinite(objective(evaluation)):
            raise SteelyardError(
                "The fit cannot start: some values are too large, or invalid for the link. Rescale any column "
                "beyond 1e150; keep the intercept; and give an exposure as exposure=, since an offset is not logged."
            )

    def _is_deficient(self, evaluation: Evaluation) -> bool:
        assert evaluation.gram
        return independent_in_order(evaluation.gram, self.coefficients.columns).rank < len(self.coefficients.names)

    def _needs_rotation(self, evaluation: Evaluation) -> bool:
        assert evaluation.gram
        design, gram = self.encoder.design, evaluation.gram
        dense = np.arange(self._layout.width) < self._layout.dense
        dense[0] = design.columns.has_constant
        factors = Factorisation(gram, dense)
        least = _SMALL_DATA_PIVOT if self.census.stored_rows <= _SMALL_DATA else _LEAST_PIVOT
        shifts = design.shifts[: self._layout.dense]
        only_rounding = (gram.diagonal[: len(shifts)] < 1e-24 * shifts**2 * gram.diagonal[0]).any()
        return bool(factors.rank < dense.sum() or factors.least_pivot < least or only_rounding)

    def _rotate(self, state: State) -> Plan[Evaluation]:
        """Make the dense columns orthonormal with a streaming QR, and evaluate again."""
        width = self._layout.dense
        triangle = yield from summarise_as(
            self.encoder.view,
            lambda rows: (rows.x.dense.array(), rows.weight),
            lambda: Triangle(width),
            "Telling similar columns apart",
        )
        design, carry = self.encoder.design.rotated_by(triangle.r)
        self.encoder = replace(self.encoder, design=design)
        coefficients = state.coefficients.copy()
        coefficients[:width] = carry @ coefficients[:width]
        evaluation = yield from self._evaluate(
            replace(self._probe(replace(state, coefficients=coefficients)), census=True)
        )
        assert evaluation.census
        self.census = evaluation.census
        return evaluation

    def _settle_columns(self, first: Evaluation) -> Iterate:
        assert first.gram
        design, state, census = self.encoder.design, first.probe.state, self.census
        factors = independent_in_order(first.gram, self.coefficients.columns)
        if not factors.rank:
            raise SteelyardError("Every term is zero in every usable row, so there is nothing to fit.")
        self.active, self._observed = factors.active, factors
        self.basis = user_basis(design, self.active, census.occupied, factors.dependence)
        self._leverage = 1 / census.cells.sum(1)[census.occupied].min()
        self._reach = design.columns.indicators.astype(float)
        self._reach[: self._layout.dense] = census.reach

        # The start may use columns that have no coefficient: express the same fit without them.
        stray = np.where(self.active, 0.0, state.coefficients)
        coefficients = state.coefficients - stray + factors.solve(first.gram.times(stray))
        boundary = state.boundary.extended(*census.pure_cells(design.columns.indicators))
        first.probe = replace(first.probe, state=State(state.family, coefficients, boundary))
        self._rows_just_set_aside = bool(boundary)
        point = iterate_at(first, factors, self._reach)
        # That step still counts the rows just set aside, so it cannot be the last.
        return replace(point, change=max(point.change, 0.1)) if boundary else point

    def _advance(self, point: Iterate, fraction: float, last: bool) -> Plan[Iterate]:
        point = point.shortened(self._reach)
        state = point.moved(fraction)
        if state.family.is_linear:
            return (yield from self._refine(point, state))
        # Error bars go by the expected information, and the observed one may be far from it.
        has_expected = state.family.is_canonical or point.evaluation.probe.last
        drift = point.change if has_expected else 1.0
        ready = last and drift <= self._gatherer.allowed_drift(self._leverage)
        suspect = self.passes >= _PASSES_BEFORE_SUSPECTING_SEPARATION and self.census.has_edge_rows
        evaluation = yield from self._evaluate(
            replace(
                self._probe(state),
                last=last,
                rider=self._gatherer.summary(Curvature(point.factors, self.basis)) if ready else None,
                direction=point.step if suspect and point.change > 1e-4 else None,
            )
        )
        if not objective(evaluation) <= point.value + point.slack:
            return replace(point, value=objective(evaluation))

        assert evaluation.gram
        factors = Factorisation(evaluation.gram, self.active)
        if factors.rank < point.factors.rank and not self._rows_just_set_aside:
            return (yield from self._explain_lost_rank(point, state, factors))
        self._rows_just_set_aside = False
        if not last:
            self._observed = factors
        # The observed information steps better, even when it is a pass old.
        stepping = factors if state.family.is_canonical or factors.rank != self._observed.rank else self._observed
        trial = replace(iterate_at(evaluation, stepping, self._reach), factors=factors)
        if evaluation.recession and (threshold := evaluation.recession.threshold(self._recession_tolerance)):
            return (yield from self._set_aside(trial, point.step / threshold))
        return replace(trial, conclusive=ready and drift <= self._gatherer.allowed_drift(0.0, evaluation.rider))

    def _explain_lost_rank(self, point: Iterate, state: State, factors: Factorisation) -> Plan[Iterate]:
        """Some direction has lost all its weight. Either its rows are separated, or the step went too far."""
        direction = factors.null_space() @ point.step[factors.active & ~factors.free]
        evaluation = yield from self._evaluate(replace(self._probe(state), gram=False, direction=direction))
        if evaluation.recession and (threshold := evaluation.recession.threshold(self._recession_tolerance)):
            evaluation = yield from self._evaluate(self._probe(state.set_aside(direction / threshold)))
            assert evaluation.gram
            return iterate_at(evaluation, Factorisation(evaluation.gram, self.active), self._reach)
        self._ranks_lost += 1
        if self._ranks_lost > _MOST_RANKS_LOST:
            raise SteelyardError(
                "The fit did not converge: some rows carry under a ten-billionth of the weight of others, and a "
                "coefficient rests on them. Choose a reference level with a typical mean, or another family or link."
            )
        return replace(point, value=np.inf)

    def _refine(self, point: Iterate, state: State) -> Plan[Iterate]:
        """Least squares keeps its Gram matrix, and every step: a gain can be below the deviance's rounding."""
        rider = self._gatherer.summary(Curvature(point.factors, self.basis))
        evaluation = yield from self._evaluate(replace(self._probe(state), gram=False, last=True, rider=rider))
        return replace(iterate_at(evaluation, point.factors, self._reach), value=point.value, conclusive=True)

    def _set_aside(self, point: Iterate, direction: Floats) -> Plan[Iterate]:
        """Separation leaves the other rows unable to fix that direction. An outlier looks alike, but does not."""
        state = point.state.set_aside(direction)
        evaluation = yield from self._evaluate(self._probe(state))
        assert evaluation.gram and point.evaluation.recession
        factors = Factorisation(evaluation.gram, self.active)
        if factors.rank < point.factors.rank:
            return iterate_at(evaluation, factors, self._reach)
        self._recession_tolerance = point.evaluation.recession.harm / 100
        return point


def too_many_coefficients(count: int, rows: float, widths: dict[str, int]) -> SteelyardError:
    widest = max(widths, key=lambda name: widths[name])
    blame = f", {widths[widest]:,} of them for {quoted(widest)}" if widths[widest] > 2 else ""
    return SteelyardError(
        f"The data has only {counted(rows, 'usable row')} for {count:,} coefficients{blame}. "
        "Use fewer terms, or a penalised model such as the lasso, sy.Lasso."
    )
