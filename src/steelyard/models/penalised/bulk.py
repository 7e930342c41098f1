"""Plain columns that are too many to treat one by one. They are read some thousands at a time, and kept as arrays."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Self

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats, Indices, Keys
from steelyard.contracts.plan import Plan, View, map_tasks, summarise
from steelyard.contracts.source import POSITION, Table
from steelyard.contracts.workspace import Workspace
from steelyard.sources.table import MOST_FRAME_VALUES
from steelyard.summaries.partition import Packed, Store

_MOST_COLUMNS, _LEAST_COLUMNS = 50_000, 8
_VALUES_A_CHUNK = 2_000_000
_VALUES_A_TILE, _TILE_COLUMNS = 4_000_000, 500
_NAMED_CAUSES, _CENTRING_ROWS = 5, 8


class _Tiles:
    """Each frame's columns, one to a line, in the narrowest type that holds them all."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.positions: list[Indices] = []
        self.tiles: list[Packed] = []

    def update(self, frame: pl.DataFrame) -> None:
        self.positions.append(frame.get_column(POSITION).to_numpy())
        columns = frame.clone()
        columns.drop_in_place(POSITION)
        self.tiles.append(self._store.pack([columns.to_numpy(order="fortran", writable=True).T]))

    def merge(self, other: Self) -> None:
        self.positions += other.positions
        self.tiles += other.tiles

    def lines(self, start: int, stop: int) -> np.ndarray:
        return np.hstack([np.empty((stop - start, 0), np.int8), *(tile.arrays()[0][start:stop] for tile in self.tiles)])


@dataclass(frozen=True, eq=False)
class Bulk:
    names: Sequence[str]
    store: Store
    chunks: list[Packed]
    """Each is some columns, one to a line, in the type in which they came."""
    shifts: Floats
    """What is taken from each column as it is used."""
    positions: Indices
    unusable: Indices
    """The positions of rows that lack a value."""
    dropped: Counter[str]

    @classmethod
    def read(cls, table: Table, names: Sequence[str], workspace: Workspace) -> Plan[Bulk]:
        # Starting on a wide file is dear, so each pass takes as many columns as one piece's rows leave room for.
        step = int(np.clip(MOST_FRAME_VALUES // max(table.grain, 1), _LEAST_COLUMNS, _MOST_COLUMNS))
        store, chunks, dropped, bad = Store(workspace), [], Counter[str](), None
        for start in range(0, len(names), step):
            own, tiles = tuple(names[start : start + step]), Store(workspace)
            view, label = View(table, (*own, POSITION), partial(_only, own)), f"{start + 1:,} of {len(names):,}"
            found = yield from summarise(view, partial(_Tiles, tiles), f"Reading columns from {label}")
            positions = np.concatenate([np.empty(0, np.int64), *found.positions])
            bad = np.zeros(len(positions), bool) if bad is None else bad
            for first in range(0, len(own), width := max(_VALUES_A_CHUNK // max(len(positions), 1), 1)):
                lines = found.lines(first, min(first + width, len(own)))
                if not np.isfinite(lines.sum(dtype=float)):
                    gaps = ~np.isfinite(lines)
                    for column in gaps.argmax(0)[gaps.any(0) & ~bad].tolist():
                        cause = f"lack {own[first + column]}"
                        named = cause in dropped or len(dropped) < _NAMED_CAUSES
                        dropped[cause if named else "lack another column"] += 1
                    bad |= gaps.any(0)
                    lines[gaps] = 0.0
                chunks.append(store.pack([lines]))
            del found
            tiles.discard()
        assert bad is not None
        return cls(names, store, chunks, np.zeros(len(names)), positions, positions[bad], dropped)

    def centred_on(self, positions: Keys) -> Bulk:
        """On a few rows that will be used. Those that are dropped may hold anything."""
        lines = self.lines(np.arange(len(self.names)), self.places(positions[:_CENTRING_ROWS]))
        return replace(self, shifts=self.shifts + lines.mean(1))

    def without_gaps(self, table: Table) -> Table:
        if not len(unusable := self.unusable):
            return table
        return table.where(lambda frame: ~frame.get_column(POSITION).is_in(unusable), (POSITION,), "complete")

    def _spread_out(self, lines: Floats, rows: Indices) -> Floats:
        """From values for the rows at these places, to sums for each row that was read."""
        if len(rows) == len(self.positions) and (np.diff(rows) == 1).all():
            return lines
        return np.array([np.bincount(rows, line, len(self.positions)) for line in lines])

    @cached_property
    def _starts(self) -> list[int]:
        return np.cumsum([0, *(chunk.shapes[0][0] for chunk in self.chunks)]).tolist()

    def places(self, positions: Indices | Keys) -> Indices:
        return np.searchsorted(self.positions, positions.view(np.int64))

    def products(self, lines: Floats, rows: Indices) -> Plan[Floats]:
        """lines @ X."""
        spread, chunks = self._spread_out(lines, rows), zip(self.chunks, pairwise(self._starts), strict=True)
        work = [partial(_product, chunk, self.shifts[slice(*own)], spread) for chunk, own in chunks]
        return np.hstack((yield from map_tasks(work, "Checking the other columns")))

    def lines(self, columns: Indices, rows: Indices) -> Floats:
        """Of some columns and at least one row, both in order. Only the stretch that holds those rows is read."""
        found, edges = np.empty((len(columns), len(rows))), np.searchsorted(columns, self._starts)
        stretch, among = slice(rows[0], rows[-1] + 1), slice(None) if (np.diff(rows) == 1).all() else rows - rows[0]
        for at in np.flatnonzero(np.diff(edges)).tolist():
            own = slice(edges[at], edges[at + 1])
            found[own] = self.chunks[at].arrays()[0][columns[own] - self._starts[at], stretch][:, among]
            found[own] -= self.shifts[columns[own], None]
        return found

    @staticmethod
    def rows_at_once(columns: int) -> int:
        """For `tiles`, and for `lines` of so many columns."""
        return max(_VALUES_A_TILE // max(columns, _TILE_COLUMNS), 1)

    def tiles(self, rows: Indices) -> Iterator[tuple[Indices, Floats]]:
        """Every column of a few rows, some columns at a time."""
        for start in range(0, len(self.names), _TILE_COLUMNS):
            columns = np.arange(start, min(start + _TILE_COLUMNS, len(self.names)))
            yield columns, self.lines(columns, rows)


def _only(names: tuple[str, ...], frame: pl.DataFrame) -> pl.DataFrame:
    """A filter may have brought columns of its own."""
    wanted = [*names, POSITION]
    return frame if frame.columns == wanted else pl.DataFrame(list(map(frame.get_column, wanted)))


def _product(chunk: Packed, shifts: Floats, lines: Floats) -> Floats:
    values = chunk.arrays()[0]
    product = lines @ values.astype(float, copy=False).T
    return product - np.outer(lines.sum(1), shifts)
