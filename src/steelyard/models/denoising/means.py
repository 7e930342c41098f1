"""The mean of rows that are each a matrix, and the variance of their noise."""

from collections import Counter
from collections.abc import Sequence
from typing import Self

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats, Indices
from steelyard.contracts.errors import SteelyardError, quoted


class Means:
    """`mirror` gives each cell's opposite. Its products say what noise is left once a matrix is made symmetric."""

    def __init__(self, names: Sequence[str], mirror: Indices) -> None:
        self._names, self._mirror = names, mirror
        self.rows, self.dropped = 0, Counter[str]()
        self.mean, self.squares, self.products = np.zeros((3, len(mirror)))

    def update(self, frame: pl.DataFrame) -> None:
        values = self._lines(frame)
        if not np.isfinite(values.sum()):
            whole = np.isfinite(values).all(0)
            self.dropped["lack a value"] += int((~whole).sum())
            values = values[:, whole]
        if values.shape[1]:
            new = type(self)(self._names, self._mirror)
            new.rows, new.mean = values.shape[1], values.mean(1)
            values = values - new.mean[:, None]
            new.squares, new.products = np.vecdot(values, values), np.vecdot(values, values[self._mirror])
            self.merge(new)

    def _lines(self, frame: pl.DataFrame) -> Floats:
        """One for each cell."""
        first, cells = frame.get_column(self._names[0]), len(self._mirror)
        if not first.dtype.is_nested():
            return np.asarray(pl.DataFrame(list(map(frame.get_column, self._names))).cast(pl.Float64).to_numpy().T)
        if first.dtype == pl.List and (lengths := first.list.len().filter(first.list.len() != cells)).len():
            raise SteelyardError(
                f"The lists in {quoted(self._names[0])} have both {cells:,} and {lengths[0]:,} values."
            )
        return first.cast(pl.Array(pl.Float64, getattr(first.dtype, "shape", cells))).to_numpy().reshape(-1, cells).T

    def merge(self, other: Self) -> None:
        self.dropped += other.dropped
        if other.rows:
            share, gap = other.rows / (self.rows + other.rows), other.mean - self.mean
            self.squares = self.squares + other.squares + self.rows * share * gap * gap
            self.products = self.products + other.products + self.rows * share * gap * gap[self._mirror]
            self.mean, self.rows = self.mean + share * gap, self.rows + other.rows

    @property
    def variance(self) -> float:
        """Twice a cell's, where each row is symmetric already: its two halves then hold the same noise."""
        apart = self._mirror != np.arange(len(self._mirror))
        return float(np.mean((self.squares + self.products)[apart] if apart.any() else self.squares) / (self.rows - 1))
