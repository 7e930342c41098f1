"""Choosing the sizes of ridge penalties by restricted maximum likelihood, with Newton's method (Wood, 2011)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from steelyard.contracts.arrays import Floats, Indices

_MOST_STEPS, _LONGEST_STEP, _TOLERANCE = 100, 3.0, 1e-9
# At the largest penalty a group keeps this many degrees of freedom; at the least, it lacks this many.
_LEAST_FREEDOM = 1e-4


@dataclass(frozen=True, eq=False)
class Ridges:
    """Least squares in the penalised columns alone, the others having been eliminated."""

    square: Floats
    products: Floats
    total: float
    costs: Floats
    groups: Indices
    """Columns of one group share a multiplier of their costs."""

    def _by_group(self, values: Floats) -> Floats:
        return np.bincount(self.groups, values).astype(float)

    def _solved(self, logs: Floats) -> tuple[Floats, Floats, float]:
        """The inverse, the coefficients, and the determinants' part of the criterion."""
        ridge = np.exp(logs)[self.groups] * self.costs
        root = linalg.cho_factor(self.square + np.diag(ridge), check_finite=False)
        inverse = linalg.cho_solve(root, np.eye(len(ridge)), check_finite=False)
        return inverse, inverse @ self.products, float(np.log(root[0].diagonal() ** 2 / ridge).sum())

    def best(self, dispersion: Callable[[float], float], start: Floats | None) -> tuple[Floats, float]:
        """Logarithms of the multipliers, and the dispersion, which is a function of the penalised sum of squares."""
        ratios = self.square.diagonal() / self.costs
        highest = np.log(self._by_group(ratios) / _LEAST_FREEDOM)
        lowest = np.log(_LEAST_FREEDOM / self._by_group(1 / ratios))
        members = (self.groups[:, None] == np.arange(len(highest))) * 1.0
        # From the rough side: beyond the best multiplier the criterion may have long, level stretches.
        middle = np.log([np.median(ratios[own > 0]) for own in members.T])
        logs = np.clip(middle if start is None else start, lowest, highest)
        inverse, point, volume = self._solved(logs)
        for _ in range(_MOST_STEPS):
            scale = dispersion(float(self.total - self.products @ point))
            ridge = np.exp(logs)[self.groups] * self.costs
            pulls, shares = members * (ridge * point)[:, None], inverse * ridge
            own = self._by_group(ridge * point**2 / scale + shares.diagonal())
            slope = own - members.sum(0)
            bend = np.diag(own) - 2 * pulls.T @ inverse @ pulls / scale - members.T @ (shares * shares.T) @ members
            free = ~((logs >= highest) & (slope < 0)) & ~((logs <= lowest) & (slope > 0))
            sizes, directions = np.linalg.eigh(bend[np.ix_(free, free)])
            step = np.zeros(len(logs))
            step[free] = -directions @ (slope[free] @ directions / np.maximum(np.abs(sizes), 1e-12))
            step /= max(np.abs(step).max() / _LONGEST_STEP, 1)
            while np.abs(step).max() > _TOLERANCE:
                trial = np.clip(logs + step, lowest, highest)
                found = self._solved(trial)
                # Rounding hides the gain of a short step, which is safe.
                if np.abs(step).max() < 1e-2 or found[2] - volume <= self.products @ (found[1] - point) / scale:
                    logs, (inverse, point, volume) = trial, found
                    break
                step /= 2
            else:
                break
        return logs, scale


def least_plausible(inverse: Floats, ridge: Floats, point: Floats, dispersion: float) -> float:
    """The multiple of one group's ridge that lies a standard error below the best, given its block of the inverse."""
    roots = np.sqrt(ridge)
    shares, directions = np.linalg.eigh(inverse * roots * roots[:, None])
    sizes = np.maximum(1 / np.maximum(shares, 1e-300) - 1, 0)
    pulls, multiples = (point * roots @ directions * (1 + sizes)) ** 2, np.geomspace(1, 1e-8, 200)[:, None]
    rises = (np.log1p(sizes / multiples) - pulls / (sizes + multiples) / dispersion).sum(1)
    return float(np.exp(np.interp(1.0, np.maximum.accumulate(rises - rises[0]), np.log(multiples[:, 0]))))
