"""Exact quantiles in bounded memory, by narrowing in on each rank over at most four passes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from steelyard.contracts.arrays import Floats, Keys
from steelyard.contracts.plan import Plan, View, summarise

_BITS = 16
_SIGN = np.uint64(1 << 63)
_MOST_KEPT = 500_000


def _sortable(values: Floats) -> Keys:
    """Integers that sort as the floats do."""
    bits = (values + 0.0).view(np.uint64)
    return np.where(bits >= _SIGN, ~bits, bits | _SIGN)


def _value(key: int) -> float:
    bits = np.uint64(key)
    return float((bits ^ _SIGN if bits >= _SIGN else ~bits).view(np.float64))


@dataclass(frozen=True)
class _Range:
    """The keys that share their leading bits."""

    first: int
    free_bits: int
    weight_below: float
    weight: float


class _Contents:
    """For each range, its keys if they are few, and otherwise a histogram of their next bits."""

    def __init__(self, ranges: Sequence[_Range], most_kept: float) -> None:
        self.kept: dict[_Range, list[tuple[Keys, Floats]]] = {r: [] for r in ranges if r.weight <= most_kept}
        self.histograms = {r: np.zeros(1 << _BITS) for r in ranges if r.weight > most_kept}

    def update(self, block: tuple[Floats, Floats]) -> None:
        keys, weights = _sortable(block[0]), block[1]
        for span in (*self.kept, *self.histograms):
            offsets = keys - np.uint64(span.first)
            inside = np.flatnonzero(offsets <= np.uint64((1 << span.free_bits) - 1))
            if span in self.kept:
                self.kept[span].append((keys[inside], weights[inside]))
            else:
                bins = (offsets[inside] >> np.uint64(span.free_bits - _BITS)).astype(np.int64)
                self.histograms[span] += np.bincount(bins, weights[inside], 1 << _BITS)

    def merge(self, other: Self) -> None:
        for span, pieces in other.kept.items():
            self.kept[span] += pieces
        for span, histogram in other.histograms.items():
            self.histograms[span] += histogram

    def narrow(self, span: _Range, rank: int) -> _Range:
        if span in self.kept:
            keys, weights = map(np.concatenate, zip(*self.kept[span], strict=True))
            order = np.argsort(keys)
            place = np.searchsorted(span.weight_below + np.cumsum(weights[order]), rank, "right")
            return _Range(int(keys[order[place]]), 0, 0, 0)
        histogram = self.histograms[span]
        through = span.weight_below + np.cumsum(histogram)
        found = int(np.searchsorted(through, rank, "right"))
        free_bits = span.free_bits - _BITS
        return _Range(span.first + (found << free_bits), free_bits, through[found] - histogram[found], histogram[found])


def quantiles(view: View[tuple[Floats, Floats]], count: float, shares: Sequence[float]) -> Plan[list[float]]:
    """Interpolated quantiles (R's type 7) of blocks of (finite values, whole-number weights).

    `count` is the total weight.
    """
    places = [share * (count - 1) for share in shares]
    ranks = {rank for place in places for rank in (int(np.floor(place)), int(np.ceil(place)))}
    ranges = dict.fromkeys(sorted(ranks), _Range(0, 64, 0.0, count))
    while open_ranges := list(dict.fromkeys(span for span in ranges.values() if span.free_bits)):
        new = partial(_Contents, open_ranges, _MOST_KEPT / len(open_ranges))
        contents = yield from summarise(view, new, "Finding quantiles")
        ranges = {rank: contents.narrow(span, rank) if span.free_bits else span for rank, span in ranges.items()}
    below = np.array([_value(ranges[int(np.floor(place))].first) for place in places])
    above = np.array([_value(ranges[int(np.ceil(place))].first) for place in places])
    return (below + (above - below) * (np.array(places) % 1)).tolist()
