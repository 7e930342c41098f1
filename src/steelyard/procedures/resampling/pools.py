"""Getting rows into memory for resampling, in one pass.

A group that fits is kept whole. A larger one is dealt into *chunks* that each fit: at random by unit, so that each
is a fair sample of the group, or in stretches of time.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats, Indices
from steelyard.contracts.plan import Plan, View, summarise
from steelyard.contracts.source import POSITION, Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.population import Population
from steelyard.design.structure import Marker
from steelyard.design.weights import weighted
from steelyard.kernels.hashing import stream, uniforms
from steelyard.sources.table import even_frames
from steelyard.summaries.batches import add_up
from steelyard.summaries.partition import FramePartition, Store
from steelyard.summaries.quantiles import quantiles

LEAST_HELD = 100
"""A chunk of fewer units says too little of its group."""
# Besides its columns, a row in memory needs a unit, a place in the shuffle and a weight.
_INDEX_BYTES = 24
_TEXT_BYTES = 32
_FRAME_BYTES, _LEAST_FRAME_ROWS = 15 * 10**6, 5000


@dataclass(frozen=True)
class Sizes:
    """In rows."""

    whole: float
    """The most that a group may have and be kept whole."""
    chunk: float
    most_chunks: float = np.inf
    """Rows that fall into further chunks are not kept."""
    share: float = 1.0
    """The most of a group that a chunk should hold."""

    @classmethod
    def fitting(cls, table: Table, columns: Sequence[str], workspace: Workspace) -> Sizes:
        whole = workspace.memory_limit / 4 / row_bytes(table, columns)
        return cls(whole, whole / 2)


def row_bytes(table: Table, columns: Sequence[str]) -> int:
    types = (table.schema[name] for name in columns)
    return _INDEX_BYTES + sum(8 if dtype.is_numeric() or dtype.is_temporal() else _TEXT_BYTES for dtype in types)


@dataclass(frozen=True, eq=False)
class Pool:
    """The kept rows of one group."""

    partition: FramePartition
    chunks: Sequence[Sequence[int]]
    """The shards of each."""
    scales: Floats
    """How many rows of the group each row of a chunk stands for."""
    rows: float
    whole: bool
    chunk_bytes: int
    row_bytes: int

    def frames(self, chunk: int) -> Iterator[pl.DataFrame]:
        """Cut at the same rows wherever they were dealt, since 32-bit sums depend on that."""
        frames = (frame for shard in self.chunks[chunk] for frame in self.partition.read(shard))
        return even_frames(frames, max(_FRAME_BYTES // self.row_bytes, _LEAST_FRAME_ROWS))


@dataclass(frozen=True, eq=False)
class Drawn:
    pools: list[Pool]
    dropped: dict[str, int]
    store: Store


@dataclass(frozen=True, eq=False)
class _Dealing:
    marker: Marker
    population: Population
    key: np.uint64
    splits: Floats
    """Into how many chunks each group's rows fall."""
    firsts: Indices
    """Each group's first shard, and last their number."""
    times: Floats


class _Deal:
    def __init__(self, dealing: _Dealing, store: Store) -> None:
        self._dealing = dealing
        self.partition = FramePartition(int(dealing.firsts[-1]), store)
        self.dropped: Counter[str] = Counter()
        self.groups, self.shards = np.zeros((2, len(dealing.splits))), np.zeros((2, self.partition.shards))
        """Their rows, and the same counting copies."""

    def update(self, frame: pl.DataFrame) -> None:
        dealing = self._dealing
        marked = dealing.marker(frame)
        assert marked.unit is not None
        self.dropped += marked.dropped[0]
        group, used = (
            dealing.population.group_of(marked),
            np.ones(marked.rows, bool) if marked.used is None else marked.used,
        )
        if marked.time is None:
            chunk = (uniforms(dealing.key, marked.unit) * dealing.splits[group]).astype(np.int64)
        else:
            chunk = np.searchsorted(dealing.times, marked.time) * (dealing.splits[group] > 1)
        shard = dealing.firsts[group] + chunk
        rows = np.flatnonzero(used & (shard < dealing.firsts[group + 1]))
        kept = shard[rows].astype(np.uint32)
        ones = used.astype(float)
        for line, counts in enumerate([ones, weighted(ones, marked.frequency)]):
            self.groups[line] += add_up(group, counts, len(dealing.splits))
            self.shards[line] += add_up(kept, counts[rows], self.partition.shards)
        if len(rows) < frame.height:
            frame = frame[rows if marked.kept is None else np.flatnonzero(marked.kept)[rows]]
        self.partition.update((frame, kept))

    def merge(self, other: Self) -> None:
        self.partition.merge(other.partition)
        self.dropped += other.dropped
        self.groups += other.groups
        self.shards += other.shards


