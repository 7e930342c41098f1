"""Each row's best columns, and how well such lists foresee others."""

import numpy as np

from steelyard.contracts.arrays import Flags, Floats, Indices, Singles
from steelyard.kernels.factors import pick_best
from steelyard.models.matrices.entries import Lists

SCORES = ("hit_rate", "precision_at_k", "recall_at_k", "ndcg")
_SCORES_AT_ONCE, _LEAST_ROWS = 1_000_000, 16


def best_columns(lines: Singles, columns: Singles, barred: Lists, count: int, among: Flags | None = None) -> Indices:
    """One line for each of `lines`, with -1 where no column is left. Ties go to the earlier column."""
    best, step = np.full((len(lines), count), -1), max(_SCORES_AT_ONCE // len(columns), _LEAST_ROWS)
    closed = None if among is None or among.all() else np.where(among, 0, -np.inf).astype(np.float32)
    for start in range(0, len(lines), step):
        scores = lines[start : start + step] @ columns.T
        if closed is not None:
            scores += closed
        pick_best(scores, barred.starts[start : start + step + 1], barred.columns, best[start : start + step])
    return best


def ranking_scores(best: Indices, wanted: Lists, k: int) -> Floats:
    """One line for each of SCORES. Every row wants at least one column."""
    rows, counts = np.arange(len(best)), np.diff(wanted.starts)
    hits = np.isin((rows[:, None] << 33) + best, (np.repeat(rows, counts) << 33) + wanted.columns)
    worth, found = 1 / np.log2(np.arange(max(best.shape[1], min(k, counts.max(initial=0)))) + 2), hits.sum(1)
    ideal = np.cumsum(worth)[np.minimum(counts, k) - 1]
    return np.array([found > 0, found / k, found / counts, hits @ worth[: best.shape[1]] / ideal])
