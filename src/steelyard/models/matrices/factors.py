"""A matrix as the product of two thin ones, with a line for each row and each column.

Lines begin with two places for the biases: (bias, 1) for a row and (1, bias) for a column. So an entry is just the
product of two lines. They are padded with zeros to whole vectors.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from steelyard.contracts.arrays import Floats, Singles
from steelyard.kernels import factors as loops
from steelyard.kernels.hashing import uniforms
from steelyard.kernels.vectors import LANES
from steelyard.models.matrices.entries import Cells

BIASES = 2
# A component is gone if the root of its mean square is this small, where values have a size of about one.
_NEGLIGIBLE = 1e-4


def blank_lines(count: int, rank: int) -> Singles:
    """They begin on a cache line, so that each touches as few as it can."""
    width = -(-(BIASES + rank) // LANES) * LANES
    room = np.zeros(count * width + 16, np.float32)
    return room[-room.ctypes.data % 64 // 4 :][: count * width].reshape(count, width)


def random_lines(key: np.uint64, count: int, width: int) -> Singles:
    """With a mean of zero and a variance of one."""
    return ((uniforms(key, count * width) - 0.5) * 12**0.5).astype(np.float32).reshape(count, width)


def balancing(grams: Sequence[Floats]) -> list[Floats]:
    """From the Gram matrices of two factors: what to multiply each by so that both have the same diagonal one.

    That has their product's singular values, and is the form with the least sum of squares.
    """
    roots = [vectors * np.sqrt(np.maximum(sizes, 0)) for sizes, vectors in map(np.linalg.eigh, grams)]
    left, sizes, right = np.linalg.svd(roots[0].T @ roots[1])
    eased = np.where(sizes > 1e-7 * sizes.max(initial=0) + 1e-30, sizes, np.inf) ** -0.5
    return [roots[1] @ right.T * eased, roots[0] @ left * eased]


@dataclass(frozen=True, eq=False)
class Factors:
    lines: tuple[Singles, Singles]
    rank: int
    noise: float = 1.0
    """The mean squared error of the entries that it was fitted to."""

    @classmethod
    def of(cls, factors: Sequence[np.ndarray], biases: Sequence[np.ndarray], noise: float = 1.0) -> Factors:
        rank = factors[0].shape[1]
        rows, columns = (blank_lines(len(own), rank) for own in factors)
        for side, lines in enumerate((rows, columns)):
            lines[:, side], lines[:, 1 - side], lines[:, BIASES : BIASES + rank] = biases[side], 1, factors[side]
        return cls((rows, columns), rank, noise)

    @classmethod
    def empty(cls, shape: tuple[int, int]) -> Factors:
        return cls.of([np.empty((count, 0)) for count in shape], [np.zeros(1)] * 2)

    @property
    def factors(self) -> list[Singles]:
        return [lines[:, BIASES : BIASES + self.rank] for lines in self.lines]

    @property
    def biases(self) -> list[Singles]:
        return [lines[:, side] for side, lines in enumerate(self.lines)]

    @property
    def sizes(self) -> Floats:
        """The singular values, if it is balanced."""
        return np.sqrt(np.prod([np.einsum("ij,ij->j", own, own).astype(float) for own in self.factors], 0))

    @property
    def living(self) -> int:
        """The components that matter. If it is balanced, they are the first."""
        return int((self.sizes > _NEGLIGIBLE * np.sqrt(len(self.lines[0]) * len(self.lines[1]))).sum())

    def with_factors(self, factors: Sequence[np.ndarray]) -> Factors:
        return Factors.of(factors, self.biases, self.noise)

    def first(self, rank: int) -> Factors:
        return self if rank >= self.rank else self.with_factors([own[:, :rank] for own in self.factors])

    def balanced(self) -> Factors:
        if not self.rank:
            return self
        turned, own = [], slice(BIASES, BIASES + self.rank)
        turns = balancing([(lines.T @ lines)[own, own].astype(float) for lines in self.lines])
        for lines, turn in zip(self.lines, turns, strict=True):
            whole = np.eye(lines.shape[1], dtype=np.float32)
            whole[own, own] = turn
            turned.append(np.matmul(lines, whole, out=blank_lines(len(lines), self.rank)))
        return replace(self, lines=(turned[0], turned[1]))

    def at(self, cells: Cells) -> Floats:
        found = np.empty(len(cells.rows))
        loops.products(*self.lines, cells.rows, cells.columns, found)
        return found
