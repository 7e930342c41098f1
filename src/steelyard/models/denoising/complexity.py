"""What a set costs in rows and in time.

Its Gaussian squared-complexity g at a signal is the mean square of standard noise, projected on the cone of directions
from there into the set. Projecting the mean of n rows with noise of variance v has a risk of at most v g / n.
"""

import math
import time
from dataclasses import dataclass

import numpy as np
from scipy import special

from steelyard.contracts.arrays import Floats
from steelyard.kernels.hashing import stream, uniforms
from steelyard.models.denoising.signals import Projection

LEAST_DRAWS, _USUAL_DRAWS, _MOST_DRAWS, _PRECISION = 4, 10, 300, 0.02
# So near the signal, the set is as good as its cone.
_NEAR = 1e-4


@dataclass(frozen=True)
class Complexity:
    value: float
    error: float

    def risk(self, variance: float, rows: float) -> float:
        """With two standard errors to spare."""
        return variance * (self.value + 2 * self.error) / rows

    def rows_for(self, variance: float, risk: float) -> int:
        return math.ceil(min(max(self.risk(variance, risk), 1), 1e18))


def complexity(project: Projection, signal: Floats, seed: int, deadline: float = math.inf) -> Complexity:
    """By Monte Carlo. The noise has an independent entry in every cell, even where the signal is symmetric."""
    step, squares = _NEAR * np.abs(signal).max(), []
    for draw in range(1, _MOST_DRAWS + 1):
        began = time.monotonic()
        noise = special.ndtri(uniforms(stream(seed, "complexity", draw), signal.size) + 2.0**-54).reshape(signal.shape)
        squares.append(np.square((project(signal + step * noise) - signal) / step).sum())
        if draw >= LEAST_DRAWS:
            found, now = (
                Complexity(float(np.mean(squares)), float(np.std(squares, ddof=1) / draw**0.5)),
                time.monotonic(),
            )
            # One more draw, and then the projection itself, must still fit.
            if (draw >= _USUAL_DRAWS and found.error <= _PRECISION * found.value) or now + 3 * (now - began) > deadline:
                break
    return found
