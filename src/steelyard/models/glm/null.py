"""The model with a constant and the offset only, fitted on the side of the real one's passes."""

import numpy as np

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.plan import Plan, View, summarise
from steelyard.design.rows import Rows
from steelyard.models.glm.evaluation import NullSums
from steelyard.models.glm.families import Family

_MOST_PASSES = 100


def null_intercept(rows: Rows, family: Family) -> float:
    """A rough intercept from a few rows, finite even if their outcomes are all zero."""
    weights, forward = rows.weights.all, family.link.forward
    mean = np.average(rows.y, weights=weights)
    if not np.isfinite(forward(mean)):
        mean = (len(rows) * np.maximum(mean, 0.0) + 0.5) / (len(rows) + 1)
    return float(forward(mean) - (0.0 if rows.offset is None else np.average(rows.offset, weights=weights)))


class NullFit:
    """Newton's method in one dimension, kept inside a bracket."""

    def __init__(self, intercept: float, free: bool) -> None:
        self.intercept = intercept if free else 0.0
        self.deviance: float | None = None
        """Known once the search has converged."""
        self._free = free
        self._bracket = [-np.inf, np.inf]
        self._reach = 2.0

    def restart(self) -> None:
        self.deviance, self._bracket = None, [-np.inf, np.inf]

    def settle_without_offset(self, known: NullSums, mean: float, weight: float) -> None:
        """The answer is then the mean, and moving the intercept there changes the deviance as it would one row's."""
        if self._free:
            self.intercept = float(known.family.link.forward(np.float64(mean)))
            before, after = known.family.terms(np.full(2, mean), np.array([known.intercept, self.intercept])).deviance
            self.restart()
            # Unless that subtraction would lose digits.
            if weight * (before - after) < 0.99 * known.sums[0]:
                self.deviance = float(known.sums[0] - weight * (before - after))

    def learn(self, sums: Floats, family: Family) -> None:
        deviance, slope, bend = sums
        step = slope / bend if self._free and slope else 0.0
        if not self._free or slope * step <= 1e-8 * abs(deviance) or self.intercept + step == self.intercept:
            self.deviance = float(deviance - slope * step)
            return
        self._bracket[not slope > 0] = self.intercept
        if family.link.unitless and not abs(step) < 0.9:
            # Far from the answer an exponential's Newton steps are all about one, so stride instead.
            step = self._reach if slope > 0 else -self._reach
            self._reach *= 2
        self.intercept += step
        if not self._bracket[0] < self.intercept < self._bracket[1]:
            self.intercept = sum(self._bracket) / 2

    def finish(self, view: View[Rows], family: Family) -> Plan[float]:
        for _ in range(_MOST_PASSES):
            if self.deviance is not None:
                return self.deviance
            null = yield from summarise(view, lambda: NullSums(family, self.intercept), "Fitting the null model")
            self.learn(null.sums, family)
        raise SteelyardError("The model with a constant only did not converge. Check the offset for extreme values.")
