"""A predictor's lines, for rows in memory or as they stream by."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.plan import map_tasks
from steelyard.contracts.source import Intent, Schema
from steelyard.design.expression import Expression
from steelyard.design.program import Program
from steelyard.design.rows import columns_of
from steelyard.design.variables import as_labels
from steelyard.engine.driver import driving
from steelyard.engine.resources import Resources
from steelyard.kernels.keys import ABSENT
from steelyard.models.contract import Forecast, Predictor
from steelyard.models.target import Target

_PLAIN = Forecast(None, 0.95, "null")
_ROUNDED = 0.03
_TASK_ROWS, _FEW_ROWS = 8000, 2000

Predict = Callable[[pl.DataFrame], Floats]


@dataclass(frozen=True, eq=False)
class Forecaster:
    """Anything that gives lines: a fitted model, or columns that hold predictions."""

    columns: Sequence[str]
    prepare: Callable[[Schema, Target], Predict]
    intent: Intent = field(default_factory=Intent)
    prose: frozenset[str] = frozenset()

    @classmethod
    def of(cls, predictor: Predictor) -> Forecaster:
        def prepare(schema: Schema, target: Target) -> Predict:
            predict = predictor.prepare(schema, _PLAIN, None)
            return lambda frame: target.lines(predict(frame))

        prose = (one.expression for one in predictor.variables if one.function == "text")
        return cls(predictor.inputs(_PLAIN), prepare, predictor.trained_on.intent, frozenset(columns_of(prose)))

    @classmethod
    def of_columns(cls, given: dict[object, Expression]) -> Forecaster:
        """One expression, under None; or one for each label's chance."""
        return cls(columns_of(given.values()), partial(_from_columns, given))

    def in_memory(self, frame: pl.DataFrame, schema: Schema, target: Target, resources: Resources) -> Floats:
        predict = self.prepare({**frame.schema, **schema}, target)
        if frame.height <= _FEW_ROWS:
            with np.errstate(all="ignore"):
                return predict(frame)
        slices = frame.iter_slices(min(_TASK_ROWS, -(-frame.height // 2)))
        with driving(replace(resources, executor=None)) as driver:
            return np.hstack(driver.run(map_tasks([partial(predict, one) for one in slices], "Predicting")))


def _from_columns(given: dict[object, Expression], schema: Schema, target: Target) -> Predict:
    values, texts = [one.compile(schema) for one in given.values()], [one.text for one in given.values()]
    levels = target.outcome.levels
    if None in given and levels and (values[0].kind == "text" or target.kind == "classes"):
        labels = Program([as_labels(values[0])], texts)

        def decided(frame: pl.DataFrame) -> Floats:
            found = labels(frame)[0]
            places, missing = levels.find(found), found.is_null().to_numpy()
            if (new := (places == ABSENT) & ~missing).any() and (target.kind == "event" or found.dtype.is_float()):
                raise SteelyardError(
                    f"The prediction {quoted(found.filter(new)[0])} is not one of the outcome's labels."
                )
            return np.where(missing, np.nan, target.perfect(places.astype(float)))

        return decided
    program = Program([value.as_number() for value in values], texts)
    names = ["prediction"] if None in given else ["prediction", *(f"probability[{label}]" for label in given)]
    if None not in given and (absent := {*map(str, target.labels)} - {*map(str, given)}):
        raise SteelyardError(f"There is no column of chances for the label {quoted(min(absent))}.")
    order = names if None in given else [names[0], *(f"probability[{label}]" for label in target.labels)]

    def predict(frame: pl.DataFrame) -> Floats:
        found = program(frame)
        if None not in given and (odd := np.abs((sums := np.sum(found, axis=0)) - 1) > _ROUNDED).any():
            raise SteelyardError(
                f"The chances of the labels must add up to one, but in a row they make {sums[odd][0]:g}."
            )
        return target.lines(pl.DataFrame(dict(zip(names, found[:1] * (len(names) > 1) + found, strict=True)))[order])

    return predict
