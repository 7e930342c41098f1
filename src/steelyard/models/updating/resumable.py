"""What a fit must keep if it is to go on with new rows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from steelyard.contracts.arrays import Indices
from steelyard.contracts.errors import SteelyardError, listed, quoted
from steelyard.contracts.excerpt import THINNED, UNIT, WEIGHT
from steelyard.contracts.plan import Plan
from steelyard.contracts.source import Source, Table
from steelyard.contracts.workspace import Workspace
from steelyard.design import records
from steelyard.design.extending import extended
from steelyard.design.formula import Formula
from steelyard.design.inputs import Inputs
from steelyard.design.rows import Encoder, columns_of, parse_roles
from steelyard.design.survey import Survey
from steelyard.design.syntax import missing_column
from steelyard.design.variables import Variable
from steelyard.models.contract import Capabilities, Fitted, Gatherer
from steelyard.models.glm.predictor import GLMPredictor
from steelyard.models.glm.recipe import GLMRecipe


@dataclass(frozen=True, eq=False)
class Origin:
    """The parts of a recipe that a predictor lacks."""

    text: str
    outcome: Variable
    roles: dict[str, str] | None
    """None if the fit was to a sample of its rows."""
    kinds: dict[str, str]
    """Of every column that was read."""

    @classmethod
    def of(cls, recipe: GLMRecipe, encoder: Encoder) -> Origin:
        sampled = {THINNED, UNIT, WEIGHT} & set(columns_of(recipe.roles.values()))
        roles = None if sampled else {role: expression.text for role, expression in recipe.roles.items()}
        return cls(recipe.text, encoder.outcome, roles, dict(Inputs.of(encoder.table.schema, recipe.columns).kinds))

    def recipe(self, predictor: GLMPredictor, source: Source) -> GLMRecipe:
        if self.roles is None:
            raise SteelyardError("A fit that stopped early, or that kept a share of its negatives, cannot be updated.")
        columns, known = predictor.design.columns, dict.fromkeys(source.columns)
        formula = Formula(self.outcome.expression, columns.variables, columns.terms)
        roles = parse_roles(self.roles, source)
        recipe = GLMRecipe(self.text, formula, predictor.state.family, roles, Capabilities((), (), False))
        if lacking := [name for name in recipe.columns if name not in known]:
            raise missing_column(lacking[0], known, source.label)
        return recipe

    def encoder(self, recipe: GLMRecipe, predictor: GLMPredictor, table: Table) -> Plan[tuple[Encoder, Indices]]:
        """Of the new rows; and the new place of each stored column."""
        Inputs(self.kinds, {}).check_alike(table.schema)
        if labels := self.outcome.levels:
            found = (yield from Survey(table, None).distinct(self.outcome.expression, 100)).values
            if strays := sorted(set(found) - set(labels.values)):
                raise SteelyardError(
                    f"The outcome {quoted(self.outcome.name)} has {listed(map(quoted, strays))}, but the fit knows "
                    f"only {listed(map(quoted, labels.values))}."
                )
        design, places = yield from extended(predictor.design, table)
        return recipe.encoder(table, design, self.outcome), places

    def to_record(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "outcome": records.variable_to_record(self.outcome),
            "roles": self.roles,
            "kinds": self.kinds,
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Origin:
        return cls(
            str(record["text"]), records.outcome_from_record(record["outcome"]), record["roles"], dict(record["kinds"])
        )


@dataclass(frozen=True, eq=False)
class Resumable(ABC):
    origin: Origin

    @abstractmethod
    def resumed(
        self, recipe: GLMRecipe, predictor: GLMPredictor, table: Table, gatherer: Gatherer, workspace: Workspace
    ) -> Plan[tuple[Fitted, Indices]]:
        """The fit to the earlier rows and these; and the new place of each stored column."""


def spread_over(values: np.ndarray, places: Indices, width: int) -> np.ndarray:
    """With one line for each new column, of zeros where there was none."""
    found = np.zeros((width, *values.shape[1:]), values.dtype)
    found[places] = values
    return found
