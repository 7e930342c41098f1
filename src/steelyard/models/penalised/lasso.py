"""`sy.Lasso`: its options, checked."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import ClassVar

import numpy as np

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.source import Source
from steelyard.design.rows import Roles
from steelyard.models.contract import Capabilities
from steelyard.models.glm.families import NegativeBinomial
from steelyard.models.glm.model import GLM, glm_options
from steelyard.models.penalised.choosing import Choosing, checked_penalty
from steelyard.models.penalised.fitter import Fitter
from steelyard.models.penalised.selection import CAPABILITIES, PathRecipe

# glmnet's: how far down a default path goes, with more rows than columns and with fewer.
_LEAST_SHARE, _LEAST_SHARE_IF_WIDE = 1e-4, 1e-2
_LEAST_MIX, _LEAST_TIMES_ROWS = 1e-3, 0.1
# A ridge's path keeps every coefficient of every step.
_MOST_KEPT, _LEAST_STEPS = 10_000_000, 10


@dataclass(frozen=True)
class Lasso(Choosing):
    """A generalised linear model with a lasso, ridge or elastic-net penalty, as glmnet defines it.

    It minimises deviance / (2 n) + penalty * sum(mix |b s| + (1 - mix) (b s)^2 / 2), where s is each column's standard
    deviation. All folds and penalties share each pass, and least squares takes just one. See Friedman, Hastie and
    Tibshirani (2010).

    Args:
        formula, family, link, offset, exposure, power, theta: As for `sy.GLM`.
        penalty: One to use, or several to choose among. By default, `steps` of them.
        mix: 1 for the lasso, 0 for ridge regression, and between for the elastic net.
        rule: How to choose: "min" or "1se" by cross-validation; or "aic", "bic" or "cp".
        folds: How many. Rows of one `cluster=` stay together.
        split: "random", "group:COLUMN", or "time:COLUMN" to train only on what came earlier.
        nested: Also find the error of the whole procedure, choice included.
        unpenalised: Terms that stay in the model, unshrunk.
        standardize: Whether s is used.
        frequencies: Whether to see how often each term is kept on random halves of the data.

    >>> import steelyard as sy
    >>> fit = sy.fit(sy.Lasso("y ~ .", penalty=0.2), sy.simulate("linear", rows=5000, columns=8))
    >>> fit.statistics["nonzero"] < 8
    True
    """

    _: KW_ONLY
    penalty: float | Sequence[float] | None = None
    mix: float = 1.0
    family: str = "gaussian"
    link: str | None = None
    offset: str | None = None
    exposure: str | None = None
    power: float | None = None
    theta: float | None = None
    standardize: bool = True
    frequencies: bool = True

    capabilities: ClassVar[Capabilities] = CAPABILITIES

    def __post_init__(self) -> None:
        self._glm()
        if not isinstance(self.mix, Real) or not 0 <= self.mix <= 1:
            raise SteelyardError(f"mix must lie between 0 (ridge) and 1 (lasso), not {quoted(self.mix)}.")
        object.__setattr__(self, "penalty", checked_penalty(self.penalty))
        super().__post_init__()

    @property
    def kind(self) -> str:
        return "lasso" if self.mix == 1 else f"elastic net (mix {self.mix:g})" if self.mix else "ridge"

    @property
    def given(self) -> float | Sequence[float] | None:
        return self.penalty

    @property
    def shrinking(self) -> tuple[float, bool]:
        return self.mix, self.standardize

    @property
    def wants_frequencies(self) -> bool:
        return self.frequencies and self.mix > 0

    def ladder(self, fitter: Fitter, downhill: Floats) -> Floats:
        everything = np.ones(fitter.dealt.folds.cells, bool)
        l1 = replace(fitter.shrinkage, mix=max(self.mix, _LEAST_MIX)).net(everything).l1
        steepest = np.max(np.abs(downhill[l1 > 0]) / l1[l1 > 0], initial=0.0)
        if not steepest > 0:
            outcome = fitter.dealt.encoder.outcome.name
            raise SteelyardError(f"Nothing is left to fit: {quoted(outcome)} or every term is constant.")
        wide, steps = fitter.cells.census.rows < np.isfinite(fitter.shrinkage.factors).sum(), self.steps
        least = _LEAST_SHARE_IF_WIDE if wide else _LEAST_SHARE
        if fitter.layout.sparse:
            # Words are not standardised. One that occurs once enters at about the inverse of the rows.
            unit = np.sqrt(fitter.scale) if fitter.family.is_linear else 1.0
            least = min(_LEAST_TIMES_ROWS * unit / fitter.cells.census.rows / steepest, _LEAST_SHARE_IF_WIDE)
            steps = steps if self.mix else min(steps, max(_MOST_KEPT // len(l1), _LEAST_STEPS))
        # A hair above, so that rounding lets no coefficient into the first fit.
        return steepest * (1 + 1e-9) * np.geomspace(1, least, steps)

    def _glm(self) -> GLM:
        return GLM(self.formula, **glm_options(self))

    def recipe(self, source: Source, roles: Roles) -> PathRecipe:
        recipe = self._glm().parsed(source, self._roles(source, roles), self)
        if isinstance(recipe.family, NegativeBinomial) and self.theta is None:
            raise SteelyardError("A penalised negative binomial needs theta=. sy.GLM can estimate one.")
        if recipe.family.link_name == "inverse":
            raise SteelyardError("A penalised model cannot use the inverse link. Use the log link.")
        return PathRecipe(**vars(recipe), choosing=self)
