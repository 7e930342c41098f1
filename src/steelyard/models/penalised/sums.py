"""Least squares from one pass: a Gram matrix for each cell, from which every training set's follows by addition."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Flags, Floats
from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.plan import Plan, map_tasks, summarise, together
from steelyard.kernels.matrix import Layout
from steelyard.kernels.ordering import order_by
from steelyard.models.penalised.cells import Block, Spread, Trained, gaps
from steelyard.models.penalised.fitter import CellCensus, Fitter
from steelyard.solvers.penalty import ElasticNet, Quadratic
from steelyard.summaries.gram import Gram

# Of the outcome's variance, for the gain of a single move.
_TOLERANCE = 1e-18
_MOST_BYTES = 60 * 10**6


def fits_in_sums(layout: Layout, cells: int) -> bool:
    return 8 * cells * layout.width**2 <= _MOST_BYTES


class _CellSums:
    def __init__(self, layout: Layout, cells: int, centre: float) -> None:
        self._centre = centre
        self.grams, self.products = [Gram(layout) for _ in range(cells)], np.zeros((cells, layout.width))

    def update(self, block: Block) -> None:
        rows, cells = block
        weights = rows.weight
        pulls = gaps(rows, self._centre) * weights
        order, starts = order_by(cells, len(self.grams))
        ordered, weights, pulls = rows.x.take(order), weights[order], pulls[order]
        for cell, (start, stop) in enumerate(pairwise(starts.tolist())):
            x, gram = ordered.between(start, stop), self.grams[cell]
            x.add_gram(weights[start:stop], gram.lower, gram.diagonal)
            self.products[cell] += x.transposed_times(pulls[start:stop])

    def merge(self, other: Self) -> None:
        self.products += other.products
        for mine, theirs in zip(self.grams, other.grams, strict=True):
            mine.merge(theirs)


@dataclass(frozen=True, eq=False)
class Sums:
    """By cell: X'WX, X'Wy and y'Wy, where y is less the `centre`."""

    squares: Floats
    products: Floats
    totals: Floats
    centre: float

    def of(self, cells: Flags) -> tuple[Quadratic, Floats, float]:
        """As means over a training set."""
        square = self.squares[cells].sum(0)
        weight = square[0, 0]
        return Quadratic(square / weight), self.products[cells].sum(0) / weight, self.totals[cells].sum() / weight

    def trained(self, cells: Flags, points: Floats, df: Floats) -> Trained:
        fitted = np.array([np.vecdot(points @ square, points) for square in self.squares]).T
        by_cell = np.maximum(self.totals - 2 * points @ self.products.T + fitted, 0)
        coefficients = points + self.centre * (np.arange(points.shape[1]) == 0)
        return Trained(sparse.csr_array(coefficients), by_cell, by_cell[:, cells].sum(1), df)

    def path(self, cells: Flags, net: ElasticNet, penalties: Floats, whole: bool) -> Trained:
        (quadratic, downhill, variance), zero = self.of(cells), np.zeros(self.products.shape[1])
        points, df = [zero], np.full(len(penalties), np.nan)
        for place, penalty in enumerate(penalties):
            start = points[-1]
            if place > 1:
                # Until a term comes or goes, a lasso's path is a straight line.
                ahead = (penalty - penalties[place - 1]) / (penalties[place - 1] - penalties[place - 2])
                start = start + ahead * (start - points[-2])
                start[start * points[-1] <= 0] = 0.0
            points.append(quadratic.minimise(net.times(penalty), zero, downhill, start, _TOLERANCE * variance))
            if np.isnan(points[-1][0]):
                raise SteelyardError(f"The fit did not converge at a penalty of {penalty:g}. Give larger penalties.")
            if whole:
                df[place] = quadratic.degrees_of_freedom(net.times(penalty), points[-1])
        found = self.trained(cells, np.array(points[1:]), df)
        return found if whole else found.with_last_only()


class FromSums(Fitter):
    sums: Sums

    def survey(self) -> Plan[None]:
        view, cells, centre = self.dealt.view_once, self.dealt.folds.cells, self.intercept
        self.cells, found = yield from together(
            [
                summarise(view, partial(CellCensus, self.dealt, self.family, centre), "Adding up the folds"),
                summarise(view, partial(_CellSums, self.layout, cells, centre), ""),
            ]
        )
        squares = np.array([gram.among(np.arange(self.layout.width)) for gram in found.grams])
        self.sums = self._finished(Sums(squares, found.products, self.cells.squares, centre))
        self.spread = Spread(squares[:, 0], squares.diagonal(0, 1, 2))

    def _finished(self, sums: Sums) -> Sums:
        return sums

    def null(self, cells: Flags, net: ElasticNet) -> Plan[tuple[Trained, Floats]]:
        yield from ()
        found = self.sums.path(cells, net, np.array([np.inf]), True)
        point = found.line(0) - self.start
        return found, (self.sums.products[cells].sum(0) - self.sums.squares[cells].sum(0) @ point) / self.weight(cells)

    def paths(self, sets: Sequence[Flags], penalties: Floats, guide: sparse.csr_array | None) -> Plan[list[Trained]]:
        work = [partial(self.sums.path, cells, self.net(cells), penalties, False) for cells in sets]
        return map_tasks(work, "Fitting the folds")

    def whole_path(self, penalties: Floats, null: Trained, cut: bool, start: Trained) -> Plan[Trained]:
        yield from ()
        cells = np.ones(self.dealt.folds.cells, bool)
        return self.unsaturated(self.sums.path(cells, self.net(cells), penalties, True), null, cut)
