"""Weighted mean, spread and range of one column."""

from typing import Self

import numpy as np

from steelyard.contracts.arrays import Floats


class Moments:
    def __init__(self) -> None:
        self.weight = 0.0
        self.mean = 0.0
        self.squares = 0.0
        """The weighted sum of squared distances from the mean."""
        self.least = np.inf
        self.greatest = -np.inf

    def update(self, block: tuple[Floats, Floats]) -> None:
        values, weights = block
        if not weights.any():
            return
        new = type(self)()
        new.weight = float(weights.sum())
        shifted = values - values[0]
        offset = float(weights @ shifted) / new.weight
        new.mean = float(values[0]) + offset
        new.squares = float(weights @ (shifted - offset) ** 2)
        new.least, new.greatest = float(values.min()), float(values.max())
        self.merge(new)

    def merge(self, other: Self) -> None:
        if not other.weight:
            return
        share = other.weight / (self.weight + other.weight)
        gap = other.mean - self.mean
        self.squares += other.squares + self.weight * share * gap * gap
        self.mean += share * gap
        self.weight += other.weight
        self.least, self.greatest = min(self.least, other.least), max(self.greatest, other.greatest)
