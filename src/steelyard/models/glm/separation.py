"""Separation: rows whose outcome some direction predicts perfectly, so that a coefficient runs off.

Such rows are set aside, at their limiting fit. The other rows then fix every coefficient that has a
finite estimate, and no passes are spent chasing infinity.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from steelyard.contracts.arrays import Flags, Floats
from steelyard.kernels.matrix import Matrix


@dataclass(frozen=True, eq=False)
class Boundary:
    """A row is set aside by the first direction along which it lies more than one from zero."""

    directions: tuple[Floats, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.directions)

    def sides(self, x: Matrix) -> Floats:
        """-1 or 1 for rows whose linear predictor is infinite, and 0 for the rest."""
        sides = np.zeros(len(x))
        for direction in reversed(self.directions):
            along = x.times(direction)
            sides = np.where(np.abs(along) > 1, np.sign(along), sides)
        return sides

    def extended(self, *directions: Floats) -> Boundary:
        return Boundary((*self.directions, *(direction for direction in directions if direction.any())))


class Recession:
    """Tests whether moving along a direction improves some rows for ever and harms none."""

    def __init__(self) -> None:
        self.gain = 0.0
        self.least_gain = np.inf

    def update(self, block: tuple[Floats, Flags, Flags]) -> None:
        along, lowest, highest = block
        gains = np.where(lowest, -along, np.where(highest, along, -np.abs(along)))
        self.gain = max(self.gain, gains.max(initial=0.0))
        self.least_gain = min(self.least_gain, gains.min(initial=np.inf))

    def merge(self, other: Self) -> None:
        self.gain = max(self.gain, other.gain)
        self.least_gain = min(self.least_gain, other.least_gain)

    @property
    def harm(self) -> float:
        return max(-self.least_gain, 0.0) / self.gain

    def threshold(self, tolerance: float) -> float | None:
        """The gain above which a row is separated; None if the direction is not one of recession."""
        if self.gain < 0.01 or self.harm > tolerance:
            return None
        if self.least_gain > 1e-10 * self.gain:
            return self.least_gain / 2
        return self.gain * max(100 * self.harm, 1e-10)
