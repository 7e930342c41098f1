"""Training, validation and test parts. A row's place, from 0 to 1, decides its part: the last fifth is the test."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.plan import Plan, View, summarise
from steelyard.contracts.source import POSITION, Table
from steelyard.design.expression import Expression
from steelyard.design.population import Population, survey_population
from steelyard.design.rows import Roles
from steelyard.design.structure import Marker, Structure
from steelyard.kernels.hashing import stream, uniforms
from steelyard.procedures.scoring.units import Places

TEST_FROM = 0.8
MOST_STRATA = 1000
# With more units than these, the hash alone divides them evenly enough; and it never moves one when others are added.
_FEW_GROUPS, _FEW_ROWS = 200, 20_000


class _Values:
    def __init__(self) -> None:
        self.found = [np.empty(0)]

    def update(self, values: Floats) -> None:
        self.found.append(np.unique(values[values == values]))

    def merge(self, other: Self) -> None:
        self.found += other.found


@dataclass(frozen=True, eq=False)
class Parts:
    """A few groups, or the rows of a small class, are spread evenly in the order of their hashes."""

    places: Places
    classes: Population | None = None
    ranked: Floats | None = None
    """Their hashes in order, each added to the number of its class."""

    @classmethod
    def learned(cls, table: Table, roles: Roles, stratified: Expression | None, seed: int) -> Plan[Parts]:
        parts = cls((yield from Places.learned(table, roles, seed)))
        if stratified:
            classes = yield from survey_population(table, Structure((stratified,), {}))
            if len(classes.group_rows) > MOST_STRATA or np.median(classes.group_rows) < 2:
                raise SteelyardError(f"split='stratified' needs labels, but {quoted(stratified.text)} has too many.")
            parts, small = replace(parts, classes=classes), np.append(classes.group_rows <= _FEW_ROWS, False)
        elif "cluster" in roles:
            groups = (yield from survey_population(table, Structure((), {"cluster": roles["cluster"]}))).clusters
            small = np.array([groups is not None and len(groups) <= _FEW_GROUPS, False])
        else:
            return parts

        def of_small(frame: pl.DataFrame) -> Floats:
            values = parts._hashes(frame)
            return values[small[np.nan_to_num(values, nan=-1).astype(np.int64)]]

        if not small.any():
            return parts
        found = yield from summarise(View(table, parts.columns, of_small), _Values, "Dividing the rows")
        return replace(parts, ranked=np.unique(np.concatenate(found.found)))

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*(self.classes.structure.columns if self.classes else ()), *self.places.columns]))

    def _hashes(self, frame: pl.DataFrame) -> Floats:
        values = self.places(frame)
        if self.classes:
            marked = Marker(self.classes.structure, self.places.schema)(frame)
            values[slice(None) if marked.kept is None else marked.kept] += self.classes.group_of(marked)
            values[slice(0) if marked.kept is None else ~marked.kept] = np.nan
        return values

    def __call__(self, frame: pl.DataFrame) -> Floats:
        """NaN for a row that lacks what the split goes by."""
        values = self._hashes(frame)
        if self.ranked is None:
            return values % 1
        first, last, own = (np.searchsorted(self.ranked, at) for at in (np.floor(values), np.floor(values) + 1, values))
        return np.where(last > first, (own - first + 0.5) / np.maximum(last - first, 1), values % 1)

    def chances(self, frame: pl.DataFrame) -> Floats:
        """A sample is the rows whose chance is below its share, and so lies within every larger sample."""
        return uniforms(stream(self.places.seed, "samples"), frame.get_column(POSITION).to_numpy().view(np.uint64))

    def only(self, table: Table, test: bool, share: float = 1.0) -> Table:
        """The test part or the rest; or a sample of it."""

        def wanted(frame: pl.DataFrame) -> pl.Series:
            places = self(frame)
            return pl.Series((places >= TEST_FROM if test else places < TEST_FROM) & (self.chances(frame) < share))

        return table.where(wanted, self.columns, f"{'in' if test else 'outside'} the test part")
