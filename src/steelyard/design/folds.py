"""Dealing rows into cells, of which the training and test sets of cross-validation are made."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl
lazy from scipy.stats import binom

from steelyard.contracts.arrays import Codes, Flags, Floats, Keys
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.plan import Plan, View
from steelyard.contracts.source import POSITION, Schema, Table
from steelyard.design.population import survey_population
from steelyard.design.rows import Roles
from steelyard.design.structure import Marker, Structure
from steelyard.kernels.hashing import buckets_of, permutation, stream, uniforms
from steelyard.kernels.keys import KeyIndex
from steelyard.summaries.quantiles import quantiles


@dataclass(frozen=True, eq=False)
class Folds:
    """By time if there is such a role; else by cluster, if there is that; else by row."""

    count: int
    roles: Roles
    schema: Schema
    seed: int
    edges: tuple[float, ...] = ()
    """Between the cells, in time."""
    clusters: KeyIndex | None = None
    """In the order in which they are dealt, unless they are too many to list."""

    @property
    def timed(self) -> bool:
        return "time" in self.roles

    @property
    def cells(self) -> int:
        """The earliest is never tested, so in time there is one more."""
        return self.count + self.timed

    @cached_property
    def _marker(self) -> Marker:
        role = next((role for role in ("time", "cluster") if role in self.roles), None)
        return Marker(Structure((), {role: self.roles[role]} if role else {}), self.schema)

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self._marker.columns, POSITION)

    def learn(self, table: Table) -> Plan[Folds]:
        def times(frame: pl.DataFrame) -> tuple[Floats, Floats]:
            found = self._marker(frame).time
            assert found is not None
            return found, np.ones(len(found))

        if not self.timed:
            counted = {role: self.roles[role] for role in ("cluster", "frequency_weights") if role in self.roles}
            listed = (yield from survey_population(table, Structure((), counted))).clusters
            if listed is None:
                return self
            return replace(
                self, clusters=KeyIndex(listed.keys[np.argsort(uniforms(stream(self.seed, "folds"), listed.keys))])
            )
        shares = (np.arange(1, self.cells) / self.cells).tolist()
        return replace(self, edges=tuple((yield from quantiles(View(table, self._marker.columns, times), shares))))

    def cell_of(self, frame: pl.DataFrame) -> Codes:
        """Any cell for a row that lacks its time or cluster, since it is dropped."""
        marked, key = self._marker(frame), stream(self.seed, "folds")
        assert marked.unit is not None
        if marked.time is not None:
            found = np.searchsorted(self.edges, marked.time).astype(np.uint32)
        elif self.clusters is not None:
            found = self.clusters.find(marked.unit) % np.uint32(self.cells)
        elif "cluster" in self.roles:
            found = buckets_of(key, marked.unit, self.cells)
        else:
            # Each run of rows has one in every cell, so that cells are even on small data too.
            run, place = np.divmod(marked.unit, np.uint64(self.cells))
            found = ((place + buckets_of(key, run, self.cells)) % np.uint64(self.cells)).astype(np.uint32)
        if marked.kept is None:
            return found
        cells = np.zeros(frame.height, np.uint32)
        cells[marked.kept] = found
        return cells

    @property
    def divides_rows(self) -> bool:
        """Whether a counted row's copies are dealt one by one."""
        return "frequency_weights" in self.roles and not self.roles.keys() & {"time", "cluster"}

    def copies(self, positions: Keys, counts: Floats, cells: Codes) -> Floats:
        """How many of each row's copies fall into each cell. A row without copies stays in its own."""
        dealt, many = (cells[:, None] == np.arange(self.cells)) * 1.0, np.flatnonzero(counts > 1)
        left = counts[many]
        for cell in range(self.cells):
            chances = np.maximum(uniforms(stream(self.seed, "copies", cell), positions[many]), 1e-300)
            dealt[many, cell] = left if cell + 1 == self.cells else binom.ppf(chances, left, 1 / (self.cells - cell))
            left = left - dealt[many, cell]
        return dealt

    def training(self, among: Flags) -> list[tuple[Flags, int]]:
        """Within these cells: each set to train on, with the cell on which to test it."""
        places, cells = np.arange(self.cells), np.flatnonzero(among).tolist()
        if self.timed:
            return [(among & (places < cell), cell) for cell in cells[1:]]
        return [(among & (places != cell), cell) for cell in cells]

    def halves(self, among: Flags, pairs: int) -> list[Flags]:
        """Random halves of these cells, each followed by the other half."""
        cells, found = np.flatnonzero(among), []
        for number in range(pairs):
            half = np.zeros(self.cells, bool)
            half[cells[permutation(stream(self.seed, "halves", number), len(cells))[: len(cells) // 2]]] = True
            found += [half, among & ~half]
        return found

    def only(self, table: Table, cells: Flags) -> Table:
        return table.where(lambda frame: pl.Series(cells[self.cell_of(frame)]), self.columns, f"in {cells}")


def split_roles(split: object, *others: str) -> dict[str, str]:
    """The role that a `split=` option gives to a column. `others` are further kinds that name none."""
    kind, _, column = str(split).partition(":")
    if split not in ("random", *others) and (kind not in ("group", "time") or not column):
        choices = ", ".join(map(repr, ("random", *others, "group:COLUMN")))
        raise SteelyardError(f"split must be {choices} or 'time:COLUMN', not {quoted(split)}.")
    return {"cluster" if kind == "group" else "time": column} if column else {}
