"""Quantiles of a new outcome, allowing for the uncertainty of its mean."""

from functools import lru_cache

import numpy as np
from scipy import special

from steelyard.contracts.arrays import Floats
from steelyard.models.glm.families import Binomial, Family, Gamma, NegativeBinomial, Tweedie

_TWEEDIE_RATES = np.geomspace(1e-3, 300, 240)


def outcome_quantile(family: Family, share: float, mean: Floats, doubt: Floats, dispersion: Floats) -> Floats:
    """For every family but the Gaussian. `doubt` is the variance of the mean over its square."""
    doubt = np.maximum(doubt, 1e-12)
    if isinstance(family, Binomial):
        return (1 - mean < share).astype(float)
    if isinstance(family, Gamma):
        # The ratio of the outcome to its estimated mean is a ratio of gammas.
        return mean * special.fdtri(2 / dispersion, 2 / doubt, share)
    if isinstance(family, Tweedie):
        high = 2 - family.power
        rate = 1 / (high * (dispersion * mean**-high * (1 + doubt) + doubt))
        return mean * _tweedie_ratio(family.power, share, rate)
    # Counts: the negative binomial with the same mean and variance.
    if isinstance(family, NegativeBinomial):
        excess = (1 + 1 / family.theta) * (1 + doubt) - 1
    else:
        excess = doubt + np.maximum(dispersion - 1, 0) / mean
    return _count_quantile(share, mean, np.maximum(excess, 1e-10))


def _count_quantile(share: float, mean: Floats, excess: Floats) -> Floats:
    """Bisection between Cantelli's bounds."""
    spread = np.sqrt(mean + excess * mean**2)
    low = np.maximum(np.floor(mean - spread * np.sqrt(1 / share - 1)), 0) - 1
    high = np.ceil(mean + spread * np.sqrt(share / (1 - share)))
    while len(rows := np.flatnonzero(high - low > np.maximum(1, 1e-9 * high))):
        middle, odds = np.floor((low[rows] + high[rows]) / 2), (excess * mean)[rows]
        enough = special.betainc(1 / excess[rows], middle + 1, 1 / (1 + odds)) >= share
        high[rows[enough]], low[rows[~enough]] = middle[enough], middle[~enough]
    return high


def _tweedie_ratio(power: float, share: float, rate: Floats) -> Floats:
    """The quantile over the mean, which depends only on the expected number of gamma jumps."""
    tabled = np.interp(np.log(rate), np.log(_TWEEDIE_RATES), _tweedie_table(power, share))
    # With many jumps, a gamma of the same variance is as good.
    shape = rate * (2 - power)
    ratio = np.where(rate > _TWEEDIE_RATES[-1], special.gammaincinv(shape, share) / shape, tabled)
    return np.where(np.exp(-rate) >= share, 0.0, ratio)


@lru_cache(maxsize=8)
def _tweedie_table(power: float, share: float) -> Floats:
    shape = (2 - power) / (power - 1)
    rates, jumps = _TWEEDIE_RATES[:, None], np.arange(1, 420)
    chances = np.exp(jumps * np.log(rates) - rates - special.gammaln(jumps + 1))
    low, high = np.zeros_like(rates), 1 + np.sqrt(share / (1 - share) / (rates * (2 - power)))
    for _ in range(24):
        middle = (low + high) / 2
        below = np.exp(-rates) + (chances * special.gammainc(jumps * shape, middle * rates * shape)).sum(
            1, keepdims=True
        )
        low, high = np.where(below < share, middle, low), np.where(below < share, high, middle)
    return high[:, 0]
