"""Solving with a Gram matrix, which may be singular."""

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from steelyard.contracts.arrays import Flags, Floats, Indices
from steelyard.solvers.inverse import Inverse
from steelyard.summaries.gram import Gram

# A column is dependent when other columns explain all but this share of its sum of squares.
DEPENDENT = 1e-10
_NOISE = 1e-7
_BATCH = 256


class Factorisation:
    """A pivoted Cholesky factorisation of the `active` columns, after eliminating the diagonal block.

    It acts as a generalised inverse: columns that are inactive or dependent get zero.
    `sizes` is the diagonal against which dependence is judged, if not the matrix's own.
    """

    def __init__(self, gram: Gram, active: Flags, sizes: Floats | None = None) -> None:
        self.gram, self.active = gram, active
        split = gram.layout.corner
        self._sizes = sizes = gram.diagonal if sizes is None else sizes
        self.free = active & (gram.diagonal > DEPENDENT * sizes) & (gram.diagonal > 1e-290)
        """The columns that are solved for."""
        tail = np.divide(1, gram.diagonal, out=np.zeros(len(sizes)), where=self.free & (np.arange(len(sizes)) >= split))
        tail_root = np.sqrt(tail[split:, None])

        head = np.flatnonzero(self.free[:split])
        scale = sizes[head] ** -0.5
        border = gram.border[:, head] * scale * tail_root
        schur = gram.corner()[np.ix_(head, head)] * scale * scale[:, None]
        schur -= border.T @ border
        # LAPACK applies its tolerance from the second pivot on.
        if len(head) and schur.diagonal().max() > DEPENDENT:
            schur, pivots, rank, _ = lapack.dpstrf(schur.T, tol=DEPENDENT, lower=True, overwrite_a=True)
        else:
            pivots, rank = np.arange(len(head)) + 1, 0
        order = pivots[:rank] - 1
        self.free[head[pivots[rank:] - 1]] = False
        self.least_pivot = float(schur.diagonal()[:rank].min(initial=1.0)) ** 2
        """The smallest share of a free column that the others leave unexplained, roughly."""

        triangle = np.tril(lapack.dtrtri(schur[:rank, :rank], lower=True)[0]).T if rank else np.zeros((0, 0))
        root = np.zeros((len(sizes), rank))
        root[head[order]] = triangle * scale[order][:, None]
        root[split:] = -(border[:, order] * tail_root) @ triangle
        self.inverse = Inverse(gram.layout, root, tail)

    @property
    def rank(self) -> int:
        return int(self.free.sum())

    def solve(self, right: Floats) -> Floats:
        return self.inverse.times(right)

    def dependence(self, columns: Indices) -> sparse.csr_array:
        """For each column, one unit of it less its regression on the free columns."""
        lengths = np.sqrt(self._sizes)
        batches = [sparse.csc_array((len(lengths), 0))]
        for start in range(0, len(columns), _BATCH):
            batch = columns[start : start + _BATCH]
            units = np.zeros((len(lengths), len(batch)))
            units[batch, np.arange(len(batch))] = 1.0
            mixes = units - self.solve(self.gram.times(units))
            # Between indicator columns the true weights are whole numbers, and a large shift
            # would magnify their rounding errors.
            whole = np.round(mixes)
            exact = np.abs(mixes - whole) * lengths[:, None] <= _NOISE * lengths[batch]
            batches.append(sparse.csc_array(np.where(exact, whole, mixes)))
        return sparse.hstack(batches, format="csr")

    def null_space(self) -> sparse.csr_array:
        """Directions among the active columns in which the matrix is zero."""
        return self.dependence(np.flatnonzero(self.active & ~self.free))


def independent_in_order(gram: Gram, order: Indices) -> Factorisation:
    """Factorise the columns in `order`, leaving out each that earlier ones determine."""
    active = np.zeros(gram.layout.width, bool)
    active[order] = gram.diagonal[order] > 1e-290
    while (factors := Factorisation(gram, active)).rank < active.sum():
        null = (factors.null_space().toarray() * np.sqrt(gram.diagonal)[:, None])[order]
        active = active.copy()
        active[order[_last_pivots(null)]] = False
    return factors


def _last_pivots(null: Floats) -> list[int]:
    """Eliminating from the bottom row up finds the latest member of each dependence."""
    null /= np.abs(null).max(0)
    pivots: list[int] = []
    for row in range(len(null) - 1, -1, -1):
        line = null[row]
        best = int(np.abs(line).argmax())
        if abs(line[best]) > 1e-4:
            pivots.append(row)
            rows, others = np.flatnonzero(null[:row, best]), np.flatnonzero(line)
            null[np.ix_(rows, others)] -= np.outer(null[rows, best], line[others] / line[best])
    return pivots
