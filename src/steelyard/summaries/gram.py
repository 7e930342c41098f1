"""X'WX, stored in the shape that factors give it."""

from typing import Self

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Floats, Indices
from steelyard.kernels.matrix import Layout, Matrix

_SMALL = 250_000


class Gram:
    """A symmetric matrix with a dense corner, a dense border, and beyond those only a diagonal.

    The largest factor takes the diagonal, so its levels cost memory in proportion to their number,
    not its square.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.lower = np.zeros((layout.width, layout.corner))
        self.diagonal = np.zeros(layout.width)

    def update(self, block: tuple[Matrix, Floats]) -> None:
        x, weights = block
        # Short running sums round less, which keeps an exact dependence distinct from a near one.
        target = Gram(self.layout) if self.lower.size <= _SMALL else self
        x.add_gram(weights, target.lower, target.diagonal)
        if target is not self:
            self.merge(target)

    def merge(self, other: Self) -> None:
        self.lower += other.lower
        self.diagonal += other.diagonal

    def plus(self, other: Gram, scale: float = 1.0) -> Gram:
        total = Gram(self.layout)
        total.lower = self.lower + scale * other.lower
        total.diagonal = self.diagonal + scale * other.diagonal
        return total

    def moved(self, layout: Layout, places: Indices) -> Gram:
        """A copy, with the columns at new places."""
        new, entries = Gram(layout), sparse.coo_array(self.whole())
        lines, columns = places[entries.row], places[entries.col]
        below = lines > columns
        new.lower[lines[below], columns[below]], new.diagonal[places] = entries.data[below], self.diagonal
        return new

    def to_record(self) -> dict[str, Floats]:
        return {"lower": self.lower, "diagonal": self.diagonal}

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.diagonal.sum()))

    @property
    def border(self) -> Floats:
        return self.lower[self.layout.corner :]

    def corner(self) -> Floats:
        size = self.layout.corner
        square = np.tril(self.lower[:size], -1)
        square += square.T
        np.fill_diagonal(square, self.diagonal[:size])
        return square

    def among(self, columns: Indices) -> Floats:
        """The square of these columns."""
        if (np.diff(columns) < 0).any():
            ranks = np.argsort(np.argsort(columns))
            return self.among(np.sort(columns))[np.ix_(ranks, ranks)]
        square, leading = np.zeros((len(columns), len(columns))), columns[columns < self.layout.corner]
        square[:, : len(leading)] = np.tril(self.lower[columns][:, leading], -1)
        square += square.T
        np.fill_diagonal(square, self.diagonal[columns])
        return square

    def whole(self) -> Floats | sparse.csr_array:
        """As an ordinary matrix; a sparse one where the diagonal block is most of it."""
        size = self.layout.corner
        tail = sparse.diags_array(self.diagonal[size:])
        if 4 * size > self.layout.width:
            return np.block([[self.corner(), self.border.T], [self.border, tail.toarray()]])
        return sparse.block_array([[self.corner(), self.border.T], [self.border, tail]], format="csr")

    def times(self, other: Floats) -> Floats:
        """The product with a vector or a matrix."""
        size = self.layout.corner
        product = (other.T * self.diagonal).T
        product[:size] = self.corner() @ other[:size] + self.border.T @ other[size:]
        product[size:] += self.border @ other[:size]
        return product
