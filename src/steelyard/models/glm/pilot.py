"""What a sample of the rows can do in place of passes over all of them."""

from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from steelyard.contracts.arrays import Floats
from steelyard.contracts.plan import Plan, summarise
from steelyard.design.rows import Encoder, Rows
from steelyard.design.weights import total, weighted
from steelyard.models.glm.evaluation import Evaluation, Probe, State
from steelyard.models.glm.steps import Iterate, iterate_at, objective
from steelyard.solvers.factorisation import Factorisation
from steelyard.solvers.newton import NotConverged, minimise

# The next step is about the square of this, well inside the sample's own error.
_TOLERANCE = 0.05
_SHORT_STEP = 0.25
# After a corrected step, the next is about this times its cube.
_CORRECTED_RATE = 0.12


def pilot(sample: Encoder, rows: float, start: State, theta: bool) -> Plan[State]:
    """A start. A light ridge keeps every coefficient finite, whichever levels the sample lacks or separates."""
    columns = sample.design.columns
    active = np.ones(columns.layout.width, bool)
    active[0] = columns.has_constant

    def evaluate(state: State) -> Plan[Evaluation]:
        probe = Probe(state, columns.layout, theta=theta)
        return summarise(sample.view, lambda: Evaluation(probe), "Fitting a sample")

    first = yield from evaluate(start)
    if not np.isfinite(objective(first)):
        return start
    assert first.gram
    # One row's worth of information, on every coefficient but the constant.
    diagonal = first.gram.diagonal
    ridge = np.where(columns.indicators, diagonal[0], diagonal) / rows
    ridge[0] = 0.0

    def penalised(evaluation: Evaluation) -> Iterate:
        assert evaluation.gram
        evaluation.penalise(ridge)
        return replace(iterate_at(evaluation, Factorisation(evaluation.gram, active), 0.0), conclusive=True)

    def advance(point: Iterate, fraction: float, last: bool) -> Plan[Iterate]:
        evaluation = yield from evaluate(point.shortened(columns.indicators.astype(float)).moved(fraction))
        return penalised(evaluation) if np.isfinite(objective(evaluation)) else replace(point, value=np.inf)

    try:
        return (yield from minimise(penalised(first), advance, _TOLERANCE)).moved(1.0)
    except NotConverged:
        return start


class _Remainder:
    """The part of the gradient after a step that Newton's linear approximation leaves out."""

    def __init__(self, state: State, step: Floats) -> None:
        self._state, self._step = state, step
        self.gradient = np.zeros(len(step))
        self.information = 0.0

    def update(self, rows: Rows) -> None:
        eta, before, _ = self._state.terms(rows)
        moves = rows.x.times(self._step)
        left_out = self._state.family.terms(rows.y, eta + moves).score - before.score + before.curvature * moves
        self.gradient += rows.x.transposed_times(weighted(left_out, rows.weights.all))
        self.information += total(before.curvature, rows.weights.all)

    def merge(self, other: Self) -> None:
        self.gradient += other.gradient
        self.information += other.information


def sharpened(sample: Encoder, point: Iterate) -> Plan[Iterate]:
    """Newton's step from all the rows, corrected by the sample's estimate of its error.

    That error is of second order, so a rough estimate of it is enough to save a whole pass.
    """
    if point.change > _SHORT_STEP or point.state.boundary or point.theta_step:
        return point
    step = point.step
    for _ in range(2):
        found = yield from summarise(sample.view, partial(_Remainder, point.state, step), "Fitting a sample")
        step = point.step + point.factors.solve(found.gradient * point.factors.gram.diagonal[0] / found.information)
    # The sample's relative error is about the size of the step, which is also the sample's own error.
    return replace(point, step=step, rate=_CORRECTED_RATE * point.change) if np.isfinite(step).all() else point
