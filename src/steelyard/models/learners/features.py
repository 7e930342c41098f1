"""A formula's variables as one array of 32-bit numbers, which is what other libraries take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.plan import Plan
from steelyard.contracts.source import Schema, Table
from steelyard.design import records
from steelyard.design.program import Program
from steelyard.design.survey import Survey, check_meant_as_factor
from steelyard.design.variables import Levels, Variable, as_labels, level_type
from steelyard.kernels.keys import ABSENT

MOST_CODES, MOST_DUMMIES, MOST_WORDS = 5000, 200, 3000
# Beyond so many spreads from zero, 32 bits would blur a column that is not shifted.
_FAR = 100
_LARGEST = 1e30

Array = Any
"""Dense, or sparse if there are words. One row to a line."""


@dataclass(frozen=True, eq=False)
class Features:
    """Numbers and factors in the formula's order, and then words.

    If `coded`, a factor is one column of codes and a gap is NaN, as LightGBM has them. Otherwise a factor has a
    dummy for each level, and a number is standardised, with a further column to mark its gaps if it had any.
    """

    variables: tuple[Variable, ...]
    centres: Floats
    spreads: Floats
    gappy: tuple[bool, ...]
    coded: bool

    @classmethod
    def learned(cls, given: Sequence[Variable], table: Table, frame: pl.DataFrame, coded: bool) -> Plan[Features]:
        """From a sample, which is both `table` and `frame`. Its rare levels count as missing."""
        survey, found = Survey(table, None), list[tuple[Variable, float, float, int]]()
        for variable in sorted(given, key=lambda one: one.hashed is not None):
            if variable.hashed:
                found.append((_with_common_words((yield from survey.variable(variable)), table.schema, frame), 0, 1, 0))
                continue
            variable = replace(variable, expression=(yield from survey.scalings(variable.expression)))
            value = variable.expression.compile(table.schema)
            if variable.categorical or value.kind == "text":
                labels = Program([as_labels(value)], [variable.name])(frame)[0].drop_nulls().alias("label")
                counts = labels.value_counts().sort("count", "label", descending=[True, False])
                if not variable.categorical and value.dtype != pl.Enum:
                    check_meant_as_factor(variable.name, counts["label"])
                common = counts.filter(pl.col("count") > 1)["label"][: MOST_CODES if coded else MOST_DUMMIES]
                found += [(replace(variable, levels=Levels(level_type(value), tuple(common))), 0, 1, 0)] * bool(
                    len(common)
                )
                continue
            numbers = Program([value.as_number()], [variable.name])(frame)[0].to_numpy()
            if len(present := numbers[np.abs(numbers) < 1e150]):
                centre, spread = float(np.median(present[:5001])), float(present.std()) or 1.0
                scaling = (centre * (abs(centre) > _FAR * spread), 1.0) if coded else (centre, spread)
                found.append((variable, *scaling, len(present) < len(numbers)))
        found = [one for one in found if one[0].width]
        if not found:
            raise SteelyardError("There is nothing to learn from: every term is missing, or never repeats a value.")
        variables, centres, spreads, gappy = zip(*found, strict=True)
        return cls(variables, np.array(centres, float), np.array(spreads, float), tuple(map(bool, gappy)), coded)

    @cached_property
    def widths(self) -> list[int]:
        return [
            one.width if one.hashed or (one.levels and not self.coded) else 1 + (gappy and not self.coded)
            for one, gappy in zip(self.variables, self.gappy, strict=True)
        ]

    @property
    def row_bytes(self) -> int:
        pairs = list(zip(self.variables, self.widths, strict=True))
        words = sum(one.hashed.row_bytes for one, _ in pairs if one.hashed)
        return words + (12 if words else 4) * sum(width for one, width in pairs if not one.hashed)

    def encoder(self, schema: Schema) -> Callable[[pl.DataFrame], Array]:
        program = Program([one.compile(schema) for one in self.variables], [one.name for one in self.variables])
        dense = sum(width for one, width in zip(self.variables, self.widths, strict=True) if not one.hashed)

        def encode(frame: pl.DataFrame) -> Array:
            lines, words, at = np.zeros((dense, frame.height), np.float32), [], 0
            for place, (variable, series) in enumerate(zip(self.variables, program(frame), strict=True)):
                if variable.hashed:
                    words.append(variable.hashed.matrix(series))
                else:
                    self._fill(place, series, lines[at : (at := at + self.widths[place])])
            if not words:
                return np.ascontiguousarray(lines.T)
            return sparse.csr_matrix(sparse.hstack([sparse.csr_array(lines.T), *words], "csr", np.float32))

        return encode

    def _fill(self, place: int, series: pl.Series, lines: np.ndarray) -> None:
        if levels := self.variables[place].levels:
            codes = levels.find(series)
            lines[:] = (
                np.where(codes == ABSENT, np.nan, codes) if self.coded else np.arange(len(lines))[:, None] == codes
            )
            return
        numbers = (series.to_numpy() - self.centres[place]) / self.spreads[place]
        gaps = ~np.isfinite(numbers)
        lines[0], lines[1:] = np.clip(numbers, -_LARGEST, _LARGEST), gaps
        lines[0, gaps] = np.nan if self.coded else 0.0

    def notes(self, sample: pl.DataFrame, schema: Schema) -> list[str]:
        """On factors of which much is lost."""
        found = []
        for one in self.variables:
            if one.levels and one.width == (MOST_CODES if self.coded else MOST_DUMMIES):
                labels = Program([one.compile(schema)], [one.name])(sample)[0].drop_nulls()
                share = np.mean(one.levels.find(labels) == ABSENT)
                found.append(
                    f"Only the {one.width:,} commonest levels of {one.name} are used; {share:.0%} of rows have others."
                )
        return found

    def by_variable(self, amounts: Floats) -> Floats:
        return np.add.reduceat(amounts, np.cumsum([0, *self.widths[:-1]]))

    def to_record(self) -> dict[str, Any]:
        return {
            "variables": list(map(records.variable_to_record, self.variables)),
            **{name: getattr(self, name) for name in ("centres", "spreads", "gappy", "coded")},
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Features:
        variables = tuple(map(records.variable_from_record, record["variables"]))
        centres, spreads = (records.array(record[name], (len(variables),)) for name in ("centres", "spreads"))
        return cls(variables, centres, spreads, tuple(map(bool, record["gappy"])), bool(record["coded"]))


def _with_common_words(variable: Variable, schema: Schema, frame: pl.DataFrame) -> Variable:
    hashed = variable.hashed
    assert hashed
    rows = hashed.matrix(Program([variable.compile(schema)], [variable.name])(frame)[0])
    counts = np.bincount(rows.indices, minlength=len(hashed.names))
    kept = np.sort(np.argsort(-counts, kind="stable")[: min(MOST_WORDS, np.count_nonzero(counts > 1))])
    names = [hashed.names[at] for at in kept.tolist()]
    return replace(variable, hashed=replace(hashed, buckets=hashed.buckets[kept], names=names))
