"""Aggregates that are functions of sums."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from steelyard.contracts.arrays import Codes, Floats
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.plan import Plan, together
from steelyard.models.statistics.aggregate import Aggregate, Found, Setting
from steelyard.summaries.batches import Batch, Batches

_LEAST_PROBABILITY = float(np.finfo(float).eps)


def everywhere(batches: Batches) -> Codes:
    return np.arange(batches.groups, dtype=np.uint32)


def less(values: Floats, centres: Floats, batch: Batch) -> Floats:
    """Each row's value less its group's centre."""
    return values - (centres[0] if len(centres) == 1 else centres[batch.group])


class _OfSums(Aggregate):
    """Lines of sums begin with the weight, and go on with the fields."""

    count: ClassVar[int] = 1

    @abstractmethod
    def fields(self, batch: Batch) -> Sequence[Floats]: ...

    def value(self, sums: Floats, group: Codes) -> Floats:
        return sums[1] / sums[0]

    def bases(self, sums: Floats) -> Sequence[Floats]:
        return ()

    def find(self, batches: Batches, setting: Setting) -> Plan[Found]:
        tally = yield from batches.tally(self.fields, self.count)
        estimates = self.value(tally.totals, everywhere(batches))
        return Found(estimates, tally, self.value, self.bases(tally.left_out), amounts=lambda: tally.left_out[1])


class Sum(_OfSums):
    is_total = True

    def fields(self, batch: Batch) -> Sequence[Floats]:
        return [batch.values[column] for column in self.columns]

    def value(self, sums: Floats, group: Codes) -> Floats:
        return sums[1]


class Count(Sum):
    """Its argument, if it has one, arrives as ones and zeros."""

    bounds = (0.0, math.inf)

    def fields(self, batch: Batch) -> Sequence[Floats]:
        return super().fields(batch) or [np.ones(len(batch))]


class Proportion(_OfSums):
    arguments = ("condition",)
    bounds = (0.0, 1.0)

    def fields(self, batch: Batch) -> Sequence[Floats]:
        return [self.binary(batch)]


class RootMeanSquareError(_OfSums):
    arguments = ("outcome", "prediction")
    bounds = (0.0, math.inf)

    def fields(self, batch: Batch) -> Sequence[Floats]:
        return [(batch.values[self.columns[0]] - batch.values[self.columns[1]]) ** 2]

    def value(self, sums: Floats, group: Codes) -> Floats:
        return np.sqrt(np.maximum(sums[1] / sums[0], 0))


class LogLoss(_OfSums):
    """Probabilities are kept a rounding error away from 0 and 1, as in scikit-learn."""

    arguments = ("outcome", "probability")
    bounds = (0.0, math.inf)

    def fields(self, batch: Batch) -> Sequence[Floats]:
        chance = batch.values[self.columns[1]]
        if (odd := (chance < 0) | (chance > 1)).any():
            raise SteelyardError(
                f"In {quoted(self.text)}, the probability must lie between 0 and 1, but includes {chance[odd][0]:g}."
            )
        given = np.where(self.binary(batch) > 0, chance, 1 - chance)
        return [-np.log(np.clip(given, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY))]


class F1(_OfSums):
    arguments = ("outcome", "prediction")
    bounds = (0.0, 1.0)
    count = 2

    def fields(self, batch: Batch) -> Sequence[Floats]:
        outcome, prediction = self.binary(batch), self.binary(batch, 1)
        return [outcome * prediction, outcome + prediction]

    def value(self, sums: Floats, group: Codes) -> Floats:
        return 2 * sums[1] / sums[2]

    def bases(self, sums: Floats) -> Sequence[Floats]:
        return [sums[2]]


def _mean(batches: Batches, column: int) -> Plan[Found]:
    tally = yield from batches.tally(lambda batch: [batch.values[column]], 1, centred=True)
    centres = tally.shifts

    def value(sums: Floats, group: Codes) -> Floats:
        return centres[group] + sums[1] / sums[0]

    def amounts() -> Floats:
        return tally.left_out[1] + centres[batches.cell_group] * tally.left_out[0]

    return Found(value(tally.totals, everywhere(batches)), tally, value, amounts=amounts)


class Mean(Aggregate):
    def find(self, batches: Batches, setting: Setting) -> Plan[Found]:
        return _mean(batches, self.columns[0])


class _OfMoments(Aggregate):
    """One pass finds each group's means, and a second the products about them."""

    one_pass = False
    powers: ClassVar[tuple[tuple[int, ...], ...]]
    """Each field, as the columns that it multiplies."""

    @abstractmethod
    def value(self, means: Floats, correction: Floats) -> Floats:
        """From the mean of each field. `correction` is n / (n - 1)."""

    def find(self, batches: Batches, setting: Setting) -> Plan[Found]:
        means = yield from together([_mean(batches, column) for column in self.columns])

        def fields(batch: Batch) -> list[Floats]:
            products: dict[tuple[int, ...], Floats] = {
                (place,): less(batch.values[column], means[place].estimates, batch)
                for place, column in enumerate(self.columns)
            }
            for power in self.powers[len(products) :]:
                products[power] = products[power[:-1]] * products[power[-1:]]
            return list(products.values())

        tally = yield from batches.tally(fields, len(self.powers))
        correction = np.where(tally.counts > 1, tally.counts / (tally.counts - 1), np.nan)

        def value(sums: Floats, group: Codes) -> Floats:
            return self.value(sums[1:] / sums[0], correction[group])

        return Found(value(tally.totals, everywhere(batches)), tally, value)


def _spread(mean: Floats, square: Floats) -> Floats:
    return np.maximum(square - mean * mean, 0)


class Variance(_OfMoments):
    bounds = (0.0, math.inf)
    powers: ClassVar[tuple[tuple[int, ...], ...]] = ((0,), (0, 0))

    def value(self, means: Floats, correction: Floats) -> Floats:
        return _spread(means[0], means[1]) * correction


class StandardDeviation(Variance):
    def value(self, means: Floats, correction: Floats) -> Floats:
        return np.sqrt(super().value(means, correction))


class Skewness(_OfMoments):
    powers = ((0,), (0, 0), (0, 0, 0))

    def value(self, means: Floats, correction: Floats) -> Floats:
        mean, square, cube = means
        spread = _spread(mean, square)
        return (cube - mean * (3 * square - 2 * mean * mean)) / (spread * np.sqrt(spread))


class Kurtosis(_OfMoments):
    """In excess of the normal's."""

    bounds = (-2.0, math.inf)
    powers = ((0,), (0, 0), (0, 0, 0), (0, 0, 0, 0))

    def value(self, means: Floats, correction: Floats) -> Floats:
        mean, square, cube, fourth = means
        return (fourth - mean * (4 * cube - mean * (6 * square - 3 * mean * mean))) / _spread(mean, square) ** 2 - 3


class Covariance(_OfMoments):
    arguments = ("x", "y")
    powers = ((0,), (1,), (0, 1))

    def value(self, means: Floats, correction: Floats) -> Floats:
        return (means[2] - means[0] * means[1]) * correction


class Correlation(_OfMoments):
    arguments = ("x", "y")
    bounds = (-1.0, 1.0)
    powers = ((0,), (1,), (0, 1), (0, 0), (1, 1))

    def value(self, means: Floats, correction: Floats) -> Floats:
        x, y, cross, xx, yy = means
        scale = np.sqrt(_spread(x, xx)) * np.sqrt(_spread(y, yy))
        return np.where(scale > 0, np.clip((cross - x * y) / scale, -1, 1), np.nan)
