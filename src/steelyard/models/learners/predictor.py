"""A trained learner applied to new rows."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np
import polars as pl

from steelyard.contracts.source import Schema
from steelyard.design.inputs import Inputs
from steelyard.design.program import Program
from steelyard.design.rows import columns_of, total_offset
from steelyard.design.variables import Variable
from steelyard.kernels.matrix import Layout
from steelyard.models.contract import Forecast, Spread
from steelyard.models.learners.boosting import Boosted
from steelyard.models.learners.engine import Engine
from steelyard.models.learners.features import Features
from steelyard.models.learners.leaves import Leaves
from steelyard.models.learners.scikit import Scikit
from steelyard.models.target import Target

_ENGINES: dict[str, Any] = {engine.library: engine for engine in (Boosted, Leaves, Scikit)}


@dataclass(frozen=True, eq=False)
class LearnedPredictor:
    """A gap is something that it has learned from, and a new level counts as one."""

    target: Target
    features: Features
    engine: Engine
    trained_on: Inputs

    kind: ClassVar[str] = "learner"
    intervals: ClassVar[tuple[str, ...]] = ()
    layout: ClassVar[Layout] = Layout(1)

    @property
    def variables(self) -> Sequence[Variable]:
        return self.features.variables

    def inputs(self, forecast: Forecast) -> Sequence[str]:
        return columns_of([*(one.expression for one in self.features.variables), *self.target.roles.values()])

    def prepare(
        self, schema: Schema, forecast: Forecast, spread: Spread | None
    ) -> Callable[[pl.DataFrame], pl.DataFrame]:
        schema = self.trained_on.schema_for({name: schema[name] for name in self.inputs(forecast)})
        encode, target, roles = self.features.encoder(schema), self.target, self.target.roles
        program = Program([one.compile(schema).as_number() for one in roles.values()], [e.text for e in roles.values()])

        def predict(frame: pl.DataFrame) -> pl.DataFrame:
            if not frame.height:
                return target.predictions(np.empty((target.family.outputs, 0)))
            frame = Inputs.adapt(frame, schema)
            lines = self.engine.lines(encode(frame), target)
            offset = total_offset(dict(zip(roles, (one.to_numpy() for one in program(frame)), strict=True)), roles)
            return target.predictions(lines if offset is None else lines * np.exp(offset))

        return predict

    def to_record(self) -> dict[str, Any]:
        parts = {name: getattr(self, name).to_record() for name in ("target", "features", "engine")}
        return parts | {"library": self.engine.library, "inputs": asdict(self.trained_on)}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> LearnedPredictor:
        features = Features.from_record(record["features"])
        engine = _ENGINES[record["library"]].from_record(record["engine"], sum(features.widths))
        return cls(Target.from_record(record["target"]), features, engine, Inputs.from_record(record["inputs"]))
