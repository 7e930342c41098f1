"""The elastic net, and the step that it leaves to a quadratic model of the loss. The first column is the constant."""

from dataclasses import dataclass

import numpy as np

from steelyard.contracts.arrays import Floats, Indices
from steelyard.kernels.descent import descend, level


@dataclass(frozen=True, eq=False)
class ElasticNet:
    """sum(l1 |b| + l2 b^2 / 2), for a penalty of one. A column whose `l1` is infinite stays at zero."""

    l1: Floats
    l2: Floats

    def take(self, columns: Indices) -> ElasticNet:
        return ElasticNet(self.l1[columns], self.l2[columns])

    def times(self, penalty: float) -> ElasticNet:
        """An infinite penalty leaves only the columns that are not penalised."""
        if np.isinf(penalty):
            return ElasticNet(np.where(self.l1 + self.l2 > 0, np.inf, 0.0), np.zeros(len(self.l2)))
        return ElasticNet(np.where(np.isinf(self.l1), np.inf, penalty * self.l1), penalty * self.l2)

    def __call__(self, point: Floats) -> float:
        used = np.flatnonzero(point != 0)
        return float(self.l1[used] @ np.abs(point[used]) + self.l2[used] @ point[used] ** 2 / 2)


class Quadratic:
    """A Hessian with the constant eliminated, which is to centre the other columns."""

    def __init__(self, square: Floats, coupled: int = 0) -> None:
        """`coupled` is the number of predictors, if only their differences matter."""
        self._coupled = coupled
        self._weight = square[0, 0]
        self.means = square[0] / self._weight
        self.centred = square - np.outer(square[0], self.means)
        self.centred[0] = self.centred[:, 0] = 0.0

    def minimise(self, net: ElasticNet, point: Floats, downhill: Floats, start: Floats, tolerance: float) -> Floats:
        """With this gradient at `point`. The search begins at `start`. NaN if it does not end."""
        found = np.where(np.isinf(net.l1), 0.0, start)
        slope = downhill - downhill[0] * self.means - self.centred @ (found - point)
        if not descend(self.centred, slope, net.l1, net.l2, found, tolerance, self._coupled):
            return found * np.nan
        if self._coupled:
            level(found.reshape(self._coupled, -1), net.l1, net.l2)
        found[0] = point[0] + downhill[0] / self._weight - self.means[1:] @ (found - point)[1:]
        return found

    def gain(self, step: Floats) -> float:
        """The size of a step, as step' H step / 2."""
        return float(step @ self.centred @ step + self._weight * (self.means @ step) ** 2) / 2

    def degrees_of_freedom(self, net: ElasticNet, point: Floats) -> float:
        """The number of coefficients in use; fewer, as far as a ridge holds them back (Zou, Hastie and Tibshirani)."""
        used = 1 + np.flatnonzero(point[1:])
        if not net.l2[used].any():
            return 1.0 + len(used)
        square = self.centred[np.ix_(used, used)]
        return 1.0 + float(np.trace(np.linalg.lstsq(square + np.diag(net.l2[used]), square)[0]))
