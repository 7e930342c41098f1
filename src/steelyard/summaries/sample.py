"""A sample of rows spread over the whole source, whatever its order and however it is split."""

from collections.abc import Sequence
from functools import partial
from typing import Self

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Flags
from steelyard.contracts.plan import Plan, View, summarise
from steelyard.contracts.source import POSITION, Table
from steelyard.kernels.keys import GOLDEN
from steelyard.summaries.distinct import pick

_MOST_VALUES, _LEAST_ROWS = 5_000_000, 2000


def picked(frame: pl.DataFrame, wanted: Flags) -> pl.DataFrame:
    """A copy, which keeps nothing else of the frame alive."""
    rows = pl.Series(np.flatnonzero(wanted).astype(np.uint32))
    return pl.DataFrame([pick(series, rows) for series in frame])


class Frames:
    """Of blocks that are so many frames: the rows of each."""

    def __init__(self, count: int) -> None:
        self._found: list[list[pl.DataFrame]] = [[] for _ in range(count)]

    def update(self, frames: Sequence[pl.DataFrame]) -> None:
        for own, frame in zip(self._found, frames, strict=True):
            own.append(frame)

    def merge(self, other: Self) -> None:
        for mine, theirs in zip(self._found, other._found, strict=True):
            mine += theirs

    def joined(self) -> list[pl.DataFrame]:
        return [pl.concat(own) if own else pl.DataFrame() for own in self._found]


class Sample:
    def __init__(self, share: float, numbered: bool = False) -> None:
        self._threshold, self._numbered = np.uint64(min(int(share * 2**64), 2**64 - 1)), numbered
        self.frames: list[pl.DataFrame] = []
        self.rows = 0
        """That it has seen."""

    def update(self, frame: pl.DataFrame) -> None:
        positions = frame.get_column(POSITION).to_numpy().view(np.uint64)
        columns = frame if self._numbered else pl.DataFrame([series for series in frame if series.name != POSITION])
        self.frames.append(picked(columns, positions * GOLDEN <= self._threshold))
        self.rows += frame.height

    def merge(self, other: Self) -> None:
        self.frames += other.frames
        self.rows += other.rows


def sample_rows(table: Table, columns: Sequence[str], most: float) -> Plan[tuple[pl.DataFrame, int]]:
    """About `most` rows, or fewer if they are wide; and how many there are. A strict filter costs a second pass."""
    names, rows = list(dict.fromkeys(columns)), sum(table.part_rows)
    most = min(most, max(_MOST_VALUES / len(names), _LEAST_ROWS))
    view = View(table, tuple(dict.fromkeys([*names, POSITION])), lambda frame: frame)
    while True:
        found = yield from summarise(view, partial(Sample, most / max(rows, 1), POSITION in names), "Sampling rows")
        if most >= rows or 2 * found.rows >= rows or not found.rows:
            nothing = pl.DataFrame(schema={name: table.schema.get(name, pl.Int64()) for name in names})
            return pl.concat(found.frames)[names] if found.frames else nothing, found.rows
        rows = found.rows
