"""Stretches cut out of pieces, with the labels that say how they were sampled."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import numpy as np
import polars as pl

from steelyard.contracts.excerpt import LABELS, Excerpt, Extent, Stretch
from steelyard.contracts.futures import in_order
from steelyard.contracts.source import Schema
from steelyard.contracts.workspace import Workspace
from steelyard.sources.spool import Spool
from steelyard.sources.table import Piece, PieceTable

_LABEL_TYPES = dict(zip(LABELS, (pl.Int64(), pl.Float64(), pl.Int64()), strict=True))
_VALUE_BYTES = 12


def count(stretch: Stretch) -> int:
    return len(range(stretch.start, stretch.stop, stretch.step))


def within(stretch: Stretch, start: int, stop: int) -> Stretch:
    """Its part in this range, counted from `start`."""
    offset = stretch.start - start
    return replace(
        stretch, start=offset if offset >= 0 else offset % stretch.step, stop=min(stretch.stop, stop) - start
    )


def divide(lengths: Iterable[int], stretches: Iterable[Stretch]) -> dict[int, list[Stretch]]:
    """Of things laid end to end, the numbers of those that the stretches touch, with each one's share."""
    edges, shares = list(accumulate(lengths, initial=0)), dict[int, list[Stretch]]()
    for stretch in stretches:
        number = bisect_right(edges, stretch.start) - 1
        while number + 1 < len(edges) and edges[number] < stretch.stop:
            if count(own := within(stretch, edges[number], edges[number + 1])):
                shares.setdefault(number, []).append(own)
            number += 1
    return shares


def packed(stretches: Sequence[Stretch]) -> list[Stretch]:
    """As many rows each, side by side from the start."""
    stops = accumulate(map(count, stretches))
    return [replace(s, start=stop - count(s), stop=stop, step=1) for s, stop in zip(stretches, stops, strict=True)]


@dataclass(frozen=True)
class Cut:
    piece: Piece
    stretches: Sequence[Stretch]

    @property
    def rows(self) -> int:
        return sum(map(count, self.stretches))

    @property
    def label(self) -> str:
        return self.piece.label

    def read(self, columns: Sequence[str], threads: bool) -> Iterator[pl.DataFrame]:
        start, stored = 0, [name for name in columns if name not in LABELS]
        for frame in self.piece.read(stored, threads):
            stop = start + frame.height
            met = (within(stretch, start, stop) for stretch in self.stretches if stretch.start < stop)
            if own := [stretch for stretch in met if count(stretch)]:
                yield _labelled(frame, own)
            if (start := stop) >= self.stretches[-1].stop:
                return


def _labelled(frame: pl.DataFrame, stretches: Sequence[Stretch]) -> pl.DataFrame:
    """A copy, so that the rest of the frame can be let go."""
    counts = list(map(count, stretches))
    rows = np.concatenate([np.arange(s.start, s.stop, s.step, dtype=np.uint32) for s in stretches])
    units = np.concatenate([s.unit + np.arange(count(s), dtype=np.uint32) % np.uint32(s.units) for s in stretches])
    weights, strata = np.repeat([(s.weight, s.stratum) for s in stretches], counts, 0).T
    labels, places = (units.astype(np.int64), weights.astype(float), strata.astype(np.int64)), pl.Series(rows)
    # Column by column, since a frame's own gather waits for Polars' threads.
    return pl.DataFrame([*(series[places] for series in frame), *map(pl.Series, LABELS, labels, strict=True)])


def cut(pieces: Sequence[Piece], stretches: Sequence[Stretch]) -> list[Piece]:
    shares = divide((piece.rows for piece in pieces), stretches)
    return [Cut(pieces[number], own) for number, own in shares.items()]


def excerpt_table(schema: Schema, cuts: Sequence[Piece], extent: Extent, workspace: Workspace) -> PieceTable:
    """Read once and kept, if it is small or if every read would mostly decode the rows before its stretches."""
    schema, rows = {**schema, **_LABEL_TYPES}, sum(piece.rows for piece in cuts)
    small = _VALUE_BYTES * len(schema) * rows <= workspace.memory_limit / 4
    if workspace.shared or not (small or 2 * rows < extent.grain * len(cuts)):
        return PieceTable(schema, cuts)

    def load(piece: Piece) -> list[pl.DataFrame]:
        return list(piece.read(list(schema), False))

    spool, threads = Spool(workspace), pl.thread_pool_size()
    with ThreadPoolExecutor(threads, "steelyard") as pool:
        loaded = in_order(pool, (partial(load, piece) for piece in cuts), 2 * threads)
        with closing(loaded):
            for done, (piece, frames) in enumerate(zip(cuts, loaded, strict=True), 1):
                for frame in frames:
                    spool.add(frame, piece.label)
                workspace.progress("Reading a sample", done / len(cuts))
    return PieceTable(schema, spool.pieces)


def as_wanted(table: PieceTable, excerpt: Excerpt | None, workspace: Workspace) -> PieceTable:
    """All of a table whose rows are quick to reach, or the excerpt."""
    return (
        table
        if excerpt is None
        else excerpt_table(table.schema, cut(table.pieces, excerpt.stretches), excerpt.extent, workspace)
    )
