"""The candidates that have names, each with the formula put in the form that suits it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import polars as pl

from steelyard.contracts.errors import SteelyardError, listed
from steelyard.contracts.source import Schema
from steelyard.design.formula import Formula
from steelyard.design.program import Program
from steelyard.design.rows import Roles
from steelyard.design.spelling import spelled, spelled_term
from steelyard.design.survey import check_meant_as_factor
from steelyard.design.variables import Variable, as_labels
from steelyard.models.classes.generative import NaiveBayes
from steelyard.models.contract import Model
from steelyard.models.glm.classes import ClassLoss
from steelyard.models.glm.families import Binomial
from steelyard.models.glm.model import GLM
from steelyard.models.learners.boosting import DEFAULTS
from steelyard.models.learners.learner import Learner
from steelyard.models.penalised.lasso import Lasso
from steelyard.models.target import Target
from steelyard.procedures.racing.candidates import BASELINE, STACK, Candidate, entered, recipe_of

_MOST_LEVELS, _MOST_PLAIN_LEVELS, _MOST_WIDTH, _ROWS_A_COLUMN = 200, 30, 1500, 3
_LEAST_DISTINCT, _MOST_SMOOTHS = 10, 25
_ROWS_A_SECOND, _BOLDER = 10_000, 2
BOOSTINGS: dict[str, dict[str, Any]] = {
    "": {},
    " (shallow)": {"num_leaves": 6, "learning_rate": 0.125, "feature_fraction": 0.6},
    " (deep)": {"num_leaves": 127, "min_data_in_leaf": 50},
}


@dataclass(frozen=True)
class _Term:
    """A variable, and what the training rows show of it."""

    variable: Variable
    kind: str
    """number, factor, prose, unusable; or given, for one that the user has shaped."""
    distinct: int = 0
    gappy: bool = False

    @classmethod
    def of(cls, variable: Variable, frame: pl.DataFrame, schema: Schema) -> _Term:
        if variable.function or variable.expression.learned_calls:
            return cls(variable, "prose" if variable.hashed else "given", variable.width)
        if (name := variable.expression.bare_column) and schema[name].is_nested():
            return cls(variable, "unusable")
        value = variable.expression.compile(schema)
        labelled = variable.categorical or value.kind == "text"
        series = Program([as_labels(value) if labelled else value.as_number()], [variable.name])(frame)[0]
        present = series.drop_nulls() if labelled else series.filter(series.is_finite())
        distinct, kind = present.unique(), "factor" if labelled else "number"
        if value.kind == "text" and not variable.categorical and value.dtype != pl.Enum and len(distinct):
            check_meant_as_factor(variable.name, distinct)
            if (
                4 * len(distinct) > len(present)
                and (present.str.count_matches(" ", literal=True) > 1).sum() > len(present) / 2
            ):
                kind = "prose"
        gappy = len(present) < len(series)
        lone = kind == "factor" and len(distinct) > max(0.9 * len(present), _MOST_PLAIN_LEVELS)
        return cls(variable, "unusable" if lone or len(distinct) + gappy < 2 else kind, len(distinct), gappy)

    @property
    def inner(self) -> str:
        return spelled(self.variable.expression.tree)

    def plain(self) -> str:
        """With gaps filled."""
        if self.kind == "prose" and not self.variable.hashed:
            return f"""text({f"fill_null({self.inner}, '')" if self.gappy else self.inner}, binary=True)"""
        if self.gappy and self.kind == "number":
            return f"impute({self.inner})"
        if self.gappy and not self.variable.categorical:
            return f"fill_null({self.inner}, '(missing)')"
        return spelled_term(self.variable)

    def hashed(self) -> str:
        """A level that is rare or new then costs no prediction."""
        many = self.kind == "factor" and self.distinct > _MOST_PLAIN_LEVELS
        return f"hash({self.inner if self.variable.categorical else self.plain()})" if many else self.plain()

    def learned(self) -> str:
        """As a learner takes it."""
        if self.variable.curve:
            return " + ".join(f"I({spelled(part)})" for part in self.variable.expression.parts)
        return self.plain() if self.kind == "prose" else spelled_term(self.variable)


@dataclass(frozen=True, eq=False)
class Ladder:
    text: str
    formula: Formula
    target: Target
    sample: pl.DataFrame
    """Of the training rows."""
    rows: int
    schema: Schema
    strengths: Mapping[str, float]
    """Of each column alone."""
    split: str
    roles: Roles
    columns: Sequence[str]
    hidden: Sequence[str]
    seconds: float
    """The time limit."""

    @cached_property
    def _terms(self) -> list[_Term]:
        return [_Term.of(variable, self.sample, self.schema) for variable in self.formula.variables]

    @property
    def prose(self) -> set[str]:
        return {name for term in self._terms if term.kind == "prose" for name in term.variable.expression.columns}

    @property
    def notes(self) -> list[str]:
        unusable = [term.variable.name for term in self._terms if term.kind == "unusable"]
        note = f"The named models leave out {listed(unusable)}: each is constant, an id or a list."
        return [note] * bool(unusable)

    @property
    def usual(self) -> list[str]:
        """Naive Bayes stands in for the linear model where there are words."""
        first = "naive-bayes" if self.prose and self.target.kind != "number" else "linear"
        return [first, "lasso", *["additive"] * bool(self._smoothed), "boosting", STACK]

    @cached_property
    def family(self) -> dict[str, Any]:
        family, roles = self.target.family, {role: one.text for role, one in self.target.roles.items()}
        return {"family": family.name, **roles, **({"power": family.power} if hasattr(family, "power") else {})}

    @property
    def constant(self) -> GLM:
        return GLM(f"{self.formula.outcome.text} ~ 1", **self.family)

    def _written(self, spell: Callable[[_Term], str | None], crossing: bool = True, gaps: bool = True) -> str:
        """A term is left out if `spell` gives None for any of its variables."""
        own = [None if term.kind == "unusable" else spell(term) for term in self._terms]
        same = own == [spelled_term(term.variable) for term in self._terms]
        if (
            same
            and not self.hidden
            and () in self.formula.terms
            and (crossing or max(map(len, self.formula.terms)) < 2)
        ):
            return self.text
        crossed = [[own[at] and self._terms[at].plain() for at in term] for term in self.formula.terms if term[1:]]
        alone = [own[at] for at in range(len(own)) if (at,) in self.formula.terms or not crossing]
        terms = [*alone, *(":".join(map(str, term)) for term in crossed if crossing and all(term))]
        marked = (term for term, text in zip(self._terms, own, strict=True) if gaps and text and term.gappy)
        terms += [f"is_null({term.inner})" for term in marked if term.kind == "number"]
        if not any(terms):
            raise SteelyardError("none of the terms suits it")
        return f"{self.formula.outcome.text} ~ {' + '.join(filter(None, terms))}"

    @staticmethod
    def _unpenalised(term: _Term) -> str | None:
        return (
            None if term.kind == "prose" or (term.kind == "factor" and term.distinct > _MOST_LEVELS) else term.plain()
        )

    @cached_property
    def _smoothed(self) -> set[str]:
        """Of many numbers, those that say most alone."""
        numbers = [term for term in self._terms if term.kind == "number" and term.distinct >= _LEAST_DISTINCT]
        numbers.sort(
            key=lambda term: -max(self.strengths.get(name, 0) for name in ["", *term.variable.expression.columns])
        )
        return {term.variable.name for term in numbers[:_MOST_SMOOTHS]}

    def _smooth(self, term: _Term) -> str | None:
        if term.variable.name not in self._smoothed:
            return self._unpenalised(term)
        if self.target.kind == "classes":
            return f"bs({term.plain()}, df=5)"
        return f"s({term.plain()}{', k=10' * (len(self._smoothed) > 4)})"

    def _glm(self, spell: Callable[[_Term], str | None], more: int) -> GLM:
        width = more + sum(
            term.distinct if term.kind != "number" else 1
            for term in self._terms
            if spell(term) and term.kind != "unusable"
        )
        if width * self.target.family.outputs > min(_MOST_WIDTH, self.rows / _ROWS_A_COLUMN):
            raise SteelyardError("it would have too many columns for a model without a penalty")
        return GLM(self._written(spell), **self.family)

    def learner(self, learner: Any, **options: Any) -> Learner:
        formula = self._written(_Term.learned, crossing=False, gaps=False)
        return Learner(formula, learner, split=self.split, options=options, **self.family)

    def _model(self, rung: str) -> Model:
        if rung == "linear":
            return self._glm(self._unpenalised, 0)
        if rung == "additive":
            if not self._smoothed:
                raise SteelyardError("there is no number to smooth")
            return self._glm(self._smooth, 8 * len(self._smoothed))
        if rung == "lasso":
            formula = self._written(_Term.hashed)
            return Lasso(formula, split=self.split, folds=4, steps=25, frequencies=False, **self.family)
        if rung != "naive-bayes":
            return self.learner(rung)
        if self.target.kind == "number":
            raise SteelyardError("the outcome is not a label")
        return NaiveBayes(self._written(lambda term: None if term.variable.curve else term.hashed(), crossing=False))

    def _hurried(self, options: dict[str, Any]) -> dict[str, Any]:
        """Where time is short, fewer and bolder trees on more rows do better."""
        if self.rows * self.target.family.outputs < _ROWS_A_SECOND * self.seconds:
            return options
        return options | {"learning_rate": _BOLDER * (DEFAULTS | options)["learning_rate"]}

    def enter(self, name: str, model: Model) -> Candidate:
        candidate, own = entered(name, model, self.columns, self.hidden, self.roles), self.target.kind
        recipe: Any = recipe_of(candidate, self.roles)
        guesses = isinstance(model, Learner) and model.family is None
        if not guesses and isinstance(recipe.family, Binomial | ClassLoss) == (own == "number"):
            wanted = "a number" if own == "number" else "a label"
            raise SteelyardError(f"the outcome is {wanted}, which its family, {recipe.family.name}, does not suit")
        return candidate

    def candidates(self, name: str, rung: str) -> Iterator[Candidate]:
        if rung in (BASELINE, STACK):
            return
        try:
            if rung == "boosting":
                for more, own in BOOSTINGS.items():
                    yield replace(self.enter(name + more, self.learner(rung, **self._hurried(own))), tunable=True)
                return
            found = replace(self.enter(name, self._model(rung)), rung=rung)
        except SteelyardError as error:
            yield Candidate(name, rung, None, note=f"not tried: {error}")
            return
        omitted = [t.variable.name for t in self._terms if t.kind != "unusable" and not self._unpenalised(t)]
        omits = omitted and rung in ("linear", "additive")
        yield replace(found, note=f"without {listed(omitted)}, which would need a penalty") if omits else found
