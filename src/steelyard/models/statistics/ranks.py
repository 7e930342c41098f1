"""Aggregates that depend on the order of the values. Each is exact; its sums are its influence function."""

from typing import ClassVar

import numpy as np
from scipy import special

from steelyard.contracts.arrays import Codes, Floats
from steelyard.contracts.plan import Plan
from steelyard.models.contract import critical_value
from steelyard.models.statistics.aggregate import Aggregate, Found, Setting
from steelyard.models.statistics.sums import less
from steelyard.summaries.batches import Batch, Batches, Tally
from steelyard.summaries.quantiles import Selector, interpolated, interpolation_ranks
from steelyard.summaries.scores import sweep

# Sampling weights add up with rounding, so a share that is met exactly must not depend on the last digit.
_ROUNDING = 1e-12
_JUST_UNDER = 1 - _ROUNDING


def binomial_point(share: float, trials: Floats, chance: float) -> Floats:
    """The least count of successes whose cumulative probability reaches `share`."""
    distinct, places = np.unique(trials, return_inverse=True)
    low, high = np.zeros(len(distinct)), distinct
    for _ in range(int(distinct.max(initial=0)).bit_length() + 1):
        open_ = low < high
        middle = np.floor((low + high) / 2)
        reached = special.betainc(np.maximum(distinct - middle, 1), middle + 1, 1 - chance) >= share
        low, high = np.where(open_ & ~reached, middle + 1, low), np.where(open_ & reached, middle, high)
    return low[places]


class Quantile(Aggregate):
    """The interval is between two order statistics. Other designs count as so many independent rows as would
    place the quantile equally well, which is Woodruff's (1952) argument."""

    takes_share: ClassVar[str | None] = "share"
    one_pass = False
    has_own_limits = True

    def find(self, batches: Batches, setting: Setting) -> Plan[Found]:
        selector = Selector(batches, self.columns[0])
        census = yield from selector.survey()
        ranks, fraction = interpolation_ranks(census.totals[0], self.share)
        if setting.sampled:
            ranks = np.tile(self.share * census.totals[0] * _JUST_UNDER, (2, 1))
        confidence = setting.confidence if 0 < self.share < 1 else None
        if confidence and setting.independent:
            ranks = np.concatenate([ranks, self._limit_ranks(census, census.counts, confidence)])
        values = yield from selector.at(ranks)
        estimates, limits = interpolated(values, fraction), values[2:]
        if not confidence:
            return Found(estimates, census)
        if setting.independent and setting.alone:
            return Found(estimates, census, limits=_around(limits, estimates))

        assert setting.spread
        tally = yield from batches.tally(lambda batch: self._sides(batch, estimates), 2)
        (below, df), (through, _) = (setting.spread(_mean_of(tally, line)) for line in (1, 2))
        reach = critical_value(confidence, df) * np.maximum(below, through)
        if not setting.independent:
            rows = self.share * (1 - self.share) * (special.ndtri((1 + confidence) / 2) / reach) ** 2
            # Only strata can beat independent rows.
            rows = np.where(setting.stratified & (reach > _ROUNDING), rows, np.minimum(rows, census.counts))
            rows = np.floor(np.nan_to_num(rows))
            limits = yield from selector.at(self._limit_ranks(census, rows, confidence))
        limits = _around(limits, estimates)
        sides = np.abs(limits - estimates)
        # Among ties, the whole of the uncertainty may lie on one side.
        sparsity = np.where(sides.min(0) > 0, sides.mean(0), sides.max(0)) / np.where(reach > 0, reach, np.inf)
        line, shares = np.where(below > through, 1, 2), tally.totals / tally.totals[0]

        def value(sums: Floats, group: Codes) -> Floats:
            share = np.where(line[group] == 1, sums[1], sums[2]) / sums[0]
            return estimates[group] - sparsity[group] * (share - shares[line[group], group])

        return Found(estimates, tally, value, limits=limits)

    def _sides(self, batch: Batch, estimates: Floats) -> list[Floats]:
        gaps = less(batch.values[self.columns[0]], estimates, batch)
        return [(gaps < 0).astype(float), (gaps <= 0).astype(float)]

    def _limit_ranks(self, census: Tally, rows: Floats, confidence: float) -> Floats:
        """NaN for a side on which even the most extreme row is no bound."""
        tail = (1 - confidence) / 2
        ranks = np.array([binomial_point(tail, rows, self.share), binomial_point(1 - tail, rows, self.share) + 1])
        return np.where((ranks >= 1) & (ranks <= rows), (ranks - 0.5) / rows * census.totals[0], np.nan)


def _around(limits: Floats, estimates: Floats) -> Floats:
    return np.array([np.minimum(limits[0], estimates), np.maximum(limits[1], estimates)])


def _mean_of(tally: Tally, line: int) -> Found:
    return Found(tally.totals[line] / tally.totals[0], tally, lambda sums, group: sums[line] / sums[0])


class TrimmedMean(Aggregate):
    """As SciPy's: the share of the rows, rounded down, goes from each end."""

    takes_share = "share"
    one_pass = False

    def find(self, batches: Batches, setting: Setting) -> Plan[Found]:
        column = self.columns[0]
        selector = Selector(batches, column)
        whole = (yield from selector.survey()).totals[0]
        cut = self.share * whole if setting.sampled else np.floor(self.share * whole)
        inset = whole * _ROUNDING
        low, high = yield from selector.at(np.array([cut + inset, whole - cut - inset]))
        width = high - low

        def winsorised(batch: Batch) -> list[Floats]:
            return [np.clip(less(batch.values[column], low, batch), 0, width[batch.group])]

        tally = yield from batches.tally(winsorised, 1)
        outside = cut / whole

        def value(sums: Floats, group: Codes) -> Floats:
            return low[group] + (sums[1] / sums[0] - outside[group] * width[group]) / (1 - 2 * outside[group])

        return Found(value(tally.totals, np.arange(batches.groups, dtype=np.uint32)), tally, value)


class AreaUnderCurve(Aggregate):
    """The chance that an event outscores another row, ties counting half. Its error is DeLong's."""

    arguments = ("outcome", "score")
    bounds = (0.0, 1.0)
    one_pass = False
    precision: ClassVar[bool] = False

    def find(self, batches: Batches, setting: Setting) -> Plan[Found]:
        outcome, score = self.columns
        swept = yield from sweep(
            batches, outcome, score, lambda batch: [self.binary(batch)], self.precision, setting.workspace
        )
        tally = swept.classes.joined(swept.parts)
        whole, events = tally.totals[:2]
        estimates = np.where((events > 0) & (events < whole), np.clip(swept.values, 0, 1), np.nan)

        def linear(sums: Floats) -> Floats:
            weight, events, of_events, of_others = sums
            return of_events / events + of_others / (events if self.precision else weight - events)

        offsets = estimates - linear(tally.totals)
        weights, in_cells = tally.left_out[:2]
        bases = [in_cells, weights - in_cells]
        return Found(estimates, tally, lambda sums, group: offsets[group] + linear(sums), bases)


class AveragePrecision(AreaUnderCurve):
    """As scikit-learn's: the mean, over events, of the precision at their scores."""

    precision = True
