"""A sample of rows spread over the whole source, whatever its order and however it is split."""

from typing import Self

import numpy as np
import polars as pl

from steelyard.contracts.source import POSITION
from steelyard.kernels.keys import GOLDEN
from steelyard.summaries.distinct import pick


class Sample:
    def __init__(self, share: float) -> None:
        self._threshold = np.uint64(min(int(share * 2**64), 2**64 - 1))
        self.frames: list[pl.DataFrame] = []

    def update(self, frame: pl.DataFrame) -> None:
        positions = frame.get_column(POSITION).to_numpy().view(np.uint64)
        rows = pl.Series(np.flatnonzero(positions * GOLDEN <= self._threshold).astype(np.uint32))
        self.frames.append(pl.DataFrame([pick(series, rows) for series in frame if series.name != POSITION]))

    def merge(self, other: Self) -> None:
        self.frames += other.frames
