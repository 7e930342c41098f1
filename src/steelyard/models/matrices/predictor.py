"""Fitted factors, applied to new pairs of ids."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Codes, Floats, Singles
from steelyard.contracts.source import Schema
from steelyard.design import records
from steelyard.design.inputs import Inputs, kind_of
from steelyard.design.program import Program
from steelyard.design.rows import columns_of
from steelyard.design.variables import Variable
from steelyard.kernels.entries import PURPOSES
from steelyard.kernels.factors import improve_lines
from steelyard.kernels.matrix import Layout
from steelyard.kernels.vectors import sized
from steelyard.models.contract import Forecast, Spread
from steelyard.models.glm.families import Gaussian
from steelyard.models.matrices.alternating import line_terms
from steelyard.models.matrices.calibration import Calibration, coldness
from steelyard.models.matrices.entries import Cells
from steelyard.models.matrices.factors import Factors
from steelyard.models.matrices.ids import finder
from steelyard.models.matrices.reading import strength
from steelyard.models.matrices.solver import Aim
from steelyard.models.target import Target

_REWEIGHTINGS, _LEAST_ENTRIES = 50, 5


@dataclass(frozen=True, eq=False)
class MatrixPredictor:
    kind: ClassVar[str] = "matrix"
    layout: ClassVar[Layout] = Layout(0)

    outcome: Variable
    ids: tuple[Variable, Variable]
    words: tuple[str, str]
    """What a row and a column are called."""
    trained_on: Inputs
    factors: Factors
    """Each side has one line more, for an id that is new."""
    counts: tuple[Singles, Singles]
    """Of entries, likewise."""
    aim: Aim
    shift: float
    scale: float
    mean: float
    bounds: tuple[float, float] | None
    """Within which predictions are kept."""
    calibration: Calibration | None

    @property
    def variables(self) -> Sequence[Variable]:
        return self.ids

    @property
    def implicit(self) -> bool:
        return bool(self.aim.emphasis)

    @property
    def target(self) -> Target:
        return Target(self.outcome, Gaussian("identity"))

    @property
    def intervals(self) -> tuple[str, ...]:
        return ("prediction",) if self.calibration else ()

    def inputs(self, forecast: Forecast | None = None) -> Sequence[str]:
        return columns_of(one.expression for one in self.ids)

    def schema_for(self, given: Schema) -> dict[str, pl.DataType]:
        """Bytes and times stay as they are where they can, since the usual conversions would change some ids."""
        kinds, adapted = self.trained_on.kinds, self.trained_on.schema_for(given)
        same = (
            name for name, own in given.items() if own in (pl.Binary, pl.Datetime) and kind_of(name, own) == kinds[name]
        )
        return adapted | {name: given[name] for name in same}

    @cached_property
    def usual_least(self) -> int:
        """The entries that an item needs to be recommended. With fewer, a high rating is mostly luck."""
        return 1 if self.implicit else min(_LEAST_ENTRIES, int(np.quantile(self.counts[1][:-1], 0.75)))

    def places(
        self, schema: Schema, sides: Sequence[int] = (0, 1)
    ) -> Callable[[pl.DataFrame], list[tuple[Codes, pl.Series]]]:
        """To the places of some sides' ids, with the ids."""
        ids = [self.ids[side] for side in sides]
        schema = self.schema_for({name: schema[name] for name in columns_of(one.expression for one in ids)})
        program = Program([one.compile(schema) for one in ids], [one.name for one in ids])
        kinds = [labels.dtype for labels in program(pl.DataFrame(schema=schema))]
        finders = list(map(finder, ids, kinds, strict=True))
        return lambda frame: [
            (find(labels), labels) for find, labels in zip(finders, program(Inputs.adapt(frame, schema)), strict=True)
        ]

    def in_units(self, found: Floats) -> Floats:
        if self.implicit:
            return found
        found = self.shift + self.scale * (self.aim.centre + found)
        return np.clip(found, *self.bounds) if self.bounds else found

    def forecasts(self, found: Floats, counts: Sequence[Singles], forecast: Forecast) -> dict[str, Floats]:
        """From products of lines, and their ids' numbers of entries."""
        columns = {"prediction": self.in_units(found)}
        if forecast.interval and self.calibration:
            lower, upper = self.in_units(found + self.calibration.limits(counts[0], counts[1], forecast.confidence))
            columns |= {"lower": lower, "upper": upper}
        return columns

    def coldness(self, rows: Codes, columns: Codes) -> pl.Series:
        new = coldness(self.counts[0][rows], self.counts[1][columns])
        return pl.Series("cold", [None, *self.words, "both"], pl.String)[new]

    def prepare(
        self, schema: Schema, forecast: Forecast, spread: Spread | None
    ) -> Callable[[pl.DataFrame], pl.DataFrame]:
        places = self.places(schema)

        def predict(frame: pl.DataFrame) -> pl.DataFrame:
            (rows, first), (columns, second) = places(frame)
            found = self.factors.at(Cells(rows, columns))
            if first.has_nulls() or second.has_nulls():
                found[(first.is_null() | second.is_null()).to_numpy()] = np.nan
            lines = self.forecasts(found, (self.counts[0][rows], self.counts[1][columns]), forecast)
            return pl.DataFrame(lines, nan_to_null=True).with_columns(self.coldness(rows, columns))

        return predict

    @cached_property
    def _terms(self) -> tuple[Singles, Singles]:
        others, counts = self.factors.lines[1][:-1], self.counts[1][:-1]
        aim = replace(self.aim, rank=self.factors.rank)
        return line_terms(0, others, aim, self.factors.noise, counts @ np.square(others) / counts.sum())

    def line_for(self, columns: Codes, values: Floats) -> Singles:
        """Of a new row with these entries: the fit that it would get, were the columns to stand still."""
        kept = (values - self.shift) / self.scale
        kept = (strength(kept) if self.implicit else kept - self.aim.centre).astype(np.float32)
        line, others, (terms, shared) = (
            np.zeros_like(self.factors.lines[0][:1]),
            self.factors.lines[1][columns],
            self._terms,
        )
        line[0, 1], terms, roots = 1, terms.copy(), np.ones(len(kept), np.float32)
        terms[4, 2] *= self.implicit
        starts, places = np.array([0, *[len(kept)] * PURPOSES]), np.arange(len(kept), dtype=np.uint32)
        for _ in range(_REWEIGHTINGS if np.isfinite(self.aim.threshold) else 2):
            entries, size = (starts, places, (kept * roots).astype(np.float32)), sized(line.shape[1])
            improve_lines(entries, PURPOSES, line, others * roots[:, None], terms, shared, 4 * line.shape[1], size)
            roots = np.sqrt(1 / np.maximum(np.abs(kept - others @ line[0]) / self.aim.threshold, 1), dtype=np.float32)
        return line

    def to_record(self) -> dict[str, Any]:
        threshold = self.aim.threshold if np.isfinite(self.aim.threshold) else None
        plain = {name: getattr(self, name) for name in ("words", "counts", "shift", "scale", "mean", "bounds")}
        return plain | {
            "outcome": records.variable_to_record(self.outcome),
            "ids": [records.variable_to_record(one) for one in self.ids],
            "trained_on": asdict(self.trained_on),
            "factors": {"factors": self.factors.factors, "biases": self.factors.biases, "noise": self.factors.noise},
            "aim": asdict(self.aim) | {"threshold": threshold},
            "calibration": self.calibration and self.calibration.to_record(),
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> MatrixPredictor:
        (rows, columns), saved, aim = map(records.outcome_from_record, record["ids"]), record["factors"], record["aim"]
        lengths, rank = (rows.width + 1, columns.width + 1), saved["factors"][0].shape[1]

        def both(arrays: Sequence[Any], *more: int) -> tuple[Singles, Singles]:
            first, second = (records.array(a, (n, *more), np.float32) for a, n in zip(arrays, lengths, strict=True))
            return first, second

        if not (rows.levels and columns.levels):
            raise ValueError("it has no ids")
        return cls(
            records.outcome_from_record(record["outcome"]),
            (rows, columns),
            (str(record["words"][0]), str(record["words"][1])),
            Inputs.from_record(record["trained_on"]),
            Factors.of(both(saved["factors"], rank), both(saved["biases"]), float(saved["noise"])),
            both(record["counts"]),
            Aim(**aim | {"threshold": aim["threshold"] or np.inf, "variances": tuple(aim["variances"])}),
            float(record["shift"]),
            float(record["scale"]),
            float(record["mean"]),
            record["bounds"] and tuple(record["bounds"]),
            record["calibration"] and Calibration.from_record(record["calibration"]),
        )
