"""Sums in bins of one number, and local polynomials computed from them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from steelyard.contracts.arrays import Floats
from steelyard.design.rows import Rows
from steelyard.design.weights import product, weighted
from steelyard.kernels.matrix import Layout
from steelyard.models.glm.census import Census
from steelyard.models.glm.families import Gaussian

LEAST_BINS = 5
_LEAST_ROWS, _ENOUGH_ROWS = 3, 20
_SPANS = np.geomspace(0.015, 1, 24)


def only_number(rows: Rows) -> Floats:
    return rows.x.times(np.array([0.0, 1.0]))


@dataclass(frozen=True, eq=False)
class Bins:
    edges: Floats
    """A value on an edge belongs to the bin below."""
    rows: Floats
    weights: Floats
    centres: Floats
    spreads: Floats
    """The variance of x."""
    means: Floats
    noise: Floats
    """The weighted mean square of a row's residual about the bin's own line."""
    doubts: Floats
    """The variance of the mean, times the weight."""
    bounds: tuple[float, float]

    @property
    def points(self) -> Floats:
        """At which the curve is found."""
        return np.array([self.bounds[0], *self.centres[1:-1], self.bounds[1]])

    def smoother(self, points: Floats, span: float, degree: int) -> Floats:
        """One line a point: the weight of each bin's mean in the fit there."""
        gaps = self.centres - points[:, None]
        order = np.argsort(np.abs(gaps), axis=1, kind="stable")
        ranked, through = np.take_along_axis(np.abs(gaps), order, 1), np.cumsum(self.rows[order], axis=1)
        # A bin's rows count as reached half way through it.
        wanted, halfway = span * self.rows.sum(), through - self.rows[order] / 2
        reach = [np.interp(wanted, *own) for own in zip(halfway, ranked, strict=True)]
        reach = np.maximum(reach, ranked[:, LEAST_BINS - 1] * 1.001)[:, None]
        gaps = gaps / reach
        kernel = np.maximum(1 - np.abs(gaps * gaps * gaps), 0)
        powers = np.stack([np.ones(gaps.shape), gaps, gaps * gaps + self.spreads / reach**2][: degree + 1], 1)
        pulled = powers * (kernel * kernel * kernel * self.weights)[:, None]
        return (np.linalg.pinv(pulled @ powers.transpose(0, 2, 1), 1e-14)[:, :1] @ pulled)[:, 0]

    def best_span(self) -> float:
        """By Mallows's Cp, for local lines. Local quadratics then have too little bias to spoil their band."""
        scores = []
        for span in _SPANS:
            smoother = self.smoother(self.centres, span, 1)
            scores.append(
                self.weights @ (self.means - smoother @ self.means) ** 2 + 2 * smoother.diagonal() @ self.doubts
            )
        return float(_SPANS[::-1][np.argmin(np.round(np.divide(scores, max(scores) or 1.0), 12)[::-1])])


class BinSums:
    """About each bin's own edge and a typical outcome, so that no digits are lost."""

    def __init__(self, edges: Floats, level: float) -> None:
        self._edges, self._origins, self._level = edges, np.append(edges, edges[-1]), level
        self.census = Census(Layout(2), Gaussian("identity"))
        self.sums, self.bounds = np.zeros((8, len(edges) + 1)), (np.inf, -np.inf)

    def update(self, rows: Rows) -> None:
        self.census.update(rows)
        x, y, weights = only_number(rows), rows.y - self._level, rows.weight
        places = np.searchsorted(self._edges, x)
        self.bounds = (x.min(initial=self.bounds[0]), x.max(initial=self.bounds[1]))
        x -= self._origins[places]
        counts, squares = weighted(np.ones(len(x)), rows.weights.frequency), product(weights, rows.weights.sampling)
        lines = (counts, weights, squares, weights * x, weights * y, weights * x * x, weights * x * y, weights * y * y)
        self.sums += [np.bincount(places, line, len(self._origins)) for line in lines]

    def merge(self, other: Self) -> None:
        self.census.merge(other.census)
        self.sums += other.sums
        self.bounds = (min(self.bounds[0], other.bounds[0]), max(self.bounds[1], other.bounds[1]))

    def bins(self) -> Bins:
        """Neighbours are joined until each has rows enough to show its noise."""
        counts, weights, squares, x, y, xx, xy, yy = self.sums
        least, left, starts, held = np.clip(counts.sum() // 50, _LEAST_ROWS, _ENOUGH_ROWS), counts.sum(), [0], 0.0
        for place, count in enumerate(counts.tolist()):
            if held >= least and left >= least and count:
                starts, held = [*starts, place], 0.0
            held, left = held + count, left - count
        origins = self._origins[starts]
        moved = self._origins - np.repeat(origins, np.diff([*starts, len(counts)]))
        lines = [counts, weights, squares, x + moved * weights, y, xx + moved * (2 * x + moved * weights)]
        counts, weights, squares, x, y, xx, xy, yy = np.add.reduceat([*lines, xy + moved * y, yy], starts, axis=1)
        sloped = xx - x * x / weights > 1e-12 * xx
        xx, xy, yy = sloped * (xx - x * x / weights), xy - x * y / weights, yy - y * y / weights
        noise = np.maximum(yy - np.where(sloped, xy * xy / xx, 0), 0) / np.maximum(counts - 1 - sloped, 1)
        edges, doubts = self._edges[np.array(starts[1:], int) - 1], noise * squares * counts / weights**2
        doubts = np.where(squares == weights, noise, doubts)
        centres, means = origins + x / weights, self._level + y / weights
        return Bins(edges, counts, weights, centres, xx / weights, means, noise, doubts, self.bounds)
