"""From one pass's sums to a Newton step, and how large that step is."""

from dataclasses import dataclass, replace

import numpy as np

from steelyard.contracts.arrays import Floats
from steelyard.models.glm.evaluation import Evaluation, State
from steelyard.models.glm.families import NegativeBinomial
from steelyard.solvers.factorisation import Factorisation

MOST_THETA = 1e6
# In a logarithm, Newton's quadratic means little beyond this distance.
_LONGEST_STEP = 3.0
# A column's extreme row counts for this much against the typical row.
_EXTREME_ROW_WEIGHT = 0.2


@dataclass(frozen=True, eq=False)
class Iterate:
    state: State
    value: float
    evaluation: Evaluation
    factors: Factorisation
    step: Floats
    theta_step: float = 0.0
    slack: float = 0.0
    change: float = np.inf
    rate: float = 0.25
    conclusive: bool = False

    def shortened(self, reach: Floats) -> Iterate:
        """The gain on all other rows could hide a step that throws a rare level far past its answer.

        A coefficient that already has a large effect may move further, so outliers cost few passes.
        """
        allowed = _LONGEST_STEP + np.abs(self.state.coefficients * reach)
        excess = (np.abs(self.step * reach) / allowed).max()
        if excess <= 1 or not self.state.family.link.unitless:
            return self
        return replace(self, step=self.step / excess, theta_step=self.theta_step / excess)

    def moved(self, fraction: float) -> State:
        family = self.state.family
        if self.theta_step and isinstance(family, NegativeBinomial):
            family = replace(family, theta=float(family.theta * np.exp(fraction * self.theta_step)))
        return replace(self.state, family=family, coefficients=self.state.coefficients + fraction * self.step)


def objective(evaluation: Evaluation) -> float:
    """Minus twice the log likelihood, but for a constant. Infinite where the fit has overflowed."""
    value = evaluation.deviance - 2 * evaluation.theta_sums[0]
    usable = np.isfinite(value + evaluation.gradient.sum()) and (not evaluation.gram or evaluation.gram.is_finite())
    return float(value) if usable else np.inf


def iterate_at(evaluation: Evaluation, factors: Factorisation, reach: Floats | float) -> Iterate:
    """`reach` is the size of each column's largest entry, where known, and otherwise zero."""
    state = evaluation.probe.state
    step, theta_step = factors.solve(evaluation.gradient), 0.0
    if evaluation.probe.theta and isinstance(state.family, NegativeBinomial):
        step, theta_step = _with_theta(evaluation, factors, step, state.family.theta)

    # The step's typical effect on a row, against the smaller of one and the typical residual.
    # The floors keep a perfect fit, which has no residuals, from chasing rounding errors.
    gram, unitless = factors.gram, state.family.link.unitless
    weight, deviance = gram.diagonal[0], abs(evaluation.deviance)
    fitted = float(state.coefficients @ gram.times(state.coefficients))
    scale = max(min(deviance, weight), 1e-6 * weight) if unitless else max(deviance, 1e-12 * fitted)
    change = float(np.sqrt(abs(step @ gram.times(step)) / scale)) if scale > 0 else 0.0
    if unitless:
        # A rare level or an outlying row hardly shows in an average.
        change = max(change, _EXTREME_ROW_WEIGHT * float(np.abs(step * reach).max()))
        change = max(change, abs(theta_step) * min(1.0, abs(evaluation.theta_sums[2]) / max(weight, 1e-300)) ** 0.5)
    value = objective(evaluation)
    slack = 1e-9 * abs(value) + 1e-12 * (weight if unitless else 1e-12 * fitted)
    return Iterate(state, value, evaluation, factors, step, theta_step, slack, change)


def _with_theta(evaluation: Evaluation, factors: Factorisation, step: Floats, theta: float) -> tuple[Floats, float]:
    """The joint step in the coefficients and log(theta)."""
    follow = factors.solve(evaluation.theta_cross)
    slope = evaluation.theta_sums[1] + evaluation.theta_cross @ step
    bend = evaluation.theta_sums[2] - evaluation.theta_cross @ follow
    # With no overdispersion the likelihood rises for ever, in Newton steps of one: stride to the cap.
    flat = bend <= 0 or (slope > 0.95 * bend and theta > 10)
    length = np.sign(slope) * _LONGEST_STEP if flat else slope / bend
    length = min(np.clip(length, -_LONGEST_STEP, _LONGEST_STEP), np.log(MOST_THETA / theta))
    return step + length * follow, float(length)
