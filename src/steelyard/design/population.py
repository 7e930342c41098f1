"""The groups, strata and clusters that the rows hold, found in one read of their own columns."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Codes, Floats, Indices
from steelyard.contracts.errors import SteelyardError, listed, quoted
from steelyard.contracts.plan import Plan, View, summarise
from steelyard.contracts.source import Table
from steelyard.design.structure import Marked, Marker, Structure
from steelyard.kernels.keys import KeyIndex, zero_codes
from steelyard.summaries.distinct import Census

MOST_GROUPS = 2_000_000
MOST_STRATA = 100_000
MOST_LISTED_CLUSTERS = 300_000
MOST_CLUSTERS_IN_STRATA = 2_000_000


@dataclass(frozen=True, eq=False)
class Population:
    """Without `by` there is one group, and without `strata` one stratum."""

    structure: Structure
    groups: KeyIndex | None
    labels: pl.DataFrame
    """One row a group, and one column for each of `by`."""
    group_rows: Floats
    """At most."""
    strata: KeyIndex | None
    stratum_rows: Floats
    clusters: KeyIndex | None
    """None also where there are too many to list."""
    cluster_strata: Codes

    @classmethod
    def whole(cls, structure: Structure, rows: float) -> Population:
        """One group and one stratum, with no list of clusters."""
        return cls(
            structure, None, pl.DataFrame(), np.array([rows]), None, np.array([rows]), None, np.empty(0, np.uint32)
        )

    def group_of(self, marked: Marked) -> Codes:
        if self.groups is None or marked.group is None:
            return zero_codes(marked.rows)
        return self.groups.find(marked.group)

    def stratum_of(self, marked: Marked) -> Codes | None:
        return None if self.strata is None or marked.stratum is None else self.strata.find(marked.stratum)

    def renumbered(self, order: Indices) -> Population:
        if self.groups is None:
            return self
        return replace(
            self, groups=KeyIndex(self.groups.keys[order]), labels=self.labels[order], group_rows=self.group_rows[order]
        )


class _Censuses:
    def __init__(self, marker: Marker) -> None:
        self._marker = marker
        most_clusters = MOST_CLUSTERS_IN_STRATA if "strata" in marker.structure.roles else MOST_LISTED_CLUSTERS
        self.groups, self.strata, self.clusters = Census(MOST_GROUPS), Census(MOST_STRATA), Census(most_clusters)

    def update(self, frame: pl.DataFrame) -> None:
        marked = self._marker(frame)
        if marked.group is not None:
            self.groups.update((marked.group, self._marker.labels(frame, marked), None))
        if marked.stratum is not None:
            self.strata.update((marked.stratum, [], None))
        if marked.unit is not None and "cluster" in self._marker.structure.roles:
            self.clusters.update((marked.unit, [] if marked.stratum is None else [pl.Series(marked.stratum)], None))

    def merge(self, other: Self) -> None:
        for name in ("groups", "strata", "clusters"):
            getattr(self, name).merge(getattr(other, name))
        self.check()

    def check(self) -> None:
        structure = self._marker.structure
        if self.groups.overflowed:
            names = listed(quoted(expression.text) for expression in structure.by)
            raise SteelyardError(f"by={names} makes more than {MOST_GROUPS:,} groups, which is the limit.")
        if self.strata.overflowed:
            raise SteelyardError(f"strata= makes more than {MOST_STRATA:,} strata, which is the limit. Merge some.")
        if self.clusters.overflowed and "strata" in structure.roles:
            raise SteelyardError(
                f"With strata=, the limit is {MOST_CLUSTERS_IN_STRATA:,} clusters. Leave strata= out: the "
                "intervals will still cover, and may be a little wider."
            )


def survey_population(table: Table, structure: Structure) -> Plan[Population]:
    marker, population = Marker(structure, table.schema), Population.whole(structure, float(sum(table.part_rows)))
    if not structure.by and not structure.roles.keys() & {"strata", "cluster"}:
        return population
    view = View(table, marker.columns, lambda frame: frame)
    found = yield from summarise(view, lambda: _Censuses(marker), "Finding groups")
    found.check()
    if len(found.groups.index):
        names = [expression.bare_column or expression.text for expression in structure.by]
        labels = pl.DataFrame([series.alias(name) for series, name in zip(found.groups.labels, names, strict=True)])
        population = replace(population, groups=found.groups.index, labels=labels, group_rows=found.groups.sizes)
    if len(found.strata.index):
        population = replace(population, strata=found.strata.index, stratum_rows=found.strata.sizes)
    if len(found.clusters.index) and not found.clusters.overflowed:
        strata = np.zeros(len(found.clusters.index), np.uint32)
        if population.strata is not None:
            strata = population.strata.find(found.clusters.labels[0].to_numpy())
        population = replace(population, clusters=found.clusters.index, cluster_strata=strata)
    return population
