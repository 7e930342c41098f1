"""What every predictor over a design does with new rows: read them, and set aside those that it cannot score."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Flags, Floats
from steelyard.contracts.errors import SteelyardError, listed, quoted
from steelyard.contracts.source import Schema
from steelyard.design import records
from steelyard.design.design import Design, Encoded
from steelyard.design.inputs import Inputs
from steelyard.design.program import Program
from steelyard.design.rows import Roles, columns_of
from steelyard.design.variables import Variable
from steelyard.kernels.keys import ABSENT
from steelyard.kernels.matrix import Layout, Matrix
from steelyard.models.contract import Forecast, Spread


@dataclass(frozen=True, eq=False)
class Scorer(ABC):
    design: Design
    occupied: Flags
    """The stored columns that had training rows."""
    roles: Roles
    trained_on: Inputs
    outcome: Variable | None

    @property
    def variables(self) -> Sequence[Variable]:
        return self.design.columns.variables

    @property
    def layout(self) -> Layout:
        return self.design.columns.layout

    @property
    @abstractmethod
    def leanings(self) -> dict[str | None, Floats]:
        """By class, if there are classes: how much each stored column speaks for it."""

    @abstractmethod
    def _forecast(
        self, x: Matrix, given: dict[str, Floats], forecast: Forecast, spread: Spread | None
    ) -> dict[str, Floats]: ...

    def _labelled(self, predictions: pl.DataFrame) -> pl.DataFrame:
        return predictions

    def _roles_for(self, forecast: Forecast) -> Roles:
        return self.roles

    def inputs(self, forecast: Forecast) -> Sequence[str]:
        terms = (variable.expression for variable in self.design.columns.variables)
        return columns_of([*terms, *self._roles_for(forecast).values()])

    def prepare(
        self, schema: Schema, forecast: Forecast, spread: Spread | None
    ) -> Callable[[pl.DataFrame], pl.DataFrame]:
        variables, roles = self.design.columns.variables, self._roles_for(forecast)
        schema = self.trained_on.schema_for({name: schema[name] for name in self.inputs(forecast)})
        exprs = [variable.compile(schema) for variable in variables]
        exprs += [expression.compile(schema).as_number() for expression in roles.values()]
        labels = [variable.name for variable in variables] + [expression.text for expression in roles.values()]
        program = Program(exprs, labels)

        def predict(frame: pl.DataFrame) -> pl.DataFrame:
            values = program(Inputs.adapt(frame, schema))
            encoded = self.design.encode(values[: len(variables)], frame.height)
            given = {role: series.to_numpy() for role, series in zip(roles, values[len(variables) :], strict=True)}
            rows = np.flatnonzero(self._predictable(encoded, values, forecast.unseen))
            x = encoded.x if len(rows) == frame.height else encoded.x.take(rows)
            results = self._forecast(x, {role: numbers[rows] for role, numbers in given.items()}, forecast, spread)
            filled = np.full((len(results), frame.height), np.nan)
            filled[:, rows] = list(results.values())
            return self._labelled(pl.DataFrame(dict(zip(results, filled, strict=True)), nan_to_null=True))

        return predict

    def _predictable(self, encoded: Encoded, values: Sequence[pl.Series], unseen: str) -> Flags:
        columns, usable = self.design.columns, encoded.usable
        for index, present in columns.level_rows(self.occupied).items():
            places = encoded.places[index]
            known = (places != ABSENT) & present.take(places, mode="clip")
            usable &= known
            if unseen == "error" and not known.all() and len(new := values[index].filter(~known).drop_nulls()):
                raise _unseen(f"{quoted(columns.variables[index].name)} has", new.unique(maintain_order=True))
        for slot, codes in zip(columns.slots, encoded.x.codes, strict=True):
            empty = usable & ~self.occupied.take(codes, mode="clip")
            if unseen == "error" and empty.any():
                names = ":".join(columns.variables[index].name for index in slot.factors)
                row = int(empty.argmax())
                raise _unseen(f"{quoted(names)} has", [":".join(str(values[index][row]) for index in slot.factors)])
            usable &= ~empty
        return usable

    def to_record(self) -> dict[str, Any]:
        return {
            "design": records.design_to_record(self.design),
            "occupied": self.occupied,
            "roles": {role: records.expression_to_record(expression) for role, expression in self.roles.items()},
            "inputs": asdict(self.trained_on),
            "outcome": self.outcome and records.variable_to_record(self.outcome),
        }

    @staticmethod
    def _restored(record: dict[str, Any]) -> tuple[Design, Flags, Roles, Inputs, Variable | None]:
        design = records.design_from_record(record["design"])
        roles = {role: records.expression_from_record(saved) for role, saved in record["roles"].items()}
        inputs = Inputs.from_record(record["inputs"])
        used = columns_of([*(variable.expression for variable in design.columns.variables), *roles.values()])
        if not inputs.kinds.keys() >= set(used):
            raise ValueError("an input has no kind")
        outcome = records.outcome_from_record(record["outcome"]) if record.get("outcome") else None
        return design, records.array(record["occupied"], (design.columns.layout.width,), bool), roles, inputs, outcome


def _unseen(subject: str, levels: Sequence[object] | pl.Series) -> SteelyardError:
    return SteelyardError(
        f"{subject} {listed(map(quoted, levels))}, which the fit never saw. "
        "Set the option unseen to 'null' for a null prediction in such rows."
    )
