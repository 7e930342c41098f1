"""Minimising many similar functions at once, so that each step for all of them is a few matrix products."""

from collections.abc import Callable

import numpy as np

from steelyard.contracts.arrays import Floats

_MOST_STEPS = 60
_MEMORY = 8


def minimise_together(
    evaluate: Callable[[Floats], tuple[Floats, Floats]],
    solve: Callable[[Floats], Floats],
    shape: tuple[int, int],
    tolerance: float,
    negligible: float,
) -> Floats:
    """L-BFGS from zero, with one line of `shape` for each function. A line that does not converge is NaN.

    `evaluate` gives values and downhill gradients. `solve` divides lines by a rough Hessian that all share. The
    search ends when the gain in sight is `tolerance` times the typical gain at the start, or is `negligible`.
    """
    point, lengths, scales = np.zeros(shape), np.ones(shape[0]), np.ones(shape[0])
    values, downhill = evaluate(point)
    history: list[tuple[Floats, Floats, Floats]] = []
    for turn in range(_MOST_STEPS + 1):
        step = direction(downhill, history, lambda lines: solve(lines) * scales[:, None])  # noqa: B023
        gains = _dots(step, downhill)
        if not turn:
            goal = max(tolerance * np.median(gains), negligible)
        if not (gains > goal).any() or turn == _MOST_STEPS:
            break
        step *= lengths[:, None]
        new_values, new_downhill = evaluate(point + step)
        better = new_values <= values + 0.1 * goal + 1e-13 * np.abs(values)
        step, change = (np.where(better[:, None], lines, 0.0) for lines in (step, downhill - new_downhill))
        bends = _dots(step, change)
        history = [*history[1 - _MEMORY :], (step, change, np.where(bends > 0, 1 / bends, 0.0))]
        scales = np.where(bends > 0, bends / _dots(change, solve(change)), scales)
        point, downhill = point + step, downhill - change
        values, lengths = np.where(better, new_values, values), np.where(better, 1.0, lengths / 4)
    return np.where((gains <= goal)[:, None], point + step, np.nan)


def _dots(first: Floats, second: Floats) -> Floats:
    return np.einsum("ij,ij->i", first, second)


def direction(
    downhill: Floats, history: list[tuple[Floats, Floats, Floats]], solve: Callable[[Floats], Floats]
) -> Floats:
    shares = []
    for step, change, inverse in reversed(history):
        shares.append(inverse * _dots(step, downhill))
        downhill = downhill - shares[-1][:, None] * change
    found = solve(downhill)
    for (step, change, inverse), share in zip(history, reversed(shares), strict=True):
        found += (share - inverse * _dots(change, found))[:, None] * step
    return found
