"""The difference or ratio of one term between two groups."""

from collections.abc import Callable

import numpy as np

from steelyard.contracts.arrays import Floats
from steelyard.procedures.findings import Measures, Term
from steelyard.procedures.limits import skew_of, skewed_limits

_HALVINGS = 60
_CLOSE = 0.5


def contrast(term: Term, first: int, second: int, ratio: bool, confidence: float) -> Measures:
    pair = term.measures.take([first, second])
    a, b = pair.estimate
    measures = Measures.of(np.array([a / b if ratio else a - b]), pair.rows.sum(keepdims=True).clip(1))
    measures.df[:] = np.fmin(*pair.df)
    whole = np.ones(1, bool)
    if np.isnan([pair.lower, pair.upper]).all(0).any():
        measures.withhold(whole, "one of the groups has no interval")
        return measures
    if term.joint and np.isnan(pair.sketch[pair.error > 0]).any():
        measures.withhold(whole, "the groups share clusters or times, and are too large to be resampled together")
        return measures

    lengths = np.linalg.norm(pair.sketch.astype(float), axis=1, keepdims=True)
    directions = np.nan_to_num(pair.sketch / lengths) * term.joint
    correlation = float(np.clip(directions[0] @ directions[1], -1, 1))
    close = correlation > _CLOSE
    if close:
        # The noise in two errors would swamp a small difference, but the noise in two sketches is the same.
        pair.error = pair.error * lengths[:, 0] / np.sqrt(lengths.prod())

    def combine(one: Floats, other: Floats) -> Floats:
        return np.sqrt(np.maximum(one * one + other * other - 2 * correlation * one * other, 0))

    def limits(factor: float) -> Floats:
        """Of a - factor * b."""
        centre, error = a - factor * b, combine(pair.error[0], factor * pair.error[1])
        if close and term.smooth:
            # What the groups share cancels, and its skewness with it.
            parts = pair.error[0] * directions[0] - factor * pair.error[1] * directions[1]
            return skewed_limits(centre, error, measures.df, skew_of(parts), confidence)[:, 0]
        # Zou and Donner (2008): each side of each interval tells the variance on that side.
        reaches = np.array([pair.estimate - pair.lower, pair.upper - pair.estimate])
        return centre + np.array([-1, 1]) * combine(reaches[:, 0], factor * reaches[:: -1 if factor > 0 else 1, 1])

    if not ratio:
        measures.error[:] = combine(*pair.error)
        measures.lower[:], measures.upper[:] = limits(1.0)
    elif pair.lower[1] > 0 or pair.upper[1] < 0:
        measures.error[:] = combine(pair.error[0], a / b * pair.error[1]) / abs(b)
        measures.lower[:], measures.upper[:] = (_ratio_limit(limits, a / b, side, b > 0) for side in (-1, 1))
    else:
        measures.withhold(whole, "the second group's interval takes in zero, so the ratio has no bounds")
    measures.remark(np.isnan(measures.lower + measures.upper), "one of the groups has a bound on one side only")
    return measures


def _ratio_limit(limits: Callable[[float], Floats], ratio: float, side: int, positive: bool) -> float:
    """Fieller's: the factor at which the interval of a - factor * b stops taking in zero."""
    end = int((side > 0) == positive)

    def inside(reach: float) -> bool:
        limit = limits(ratio + side * reach)[end]
        return bool(limit > 0 if end else limit < 0)

    if np.isnan(limits(ratio)[end]):
        return np.nan
    near, far = 0.0, abs(ratio) or 1.0
    while inside(far):
        near, far = far, 2 * far
    for _ in range(_HALVINGS):
        middle = (near + far) / 2
        near, far = (middle, far) if inside(middle) else (near, middle)
    return ratio + side * near if np.isfinite(far) else np.nan
