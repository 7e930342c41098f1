"""What every model of a formula and a family has in common, however it is then fitted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import polars as pl

from steelyard.contracts.arrays import Flags, Floats
from steelyard.contracts.errors import SteelyardError, listed, quoted
from steelyard.contracts.source import Intent, Schema, Source, Table
from steelyard.design.columns import Coefficients
from steelyard.design.design import Design
from steelyard.design.expression import Expression
from steelyard.design.formula import Formula, parse_formula
from steelyard.design.inputs import Inputs
from steelyard.design.rows import Encoder, Roles, columns_of
from steelyard.design.values import unit_note
from steelyard.design.variables import Variable
from steelyard.models.classes.predictor import ClassPredictor
from steelyard.models.contract import RESAMPLING, Capabilities
from steelyard.models.glm.classes import ClassLoss
from steelyard.models.glm.evaluation import State
from steelyard.models.glm.families import Binomial, Family
from steelyard.models.glm.predictor import PREDICTION_ROLES, GLMPredictor
from steelyard.models.target import Target

_SPARSE_TAKERS = "Its many columns need sy.Lasso, sy.SVM, sy.NaiveBayes or sy.Online."
_TAKERS = {
    "s": "Use sy.GLM, or a spline of fixed size such as bs(x, df=6).",
    "rff": "Its features need the penalty of sy.GLM, sy.Lasso or sy.SVM.",
    "text": _SPARSE_TAKERS,
    "hash": _SPARSE_TAKERS,
}


@dataclass(frozen=True)
class GLMRecipe:
    text: str
    formula: Formula
    family: Family
    roles: Roles
    capabilities: Capabilities

    @classmethod
    def parse(cls, model: Any, family: Family, source: Source, roles: Roles, **more: Any) -> Self:
        formula = parse_formula(
            model.formula, source.columns, source.label, columns_of(roles.values()), model.capabilities.wide
        )
        for variable in formula.variables:
            if variable.function in _TAKERS and variable.function not in model.capabilities.terms:
                raise SteelyardError(
                    f"{type(model).__name__} cannot fit {quoted(variable.name)}. {_TAKERS[variable.function]}"
                )
        able = model.capabilities
        if isinstance(family, ClassLoss):
            if () not in formula.terms:
                raise SteelyardError("A classifier needs its intercept. Remove the - 1 or + 0.")
            if unmet := roles.keys() & set(PREDICTION_ROLES):
                raise SteelyardError(f"A classifier does not take {min(unmet)}=.")
            able = replace(able, devices=("cpu",))
        if isinstance(family, ClassLoss) or any(variable.function in _TAKERS for variable in formula.variables):
            able = replace(able, inference=tuple(name for name in able.inference if name not in RESAMPLING))
        return cls(model.formula, formula, family, roles, able, **more)

    @property
    def shown(self) -> str:
        return " ".join(self.text.split())

    @property
    def columns(self) -> Sequence[str]:
        terms = (variable.expression for variable in self.formula.variables)
        return columns_of([self.formula.outcome, *terms, *self.roles.values()]) + self.formula.bulk

    @property
    def intent(self) -> Intent:
        labelled = [v.expression for v in self.formula.variables if v.categorical or v.hashed]
        labelled += [self.formula.outcome] * isinstance(self.family, ClassLoss)
        labelled += [self.roles["cluster"]] if "cluster" in self.roles else []
        # A column that is also used as a number must be one.
        numeric = {v.expression.bare_column for v in self.formula.variables if not (v.categorical or v.hashed)}
        text = frozenset(v.expression.bare_column or "" for v in self.formula.variables if v.hashed) - numeric - {""}
        return Intent(text, frozenset(name for e in labelled if (name := e.bare_column) and name not in numeric))

    @property
    def outcome(self) -> Expression:
        return self.formula.outcome

    @property
    def watched(self) -> Sequence[Expression]:
        return [self.formula.outcome]

    def factors(self, schema: Schema) -> Sequence[Expression]:
        plain = (v for v in self.formula.variables if not v.function and not v.expression.learned_calls)
        found = [v.expression for v in plain if v.categorical or v.expression.compile(schema).kind == "text"]
        return found + [self.formula.outcome] * isinstance(self.family, ClassLoss)

    def encoder(self, table: Table, design: Design, outcome: Variable) -> Encoder:
        return Encoder(table, design, outcome, self.roles, partial(self.family.check, name=outcome.name))

    def _scorer(self, encoder: Encoder, occupied: Flags) -> tuple[Design, Flags, Roles, Inputs, Variable]:
        roles = {role: self.roles[role] for role in PREDICTION_ROLES if role in self.roles}
        used = columns_of([*(variable.expression for variable in encoder.design.columns.variables), *roles.values()])
        return encoder.design, occupied, roles, Inputs.of(encoder.table.schema, used), encoder.outcome

    def predictor(self, encoder: Encoder, state: State, occupied: Flags, dispersion: float) -> GLMPredictor:
        return GLMPredictor(*self._scorer(encoder, occupied), state, dispersion)

    def classifier(self, encoder: Encoder, occupied: Flags, lines: Floats, **more: Any) -> ClassPredictor:
        assert encoder.outcome.levels
        return ClassPredictor(*self._scorer(encoder, occupied), encoder.outcome.levels, lines, **more)

    def notes(self, encoder: Encoder, coefficients: Coefficients) -> list[str]:
        notes, outcome = [], encoder.outcome
        if outcome.levels and isinstance(self.family, Binomial):
            notes.append(Target(outcome, self.family).event_note)
        for variable in (one for one in encoder.design.columns.variables if not one.hashed):
            value = variable.expression.compile(encoder.table.schema)
            declared = variable.categorical or value.dtype == pl.Enum
            if not variable.levels and (note := unit_note(variable.name, value)):
                notes.append(note)
            elif variable.levels and not declared and (example := variable.levels.numeric_example()):
                notes.append(
                    f"{variable.name} is a factor, because of values such as {quoted(example)}. "
                    f"For a number, write number({variable.name})."
                )
        if coefficients.empty:
            notes.append(f"No rows, and so no coefficient, for {listed(coefficients.empty)}.")
        return notes
