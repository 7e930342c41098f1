"""`sy.GLM`: its options, and the plan that fits it."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from steelyard.contracts.errors import SteelyardError, listed, quoted, require_choice
from steelyard.contracts.plan import Plan, Summary, summarise_as
from steelyard.contracts.source import Source, Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.basis import touched_by
from steelyard.design.rows import WEIGHT_ROLES, Roles, parse_roles
from steelyard.models.classes.multinomial import MultinomialRecipe
from steelyard.models.contract import INFERENCES, Capabilities, Curvature, Gatherer, Scores, Solution
from steelyard.models.glm.classes import Softmax
from steelyard.models.glm.evaluation import scores_of
from steelyard.models.glm.families import FAMILIES, Family, NegativeBinomial, Tweedie
from steelyard.models.glm.preparation import prepare
from steelyard.models.glm.recipe import GLMRecipe
from steelyard.models.glm.refit import Refit
from steelyard.models.glm.search import SEPARATED, Search
from steelyard.models.glm.statistics import dispersions, fit_statistics
from steelyard.models.glm.steps import MOST_THETA, Iterate
from steelyard.models.smooth.additive import Smoothed

_FAMILIES = {**FAMILIES, Softmax.name: Softmax}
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

    def recipe(self, source: Source, roles: Roles) -> "_Recipe | MultinomialRecipe":
        parsed = self.parsed(source, roles)
        if isinstance(parsed.family, Softmax):
            if any(variable.function in ("s", "rff") for variable in parsed.formula.variables):
                raise SteelyardError("A multinomial fit has no smooths. Use a spline such as bs(x, df=6).")
            return MultinomialRecipe(**vars(parsed))
        return _Recipe(
            **vars(parsed), estimates_theta=isinstance(parsed.family, NegativeBinomial) and self.theta is None
        )


@dataclass(frozen=True)
class _Recipe(GLMRecipe):
    estimates_theta: bool

    def plan(self, table: Table, gatherer: Gatherer, workspace: Workspace, seed: int) -> Plan[Solution]:
        prepared = yield from prepare(table, self.formula, self.family, self.roles, gatherer, workspace)
        smooth = any(variable.costs for variable in prepared.encoder.design.columns.variables)
        search = (Smoothed if smooth else Search)(prepared, self.family, gatherer, self.estimates_theta)
        final = yield from search.run(prepared.sample)
        null_deviance = yield from search.null.finish(search.encoder.view, final.state.family)
        return search.finished(self._solution(search, final, null_deviance))

    def _solution(self, search: Search, final: Iterate, null_deviance: float) -> Solution:
        encoder, census, state = search.encoder, search.census, final.moved(1.0)
        spent = search.freedom(final)
        rank = int(search.active.sum()) - final.factors.rank + spent
        dispersion, cautious = dispersions(final, census, spent, self.roles)

        def revisit(summary: Callable[[], Summary[Scores]], label: str) -> Plan[Any]:
            at = final.state
            return summarise_as(
                encoder.view, lambda rows: scores_of(rows, at.terms(rows)[1], at.family), summary, label
            )

        separated = np.flatnonzero(touched_by(search.basis, final.factors.null_space())).tolist()
        withheld = dict.fromkeys(separated, SEPARATED)
        return Solution(
            title=f"{state.family.title}: {self.shown}",
            predictor=self.predictor(encoder, state, census.occupied, cautious),
            coefficients=search.coefficients,
            estimates=state.coefficients,
            basis=search.basis,
            curvature=Curvature(final.factors, search.basis),
            withheld=withheld | search.left_out,
            rows=census.rows - final.evaluation.set_aside[0],
            rank=spent,
            dispersion=dispersion,
            cautious_dispersion=cautious,
            statistics=fit_statistics(final, census, rank, null_deviance, self.roles)
            | {"dispersion": 1.0 if dispersion is None else dispersion},
            rows_used=census.stored_rows,
            dropped=dict(census.dropped),
            gathered=final.evaluation.rider,
            revisit=revisit,
            refit=None if state.boundary else Refit(encoder, state, search.active, final.factors.inverse),
            notes=self._notes(search, state.family),
        )

    def _notes(self, search: Search, family: Family) -> list[str]:
        notes = self.notes(search.encoder, search.coefficients)
        if self.estimates_theta and isinstance(family, NegativeBinomial) and family.theta > 0.99 * MOST_THETA:
            notes.append("The counts vary no more than Poisson counts do, so theta is at its upper limit.")
        return notes
