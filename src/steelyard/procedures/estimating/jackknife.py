"""The jackknife of many groups at once, from sums over cells.

A cell is the part of a group that lies in one unit, or in one bucket of units. It is left out, and the rest of its
stratum is scaled up to stand in for it. Where neither strata nor totals are involved, each group is a sample by itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Codes, Floats
from steelyard.kernels import loops
from steelyard.kernels.keys import KeyIndex
from steelyard.models.statistics.aggregate import Found
from steelyard.procedures.estimating.buckets import Shares
from steelyard.summaries.batches import Tally, add_up


@dataclass(frozen=True, eq=False)
class Cells:
    group: Codes
    bucket: Codes
    pooled: bool
    """Whether each is a bucket of units, and not a unit."""
    copies: Floats | None = None
    """How many identical units each is."""


class Jackknife:
    """Its entries are the cells that have rows; and, given `shares`, one more for each group in each of its strata,
    which stands for all the cells there that have none."""

    def __init__(self, cells: Cells, tally: Tally, shares: Shares | None) -> None:
        self._groups, self._shares = len(tally.rows), shares
        filled = tally.sums[0] > 0
        self._used = slice(None) if filled.all() else np.flatnonzero(filled)
        self.group, self._bucket = cells.group[self._used], cells.bucket[self._used]
        self.copies = None if cells.copies is None else cells.copies[self._used]
        self.filled = len(self.group)
        self.units = self.by_group(np.ones(self.filled))
        """The cells with rows in each group."""
        # Counted rows enter a bucket by the root of their count. That keeps the variance, but not a mean of zero.
        self._off_centre = cells.pooled and tally.left_out is not tally.sums
        self._pair, self._pair_group = self.group, np.arange(self._groups, dtype=np.uint32)
        self._spare = np.ones(1)
        if shares is None:
            self._fraction = self.of_groups(1 / self.units)
        else:
            self._add_empty_cells(shares, cells.pooled)
        # A unit that is alone in its stratum is simply left out, which errs on the wide side.
        self._fraction = np.where(self._fraction < 1 - 1e-9, self._fraction, 0.0)

    def _add_empty_cells(self, shares: Shares, pooled: bool) -> None:
        strata, count = shares.stratum[self._bucket], len(shares.units)
        self._pair_stratum = np.zeros(self._groups, np.uint32)
        if count > 1:
            pairs = KeyIndex(self.group.astype(np.uint64) * np.uint64(count) + strata)
            self._pair = pairs.numbers
            self._pair_group, self._pair_stratum = (part.astype(np.uint32) for part in divmod(pairs.keys, count))
        pairs_count, own = len(self._pair_group), self._pair_stratum
        fraction = shares.bucket_share[self._bucket] if pooled else 1 / shares.units[strata]
        cells = (add_up(shares.stratum, np.sign(shares.bucket_share), count) if pooled else shares.units)[own]
        whole = add_up(shares.stratum, shares.bucket_share, count)[own] if pooled else 1.0
        copies = np.ones(self.filled) if self.copies is None else self.copies
        empty = np.maximum(cells - add_up(self._pair, copies, pairs_count), 0)
        each = np.where(empty > 0, (whole - add_up(self._pair, fraction * copies, pairs_count)) / empty, 1 / cells)
        self._spare = 1 - self._over_pairs(np.ones(pairs_count)) / self._over_pairs(cells)
        self._pair = np.append(self._pair, np.arange(pairs_count, dtype=np.uint32))
        self.group = np.append(self.group, self._pair_group)
        self._fraction, self.copies = np.append(fraction, each), np.append(copies, empty)

    def _over_pairs(self, values: Floats) -> Floats:
        return add_up(self._pair_group, values, self._groups)

    def of_groups(self, values: Floats) -> Floats:
        return values if self._groups == 1 else values[..., self.group]

    def by_group(self, values: Floats) -> Floats:
        """Sums over the first entries, as many as there are values."""
        values = values if self.copies is None else values * self.copies[: len(values)]
        return values.sum(keepdims=True) if self._groups == 1 else add_up(self.group, values, self._groups)

    def of_cells(self, values: Floats) -> Floats:
        return values[..., self._used]

    def replicates(self, found: Found) -> Floats:
        """The aggregate without each entry."""
        assert found.value
        tally, pairs = found.tally, len(self._pair_group)
        totals = in_strata = self.of_groups(tally.totals)
        if self._shares is not None and len(self._shares.units) > 1:
            in_strata = np.array([add_up(self._pair, line[self._used], pairs) for line in tally.sums])[:, self._pair]
        sums = np.zeros((len(totals), len(self.group)))
        sums[:, : self.filled] = self.of_cells(tally.left_out)
        sums -= self._fraction * in_strata
        sums /= self._fraction - 1
        sums += totals
        return found.value(sums, self.group)

    def parts(self, estimates: Floats, replicates: Floats) -> Floats:
        """What each entry adds to its group's estimate. Their squares add up to the variance."""
        parts = (self.of_groups(estimates) - replicates) * np.sqrt(1 - self._fraction)
        if self._off_centre:
            copies, pairs = np.ones(len(parts)) if self.copies is None else self.copies, len(self._pair_group)
            parts -= (add_up(self._pair, parts * copies, pairs) / add_up(self._pair, copies, pairs))[self._pair]
        return parts

    def degrees_of_freedom(self, bases: Sequence[Floats]) -> Floats:
        """The cells that a group would have if they were even and as informative, less one for each stratum."""
        even = np.min([self.by_group(base) ** 2 / self.by_group(base * base) for base in bases], axis=0)
        return np.fmax(np.minimum(even - 1, even * self._spare), 1.0)

    def spread(self, found: Found) -> tuple[Floats, Floats]:
        parts = self.parts(found.estimates, self.replicates(found))
        return np.sqrt(self.by_group(parts * parts)), self.degrees_of_freedom([self.of_cells(found.tally.left_out[0])])

    def sketch(self, parts: Floats, width: int) -> Floats:
        """The parts of each group added into `width` buckets, which mean the same in all groups."""
        sketch, own = np.zeros((self._groups, width)), parts[: self.filled]
        if (shares := self._shares) is not None:
            # Every unit is first taken to be empty, and those with rows are then put right.
            rates = parts[self.filled :] / np.where(self._fraction > 0, self._fraction, np.inf)[self.filled :]
            own = own - rates[self._pair[: self.filled]] * self._fraction[: self.filled]
            strata, columns = len(shares.units), np.arange(len(shares.stratum)) % width
            loads = sparse.csr_array((rates, (self._pair_group, self._pair_stratum)), (self._groups, strata))
            sketch += (
                loads @ sparse.csr_array((shares.bucket_share, (shares.stratum, columns)), (strata, width))
            ).toarray()
        own = own if self.copies is None else own * np.sqrt(self.copies[: self.filled])
        loops.add_by_two_codes(self.group, self._bucket % np.uint32(width), own, sketch)
        return sketch - sketch.mean(1, keepdims=True)
