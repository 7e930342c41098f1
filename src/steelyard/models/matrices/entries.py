"""A matrix's entries, kept twice: in bands of rows, and in bands of columns. Either may be in scratch files."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Self

import numpy as np

from steelyard.contracts.arrays import Codes, Flags, Indices, Singles
from steelyard.contracts.plan import Plan, map_tasks, run_tasks
from steelyard.contracts.workspace import Workspace
from steelyard.kernels import entries as loops
from steelyard.kernels.entries import PURPOSES, Ordered
from steelyard.summaries.partition import MOST_SHARDS, CodePartition, Packed, Store

_BANDS, _LEAST_BAND, _MOST_BAND = 16, 60_000, 1_000_000
# Starting on an id costs as much as this many of its entries.
_ID_COST = 8
# Below this many entries, sending the factors to workers would cost more than their part of a sweep.
_WORTH_SENDING = 20_000_000

Tidy = Callable[[Ordered, int], Ordered]
"""Given a band of rows that has just been put in order, and its first id."""


class Banding:
    """Runs of ids with about equal numbers of entries."""

    def __init__(self, counts: np.ndarray) -> None:
        through = np.cumsum(counts + _ID_COST)
        size = max(np.clip(through[-1] / _BANDS, _LEAST_BAND, _MOST_BAND), through[-1] / MOST_SHARDS)
        marks = np.linspace(0, through[-1], int(max(through[-1] // size, 1)) + 1)[1:-1]
        self.edges: list[int] = np.unique([0, *np.searchsorted(through, marks), len(counts)]).tolist()
        self.count = len(self.edges) - 1
        self._bands = np.repeat(np.arange(self.count, dtype=np.uint32), np.diff(self.edges))

    def of(self, ids: Codes) -> Codes:
        return self._bands.take(ids)

    def dealt(self, loose: Codes) -> tuple[Codes, Codes]:
        loops.find_bands(loose[0], self._bands, bands := np.empty_like(loose[0]))
        return loose, bands


@dataclass(frozen=True, eq=False)
class Band:
    ids: slice
    packed: Packed

    @property
    def ordered(self) -> Ordered:
        starts, others, values = self.packed.arrays()
        return starts, others, values

    def transposed(self, first: int = 0, stop: int = PURPOSES) -> Codes:
        """Those with a range of purposes, as the other side's loose entries."""
        starts, others, values = self.ordered
        count = (starts[stop::PURPOSES] - starts[first:-1:PURPOSES]).sum()
        loose = np.empty((3, count), np.uint32)
        loops.transpose((starts, others, values.view(np.uint32)), self.ids.start, (first, stop), loose)
        return loose


@dataclass(eq=False)
class Side:
    bands: list[Band]
    sizes: list[Codes]
    """For each band: by id, its entries with each purpose or an earlier one."""
    onward: CodePartition | None

    def merge(self, other: Self) -> None:
        self.bands += other.bands
        self.sizes += other.sizes
        if self.onward and other.onward:
            self.onward.merge(other.onward)

    @cached_property
    def _counts(self) -> Singles:
        return np.ascontiguousarray(np.concatenate(self.sizes).T, np.float32)

    def counts(self, used: int = PURPOSES) -> Singles:
        return self._counts[used - 1]


def _band(
    dealt: CodePartition, number: int, own: Banding, store: Store, onward: tuple[Banding, Store, Tidy | None] | None
) -> Side:
    first, stop, loose = *own.edges[number : number + 2], dealt.whole(number)
    loose = np.empty((3, 0), np.uint32) if loose is None else loose
    starts, (others, bits) = np.zeros(PURPOSES * (stop - first) + 1, np.int64), np.empty_like(loose[1:])
    loops.put_in_order(loose, PURPOSES * first, starts, others, bits)
    ordered: Ordered = starts, others, bits.view(np.float32)
    band = Band(slice(first, stop), store.pack(onward[2](ordered, first) if onward and onward[2] else ordered))
    side = Side([band], [(starts[1:].reshape(-1, PURPOSES) - starts[:-1:PURPOSES, None]).astype(np.uint32)], None)
    if onward:
        side.onward = CodePartition(onward[0].count, onward[1])
        side.onward.update(onward[0].dealt(band.transposed()))
        side.onward.flush()
    return side


