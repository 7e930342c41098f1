"""Outcome distributions: what each row contributes, given its linear predictor. They never see X."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import special

from steelyard.contracts.arrays import Flags, Floats
from steelyard.contracts.devices import Array, namespace_of
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.design.weights import Weights, total, weighted
from steelyard.models.glm.links import EXP_LIMIT, LINKS, Link, cloglog_tails, probit_tails

_TINY = 1e-300
_RAREST = 1e-12


@dataclass(frozen=True, eq=False)
class Terms:
    """For each row at weight one. Derivatives are of the log likelihood, in the linear predictor."""

    deviance: Floats
    score: Floats
    information: Floats
    """Minus the expected second derivative."""
    curvature: Floats
    """Minus the observed one, where that is never negative; otherwise the information."""


@dataclass(frozen=True)
class Family(ABC):
    link_name: str

    name: ClassVar[str]
    links: ClassVar[tuple[str, ...]]
    """The first is the default."""
    estimates_dispersion: ClassVar[bool] = False
    allows_zero: ClassVar[bool] = True
    coupled: ClassVar[bool] = False
    """Whether only the differences between its linear predictors matter."""

    @property
    def outputs(self) -> int:
        """Linear predictors."""
        return 1

    def chances(self, y: Floats, terms: Terms) -> Floats:
        """Of each class, if its predictors are coupled."""
        return terms.curvature

    @property
    def link(self) -> Link:
        return LINKS[self.link_name]

    @property
    def title(self) -> str:
        return f"{self.name.replace('_', ' ').capitalize()} regression ({self.link_name} link{self._detail})"

    @property
    def _detail(self) -> str:
        return ""

    @property
    def is_linear(self) -> bool:
        return False

    @property
    def is_canonical(self) -> bool:
        """Whether the curvature is the information."""
        return self.link_name in ("logit", "inverse") or self.name in ("gaussian", "poisson")

    @abstractmethod
    def terms(self, y: Array, eta: Array) -> Terms:
        """On the host or on a device."""

    def check(self, y: Floats, name: str) -> None:
        least = y.min(initial=1.0)
        if least < 0 or (least == 0 and not self.allows_zero):
            need, other = ("at least zero", "") if self.allows_zero else ("above zero", ", such as tweedie")
            raise SteelyardError(
                f"The outcome {quoted(name)} includes {least:g}, but a {self.name} outcome must be {need}. "
                f"Leave those rows out with where=, or choose another family{other}."
            )

    def edges(self, y: Floats) -> tuple[Flags, Flags] | None:
        """The rows at the lowest and at the highest possible outcome, which a mean can only approach."""
        return (y == 0, np.zeros(len(y), bool)) if self.allows_zero else None

    def kurtosis(self, information: Floats) -> Floats | None:
        return None

    def deviance_constant(self, y: Floats, weights: Weights) -> float:
        """The part of the total deviance that `terms` leaves out."""
        return 0.0

    def likelihood_constant(self, y: Floats, weights: Weights) -> float:
        """The sum over rows that `log_likelihood` needs."""
        return 0.0

    def log_likelihood(self, deviance: float, constant: float, rows: float, weight: float) -> float | None:
        return constant - deviance / 2


def by_count(function: Callable[[Floats], Floats], y: Floats) -> Floats:
    """A slow function of counts, computed once for each value where they are small and whole."""
    most = y.max(initial=0.0)
    if most < len(y) / 4 and ((whole := y.astype(np.int64)) == y).all():
        return function(np.arange(most + 1))[whole]
    return function(y)


@dataclass(frozen=True)
class Gaussian(Family):
    name = "gaussian"
    links = ("identity", "log")
    estimates_dispersion = True

    @property
    def is_linear(self) -> bool:
        return self.link_name == "identity"

    @property
    def title(self) -> str:
        return "Least squares" if self.is_linear else super().title

    def terms(self, y: Array, eta: Array) -> Terms:
        xp = namespace_of(eta)
        if self.is_linear:
            residual, ones = y - eta, xp.ones_like(y)
            return Terms(residual**2, residual, ones, ones)
        mean = xp.exp(eta)
        return Terms((y - mean) ** 2, (y - mean) * mean, mean**2, mean**2)

    def check(self, y: Floats, name: str) -> None:
        pass

    def edges(self, y: Floats) -> tuple[Flags, Flags] | None:
        return None if self.is_linear else super().edges(y)

    def likelihood_constant(self, y: Floats, weights: Weights) -> float:
        return 0.0 if weights.precision is None else total(np.log(weights.precision), weights.frequency) / 2

    def log_likelihood(self, deviance: float, constant: float, rows: float, weight: float) -> float | None:
        return constant - rows / 2 * (np.log(2 * np.pi * deviance / rows) + 1)


@dataclass(frozen=True)
class Binomial(Family):
    name = "binomial"
    links = ("logit", "probit", "cloglog")

    @property
    def title(self) -> str:
        return "Logistic regression" if self.link_name == "logit" else super().title

    def terms(self, y: Array, eta: Array) -> Terms:
        xp = namespace_of(eta)
        if self.link_name == "logit":
            bounded = xp.maximum(eta, -EXP_LIMIT)
            odds_against = xp.exp(-bounded)
            mean = 1 / (1 + odds_against)
            variance = odds_against * mean * mean
            return Terms(2 * (bounded - y * eta - xp.log(mean)), y - mean, variance, variance)
        yes, no = probit_tails(eta) if self.link_name == "probit" else cloglog_tails(eta)
        other = 1 - y
        return Terms(
            -2 * (y * yes.log + other * no.log),
            y * yes.slope - other * no.slope,
            yes.slope * no.slope,
            y * yes.bend + other * no.bend,
        )

    def check(self, y: Floats, name: str) -> None:
        if y.min(initial=0.0) < 0 or y.max(initial=0.0) > 1:
            odd = y[(y < 0) | (y > 1)][0]
            raise SteelyardError(
                f"The outcome {quoted(name)} includes {odd:g}, but a binomial outcome lies between 0 and 1. "
                f"Say what counts as an event, as in '{name} == {odd:g} ~ ...'; or give proportions, with the "
                "numbers of trials as precision_weights."
            )

    def edges(self, y: Floats) -> tuple[Flags, Flags]:
        return y == 0, y == 1

    def kurtosis(self, information: Floats) -> Floats:
        # Exact for the logit link. The others give a rare event's information the same order of size.
        return 1 / np.maximum(information, _RAREST) - 6

    def deviance_constant(self, y: Floats, weights: Weights) -> float:
        if (y * y == y).all():
            return 0.0
        return 2 * total(special.xlogy(y, y) + special.xlogy(1 - y, 1 - y), weights.all)

    def likelihood_constant(self, y: Floats, weights: Weights) -> float:
        if (y * y == y).all():
            return 0.0
        trials = weighted(np.ones(len(y)), weights.precision)
        choices = -np.log1p(trials) - special.betaln(trials * y + 1, trials * (1 - y) + 1)
        return total(choices, weights.frequency) + self.deviance_constant(y, weights) / 2


@dataclass(frozen=True)
class Poisson(Family):
    name = "poisson"
    links = ("log",)

    def terms(self, y: Array, eta: Array) -> Terms:
        xp = namespace_of(eta)
        mean = xp.exp(eta)
        residual = y - mean
        return Terms(2 * (y * (xp.log(xp.maximum(y, _TINY)) - eta) - residual), residual, mean, mean)

    def kurtosis(self, information: Floats) -> Floats:
        return 1 / np.maximum(information, _RAREST)

    def likelihood_constant(self, y: Floats, weights: Weights) -> float:
        return total(by_count(lambda k: special.xlogy(k, k) - k - special.gammaln(k + 1), y), weights.all)


@dataclass(frozen=True)
class Gamma(Family):
    name = "gamma"
    links = ("log", "inverse")
    estimates_dispersion = True
    allows_zero = False

    def terms(self, y: Array, eta: Array) -> Terms:
        xp = namespace_of(eta)
        if self.link_name == "inverse":
            ratio, information = y * eta, eta**-2.0
            return Terms(2 * (ratio - 1 - xp.log(ratio)), 1 / eta - y, information, information)
        log_ratio = xp.log(y) - eta
        ratio = xp.exp(log_ratio)
        return Terms(2 * (ratio - 1 - log_ratio), ratio - 1, xp.ones_like(y), ratio)

    def likelihood_constant(self, y: Floats, weights: Weights) -> float:
        return -total(np.log(y), weights.all)

    def log_likelihood(self, deviance: float, constant: float, rows: float, weight: float) -> float | None:
        # R's convention: the shape is taken from the deviance, and weights multiply the log densities.
        shape = np.divide(weight, deviance)
        return constant + weight * (shape * (np.log(shape) - 1) - special.gammaln(shape) - 0.5)


@dataclass(frozen=True)
class Tweedie(Family):
    power: float = 1.5

    name = "tweedie"
    links = ("log",)
    estimates_dispersion = True

    @property
    def _detail(self) -> str:
        return f", power {self.power:g}"

    def terms(self, y: Array, eta: Array) -> Terms:
        xp = namespace_of(eta)
        low, high = 1 - self.power, 2 - self.power
        pull, information = y * xp.exp(xp.minimum(low * eta, EXP_LIMIT)), xp.exp(high * eta)
        deviance = 2 * (y**high / (low * high) - pull / low + information / high)
        return Terms(deviance, pull - information, information, high * information - low * pull)

    def log_likelihood(self, deviance: float, constant: float, rows: float, weight: float) -> None:
        return None


@dataclass(frozen=True)
class NegativeBinomial(Family):
    """The variance is mean + mean**2 / theta."""

    theta: float = 1.0

    name = "negative_binomial"
    links = ("log",)

    @property
    def _detail(self) -> str:
        return f", theta {self.theta:.4g}"

    def terms(self, y: Array, eta: Array) -> Terms:
        xp = namespace_of(eta)
        theta = self.theta
        mean = xp.exp(xp.minimum(eta, EXP_LIMIT))
        damping = theta / (theta + mean)
        spread = xp.log1p(y / theta) - xp.log1p(mean / theta) - xp.maximum(eta - EXP_LIMIT, 0)
        deviance = 2 * (y * (xp.log(xp.maximum(y, _TINY)) - eta) - (y + theta) * spread)
        information = mean * damping
        return Terms(deviance, (y - mean) * damping, information, information * damping * (1 + y / theta))

    def likelihood_constant(self, y: Floats, weights: Weights) -> float:
        theta = self.theta

        def saturated(k: Floats) -> Floats:
            choices = -np.log(k + theta) - special.betaln(k + 1, theta)
            return choices + special.xlogy(k, k / (k + theta)) - theta * np.log1p(k / theta)

        return total(by_count(saturated, y), weights.all)

    def theta_terms(self, y: Floats, eta: Floats, score: Floats) -> tuple[Floats, Floats, Floats]:
        """In log(theta): the first derivative, minus the second, and the derivative of the score."""
        theta = self.theta
        mean = np.exp(np.minimum(eta, EXP_LIMIT))
        both = theta + mean
        first = by_count(lambda k: special.digamma(k + theta) - special.digamma(theta), y)
        second = by_count(lambda k: special.zeta(2, k + theta) - special.zeta(2, theta), y)
        slope = theta * (first - np.log1p(mean / theta)) - score
        bend = -(theta**2) * second - theta * (mean + score) / both - slope
        return slope, bend, score * mean / both


FAMILIES: dict[str, type[Family]] = {
    family.name: family for family in (Gaussian, Binomial, Poisson, Gamma, Tweedie, NegativeBinomial)
}


def family_from_record(record: dict[str, Any]) -> Family:
    options: dict[str, Any] = {
        name: value if name == "link_name" else float(value) for name, value in record["family_options"].items()
    }
    family = FAMILIES[record["family"]](**options)
    if family.link_name not in family.links:
        raise ValueError("unknown link")
    return family
