"""Rows in memory as independent units: their subsets, and the weights of their resamples."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from steelyard.contracts.arrays import Codes, Floats, Indices, Keys
from steelyard.kernels.hashing import draw_blocks, draw_counts, permutation, stream, uniforms
from steelyard.kernels.keys import KeyIndex
from steelyard.kernels.ordering import order_by
from steelyard.models.contract import Units

# Odd, and unrelated to the step by which a stream goes from unit to unit.
_APART = np.uint64(0xD1342543DE82EF95)


@dataclass(frozen=True, eq=False)
class Sample:
    """A unit is a row, a cluster or a point in time. Units are numbered in order of stratum, or of time."""

    key: np.uint64
    bounds: Indices
    """Where each stratum begins, and last the number of units."""
    rows: Indices | None = None
    """Which of the problem's rows these are. None for all."""
    of_row: Codes | Indices | None = None
    """None where each row is the unit of the same number."""
    copies: Floats | None = None
    timed: bool = False

    @classmethod
    def of(cls, units: Units, key: np.uint64) -> Sample:
        count, of_row, strata, copies = units.rows, None, units.strata, units.copies
        if units.times is not None:
            distinct, places = np.unique(units.times, return_inverse=True)
            return cls(key, np.array([0, len(distinct)]), None, places, None, timed=True)
        if units.clusters is not None:
            index = KeyIndex(units.clusters)
            count, of_row = len(index), index.numbers
        if strata is None:
            return cls(key, np.array([0, count]), None, of_row, copies)
        if of_row is not None:
            of_rows, strata = strata, np.empty(count, np.uint32)
            strata[of_row] = of_rows
        order, bounds = order_by(strata, int(strata.max()) + 1)
        ranks = np.empty(count, np.int64)
        ranks[order] = np.arange(count)
        return cls(
            key, bounds, None, ranks if of_row is None else ranks[of_row], None if copies is None else copies[order]
        )

    @property
    def count(self) -> int:
        """Of units, however many copies each has."""
        return int(self.bounds[-1])

    @property
    def height(self) -> int:
        return self.count if self.of_row is None else len(self.of_row)

    @cached_property
    def _strata(self) -> Indices:
        return np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))

    @cached_property
    def sizes(self) -> Floats:
        """Of the strata, counting copies."""
        if self.copies is None:
            return np.diff(self.bounds).astype(float)
        return np.bincount(self._strata, self.copies, len(self.bounds) - 1).astype(float)

    @property
    def size(self) -> float:
        return float(self.sizes.sum())

    @cached_property
    def even_size(self) -> float:
        """How many units of equal size would be as informative."""
        if self.of_row is None or self.copies is not None:
            return self.size
        return float(self.height**2 / (np.bincount(self.of_row) ** 2.0).sum())

    @cached_property
    def _shuffled(self) -> Indices:
        """An order of the units in which any stretch is a fair sample: random, and even across the strata."""
        if self.timed:
            return np.arange(self.count)
        if len(self.bounds) == 2:
            return permutation(stream(self.key, "shuffle"), self.count)
        chances = uniforms(stream(self.key, "shuffle"), self.count)
        order = np.argsort(self._strata + chances)
        places = (np.arange(self.count) - self.bounds[self._strata] + chances) / self.sizes[self._strata]
        return order[np.argsort(places)]

    @cached_property
    def _members(self) -> tuple[Indices, Indices]:
        assert self.of_row is not None
        return order_by(self.of_row.astype(np.uint32), self.count)

    def _select(self, units: Indices, key: np.uint64, copies: Floats | None = None) -> Sample:
        """A unit that is named twice becomes two. With `copies`, the units are in order already."""
        rows = units = np.sort(units)
        of_row = None
        if self.of_row is not None:
            order, starts = self._members
            lengths = starts[units + 1] - starts[units]
            of_row = np.repeat(np.arange(len(units)), lengths)
            rows = order[np.arange(len(of_row)) + (starts[units] - np.cumsum(lengths) + lengths)[of_row]]
        bounds = np.searchsorted(units, self.bounds)
        return Sample(key, bounds, rows if self.rows is None else self.rows[rows], of_row, copies, self.timed)

    def _with_copies(self, copies: np.ndarray, key: np.uint64) -> Sample:
        units = np.flatnonzero(copies)
        return self._select(units, key, copies[units].astype(float))

    def part(self, number: int, size: int) -> Sample:
        """Parts of one size share no unit for as long as there are units enough."""
        key = stream(self.key, "part", size, number)
        if size >= self.size:
            return self
        if self.copies is not None:
            return self._with_copies(_generator(key).binomial(self.copies.astype(np.int64), size / self.size), key)
        slots = self.count // size
        if number < slots:
            # In time, the first few should not all come from the beginning.
            start = size * int(permutation(self.key, slots)[number] if self.timed else number)
        else:
            start = int(uniforms(key, 1)[0] * (self.count - size + 1))
        return self._select(self._shuffled[start : start + size], key)

    def halves(self) -> list[Sample]:
        """A unit keeps all its copies, as it does when rows are dealt into chunks."""
        halves = map(np.sort, np.array_split(self._shuffled, 2))
        return [self._select(half, self.key, None if self.copies is None else self.copies[half]) for half in halves]

    def pick(self, number: int, size: int, again: bool) -> Sample:
        """A fresh random sample, in which a unit may come `again` or not."""
        key = stream(self.key, "pick", number)
        if self.copies is not None and again:
            return self._with_copies(_generator(key).multinomial(size, self.copies / self.size), key)
        if self.copies is not None or self.timed:
            return self.part(self.count + number, size)
        # One from each of so many windows, which keeps the strata in proportion.
        edges = np.arange(size + 1) * self.count // size
        units = edges[:-1] + (uniforms(key, size) * np.diff(edges)).astype(np.int64)
        if not again:
            return self._select(self._shuffled_in_strata[units], key)
        strata = self._strata[units]
        return self._select(
            self.bounds[strata] + (uniforms(stream(key, 1), size) * self.sizes[strata]).astype(np.int64), key
        )

    @cached_property
    def _shuffled_in_strata(self) -> Indices:
        return self._shuffled[np.argsort(self._strata[self._shuffled], kind="stable")]

    def by_row(self, weights: Floats) -> Floats:
        return weights if self.of_row is None else weights.take(self.of_row, -1)

    def unit_weights(self, population: Floats) -> Floats:
        """With which the sample stands for so many units in each stratum."""
        scale = population / np.maximum(self.sizes, 1)
        weights = np.full(self.count, scale[0]) if len(scale) == 1 else scale[self._strata]
        return weights if self.copies is None else weights * self.copies

    def weights(self, population: Floats) -> Floats:
        return self.by_row(self.unit_weights(population))

    def resample(self, population: Floats, keys: Keys, poisson: bool, block: float | None) -> Floats:
        """One line of row weights for each key: how often each is drawn in a resample of the population's size."""
        counts, totals = np.zeros((len(keys), self.count)), np.maximum(np.round(population), 1)
        stratified = len(totals) > 1 and not poisson
        if stratified:
            # Rao and Wu (1988): without this, strata of two units would show half their variance.
            totals = np.where(self.sizes > 1, np.maximum(np.round(totals * (1 - 1 / self.sizes)), 1), totals)
        if block is not None:
            draw_blocks(keys, int(totals[0]), float(block), counts)
        elif self.copies is None:
            draw_counts(keys, self.bounds, totals, not poisson, counts)
        else:
            self._draw_copies(keys, totals, poisson, counts)
        if stratified:
            counts *= (population / totals)[self._strata]
        return self.by_row(counts)

    def _draw_copies(self, keys: Keys, totals: Floats, poisson: bool, counts: Floats) -> None:
        assert self.copies is not None
        for key, line in zip(keys, counts, strict=True):
            generator = _generator(key)
            for stratum in np.flatnonzero(self.sizes):
                own = slice(*self.bounds[stratum : stratum + 2])
                shares, total = self.copies[own] / self.sizes[stratum], totals[stratum]
                line[own] = generator.poisson(total * shares) if poisson else generator.multinomial(int(total), shares)


def _generator(key: np.uint64) -> np.random.Generator:
    """For binomial draws among counted rows."""
    return np.random.Generator(np.random.SFC64(int(key)))


def replicate_keys(key: np.uint64, start: int, stop: int) -> Keys:
    """Kernels mix each again before they use it."""
    return stream(key, "replicates") + np.arange(start, stop, dtype=np.uint64) * _APART
