"""Links, in forms that stay finite far into the tails."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from steelyard.contracts.arrays import Floats
from steelyard.contracts.devices import Array, namespace_of, special_function

# exp() of this is still a normal float.
EXP_LIMIT = 700.0


@dataclass(frozen=True)
class Link:
    name: str
    forward: Callable[[Any], Any]
    inverse: Callable[[Floats], Floats]
    unitless: bool = True
    """Whether a change of one in the linear predictor means the same whatever the outcome's units."""


LINKS = {
    link.name: link
    for link in (
        Link("identity", lambda mean: mean, lambda eta: eta, unitless=False),
        Link("inverse", lambda mean: 1 / mean, lambda eta: 1 / eta, unitless=False),
        Link("log", np.log, np.exp),
        Link("logit", special.logit, special.expit),
        Link("probit", special.ndtri, special.ndtr),
        Link("cloglog", lambda mean: np.log(-np.log1p(-mean)), lambda eta: -np.expm1(-np.exp(eta))),
    )
}


@dataclass(frozen=True, eq=False)
class Tail:
    """For one of a binary outcome's two values: its log probability, and that log's derivatives."""

    log: Floats
    slope: Floats
    """The size of the first derivative."""
    bend: Floats
    """Minus the second."""


def probit_tails(eta: Array) -> tuple[Tail, Tail]:
    xp = namespace_of(eta)

    def tail(z: Array) -> Tail:
        slope = math.sqrt(2 / math.pi) / special_function(special.erfcx, -z / math.sqrt(2))
        return Tail(special_function(special.log_ndtr, z), slope, xp.clip(slope * (slope + z), 0.0, 1.0))

    return tail(eta), tail(-eta)


def cloglog_tails(eta: Array) -> tuple[Tail, Tail]:
    xp = namespace_of(eta)
    hazard = xp.exp(xp.clip(eta, -EXP_LIMIT, EXP_LIMIT))
    slope = hazard / xp.expm1(hazard)
    log = xp.log(-xp.expm1(-hazard)) + xp.minimum(eta + EXP_LIMIT, 0)
    return Tail(log, slope, xp.maximum(slope * (slope + hazard - 1), 0)), Tail(-hazard, hazard, hazard)
