"""The options of any model that chooses from a path."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, require_choice, require_whole
from steelyard.contracts.source import Source
from steelyard.design.folds import split_roles
from steelyard.design.rows import Roles, parse_roles
from steelyard.models.penalised.fitter import Fitter

MOST_STEPS, MOST_FOLDS = 1000, 100


@dataclass(frozen=True)
class Choosing(ABC):
    formula: str
    _: KW_ONLY
    rule: str = "min"
    folds: int = 10
    split: str = "random"
    nested: bool = False
    steps: int = 100
    unpenalised: str | Sequence[str] = ()

    rules: ClassVar[tuple[str, ...]] = ("min", "1se", "aic", "bic", "cp")
    axis: ClassVar[str] = "penalty"
    """What says where on the path a model is."""

    def __post_init__(self) -> None:
        require_choice("rule", self.rule, self.rules)
        object.__setattr__(self, "folds", require_whole("folds", self.folds, 2, MOST_FOLDS))
        object.__setattr__(self, "steps", require_whole("steps", self.steps, 2, MOST_STEPS))
        if not self.chooses and self.rule != self.rules[0]:
            raise SteelyardError("rule= chooses among penalties, but just one is given.")
        if self.nested and not self.cross_validates:
            raise SteelyardError("nested= goes with a model that is chosen by cross-validation.")
        if not all(isinstance(term, str) for term in self.free_terms):
            raise SteelyardError("unpenalised= takes a term, or a list of them.")
        split_roles(self.split)

    @property
    @abstractmethod
    def kind(self) -> str:
        """For the title."""

    @property
    def given(self) -> float | Sequence[float] | None:
        """The penalties, if the user named any."""
        return None

    @property
    def shrinking(self) -> tuple[float, bool]:
        """The lasso's share of the penalty, and whether columns are standardised."""
        return 1.0, True

    @property
    def wants_frequencies(self) -> bool:
        return False

    @abstractmethod
    def ladder(self, fitter: Fitter, downhill: Floats) -> Floats:
        """The places on the path, given the gradient at its start."""

    def fitter(self, usual: type[Fitter]) -> type[Fitter]:
        return usual

    @property
    def chooses(self) -> bool:
        return not isinstance(self.given, float)

    @property
    def cross_validates(self) -> bool:
        return self.chooses and self.rule in ("min", "1se")

    @property
    def free_terms(self) -> Sequence[str]:
        return self.unpenalised if isinstance(self.unpenalised, list | tuple) else [self.unpenalised]  # type: ignore[list-item]

    def _roles(self, source: Source, roles: Roles) -> Roles:
        own = parse_roles(split_roles(self.split), source)
        if "cluster" in own and "cluster" in roles:
            raise SteelyardError("Give cluster= or split='group:...', not both: they mean the same.")
        given = {**roles, **own}.keys()
        if {"cluster", "time"} <= given:
            raise SteelyardError("Folds go by time or by cluster, not both. Leave out cluster=.")
        if self.chooses and not self.cross_validates and given & {"cluster", "time", "sampling_weights"}:
            raise SteelyardError(
                f"rule={self.rule!r} needs all the rows, independent and without sampling weights. Use another rule."
            )
        return {**roles, **own}


def checked_penalty(penalty: object) -> float | tuple[float, ...] | None:
    if penalty is None:
        return None
    given: list[Any] = list(penalty) if isinstance(penalty, list | tuple | np.ndarray) else [penalty]
    if not 0 < len(given) <= MOST_STEPS or not all(isinstance(one, Real) and 0 < float(one) < 1e300 for one in given):
        raise SteelyardError(
            f"penalty must be a number above zero, or a list of up to {MOST_STEPS:,}. For none, use sy.GLM."
        )
    return tuple(map(float, given)) if len(set(given)) > 1 else float(given[0])
