"""The distinct values of a column, by value and up to a limit."""

from typing import Self

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Keys
from steelyard.kernels.keys import ABSENT, KeyIndex, keys_of


def pick(values: pl.Series, rows: pl.Series) -> pl.Series:
    """A copy of some values. Text that was only gathered would keep the whole block's buffer alive."""
    picked = values[rows]
    return (picked.alias("") + "").alias(values.name) if picked.dtype == pl.String else picked


class Distinct:
    """Past `limit` values it sets `overflowed` and stops collecting."""

    def __init__(self, dtype: pl.DataType, limit: int) -> None:
        self.values = pl.Series(dtype=dtype)
        self.index = KeyIndex(np.empty(0, np.uint64))
        self.overflowed = False
        self._limit = limit

    def update(self, values: pl.Series) -> None:
        if self.overflowed:
            return
        values = values.drop_nulls() if values.has_nulls() else values
        keys = keys_of(values)
        # The first rows usually show every value, and looking up is much cheaper than inserting.
        self._add(values, keys[:2000])
        self._add(values, keys)

    def _add(self, values: pl.Series, keys: Keys) -> None:
        new = np.flatnonzero(self.index.find(keys) == ABSENT)
        if not len(new) or self.overflowed:
            return
        known = len(self.index)
        self.index = KeyIndex(np.concatenate([self.index.keys, keys[new]]))
        examples = np.empty(len(self.index) - known, np.int64)
        examples[self.index.numbers[known:] - known] = new
        found = pick(values, pl.Series(examples, dtype=pl.UInt32))
        self.values = pl.concat([self.values, found], rechunk=True)
        self.overflowed = len(self.values) > self._limit

    def merge(self, other: Self) -> None:
        self._add(other.values, other.index.keys)
        self.overflowed |= other.overflowed
