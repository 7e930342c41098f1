"""Rows as the named statistics see them, and the account that is kept of them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Codes, Flags, Floats, Keys
from steelyard.contracts.plan import View, summarise_as
from steelyard.design.population import Population
from steelyard.design.structure import Marker, all_of, is_finite
from steelyard.design.weights import product
from steelyard.kernels import loops
from steelyard.kernels.hashing import combined
from steelyard.kernels.keys import KeyIndex, zero_codes
from steelyard.procedures.estimating.buckets import Buckets, Shares
from steelyard.procedures.estimating.jackknife import Cells
from steelyard.summaries.batches import Batch, Batches, add_up
from steelyard.summaries.partition import LinePartition, Store

_ZERO, _ONE, _OTHER = 1, 2, 4


@dataclass(frozen=True, eq=False)
class Observations:
    values: Sequence[Floats]
    group: Codes
    bucket: Codes
    cluster: Keys | None
    frequency: Floats | None
    sampling: Floats | None
    used: int = 0
    dropped: Sequence[Counter[str]] = ()
    unused: int = 0

    def __len__(self) -> int:
        return len(self.group)

    def lines(self) -> Floats:
        cluster = None if self.cluster is None else self.cluster.view(np.float64)
        given = (line for line in (cluster, self.frequency, self.sampling) if line is not None)
        return np.array([self.group, self.bucket, *given, *self.values], float)

    def batch(self, columns: Sequence[int], cell: Codes, pooled: bool, among: Flags | None = None) -> Batch:
        """The rows that have all these columns."""
        usable = all_of([among, *(is_finite(self.values[column]) for column in columns)])
        rows = None if usable is None else np.flatnonzero(usable)

        def only(array: Any) -> Any:
            return array if array is None or rows is None else array.take(rows)

        frequency, sampling, one_copy = only(self.frequency), only(self.sampling), None
        if frequency is not None and self.cluster is None:
            one_copy = product(np.sqrt(frequency) if pooled else np.ones(len(frequency)), sampling)
        values = {column: only(self.values[column]) for column in columns}
        return Batch(values, only(self.group), only(cell), product(frequency, sampling), one_copy, frequency)


@dataclass(frozen=True, eq=False)
class Observer:
    """The first `large` groups are summed into buckets as they stream by. The rest are held in memory, by shards."""

    marker: Marker
    buckets: Buckets
    large: int
    firsts: Codes
    """The first group of each shard, and last the number of groups."""

    @property
    def population(self) -> Population:
        return self.buckets.population

    def prepare(self, frame: pl.DataFrame) -> Observations:
        marked = self.marker(frame)
        group = self.population.group_of(marked)
        if marked.unit is None:
            bucket = zero_codes(marked.rows)
        else:
            bucket = self.buckets.of(marked.unit, self.population.stratum_of(marked))
        cluster = marked.unit if "cluster" in self.marker.structure.roles else None
        used = marked.rows if marked.used is None else int(marked.used.sum())
        weights = marked.frequency, marked.sampling
        return Observations(marked.values, group, bucket, cluster, *weights, used, marked.dropped, frame.height - used)

    @cached_property
    def pooled_cells(self) -> Cells:
        group, bucket = np.divmod(np.arange(self.large * len(self.buckets), dtype=np.uint32), len(self.buckets))
        return Cells(group, bucket, pooled=True)

    def streamed(self, view: View[Observations], columns: Sequence[int]) -> Batches:
        def batch(rows: Observations) -> Batch:
            cell = rows.bucket if self.large == 1 else rows.group * np.uint32(len(self.buckets)) + rows.bucket
            return rows.batch(columns, cell, True, rows.group < self.large if len(self.firsts) > 1 else None)

        rows = int(self.population.group_rows[: self.large].sum())
        return Batches(self.large, self.pooled_cells.group, rows, partial(summarise_as, view, batch))

    @cached_property
    def shard_of(self) -> Codes:
        return (np.searchsorted(self.firsts, np.arange(self.firsts[-1]), "right") - 1).astype(np.uint32)

    def held(self, partition: LinePartition, shard: int) -> Held:
        roles, lines = self.marker.structure.roles, partition.whole(shard)
        optional = [role in roles for role in ("cluster", "frequency_weights", "sampling_weights")]
        rest = iter(np.empty((2 + sum(optional) + len(self.marker.values), 0)) if lines is None else lines)
        group, bucket = (next(rest) - self.firsts[shard]).astype(np.uint32), next(rest).astype(np.uint32)
        cluster, frequency, sampling = (next(rest) if given else None for given in optional)
        keys = None if cluster is None else cluster.view(np.uint64)
        rows = Observations(list(rest), group, bucket, keys, frequency, sampling)
        groups = int(self.firsts[shard + 1] - self.firsts[shard])
        if keys is None:
            return Held(rows, groups, np.arange(len(rows), dtype=np.uint32), Cells(group, bucket, False, frequency))
        index = KeyIndex(combined(keys, group.astype(np.uint64)))
        examples = np.empty(len(index), np.int64)
        examples[index.numbers] = np.arange(len(rows))
        return Held(rows, groups, index.numbers, Cells(group[examples], bucket[examples], False))


@dataclass(frozen=True, eq=False)
class Held:
    """All the rows of some groups. Each unit of each group is a cell."""

    rows: Observations
    groups: int
    cell: Codes
    cells: Cells

    def batches(self, columns: Sequence[int]) -> Batches:
        return Batches(self.groups, self.cells.group, len(self.rows), self.rows.batch(columns, self.cell, False))


class Account:
    """Rides on the first pass. It also deals the rows of small groups into their shards."""

    def __init__(self, observer: Observer, watched: Sequence[int], shares: bool, store: Store) -> None:
        self._observer = observer
        self.used = self.unused = 0
        self.dropped: list[Counter[str]] = [Counter() for _ in observer.marker.needs]
        """By statistic."""
        self._seen = dict.fromkeys(watched, 0)
        self._sizes = np.zeros((2, len(observer.buckets) * shares))
        self.partition = LinePartition(len(observer.firsts) - 1, store)

    def update(self, rows: Observations) -> None:
        self._count(rows)
        for column, seen in self._seen.items():
            if not seen & _OTHER:
                self._seen[column] |= _kinds_of_value(rows.values[column])
        if self._sizes.size and rows.frequency is None:
            loops.count_codes(rows.bucket, self._sizes[0])
            self._sizes[1] = self._sizes[0]
        elif self._sizes.size and rows.frequency is not None:
            loops.add_by_code(rows.bucket, rows.frequency, self._sizes[0])
            loops.add_by_code(rows.bucket, np.sqrt(rows.frequency), self._sizes[1])
        if self.partition.shards:
            small = np.flatnonzero(rows.group >= self._observer.large) if self._observer.large else slice(None)
            self.partition.update((rows.lines()[:, small], self._observer.shard_of[rows.group[small]]))

    def _count(self, more: Observations | Account) -> None:
        self.used, self.unused = self.used + more.used, self.unused + more.unused
        for mine, theirs in zip(self.dropped, more.dropped, strict=True):
            mine.update(theirs)

    def merge(self, other: Self) -> None:
        self._count(other)
        self._seen = {column: seen | other._seen[column] for column, seen in self._seen.items()}
        self._sizes += other._sizes
        self.partition.merge(other.partition)

    @property
    def binary(self) -> set[int]:
        """The watched columns that hold zeros and ones, and nothing else."""
        return {column for column, seen in self._seen.items() if seen == _ZERO | _ONE}

    @cached_property
    def shares(self) -> Shares:
        buckets = self._observer.buckets
        stratum, units = buckets.stratum, buckets.clusters_in_strata
        if buckets.of_clusters is not None and units is not None:
            share = np.bincount(buckets.of_clusters) / units[stratum]
            return Shares(stratum, share, 1 - share, units)
        units = add_up(stratum, self._sizes[0], int(stratum[-1]) + 1)
        even = 1 / np.bincount(stratum)[stratum]
        if "cluster" in buckets.population.structure.roles:
            # Clusters that are too many to list are taken to be as many as the rows, which errs on the wide side.
            return Shares(stratum, even, 1 - even, units)
        # On average over the hashing, which may put all the rows of a small stratum into one bucket.
        return Shares(stratum, self._sizes[1] / units[stratum], (1 - even) * (1 - 1 / units[stratum]), units)


def _kinds_of_value(values: Floats) -> int:
    for some in (values[:64], values):
        zeros, ones = np.count_nonzero(some == 0), np.count_nonzero(some == 1)
        if zeros + ones < np.count_nonzero(np.isfinite(some)):
            return _OTHER
    return _ZERO * bool(zeros) | _ONE * bool(ones)
