"""From a frame to the usable rows of a regression, with a count of why the others were dropped."""

import ast
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats, Keys
from steelyard.contracts.devices import HOST, Device
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.plan import View
from steelyard.contracts.source import POSITION, Schema, Source, Table
from steelyard.design.design import Design
from steelyard.design.dropping import causes_of
from steelyard.design.expression import Expression
from steelyard.design.program import Program
from steelyard.design.variables import Variable, as_labels
from steelyard.design.weights import Weights, check_not_negative, checked_weights, weighted
from steelyard.kernels.device_matrix import on_device
from steelyard.kernels.hashing import stable_keys
from steelyard.kernels.keys import ABSENT
from steelyard.kernels.matrix import Matrix

WEIGHT_ROLES = ("frequency_weights", "precision_weights", "sampling_weights")

Roles = Mapping[str, Expression]
"""Expressions by the option that named them: offset, exposure, cluster, time and the weights."""


@dataclass(frozen=True, eq=False)
class Rows:
    x: Matrix
    y: Floats
    offset: Floats | None
    weights: Weights
    clusters: Keys | None
    dropped: Counter[str]
    positions: Keys | None = None

    def __len__(self) -> int:
        return len(self.y)

    def runs(self, length: int) -> Iterator[Rows]:
        """A few rows at a time, without the counts of those that were dropped."""
        for start in range(0, len(self), length):
            own = slice(start, min(start + length, len(self)))
            lines: Any = (self.offset, self.clusters, self.positions)
            offset, clusters, positions = (None if line is None else line[own] for line in lines)
            x = self.x.between(own.start, own.stop)
            yield Rows(x, self.y[own], offset, self.weights.take(own), clusters, Counter(), positions)

    @property
    def units(self) -> Keys | None:
        """What is independent."""
        return self.positions if self.clusters is None else self.clusters

    @property
    def weight(self) -> Floats:
        """Of every kind together."""
        return weighted(np.ones(len(self)), self.weights.all)


def parse_roles(given: Mapping[str, object], source: Source) -> Roles:
    roles = {}
    for role, text in given.items():
        if text is None:
            continue
        if not isinstance(text, str):
            raise SteelyardError(f"{role}= takes one column name or expression as text, not a {type(text).__name__}.")
        roles[role] = Expression.parse(text, source.columns, source.label)
        if isinstance(roles[role].tree, ast.Tuple | ast.List):
            raise SteelyardError(f"{role}= takes one column or one expression over columns, not {quoted(text)}.")
    if "cluster" in roles and isinstance(getattr(roles["cluster"].tree, "op", None), ast.Add | ast.Mult):
        raise SteelyardError("cluster= takes one variable. For an id computed from several, put the arithmetic in I().")
    return roles


def total_offset(values: Mapping[str, Floats], roles: Roles) -> Floats | None:
    offset = values.get("offset")
    if "exposure" not in values:
        return offset
    logged = np.log(check_not_negative(values["exposure"], f"The exposure {quoted(roles['exposure'].text)}"))
    return logged if offset is None else offset + logged


def weigher(roles: Roles, schema: Schema) -> Callable[[pl.DataFrame], Floats]:
    """To the product of every kind of weight. Zero where one is missing."""
    given = {role: roles[role] for role in WEIGHT_ROLES if role in roles}
    program = Program([one.compile(schema).as_number() for one in given.values()], [one.text for one in given.values()])

    def weigh(frame: pl.DataFrame) -> Floats:
        weights = np.ones(frame.height)
        for (role, expression), series in zip(given.items(), program(frame), strict=True):
            weights *= checked_weights(role, series.to_numpy(), expression.text)
        return np.where(np.isfinite(weights), weights, 0.0)

    return weigh


def columns_of(expressions: Iterable[Expression]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for expression in expressions for name in expression.columns))


