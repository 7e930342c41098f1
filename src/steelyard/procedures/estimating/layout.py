"""Which groups stream by, into how many buckets, and which shards hold the rest."""

import numpy as np

from steelyard.design.population import Population
from steelyard.design.structure import Marker
from steelyard.procedures.estimating.buckets import LEAST_BUCKETS, MOST_BUCKETS, MOST_CELLS, Buckets
from steelyard.procedures.estimating.observations import Observer
from steelyard.summaries.partition import MOST_SHARDS

_SHARD_ROWS = 200_000
_SHARD_GROUPS = 20_000
_SMALL_GROUP = 1000
_FEW = 4
_HUGE_GROUP = 2_000_000


def lay_out(marker: Marker, population: Population, aggregates: int, seed: int) -> Observer:
    rows = population.group_rows
    # Each aggregate has its own sums, and each argument its own line in a shard.
    cells = max(MOST_CELLS * _FEW // max(aggregates, _FEW), MOST_BUCKETS)
    shard_rows = _SHARD_ROWS * 4 * _FEW / max(len(marker.values), 4 * _FEW)
    candidates = int((rows >= _SMALL_GROUP).sum()) if rows.sum() > shard_rows else 0
    wanted = int(np.clip(cells // max(candidates, 1), LEAST_BUCKETS, MOST_BUCKETS))
    # With some slack, because strata round their numbers of buckets up.
    room = (cells + cells // 2) // len(Buckets(population, wanted, seed))
    large = max(min(candidates, room), int((rows > _HUGE_GROUP).sum()))
    if 0 < large < len(rows):
        population = population.renumbered(np.argsort(-rows, kind="stable"))
    small = population.group_rows[large:]
    # A shard ends where the running load passes a whole number; one that is exactly full ends after it.
    loads = np.cumsum(np.maximum(small / max(shard_rows, small.sum() / MOST_SHARDS), 1 / _SHARD_GROUPS)) // 1.000001
    firsts = large + np.append(np.flatnonzero(np.diff(loads, prepend=-1)), len(small))
    return Observer(marker, Buckets(population, wanted, seed), large, firsts.astype(np.uint32))
