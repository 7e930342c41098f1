"""Randomness as a hash of (seed, purpose, unit), so that no draw depends on a thread, a worker or a file split.

This is version 1, built on SplitMix64's finaliser. Tests pin its values: a change would move every seeded answer.
"""

import math

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Codes, Floats, Indices, Keys
from steelyard.kernels.compiling import kernel
from steelyard.kernels.keys import GOLDEN, INLINE_BYTES, keys_of, read_only

_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_MASK = 2**64 - 1
# Up to this many draws a unit, making each draw is cheaper than a Poisson count.
_FEW_DRAWS = 3


def stream(*path: int | str | np.uint64) -> np.uint64:
    """The key of an independent stream, from a seed or key followed by any labels."""
    state = 0
    for step in path:
        for number in step.encode() if isinstance(step, str) else [int(step)]:
            state = (state + number + int(GOLDEN)) & _MASK
            state = ((state ^ state >> 30) * int(_FIRST)) & _MASK
            state = ((state ^ state >> 27) * int(_SECOND)) & _MASK
            state ^= state >> 31
    return np.uint64(state)


@kernel
def mix(key: np.uint64, unit: np.uint64) -> np.uint64:
    state = key + np.uint64(unit) * GOLDEN
    state = (state ^ (state >> np.uint64(30))) * _FIRST
    state = (state ^ (state >> np.uint64(27))) * _SECOND
    return state ^ (state >> np.uint64(31))


@kernel
def uniform(key: np.uint64, unit: np.uint64) -> float:
    return float(np.int64(mix(key, unit) >> np.uint64(11))) * 2.0**-53


@kernel
def _uniforms(key: np.uint64, units: Keys, out: Floats) -> None:
    for i in range(len(out)):
        out[i] = uniform(key, units[i])


def uniforms(key: np.uint64, units: Keys | int) -> Floats:
    """A number in [0, 1) for each unit, or for each of so many."""
    units = np.arange(units, dtype=np.uint64) if isinstance(units, int) else units
    out = np.empty(len(units))
    _uniforms(key, read_only(units), out)
    return out


@kernel
def _shuffle(key: np.uint64, order: Indices) -> None:
    for i in range(1, len(order)):
        other = int(uniform(key, np.uint64(i)) * (i + 1))
        order[i], order[other] = order[other], order[i]


def permutation(key: np.uint64, count: int) -> Indices:
    order = np.arange(count)
    _shuffle(key, order)
    return order


@kernel
def _mix_half(state: np.uint32) -> np.uint32:
    state = np.uint32(np.uint32(state ^ np.uint32(state >> np.uint32(16))) * np.uint32(0x7FEB352D))
    state = np.uint32(np.uint32(state ^ np.uint32(state >> np.uint32(15))) * np.uint32(0x846CA68B))
    return np.uint32(state ^ np.uint32(state >> np.uint32(16)))


@kernel
def _buckets(key: np.uint64, halves: Codes, count: np.uint32, out: Codes) -> None:
    """In 32-bit halves, by Wellons's mixer: processors multiply eight of those at once."""
    low, high = np.uint32(key), np.uint32(key >> np.uint64(32))
    for i in range(len(out)):
        second = np.uint32(halves[2 * i + 1] ^ high)
        first = np.uint32(np.uint32(halves[2 * i] ^ low) + np.uint32(second * np.uint32(0x9E3779B9)))
        out[i] = _mix_half(np.uint32(_mix_half(first) + second))
    for i in range(len(out)):
        out[i] = (np.uint64(out[i]) * np.uint64(count)) >> np.uint64(32)


def buckets_of(key: np.uint64, units: Keys, count: int) -> Codes:
    out = np.empty(len(units), np.uint32)
    _buckets(key, read_only(units).view(np.uint32), np.uint32(count), out)
    return out


@kernel
def _combine(first: Keys, second: Keys, out: Keys) -> None:
    for i in range(len(out)):
        out[i] = mix(mix(_FIRST, first[i]), second[i])


def combined(first: Keys, second: Keys) -> Keys:
    """One key for each pair."""
    out = np.empty(len(first), np.uint64)
    _combine(read_only(first), read_only(second), out)
    return out


