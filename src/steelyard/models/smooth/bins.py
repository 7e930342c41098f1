"""Sums in bins of one number, and local polynomials computed from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from steelyard.contracts.arrays import Codes, Floats
from steelyard.design.rows import Rows
from steelyard.design.weights import weighted
from steelyard.kernels.loops import add_by_code
from steelyard.kernels.matrix import Layout
from steelyard.kernels.ordering import count_below
from steelyard.models.glm.census import Census
from steelyard.models.glm.families import Gaussian

Binned = tuple[Rows, Floats, Codes]
"""With each row's x and bin."""
LEAST_BINS = 5
_LEAST_ROWS, _ENOUGH_ROWS = 3, 20
# Cp's own cost of 2 often picks a span that is far too short (Kim and Gu, 2004).
_FREEDOM_COST, _LEAST_WINDOW = 2.8, 30
_SPANS = np.geomspace(1, 0.015, 14)


def only_number(rows: Rows) -> Floats:
    return rows.x.times(np.array([0.0, 1.0]))


@dataclass(frozen=True, eq=False)
class Bins:
    edges: Floats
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

    def smoothers(self, points: Floats, spans: Floats, degree: int) -> Iterator[Floats]:
        """For each span, one line a point: the weight of each bin's mean in the fit there."""
        offsets = self.centres - points[:, None]
        order = np.argsort(np.abs(offsets), axis=1, kind="stable")
        # A bin's rows count as reached half way through it.
        ranked, halfway = (
            np.take_along_axis(np.abs(offsets), order, 1),
            np.cumsum(self.rows[order], 1) - self.rows[order] / 2,
        )
        reaches = np.array([np.interp(spans * self.rows.sum(), *own) for own in zip(halfway, ranked, strict=True)])
        # At its least a window holds just enough bins to interpolate.
        for reach in np.maximum(reaches.T, ranked[:, degree + 1])[:, :, None]:
            gaps = offsets / reach
            kernel = np.maximum(1 - np.abs(gaps * gaps * gaps), 0)
            kernel *= kernel * kernel * self.weights
            powers = [np.ones(gaps.shape), gaps, *([gaps * gaps + self.spreads / reach**2] if degree > 1 else [])]
            pulled = [kernel * power for power in powers]
            squares = np.array([[np.vecdot(own, power) for power in powers] for own in pulled]).T
            firsts = np.linalg.solve(squares + 1e-14 * squares[:, :1, :1] * np.eye(degree + 1), np.eye(degree + 1)[0])
            yield np.einsum("pk,kpb->pb", firsts, pulled)

    def best_span(self) -> float:
        """By Mallows's Cp, for local lines. Local quadratics then have too little bias to spoil their band."""
        spans = _SPANS[: max(np.count_nonzero(_SPANS * self.rows.sum() >= _LEAST_WINDOW), 1)]
        scores = [
            self.weights @ (self.means - smoother @ self.means) ** 2 + _FREEDOM_COST * smoother.diagonal() @ self.doubts
            for smoother in self.smoothers(self.centres, spans, 1)
        ]
        return float(spans[np.argmin(np.round(np.divide(scores, max(scores) or 1.0), 12))])


def bin_of(edges: Floats, x: Floats) -> Codes:
    """A value on an edge belongs to the bin below."""
    count_below(edges, x, places := np.empty(len(x), np.uint32))
    return places


class BinSums:
    """About each bin's own edge and a typical outcome, so that no digits are lost."""

    def __init__(self, edges: Floats, level: float) -> None:
        self._edges, self._origins, self._level = edges, np.append(edges, edges[-1]), level
        self.census = Census(Layout(2), Gaussian("identity"))
        self.sums, self.bounds = np.zeros((8, len(edges) + 1)), (np.inf, -np.inf)

    def update(self, block: Binned) -> None:
        rows, x, places = block
        self.census.update(rows)
        y, weights = rows.y - self._level, rows.weight
        self.bounds = (x.min(initial=self.bounds[0]), x.max(initial=self.bounds[1]))
        x = x - self._origins[places]
        counts, squares = weighted(np.ones(len(x)), rows.weights.frequency), weighted(weights, rows.weights.sampling)
        lines = (counts, weights, squares, weights * x, weights * y, weights * x * x, weights * x * y, weights * y * y)
        for line, sums in zip(lines, self.sums, strict=True):
            add_by_code(places, line, sums)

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
