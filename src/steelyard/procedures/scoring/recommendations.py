"""How well a recommender's lists foresee the items in new rows, beside lists of the most popular."""

from collections import Counter
from functools import partial

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Codes, Singles
from steelyard.contracts.plan import Plan, View, map_tasks, summarise
from steelyard.contracts.source import Table
from steelyard.contracts.workspace import Workspace
from steelyard.kernels.hashing import buckets_of, stable_keys, stream
from steelyard.models.matrices.entries import Banding, Lists
from steelyard.models.matrices.predictor import MatrixPredictor
from steelyard.models.matrices.ranking import SCORES, best_columns, ranking_scores
from steelyard.models.target import Target
from steelyard.sources.spool import Spool
from steelyard.sources.table import PieceTable
from steelyard.summaries.partition import CodePartition, Store

COLUMNS = (*SCORES, *(f"baseline {name}" for name in SCORES))


class _Wanted:
    def __init__(self, shards: int, store: Store) -> None:
        self.pairs, self.dropped = CodePartition(shards, store), Counter[str]()

    def update(self, block: tuple[Codes, Codes, Counter[str]]) -> None:
        self.pairs.update(block[:2])
        self.dropped += block[2]

    def merge(self, other: _Wanted) -> None:
        self.pairs.merge(other.pairs)
        self.dropped += other.dropped


def _by_user(
    pairs: CodePartition,
    lines: tuple[Singles, Singles],
    popularity: Singles,
    seen: Lists,
    least: int,
    k: int,
    workspace: Workspace,
    shard: int,
) -> tuple[Spool, int, int]:
    """Also the rows that were used, and those whose item the user had seen."""
    spool, found = Spool(workspace), pairs.whole(shard)
    if found is None:
        return spool, 0, 0
    keys, users = found[0].astype(np.int64) << 32 | found[1], np.unique(found[0])
    old = seen.take(users)
    fresh = keys[~np.isin(keys, np.repeat(users.astype(np.int64), np.diff(old.starts)) << 32 | old.columns)]
    distinct = np.unique(fresh)
    users, firsts = np.unique(distinct >> 32, return_index=True)
    wanted, barred = Lists(np.append(firsts, len(distinct)), distinct.astype(np.uint32)), seen.take(users)
    pairs_of_lines = (lines[0][users], lines[1], least), (np.ones((len(users), 1), np.float32), popularity[:, None], 1)
    count = min(k, len(popularity))
    scores = [
        ranking_scores(best_columns(own, items, barred, count, popularity >= n), wanted, k)
        for own, items, n in pairs_of_lines
    ]
    spool.add(pl.DataFrame(dict(zip(COLUMNS, np.vstack(scores), strict=True))), "the users")
    return spool, len(fresh), len(keys) - len(fresh)


def rank_users(
    table: Table, predictor: MatrixPredictor, seen: Lists, target: Target, k: int, workspace: Workspace
) -> Plan[tuple[PieceTable, int, dict[str, int]]]:
    """One row for each known user who likes something new; and the counts of rows that were used and dropped.

    A new item cannot be recommended, and so is a miss.
    """
    places, read, store = predictor.places(table.schema), target.reader(table.schema), Store(workspace)
    (users, items), banding = predictor.ids, Banding(predictor.counts[0])

    def dealt(frame: pl.DataFrame) -> tuple[Codes, Codes, Counter[str]]:
        ((rows, first), (columns, second)), values = places(frame), read(frame)[0]
        kept, dropped = np.ones(frame.height, bool), Counter[str]()
        for cause, bad in (
            ("lack an id or a value", (first.is_null() | second.is_null()).to_numpy() | np.isnan(values)),
            (
                "are not above zero" if predictor.implicit else "are rated below the mean",
                values <= 0 if predictor.implicit else values < predictor.mean,
            ),
            ("are of a new user", rows == users.width),
        ):
            dropped[cause], kept = int((kept & bad).sum()), kept & ~bad
        # Each new item needs a code of its own, so that two are two misses.
        strange = buckets_of(stream("new items"), stable_keys(second), 2**31) + np.uint32(items.width)
        pairs = np.array([rows, np.where(columns < items.width, columns, strange)])[:, kept]
        return pairs, banding.of(pairs[0]), dropped

    view = View(table, tuple(dict.fromkeys([*predictor.inputs(), *target.columns])), dealt)
    found = yield from summarise(view, partial(_Wanted, banding.count, store), "Finding what users liked")
    lines, popularity = (predictor.factors.lines[0], predictor.factors.lines[1][:-1]), predictor.counts[1][:-1]
    task = partial(_by_user, found.pairs.flush(), lines, popularity, seen, predictor.usual_least, k, workspace)
    spools, used, old = zip(
        *(yield from map_tasks([partial(task, at) for at in range(banding.count)], "Ranking")), strict=True
    )
    store.discard()
    scores = PieceTable(dict.fromkeys(COLUMNS, pl.Float64()), [piece for spool in spools for piece in spool.pieces])
    return scores, sum(used), dict(found.dropped + Counter({"are of an item that the user had seen": sum(old)}))
