"""`sy.Lasso`: its options, checked."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import ClassVar

import numpy as np

from steelyard.contracts.errors import SteelyardError, quoted, require_choice, require_whole
from steelyard.contracts.plan import Plan
from steelyard.contracts.source import Source, Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.folds import Folds
from steelyard.design.rows import WEIGHT_ROLES, Roles, parse_roles
from steelyard.models.contract import Capabilities, Fitted, Gatherer
from steelyard.models.glm.families import NegativeBinomial
from steelyard.models.glm.model import GLM
from steelyard.models.glm.recipe import GLMRecipe
from steelyard.models.penalised.selection import Selection

RULES = ("min", "1se", "aic", "bic", "cp")
MOST_PENALTIES, MOST_FOLDS = 1000, 100


@dataclass(frozen=True)
class Lasso:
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

    formula: str
    _: KW_ONLY
    penalty: float | Sequence[float] | None = None
    mix: float = 1.0
    family: str = "gaussian"
    link: str | None = None
    offset: str | None = None
    exposure: str | None = None
    power: float | None = None
    theta: float | None = None
    rule: str = "min"
    folds: int = 10
    split: str = "random"
    nested: bool = False
    steps: int = 100
    unpenalised: str | Sequence[str] = ()
    standardize: bool = True
    frequencies: bool = True

    capabilities: ClassVar[Capabilities] = Capabilities(
        ("auto", "none"), WEIGHT_ROLES, clusters=True, intervals=False, plots=("path", "error", "coefficients")
    )

    def __post_init__(self) -> None:
        self._glm()
        require_choice("rule", self.rule, RULES)
        object.__setattr__(self, "folds", require_whole("folds", self.folds, 2, MOST_FOLDS))
        object.__setattr__(self, "steps", require_whole("steps", self.steps, 2, MOST_PENALTIES))
        if not isinstance(self.mix, Real) or not 0 <= self.mix <= 1:
            raise SteelyardError(f"mix must lie between 0 (ridge) and 1 (lasso), not {quoted(self.mix)}.")
        if self.penalty is not None:
            given = list(self.penalty) if isinstance(self.penalty, list | tuple | np.ndarray) else [self.penalty]
            if not 0 < len(given) <= MOST_PENALTIES or not all(isinstance(p, Real) and 0 < p < 1e300 for p in given):
                raise SteelyardError(
                    f"penalty must be a number above zero, or a list of up to {MOST_PENALTIES:,}. For none, use sy.GLM."
                )
            object.__setattr__(self, "penalty", tuple(map(float, given)) if len(set(given)) > 1 else float(given[0]))
        if not self.chooses and self.rule != RULES[0]:
            raise SteelyardError("rule= chooses among penalties, but just one is given.")
        if self.nested and not self.cross_validates:
            raise SteelyardError("nested= goes with a penalty that is chosen by cross-validation.")
        if not all(isinstance(term, str) for term in self.free_terms):
            raise SteelyardError("unpenalised= takes a term, or a list of them.")
        self._split_roles()

    @property
    def kind(self) -> str:
        return "lasso" if self.mix == 1 else f"elastic net (mix {self.mix:g})" if self.mix else "ridge"

    @property
    def chooses(self) -> bool:
        return not isinstance(self.penalty, float)

    @property
    def cross_validates(self) -> bool:
        return self.chooses and self.rule in ("min", "1se")

    @property
    def free_terms(self) -> Sequence[str]:
        return self.unpenalised if isinstance(self.unpenalised, list | tuple) else [self.unpenalised]  # type: ignore[list-item]

    def _glm(self) -> GLM:
        options = {name: getattr(self, name) for name in ("family", "link", "offset", "exposure", "power", "theta")}
        return GLM(self.formula, **options)

    def _split_roles(self) -> dict[str, str]:
        kind, _, column = str(self.split).partition(":")
        if self.split != "random" and (kind not in ("group", "time") or not column):
            raise SteelyardError(f"split must be 'random', 'group:COLUMN' or 'time:COLUMN', not {quoted(self.split)}.")
        return {"cluster" if kind == "group" else "time": column} if column else {}

    def recipe(self, source: Source, roles: Roles) -> "_Recipe":
        own = parse_roles(self._split_roles(), source)
        if "cluster" in own and "cluster" in roles:
            raise SteelyardError("Give cluster= or split='group:...', not both: they mean the same.")
        given = {**roles, **own}.keys()
        if {"cluster", "time"} <= given:
            raise SteelyardError("Folds go by time or by cluster, not both. Leave out cluster=.")
        if self.chooses and not self.cross_validates and given & {"cluster", "time", "sampling_weights"}:
            raise SteelyardError(
                f"rule={self.rule!r} needs all the rows, independent and without sampling weights. Use another rule."
            )
        recipe = self._glm().parsed(source, {**roles, **own}, self)
        if () not in recipe.formula.terms:
            raise SteelyardError("A penalised model needs its intercept. Remove the - 1 or + 0.")
        if isinstance(recipe.family, NegativeBinomial) and self.theta is None:
            raise SteelyardError("A penalised negative binomial needs theta=. sy.GLM can estimate one.")
        if recipe.family.link_name == "inverse":
            raise SteelyardError("A penalised model cannot use the inverse link. Use the log link.")
        return _Recipe(**vars(recipe), model=self)


@dataclass(frozen=True)
class _Recipe(GLMRecipe):
    model: Lasso

    def plan(self, table: Table, gatherer: Gatherer, workspace: Workspace, seed: int) -> Plan[Fitted]:
        return Selection(self.model, self, table, Folds(self.model.folds, self.roles, table.schema, seed)).plan()
