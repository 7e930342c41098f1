"""The nearest point in some convex sets."""

import numpy as np
from scipy import optimize

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError
from steelyard.kernels.elliptope import settle_diagonal


def onto_hypersimplex(point: Floats, cap: float, total: float) -> Floats:
    """Entries from zero to `cap` that add up to `total`. All are shifted alike, and their sum is piecewise linear."""
    values = np.sort(point, None)
    tails = np.append(np.cumsum(values[::-1])[::-1], 0.0)
    shifts = np.sort(np.concatenate([values - cap, values]))[::-1]

    def above(levels: Floats) -> Floats:
        first = np.searchsorted(values, levels)
        return tails[first] - (len(values) - first) * levels

    return np.clip(point - np.interp(total, above(shifts) - above(shifts + cap), shifts), 0, cap)


def onto_l1_ball(point: Floats, radius: float) -> Floats:
    sizes = np.abs(point)
    shifts = (np.cumsum(np.sort(sizes, None)[::-1]) - radius) / np.arange(1, sizes.size + 1)
    return np.sign(point) * np.maximum(sizes - max(shifts.max(), 0.0), 0)


def onto_nuclear_ball(point: Floats, radius: float) -> Floats:
    if np.array_equal(point, point.T):
        sizes, vectors = np.linalg.eigh(point)
        return vectors * onto_l1_ball(sizes, radius) @ vectors.T
    left, sizes, right = np.linalg.svd(point, full_matrices=False)
    return left * onto_l1_ball(sizes, radius) @ right


def onto_elliptope(point: Floats, diagonal: float = 1.0) -> Floats:
    """Positive semidefinite matrices with this diagonal. The point is symmetric."""
    matrix = np.ascontiguousarray(point / diagonal)
    np.fill_diagonal(matrix, 1)
    if not settle_diagonal(matrix, float(np.linalg.norm(matrix))):
        raise SteelyardError("The projection on the elliptope did not converge. Check the amplitude.")
    sizes, vectors = np.linalg.eigh(matrix)
    return vectors * (diagonal * np.maximum(sizes, 0)) @ vectors.T


def onto_hull(point: Floats, vertices: Floats) -> Floats:
    """Of vertices of equal length, one to a line: the best mix of a few, to which those that would help are added."""
    pulls, more = vertices @ point, min(len(vertices), len(point))
    chosen, length = np.argpartition(-pulls, more - 1)[:more], float(np.linalg.norm(vertices[0]))
    goal, least = np.append(np.zeros(len(point)), length), np.inf
    while True:
        # Any best weights, scaled to add up to one, are the best that do.
        system = np.vstack([(vertices[chosen] - point).T, np.full(len(chosen), length)])
        weights = optimize.nnls(system, goal, maxiter=30 * len(chosen))[0]
        chosen, weights = chosen[weights > 0], weights[weights > 0] / weights.sum()
        nearest = weights @ vertices[chosen]
        gap = point - nearest
        pulls, distance = vertices @ gap - nearest @ gap, float(np.linalg.norm(gap))
        if distance >= least or pulls.max() <= 1e-10 * length * (distance + 1e-4 * length):
            return nearest
        best = np.argpartition(-pulls, more - 1)[:more]
        chosen, least = np.union1d(chosen, best[pulls[best] > 0]), distance
