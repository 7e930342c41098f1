"""Finding the rows that a sample must not miss: blocks beyond Tukey's fences, and one row of every group or level."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Flags, Floats, Indices, Keys
from steelyard.contracts.excerpt import Bounds, Extent
from steelyard.contracts.plan import View, summarise
from steelyard.contracts.source import POSITION, Source
from steelyard.design.expression import Expression
from steelyard.design.program import Program
from steelyard.design.rows import columns_of
from steelyard.design.structure import Marker, Structure
from steelyard.engine.driver import Driver
from steelyard.kernels.keys import keys_of
from steelyard.summaries.distinct import Census

_LEAST_GROUPS = 20
# With more of the rows than this under suspicion, or more labels, a sample saves too little.
_MOST_SUSPECT, _MOST_LABELS = 0.3, 20_000
_BLOCK_ROWS, _LEAST_BLOCKS, _MOST_BLOCKS = 10_000, 100, 2000


@dataclass(frozen=True)
class Watch:
    values: Sequence[Expression]
    """What must have no bursts in the rows that go unread."""
    labels: Sequence[tuple[Expression, ...]] = ()
    """Each makes groups or levels, none of which may be missed."""
    totals: bool = False
    """Whether the number of rows that meet a condition may matter by itself."""


@dataclass(frozen=True, order=True)
class Suspect:
    start: int
    stop: int
    whole: bool
    """Whether a single row of it could matter. Otherwise it is enough to sample it well."""


class Screen:
    """It begins with what footers tell, which is of bare columns only."""

    def __init__(self, source: Source, extent: Extent, watch: Watch) -> None:
        self._source, self.extent = source, extent
        self._found: list[Suspect] = []
        self._possible = extent.shuffled or (extent.in_rows and bool(watch.values))
        self._values: list[Expression] = []
        self._labels = watch.labels if self._possible and not extent.shuffled else ()
        for expression in watch.values if self._possible and not extent.shuffled else ():
            bounds = source.bounds(name) if (name := expression.bare_column) else None
            if bounds and _telling(bounds) and not (bounds.filtered and watch.totals):
                self._add(_suspects(bounds, _beyond(bounds.present) > 0))
            elif expression.learned_calls:
                self._values += [Expression.parse(name, [name]) for name in expression.columns]
            else:
                self._values.append(expression)

    @property
    def unread(self) -> tuple[str, ...]:
        """The columns that have to be read whole, and can be."""
        return columns_of([*self._values, *(one for own in self._labels for one in own)]) if self._possible else ()

    def read(self, driver: Driver) -> None:
        table = self._source.open(self.unread, driver.workspace)
        values = [expression.compile(table.schema) for expression in self._values]
        exprs = [value.expr if value.kind == "text" else value.as_number() for value in values]
        program = Program(exprs, [expression.text for expression in self._values])
        markers = [Marker(Structure(own, {}), table.schema) for own in self._labels]

        def prepare(frame: pl.DataFrame) -> _Block:
            labels = [(one.group, one.unit) for marker in markers if (one := marker(frame)).group is not None]
            return frame.get_column(POSITION).to_numpy(), list(map(_numbers, program(frame))), labels  # type: ignore[return-value]

        rows = sum(table.part_rows)
        edges = np.linspace(0, rows, np.clip(rows // _BLOCK_ROWS, _LEAST_BLOCKS, _MOST_BLOCKS) + 1).astype(np.int64)
        view = View(table, (*self.unread, POSITION), prepare, light=True)
        found = driver.run(summarise(view, lambda: _Blocks(edges, len(values), len(markers)), "Looking for bursts"))
        self._possible &= not any(census.overflowed for census in found.labels)
        self._add(found.suspects() if self._possible else [])
        self._values, self._labels = [], ()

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
        return self._possible and not self.unread


def _numbers(series: pl.Series) -> Floats:
    """Any numbers will do for text, so long as they differ as it does."""
    if series.dtype == pl.Float64:
        return series.to_numpy()
    return np.where(series.is_null().to_numpy(), np.nan, keys_of(series) / 2.0**64)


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


def _suspects(bounds: Bounds, also: Flags) -> list[Suspect]:
    beyond, ranges = np.maximum(_beyond(bounds.least), _beyond(bounds.greatest)), bounds.greatest - bounds.least
    usual = np.median(ranges[np.isfinite(ranges)]) if np.isfinite(ranges).any() else 0.0
    edges = bounds.edges.tolist()
    return [Suspect(edges[at], edges[at + 1], bool(beyond[at] > usual)) for at in np.flatnonzero((beyond > 0) | also)]


_Block = tuple[Indices, list[Floats], list[tuple[Keys, Keys]]]
"""Positions; values; and for each kind of label, its keys with their positions."""


class _Blocks:
    """The count, sum, least and greatest of some values in each block of rows; and a position of every label."""

    def __init__(self, edges: Indices, values: int, labels: int) -> None:
        self.edges = edges
        self.counts, self.sums = np.zeros((2, values, len(edges) - 1))
        self.least, self.greatest = np.full((2, *self.sums.shape), np.nan)
        self.labels = [Census(_MOST_LABELS) for _ in range(labels)]

    def update(self, block: _Block) -> None:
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
        for census, (keys, places) in zip(self.labels, block[2], strict=True):
            census.update((keys, [pl.Series(places)], None))

    def merge(self, other: Self) -> None:
        self.counts += other.counts
        self.sums += other.sums
        self.least, self.greatest = np.fmin(self.least, other.least), np.fmax(self.greatest, other.greatest)
        for mine, theirs in zip(self.labels, other.labels, strict=True):
            mine.merge(theirs)

    def suspects(self) -> list[Suspect]:
        found = [Suspect(at, at + 1, True) for census in self.labels for places in census.labels for at in places]
        for counts, sums, least, greatest in zip(self.counts, self.sums, self.least, self.greatest, strict=True):
            pulls, present = sums - counts * sums.sum() / counts.sum(), counts / np.diff(self.edges)
            unusual = np.maximum(_beyond(np.where(counts > 0, pulls, np.nan)), _beyond(present)) > 0
            found += _suspects(Bounds(self.edges, least, greatest, present), unusual)
        return found


def _apart(suspects: Sequence[Suspect]) -> list[Suspect]:
    """In order. Where two overlap, the one that is read whole prevails."""
    ends = np.unique([end for one in suspects for end in (one.start, one.stop)]).astype(np.int64)
    kinds = np.zeros(len(ends), np.int8)
    for one in sorted(suspects, key=lambda one: one.whole):
        kinds[slice(*np.searchsorted(ends, [one.start, one.stop]))] = 1 + one.whole
    return [Suspect(int(ends[at]), int(ends[at + 1]), bool(kinds[at] > 1)) for at in np.flatnonzero(kinds)]
