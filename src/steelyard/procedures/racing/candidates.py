"""What races: models, from the simplest to the most complex."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from steelyard.contracts.errors import SteelyardError, quoted, require_choice
from steelyard.design.rows import Roles
from steelyard.models.classes.generative import LDA, NaiveBayes
from steelyard.models.contract import Model, Recipe
from steelyard.models.glm.model import GLM
from steelyard.models.learners.learner import NAMES, Learner
from steelyard.models.penalised.choosing import Choosing
from steelyard.models.smooth.loess import Loess
from steelyard.models.statistics.estimators import is_estimator
from steelyard.sources.opened import Opened
from steelyard.sources.spool import frame_table

MOST_CANDIDATES = 1000
BASELINE, STACK = "baseline", "stack"
OWN_RUNGS = ("naive-bayes", "linear", "lasso", "additive")
CHOICES = (BASELINE, *OWN_RUNGS, *NAMES, STACK)
LADDER = (
    *(BASELINE, *OWN_RUNGS),
    *("tree", "leaves", "neighbours", "kernel-svm", "forest", "estimator", "boosting", "neural-network", STACK),
)


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    rung: str
    model: Model | None
    """None for the baseline and the stack, and for one that cannot run."""
    columns: tuple[str, ...] = ()
    """Those that its formula sees."""
    terms: int = 0
    note: str | None = None
    tunable: bool = False
    """Whether it is boosting whose options the user has left to us."""

    @property
    def rank(self) -> tuple[int, int]:
        """Of two formulas on one rung, the shorter is the simpler."""
        return LADDER.index(self.rung), self.terms


def recipe_of(candidate: Candidate, roles: Roles) -> Recipe:
    """Of the verb's roles, a model gets only the weights. One that cross-validates is told the split by itself."""
    assert candidate.model
    weights = {role: roles[role] for role in ("sampling_weights",) if role in roles}
    if weights.keys() - set(candidate.model.capabilities.weights):
        raise SteelyardError(f"{type(candidate.model).__name__} does not take sampling_weights=.")
    return candidate.model.recipe(Opened(frame_table(pl.DataFrame()), "the data", candidate.columns), weights)


def entered(name: str, model: Model, columns: Sequence[str], hidden: Sequence[str], roles: Roles) -> Candidate:
    """`.` leaves out the columns that the split goes by, unless the model names one of them."""
    candidate = Candidate(name, "linear", model, tuple(one for one in columns if one not in hidden))
    try:
        recipe: Any = recipe_of(candidate, roles)
    except SteelyardError:
        recipe = recipe_of(candidate := replace(candidate, columns=tuple(columns)), roles)
    if isinstance(model, Learner):
        return replace(candidate, rung=model.name if model.name in NAMES else "estimator")
    curved = isinstance(model, Loess) or any(variable.curve for variable in recipe.formula.variables)
    rung = (
        "naive-bayes" if isinstance(model, NaiveBayes | LDA) else "lasso" if isinstance(model, Choosing) else "linear"
    )
    return replace(
        candidate, rung="additive" if curved else rung, terms=len(recipe.formula.terms) + len(recipe.formula.bulk)
    )


def by_name(models: object) -> dict[str, Any] | None:
    """Each is a rung's name, a formula, a model or an estimator."""
    if models is None:
        return None
    named = isinstance(models, Mapping)
    given = list(models.values()) if isinstance(models, Mapping) else models
    given = list(given) if isinstance(given, list | tuple) else [given]
    if not 0 < len(given) <= MOST_CANDIDATES:
        raise SteelyardError(f"models= takes from 1 to {MOST_CANDIDATES:,} candidates, not {len(given):,}.")
    found: dict[str, Any] = {}
    for place, one in enumerate(given):
        if isinstance(one, str) and "~" not in one:
            one = one.lower().replace("_", "-").replace(" ", "-").replace("neighbors", "neighbours")
            require_choice("model", one, CHOICES)
        elif isinstance(one, type) or not (isinstance(one, str | Model) or is_estimator(one)):
            raise SteelyardError(f"A candidate is a name, a formula, a model or an estimator, not {quoted(repr(one))}.")
        own = one if isinstance(one, str) else one.name if isinstance(one, Learner) else type(one).__name__
        own = one.formula if isinstance(one, GLM) else own
        name = base = str(list(models)[place]) if named and isinstance(models, Mapping) else " ".join(own.split())
        for number in range(2, len(given) + 3):
            if name not in found and (name not in (BASELINE, STACK) or (isinstance(one, str) and one == name)):
                break
            name = f"{base} {number}"
        found[name] = one
    return found
