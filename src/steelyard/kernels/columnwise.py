"""Coordinate descent on the columns themselves, for when they are too many for X'WX.

`x` is (dense, indptr, indices, data): dense columns, one a line, and then compressed sparse ones.
The first column is the constant. It is never stepped: the others act as if centred, and it follows them.
"""

import numpy as np
from numpy.typing import NDArray

from steelyard.contracts.arrays import Floats, Indices
from steelyard.kernels.compiling import kernel
from steelyard.kernels.descent import solve_in_place

Stored = tuple[Floats, Indices, NDArray[np.uint32], Floats]
_MOST_SWEEPS = 20_000
_MEMORY = 5


@kernel
def _dot(x: Stored, j: int, weights: Floats, values: Floats) -> float:
    dense, indptr, indices, data = x
    total = 0.0
    if j < len(dense):
        line = dense[j]
        for i in range(len(line)):
            total += line[i] * weights[i] * values[i]
    else:
        for at in range(np.uint64(indptr[j - len(dense)]), np.uint64(indptr[j - len(dense) + 1])):
            total += data[at] * weights[indices[at]] * values[indices[at]]
    return total


@kernel
def _add(x: Stored, j: int, amount: float, out: Floats) -> None:
    dense, indptr, indices, data = x
    if j < len(dense):
        line = dense[j]
        for i in range(len(line)):
            out[i] += amount * line[i]
    else:
        for at in range(np.uint64(indptr[j - len(dense)]), np.uint64(indptr[j - len(dense) + 1])):
            out[indices[at]] += amount * data[at]


@kernel
def add_columns(x: Stored, columns: Indices, amounts: Floats, out: Floats) -> None:
    for a in range(len(columns)):
        _add(x, columns[a], amounts[a], out)


@kernel
def _moments(x: Stored, j: int, weights: Floats, pulls: Floats) -> tuple[float, float, float]:
    dense, indptr, indices, data = x
    first = second = pull = 0.0
    if j < len(dense):
        line = dense[j]
        for i in range(len(line)):
            first, second, pull = (
                first + line[i] * weights[i],
                second + line[i] * line[i] * weights[i],
                pull + line[i] * pulls[i],
            )
    else:
        for at in range(np.uint64(indptr[j - len(dense)]), np.uint64(indptr[j - len(dense) + 1])):
            own = data[at] * weights[indices[at]]
            first, second, pull = first + own, second + own * data[at], pull + data[at] * pulls[indices[at]]
    return first, second, pull


@kernel
def _value(weights: Floats, pulls: Floats, moves: Floats, l1: Floats, l2: Floats, point: Floats) -> float:
    """With the constant at its best."""
    value = left = weight = 0.0
    for i in range(len(moves)):
        value += moves[i] * (weights[i] * moves[i] / 2 - pulls[i])
        left, weight = left + pulls[i] - weights[i] * moves[i], weight + weights[i]
    for a in range(len(point)):
        value += abs(point[a]) * (l1[a] + l2[a] * abs(point[a]) / 2)
    return value - left * left / weight / 2


@kernel
def _extrapolate(points: Floats, history: Floats, point: Floats, moves: Floats) -> None:
    """Anderson's mix of the last sweeps (Bertrand and Massias, 2021)."""
    square, mix = np.zeros((_MEMORY, _MEMORY)), np.ones(_MEMORY)
    for k in range(_MEMORY):
        for other in range(k + 1):
            total = 0.0
            for a in range(len(point)):
                total += (points[k + 1, a] - points[k, a]) * (points[other + 1, a] - points[other, a])
            square[k, other] = total
    solve_in_place(square, mix)
    whole, point[:], moves[:] = mix.sum(), 0.0, 0.0
    for k in range(_MEMORY):
        for a in range(len(point)):
            point[a] += mix[k] / whole * points[k + 1, a]
        for i in range(len(moves)):
            moves[i] += mix[k] / whole * history[k + 1, i]


@kernel
def descend_columns(
    x: Stored,
    columns: Indices,
    row_terms: tuple[Floats, Floats],
    net: tuple[Floats, Floats],
    point: Floats,
    moves: Floats,
    goal: tuple[float, float],
) -> tuple[float, float]:
    """Minimise sum(weights m^2 / 2 - pulls m) plus the penalty, where m is the change in each row's predictor.

    `point` and `net` are of the `columns`, and `moves` starts as zeros. Sweeps end once no move gains more than
    the larger of goal[0], and goal[1] times the first sweep's best. Returns that first gain, and the constant's step.
    """
    (weights, pulls), (l1, l2), count = row_terms, net, len(columns)
    weight, left = weights.sum(), pulls.sum()
    sums, bends, pulled = np.empty(count), np.empty(count), np.empty(count)
    for a in range(count):
        sums[a], second, pulled[a] = _moments(x, columns[a], weights, pulls)
        bends[a] = max(second - sums[a] * sums[a] / weight, 1e-12 * second)
    points, history = np.empty((_MEMORY + 2, count)), np.empty((_MEMORY + 2, len(moves)))
    first, tolerance, held, everything = float(left * left / weight), goal[0], 0, True
    for sweep in range(_MOST_SWEEPS):
        largest = 0.0
        for a in range(count):
            if (everything or point[a] != 0) and bends[a] + l2[a] > 0:
                pull = pulled[a] - _dot(x, columns[a], weights, moves) - sums[a] * left / weight + bends[a] * point[a]
                beyond = abs(pull) - l1[a] if abs(pull) > l1[a] * (1 + 1e-10) else 0.0
                move = np.sign(pull) * beyond / (bends[a] + l2[a]) - point[a]
                if move != 0:
                    point[a], left = point[a] + move, left - move * sums[a]
                    largest = max(largest, (bends[a] + l2[a]) * move * move)
                    _add(x, columns[a], move, moves)
        if not sweep:
            first = max(first, largest)
            tolerance = max(tolerance, goal[1] * largest)
        if everything and not largest > tolerance:
            break
        everything = not largest > tolerance or sweep % (4 * _MEMORY + 4) == 0
        points[held], history[held], held = point, moves, held + 1
        if held > _MEMORY and not everything:
            _extrapolate(points, history, points[-1], history[-1])
            if _value(weights, pulls, history[-1], l1, l2, points[-1]) < _value(weights, pulls, moves, l1, l2, point):
                point[:], moves[:] = points[-1], history[-1]
                left = pulls.sum() - _dot(x, 0, weights, moves)
        held %= _MEMORY + 1
    moves += left / weight
    return first, left / weight
