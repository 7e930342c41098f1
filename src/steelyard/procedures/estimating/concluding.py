"""From a statistic's aggregates to its error bar, or to the reason that it has none."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import counted
from steelyard.models.contract import critical_value
from steelyard.models.statistics.aggregate import Aggregate, Found
from steelyard.models.statistics.statistic import Statistic
from steelyard.procedures import limits
from steelyard.procedures.estimating.jackknife import Jackknife
from steelyard.procedures.estimating.tails import too_heavy
from steelyard.procedures.findings import LEAST_UNITS, Measures, too_few

# Set by simulation. All of it would cover 99.6% where cluster sizes are Pareto, at twice the width.
_BORROWED_SKEW = 1 / 3
_GRID = np.linspace(0, 1, 9)[:, None]


@dataclass(frozen=True, eq=False)
class Conclusion:
    """How to treat one statistic."""

    statistic: Statistic
    confidence: float
    skewed: bool
    """Whether to allow for skewness, and to treat proportions as such."""
    diagnostic: bool
    independent: bool
    clustered: bool
    stratified: bool
    proportion: bool
    """Whether its one aggregate is the mean of zeros and ones."""
    sketch_width: int
    draws: Floats | None = None
    """For the bootstrap of buckets."""

    def __call__(self, founds: Sequence[Found], jackknife: Jackknife | None, clusters: Floats) -> Measures:
        """`clusters` is a guess at the number in each group. Only a lone quantile comes without a jackknife."""
        statistic, first = self.statistic, founds[0]
        measures = Measures.of(statistic([found.estimates for found in founds]), first.tally.rows)
        measures.sketch = np.zeros((len(measures.rows), self.sketch_width), np.float32)
        if any(found.value is None and found.limits is None for found in founds):
            measures.remark(measures.rows > 0, "an extreme has no interval: the rows say little of what lies beyond it")
            return measures
        exact = len(founds) == 1 and (first.limits is not None or self.proportion)
        counts = first.tally.counts
        if jackknife is not None and self.clustered:
            measures.withhold(jackknife.units < LEAST_UNITS, too_few("cluster"), jackknife.units)
        elif not (exact and self.independent):
            measures.withhold(counts < LEAST_UNITS, too_few("row"), counts)
        refused = measures.note.astype(bool)

        if jackknife is not None:
            self._smooth(measures, founds, jackknife, exact)
        if exact and first.limits is not None:
            self._through_arithmetic(measures, first.limits)
            reach = (measures.upper - measures.lower) / 2
            measures.error = reach / critical_value(self.confidence, np.nan_to_num(measures.df, nan=np.inf))
            self._remark_on_open_sides(
                measures, first.limits, jackknife.units if jackknife and self.clustered else counts
            )
        elif exact and jackknife is not None:
            rows = counts if self.independent else self._effective_rows(first, jackknife, clusters)
            self._through_arithmetic(measures, limits.proportion_limits(first.estimates, rows, self.confidence))
        elif bare := statistic.bare:
            measures.lower, measures.upper = np.clip([measures.lower, measures.upper], *bare.bounds)
        measures.withhold(refused, "")
        return measures

    def _smooth(self, measures: Measures, founds: Sequence[Found], jackknife: Jackknife, exact: bool) -> None:
        parts = jackknife.parts(measures.estimate, self.statistic([jackknife.replicates(found) for found in founds]))
        squares, bases = parts * parts, [np.abs(jackknife.of_cells(base)) for base in self._bases(founds)]
        measures.error = error = np.sqrt(jackknife.by_group(squares))
        measures.df = jackknife.degrees_of_freedom(bases)
        if self.sketch_width:
            measures.sketch = (jackknife.sketch(parts, self.sketch_width) / error[:, None]).astype(np.float32)
        if exact:
            return
        skew = jackknife.by_group((parts / jackknife.of_groups(error)) * squares) / error**2
        if self.clustered:
            skew = np.array([skew, _BORROWED_SKEW * _skew_by_size(jackknife, parts, bases[0])])
        skew = np.nan_to_num(skew) * (self.skewed and self.draws is None)
        ends = limits.skewed_limits(measures.estimate, error, measures.df, skew, self.confidence)
        if self.draws is not None:
            sketch = jackknife.sketch(parts, self.draws.shape[1])
            drawn = measures.estimate - error * limits.studentised_points(sketch, self.draws, self.confidence)[::-1]
            ends = np.array([np.fmin(ends[0], drawn[0]), np.fmax(ends[1], drawn[1])])
        measures.lower, measures.upper = ends
        for found in founds:
            if found.limits is not None:
                measures.withhold(np.isnan(found.limits.sum(0)), "there are too few rows to bound a quantile in it")
        unit = "cluster" if self.clustered else "row"
        measures.withhold(~np.isfinite(error), f"one {unit} decides it, so its error is unknown")
        if self.diagnostic and any(aggregate.bounds != (0, 1) for aggregate in self.statistic.aggregates):
            heavy = too_heavy(jackknife, parts, bases, founds[0].tally.counts, self.stratified)
            measures.withhold(heavy, "a few extreme values decide it: the tails are too heavy for an interval")

    def _bases(self, founds: Sequence[Found]) -> list[Floats]:
        """By cell: the weight, and whatever else the statistic divides by."""
        bases = [founds[0].tally.left_out[0], *(base for found in founds for base in found.bases)]
        return bases + [amounts() for place in self.statistic.divisors if (amounts := founds[place].amounts)]

    def _effective_rows(self, found: Found, jackknife: Jackknife, clusters: Floats) -> Floats:
        """The independent rows that would estimate a proportion as well, after Korn and Graubard (1998)."""
        share, (error, df) = found.estimates, jackknife.spread(found)
        rows = share * (1 - share) * (special.ndtri((1 + self.confidence) / 2) / error) ** 2
        rows /= critical_value(self.confidence, df) ** 2
        # With few events the variance is too rough to go by, so every unit counts as one row.
        assert found.amounts
        weights, events = jackknife.of_cells(found.tally.left_out[0]), jackknife.of_cells(found.amounts())
        rounding = 1e-9 * weights
        rarer = np.minimum(
            *(jackknife.by_group((some > rounding).astype(float)) for some in (events, weights - events))
        )
        units = clusters if self.clustered else found.tally.counts
        rows = np.where(rarer < LEAST_UNITS, units * np.minimum((df + 1) / jackknife.units, 1), rows)
        return np.where(np.isfinite(rows) & (self.stratified | (rows < found.tally.counts)), rows, found.tally.counts)

    def _through_arithmetic(self, measures: Measures, ends: Floats) -> None:
        """The interval of a function of one aggregate is the function's range over that aggregate's interval."""
        if not self.statistic.bare:
            values = self.statistic([ends[0] + _GRID * (ends[1] - ends[0])])
            steps = np.diff(values, axis=0)
            monotone: Any = ((steps >= 0).all(0) | (steps <= 0).all(0)) & np.isfinite(values).all(0)
            ends = np.where(monotone, [values.min(0), values.max(0)], np.nan)
            measures.remark(~monotone, "its interval is unbounded, or the rows are too few to bound it")
        measures.lower, measures.upper = ends

    def _remark_on_open_sides(self, measures: Measures, ends: Floats, counts: Floats) -> None:
        noun, what = "cluster" if self.clustered else "row", _percentile(self.statistic.aggregates[0])
        lower, upper = np.isnan(ends)
        measures.remark(lower & upper, too_few(noun), counts)
        for groups, side in ((lower, "a lower"), (upper, "an upper")):
            note = f"too few for {side} bound on {what}"
            measures.remark(groups, lambda count, note=note: f"{counted(count, noun)} are {note}", counts)  # type: ignore[misc]


def _skew_by_size(jackknife: Jackknife, parts: Floats, sizes: Floats) -> Floats:
    """The skew that the estimate would have if the large clusters, which may not have shown their tail, were as
    skewed as all the clusters together."""
    rates = np.where(sizes > 0, parts[: len(sizes)] / sizes, 0.0)
    weight, squares, cubes = (jackknife.by_group(sizes * rates**power) for power in (0, 2, 3))
    unevenness = jackknife.by_group(sizes**3) / jackknife.by_group(sizes**2) ** 1.5
    return np.clip(cubes * np.sqrt(weight) / squares**1.5 * unevenness, -1, 1)


def _percentile(aggregate: Aggregate) -> str:
    number = f"{100 * aggregate.share:g}"
    ending = "th" if number[-2:-1] == "1" else {"1": "st", "2": "nd", "3": "rd"}.get(number[-1], "th")
    return "the median" if number == "50" else f"the {number}{ending} percentile"


def mind_constants(measures: Measures, statistic: Statistic, exact: bool) -> None:
    """An interval of no width is right for a constant, but not for an event that is merely rare."""
    flat = (measures.error == 0) & (measures.lower == measures.upper)
    if exact or not flat.any() or not statistic.columns:
        return
    bounded = all(np.isfinite(aggregate.bounds).all() or aggregate.is_total for aggregate in statistic.aggregates)
    at_edge = (measures.estimate == 0) | (np.abs(measures.estimate) == 1) & (not statistic.is_total)
    rare = (bounded & at_edge) | ((measures.estimate == 0) & (measures.error > 0).any())
    measures.withhold(flat & rare, "no row differs from the rest, so its error is unknown")
    measures.remark(flat, "the values are constant or tied, so the interval has no width")
