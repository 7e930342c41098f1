"""A fitted GLM applied to new rows."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np
import polars as pl
from scipy import special

from steelyard.contracts.arrays import Flags, Floats
from steelyard.contracts.errors import SteelyardError, listed, quoted
from steelyard.contracts.source import Schema
from steelyard.design import records
from steelyard.design.design import Design, Encoded
from steelyard.design.inputs import Inputs
from steelyard.design.program import Program
from steelyard.design.rows import Roles, columns_of, total_offset
from steelyard.design.weights import check_not_negative
from steelyard.kernels.keys import ABSENT
from steelyard.kernels.matrix import Layout, Matrix
from steelyard.models.contract import Forecast, Spread, critical_value
from steelyard.models.glm.evaluation import State
from steelyard.models.glm.families import FAMILIES, Gaussian
from steelyard.models.glm.outcomes import outcome_quantile
from steelyard.models.glm.separation import Boundary

PREDICTION_ROLES = ("offset", "exposure", "precision_weights")


@dataclass(frozen=True, eq=False)
class GLMPredictor:
    design: Design
    state: State
    occupied: Flags
    """The stored columns that had training rows."""
    roles: Roles
    dispersion: float
    """NaN if nothing is known of a new outcome's spread."""
    trained_on: Inputs

    kind: ClassVar[str] = "glm"

    @property
    def layout(self) -> Layout:
        return self.design.columns.layout

    @property
    def intervals(self) -> tuple[str, ...]:
        return ("mean",) if np.isnan(self.dispersion) else ("mean", "prediction")

    def _roles_for(self, forecast: Forecast) -> Roles:
        # A new outcome's variance depends on its weight, where the family has a dispersion to divide.
        weighted = forecast.interval == "prediction" and self.state.family.estimates_dispersion
        wanted = ("offset", "exposure", *(["precision_weights"] * weighted))
        return {role: self.roles[role] for role in wanted if role in self.roles}

    def inputs(self, forecast: Forecast) -> Sequence[str]:
        terms = (variable.expression for variable in self.design.columns.variables)
        return columns_of([*terms, *self._roles_for(forecast).values()])

    def prepare(
        self, schema: Schema, forecast: Forecast, spread: Spread | None
    ) -> Callable[[pl.DataFrame], pl.DataFrame]:
        variables, roles = self.design.columns.variables, self._roles_for(forecast)
        family = self.state.family
        if forecast.interval == "prediction" and "precision_weights" in self.roles and not family.estimates_dispersion:
            raise SteelyardError(
                f"A {family.name} fit with precision_weights has no prediction interval. Use interval='mean'."
            )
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
            filled[:, rows] = results
            names = ("prediction", "lower", "upper")
            return pl.DataFrame(
                [pl.Series(name, line, nan_to_null=True) for name, line in zip(names, filled, strict=False)]
            )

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

    def _forecast(self, x: Matrix, given: dict[str, Floats], forecast: Forecast, spread: Spread | None) -> list[Floats]:
        family, inverse = self.state.family, self.state.family.link.inverse
        eta = x.times(self.state.coefficients)
        sides = self.state.boundary.sides(x)
        eta = np.where(sides, sides * np.inf, eta)
        if (offset := total_offset(given, self.roles)) is not None:
            eta += np.where(offset == np.inf, np.nan, offset)
        if family.link_name == "inverse":
            eta[eta <= 0] = np.nan
        mean = inverse(eta)
        if forecast.interval is None or spread is None:
            return [mean]
        errors, df = spread.of_rows(x)
        errors[sides != 0] = np.nan
        reach = critical_value(forecast.confidence, df) * errors
        if forecast.interval == "mean":
            if family.link_name == "inverse":
                return [mean, inverse(eta + reach), inverse(np.maximum(eta - reach, 0))]
            return [mean, inverse(eta - reach), inverse(eta + reach)]

        dispersion = np.full(len(x), self.dispersion)
        if "precision_weights" in given:
            dispersion /= check_not_negative(given["precision_weights"], "A precision weight")
        normal = special.ndtri((1 + forecast.confidence) / 2)
        if isinstance(family, Gaussian):
            noise = critical_value(forecast.confidence, np.array(spread.residual_df)) * np.sqrt(dispersion)
            half = np.hypot(noise, reach if family.is_linear else reach * mean)
            return [mean, mean - half, mean + half]
        relative = reach / normal * (mean if family.link_name == "inverse" else 1.0)
        doubt = np.expm1(np.minimum(relative**2, 20))
        shares = ((1 - forecast.confidence) / 2, (1 + forecast.confidence) / 2)
        bounds = [outcome_quantile(family, share, mean, doubt, dispersion) for share in shares]
        return [mean, *(np.where(np.isnan(mean + reach), np.nan, np.where(mean > 0, bound, 0.0)) for bound in bounds)]

    def to_record(self) -> dict[str, Any]:
        return {
            "design": records.design_to_record(self.design),
            "family": self.state.family.name,
            "family_options": asdict(self.state.family),
            "coefficients": self.state.coefficients,
            "boundary": list(self.state.boundary.directions),
            "occupied": self.occupied,
            "roles": {role: records.expression_to_record(expression) for role, expression in self.roles.items()},
            "inputs": asdict(self.trained_on),
            "dispersion": np.array(self.dispersion),
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "GLMPredictor":
        design = records.design_from_record(record["design"])
        shape = (design.columns.layout.width,)
        options: dict[str, Any] = {
            name: value if name == "link_name" else float(value) for name, value in record["family_options"].items()
        }
        family = FAMILIES[record["family"]](**options)
        if family.link_name not in family.links:
            raise ValueError("unknown link")
        boundary = Boundary(tuple(records.array(direction, shape) for direction in record["boundary"]))
        predictor = cls(
            design,
            State(family, records.array(record["coefficients"], shape), boundary),
            records.array(record["occupied"], shape, bool),
            {role: records.expression_from_record(saved) for role, saved in record["roles"].items()},
            float(record["dispersion"]),
            Inputs(dict(record["inputs"]["kinds"]), dict(record["inputs"]["orders"])),
        )
        predictor._check_inputs()
        return predictor

    def _check_inputs(self) -> None:
        for name in self.inputs(Forecast("prediction", 0.95, "error")):
            self.trained_on.schema_for({name: pl.String()})


def _unseen(subject: str, levels: Sequence[object] | pl.Series) -> SteelyardError:
    return SteelyardError(
        f"{subject} {listed(map(quoted, levels))}, which the fit never saw. "
        "Set the option unseen to 'null' for a null prediction in such rows."
    )
