"""Averaged stochastic gradient, a row at a time, for many models side by side. Each model is one *lane*."""

import numpy as np
from numpy.typing import NDArray

from steelyard.contracts.arrays import Floats, Keys
from steelyard.kernels.compiling import kernel
from steelyard.kernels.hashing import mix

IDENTITY, LOGIT, LOG = range(3)
DRAW_BITS = 10
# No row moves its own log odds or log rate further than this.
_LONGEST_MOVE = 2.0
_LARGE = 1e100
_TWO_TO_52 = 2.0**52


@kernel
def _exponentiate(values: Floats, work: NDArray[np.int64]) -> None:
    """To seven digits, by arithmetic that vectorises as the library's exp does not."""
    for lane in range(len(values)):
        bounded = min(max(values[lane], -60.0), 60.0)
        whole = np.floor(bounded * 1.4426950408889634 + 0.5)
        r = bounded - whole * 0.6931471805599453
        values[lane] = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
        work[lane] = (np.int64(np.int32(whole)) + 1023) << 52
    powers = work.view(np.float64)
    for lane in range(len(values)):
        values[lane] *= powers[lane]


@kernel
def learn(
    x: tuple[Floats, NDArray[np.int32], NDArray[np.int32], Floats],
    rows: tuple[Floats, Floats, Floats, Keys],
    settings: tuple[int, float, Floats, Floats, np.uint64],
    state: tuple[Floats, Floats, Floats, Floats],
    forecasts: Floats,
) -> None:
    """`x` is dense rows, and the rest as compressed sparse rows. `rows` has outcomes, offsets, weights and units.

    `settings` has the link, the rows remembered, each lane's rate, a table of Poisson draws, and their key. Lanes come
    in one run for each line of `forecasts`, whose first counts every row once and whose others draw their counts.
    `state` has each column's coefficients and lags by lane, its count and sum of squares, and a clock. A lane's
    average is its coefficients less its lags over the clock's total; `forecasts` gets that of each run's first.
    """
    (dense, indptr, indices, data), (y, offsets, weights, units) = x, rows
    (link, memory, rates, draws, key), (points, lags, seen, clock) = settings, state
    lanes, leading, run = len(rates), dense.shape[1], len(rates) // len(forecasts)
    means, counts, moves, work = np.empty(lanes), np.ones(lanes), np.empty(lanes), np.empty(lanes, np.int64)
    most = leading + np.diff(indptr).max()
    columns, values, eases = np.arange(most), np.empty(most), np.empty(most)
    time, total, growth, heaviest = clock
    for i in range(len(y)):
        time, size, reach = time + 1, leading + indptr[i + 1] - indptr[i], 0.0
        remembered, fade = min(1.0, memory / time), 1 / max(total, 1e-300)
        for a in range(leading):
            values[a] = dense[i, a]
        for a in range(leading, size):
            columns[a], values[a] = leading + indices[indptr[i] + a - leading], data[indptr[i] + a - leading]
        for lane in range(lanes):
            means[lane] = offsets[i]
        pace, paced = 0.0, -1.0
        for a in range(size):
            j, value = np.uint64(columns[a]), values[a]
            seen[j, 0], seen[j, 1] = seen[j, 0] + (value != 0), seen[j, 1] + value * value
            if seen[j, 0] != paced:
                # A column's step falls as its rows to the power 3/4, whatever its units.
                paced, count = seen[j, 0], 1 + seen[j, 0] * remembered
                pace = paced * np.sqrt(np.sqrt(count)) / count
            eases[a] = value * pace / seen[j, 1] if value != 0 else 0.0
            reach += eases[a] * value
            for lane in range(lanes):
                means[lane] += value * points[j, lane]
        for racer in range(len(forecasts)):
            lag = 0.0
            for a in range(size):
                lag += values[a] * lags[np.uint64(columns[a]), np.uint64(racer * run)]
            forecasts[racer, i] = means[racer * run] - lag * fade
        bits, heaviest = np.uint64(0), max(heaviest, weights[i])
        for replica in range(1, run):
            bits = bits >> np.uint64(DRAW_BITS) if (replica - 1) % 6 else mix(mix(key, units[i]), np.uint64(replica))
            for lane in range(replica, lanes, run):
                counts[lane] = draws[bits & np.uint64(len(draws) - 1)]
        if link != IDENTITY:
            _exponentiate(means, work)
        longest, outcome, weight = np.inf if link == IDENTITY else _LONGEST_MOVE / reach, y[i], weights[i]
        for lane in range(lanes):
            mean = means[lane] / (1 + means[lane]) if link == LOGIT else means[lane]
            bend = 1.0 if link == IDENTITY else mean * (1 - mean) if link == LOGIT else mean
            rate = rates[lane] * counts[lane]
            # As in an implicit step. The row's own weight may depend on its outcome, and would bias this.
            moves[lane] = min(
                max(rate * weight * (outcome - mean) / (1 + rate * heaviest * bend * reach), -longest), longest
            )
        for a in range(size):
            j, ease, late = np.uint64(columns[a]), eases[a], eases[a] * total
            for lane in range(lanes):
                points[j, lane] += ease * moves[lane]
            for lane in range(lanes):
                lags[j, lane] += late * moves[lane]
        growth *= 1 + 1 / memory
        total += growth * np.sqrt(time)
        if growth > _LARGE:
            lags /= _LARGE
            growth, total = growth / _LARGE, total / _LARGE
    clock[0], clock[1], clock[2], clock[3] = time, total, growth, heaviest
