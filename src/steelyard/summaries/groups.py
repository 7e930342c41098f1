"""Sums of a design's columns by group, and X'WX where a model has several linear predictors."""

from itertools import combinations_with_replacement
from typing import Self

import numpy as np

from steelyard.contracts.arrays import Codes, Floats, Indices
from steelyard.kernels.matrix import Layout, Matrix
from steelyard.summaries.gram import Gram


class GroupSums:
    """Of blocks of (X, weights, groups). One line a group."""

    def __init__(self, layout: Layout, groups: int, squares: bool = True) -> None:
        self.sums, self.squares = np.zeros((groups, layout.width)), np.zeros((groups, layout.width * squares))

    def update(self, block: tuple[Matrix, Floats, Codes]) -> None:
        x, weights, groups = block
        x.add_group_sums(weights, groups, self.sums)
        if self.squares.size:
            x.squared().add_group_sums(weights, groups, self.squares)

    def merge(self, other: Self) -> None:
        self.sums += other.sums
        self.squares += other.squares


class BlockGram:
    """One X'WX for each predictor; and if they are `coupled`, as a softmax couples them, one for each pair."""

    def __init__(self, layout: Layout, outputs: int, coupled: bool) -> None:
        pairs = combinations_with_replacement(range(outputs), 2)
        self._outputs = outputs
        self._grams = {pair: Gram(layout) for pair in pairs if coupled or pair[0] == pair[1]}

    def add(self, x: Matrix, weights: Floats, curvatures: Floats, chances: Floats) -> None:
        """The last two have one line a predictor. `chances` are used only for pairs."""
        for (first, second), gram in self._grams.items():
            own = curvatures[first] if first == second else chances[first] * chances[second]
            x.add_gram(weights * own, gram.lower, gram.diagonal)

    def merge(self, other: Self) -> None:
        for pair, gram in self._grams.items():
            gram.merge(other._grams[pair])

    def among(self, columns: Indices) -> Floats:
        """The square of these columns, for one predictor after another."""
        square = np.zeros((self._outputs, len(columns)) * 2)
        for (first, second), gram in self._grams.items():
            square[first, :, second] = square[second, :, first] = gram.among(columns) * (1 if first == second else -1)
        return square.reshape(self._outputs * len(columns), -1)
