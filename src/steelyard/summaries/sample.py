"""A sample of rows spread over the whole source, whatever its order and however it is split."""

from typing import Self

import numpy as np
import polars as pl

from steelyard.contracts.source import POSITION

# Multiples of the golden ratio fall evenly and lock on to no period in the data.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Sample:
    def __init__(self, share: float) -> None:
        self._threshold = np.uint64(min(int(share * 2**64), 2**64 - 1))
        self.frames: list[pl.DataFrame] = []

    def update(self, frame: pl.DataFrame) -> None:
        positions = frame.get_column(POSITION).to_numpy().view(np.uint64)
        chosen = frame.drop(POSITION)[np.flatnonzero(positions * _GOLDEN <= self._threshold)]
        # Gathered text points into the whole block's buffer, and would keep that alive.
        texts = [series + "" for series in chosen.get_columns() if series.dtype == pl.String]
        self.frames.append(chosen.with_columns(texts) if texts else chosen)

    def merge(self, other: Self) -> None:
        self.frames += other.frames
