"""Damped Newton steps, spending as few evaluations as it can, since each is a pass over the data."""

from collections.abc import Callable
from math import isfinite
from typing import Protocol

from steelyard.contracts.plan import Plan

MOST_EVALUATIONS = 200
# Steps this small that have stopped shrinking are rounding error.
_ROUNDING = 1e-6


class Point(Protocol):
    @property
    def value(self) -> float:
        """The objective; not finite where the model is invalid."""

    @property
    def slack(self) -> float:
        """How much of `value` may be rounding error."""

    @property
    def change(self) -> float:
        """The size of the Newton step from here, free of units."""

    @property
    def rate(self) -> float:
        """A first guess at the size of the next step over the square of this one; zero for a quadratic."""

    @property
    def conclusive(self) -> bool:
        """Whether everything that the final answer needs was gathered here."""


class NotConverged(Exception):
    pass


def minimise[P: Point](point: P, advance: Callable[[P, float, bool], Plan[P]], tolerance: float) -> Plan[P]:
    """`advance(point, fraction, last)` evaluates that fraction of the point's step.

    `last` says that the result is expected to be the answer, so that the same pass can gather what
    the answer needs.
    """
    fraction, stalled = 1.0, False
    rate = point.rate
    for _ in range(MOST_EVALUATIONS):
        if point.conclusive and (point.change <= tolerance or stalled):
            return point
        last = fraction == 1 and (rate * min(point.change, 1e9) ** 2 <= tolerance or point.change <= _ROUNDING)
        trial = yield from advance(point, fraction, last)
        if trial.value <= point.value + point.slack:
            stalled = _ROUNDING >= trial.change > 0.3 * point.change
            if fraction == 1 and point.change > _ROUNDING and rate:
                rate = min(max(trial.change / point.change / point.change, 0.02), 10.0)
            point, fraction = trial, 1.0
        else:
            fraction /= 2 if isfinite(trial.value) and trial.value < 10 * abs(point.value) else 8
    raise NotConverged
