"""How rows relate to each other: their groups, strata, clusters, times and weights."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, TypeGuard

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Flags, Floats, Keys
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.source import POSITION, Intent, Schema
from steelyard.design.dropping import causes_of
from steelyard.design.expression import Expression
from steelyard.design.program import Program
from steelyard.design.rows import WEIGHT_ROLES, Roles, columns_of
from steelyard.design.values import Value
from steelyard.design.variables import as_labels
from steelyard.design.weights import checked_weights
from steelyard.kernels.hashing import combined, stable_keys
from steelyard.kernels.keys import keys_of


@dataclass(frozen=True)
class Structure:
    by: tuple[Expression, ...]
    roles: Roles
    """Any of cluster, strata, time and the weights."""

    @property
    def inputs(self) -> list[tuple[str, Expression]]:
        return [*(("by", expression) for expression in self.by), *self.roles.items()]

    @property
    def columns(self) -> tuple[str, ...]:
        return columns_of(expression for _, expression in self.inputs)

    @property
    def intent(self) -> Intent:
        labels = (e.bare_column for role, e in self.inputs if role in ("by", "cluster", "strata"))
        return Intent(labels=frozenset(filter(None, labels)))


@dataclass(frozen=True, eq=False)
class Marked:
    """The rows of a frame that have a group, stratum, cluster, time and weight, where those are asked for."""

    rows: int
    kept: Flags | None
    """Which rows of the frame these are. None if they are all of them."""
    values: list[Floats]
    """These may still be missing."""
    used: Flags | None
    """The rows that have all the values of at least one need. None if all do."""
    group: Keys | None
    stratum: Keys | None
    unit: Keys | None
    """The row's cluster, or else its position, if that was read."""
    time: Floats | None
    frequency: Floats | None
    sampling: Floats | None
    dropped: list[Counter[str]]
    """For each need, why rows of the frame do not meet it."""


def _as_key(value: Value) -> pl.Expr:
    return value.expr.to_physical().cast(pl.Int64) if value.kind in ("time", "duration") else as_labels(value)


def is_finite(values: Floats) -> Flags | None:
    """None if every value is."""
    return None if math.isfinite(values @ values) else np.isfinite(values)


def all_of(masks: Sequence[Flags | None]) -> Flags | None:
    given = [mask for mask in masks if mask is not None]
    return reduce(np.logical_and, given) if given else None


@dataclass(frozen=True, eq=False)
class Marker:
    """`values` are further numbers to compute, and each of the `needs` lists some that are used together."""

    structure: Structure
    schema: Schema
    values: Sequence[tuple[Expression, pl.Expr]] = ()
    needs: Sequence[Sequence[int]] = ((),)

    @property
    def columns(self) -> tuple[str, ...]:
        return columns_of(expression for _, expression in self._inputs)

    @cached_property
    def _inputs(self) -> list[tuple[str, Expression]]:
        return [*(("value", expression) for expression, _ in self.values), *self.structure.inputs]

    @cached_property
    def _program(self) -> Program:
        exprs = [expr for _, expr in self.values]
        for role, expression in self.structure.inputs:
            value = expression.compile(self.schema)
            if role == "time" and value.kind == "text":
                value = value.as_time()
            exprs.append(value.as_number() if role in (*WEIGHT_ROLES, "time") else _as_key(value))
        return Program(exprs, [expression.text for _, expression in self._inputs])

    def __call__(self, frame: pl.DataFrame) -> Marked:
        results = self._program(frame)
        found: dict[str, list[Any]] = {"value": []}
        masks: list[Flags | None] = []
        for (role, expression), series in zip(self._inputs, results, strict=True):
            if role in ("by", "strata", "cluster"):
                masks.append(series.is_not_null().to_numpy() if series.has_nulls() else None)
                array: Any = keys_of(series) if role == "by" else stable_keys(series)
            elif role in WEIGHT_ROLES:
                array = checked_weights(role, series.to_numpy(), expression.text)
                masks.append(np.isfinite(array) & (array > 0))
            else:
                array = series.to_numpy()
                masks += [is_finite(array)] * (role == "time")
            found.setdefault(role, []).append(array)

        kept, finite = all_of(masks), [is_finite(values) for values in found["value"]]
        kept = None if kept is None or kept.all() else kept
        met = [all_of([finite[index] for index in need]) for need in self.needs]
        used = None if any(mask is None for mask in met) else reduce(np.logical_or, filter(_given, met))
        causes: dict[Sequence[int], Counter[str]] = {}
        for need, mask in zip(self.needs, met, strict=True):
            if need not in causes and (good := all_of([kept, mask])) is not None:
                places = [*need, *range(len(self.values), len(results))]
                inputs = ((self._inputs[at][1], results[at], self._inputs[at][0] in WEIGHT_ROLES) for at in places)
                causes[need] = causes_of(frame, inputs, ~good)
        dropped = [causes.get(need, Counter()) for need in self.needs]

        def only(array: Any) -> Any:
            return array if array is None or kept is None else array[kept]

        def keys(*roles: str) -> Any:
            return only(reduce(combined, [part for role in roles for part in found.get(role, ())]))

        # Clusters are nested in strata: surveys often number them afresh in each.
        unit = keys("strata", "cluster") if "cluster" in found else None
        if unit is None and POSITION in frame:
            unit = only(frame.get_column(POSITION).to_numpy().view(np.uint64))
        group, stratum, time, frequency, sampling = (
            keys(role) if role in found else None
            for role in ("by", "strata", "time", "frequency_weights", "sampling_weights")
        )
        rows = frame.height if kept is None else int(kept.sum())
        values = [only(array) for array in found["value"]]
        return Marked(rows, kept, values, only(used), group, stratum, unit, time, frequency, sampling, dropped)

    @cached_property
    def _labels(self) -> Program:
        by = self.structure.by
        values = [expression.compile(self.schema) for expression in by]
        for expression, value in zip(by, values, strict=True):
            if value.kind == "null":
                raise SteelyardError(f"No usable rows: {quoted(expression.text)} is always missing.")
        return Program([as_labels(v) if v.kind == "number" else v.expr for v in values], [e.text for e in by])

    def labels(self, frame: pl.DataFrame, marked: Marked) -> list[pl.Series]:
        """The values that name each marked row's group."""
        labels = self._labels(frame)
        return labels if marked.kept is None else [series.filter(marked.kept) for series in labels]


def _given(mask: Flags | None) -> TypeGuard[Flags]:
    return mask is not None
