"""Precision at k and NDCG of each query's rows. Tied predictions share their places evenly."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Codes, Floats, Keys
from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.plan import Plan, map_tasks, summarise
from steelyard.contracts.workspace import Workspace
from steelyard.design.expression import Expression
from steelyard.design.structure import Marker, Structure
from steelyard.kernels.hashing import buckets_of, stream
from steelyard.procedures.scoring.scored import Scored
from steelyard.sources.spool import Spool
from steelyard.sources.table import PieceTable
from steelyard.summaries.partition import MOST_SHARDS, LinePartition, Store

COLUMNS = ("precision_at_k", "ndcg", "baseline precision_at_k", "baseline ndcg")
_SHARD_ROWS = 400_000


def _gains(queries: Keys, y: Floats, predictions: Floats, k: int) -> Iterator[Floats]:
    """By query, the outcomes in its first k places: plain, and discounted."""
    order = np.lexsort((-predictions, queries))
    queries, y, predictions = queries[order], y[order], predictions[order]
    first = np.append(True, queries[1:] != queries[:-1])
    query, ties = np.cumsum(first) - 1, np.cumsum(first | np.append(True, predictions[1:] != predictions[:-1])) - 1
    ranks = np.arange(len(y)) - np.flatnonzero(first)[query]
    shared = (np.bincount(ties, y) / np.bincount(ties))[ties] * (ranks < k)
    return (np.bincount(query, line) for line in (shared, shared / np.log2(ranks + 2)))


def _by_query(partition: LinePartition, shard: int, k: int, workspace: Workspace) -> Spool:
    spool, lines = Spool(workspace), partition.whole(shard)
    if lines is not None:
        queries, (y, predictions) = lines[0].view(np.uint64), lines[1:]
        (hits, gains), (chance_hits, chance_gains), (_, best) = (
            _gains(queries, y, p, k) for p in (predictions, 0 * y, y)
        )
        best[best == 0] = np.inf
        found = (hits / k, gains / best, chance_hits / k, chance_gains / best)
        spool.add(pl.DataFrame(dict(zip(COLUMNS, found, strict=True))), "the queries")
    return spool


def rank_queries(scored: Scored, query: Expression, k: int, workspace: Workspace) -> Plan[PieceTable]:
    """One row a query. A query with nothing relevant scores zero."""
    marker, store = Marker(Structure((), {"cluster": query}), scored.table.schema), Store(workspace)
    shards = min(-(-scored.rows // _SHARD_ROWS), MOST_SHARDS)

    def dealt(frame: pl.DataFrame) -> tuple[Floats, Codes]:
        marked, rows = marker(frame), scored.outcomes(frame)
        assert marked.unit is not None
        if (rows.y < 0).any():
            raise SteelyardError("To rank a query's rows, the outcome is their relevance, which cannot be negative.")
        own = slice(None) if marked.kept is None else marked.kept
        lines = np.array([marked.unit.view(np.float64), rows.y[own], rows.lines[0, own]])
        return lines, buckets_of(stream("queries"), marked.unit, shards)

    dealing = partial(LinePartition, shards, store)
    partition = (yield from summarise(scored.view(dealt, marker.columns), dealing, "Finding queries")).flush()
    spools = yield from map_tasks([partial(_by_query, partition, at, k, workspace) for at in range(shards)], "Ranking")
    store.discard()
    return PieceTable(dict.fromkeys(COLUMNS, pl.Float64()), [piece for spool in spools for piece in spool.pieces])
