"""Losses for an outcome that is the number of a class. Predictors have an axis for the classes before that of rows."""

from dataclasses import dataclass

import numpy as np

from steelyard.contracts.arrays import Flags, Floats
from steelyard.models.glm.families import Family, Terms

# Rows beyond the margin keep this much curvature, so that no step is without bound.
_LEAST_CURVATURE = 1e-9


@dataclass(frozen=True)
class ClassLoss(Family):
    link_name: str = "logit"
    classes: int = 0
    """Zero until the outcome has been surveyed."""

    links = ("logit",)

    @property
    def outputs(self) -> int:
        return self.classes

    def check(self, y: Floats, name: str) -> None:
        pass

    def edges(self, y: Floats) -> None:
        return None

    def marks(self, y: Floats) -> Flags:
        """One line a predictor: whether each row is of its class."""
        return y == np.arange(self.classes - self.outputs, self.classes)[:, None]


@dataclass(frozen=True)
class Softmax(ClassLoss):
    name = "multinomial"
    coupled = True

    @property
    def title(self) -> str:
        return "Multinomial logistic regression"

    def terms(self, y: Floats, eta: Floats) -> Terms:
        marks, eta = self.marks(y), eta - eta.max(-2, keepdims=True)
        chances = np.exp(eta)
        sums = chances.sum(-2, keepdims=True)
        chances *= 1 / sums
        variance = chances * (1 - chances)
        own = np.einsum("...ki,ki->...i", eta, marks * 1.0)
        return Terms(2 * (np.log(sums[..., 0, :]) - own), marks - chances, variance, variance)

    def chances(self, y: Floats, terms: Terms) -> Floats:
        return np.maximum(self.marks(y) - terms.score, 0)


@dataclass(frozen=True)
class Hinge(ClassLoss):
    """The squared hinge, of each class against the rest. Two classes need just the second's predictor."""

    name = "hinge"

    @property
    def title(self) -> str:
        return "Linear support vector machine"

    @property
    def outputs(self) -> int:
        return 1 if self.classes == 2 else self.classes

    def terms(self, y: Floats, eta: Floats) -> Terms:
        signs = 2.0 * self.marks(y) - 1
        short = np.maximum(1 - signs * eta, 0)
        inside = np.where(short > 0, 1.0, _LEAST_CURVATURE)
        return Terms(np.einsum("...ki,...ki->...i", short, short), signs * short, inside, inside)

    def log_likelihood(self, deviance: float, constant: float, rows: float, weight: float) -> None:
        return None
