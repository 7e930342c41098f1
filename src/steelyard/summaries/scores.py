"""The exact AUC and average precision of many groups, and each row's part in them, in bounded memory.

Rows that are not in memory are dealt into shards by group and score. The shards are sorted in parallel, and one
sweep walks up them in order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from steelyard.contracts.arrays import Codes, Floats, Indices
from steelyard.contracts.plan import Plan, feed_tasks
from steelyard.contracts.workspace import Workspace
from steelyard.kernels.ordering import order_by, sweep_scores
from steelyard.summaries.batches import Batch, Batches, Fields, Tally, add_up
from steelyard.summaries.partition import MOST_SHARDS, LinePartition, Store
from steelyard.summaries.quantiles import Cuts, Selector

_SHARD_ROWS = 100_000


@dataclass(frozen=True, eq=False)
class Swept:
    values: Floats
    """The statistic, by group."""
    classes: Tally
    """Its one field is the outcome."""
    parts: Tally
    """Its fields are what events add to the statistic, and what other rows add."""


class _Sweep:
    def __init__(self, batches: Batches, classes: Tally, precision: bool) -> None:
        self._precision = precision
        self.parts = Tally(batches, lambda batch: (), 2)
        self.state = np.zeros((batches.groups, 7))
        self.state[:, 0], self.state[:, 1] = classes.totals[1], classes.totals[0] - classes.totals[1]

    def merge(self, rows: Batch | Self) -> None:
        """The next rows in order, with their outcomes as values 0 and their scores as values 1."""
        assert isinstance(rows, Batch)
        events, parts = rows.values[0] > 0, np.empty(len(rows))
        weights = np.ones(len(rows)) if rows.weight is None else rows.weight
        sweep_scores(rows.group, rows.values[1], events, weights, self._precision, self.state, parts)
        of_events = parts * events
        self.parts.add(rows, [of_events, parts - of_events])


def _in_order(rows: Batch, outcome: int, score: int, order: Indices) -> Batch:
    weight, cell_weight = (None if values is None else values[order] for values in (rows.weight, rows.cell_weight))
    values = {0: rows.values[outcome][order], 1: rows.values[score][order]}
    return Batch(values, rows.group[order], rows.cell[order], weight, cell_weight)


def sweep(
    batches: Batches, outcome: int, score: int, outcomes: Fields, precision: bool, workspace: Workspace
) -> Plan[Swept]:
    """`outcomes` gives the outcome column, checked."""
    selector = Selector(batches, score)
    classes = yield from selector.survey(outcomes, 1)
    walk = _Sweep(batches, classes, precision)
    if batches.held is not None:
        walk.merge(_in_order(batches.held, outcome, score, batches.order(score)[0]))
    else:
        size = max(_SHARD_ROWS, 4 * classes.rows.sum() / MOST_SHARDS)
        cuts, guesses = selector.even_cuts(size)
        # A value that many rows share gets a shard of its own, which needs no sorting.
        crowded = cuts.is_point & (guesses > size / 4)
        passed = (np.cumsum(np.minimum(guesses, size)) // size).astype(np.int64)
        opens = (np.diff(passed, prepend=passed[0]) > 0) | crowded | np.roll(crowded, 1)
        shard_of = np.cumsum(opens, dtype=np.uint32)
        store = Store(workspace)
        dealt = yield from batches.summarise(partial(_Deal, outcome, score, cuts, shard_of, store), "Sorting scores")
        partition, tied = dealt.partition.flush(), set(shard_of[crowded].tolist())
        work = [partial(_sorted, batches, partition, shard, shard in tied) for shard in range(partition.shards)]
        yield from feed_tasks(walk, work, "Ranking scores")
        store.discard()
    return Swept(walk.state[:, 4] / walk.state[:, 0], classes, walk.parts)


class _Deal:
    def __init__(self, outcome: int, score: int, cuts: Cuts, shard_of: Codes, store: Store) -> None:
        self._outcome, self._score, self._cuts, self._shard_of = outcome, score, cuts, shard_of
        self.partition = LinePartition(int(shard_of[-1]) + 1, store)

    def update(self, batch: Batch) -> None:
        scores = batch.values[self._score]
        weights = [values for values in (batch.weight, batch.cell_weight) if values is not None]
        lines = np.array([scores, 2.0 * batch.cell + batch.values[self._outcome], *weights])
        self.partition.update((lines, self._shard_of[self._cuts.locate(batch.group, scores)]))

    def merge(self, other: Self) -> None:
        self.partition.merge(other.partition)


def _sorted(batches: Batches, partition: LinePartition, shard: int, tied: bool) -> Batch:
    lines = _pooled(partition, shard, 2 * len(batches.cell_group)) if tied else partition.whole(shard)
    scores, tags, *weights = np.empty((2, 0)) if lines is None else lines
    group = batches.cell_group[tags.astype(np.int64) >> 1] if batches.groups > 1 else np.zeros(len(tags), np.uint32)
    order = order_by(group, batches.groups, scores)[0]
    packed: Any = tags.astype(np.uint32)[order]
    return Batch({0: packed & 1, 1: scores[order]}, group[order], packed >> 1, *(line[order] for line in weights))


def _pooled(partition: LinePartition, shard: int, tags: int) -> Sequence[Floats] | None:
    """Rows of one score, as one weighted row for each cell and outcome."""
    sums, score = np.zeros((1, tags)), None
    for scores, tag, *weights in partition.read(shard):
        score = scores[0]
        sums = sums + [add_up(tag.astype(np.uint32), line, tags) for line in weights or [np.ones(len(tag))]]
    used = np.flatnonzero(sums[0])
    return None if score is None else [np.full(len(used), score), used.astype(float), *sums[:, used]]
