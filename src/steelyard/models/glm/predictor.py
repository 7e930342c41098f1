"""A fitted GLM applied to new rows."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import numpy as np
import polars as pl
from scipy import special

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.source import Schema
from steelyard.design import records
from steelyard.design.rows import Roles, total_offset
from steelyard.design.weights import check_not_negative
from steelyard.kernels.matrix import Matrix
from steelyard.models.contract import Forecast, Spread, critical_value
from steelyard.models.glm.evaluation import State
from steelyard.models.glm.families import Gaussian, family_from_record
from steelyard.models.glm.outcomes import outcome_quantile
from steelyard.models.glm.scoring import Scorer
from steelyard.models.glm.separation import Boundary
from steelyard.models.target import Target

PREDICTION_ROLES = ("offset", "exposure", "precision_weights")


@dataclass(frozen=True, eq=False)
class GLMPredictor(Scorer):
    state: State
    dispersion: float
    """NaN if nothing is known of a new outcome's spread."""
    quantile: float | None = None

    kind: ClassVar[str] = "glm"

    @property
    def leanings(self) -> dict[str | None, Floats]:
        return {None: self.state.coefficients}

    @property
    def target(self) -> Target | None:
        if self.outcome is None:
            return None
        return replace(Target.of(self.outcome, self.state.family, self.roles), quantile=self.quantile)

    @property
    def intervals(self) -> tuple[str, ...]:
        return ("mean",) if np.isnan(self.dispersion) else ("mean", "prediction")

    def _roles_for(self, forecast: Forecast) -> Roles:
        # A new outcome's variance depends on its weight, where the family has a dispersion to divide.
        weighted = forecast.interval == "prediction" and self.state.family.estimates_dispersion
        wanted = ("offset", "exposure", *(["precision_weights"] * weighted))
        return {role: self.roles[role] for role in wanted if role in self.roles}

    def prepare(
        self, schema: Schema, forecast: Forecast, spread: Spread | None
    ) -> Callable[[pl.DataFrame], pl.DataFrame]:
        family = self.state.family
        if forecast.interval == "prediction" and "precision_weights" in self.roles and not family.estimates_dispersion:
            raise SteelyardError(
                f"A {family.name} fit with precision_weights has no prediction interval. Use interval='mean'."
            )
        return super().prepare(schema, forecast, spread)

    def _forecast(
        self, x: Matrix, given: dict[str, Floats], forecast: Forecast, spread: Spread | None
    ) -> dict[str, Floats]:
        return dict(zip(("prediction", "lower", "upper"), self._lines(x, given, forecast, spread), strict=False))

    def _lines(self, x: Matrix, given: dict[str, Floats], forecast: Forecast, spread: Spread | None) -> list[Floats]:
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
        return super().to_record() | {
            "family": self.state.family.name,
            "family_options": asdict(self.state.family),
            "coefficients": self.state.coefficients,
            "boundary": list(self.state.boundary.directions),
            "dispersion": np.array(self.dispersion),
            "quantile": self.quantile,
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> GLMPredictor:
        common = cls._restored(record)
        shape = (common[0].columns.layout.width,)
        family = family_from_record(record)
        boundary = Boundary(tuple(records.array(direction, shape) for direction in record["boundary"]))
        state = State(family, records.array(record["coefficients"], shape), boundary)
        return cls(*common, state, float(record["dispersion"]), record.get("quantile") and float(record["quantile"]))
