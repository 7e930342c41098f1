"""How long the blocks of a stationary bootstrap must be, judged from the statistic's own autocorrelation."""

from functools import partial

import numpy as np

from steelyard.contracts.arrays import Floats
from steelyard.contracts.plan import Plan, map_tasks
from steelyard.procedures.resampling.samples import Sample
from steelyard.procedures.resampling.schemes import Chunk

_RUNS = 512
_AT_ONCE = 16
# Blocks of length L lose a share reach / L of the variance.
_REACHES = 15
BLOCKS_IN_SUBSET = 30


def left_out_in_turn(chunk: Chunk, sample: Sample, runs: np.ndarray, count: int) -> Plan[Floats]:
    """The terms without each of `count` sets of units. `runs` gives each unit's set."""
    solved, weights = chunk.solve(sample), sample.unit_weights(chunk.population)

    def without(start: int) -> Floats:
        lines = weights * (runs != np.arange(start, min(start + step, count))[:, None])
        return solved.again(sample.by_row(lines * (weights.sum() / lines.sum(1, keepdims=True))))

    step = int(np.clip(4e6 // sample.height, 1, _AT_ONCE))
    found = yield from map_tasks([partial(without, start) for start in range(0, count, step)], "Leaving parts out")
    return np.concatenate(found)


def block_length(chunk: Chunk) -> Plan[float]:
    """Runs of time are left out in turn. A longer stretch, in longer runs, is tried until the dependence fits in it."""
    size = 4 * _RUNS
    while True:
        stretch = chunk.sample.part(0, size)
        count = min(_RUNS, stretch.count)
        series = yield from left_out_in_turn(chunk, stretch, np.arange(stretch.count) * count // stretch.count, count)
        length = max(_REACHES * max(map(_reach, series.T)), 3.0) * stretch.count / count
        if length * _REACHES <= stretch.count or stretch.count == chunk.sample.count:
            return length
        size *= 4


def _reach(series: Floats) -> float:
    """The mean lag, weighted by the autocorrelations that stand clear of noise."""
    centred = np.nan_to_num(series - np.nanmean(series)) if np.isfinite(series).any() else np.zeros(len(series))
    if not centred.any():
        return 0.0
    correlations = np.correlate(centred, centred, "full")[len(centred) :] / (centred @ centred)
    clear = np.append(correlations > 2 / np.sqrt(len(centred)), False)
    # Twice as far, since the last of a slow decay hides in the noise.
    some = np.maximum(correlations[: 2 * int(clear.argmin())], 0)
    return float(2 * some @ np.arange(1, len(some) + 1) / (1 + 2 * some.sum()))
