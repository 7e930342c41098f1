"""From a table of (row id, column id, value) to entries, in two passes: one for the ids, and one to sort."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Codes, Floats
from steelyard.contracts.errors import SteelyardError, quoted, too_large
from steelyard.contracts.plan import Plan, View, summarise, summarise_as
from steelyard.contracts.source import Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.dropping import causes_of, no_usable_rows
from steelyard.design.expression import Expression
from steelyard.design.program import Program
from steelyard.design.rows import columns_of
from steelyard.design.variables import Levels, Variable, as_labels, level_type
from steelyard.kernels import entries as loops
from steelyard.kernels.entries import Ordered
from steelyard.kernels.keys import keys_of
from steelyard.models.matrices.entries import Banding, Entries
from steelyard.summaries.distinct import Census
from steelyard.summaries.moments import Moments
from steelyard.summaries.partition import CodePartition, Store
from steelyard.summaries.sample import sample_rows

MOST_IDS = 20_000_000
REPEATS = {"mean": loops.MEAN, "sum": loops.SUM, "last": loops.LAST, "error": loops.LAST}
# Of the entries, for tuning and again for calibration.
_HELD_SHARE, _MOST_HELD = 0.075, 60_000
# In spreads: a mean that would leave 32 bits too few for the rest; and an outlier that pulls as any further one would.
_OFFSET, _FURTHEST = 10, 1e8
_SAMPLE_ROWS = 20_000


@dataclass(frozen=True, eq=False)
class _Block:
    ids: list[pl.Series]
    values: Floats
    dropped: Counter[str]


class _Survey:
    def __init__(self, logarithms: bool) -> None:
        self._logarithms = logarithms
        self.ids, self.moments, self.dropped = [Census(MOST_IDS), Census(MOST_IDS)], Moments(), Counter[str]()

    def update(self, block: _Block) -> None:
        for census, labels in zip(self.ids, block.ids, strict=True):
            census.update((keys_of(labels), [labels], None))
        self.moments.update((np.log(block.values) if self._logarithms else block.values, np.ones(len(block.values))))
        self.dropped += block.dropped

    def merge(self, other: Self) -> None:
        for mine, theirs in zip(self.ids, other.ids, strict=True):
            mine.merge(theirs)
        self.moments.merge(other.moments)
        self.dropped += other.dropped


@dataclass(frozen=True, eq=False)
class Read:
    entries: Entries
    ids: tuple[Variable, Variable]
    shift: float
    scale: float
    """A value is kept less the shift and over the scale; or if it is implicit, as the strength of that."""
    moments: Moments
    """Of the rows as they came."""
    dropped: dict[str, int]


def strength(values: np.ndarray) -> np.ndarray:
    """Of implicit feedback, where one is typical. A thousand plays do not say a thousand times as much as one."""
    return np.log2(1 + values)


@dataclass(frozen=True, eq=False)
class Reader:
    table: Table
    value: Expression
    ids: tuple[Variable, Variable]
    implicit: bool = False
    centred: bool = False
    repeats: str = "mean"
    robust: bool = False

    @cached_property
    def _inputs(self) -> list[Expression]:
        return [self.value, *(one.expression for one in self.ids)]

    @cached_property
    def _program(self) -> Program:
        value, *ids = (one.compile(self.table.schema) for one in self._inputs)
        return Program([value.as_number(), *map(as_labels, ids)], [one.text for one in self._inputs])

    def block(self, frame: pl.DataFrame) -> _Block:
        results = self._program(frame)
        values, ids = results[0].to_numpy(), results[1:]
        usable = np.isfinite(values)
        if self.implicit:
            if (values[usable] < 0).any():
                raise SteelyardError(f"Implicit feedback cannot be negative, as {quoted(self.value.text)} is.")
            usable &= values > 0
        for labels in ids:
            if labels.has_nulls():
                usable &= labels.is_not_null().to_numpy()
        if usable.all():
            return _Block(ids, values, Counter())
        dropped = causes_of(frame, zip(self._inputs, results, (self.implicit, False, False), strict=True), ~usable)
        return _Block([labels.filter(usable) for labels in ids], values[usable], dropped)

    def read(self, workspace: Workspace, key: np.uint64) -> Plan[Read]:
        view = View(self.table, columns_of(self._inputs), self.block)
        found = yield from summarise(view, partial(_Survey, self.implicit), "Finding the ids")
        if not found.moments.weight:
            raise no_usable_rows(found.dropped, sum(self.table.part_rows))
        (rows, by_row), (columns, by_column) = map(self._sorted, self.ids, found.ids, strict=True)
        (shift, scale), share = (
            (yield from self._units(found.moments)),
            min(_HELD_SHARE, _MOST_HELD / found.moments.weight),
        )
        moments, dropped = found.moments, dict(found.dropped)
        del found

        def loose(block: _Block) -> tuple[Codes, Codes]:
            assert rows.levels and columns.levels
            values = ((block.values - shift) / scale).clip(-_FURTHEST, _FURTHEST).astype(np.float32).view(np.uint32)
            lines = np.array([rows.levels.find(block.ids[0]), columns.levels.find(block.ids[1]), values])
            loops.assign(key, share, lines)
            return by_row.dealt(lines)

        dealing = partial(CodePartition, by_row.count, Store(workspace))
        dealt = yield from summarise_as(view, loose, dealing, "Reading the entries")
        tidy = partial(_tidy, (rows, columns) if self.repeats == "error" else None, columns.width)
        tidy = partial(tidy, REPEATS[self.repeats], shift / scale, self.implicit)
        entries = yield from Entries.ordered(dealt, (by_row, by_column), workspace, tidy)
        return Read(entries, (rows, columns), shift, scale, moments, dropped)

    def _sorted(self, variable: Variable, census: Census) -> tuple[Variable, Banding]:
        if census.overflowed:
            raise SteelyardError(f"{quoted(variable.name)} has over {MOST_IDS:,} values. Leave out the rarest.")
        labels, kind = census.labels[0], level_type(variable.expression.compile(self.table.schema))
        order = labels.arg_sort()
        levels = Levels(kind, tuple(labels[order].to_list()))
        return replace(variable, levels=levels), Banding(census.sizes[order.to_numpy()])

    def _units(self, moments: Moments) -> Plan[tuple[float, float]]:
        """Rounded, so that the order of additions cannot change a kept value."""
        if self.implicit:
            return 0.0, float(np.exp(np.round(moments.mean, 6)))
        centre, spread = moments.mean, float(np.sqrt(moments.squares / moments.weight))
        if self.robust:
            sample = (yield from sample_rows(self.table, columns_of(self._inputs), _SAMPLE_ROWS))[0]
            if len(values := self.block(sample).values):
                gaps = np.abs(values - (centre := float(np.median(values))))
                spread = 1.5 * float(np.median(gaps[gaps > 0])) if gaps.any() else spread
        shifted = self.centred or abs(centre) > _OFFSET * spread
        if not np.isfinite(size := spread if shifted else np.hypot(centre, spread)):
            raise too_large()
        scale = float(2 ** np.round(np.log2(size))) if size else 1.0
        return float(np.round(centre / scale * 2**20) * scale / 2**20) * shifted, scale


def _tidy(
    unique: tuple[Variable, Variable] | None,
    columns: int,
    rule: int,
    shift: float,
    implicit: bool,
    entries: Ordered,
    first: int,
) -> Ordered:
    row, column = loops.merge_repeats(entries, np.full(columns, -1), rule, shift)
    if unique and row >= 0:
        pair = (f"{one.name} {quoted(one.labels[at])}" for one, at in zip(unique, (first + row, column), strict=True))
        raise SteelyardError(
            f"There are several rows for {' and '.join(pair)}. Use duplicates='mean', 'sum' or 'last'."
        )
    starts, others, values = entries
    return starts, others[: starts[-1]], strength(values[: starts[-1]]) if implicit else values[: starts[-1]]