@dataclass(frozen=True, eq=False)
class Encoder:
    """Null, NaN and infinity all make a row unusable, whether stored or made by a transform."""

    table: Table
    design: Design
    outcome: Variable
    roles: Roles
    check_outcome: Callable[[Floats], None]
    numbered: bool = False
    """Whether rows are to have their positions."""
    device: Device = HOST
    at_hand: bool = False
    """Whether the table is a sample in memory."""

    @cached_property
    def view(self) -> View[Rows]:
        row_bytes = self.design.row_bytes + 8 * (1 + len(self.roles) + len(self.roles.keys() & set(WEIGHT_ROLES)))
        columns = columns_of(self._inputs) + (POSITION,) * self.numbered
        moved = 0 if self.device.is_host else 8 * self.design.columns.layout.dense
        # A sample is small and is read in place; keeping its blocks would push out those of the table.
        kept = None if self.at_hand and not moved else row_bytes + 8 * self.numbered - moved
        return View(self.table, columns, self.placed, kept, at_hand=self.at_hand, device_bytes=moved)

    def placed(self, frame: pl.DataFrame) -> Rows:
        rows = self.prepare(frame)
        return rows if self.device.is_host else replace(rows, x=on_device(rows.x, self.device), y=rows.y.copy())

    @cached_property
    def _inputs(self) -> list[Expression]:
        variables = (self.outcome, *self.design.columns.variables)
        return [*(variable.expression for variable in variables), *self.roles.values()]

    @cached_property
    def _program(self) -> Program:
        schema = self.table.schema
        exprs = [variable.compile(schema) for variable in (self.outcome, *self.design.columns.variables)]
        for role, expression in self.roles.items():
            value = expression.compile(schema)
            value = value.as_time() if role == "time" and value.kind == "text" else value
            exprs.append(as_labels(value) if role == "cluster" else value.as_number())
        return Program(exprs, [expression.text for expression in self._inputs])

    def prepare(self, frame: pl.DataFrame) -> Rows:
        results = self._program(frame)
        split = len(results) - len(self.roles)
        encoded = self.design.encode(results[1:split], frame.height)
        given = dict(zip(self.roles, results[split:], strict=True))
        labels = given.pop("cluster", None)
        numbers = {role: series.to_numpy() for role, series in given.items()}
        y, offset = self._outcomes(results[0]), total_offset(numbers, self.roles)
        weights = [self._checked(role, numbers.get(role)) for role in WEIGHT_ROLES]

        usable = encoded.usable
        for values in (y, offset, numbers.get("time"), *weights):
            if values is not None:
                usable &= np.isfinite(values)
        for values in weights:
            if values is not None:
                usable &= values > 0
        if labels is not None and labels.has_nulls():
            usable &= labels.is_not_null().to_numpy()

        x, clusters = encoded.x, None if labels is None else stable_keys(labels)
        positions = frame.get_column(POSITION).to_numpy().view(np.uint64) if self.numbered else None
        dropped: Counter[str] = Counter()
        if not usable.all():
            zero_drops = [False] * split + [role in (*WEIGHT_ROLES, "exposure") for role in self.roles]
            dropped = causes_of(frame, zip(self._inputs, results, zero_drops, strict=True), ~usable)
            kept = np.flatnonzero(usable)
            x, y = x.take(kept), y[kept]
            offset, *weights = (None if values is None else values[kept] for values in (offset, *weights))
            clusters, positions = (None if keys is None else keys[kept] for keys in (clusters, positions))
        self.check_outcome(y)
        return Rows(x, y, offset, Weights(*weights), clusters, dropped, positions)

    def _outcomes(self, series: pl.Series) -> Floats:
        if self.outcome.levels is None:
            return series.to_numpy()
        places = self.outcome.levels.find(series)
        return np.where(places == ABSENT, np.nan, places)

    def _checked(self, role: str, values: Floats | None) -> Floats | None:
        return None if values is None else checked_weights(role, values, self.roles[role].text)
