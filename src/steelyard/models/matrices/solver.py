"""What the two ways of fitting factors have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from steelyard.contracts.plan import Plan
from steelyard.models.matrices.entries import Entries
from steelyard.models.matrices.factors import Factors


@dataclass(frozen=True)
class Aim:
    """Half the sum of squared errors, plus the penalty times the nuclear norm, at no more than this rank."""

    rank: int = 0
    penalty: float = 1.0
    centre: float = 0.0
    variances: tuple[float, float] = (0.0, 0.0)
    """Of the rows' and the columns' biases, by which each is shrunk. Zero leaves them as they are."""
    noise: float = 0.0
    """The mean squared error on new entries, if known. That on the fitted ones would shrink the biases too little."""
    threshold: float = np.inf
    """Beyond this an error counts by its size, and not by its square."""
    emphasis: float = 0.0
    """For implicit feedback. Every cell is then zero with a weight of one, but an entry is one with a weight of
    one plus this times its value."""


@dataclass(frozen=True)
class Effort:
    used: int
    """How many purposes of entry."""
    tolerance: float
    """It ends once a step gains no more than this share of the loss."""
    steps: int
    """At most, in sweeps of alternating least squares or their like."""
    start: float = 0.0
    """A larger penalty, from which to come down."""


class Solver(ABC):
    def __init__(self, entries: Entries, key: np.uint64) -> None:
        self.entries, self.key = entries, key
        self.converged = True

    @abstractmethod
    def solve(self, start: Factors, aim: Aim, effort: Effort) -> Plan[Factors]:
        """From balanced factors of any rank to balanced ones of the aim's."""
