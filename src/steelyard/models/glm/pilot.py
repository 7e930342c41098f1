"""A start from a sample of the rows, good enough that three passes over all of them usually finish."""

from dataclasses import replace

import numpy as np

from steelyard.contracts.plan import Plan, summarise
from steelyard.design.rows import Encoder
from steelyard.models.glm.evaluation import Evaluation, Probe, State
from steelyard.models.glm.steps import Iterate, iterate_at, objective
from steelyard.solvers.factorisation import Factorisation
from steelyard.solvers.newton import NotConverged, minimise

# The next step is about the square of this, well inside the sample's own error.
_TOLERANCE = 0.05


def pilot(sample: Encoder, start: State, theta: bool) -> Plan[State]:
    """A light ridge keeps every coefficient finite, whichever levels the sample lacks or separates."""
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
    ridge = np.where(columns.indicators, diagonal[0], diagonal) / float(sum(sample.table.part_rows))
    ridge[0] = 0.0

    def penalised(evaluation: Evaluation) -> Iterate:
        assert evaluation.gram
        coefficients = evaluation.probe.state.coefficients
        evaluation.deviance += float(ridge @ coefficients**2)
        evaluation.gradient -= ridge * coefficients
        evaluation.gram.diagonal += ridge
        return replace(iterate_at(evaluation, Factorisation(evaluation.gram, active), 0.0), conclusive=True)

    def advance(point: Iterate, fraction: float, last: bool) -> Plan[Iterate]:
        evaluation = yield from evaluate(point.moved(fraction))
        return penalised(evaluation) if np.isfinite(objective(evaluation)) else replace(point, value=np.inf)

    try:
        return (yield from minimise(penalised(first), advance, _TOLERANCE)).moved(1.0)
    except NotConverged:
        return start
