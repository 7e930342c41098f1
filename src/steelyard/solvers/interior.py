"""Quantile regression on rows in memory, by Mehrotra's interior-point method (Portnoy and Koenker, 1997)."""

import numpy as np

from steelyard.contracts.arrays import Flags, Floats
from steelyard.kernels.matrix import Matrix
from steelyard.solvers.factorisation import Factorisation
from steelyard.summaries.gram import Gram

_MOST_STEPS = 120
_NEARLY_ALL = 0.9995
_LEAST_BARRIER = 1e-12


def least_check_loss(
    x: Matrix, gaps: Floats, weights: Floats, share: float, active: Flags, scale: float, pull: Floats | float = 0.0
) -> Floats | None:
    """The b that minimises sum(weights * check(gaps - X b)) - pull @ b; or None if there is no least value.

    `scale` is a typical gap. Each gap is `above - below`, and its multiplier is `rank - (1 - share)`.
    """
    gaps, point, whole = gaps / scale, np.zeros(len(active)), 2 * weights.sum()
    # On the central path from the start, so that an outlier is no harder than any other row.
    length = np.hypot(gaps, 2)
    far, near = 1 + (length + np.abs(gaps)) / 2, 1 + 2 / (length + np.abs(gaps))
    above, below = np.where(gaps > 0, far, near), np.where(gaps > 0, near, far)
    rest, rank, unmet = 1 / above, 1 / below, 1.0
    for _ in range(_MOST_STEPS):
        barrier = float(weights @ (above * rest + below * rank)) / whole
        if barrier < _LEAST_BARRIER or not np.isfinite(barrier):
            break
        ease = 1 / (above / rest + below / rank)
        gram = Gram(x.layout)
        gram.update((x, weights * ease))
        factors, target, corrections = Factorisation(gram, active), 0.0, (0.0, 0.0)
        for predicted in (False, True):
            up, down = (target + corrections[0]) / rest - above, (target - corrections[1]) / rank - below
            wanted = down - up
            step = factors.solve(x.transposed_times(weights * (share - rest + ease * wanted)) + pull)
            rise = ease * (wanted - x.times(step))
            up, down = up + above / rest * rise, down - below / rank * rise
            steepest = -min((up / above).min(), (down / below).min(), (rise / rank).min(), -(rise / rest).max())
            fraction = _NEARLY_ALL / max(steepest, _NEARLY_ALL)
            if not predicted:
                corrections = (up * rise, down * rise)
                left = 1 - fraction + fraction**2 * float(weights @ (corrections[1] - corrections[0])) / whole / barrier
                # The barrier must outlast the gradient's distance from zero, or the steps would jam.
                target = barrier * min(max(left, 0.0), 1.0) ** (3 if unmet < 1e-3 else 1)
                corrections = (corrections[0] * fraction, corrections[1] * fraction)
        point, unmet = point + fraction * step, unmet * (1 - fraction)
        above, below, rank, rest = (
            above + fraction * up,
            below + fraction * down,
            rank + fraction * rise,
            rest - fraction * rise,
        )
    return point * scale if unmet < 1e-6 and np.isfinite(point).all() else None
