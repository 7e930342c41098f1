"""The jackknife of many groups at once, from sums over cells.

A cell is the part of a group that lies in one unit, or in one bucket of units. It is left out, and the rest of its
stratum is scaled up to stand in for it. Where neither strata nor totals are involved, each group is a sample by itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Codes, Flags, Floats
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
    """Its entries are the cells. Where those are units and `shares` is given, each group has one more entry in each
    of its strata, which stands for all the units there that lie outside the group."""

    def __init__(self, cells: Cells, tally: Tally, shares: Shares | None) -> None:
        self._groups, self._shares = len(tally.rows), shares
        filled = tally.sums[0] > 0
        # Counted rows enter a bucket by the root of their count. That keeps the variance, but not a mean of zero.
        self._off_centre = cells.pooled and tally.left_out is not tally.sums
        every = filled.all() or self._off_centre or (cells.pooled and shares is not None)
        self._used = slice(None) if every else np.flatnonzero(filled)
        self.group, self._bucket = cells.group[self._used], cells.bucket[self._used]
        self.copies = None if cells.copies is None else cells.copies[self._used]
        self.cells = len(self.group)
        self.units = self.by_group(filled[self._used].astype(float))
        """The cells with rows in each group."""
        self._pair, self._pair_group = self.group, np.arange(self._groups, dtype=np.uint32)
        self._spare = np.ones(1)
        if shares is None:
            self._fraction = self.of_groups(1 / self.by_group(np.ones(self.cells)))
            self._rest = 1 - self._fraction
        else:
            self._within_strata(shares, cells.pooled, filled[self._used])
        # A unit that is alone in its stratum is simply left out, which errs on the wide side.
        alone = ~(self._rest > 1e-9)
        self._fraction, self._rest = np.where(alone, 0.0, self._fraction), np.where(alone, 1.0, self._rest)

    def _within_strata(self, shares: Shares, pooled: bool, filled: Flags) -> None:
        strata, count = shares.stratum[self._bucket], len(shares.units)
        self._pair_stratum = np.zeros(self._groups, np.uint32)
        if count > 1:
            pairs = KeyIndex(self.group.astype(np.uint64) * np.uint64(count) + strata)
            self._pair = pairs.numbers
            self._pair_group, self._pair_stratum = (part.astype(np.uint32) for part in divmod(pairs.keys, count))
        pair_count = len(self._pair_group)
        cells = add_up(shares.stratum, np.sign(shares.bucket_share), count) if pooled else shares.units
        met = np.sign(add_up(self._pair, filled.astype(float), pair_count))
        self._spare = 1 - self._over_pairs(met) / self._over_pairs(met * cells[self._pair_stratum])
        if pooled:
            self._fraction, self._rest = shares.bucket_share[self._bucket], shares.bucket_rest[self._bucket]
            return
        copies = np.ones(self.cells) if self.copies is None else self.copies
        outside = np.maximum(cells[self._pair_stratum] - add_up(self._pair, copies, pair_count), 0)
        self._pair = np.append(self._pair, np.arange(pair_count, dtype=np.uint32))
        self.group, self.copies = np.append(self.group, self._pair_group), np.append(copies, outside)
        self._fraction = 1 / cells[np.append(strata, self._pair_stratum)]
        self._rest = 1 - self._fraction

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
        sums[:, : self.cells] = self.of_cells(tally.left_out)
        sums -= self._fraction * in_strata
        sums /= -self._rest
        sums += totals
        return found.value(sums, self.group)

    def parts(self, estimates: Floats, replicates: Floats) -> Floats:
        """What each entry adds to its group's estimate. Their squares add up to the variance."""
        parts = (self.of_groups(estimates) - replicates) * np.sqrt(self._rest)
        if self._off_centre:
            pairs = len(self._pair_group)
            parts -= (add_up(self._pair, parts, pairs) / np.bincount(self._pair, minlength=pairs))[self._pair]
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
        sketch, own = np.zeros((self._groups, width)), parts[: self.cells]
        if (shares := self._shares) is not None and len(parts) > self.cells:
            # Every unit is first taken to be empty, and those with rows are then put right.
            rates = parts[self.cells :] / np.where(self._fraction > 0, self._fraction, np.inf)[self.cells :]
            own = own - rates[self._pair[: self.cells]] * self._fraction[: self.cells]
            strata, columns = len(shares.units), np.arange(len(shares.stratum)) % width
            loads = sparse.csr_array((rates, (self._pair_group, self._pair_stratum)), (self._groups, strata))
            sketch += (
                loads @ sparse.csr_array((shares.bucket_share, (shares.stratum, columns)), (strata, width))
            ).toarray()
        own = own if self.copies is None else own * np.sqrt(self.copies[: self.cells])
        loops.add_by_two_codes(self.group, self._bucket % np.uint32(width), own, sketch)
        return sketch - sketch.mean(1, keepdims=True)
