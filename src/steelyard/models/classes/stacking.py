"""A multinomial fit as one long regression, so that every kind of error bar serves it unchanged.

Each class but the first has a copy of the columns. A row becomes one line for each class c, with the entries
(e_c - p) x, the information p_c, and a score of one if c is its class. Their sums are the row's own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Floats, Indices
from steelyard.design.rows import Rows
from steelyard.design.weights import weighted
from steelyard.kernels.matrix import Dense, Layout, Matrix, Window
from steelyard.models.contract import Scores
from steelyard.summaries.gram import Gram
from steelyard.summaries.groups import BlockGram

_ENTRIES_AT_ONCE = 1_000_000
_RAREST = 1e-12


@dataclass(frozen=True, eq=False)
class Stack:
    single: Layout
    copies: int

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.copies * self.single.dense, tuple(np.repeat(self.single.slots, self.copies).tolist()))

    @cached_property
    def places(self) -> Indices:
        """By copy and stored column."""
        sizes, starts = [self.single.dense, *self.single.slots], [0, *self.single.starts[:-1]]
        runs = zip(starts, sizes, strict=True)
        return np.hstack(
            [self.copies * start + np.arange(self.copies * size).reshape(-1, size) for start, size in runs]
        )

    def stacked(self, lines: np.ndarray) -> np.ndarray:
        found = np.empty(self.layout.width, lines.dtype)
        found[self.places] = lines
        return found

    def basis(self, single: sparse.csr_array) -> sparse.csr_array:
        order = np.argsort(self.places.ravel())
        return sparse.block_diag([single] * self.copies, "csr")[order][:, order]

    def gram(self, blocks: BlockGram) -> Gram:
        order, gram = np.argsort(self.places.ravel()), Gram(self.layout)
        square = blocks.among(np.arange(self.single.width))
        gram.lower[:], gram.diagonal[:] = square[np.ix_(order, order[: self.layout.corner])], square.diagonal()[order]
        return gram

    def windows(self, root: Floats, tail: Floats) -> list[Window]:
        """Of each copy's own block of an inverse."""
        squares = (root[own] @ root[own].T + np.diag(tail[own]) for own in self.places)
        return [Window.symmetric(square[:, : self.single.corner], square.diagonal().copy()) for square in squares]

    def lines(self, rows: Rows, chosen: Indices, classes: Indices, chances: Floats) -> Iterator[Scores]:
        """Of the chosen rows, each for the class given."""
        step = max(_ENTRIES_AT_ONCE // (self.layout.dense + len(self.layout.slots)), 100)
        for some, own in ((chosen[at : at + step], classes[at : at + step]) for at in range(0, len(chosen), step)):
            x, mixes = rows.x.take(some), (own == np.arange(1, self.copies + 1)[:, None]) - chances[1:, some]
            dense = (mixes[:, None] * x.dense.array()).reshape(-1, len(some))
            codes = self.places[:, x.codes].transpose(1, 0, 2).reshape(-1, len(some)).astype(np.uint32, "C")
            values = ((x.values if len(x.values) else np.ones(x.codes.shape))[:, None] * mixes).reshape(-1, len(some))
            weights, chance = rows.weights.take(some), chances[own, some]
            yield Scores(
                Matrix(self.layout, Dense(dense), codes, np.ascontiguousarray(values)),
                weighted((own == rows.y[some]) * 1.0, weights.each),
                weighted(chance, weights.each),
                weights,
                None if rows.units is None else rows.units[some],
                1 / np.maximum(chance, _RAREST) - 2,
            )

    def scores(self, rows: Rows, chances: Floats, windows: list[Window], negligible: float) -> Iterator[Scores]:
        """Lines without a score are left out where a bound on their leverage shows that they cannot matter."""
        observed = rows.y.astype(np.int64)
        yield from self.lines(rows, np.arange(len(rows)), observed, chances)
        if np.isinf(negligible):
            return
        lengths = np.sqrt(np.abs([np.zeros(len(rows)), *map(rows.x.quadratic_forms, windows)]))
        bounds = ((1 - 2 * chances) * lengths + np.einsum("ki,ki->i", chances, lengths)) ** 2
        bounds = weighted(bounds * np.maximum(chances, 0.05), rows.weights.each) * (chances > 0)
        bounds[observed, np.arange(len(rows))] = 0.0
        classes, chosen = np.nonzero(bounds > negligible)
        yield from self.lines(rows, np.ascontiguousarray(chosen), classes, chances)
