"""Multinomial logistic regression by Newton's method, with the first class as the reference."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Flags, Floats
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.plan import Plan, Summary, summarise, summarise_pieces
from steelyard.contracts.source import Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.basis import touched_by
from steelyard.design.rows import Encoder, Rows
from steelyard.design.weights import total, weighted
from steelyard.models.classes.predictor import by_class
from steelyard.models.classes.stacking import Stack
from steelyard.models.classes.survey import labels_of, settle_columns
from steelyard.models.contract import Curvature, Gatherer, Scores, Solution, gather
from steelyard.models.glm.classes import Softmax
from steelyard.models.glm.families import Terms
from steelyard.models.glm.preparation import prepare
from steelyard.models.glm.recipe import GLMRecipe
from steelyard.models.glm.search import SEPARATED, Search
from steelyard.models.glm.statistics import likelihood_statistics
from steelyard.solvers.factorisation import Factorisation
from steelyard.solvers.newton import NotConverged, minimise
from steelyard.summaries.gram import Gram
from steelyard.summaries.groups import BlockGram

MOST_COEFFICIENTS = 4000
_PILOT_TOLERANCE, _TOLERANCE, _CHEAP_TOLERANCE, _CHEAP_ROWS = 0.03, 5e-5, 1e-8, 100_000
_LONGEST_STEP = 1.5
# A log odds whose exponential is exactly zero.
_NEVER = -1e4
_FAINT = 1e-4
_ROWS_AT_ONCE = 8000


@dataclass(frozen=True, eq=False)
class _At:
    loss: Softmax
    lines: Floats
    """One a class."""

    def terms(self, rows: Rows) -> Terms:
        return self.loss.terms(rows.y, np.array([rows.x.times(line) for line in self.lines]))


class _Sums:
    def __init__(self, stack: Stack, at: _At) -> None:
        self._at = at
        self.deviance, self.downhill = 0.0, np.zeros(stack.places.shape)
        self.gram = BlockGram(stack.single, stack.copies, coupled=True)

    def update(self, block: Rows) -> None:
        # In runs that stay in the cache while every pair of classes goes over them.
        for rows in block.runs(_ROWS_AT_ONCE):
            terms, weights = self._at.terms(rows), rows.weights.all
            self.deviance += total(terms.deviance, weights)
            self.downhill += [rows.x.transposed_times(weighted(score, weights)) for score in terms.score[1:]]
            self.gram.add(rows.x, rows.weight, terms.curvature[1:], self._at.loss.chances(rows.y, terms)[1:])

    def merge(self, other: Self) -> None:
        self.deviance += other.deviance
        self.downhill += other.downhill
        self.gram.merge(other.gram)


@dataclass(frozen=True, eq=False)
class _Point:
    coefficients: Floats
    value: float
    factors: Factorisation
    step: Floats
    change: float
    rate: float = 0.0
    conclusive: bool = True

    @property
    def slack(self) -> float:
        return 1e-12 * self.value + 1e-12


@dataclass(frozen=True, eq=False)
class _Newton:
    """A direction is given up once its information is a negligible share of what its columns could hold.

    That is how separation ends: the coefficients along it are left large, and are withheld.
    """

    stack: Stack
    squares: Gram
    """X'WX of one copy."""
    active: Flags
    indicators: Flags
    barred: Floats
    """By class: what keeps it out of the levels in which it has no rows."""

    def at(self, coefficients: Floats) -> _At:
        lines = self.barred.copy()
        lines[1:] += coefficients[self.stack.places]
        return _At(Softmax(classes=len(lines)), lines)

    def factorised(self, gram: Gram, caution: float = 1.0) -> Factorisation:
        return Factorisation(gram, self.active, caution * self.stack.stacked(self.squares.diagonal))

    def unbounded(self, factors: Factorisation) -> sparse.csr_array:
        """The directions that were given up. What little information they have left ties them faintly to all others."""
        null, lengths = factors.null_space().toarray(), np.sqrt(self.stack.stacked(self.squares.diagonal))[:, None]
        return sparse.csr_array(null * (np.abs(null * lengths) > _FAINT * np.abs(null * lengths).max(0, initial=0)))

    def run(self, encoder: Encoder, start: Floats, tolerance: float, ridge: Floats | float = 0.0) -> Plan[_Point]:
        stack, squares = self.stack, self.squares

        def size(step: Floats) -> float:
            """Its typical effect on a log odds. A rare level would hardly show in an average."""
            lines = step[stack.places].T
            typical = np.sqrt(np.abs(np.vecdot(lines.T, squares.times(lines).T)).max() / squares.diagonal[0])
            return float(max(typical, np.abs(lines[self.indicators]).max(initial=0) / 5))

        def evaluate(coefficients: Floats) -> Plan[_Point]:
            sums = yield from summarise(encoder.view, partial(_Sums, stack, self.at(coefficients)), "Fitting")
            gram, value = stack.gram(sums.gram), sums.deviance + float((ridge * coefficients) @ coefficients)
            gram.diagonal += ridge
            factors = self.factorised(gram)
            step = factors.solve(stack.stacked(sums.downhill) - ridge * coefficients)
            return _Point(coefficients, value if np.isfinite(step.sum()) else np.inf, factors, step, size(step))

        def advance(point: _Point, fraction: float, last: bool) -> Plan[_Point]:
            allowed = _LONGEST_STEP + size(point.coefficients)
            return evaluate(point.coefficients + fraction * min(1.0, allowed / point.change) * point.step)

        return (yield from minimise((yield from evaluate(start)), advance, tolerance))


