"""Proximal Newton steps on columns that are held in memory, as glmnet takes them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Floats, Indices
from steelyard.kernels.columnwise import Stored, add_columns, descend_columns
from steelyard.kernels.descent import level
from steelyard.solvers.penalty import ElasticNet

_MOST_STEPS, _MOST_HALVINGS = 2000, 40
# A column is swept if its gradient is this near its threshold.
_NEAR = 0.95
# A Newton step needs only this share of its first gain left.
_ROUGH = 1e-3
# Coupled predictors step at once, each as if the others stood still, which may overshoot by up to twice.
_COUPLED = 1.25
_FREEDOM_WORK = 3e8

Loss = Callable[[Floats], tuple[float, Floats, Floats]]
"""From predictors, one line each, to the loss and each row's downhill slope and curvature."""


@dataclass(frozen=True, eq=False)
class HeldColumns:
    dense: Floats
    """One column to a line; the first is the constant."""
    rest: sparse.csc_array

    @cached_property
    def stored(self) -> Stored:
        return self.dense, self.rest.indptr.astype(np.int64), self.rest.indices.view(np.uint32), self.rest.data

    @cached_property
    def _across(self) -> sparse.csr_array:
        return self.rest.T

    def times(self, points: Floats) -> Floats:
        """One line of predictors for each line of coefficients."""
        found = np.zeros((len(points), self.dense.shape[1]))
        for point, line in zip(points, found, strict=True):
            add_columns(self.stored, used := np.flatnonzero(point), point[used], line)
        return found

    def transposed_times(self, lines: Floats) -> Floats:
        return np.hstack([lines @ self.dense.T, (self._across @ lines.T).T])

    def freedom(self, columns: Indices, weights: Floats, l2: Floats) -> float:
        """Of these columns under a ridge; NaN where that would take long."""
        rows, leading = len(weights), columns < len(self.dense)
        if rows * len(columns) * min(rows, len(columns)) > _FREEDOM_WORK:
            return np.nan
        lines = np.vstack([self.dense[columns[leading]], self.rest[:, columns[~leading] - len(self.dense)].T.toarray()])
        lines = (lines - (lines @ weights / weights.sum())[:, None]) * np.sqrt(weights)
        lines /= np.sqrt(np.maximum(l2, 1e-10 * np.vecdot(lines, lines)))[:, None]
        sizes = np.linalg.eigvalsh(lines @ lines.T if len(lines) < rows else lines.T @ lines)
        return float((sizes / (1 + sizes)).sum())


def minimise_held(
    x: HeldColumns, loss: Loss, net: ElasticNet, points: Floats, tolerance: float, quadratic: bool, coupled: bool
) -> Floats | None:
    """Moves `points`, which has one line a predictor, to the least loss plus penalty. Returns the predictors there."""
    points[:, np.isinf(net.l1)] = 0.0
    eta, whole = x.times(points), ElasticNet(np.tile(net.l1, len(points)), np.tile(net.l2, len(points)))
    value, pulls, curvatures = loss(eta)
    for _ in range(_MOST_STEPS):
        goals, moves, gain = points.copy(), np.zeros(eta.shape), 0.0
        near = (points != 0) | (np.abs(x.transposed_times(pulls)) >= _NEAR * net.l1)
        for own, goal in enumerate(goals):
            columns = np.flatnonzero(near[own, 1:]) + 1
            some, found = net.take(columns), goal[columns]
            row_terms, precision = (
                (curvatures[own] * (_COUPLED if coupled else 1), pulls[own]),
                (tolerance, _ROUGH * (not quadratic)),
            )
            first, lift = descend_columns(
                x.stored, columns, row_terms, (some.l1, some.l2), found, moves[own], precision
            )
            goal[columns], goal[0], gain = found, goal[0] + lift, max(gain, first)
        limit = value + whole(points.ravel())
        for share in 0.5 ** np.arange(_MOST_HALVINGS):
            trial = goals if share == 1 else points + share * (goals - points)
            value, pulls, curvatures = loss(eta + share * moves)
            if value + whole(trial.ravel()) <= limit + 1e-14 * abs(limit) + tolerance:
                break
        else:
            return None
        points[:], eta = trial, eta + share * moves
        if coupled:
            level(points, net.l1, net.l2)
        if gain <= tolerance:
            return eta
    return None
