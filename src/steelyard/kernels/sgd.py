"""Averaged stochastic gradient, a row at a time, for many models side by side. Each model is one *lane*."""

import numpy as np
from numpy.typing import NDArray

from steelyard.contracts.arrays import Floats, Keys
from steelyard.kernels.compiling import kernel
from steelyard.kernels.hashing import mix
from steelyard.kernels.vectors import load, plus_times, store

IDENTITY, LOGIT, LOG = range(3)
DRAW_BITS, MOST_RATES = 10, 8
# No row moves its own log odds or log rate further than this.
_LONGEST_MOVE = 2.0
_LARGE = 1e100
_TILE = 64

Entries = tuple[Floats, NDArray[np.int32], NDArray[np.int32], Floats]
"""Dense rows, and then the other columns as compressed sparse rows."""


@kernel
def _lay_out(
    x: Entries, first: int, clock: Floats, memory: float, seen: Floats, tile: tuple[np.ndarray, Floats, Floats, Floats]
) -> int:
    """The next rows' entries, with the step that each would take. Returns how many rows. None of it waits on the fit.

    A column's step falls as its rows to the power 3/4, whatever its units.
    """
    (dense, indptr, indices, data), (columns, values, eases, reaches) = x, tile
    rows, leading, counts, squares = min(len(dense) - first, _TILE), dense.shape[1], seen[0], seen[1]
    for row in range(rows):
        i, time = first + row, clock[0] + row + 1
        remembered, reach = min(1.0, memory / time), 0.0
        pace = time / np.sqrt((1 + time * remembered) * np.sqrt(1 + time * remembered))
        for a in range(leading):
            value = dense[i, a]
            squares[a] += value * value
            values[row, a], eases[row, a] = value, value * pace / (squares[a] + 1e-300)
            reach += eases[row, a] * value
        for a in range(leading, leading + indptr[i + 1] - indptr[i]):
            j, value = leading + indices[indptr[i] + a - leading], data[indptr[i] + a - leading]
            counts[j], squares[j] = counts[j] + 1, squares[j] + value * value
            pace = counts[j] / np.sqrt((1 + counts[j] * remembered) * np.sqrt(1 + counts[j] * remembered))
            columns[row, a], values[row, a], eases[row, a] = j, value, value * pace / (squares[j] + 1e-300)
            reach += eases[row, a] * value
        reaches[row] = reach
    return rows


@kernel
def learn(
    x: Entries,
    rows: tuple[Floats, Floats, Floats, Keys],
    settings: tuple[int, float, Floats, Floats, np.uint64],
    state: tuple[Floats, Floats, Floats, Floats],
    forecasts: Floats,
) -> None:
    """`rows` has outcomes, offsets, weights and units.

    `settings` has the link, the rows remembered, each lane's rate, a table of Poisson draws, and their key. Lanes come
    in runs of one for each line of `forecasts`. The first run counts every row once, and each other draws its counts.
    `state` has each column's coefficients and lags by lane, padded to eights; columns' counts and sums of squares;
    and a clock. A lane's average is its coefficients less its lags over the clock's total. `forecasts` gets the
    averages' predictors, for the first run, from before each row is learned.
    """
    (y, offsets, weights, units), (link, memory, rates, draws, key), (points, lags, seen, clock) = rows, settings, state
    lanes, stride, run, leading, indptr = len(rates), points.shape[1], len(forecasts), x[0].shape[1], x[1]
    means, moves, counts, lagging, zeros = (
        np.zeros(stride),
        np.zeros(stride),
        np.ones(stride + 8),
        np.zeros(8),
        np.zeros(8),
    )
    ones, powers, most = np.ones(8), np.empty(stride, np.int64), leading + np.diff(indptr).max()
    columns = np.empty((_TILE, most), np.int64)
    columns[:] = np.arange(most)
    values, eases, reaches = np.empty((_TILE, most)), np.empty((_TILE, most)), np.empty(_TILE)
    twos, total, growth, heaviest = powers.view(np.float64), clock[1], clock[2], clock[3]
    for first in range(0, len(y), _TILE):
        for row in range(_lay_out(x, first, clock, memory, seen, (columns, values, eases, reaches))):
            i, reach = first + row, reaches[row]
            size, lag = leading + indptr[i + 1] - indptr[i], load(zeros, 0)
            for lane in range(0, stride, 8):
                mean = load(zeros, 0)
                for a in range(size):
                    mean = plus_times(mean, values[row, a], load(points, columns[row, a] * stride + lane))
                store(means, lane, mean)
            for a in range(size):
                lag = plus_times(lag, values[row, a], load(lags, columns[row, a] * stride))
            store(lagging, 0, lag)
            offset, outcome, weight, heaviest = offsets[i], y[i], weights[i], max(heaviest, weights[i])
            for lane in range(run):
                forecasts[lane, i] = offset + means[lane] - lagging[lane] / (total + 1e-300)
            bits, left = np.uint64(0), 0
            for lane in range(run, lanes, run):
                if not left:
                    bits, left = mix(mix(key, units[i]), np.uint64(lane)), 64 // DRAW_BITS
                count, bits, left = draws[bits & np.uint64(len(draws) - 1)], bits >> np.uint64(DRAW_BITS), left - 1
                store(counts, lane, plus_times(load(zeros, 0), count, load(ones, 0)))
            # exp() to seven digits, by arithmetic that vectorises as the library's does not.
            for lane in range(lanes if link != IDENTITY else 0):
                bounded = min(max(means[lane] + offset, -60.0), 60.0)
                whole = np.floor(bounded * 1.4426950408889634 + 0.5)
                r = bounded - whole * 0.6931471805599453
                means[lane] = 1 + r + r * r * (1 / 2 + r / 6 + r * r * (1 / 24 + r / 120 + r * r / 720))
                powers[lane] = (np.int64(np.int32(whole)) + 1023) << 52
            longest = np.inf if link == IDENTITY else _LONGEST_MOVE / reach
            for lane in range(lanes):
                own = means[lane] + offset if link == IDENTITY else means[lane] * twos[lane]
                # Under the logit, both the slope and the curvature are multiplied through by (1 + own)^2.
                scale = 1 + own if link == LOGIT else 1.0
                rate, bend = rates[lane] * counts[lane], 1.0 if link == IDENTITY else own
                # As in an implicit step. The row's own weight may depend on its outcome, and would bias this.
                move = (
                    rate * weight * (outcome * scale - own) * scale / (scale * scale + rate * heaviest * bend * reach)
                )
                moves[lane] = min(max(move, -longest), longest)
            for lane in range(0, stride, 8):
                eight = load(moves, lane)
                late = plus_times(load(zeros, 0), total, eight)
                for a in range(size):
                    at, ease = columns[row, a] * stride + lane, eases[row, a]
                    store(points, at, plus_times(load(points, at), ease, eight))
                    store(lags, at, plus_times(load(lags, at), ease, late))
            clock[0], growth = clock[0] + 1, growth * (1 + 1 / memory)
            total += growth * np.sqrt(clock[0])
            if growth > _LARGE:
                lags /= _LARGE
                growth, total = growth / _LARGE, total / _LARGE
    clock[1], clock[2], clock[3] = total, growth, heaviest
