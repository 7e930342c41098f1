"""What is independent among scored rows: each row, each cluster, or each long stretch of time."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Codes, Floats
from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.plan import Plan
from steelyard.contracts.source import POSITION, Schema, Table
from steelyard.design.rows import Roles
from steelyard.design.structure import Marker, Structure
from steelyard.kernels.hashing import stream, uniforms
from steelyard.procedures.scoring.judging import BUCKETS, LEAST_BUCKETS, TIME_BLOCKS, blocks_of
from steelyard.summaries.sample import sample_rows

_EDGES, _SAMPLE_ROWS = 1000, 200_000
FEW_TIMES = "There are too few distinct times to allow for them, so the intervals take rows to be independent."


@dataclass(frozen=True, eq=False)
class Places:
    """Gives each row a number from 0 to 1: its rank in time if there is that role, or else its unit's hash."""

    roles: Roles
    """Of cluster and time, at most one."""
    schema: Schema
    seed: int
    edges: Floats | None = None

    @classmethod
    def learned(cls, table: Table, roles: Roles, seed: int) -> Plan[Places]:
        places = cls({role: roles[role] for role in ("cluster", "time") if role in roles}, table.schema, seed)
        if not places.timed:
            return places
        sample, _ = yield from sample_rows(table, places._marker.columns, _SAMPLE_ROWS)
        times = places._marker(sample).time
        assert times is not None
        edges = np.quantile(times, (np.arange(_EDGES) + 0.5) / _EDGES, method="nearest") if len(times) else times
        return cls(places.roles, table.schema, seed, edges)

    @property
    def timed(self) -> bool:
        return "time" in self.roles

    @cached_property
    def _marker(self) -> Marker:
        return Marker(Structure((), self.roles), self.schema)

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self._marker.columns, POSITION)

    def __call__(self, frame: pl.DataFrame) -> Floats:
        """NaN for a row that lacks its time or cluster. Equal times have one place."""
        marked = self._marker(frame)
        if self.edges is not None and marked.time is not None:
            ranks = np.searchsorted(self.edges, marked.time) + np.searchsorted(self.edges, marked.time, "right")
            found = (ranks + 0.5) / (2 * _EDGES + 1)
        else:
            assert marked.unit is not None
            found = uniforms(stream(self.seed, "parts"), marked.unit)
        if marked.kept is None:
            return found
        places = np.full(frame.height, np.nan)
        places[marked.kept] = found
        return places

    def buckets(self, places: Floats) -> tuple[Codes, list[str]]:
        """For the jackknife, with any note."""
        buckets = blocks_of(places, TIME_BLOCKS if self.timed else BUCKETS)
        if self.timed and buckets.max(initial=0) + 1 < LEAST_BUCKETS:
            return blocks_of(uniforms(stream(self.seed, "buckets"), len(places)), BUCKETS), [FEW_TIMES]
        return buckets, []


def check_units(roles: Roles) -> Roles:
    if "time" in roles and "cluster" in roles:
        raise SteelyardError("Give time= or cluster=, not both.")
    return roles
