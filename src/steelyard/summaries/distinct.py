"""The distinct values of some columns, by value and up to a limit."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Codes, Floats, Keys
from steelyard.kernels import loops
from steelyard.kernels.keys import KeyIndex, keys_of


def pick(values: pl.Series, rows: pl.Series) -> pl.Series:
    """A copy of some values. Text that was only gathered would keep the whole block's buffer alive."""
    picked = values[rows]
    return (picked.alias("") + "").alias(values.name) if picked.dtype == pl.String else picked


class _Examples:
    """One row of labels for each distinct key. Past `limit` keys it sets `overflowed` and stops collecting."""

    def __init__(self, limit: int) -> None:
        self.index = KeyIndex(np.empty(0, np.uint64))
        self.overflowed = False
        self._limit = limit
        self._found: list[list[pl.Series]] = []

    @property
    def labels(self) -> list[pl.Series]:
        """In the order of the index. Empty before the first key."""
        return [pl.concat(pieces, rechunk=True) for pieces in zip(*self._found, strict=True)]

    def _add(self, keys: Keys, labels: Sequence[pl.Series]) -> Codes:
        known = len(self.index)
        numbers = self.index.add(keys)
        if len(self.index) > known and labels:
            new, examples = np.flatnonzero(numbers >= known), np.empty(len(self.index) - known, np.uint32)
            examples[numbers[new] - known] = new
            self._found.append([pick(series, pl.Series(examples)) for series in labels])
        self.overflowed = len(self.index) > self._limit
        return numbers


class Distinct(_Examples):
    """Of one column, without nulls."""

    def __init__(self, dtype: pl.DataType, limit: int) -> None:
        super().__init__(limit)
        self._found.append([pl.Series(dtype=dtype)])

    @property
    def values(self) -> pl.Series:
        return self.labels[0]

    def update(self, values: pl.Series) -> None:
        if not self.overflowed:
            values = values.drop_nulls() if values.has_nulls() else values
            self._add(keys_of(values), [values])

    def merge(self, other: Self) -> None:
        if not self.overflowed:
            self._add(other.index.keys, other.labels)
        self.overflowed |= other.overflowed


class Census(_Examples):
    """Also adds up a size for each key: by default, its rows."""

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self._sizes = np.zeros(0)

    @property
    def sizes(self) -> Floats:
        return self._sizes[: len(self.index)]

    def update(self, block: tuple[Keys, Sequence[pl.Series], Floats | None]) -> None:
        if self.overflowed:
            return
        keys, labels, sizes = block
        numbers = self._add(keys, labels)
        if len(self.index) > len(self._sizes):
            self._sizes = np.concatenate([self._sizes, np.zeros(len(self.index))])
        loops.add_by_code(numbers, np.ones(len(keys)) if sizes is None else sizes, self._sizes)

    def merge(self, other: Self) -> None:
        self.update((other.index.keys, other.labels, other.sizes))
        self.overflowed |= other.overflowed
