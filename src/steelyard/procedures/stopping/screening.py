"""Finding the blocks of rows that a sample must not miss: those whose values lie beyond Tukey's fences."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Flags, Floats, Indices
from steelyard.contracts.excerpt import Bounds, Extent
from steelyard.contracts.plan import View, summarise
from steelyard.contracts.source import POSITION, Source
from steelyard.design.expression import Expression
from steelyard.design.program import Program
from steelyard.design.rows import columns_of
from steelyard.engine.driver import Driver
from steelyard.kernels.keys import keys_of

_LEAST_GROUPS = 20
# With more of the rows than this under suspicion, a sample saves too little.
_MOST_SUSPECT = 0.3
_BLOCK_ROWS, _LEAST_BLOCKS, _MOST_BLOCKS = 10_000, 100, 2000
_CONDITIONS = (ast.Compare, ast.BoolOp, ast.IfExp)


@dataclass(frozen=True, order=True)
class Suspect:
    start: int
    stop: int
    whole: bool
    """Whether a single row of it could matter. Otherwise it is enough to sample it well."""


class Screen:
    """It begins with what footers tell."""

    def __init__(self, source: Source, extent: Extent, watched: Sequence[Expression]) -> None:
        self._source, self.extent = source, extent
        self._found: list[Suspect] = []
        self.hidden: list[Expression] = []
        """Those of which footers tell too little, and that can be read."""
        self._possible = extent.shuffled or (extent.in_rows and bool(watched))
        for expression in watched if extent.in_rows and not extent.shuffled else ():
            found = [bounds for name in expression.columns if (bounds := source.bounds(name)) and _telling(bounds)]
            condition = any(isinstance(node, _CONDITIONS) for node in ast.walk(expression.tree))
            self.hidden += [expression] * (condition or len(found) < len(expression.columns))
            self._add([suspect for bounds in found for suspect in _suspects(bounds)])

    def read_hidden(self, driver: Driver) -> None:
        self._add(_by_reading(self._source, self.hidden, driver))
        self.hidden = []

    def _add(self, suspects: list[Suspect]) -> None:
        self._found = _apart(self._found + suspects)
        if sum(one.stop - one.start for one in self._found) > _MOST_SUSPECT * self.extent.length:
            self._possible = False

    @property
    def suspects(self) -> list[Suspect]:
        """In order, and apart."""
        return self._found if self._possible else []

    @property
    def complete(self) -> bool:
        return self._possible and not self.hidden


def _telling(bounds: Bounds) -> bool:
    """A column of zeros and ones reaches both in every group, whatever else happens."""
    ends = np.array([bounds.least, bounds.greatest])[:, np.isfinite(bounds.least + bounds.greatest)]
    return ends.shape[1] >= _LEAST_GROUPS and len(np.unique(ends)) > 3 and bool(np.diff(_quartiles(ends), axis=0).any())


def _quartiles(values: Floats) -> Floats:
    return np.quantile(values, [0.25, 0.75], axis=-1)


def _beyond(values: Floats) -> Floats:
    """How far each lies outside the fences."""
    if not (finite := np.isfinite(values)).any():
        return np.zeros(len(values))
    low, high = _quartiles(values[finite])
    return np.nan_to_num(np.maximum(values - high, low - values) - 1.5 * (high - low))


def _suspects(bounds: Bounds, also: Flags | bool = False) -> list[Suspect]:
    beyond, ranges = np.maximum(_beyond(bounds.least), _beyond(bounds.greatest)), bounds.greatest - bounds.least
    usual = np.median(ranges[np.isfinite(ranges)]) if np.isfinite(ranges).any() else 0.0
    edges = bounds.edges.tolist()
    return [Suspect(edges[at], edges[at + 1], bool(beyond[at] > usual)) for at in np.flatnonzero((beyond > 0) | also)]


class _Blocks:
    """The count, sum, least and greatest of some columns in each block of rows."""

    def __init__(self, edges: Indices, columns: int) -> None:
        self.edges = edges
        self.counts, self.sums = np.zeros((2, columns, len(edges) - 1))
        self.least, self.greatest = np.full((2, *self.sums.shape), np.nan)

    def update(self, block: tuple[Indices, list[Floats]]) -> None:
        for column, values in enumerate(block[1]):
            positions = block[0]
            if not (finite := np.isfinite(values)).all():
                positions, values = positions[finite], values[finite]
            starts = np.searchsorted(positions, self.edges)
            met = np.flatnonzero(np.diff(starts))
            self.counts[column] += np.diff(starts)
            self.sums[column, met] += np.add.reduceat(values, starts[met])
            for ends, pick in ((self.least, np.fmin), (self.greatest, np.fmax)):
                ends[column, met] = pick(ends[column, met], pick.reduceat(values, starts[met]))

    def merge(self, other: Self) -> None:
        self.counts += other.counts
        self.sums += other.sums
        self.least, self.greatest = np.fmin(self.least, other.least), np.fmax(self.greatest, other.greatest)


def _by_reading(source: Source, hidden: Sequence[Expression], driver: Driver) -> list[Suspect]:
    """From one read of just these columns."""
    columns = columns_of(hidden)
    table = source.open(columns, driver.workspace)
    values = [expression.compile(table.schema) for expression in hidden]
    program = Program([v.expr if v.kind == "text" else v.as_number() for v in values], [e.text for e in hidden])

    def prepare(frame: pl.DataFrame) -> tuple[Indices, list[Floats]]:
        lines = (s.to_numpy() if s.dtype == pl.Float64 else keys_of(s.fill_null("")) / 2.0**64 for s in program(frame))
        return frame.get_column(POSITION).to_numpy(), list(lines)

    rows = sum(table.part_rows)
    edges = np.linspace(0, rows, np.clip(rows // _BLOCK_ROWS, _LEAST_BLOCKS, _MOST_BLOCKS) + 1).astype(np.int64)
    view = View(table, (*columns, POSITION), prepare, light=True)
    found = driver.run(summarise(view, lambda: _Blocks(edges, len(hidden)), "Looking for bursts"))
    suspects = []
    for counts, sums, least, greatest in zip(found.counts, found.sums, found.least, found.greatest, strict=True):
        pulls = np.where(counts > 0, sums - counts * sums.sum() / counts.sum(), np.nan)
        suspects += _suspects(Bounds(edges, least, greatest), _beyond(pulls) > 0)
    return suspects


def _apart(suspects: Sequence[Suspect]) -> list[Suspect]:
    """In order, with those that overlap made one."""
    joined: list[Suspect] = []
    for suspect in sorted(one for one in suspects if one.start < one.stop):
        if joined and suspect.start < joined[-1].stop:
            last = joined.pop()
            suspect = Suspect(last.start, max(last.stop, suspect.stop), last.whole or suspect.whole)
        joined.append(suspect)
    return joined
