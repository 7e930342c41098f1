"""From the paths of training sets to an error curve, and from that to a choice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from steelyard.contracts.arrays import Flags, Floats
from steelyard.contracts.errors import SteelyardError

Split = tuple[Flags, int]
"""The cells to train on, and the one to test on."""
LEAST_FOLDS = 2


@dataclass(frozen=True, eq=False)
class Scorer:
    losses: Mapping[bytes, Floats]
    """By training set: for each step of its path, the deviance of every cell."""
    weights: Floats
    steps: int

    def curve(self, splits: Sequence[Split]) -> tuple[Floats, Floats]:
        """The mean held-out deviance at each step, and its standard error; NaN past the end of any fold's path."""
        errors = np.full((len(splits), self.steps), np.nan)
        for line, (cells, tested) in zip(errors, splits, strict=True):
            found = self.losses[cells.tobytes()][:, tested]
            line[: len(found)] = found / self.weights[tested]
        return _mean(errors, self.weights[[tested for _, tested in splits]])

    def nested(self, outer: Sequence[Split], inner: Sequence[Sequence[Split]], rule: str) -> tuple[float, float]:
        """The error of the whole procedure: each fold's step is chosen without the cell that then tests it."""
        pairs = [(split, own) for split, own in zip(outer, inner, strict=True) if len(own) >= LEAST_FOLDS]
        if len(pairs) < LEAST_FOLDS:
            raise SteelyardError("There are too few folds with rows to nest one cross-validation in another.")
        errors = [self.curve([split])[0][choose(*self.curve(own), rule)] for split, own in pairs]
        mean, error = _mean(np.array(errors)[:, None], self.weights[[tested for (_, tested), _ in pairs]])
        return float(mean[0]), float(error[0])


def _mean(errors: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Over the folds, as cv.glmnet has it."""
    mean = np.average(errors, 0, weights)
    return mean, np.sqrt(np.average((errors - mean) ** 2, 0, weights) / (len(weights) - 1))


def choose(scores: Floats, errors: Floats | None, rule: str) -> int:
    """The best step; or for "1se", the first that is within a standard error of it."""
    if np.isnan(scores).all():
        raise SteelyardError(
            f"No penalty has a value of {rule!r} here: it needs a likelihood, and with an unknown "
            "dispersion more rows than columns. Use another rule."
        )
    best = int(np.nanargmin(scores))
    return int(np.argmax(scores <= scores[best] + errors[best])) if rule == "1se" and errors is not None else best
