"""The nearest correlation matrix, by Newton's method on the dual (Qi and Sun, 2006).

It is the positive part of the given matrix with another diagonal, and only that diagonal is sought.
"""

import numpy as np

from steelyard.contracts.arrays import Floats
from steelyard.kernels.compiling import kernel
from steelyard.kernels.descent import solve_in_place

_MOST_TRIALS = 2000


@kernel
def _slopes(sizes: Floats, vectors: Floats, out: Floats) -> None:
    """Of the positive part's diagonal, in the matrix's own. Only pairs with a positive eigenvalue count."""
    count = len(sizes)
    pairs, shared = np.empty((count, count)), np.empty((count, count))
    for a in range(count):
        if sizes[a] > 0:
            for i in range(count):
                for b in range(count):
                    pairs[i, b] = vectors[i, a] * vectors[i, b]
                    shared[i, b] = pairs[i, b] * (1 if sizes[b] > 0 else 2 * sizes[a] / (sizes[a] - sizes[b]))
            product = shared @ pairs.T
            for i in range(count):
                for j in range(count):
                    out[i, j] += product[i, j]


@kernel
def settle_diagonal(matrix: Floats, size: float) -> bool:
    """In place, and whether it converged. `size` is its Frobenius norm."""
    count = len(matrix)
    step, gaps, least, fall = np.zeros(count), np.empty(count), np.inf, 0.0
    for _ in range(_MOST_TRIALS):
        sizes, vectors = np.linalg.eigh(matrix)
        value = worst = longest = 0.0
        for i in range(count):
            value, gaps[i] = value + max(sizes[i], 0) ** 2 / 2 - matrix[i, i], 1
            for a in range(count):
                gaps[i] -= vectors[i, a] ** 2 * max(sizes[a], 0)
            worst = max(worst, abs(gaps[i]))
        if worst <= 1e-10 * size:
            return True
        if value > least - 1e-4 * fall + 1e-13 * size * size:
            fall /= 2
            for i in range(count):
                step[i] /= 2
                matrix[i, i] -= step[i]
            continue
        slopes, least, fall = np.zeros((count, count)), value, 0.0
        _slopes(sizes, vectors, slopes)
        for i in range(count):
            slopes[i, i], step[i] = slopes[i, i] + 1e-9 * min(worst, 1), gaps[i]
        solve_in_place(slopes, step)
        for i in range(count):
            longest = max(longest, abs(step[i]))
        for i in range(count):
            # A row that the positive part hardly touches has hardly any slope, and would be sent far too far.
            step[i] *= min(10 * size / longest, 1)
            matrix[i, i], fall = matrix[i, i] + step[i], fall + gaps[i] * step[i]
    return False
