"""The nearest point in some convex sets."""

import numpy as np
from scipy import optimize

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError

_MOST_STEPS, _VALUES_AT_ONCE = 200, 2_000_000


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


def _diagonal_slopes(sizes: Floats, vectors: Floats) -> Floats:
    """Of the positive part's diagonal, in the matrix's own. Only pairs with a positive eigenvalue count."""
    count, first = len(sizes), int(np.searchsorted(sizes, 0, "right"))
    shares = np.ones((count - first, count))
    shares[:, :first] = 2 * sizes[first:, None] / (sizes[first:, None] - sizes[:first])
    slopes, step = np.zeros((count, count)), max(_VALUES_AT_ONCE // count**2, 1)
    for at in range(first, count, step):
        pairs = (vectors[:, at : at + step, None] * vectors[:, None]).reshape(count, -1)
        slopes += pairs * shares[at - first :][:step].ravel() @ pairs.T
    return slopes


def onto_elliptope(point: Floats, diagonal: float = 1.0) -> Floats:
    """The nearest correlation matrix to a symmetric one, by Newton's method on the dual (Qi and Sun, 2006).

    The answer is the positive part of the point with another diagonal, and only that is sought.
    """
    matrix, identity = point / diagonal, np.eye(len(point))
    np.fill_diagonal(matrix, 0)
    rounding = 1e-12 * max(float(np.linalg.norm(matrix)), 1)

    def dual(entries: Floats) -> tuple[float, Floats, Floats]:
        sizes, vectors = np.linalg.eigh(matrix + identity * entries)
        positive = np.maximum(sizes, 0)
        return positive @ positive / 2 - entries.sum(), sizes, vectors

    entries = np.ones(len(matrix))
    value, sizes, vectors = dual(entries)
    for _ in range(_MOST_STEPS):
        gaps = 1 - np.square(vectors) @ np.maximum(sizes, 0)
        if (worst := np.abs(gaps).max()) <= 100 * rounding:
            return diagonal * (vectors * np.maximum(sizes, 0) @ vectors.T)
        step = np.linalg.solve(_diagonal_slopes(sizes, vectors) + identity * min(worst, 1) * 1e-9, gaps)
        # A row that the positive part hardly touches has hardly any slope, and would be sent far too far.
        step *= min(1e13 * rounding / np.abs(step).max(), 1)
        while (found := dual(entries + step))[0] > value - 1e-4 * (gaps @ step) + 1e-13 * (abs(value) + sizes @ sizes):
            step /= 2
        entries, (value, sizes, vectors) = entries + step, found
    raise SteelyardError("The projection on the elliptope did not converge. Check the amplitude.")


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
