"""A user's function of (frame, weights), or a scikit-learn estimator, as something to resample."""

import math
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats, Indices
from steelyard.contracts.errors import SteelyardError, counted, first_line, quoted
from steelyard.contracts.source import Schema, column
from steelyard.design.expression import Expression
from steelyard.design.structure import Marker, Structure
from steelyard.design.weights import weighted
from steelyard.models.contract import Solved, Units

MOST_TERMS = 10_000

Outputs = dict[tuple[str | None, tuple[int, ...]], Floats]
"""What one call returned, by name and shape."""


@dataclass(frozen=True, eq=False)
class Function:
    call: Callable[[pl.DataFrame, Floats], Any]
    name: str
    columns: tuple[str, ...]
    complete: bool
    """Whether rows that lack any of the columns are dropped."""

    @property
    def watched(self) -> list[Expression]:
        return [Expression.parse(name, [name]) for name in self.columns]

    def marker(self, structure: Structure, schema: Schema) -> Marker:
        values = []
        for name in self.columns if self.complete else ():
            expression, series = Expression.parse(name, [name]), column(name)
            values.append(
                (
                    expression,
                    series.cast(pl.Float64) if schema[name].is_float() else pl.when(series.is_not_null()).then(1.0),
                )
            )
        return Marker(structure, schema, values, [range(len(values))])

    def __call__(self, frame: pl.DataFrame, weights: Floats) -> Outputs:
        try:
            result = self.call(frame, weights)
        except SteelyardError:
            raise
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[1:2]
            where = f" ({place[0].filename}, line {place[0].lineno})" if place else ""
            raise SteelyardError(
                f"{self.name} raised {type(error).__name__}: {first_line(error)}{where}. It was called as "
                f"{self.name}(frame, weights), with a Polars frame of {counted(frame.height, 'row')}."
            ) from error
        if isinstance(result, float):
            return {(None, ()): np.array([result])}
        if hasattr(result, "_asdict"):
            result = result._asdict()
        named = isinstance(result, Mapping) or (type(result).__module__.startswith("pandas") and result.ndim == 1)
        pairs = [(str(name), value) for name, value in result.items()] if named else [(None, result)]
        arrays = [(name, self._numbers(value, named)) for name, value in pairs]
        return {(name, array.shape): array.ravel() for name, array in arrays}

    def _numbers(self, value: Any, named: bool) -> Floats:
        try:
            if not isinstance(value, str | bytes) and not np.iscomplexobj(value) and (named or value is not None):
                return np.array(value, float)
        except TypeError, ValueError:
            pass
        raise SteelyardError(
            f"{self.name} must return a number, an array or a dict of them, but gave {quoted(repr(value))}."
        )


@dataclass(frozen=True, eq=False)
class Terms:
    """The numbers that a function is expected to return."""

    parts: Sequence[tuple[str | None, tuple[int, ...]]]

    @classmethod
    def of(cls, calls: Iterable[Outputs]) -> Terms:
        """Every name, in its largest shape."""
        shapes: dict[str | None, tuple[int, ...]] = {}
        for name, shape in (part for outputs in calls for part in outputs):
            shapes[name] = max(shapes.get(name, shape), shape, key=math.prod)
        if not 0 < (count := sum(map(math.prod, shapes.values()))) <= MOST_TERMS:
            raise SteelyardError(f"The function returns {count:,} numbers. It may return from 1 to {MOST_TERMS:,}.")
        return cls(list(shapes.items()))

    def names(self, unnamed: str) -> list[str]:
        return [
            f"{unnamed if name is None else name}{list(index) or ''}"
            for name, shape in self.parts
            for index in np.ndindex(shape)
        ]

    def values(self, outputs: Outputs) -> Floats:
        """NaN for a name that is absent, or whose shape has changed, since its entries cannot be told apart."""
        return np.concatenate(
            [outputs[part] if part in outputs else np.full(math.prod(part[1]), np.nan) for part in self.parts]
        )


@dataclass(frozen=True, eq=False)
class FunctionProblem:
    function: Function
    frame: pl.DataFrame
    units: Units
    weights: Floats | None
    terms: Terms = Terms(())

    def _bind(self, rows: Indices | None) -> Callable[[Floats], Outputs]:
        frame = self.frame if rows is None else _gathered(self.frame, rows)
        own = self.weights if rows is None or self.weights is None else self.weights[rows]

        def call(drawn: Floats) -> Outputs:
            weights = weighted(drawn, own)
            if weights.all():
                return self.function(frame.clone(), weights.copy())
            # Not every function knows that a weight of zero means absence.
            present = np.flatnonzero(weights)
            return self.function(_gathered(frame, present), weights[present]) if len(present) else {}

        return call

    def outputs(self, rows: Indices | None, weights: Floats) -> Outputs:
        return self._bind(rows)(weights)

    def at(self, rows: Indices | None, weights: Floats) -> Solved:
        call = self._bind(rows)

        def again(lines: Floats) -> Floats:
            return np.array([self.terms.values(call(line)) for line in lines])

        return Solved(again(weights[None])[0], again)


def _gathered(frame: pl.DataFrame, rows: Indices) -> pl.DataFrame:
    """Polars checks and converts any other kind of index, at more cost than a small function's."""
    return frame[pl.Series(rows.astype(np.uint32))]