@kernel
def _hash_long_text(offsets: Indices, text: np.ndarray, out: Keys) -> None:
    for i in range(len(out)):
        start, stop = offsets[i], offsets[i + 1]
        if stop - start > INLINE_BYTES:
            state = np.uint64(stop - start)
            for at in range(start, stop, 8):
                # The last word overlaps the one before it.
                first, word = np.uint64(min(at, stop - 8)), np.uint64(0)
                for byte in range(8):
                    word |= np.uint64(text[first + np.uint64(byte)]) << np.uint64(8 * byte)
                state = mix(state, word)
            out[i] = state


def stable_keys(labels: pl.Series) -> Keys:
    """As `keys_of`, but the same in every release, and for a whole number of any type."""
    if labels.dtype == pl.Int64 or labels.is_empty():
        return keys_of(labels)
    if labels.dtype != pl.String:
        whole = labels.cast(pl.Int64, strict=False)
        exact = (whole.cast(labels.dtype) == labels).fill_null(False).to_numpy()
        other = keys_of(labels) if labels.dtype == pl.Float64 or exact.all() else stable_keys(labels.cast(pl.String))
        return np.where(exact, keys_of(whole), other)
    if not (labels.str.len_bytes() > INLINE_BYTES).any():
        return keys_of(labels)
    keys, array = keys_of(labels).copy(), labels.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())
    offsets = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, 8 * array.offset)
    _hash_long_text(offsets, np.frombuffer(array.buffers()[2], np.uint8), keys)
    return keys


@kernel
def _poisson_table(mean: float) -> tuple[int, Floats, Indices]:
    """The least count worth having, the distribution from there, and where to begin looking in it."""
    least = max(0, int(mean - 9 * math.sqrt(mean)))
    through = np.empty(int(mean + 9 * math.sqrt(mean)) + 20 - least)
    total = 0.0
    for k in range(len(through)):
        total += math.exp((least + k) * math.log(mean) - mean - math.lgamma(least + k + 1.0))
        through[k] = total
    through[-1] = 2.0
    guide = np.empty(8 * len(through), np.int64)
    k = 0
    for slot in range(len(guide)):
        while through[k] <= slot / len(guide):
            k += 1
        guide[slot] = k
    return least, through, guide


@kernel
def draw_counts(keys: Keys, bounds: Indices, totals: Floats, exact: bool, out: Floats) -> None:
    """One line of `out`, which starts as zeros, for each key: how often each unit is drawn.

    The units between two `bounds` share one of the `totals`: exactly, which is multinomial, or on average, which
    is Poisson. Poisson counts that are topped up or thinned at random to a fixed total are multinomial.
    """
    for stratum in range(len(totals)):
        first, units, total = bounds[stratum], bounds[stratum + 1] - bounds[stratum], totals[stratum]
        if not units:
            continue
        fixed = exact and units > 1
        least, through, guide = _poisson_table(total / units)
        for line in range(len(keys)):
            key, counts = mix(keys[line], np.uint64(stratum)), out[line, first : first + units]
            drawn, most = 0, 0
            if not fixed or total > _FEW_DRAWS * units:
                for unit in range(units):
                    share = uniform(key, np.uint64(unit))
                    k = guide[int(share * len(guide))]
                    while through[k] <= share:
                        k += 1
                    counts[unit] = least + k
                    drawn, most = drawn + least + k, max(most, least + k)
            turn, wanted = units, int(total + 0.5)
            while fixed and drawn != wanted:
                unit = int(uniform(key, np.uint64(turn)) * units)
                if drawn < wanted:
                    counts[unit] += 1
                    drawn += 1
                elif uniform(key, np.uint64(turn + 1)) * most < counts[unit]:
                    counts[unit] -= 1
                    drawn -= 1
                turn += 2


@kernel
def draw_blocks(keys: Keys, total: int, mean_length: float, out: Floats) -> None:
    """Politis and Romano's stationary bootstrap: how often a walk of `total` steps round the units visits each."""
    units = out.shape[1]
    scale = 1 / math.log1p(-1 / mean_length) if mean_length > 1 else 0.0
    for line in range(len(keys)):
        key, changes, left, turn = keys[line], out[line], total, 0
        while left:
            start = int(uniform(key, np.uint64(turn)) * units)
            length = min(left, 1 + int(math.log(1 - uniform(key, np.uint64(turn + 1))) * scale))
            changes[start] += 1
            changes[0] += (start + length) // units
            changes[(start + length) % units] -= 1
            left, turn = left - length, turn + 2
        for unit in range(1, units):
            changes[unit] += changes[unit - 1]
