"""A weighted mean of other predictors: a stack, or one learner on several subsets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.contracts.source import Schema
from steelyard.design import records
from steelyard.design.inputs import Inputs
from steelyard.design.variables import Variable
from steelyard.kernels.matrix import Layout
from steelyard.models.contract import Forecast, Predictor, Spread
from steelyard.models.target import Target
lazy from steelyard.models.predictors import predictor_from_record


@dataclass(frozen=True, eq=False)
class Blend:
    """Where some members have no prediction, the others share their weight."""

    target: Target
    members: Sequence[Predictor]
    weights: Floats

    kind: ClassVar[str] = "blend"
    intervals: ClassVar[tuple[str, ...]] = ()
    layout: ClassVar[Layout] = Layout(1)

    @property
    def trained_on(self) -> Inputs:
        each = [member.trained_on for member in self.members]
        return Inputs(*({k: v for one in each for k, v in getattr(one, part).items()} for part in ("kinds", "orders")))

    @property
    def variables(self) -> Sequence[Variable]:
        return [variable for member in self.members for variable in member.variables]

    @staticmethod
    def mean(lines: Floats, weights: Floats) -> Floats:
        """Of the members' lines, which are along the first axis."""
        shares = np.isfinite(lines) * weights[:, None, None]
        with np.errstate(invalid="ignore"):
            return (np.where(shares, lines, 0) * shares).sum(0) / shares.sum(0)

    def inputs(self, forecast: Forecast) -> Sequence[str]:
        return list(dict.fromkeys(name for member in self.members for name in member.inputs(forecast)))

    def prepare(
        self, schema: Schema, forecast: Forecast, spread: Spread | None
    ) -> Callable[[pl.DataFrame], pl.DataFrame]:
        each = [member.prepare(schema, replace(forecast, unseen="null"), None) for member in self.members]

        def predict(frame: pl.DataFrame) -> pl.DataFrame:
            lines = np.array([self.target.lines(one(frame)) for one in each])
            return self.target.predictions(self.mean(lines, self.weights))

        return predict

    def to_record(self) -> dict[str, Any]:
        members = [[member.kind, member.to_record()] for member in self.members]
        return {"target": self.target.to_record(), "members": members, "weights": self.weights}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Blend:
        members = [predictor_from_record(kind, saved) for kind, saved in record["members"]]
        return cls(Target.from_record(record["target"]), members, records.array(record["weights"], (len(members),)))