def draw_pools(
    table: Table,
    columns: Sequence[str],
    marker: Marker,
    population: Population,
    sizes: Sizes,
    seed: int,
    workspace: Workspace,
) -> Plan[Drawn]:
    """The frames hold `columns`, the marker's own, and positions."""
    columns = tuple(dict.fromkeys([*columns, *marker.columns]))
    rows, times, timed = population.group_rows, np.empty(0), "time" in marker.structure.roles
    splits = np.where(rows > sizes.whole, np.maximum(rows / sizes.chunk, 1 / sizes.share), 1.0)
    if timed and splits.max() > 1:
        count = int(np.ceil(rows[splits > 1].sum() / sizes.chunk))
        times = np.array((yield from quantiles(_times(table, marker), (np.arange(1, count) / count).tolist())))
        splits = np.where(splits > 1, count, 1.0)
    splits = np.ceil(splits) if np.isinf(sizes.most_chunks) else splits
    firsts = np.append(0, np.cumsum(np.minimum(np.floor(splits), np.inf if timed else sizes.most_chunks))).astype(
        np.int64
    )

    dealing, store = _Dealing(marker, population, stream(seed, "chunks"), splits, firsts, times), Store(workspace)
    # Room for what will be loaded. Kept rows that would take it go to scratch files.
    workspace.charge(int(row_bytes(table, columns) * (rows / splits).max()))
    view = View(table, (*columns, POSITION), lambda frame: frame)
    dealt = yield from summarise(view, lambda: _Deal(dealing, store), "Drawing subsets")
    counted = dealt.groups[0]
    if ((splits > np.diff(firsts)) & ((counted < rows / 2) | (counted <= sizes.whole))).any():
        # Rows were let go on a count from before any filter.
        store.discard()
        population = replace(population, group_rows=counted)
        return (yield from draw_pools(table, columns, marker, population, sizes, seed, workspace))
    dealt.partition.flush()
    pools = [
        _pool(dealt, group, range(*firsts[group : group + 2]), sizes, row_bytes(table, columns))
        for group in range(len(rows))
    ]
    return Drawn(pools, dict(dealt.dropped), store)


def _times(table: Table, marker: Marker) -> View[tuple[Floats, Floats]]:
    def prepare(frame: pl.DataFrame) -> tuple[Floats, Floats]:
        times = marker(frame).time
        assert times is not None
        return times, np.ones(len(times))

    return View(table, marker.columns, prepare)


def _pool(dealt: _Deal, group: int, shards: range, sizes: Sizes, row_size: int) -> Pool:
    """Filters and missing values may have left the shards small enough to join."""
    (rows, weight), heights = dealt.groups[:, group], dealt.shards[0, shards]
    whole = bool(heights.sum() == rows <= sizes.whole)
    join = len(shards) if whole else max(int(min(sizes.chunk, sizes.share * rows) // max(heights.mean(), 1)), 1)
    runs = np.array_split(np.array(shards), -(-len(shards) // join))
    chunks = [run.tolist() for run in runs if dealt.shards[0, run].sum()]
    held = np.array([dealt.shards[:, chunk].sum(1) for chunk in chunks]).reshape(-1, 2)
    chunk_bytes = int(row_size * held[:, 0].max(initial=0))
    return Pool(dealt.partition, chunks, weight / held[:, 1], rows, whole, chunk_bytes, row_size)