@dataclass(frozen=True, eq=False)
class Cells:
    """A few entries, loose."""

    rows: Codes
    columns: Codes
    values: Singles = field(default_factory=lambda: np.empty(0, np.float32))


@dataclass(frozen=True, eq=False)
class Lists:
    """Some columns for each row."""

    starts: Indices
    columns: Codes

    def take(self, rows: Indices | Codes) -> Lists:
        firsts, counts = self.starts[rows], self.starts[1:][rows] - self.starts[rows]
        starts = np.append(0, np.cumsum(counts))
        return Lists(starts, self.columns[np.arange(starts[-1]) + np.repeat(firsts - starts[:-1], counts)])


@dataclass(frozen=True, eq=False)
class Entries:
    sides: tuple[Side, Side]
    store: Store

    @classmethod
    def ordered(
        cls, dealt: CodePartition, bandings: tuple[Banding, Banding], workspace: Workspace, tidy: Tidy | None = None
    ) -> Plan[Entries]:
        """From loose entries that were dealt to the bands of rows. Their store is discarded."""
        store, passing, sides = Store(workspace), Store(workspace), []
        for own, onward in zip(bandings, ((bandings[1], passing, tidy), None), strict=True):
            work = [partial(_band, dealt.flush(), number, own, store, onward) for number in range(own.count)]
            sides.append(side := (yield from run_tasks(work, "Sorting the entries")))
            dealt.store.discard()
            dealt, side.onward = side.onward or dealt, None
        return cls((sides[0], sides[1]), store)

    @classmethod
    def of(cls, blocks: Iterable[Codes], counts: Iterable[np.ndarray], workspace: Workspace) -> Plan[Entries]:
        """From loose entries, and a guess at how many each row and column has."""
        rows, columns = map(Banding, counts)
        dealt = CodePartition(rows.count, Store(workspace))
        for loose in blocks:
            dealt.update(rows.dealt(loose))
        return cls.ordered(dealt, (rows, columns), workspace)

    @property
    def shape(self) -> tuple[int, int]:
        return self.sides[0].bands[-1].ids.stop, self.sides[1].bands[-1].ids.stop

    @cached_property
    def _totals(self) -> list[int]:
        return np.sum([own.sum(0, np.int64) for own in self.sides[0].sizes], 0).tolist()

    def count(self, used: int = PURPOSES) -> int:
        return self._totals[used - 1]

    def on_bands[T](self, side: int, task: Callable[[Band], T], label: str) -> Plan[list[T]]:
        work = [partial(task, band) for band in self.sides[side].bands]
        return map_tasks(work, label, at_hand=self.count() < _WORTH_SENDING)

    def _by_row(self, first: int, stop: int) -> Iterator[Cells]:
        for band in self.sides[0].bands:
            slots, rows, bits = band.transposed(first, stop)
            yield Cells(rows, slots // np.uint32(PURPOSES), bits.view(np.float32))

    def cells(self, purpose: int) -> Cells:
        """In the order of their rows."""
        found = [(own.rows, own.columns, own.values) for own in self._by_row(purpose, purpose + 1)]
        return Cells(*map(np.concatenate, zip(*found, strict=True)))

    def lists(self, first: int, stop: int, rows: Flags) -> Lists:
        """Those with a range of purposes, in some rows."""
        counts = self.sides[0].counts(stop).astype(np.int64) - (self.sides[0].counts(first) if first else 0)
        columns = np.concatenate([own.columns[rows[own.rows]] for own in self._by_row(first, stop)])
        return Lists(np.append(0, np.cumsum(counts[rows], dtype=np.int64)), columns)

    def every_list(self) -> Lists:
        starts = np.append(0, np.cumsum(np.concatenate([own[:, -1] for own in self.sides[0].sizes]), dtype=np.int64))
        columns = np.empty(starts[-1], np.uint32)
        for band in self.sides[0].bands:
            columns[starts[band.ids.start] : starts[band.ids.stop]] = band.ordered[1]
        return Lists(starts, columns)
