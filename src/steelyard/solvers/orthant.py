"""Limited-memory quasi-Newton steps under an elastic net (Andrew and Gao, 2007). Each evaluation is one pass."""

from collections.abc import Callable

import numpy as np

from steelyard.contracts.arrays import Flags, Floats
from steelyard.contracts.plan import Plan
from steelyard.solvers.together import direction

_MOST_STEPS = 2000
MEMORY = 5


def minimise_orthantwise(
    evaluate: Callable[[Floats], Plan[tuple[Floats, Floats]]],
    l1: Floats,
    l2: Floats,
    bends: Floats,
    start: Floats,
    tolerance: float,
) -> Plan[tuple[Floats, Flags]]:
    """One line of each array for each function. `evaluate` gives the smooth part's values and downhill gradients,
    and `bends` is a guess at its Hessian's diagonal. Also says which lines converged."""
    usable = np.isfinite(l1)
    l1, ease = np.where(usable, l1, 0.0), np.where(usable & (bends + l2 > 0), 1 / (bends + l2), 0.0)

    def penalised(point: Floats) -> Plan[tuple[Floats, Floats]]:
        values, downhill = yield from evaluate(point)
        return values + np.vecdot(np.abs(point), l1 + l2 * np.abs(point) / 2), (downhill - l2 * point) * usable

    point, lengths, scales = start * usable, np.ones(len(start)), np.ones(len(start))
    values, downhill = yield from penalised(point)
    history: list[tuple[Floats, Floats, Floats]] = []
    for _ in range(_MOST_STEPS):
        signs = np.where(point != 0, np.sign(point), np.sign(downhill))
        free = (point != 0) | (np.abs(downhill) > l1)
        steepest = (downhill - l1 * signs) * free
        if (done := np.vecdot(steepest, steepest * ease) <= tolerance).all():
            break
        # The curvature that was seen counts only among the columns that may move.
        seen = [(step * free, change * free) for step, change, _ in history]
        pairs = [(s, c, np.where((b := np.vecdot(s, c)) > 0, 1 / b, 0.0)) for s, c in seen]
        step = direction(steepest, pairs, lambda lines: lines * ease * scales[:, None]) * free  # noqa: B023
        trial = point + step * (lengths * ~done)[:, None]
        trial[(trial * signs < 0) & (l1 > 0)] = 0.0
        new_values, new_downhill = yield from penalised(trial)
        better = new_values <= values + 1e-14 * np.abs(values)
        step, change = (np.where(better[:, None], lines, 0.0) for lines in (trial - point, downhill - new_downhill))
        products = np.vecdot(step, change)
        if (better & ~done).any():
            history = [*history[1 - MEMORY :], (step, change, products)]
        scales = np.where(products > 0, products / np.vecdot(change * free, change * ease), scales)
        point, downhill = np.where(better[:, None], trial, point), downhill - change
        values, lengths = (
            np.where(better, new_values, values),
            np.where(better, np.minimum(4 * lengths, 1), lengths / 4),
        )
    return point, done
