"""From a standard error, or from replicates, to the two ends of an interval."""

import numpy as np
from scipy import special

from steelyard.contracts.arrays import Floats
from steelyard.kernels.hashing import draw_counts, stream
from steelyard.models.contract import critical_value

# Cornish and Fisher's series has 5/27 here, which covers a mean of lognormal data too rarely.
_SECOND_ORDER = 0.75
_ENTRIES_AT_ONCE = 4_000_000


def skewed_limits(estimate: Floats, error: Floats, df: Floats, skew: Floats, confidence: float) -> Floats:
    """Student's interval, with the side towards the long tail stretched as a bootstrap-t would stretch it.

    `skew` is that of the estimate: the sum of the cubes of the units' parts in it, over the cube of its error.
    It may have several lines, and then each side goes by the one that stretches it most.
    """
    z, lines = special.ndtri((1 + confidence) / 2), np.atleast_2d(skew)
    sizes = np.maximum([-lines.min(0), lines.max(0)], 0)
    reach = critical_value(confidence, df) + sizes * (2 * z * z + 1) / 6 + _SECOND_ORDER * sizes * sizes * z**3
    return estimate + error * reach * [[-1], [1]]


def skew_of(parts: Floats) -> Floats:
    """Along the last axis."""
    squares = parts * parts
    return np.nan_to_num((squares * parts).sum(-1) / squares.sum(-1) ** 1.5)


def bucket_draws(buckets: int, replicates: int, seed: int) -> Floats:
    """How often each replicate draws each bucket."""
    counts = np.zeros((replicates, buckets))
    keys = stream(seed, "bucket draws") + np.arange(replicates, dtype=np.uint64)
    draw_counts(keys, np.array([0, buckets]), np.array([float(buckets)]), True, counts)
    return counts


def studentised_points(sketch: Floats, counts: Floats, confidence: float) -> Floats:
    """The one-pass bootstrap: resample each line's buckets, and take the two tail points of its t statistic."""
    points, step, buckets = [], max(1, _ENTRIES_AT_ONCE // len(counts)), sketch.shape[1]
    for start in range(0, len(sketch), step):
        parts = sketch[start : start + step] - sketch[start : start + step].mean(1, keepdims=True)
        sums = parts @ counts.T
        statistics = np.nan_to_num(
            sums / np.sqrt((parts * parts) @ counts.T - sums * sums / buckets), posinf=0, neginf=0
        )
        points.append(tail_points(statistics.T, confidence))
    return np.concatenate(points, axis=1)


def tail_points(replicates: Floats, confidence: float) -> Floats:
    """Along the first axis. The usual interpolation would be 4% too narrow with 100 replicates."""
    return np.quantile(replicates, [(1 - confidence) / 2, (1 + confidence) / 2], axis=0, method="weibull")


def proportion_limits(share: Floats, rows: Floats, confidence: float) -> Floats:
    """Clopper and Pearson's."""
    tail, events = (1 - confidence) / 2, share * rows
    lower = np.where(share > 0, special.betaincinv(events, rows - events + 1, tail), 0.0)
    return np.array([lower, np.where(share < 1, special.betaincinv(events + 1, rows - events, 1 - tail), 1.0)])


def accelerated_points(roots: Floats, acceleration: Floats, confidence: float) -> Floats:
    """Efron's BCa, for each column of replicates less their estimate."""
    least = 0.5 / len(roots)
    bias = special.ndtri(np.clip((roots < 0).mean(0) + (roots == 0).mean(0) / 2, least, 1 - least))
    points = bias + special.ndtri((1 + confidence) / 2) * np.array([[-1.0], [1.0]])
    shares = np.nan_to_num(special.ndtr(bias + points / np.maximum(1 - acceleration * points, 1e-9)), nan=0.5)
    return np.array([np.quantile(line, own, method="weibull") for line, own in zip(roots.T, shares.T, strict=True)]).T
