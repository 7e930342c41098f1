"""Loops over rows that are grouped, sorted, or about to be."""

import numpy as np

from steelyard.contracts.arrays import Codes, Flags, Floats, Indices
from steelyard.kernels.compiling import kernel
from steelyard.kernels.hashing import uniform

_TILE, _LINES_AT_ONCE = 512, 3


def starts_of(codes: Codes | Indices, count: int) -> Indices:
    """Where each code would begin in sorted order, and last the total."""
    starts = np.zeros(count + 1, np.int64)
    np.cumsum(np.bincount(codes, minlength=count), out=starts[1:])
    return starts


@kernel
def _regroup(order: Indices, codes: Codes, places: Indices, out: Indices) -> None:
    for row in order:
        out[places[codes[row]]] = row
        places[codes[row]] += 1


def order_by(codes: Codes, count: int, values: Floats | None = None) -> tuple[Indices, Indices]:
    """The rows sorted by code, and then by value or else as they were; and where each code begins."""
    order = np.arange(len(codes)) if values is None else np.argsort(values)
    if count == 1:
        return order, np.array([0, len(codes)])
    starts, out = starts_of(codes, count), np.empty_like(order)
    _regroup(order, codes, starts.copy(), out)
    return out, starts


@kernel
def place_by_shard(lines: Floats, shards: Codes, starts: Indices, out: Floats) -> None:
    """Shard after shard, each as a (lines, rows) array."""
    places, sizes = np.empty((2, len(starts) - 1), np.uint64)
    # A few lines at once share the counting, which is most of the cost. Many would crowd the cache.
    for first in range(0, len(lines), _LINES_AT_ONCE):
        for shard in range(len(places)):
            sizes[shard] = starts[shard + 1] - starts[shard]
            places[shard] = len(lines) * starts[shard] + first * (starts[shard + 1] - starts[shard])
        some = lines[first : first + _LINES_AT_ONCE]
        for i in range(len(shards)):
            place, size = places[shards[i]], sizes[shards[i]]
            places[shards[i]] = place + np.uint64(1)
            for line in range(len(some)):
                out[place + np.uint64(line) * size] = some[line, i]


@kernel
def locate(groups: Codes, values: Floats, starts: Indices, cuts: Floats, out: Codes) -> None:
    """Each group's sorted cuts divide it into spans: below the first, equal to it, between it and the next, ...

    Spans are numbered through all the groups. `cuts` ends with one spare entry.
    """
    one, most = np.uint64(1), np.uint64(1)
    for group in range(len(starts) - 1):
        while most + most <= np.uint64(starts[group + 1] - starts[group]):
            most += most
    places, stops = np.empty(_TILE, np.uint64), np.empty(_TILE, np.uint64)
    for first in range(0, len(values), _TILE):
        own, some, spans = groups[first : first + _TILE], values[first : first + _TILE], out[first : first + _TILE]
        for i in range(len(some)):
            places[i], stops[i] = starts[own[i]], starts[np.uint64(own[i]) + one]
        # One step of many searches at a time, which compiles without branches to mispredict.
        step = most
        while step:
            for i in range(len(some)):
                probe = places[i] + step - one
                places[i] += step * np.uint64((probe < stops[i]) & (cuts[min(probe, stops[i])] < some[i]))
            step >>= one
        for i in range(len(some)):
            spans[i] = places[i] + places[i] + own[i] + np.uint64((places[i] < stops[i]) & (cuts[places[i]] == some[i]))


@kernel
def count_below(edges: Floats, values: Floats, out: Codes) -> None:
    """Of up to 255 sorted edges. Comparing with sixteen at a time is several times as fast as halving."""
    fine = np.full(256, np.inf)
    fine[: len(edges)] = edges
    coarse = fine[15::16].copy()
    for i in range(len(values)):
        run, place = 0, 0
        for k in range(16):
            run += coarse[k] < values[i]
        for k in range(16):
            place += fine[np.uint64(16 * run + k)] < values[i]
        out[i] = 16 * run + place