@dataclass(frozen=True)
class MultinomialRecipe(GLMRecipe):
    def plan(self, table: Table, gatherer: Gatherer, workspace: Workspace, seed: int) -> Plan[Solution]:
        prepared = yield from prepare(self, table, gatherer, workspace)
        columns, classes = prepared.encoder.design.columns, len(labels_of(prepared.encoder).values)
        if (count := (classes - 1) * columns.layout.width) > MOST_COEFFICIENTS:
            raise SteelyardError(
                f"{classes:,} classes of {quoted(prepared.encoder.outcome.name)} make {count:,} coefficients, and the "
                f"limit is {MOST_COEFFICIENTS:,}. Merge classes or levels, or use sy.Lasso."
            )
        search, squares, sums = yield from settle_columns(prepared, gatherer)
        stack, census, encoder = Stack(columns.layout, len(sums) - 1), search.census, search.encoder
        barred = _NEVER * ((sums == 0) & columns.indicators & census.occupied)
        newton = _Newton(stack, squares, stack.stacked(search.active), columns.indicators, barred)
        start = np.zeros(stack.layout.width)
        start[stack.places[:, 0]] = np.log(sums[1:, 0] / sums[0, 0])
        try:
            if prepared.sample:
                # One row's worth of information keeps every coefficient finite, whatever the sample lacks.
                ridge = np.where(columns.indicators, squares.diagonal[0], squares.diagonal) / census.stored_rows / 4
                sample = replace(prepared.sample, design=encoder.design, outcome=encoder.outcome)
                pilot = yield from newton.run(sample, start, _PILOT_TOLERANCE, stack.stacked(ridge))
                start = pilot.coefficients + pilot.step
            tolerance = _CHEAP_TOLERANCE if census.stored_rows <= _CHEAP_ROWS else _TOLERANCE
            point = yield from newton.run(encoder, start, tolerance)
        except NotConverged:
            raise SteelyardError("The fit did not converge. Look for extreme values, or use sy.Lasso.") from None
        return (yield from self._solution(search, newton, point, sums[:, 0], gatherer))

    def _solution(
        self, search: Search, newton: _Newton, point: _Point, weights: Floats, gatherer: Gatherer
    ) -> Plan[Solution]:
        stack, census, encoder, labels = newton.stack, search.census, search.encoder, labels_of(search.encoder).values
        estimates, basis = point.coefficients + point.step, stack.basis(search.basis)
        factors, at = newton.factorised(point.factors.gram, 100), newton.at(estimates)
        curvature, windows = Curvature(factors, basis), stack.windows(factors.inverse.root, factors.inverse.tail)
        negligible = 0.0 if "sampling_weights" in self.roles else gatherer.negligible_leverage

        def pieces(rows: Rows) -> Any:
            return stack.scores(rows, at.loss.chances(rows.y, at.terms(rows)), windows, negligible)

        def revisit(summary: Callable[[], Summary[Scores]], label: str) -> Plan[Any]:
            return summarise_pieces(encoder.view, pieces, summary, label)

        withheld = dict.fromkeys(np.flatnonzero(touched_by(basis, newton.unbounded(factors))).tolist(), SEPARATED)
        withheld |= {int(at): why for column, why in search.left_out.items() for at in stack.places[:, column]}
        deviance, count = (
            point.value - float(point.step @ point.factors.gram.times(point.step)),
            int(newton.active.sum()),
        )
        null = -2 * weights @ np.log(weights / weights.sum())
        likelihood = np.nan if "sampling_weights" in self.roles else -deviance / 2
        coefficients = by_class(search.coefficients, labels[1:], stack.places)
        references = {encoder.outcome.name: str(labels[0]), **coefficients.references}
        return Solution(
            title=f"{self.family.title}: {self.shown}",
            predictor=self.classifier(encoder, census.occupied, at.lines),
            coefficients=replace(coefficients, references=references),
            estimates=estimates,
            basis=basis,
            withheld=withheld,
            statistics=likelihood_statistics(deviance, float(null), likelihood, count, census.rows),
            rows_used=census.stored_rows,
            dropped=dict(census.dropped),
            notes=self.notes(encoder, search.coefficients),
            curvature=curvature,
            rows=census.rows,
            rank=factors.rank / stack.copies,
            dispersion=None,
            cautious_dispersion=1.0,
            gathered=(yield from gather(gatherer, curvature, revisit)),
            revisit=revisit,
            refit=None,
        )
