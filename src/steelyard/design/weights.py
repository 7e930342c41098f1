"""The three meanings of a weight."""

from dataclasses import dataclass
from functools import cached_property, reduce
from operator import mul

import numpy as np

from steelyard.contracts.arrays import Floats, Indices
from steelyard.contracts.errors import SteelyardError, quoted


def product(*factors: Floats | None) -> Floats | None:
    given = [factor for factor in factors if factor is not None]
    return reduce(mul, given) if given else None


def weighted(values: Floats, weights: Floats | None) -> Floats:
    return values if weights is None else values * weights


def total(values: Floats, weights: Floats | None) -> float:
    return float(values.sum() if weights is None else values @ weights)


@dataclass(frozen=True)
class Weights:
    """None stands for all ones, and saves the multiplication."""

    frequency: Floats | None = None
    """How many identical rows this one stands for."""
    precision: Floats | None = None
    """The inverse of the row's relative variance, such as the number of trials behind a proportion."""
    sampling: Floats | None = None
    """The inverse of the row's chance of being in the data."""

    def take(self, rows: Indices | slice) -> Weights:
        return Weights(*(None if own is None else own[rows] for own in (self.frequency, self.precision, self.sampling)))

    @cached_property
    def each(self) -> Floats | None:
        """The weight of one copy of the row."""
        return product(self.precision, self.sampling)

    @cached_property
    def all(self) -> Floats | None:
        return product(self.frequency, self.each)


def check_not_negative(values: Floats, what: str) -> Floats:
    if (values < 0).any():
        raise SteelyardError(f"{what} cannot be negative, but includes {values[values < 0][0]:g}.")
    return values


def check_counts(counts: Floats, text: str) -> Floats:
    fractional = counts[np.isfinite(counts) & (counts != np.floor(counts))]
    if len(fractional):
        raise SteelyardError(
            f"frequency_weights counts rows, but {quoted(text)} includes {fractional[0]:g}. "
            "Did you mean sampling_weights, or for a fit precision_weights?"
        )
    return check_not_negative(counts, f"The weight {quoted(text)}")


def checked_weights(role: str, values: Floats, text: str) -> Floats:
    # A writable copy, like every other array that reaches a kernel, so that each is compiled once.
    values = values.copy()
    if role == "frequency_weights":
        return check_counts(values, text)
    return check_not_negative(values, f"The weight {quoted(text)}")
