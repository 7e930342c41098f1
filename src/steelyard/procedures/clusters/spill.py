"""Scores sorted into shards by cluster, for when a table of all clusters would not fit in memory."""

from collections.abc import Iterator
from typing import Self

import numpy as np

from steelyard.design.weights import Weights, weighted
from steelyard.kernels.hashing import buckets_of, stream
from steelyard.kernels.matrix import Layout, Matrix
from steelyard.models.contract import Scores
from steelyard.summaries.partition import LinePartition, Store

_SHARD_BYTES = 12 * 10**6
_MOST_SHARDS = 1024
_LEADING = 3
_KEY = stream("cluster shards")


def shard_count(rows: int, layout: Layout) -> int:
    size = 8 * rows * (_LEADING + layout.dense + len(layout.slots))
    return min(max(size // _SHARD_BYTES, 4), _MOST_SHARDS)


class Spill:
    def __init__(self, layout: Layout, shards: int, store: Store) -> None:
        self._layout = layout
        self.partition = LinePartition(shards, store)

    def update(self, scores: Scores) -> None:
        assert scores.clusters is not None
        x, keys, counts = scores.x, scores.clusters, scores.weights.frequency
        leading = [keys.view(np.float64), weighted(scores.score, counts), weighted(scores.information, counts)]
        self.partition.update((x.lines(leading), buckets_of(_KEY, keys, self.partition.shards)))

    def merge(self, other: Self) -> None:
        self.partition.merge(other.partition)

    def read(self, shard: int) -> Iterator[Scores]:
        for lines in self.partition.read(shard):
            (keys, score, information), x = lines[:_LEADING], Matrix.of_lines(self._layout, lines[_LEADING:])
            yield Scores(x, score, information, Weights(), keys.view(np.uint64))
