"""`sy.SVM`: the squared hinge under a ridge."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar

import numpy as np

from steelyard.contracts.arrays import Floats
from steelyard.contracts.source import Source
from steelyard.design.rows import Roles
from steelyard.models.contract import Capabilities
from steelyard.models.glm.classes import Hinge
from steelyard.models.penalised.choosing import Choosing, checked_penalty
from steelyard.models.penalised.fitter import Fitter
from steelyard.models.penalised.selection import CAPABILITIES, PathRecipe

_LARGEST, _LEAST_TIMES_ROWS = 10.0, 0.1


@dataclass(frozen=True)
class SVM(Choosing):
    """A linear support vector machine. With more than two classes, each is set against the rest.

    It minimises mean(max(0, 1 - y f)^2) / 2 + penalty * sum((b s)^2) / 2, where y is 1 or -1, and s is each column's
    standard deviation. scikit-learn's C is 1 / (2 n penalty). With `rff()` in its formula it is a kernel machine.

    Args:
        formula: The outcome is the class.
        penalty: One to use, or several to choose among. By default, `steps` of them, by cross-validation.
        rule, folds, split, nested, unpenalised, standardize: As for `sy.Lasso`.

    >>> import steelyard as sy
    >>> data = sy.simulate("logistic", rows=5000, columns=2)
    >>> sy.fit(sy.SVM("y ~ ."), data).predict({"x1": [0.0], "x2": [1.0]}).columns
    ['prediction', 'score[0]', 'score[1]']
    """

    _: KW_ONLY
    penalty: float | Sequence[float] | None = None
    folds: int = 5
    steps: int = 12
    standardize: bool = True

    rules = ("min", "1se")
    capabilities: ClassVar[Capabilities] = replace(CAPABILITIES, weights=("frequency_weights", "sampling_weights"))

    def __post_init__(self) -> None:
        object.__setattr__(self, "penalty", checked_penalty(self.penalty))
        super().__post_init__()

    @property
    def kind(self) -> str:
        return "squared hinge"

    @property
    def given(self) -> float | Sequence[float] | None:
        return self.penalty

    @property
    def shrinking(self) -> tuple[float, bool]:
        return 0.0, self.standardize

    def ladder(self, fitter: Fitter, downhill: Floats) -> Floats:
        return np.geomspace(_LARGEST, _LEAST_TIMES_ROWS / fitter.cells.census.rows, self.steps)

    def recipe(self, source: Source, roles: Roles) -> PathRecipe:
        return PathRecipe.parse(self, Hinge(), source, self._roles(source, roles), choosing=self)
