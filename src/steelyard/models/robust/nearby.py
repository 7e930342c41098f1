"""A sample that stands in for all the rows in the check loss, and is exact near given coefficients.

Rows close to the fit are all held. The others are held with a chance that falls with their distance, and count for
its inverse. Distance is in units of how far a row's fit can move, which its leverage gives.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from steelyard.contracts.arrays import Floats
from steelyard.design.rows import Rows
from steelyard.kernels.hashing import uniforms
from steelyard.kernels.matrix import Dense, Layout, Matrix, Window


def residuals(rows: Rows, coefficients: Floats) -> Floats:
    gaps = rows.y - rows.x.times(coefficients)
    return gaps if rows.offset is None else gaps - rows.offset


def slope(gaps: Floats, share: float) -> Floats:
    """Of the check loss."""
    return np.subtract(share, gaps < 0)


def rise(gaps: Floats, moves: Floats, share: float) -> Floats:
    """In the check loss as the fit moves, by Knight's identity: an outlier's size cancels before it is rounded."""
    left = gaps - moves
    return np.abs(left) * ((left < 0) != (gaps < 0)) - moves * slope(gaps, share)


@dataclass(frozen=True, eq=False)
class Chances:
    key: np.uint64
    inverse: Window
    """Of X'WX."""
    by_leverage: float
    by_distance: float = 0.0
    tied: float = 0.0
    """The chance of a row on the fit."""
    tie: float = 0.0
    """The gap up to which a row is on it."""

    def of(self, gaps: Floats, leverages: Floats) -> Floats:
        distances = np.abs(gaps)
        near = np.where(distances <= self.tie, self.tied, self.by_distance * np.sqrt(leverages) / distances)
        return np.minimum(np.fmax(near, self.by_leverage * leverages), 1.0)


@dataclass(frozen=True, eq=False)
class Held:
    x: Matrix
    gaps: Floats
    weights: Floats
    leverages: Floats
    chances: Floats

    @property
    def inflated(self) -> Floats:
        return self.weights / self.chances

    def moved(self, step: Floats) -> Held:
        return replace(self, gaps=self.gaps - self.x.times(step))

    def quantiles(self, values: Floats, shares: Floats | float) -> Floats:
        order = np.argsort(values)
        through = np.cumsum(self.inflated[order])
        # A hair less, so that rounding does not decide between two rows.
        return values[order[np.searchsorted(through, np.multiply(shares, through[-1] * (1 - 1e-12)))]]

    def scale(self, tie: float) -> float:
        """A typical gap of the rows that are off the fit; or zero, if none is."""
        distances = np.abs(self.gaps)
        on = self.inflated @ (distances <= tie) / self.inflated.sum()
        return float(self.quantiles(distances, (1 + on) / 2)) if distances.max() > tie else 0.0

    def chances_for(self, rows: int, last: Chances, tie: float) -> Chances:
        """Such that about so many are held at these gaps."""
        stands_for = 1 / self.chances
        off = np.abs(self.gaps) > tie
        found = replace(last, tied=rows / 4 / max(float(stands_for @ ~off), 1.0), tie=tie)
        closeness, stands_for = np.sqrt(self.leverages[off]) / np.abs(self.gaps[off]), stands_for[off]
        if stands_for.sum() <= rows:
            return replace(found, by_distance=np.inf)
        reach = rows / (stands_for @ closeness)
        for _ in range(20):
            reach *= rows / (stands_for @ np.minimum(reach * closeness, 1))
        return replace(found, by_distance=float(reach))


class Nearby:
    """Also finds the gradient that the held rows miss, and the change in the loss over the last `step`."""

    def __init__(self, layout: Layout, coefficients: Floats, step: Floats, share: float, chances: Chances) -> None:
        self._layout, self._coefficients, self._step = layout, coefficients, step
        self._share, self._chances = share, chances
        self._pieces: list[tuple[np.ndarray, ...]] = []
        self.missed = np.zeros(layout.width)
        self.rise = 0.0

    def update(self, rows: Rows) -> None:
        assert rows.positions is not None
        x, weights, gaps = rows.x, rows.weight, residuals(rows, self._coefficients)
        self.rise -= float(weights @ rise(gaps, -x.times(self._step), self._share))
        leverages = weights * x.quadratic_forms(self._chances.inverse)
        chances = self._chances.of(gaps, leverages)
        kept = np.flatnonzero(uniforms(self._chances.key, rows.positions) < chances)
        pulls, some = weights * slope(gaps, self._share), x.take(kept)
        pulls[kept] *= 1 - 1 / chances[kept]
        self.missed += x.transposed_times(pulls)
        lines = np.array([gaps[kept], weights[kept], leverages[kept], chances[kept]])
        self._pieces.append((some.dense.array(), some.codes, some.values, lines))

    def merge(self, other: Self) -> None:
        self._pieces += other._pieces
        self.missed += other.missed
        self.rise += other.rise

    def held(self) -> Held:
        dense, codes, values, lines = (np.concatenate(parts, 1) for parts in zip(*self._pieces, strict=True))
        return Held(Matrix(self._layout, Dense(dense), codes, values), *lines)
