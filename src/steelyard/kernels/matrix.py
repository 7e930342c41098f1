"""A block of a design matrix, with factors kept as codes instead of dummies."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from steelyard.contracts.arrays import Codes, Floats, Indices
from steelyard.kernels import loops

# Up to this many columns our own loop beats BLAS, which must first scale and repack the block.
_NARROW = 60


@dataclass(frozen=True)
class Layout:
    """Dense columns come first. Each *slot* then owns a run of columns, of which a row uses one."""

    dense: int
    slots: tuple[int, ...] = ()

    @cached_property
    def starts(self) -> tuple[int, ...]:
        """The first column of each slot, and last the total."""
        return tuple(int(start) for start in np.cumsum([self.dense, *self.slots]))

    @property
    def width(self) -> int:
        return self.starts[-1]

    @property
    def corner(self) -> int:
        """Columns before the last slot. Past these, X'WX is diagonal."""
        return self.starts[-2] if self.slots else self.dense


@dataclass(frozen=True, eq=False)
class Matrix:
    """Rows of X. Arrays are C-ordered with one *column of X* to a line."""

    layout: Layout
    dense: Floats
    codes: Codes
    """For each slot, the column of X that each row uses."""
    values: Floats
    """The entry in that column; no lines at all when every entry is one."""

    def __len__(self) -> int:
        return self.dense.shape[1]

    def take(self, rows: Indices) -> "Matrix":
        return Matrix(self.layout, self.dense.take(rows, 1), self.codes.take(rows, 1), self.values.take(rows, 1))

    def squared(self) -> "Matrix":
        return Matrix(self.layout, self.dense**2, self.codes, self.values**2)

    def _in_slot(self, slot: int, weights: Floats) -> Floats:
        return weights * self.values[slot] if len(self.values) else weights

    def entries(self) -> tuple[Floats, Indices]:
        """Each row's stored entries and their columns, as two (dense + slots, rows) arrays."""
        values = self.values if len(self.values) else np.ones(self.codes.shape)
        leading = np.broadcast_to(np.arange(self.layout.dense)[:, None], self.dense.shape)
        return np.concatenate([self.dense, values]), np.concatenate([leading, self.codes], dtype=np.int64)

    def times(self, vector: Floats) -> Floats:
        """X @ vector."""
        product = vector[: self.layout.dense] @ self.dense
        if len(self.codes):
            loops.add_lookups(self.codes, self.values, vector, product)
        return product

    def times_matrix(self, matrix: Floats) -> Floats:
        """X @ matrix."""
        product = self.dense.T @ matrix[: self.layout.dense]
        for slot, codes in enumerate(self.codes):
            looked_up = matrix.take(codes, 0)
            product += looked_up * self.values[slot][:, None] if len(self.values) else looked_up
        return product

    def transposed_times(self, vector: Floats) -> Floats:
        """X' @ vector."""
        product = np.zeros(self.layout.width)
        product[: self.layout.dense] = self.dense @ vector
        for slot, codes in enumerate(self.codes):
            loops.add_by_code(codes, self._in_slot(slot, vector), product)
        return product

    def add_gram(self, weights: Floats, lower: Floats, diagonal: Floats) -> None:
        """Add X'diag(weights)X, for weights that are not negative.

        `lower` is (width, corner) and is meaningful below its diagonal only.
        """
        width = self.layout.dense
        square = np.zeros((width + 2, width + 2) if width <= _NARROW else (0, 0))
        loops.add_gram(self.dense, self.codes, self.values, weights, square, lower, diagonal)
        if width > _NARROW:
            scaled = self.dense * np.sqrt(weights)
            square = scaled @ scaled.T
        lower[:width, :width] += square[:width, :width]
        diagonal[:width] += square.diagonal()[:width]

    def add_group_sums(self, weights: Floats, groups: Codes, out: Floats) -> None:
        """out[g] += the weighted sum of the rows in group g. A narrow `out` takes the dense part only."""
        loops.add_dense_by_code(self.dense, 0, groups, weights, out)
        if out.shape[1] > self.layout.dense:
            for slot, codes in enumerate(self.codes):
                loops.add_by_two_codes(groups, codes, self._in_slot(slot, weights), out)

    def _slot_products(self, square: Floats, dense_scale: float) -> Floats:
        products = np.zeros(self.codes.shape)
        if len(self.codes):
            loops.add_own_products(self.dense, self.codes, self.values, square, dense_scale, products)
        return products

    def own_products(self, square: Floats) -> "Matrix":
        """X @ square.T, at the places where X stores an entry and nowhere else."""
        width = self.layout.dense
        dense = square[:width, :width] @ self.dense
        for line, products in zip(square, dense, strict=False):
            loops.add_lookups(self.codes, self.values, line, products)
        return Matrix(self.layout, dense, self.codes, self._slot_products(square, 1.0))

    def quadratic_forms(self, square: Floats) -> Floats:
        """The diagonal of X @ square @ X', for a symmetric square."""
        width = self.layout.dense
        if width <= _NARROW:
            forms = np.zeros(len(self))
            loops.add_dense_forms(self.dense, square, forms)
        else:
            forms = np.einsum("ji,ji->i", square[:width, :width] @ self.dense, self.dense)
        # By symmetry, dense-by-slot terms are met twice.
        for slot, products in enumerate(self._slot_products(square, 2.0)):
            forms += self._in_slot(slot, products)
        return forms
