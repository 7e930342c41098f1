"""Exact order statistics of many groups in bounded memory, after Floyd and Rivest (1975).

A pass counts the rows between some cuts and samples them. The sample places the next cuts closely round each
wanted rank, until the rows between them are few enough to keep. Two passes usually do. Luck affects only the
number of passes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np

from steelyard.contracts.arrays import Codes, Floats, Indices
from steelyard.contracts.plan import Plan, View, summarise_as
from steelyard.kernels import loops, ordering
from steelyard.kernels.hashing import stream
from steelyard.kernels.keys import read_only
from steelyard.summaries.batches import Batch, Batches, Fields, Tally, add_up

_MOST_KEPT = 1_000_000
_LEAST_KEPT = 200
_STANDARD_ERRORS = 4


@dataclass(frozen=True, eq=False)
class Cuts:
    """Distinct values within groups, in order. They divide each group into spans: see `ordering.locate`."""

    groups: int
    group: Codes
    value: Floats

    def plus(self, group: Codes, value: Floats) -> Cuts:
        group, value = np.concatenate([self.group, group]), np.concatenate([self.value, value])
        order = ordering.order_by(group, self.groups, value)[0]
        group, value, new = group[order], value[order], np.ones(len(order), bool)
        new[1:] = (group[1:] != group[:-1]) | (value[1:] != value[:-1])
        return Cuts(self.groups, group[new], value[new])

    @cached_property
    def _starts(self) -> Indices:
        return ordering.starts_of(self.group, self.groups)

    @cached_property
    def first_spans(self) -> Indices:
        """Of each group, and last the number of spans."""
        return 2 * self._starts + np.arange(self.groups + 1)

    @cached_property
    def span_group(self) -> Codes:
        return np.repeat(np.arange(self.groups, dtype=np.uint32), np.diff(self.first_spans))

    @cached_property
    def is_point(self) -> np.ndarray:
        """Whether each span holds one value only."""
        return (np.arange(self.first_spans[-1]) - self.span_group) % 2 == 1

    def locate(self, group: Codes, values: Floats) -> Codes:
        if not len(self.value):
            return group
        spans = np.empty(len(values), np.uint32)
        ordering.locate(group, read_only(values), self._starts, np.append(self.value, 0.0), spans)
        return spans


@dataclass(frozen=True, eq=False)
class Kept:
    """Rows in order of span and value."""

    span: Codes
    value: Floats
    weight: Floats
    starts: Indices


class _Round:
    def __init__(self, column: int, cuts: Cuts, rates: Floats, tally: Tally | None = None) -> None:
        self._column, self.cuts, self.rates, self.tally = column, cuts, rates, tally
        self.rows, self.weights, self.examples = np.zeros((3, len(rates)))
        self._kept = [(np.empty(0, np.uint32), np.empty(0), np.empty(0))]
        self._blocks = 0

    def update(self, batch: Batch) -> None:
        if self.tally:
            self.tally.update(batch)
        values = read_only(batch.values[self._column])
        spans = self.cuts.locate(batch.group, values)
        self._blocks += 1
        key = stream(self._blocks, len(self.rates), *values[:1].view(np.uint64))
        chosen = ordering.sift(spans, values, self.rates, key, self.rows, self.examples)
        if batch.weight is None:
            self.weights = self.rows
        else:
            loops.add_by_code(spans, batch.weight, self.weights)
        weights = np.ones(len(chosen)) if batch.weight is None else batch.weight[chosen]
        self._kept.append((spans[chosen], values[chosen], weights))

    def merge(self, other: Self) -> None:
        if self.tally and other.tally:
            self.tally.merge(other.tally)
        self.examples = np.where(other.rows > 0, other.examples, self.examples)
        self.rows, self.weights = self.rows + other.rows, self.weights + other.weights
        self._kept += other._kept

    @cached_property
    def kept(self) -> Kept:
        """A span whose rows all escaped the sample is represented by its example."""
        span, value, weight = map(np.concatenate, zip(*self._kept, strict=True))
        self._kept = []
        missed = np.flatnonzero((np.bincount(span, minlength=len(self.rows)) == 0) & (self.rows > 0))
        span, value = np.append(span, missed.astype(np.uint32)), np.append(value, self.examples[missed])
        order, starts = ordering.order_by(span, len(self.rows), value)
        return Kept(span[order], value[order], np.append(weight, self.weights[missed])[order], starts)


class Selector:
    """Finds values by rank in one column, once `survey` has run."""

    def __init__(self, batches: Batches, column: int) -> None:
        self._batches, self._column = batches, column

    def survey(self, of: Fields = lambda batch: (), fields: int = 0) -> Plan[Tally]:
        """The first pass, which also makes a tally."""
        batches = self._batches
        if batches.held is not None:
            return (yield from batches.tally(of, fields))
        size = min(_MOST_KEPT / 2, max(batches.rows ** (2 / 3), _LEAST_KEPT) * 2 * batches.groups ** (1 / 3))
        cuts = Cuts(batches.groups, np.empty(0, np.uint32), np.empty(0))
        rates = np.full(batches.groups, size / max(batches.rows, 1))
        self._first = yield from batches.summarise(
            lambda: _Round(self._column, cuts, rates, Tally(batches, of, fields)), "Surveying the values"
        )
        assert self._first.tally
        return self._first.tally

    def even_cuts(self, rows: float) -> tuple[Cuts, Floats]:
        """Cuts with about so many rows between them, and a guess at the rows of each span."""
        first, kept = self._first, self._first.kept
        rate = min(first.rates[0], 1.0)
        step = max(int(rows * rate), 1)
        cuts = first.cuts.plus(kept.span[step::step], kept.value[step::step])
        return cuts, np.bincount(cuts.locate(kept.span, kept.value), minlength=cuts.first_spans[-1]) / rate

    def at(self, ranks: Floats) -> Plan[Floats]:
        """For (lines, groups) of ranks, the least values with more weight than that at or below them. NaN gives NaN."""
        found = np.full(ranks.shape, np.nan)
        held = self._batches.held
        if held is None:
            sizes = self._first.rows
        else:
            order, starts = self._batches.order(self._column)
            sizes = np.diff(starts)
        lines, groups = np.nonzero((ranks == ranks) & (sizes > 0))
        if held is None:
            found[lines, groups] = yield from self._narrow(groups, ranks[lines, groups])
        else:
            weights = np.ones(len(order)) if held.weight is None else held.weight[order]
            places = ordering.search_weights(starts, weights, np.ascontiguousarray(groups), ranks[lines, groups])[0]
            found[lines, groups] = held.values[self._column][order[places]]
        return found

    def _narrow(self, groups: Indices, ranks: Floats) -> Plan[Floats]:
        found, wanted, seen = np.empty(len(ranks)), np.arange(len(ranks)), self._first
        while True:
            kept = seen.kept
            spans, within = ordering.search_weights(seen.cuts.first_spans, seen.weights, groups[wanted], ranks[wanted])
            sampled = np.diff(kept.starts)[spans]
            exact = (sampled == seen.rows[spans]) | seen.cuts.is_point[spans]
            share = np.clip(within / seen.weights[spans], 0, 1)
            guess = np.where(exact, within, share * add_up(kept.span, kept.weight, len(seen.rows))[spans])
            places = ordering.search_weights(kept.starts, kept.weight, spans, guess)[0]
            found[wanted] = kept.value[places]
            if exact.all():
                return found
            wanted = wanted[~exact]
            cuts, rates = _next_round(seen, spans[~exact], places[~exact], share[~exact])
            seen = yield from self._batches.summarise(partial(_Round, self._column, cuts, rates), "Finding quantiles")


def _next_round(seen: _Round, spans: Indices, places: Indices, share: Floats) -> tuple[Cuts, Floats]:
    """Cuts on either side of each guess, and the rates at which to sample between them."""
    kept, count = seen.kept, len(seen.rows)
    first, last = kept.starts[spans], kept.starts[spans + 1] - 1
    size = last - first + 1
    unevenness = size * (add_up(kept.span, kept.weight**2, count) / add_up(kept.span, kept.weight, count) ** 2)[spans]
    margin = 2 + (_STANDARD_ERRORS * np.sqrt(size * share * (1 - share) * unevenness)).astype(np.int64)
    low, high = np.maximum(places - margin, first), np.minimum(places + margin, last)
    group = seen.cuts.span_group[kept.span]
    cuts = seen.cuts.plus(group[np.append(low, high)], kept.value[np.append(low, high)])

    moved, total = cuts.locate(group, kept.value), int(cuts.first_spans[-1])
    # A bracket that reaches the end of the sample takes in the span beyond it.
    edges = np.zeros(total + 1)
    np.add.at(edges, moved[low].astype(np.int64) - (low == first), 1)
    np.add.at(edges, moved[high].astype(np.int64) + (high == last) + 1, -1)
    is_wanted = (np.cumsum(edges)[:-1] > 0) & ~cuts.is_point
    rows_each = (seen.rows / np.maximum(np.diff(kept.starts), 1))[kept.span]
    expected = add_up(moved, rows_each, total)
    for beside in (moved[low] - 1, moved[low] + 1, moved[high] - 1, moved[high] + 1):
        np.maximum.at(expected, beside, rows_each[places])
    if expected[is_wanted].sum() <= _MOST_KEPT:
        return cuts, is_wanted * 1.0
    return cuts, is_wanted * max(_MOST_KEPT / is_wanted.sum(), _LEAST_KEPT) / np.maximum(expected, 1)


def interpolation_ranks(count: Floats, share: float) -> tuple[Floats, Floats]:
    """The two ranks between which R's type 7 quantile lies, and how far it is from the first."""
    place = share * (count - 1)
    return np.array([np.floor(place), np.ceil(place)]) + 0.5, place % 1


def interpolated(pair: Floats, fraction: Floats) -> Floats:
    return pair[0] + (pair[1] - pair[0]) * fraction


def quantiles(view: View[tuple[Floats, Floats]], shares: Sequence[float]) -> Plan[list[float]]:
    """Interpolated quantiles of blocks of (finite values, whole-number weights)."""

    def as_batch(block: tuple[Floats, Floats]) -> Batch:
        zeros = np.zeros(len(block[0]), np.uint32)
        return Batch({0: block[0]}, zeros, zeros, block[1])

    batches = Batches(1, np.zeros(1, np.uint32), sum(view.table.part_rows), partial(summarise_as, view, as_batch))
    selector = Selector(batches, 0)
    count = (yield from selector.survey()).totals[0]
    ranks, fractions = zip(*(interpolation_ranks(count, share) for share in shares), strict=True)
    pairs = (yield from selector.at(np.concatenate(ranks))).reshape(-1, 2)
    return interpolated(pairs.T, np.concatenate(fractions)).tolist()
