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

    def times(self, points: Floats) -> Floats:
        """One line of predictors for each line of coefficients."""
        found = np.zeros((len(points), self.dense.shape[1]))
        for point, line in zip(points, found, strict=True):
            add_columns(self.stored, used := np.flatnonzero(point), point[used], line)
        return found

    def transposed_times(self, lines: Floats) -> Floats:
        return np.hstack([lines @ self.dense.T, np.array([self.rest.T @ line for line in lines])])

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
    eta, settled = x.times(points), 0
    value, pulls, curvatures = loss(eta)
    for turn in range(_MOST_STEPS * len(points)):
        own = turn % len(points)
        point, slopes = points[own], np.abs(x.transposed_times(pulls[own, None])[0])
        columns = np.flatnonzero(((point != 0) | (slopes >= _NEAR * net.l1))[1:]) + 1
        some, goal, moves = net.take(columns), point[columns], np.zeros(eta.shape[1])
        gain, lift = descend_columns(
            x.stored,
            columns,
            (curvatures[own], pulls[own]),
            (some.l1, some.l2),
            goal,
            moves,
            (tolerance, _ROUGH * (not quadratic)),
        )
        start, before, limit = point[columns], eta[own].copy(), value + some(point[columns])
        for halving in range(_MOST_HALVINGS):
            share = 0.5**halving
            eta[own], point[columns] = before + share * moves, goal - (1 - share) * (goal - start)
            value, pulls, curvatures = loss(eta)
            if value + some(point[columns]) <= limit + 1e-14 * abs(limit) + tolerance:
                break
        else:
            return None
        point[0] += share * lift
        settled = (settled + 1) * (gain <= tolerance)
        if coupled and (own + 1 == len(points) or settled == len(points)):
            level(points, net.l1, net.l2)
        if settled == len(points):
            return eta
    return None