@kernel
def sift(spans: Codes, values: Floats, rates: Floats, key: np.uint64, sizes: Floats, examples: Floats) -> Indices:
    """Count the rows of each span, remember one value of it, and choose its rows at its rate."""
    chosen, count = np.empty(len(spans), np.int64), 0
    for i in range(len(spans)):
        span = spans[i]
        sizes[span] += 1
        examples[span] = values[i]
        if rates[span] > 0 and uniform(key, np.uint64(i)) < rates[span]:
            chosen[count] = i
            count += 1
    return chosen[:count]


@kernel
def search_weights(starts: Indices, weights: Floats, runs: Indices, ranks: Floats) -> tuple[Indices, Floats]:
    """In each of the `runs`, the first entry whose running weight passes the rank, and the rank within that entry.

    A rank beyond the run's weight finds the last entry that has any.
    """
    through = np.empty(len(weights))
    for run in range(len(starts) - 1):
        total = 0.0
        for i in range(starts[run], starts[run + 1]):
            total += weights[i]
            through[i] = total
    found, within = np.empty(len(runs), np.int64), np.empty(len(runs))
    for k in range(len(runs)):
        low, high = starts[runs[k]], starts[runs[k] + 1] - 1
        whole = through[high]
        while low < high:
            middle = (low + high) >> 1
            if through[middle] > ranks[k] or through[middle] == whole:
                high = middle
            else:
                low = middle + 1
        found[k], within[k] = low, ranks[k] - (through[low] - weights[low])
    return found, within


@kernel
def sweep_scores(
    groups: Codes, scores: Floats, events: Flags, weights: Floats, precision: bool, state: Floats, out: Floats
) -> None:
    """Walk up rows sorted by group and score, giving each row what it adds to the AUC or the average precision.

    `state` carries on from earlier rows. For each group it holds the total weight of events and of other rows,
    the same below the present score, and three running sums, of which the first becomes the statistic itself.
    """
    start = 0
    while start < len(scores):
        stop, yes, no = start, 0.0, 0.0
        while stop < len(scores) and scores[stop] == scores[start] and groups[stop] == groups[start]:
            yes += weights[stop] * events[stop]
            no += weights[stop] * (1 - events[stop])
            stop += 1
        own = state[groups[start]]
        if precision:
            hits, misses = max(own[0] - own[2], yes), max(own[1] - own[3], no)
            share = 0.0
            if yes > 0:
                share = hits / (hits + misses)
                own[5] += yes * (1 - share) / (hits + misses)
                own[6] += yes * share / (hits + misses)
            for_event, for_other = share + own[5], -own[6]
        else:
            share = (own[3] + no / 2) / own[1]
            for_event, for_other = share, 1 - (own[2] + yes / 2) / own[0]
        own[2] += yes
        own[3] += no
        own[4] += yes * share
        for i in range(start, stop):
            out[i] = for_event if events[i] else for_other
        start = stop


@kernel
def hill_spacings(values: Floats, copies: Floats, starts: Indices, counts: Indices, longest: float) -> Floats:
    """For each sorted run, Hill's estimate of its lower and upper tails about its median: from so many of the
    farthest values, and from a third as many. No one spacing counts for more than `longest`.

    Where most values are next to the median, `counts` is lowered to a quarter of those on one side of it.
    """
    found = np.zeros((len(counts), 2, 2))
    for run in range(len(counts)):
        first, last = starts[run], starts[run + 1] - 1
        middle, left = first, -copies[first]
        for at in range(first, last + 1):
            left += copies[at] / 2
        while left > 0:
            middle += 1
            left -= copies[middle]
        below, above, tenth = 0.0, 0.0, min(10, (last - first) // 2)
        near = 1e-3 * (values[last - tenth] - values[first + tenth])
        for at in range(first, last + 1):
            below += copies[at] * (values[at] < values[middle] - near)
            above += copies[at] * (values[at] > values[middle] + near)
        counts[run] = count = min(counts[run], int(max(below, above) / 4))
        for side in range(2 if count >= 3 else 0):
            at, step = (last, -1) if side else (first, 1)
            rank = copies[at]
            while rank <= count and values[at + step] != values[middle]:
                ratio = (values[at] - values[middle]) / (values[at + step] - values[middle])
                spacing = min(rank * np.log(ratio), longest)
                found[run, side, 0] += spacing / count
                found[run, side, 1] += spacing * (rank <= count // 3) / (count // 3)
                at += step
                rank += copies[at]
    return found
