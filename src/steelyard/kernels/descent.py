"""Coordinate descent on a quadratic with an elastic-net penalty."""

import numpy as np

from steelyard.contracts.arrays import Floats
from steelyard.kernels.compiling import kernel

_MOST_ROUNDS = 2000
_LEAST_PIVOT = 1e-11


@kernel
def _sweep(square: Floats, slope: Floats, l1: Floats, l2: Floats, point: Floats, all_columns: bool) -> float:
    """`slope` is kept as the downhill gradient of the quadratic. Returns the largest gain of one move."""
    largest = 0.0
    for j in range(len(point)):
        bend = square[j, j] + l2[j]
        if (all_columns or point[j] != 0) and bend > 0:
            pull = slope[j] + square[j, j] * point[j]
            # A column that repeats another is pulled exactly to its threshold, but for rounding.
            beyond = abs(pull) - l1[j] if abs(pull) > l1[j] * (1 + 1e-10) else 0.0
            move = np.sign(pull) * beyond / bend - point[j]
            if move != 0:
                point[j] += move
                largest, line = max(largest, bend * move * move), square[j]
                for k in range(len(point)):
                    slope[k] -= move * line[k]
    return largest


@kernel
def solve_in_place(square: Floats, right: Floats) -> None:
    """By Cholesky's method, in place. A column that earlier ones determine gets zero."""
    size = len(right)
    for j in range(size):
        line, whole = square[j], square[j, j]
        for k in range(j + 1):
            other, total = square[k], line[k]
            for i in range(k):
                total -= line[i] * other[i]
            if k < j:
                line[k] = total * other[k]
            else:
                # The diagonal holds reciprocals.
                line[j] = 1 / np.sqrt(total) if total > _LEAST_PIVOT * whole else 0.0
        for i in range(j):
            right[j] -= line[i] * right[i]
        right[j] *= line[j]
    for j in range(size - 1, -1, -1):
        right[j] *= square[j, j]
        for i in range(j):
            right[i] -= square[j, i] * right[j]


@kernel
def _leap(square: Floats, slope: Floats, l1: Floats, l2: Floats, point: Floats) -> None:
    """Towards the best point with the present signs, as far as the first coefficient that would change its sign."""
    support = np.flatnonzero(point)
    system, step = np.empty((len(support), len(support))), np.empty(len(support))
    for a, j in enumerate(support):
        for b in range(a + 1):
            system[a, b] = square[j, support[b]]
        system[a, a] += l2[j]
        step[a] = slope[j] - l1[j] * np.sign(point[j]) - l2[j] * point[j]
    solve_in_place(system, step)
    length, first = 1.0, -1
    for a, j in enumerate(support):
        if l1[j] > 0 and point[j] * (point[j] + length * step[a]) < 0:
            length, first = -point[j] / step[a], int(j)
    for a, j in enumerate(support):
        move, line = -point[j] if j == first else length * step[a], square[j]
        point[j] += move
        for k in range(len(point)):
            slope[k] -= move * line[k]


@kernel
def level(points: Floats, l1: Floats, l2: Floats) -> None:
    """Where only the differences between lines matter, move each column to where its penalty is least."""
    count, ordered = len(points), np.empty(len(points))
    for j in range(1, points.shape[1]):
        mean, size = 0.0, 0.0
        for k in range(count):
            mean, size, at = mean + points[k, j] / count, size + abs(points[k, j]), k
            while at and ordered[at - 1] > points[k, j]:
                ordered[at], at = ordered[at - 1], at - 1
            ordered[at] = points[k, j]
        # Without a ridge it is a median, and the lower of two, which leaves one line at zero.
        shift = mean if l1[j] == 0 else ordered[(count - 1) // 2]
        for below in range(count + 1 if l2[j] > 0 and size else 0):
            shift = mean - l1[j] * (2 * below - count) / (l2[j] * count)
            if below == count or shift <= ordered[below]:
                shift = max(shift, ordered[below - 1]) if below else shift
                break
        for k in range(count):
            points[k, j] -= shift


@kernel
def descend(
    square: Floats, slope: Floats, l1: Floats, l2: Floats, point: Floats, tolerance: float, coupled: int = 0
) -> bool:
    """Minimise b'(square)b / 2 - c'b + sum(l1 |b| + l2 b^2 / 2) from `point`, where `slope` is c - square @ point.

    Sweeps find the signs, and a linear solve then does what would take correlated columns thousands of sweeps.
    The point may be `coupled` runs of which only the differences matter to the quadratic.
    """
    for _ in range(_MOST_ROUNDS):
        if coupled:
            level(point.reshape(coupled, -1), l1, l2)
        if _sweep(square, slope, l1, l2, point, True) <= tolerance:
            return True
        support, gain = np.count_nonzero(point), np.inf
        # About as many as a solve costs.
        sweeps = 2 + support * support // (8 * len(point))
        while sweeps and gain > tolerance:
            sweeps, gain = sweeps - 1, _sweep(square, slope, l1, l2, point, False)
        if gain > tolerance:
            _leap(square, slope, l1, l2, point)
    return False
