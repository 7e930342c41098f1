"""`sy.GLM`: its options, and the plan that fits it."""

from dataclasses import KW_ONLY, dataclass, fields, replace
from numbers import Real
from typing import Any, ClassVar

from steelyard.contracts.errors import SteelyardError, listed, quoted, require_choice
from steelyard.contracts.plan import Plan
from steelyard.contracts.source import Source, Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.rows import WEIGHT_ROLES, Roles, parse_roles
from steelyard.models.classes.multinomial import MultinomialRecipe
from steelyard.models.contract import INFERENCES, Capabilities, Gatherer, Solution
from steelyard.models.glm.classes import Softmax
from steelyard.models.glm.families import FAMILIES, Family, NegativeBinomial, Tweedie
from steelyard.models.glm.preparation import prepare
from steelyard.models.glm.recipe import GLMRecipe
from steelyard.models.glm.search import Search
from steelyard.models.glm.solving import solved
from steelyard.models.smooth.additive import Smoothed
from steelyard.models.updating.squares import Updatable

_FAMILIES: dict[str, type[Family]] = {**FAMILIES, Softmax.name: Softmax}
_ALIASES = {"normal": "gaussian", "linear": "gaussian", "logistic": "binomial", "negbin": "negative_binomial"}
_ALIASES["negativebinomial"] = "negative_binomial"


@dataclass(frozen=True)
class GLM:
    """A generalised linear model, fitted by maximum likelihood: link(mean of y) = X b + offset.

    Least squares takes two passes over the data, and other families usually three or four. Memory depends on
    the number of coefficients, not rows. See McCullagh and Nelder (1989), *Generalized Linear Models*.

    Args:
        formula: Such as ``"claims ~ log(value) + C(age) * area"``. With ``s(x)`` it is an additive model.
        family: gaussian, binomial, poisson, gamma, tweedie, negative_binomial or multinomial.
        link: By default identity, logit, or log. Also probit and cloglog (binomial), log (gaussian)
            and inverse (gamma).
        offset: An expression that is added to the linear predictor.
        exposure: An expression whose logarithm is added to it.
        power: Tweedie's variance power, between 1 and 2. The default is 1.5.
        theta: The negative binomial's shape. By default it is estimated.

    >>> import steelyard as sy
    >>> fit = sy.fit(sy.GLM("y ~ x1", family="poisson"), sy.simulate("poisson", rows=5000, columns=1))
    >>> fit.table()["term"].to_list()
    ['Intercept', 'x1']
    """

    formula: str
    _: KW_ONLY
    family: str = "gaussian"
    link: str | None = None
    offset: str | None = None
    exposure: str | None = None
    power: float | None = None
    theta: float | None = None

    capabilities: ClassVar[Capabilities] = Capabilities(
        INFERENCES,
        WEIGHT_ROLES,
        clusters=True,
        devices=("cpu", "cuda"),
        terms=("s", "rff"),
        plots=("effects", "coefficients"),
    )

    def __post_init__(self) -> None:
        self._family()

    def _family(self) -> Family:
        name = str(self.family).lower().replace("-", "_").replace(" ", "_")
        name = _ALIASES.get(name, name)
        require_choice("family", name, _FAMILIES)
        kind = _FAMILIES[name]
        link = kind.links[0] if self.link is None else str(self.link).lower()
        if link not in kind.links:
            raise SteelyardError(f"The {name} family has no link {quoted(link)}. It has {listed(kind.links)}.")
        if self.exposure is not None and link not in ("log", "cloglog"):
            raise SteelyardError(f"exposure= needs a log or cloglog link, not {link}. Use offset=, or another family.")
        if self.offset is not None and link == "inverse":
            raise SteelyardError("offset= cannot be used with the inverse link. Use the log link.")
        family = kind(link)
        if self.power is not None:
            if not isinstance(family, Tweedie) or not isinstance(self.power, Real) or not 1 < self.power < 2:
                raise SteelyardError("power= goes with family='tweedie', between 1 (poisson) and 2 (gamma).")
            family = replace(family, power=float(self.power))
        if self.theta is not None:
            if (
                not isinstance(family, NegativeBinomial)
                or not isinstance(self.theta, Real)
                or not 0 < self.theta < 1e12
            ):
                raise SteelyardError("theta= goes with family='negative_binomial', and must be above zero.")
            family = replace(family, theta=float(self.theta))
        return family

    def parsed(self, source: Source, roles: Roles, model: Any = None) -> GLMRecipe:
        """`model` is one that has borrowed these options."""
        own = {"offset": self.offset, "exposure": self.exposure}
        return GLMRecipe.parse(model or self, self._family(), source, {**parse_roles(own, source), **roles})

    def recipe(self, source: Source, roles: Roles) -> _Recipe | MultinomialRecipe:
        parsed = self.parsed(source, roles)
        if isinstance(parsed.family, Softmax):
            if any(variable.function in ("s", "rff") for variable in parsed.formula.variables):
                raise SteelyardError("A multinomial fit has no smooths. Use a spline such as bs(x, df=6).")
            return MultinomialRecipe(**vars(parsed))
        return _Recipe(
            **vars(parsed), estimates_theta=isinstance(parsed.family, NegativeBinomial) and self.theta is None
        )


def glm_options(model: object) -> dict[str, Any]:
    """Those that another model has borrowed."""
    return {field.name: getattr(model, field.name) for field in fields(GLM)[1:] if hasattr(model, field.name)}


@dataclass(frozen=True)
class _Recipe(GLMRecipe):
    estimates_theta: bool

    def plan(self, table: Table, gatherer: Gatherer, workspace: Workspace, seed: int) -> Plan[Solution]:
        prepared = yield from prepare(self, table, gatherer, workspace)
        smooth = any(variable.costs for variable in prepared.encoder.design.columns.variables)
        kind = Smoothed if smooth else Updatable if self.family.is_linear else Search
        return (yield from solved(self, kind(prepared, self.family, gatherer, self.estimates_theta), prepared.sample))
