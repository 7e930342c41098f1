"""Inverses and sandwiches of Gram matrices, kept in factored form.

With a factor of thousands of levels the full square would be most of a fit's memory, and nothing needs it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Floats
from steelyard.kernels.matrix import Layout, Window

type Square = Floats | sparse.csr_array


@dataclass(frozen=True, eq=False)
class Inverse:
    """diag(tail) + root @ root.T. The tail is zero in the layout's corner."""

    layout: Layout
    root: Floats
    tail: Floats

    def times(self, right: Floats) -> Floats:
        """The product with a vector or a matrix."""
        return self.root @ (self.root.T @ right) + (right.T * self.tail).T

    def variances(self, basis: sparse.csr_array) -> Floats:
        """The diagonal of basis @ inverse @ basis.T."""
        return ((basis @ self.root) ** 2).sum(1) + basis.power(2) @ self.tail

    @cached_property
    def window(self) -> Window:
        lines = self.root @ self.root[: self.layout.corner].T
        return Window.symmetric(lines, (self.root**2).sum(1) + self.tail)

    def window_after(self, basis: sparse.csr_array) -> Window:
        """Of basis @ inverse."""
        corner, moved = self.layout.corner, basis @ self.root
        top = moved[:corner] @ self.root.T + basis[:corner].toarray() * self.tail
        diagonal = (moved * self.root).sum(1) + basis.diagonal() * self.tail
        return Window(moved @ self.root[:corner].T, top, diagonal)


@dataclass(frozen=True, eq=False)
class Sandwich:
    """scale * bread @ meat @ bread; or with no meat, scale * bread."""

    bread: Inverse
    meat: Square | None
    scale: float = 1.0

    def times(self, right: Floats) -> Floats:
        product = self.bread.times(right)
        return self.scale * (product if self.meat is None else self.bread.times(self.meat @ product))

    def variances(self, basis: sparse.csr_array) -> Floats:
        """The diagonal of basis @ sandwich @ basis.T."""
        if self.meat is None:
            return self.scale * self.bread.variances(basis)
        root, pulled = self.bread.root, self.meat @ self.bread.root
        low_rank, direct = basis @ root, basis @ sparse.diags_array(self.bread.tail)
        variances = ((low_rank @ (root.T @ pulled) + 2 * (direct @ pulled)) * low_rank).sum(1)
        for start in range(0, len(variances), 512):
            rows = direct[start : start + 512]
            variances[start : start + 512] += rows.multiply(rows @ self.meat).sum(axis=1)
        return self.scale * np.maximum(variances, 0)

    @cached_property
    def window(self) -> Window:
        layout = self.bread.layout
        lines = self.times(np.eye(layout.width, layout.corner))
        return Window.symmetric(lines, self.variances(sparse.eye_array(layout.width, format="csr")))
