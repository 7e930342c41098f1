"""Dealing units, which are rows or else clusters, into buckets at random. No bucket crosses a stratum."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from steelyard.contracts.arrays import Codes, Floats, Indices, Keys
from steelyard.design.population import Population
from steelyard.kernels.hashing import buckets_of, stream, uniforms
from steelyard.kernels.ordering import order_by

MOST_BUCKETS = 4096
LEAST_BUCKETS = 128
MOST_CELLS = 1 << 19
_LEAST_IN_STRATUM = 32


@dataclass(frozen=True, eq=False)
class Buckets:
    population: Population
    wanted: int
    """Roughly how many."""
    seed: int

    @cached_property
    def _key(self) -> np.uint64:
        return stream(self.seed, "buckets")

    @cached_property
    def clusters_in_strata(self) -> Floats | None:
        population = self.population
        if population.clusters is None:
            return None
        return np.bincount(population.cluster_strata, minlength=len(population.stratum_rows)).astype(float)

    @cached_property
    def _in_strata(self) -> Indices:
        clusters = self.clusters_in_strata
        units = np.maximum(self.population.stratum_rows if clusters is None else clusters, 1)
        least = np.clip(MOST_CELLS // len(units), 4, _LEAST_IN_STRATUM)
        counts = np.maximum(np.round(self.wanted * units / units.sum()), least)
        return (counts if clusters is None else np.minimum(counts, clusters)).astype(np.int64)

    @cached_property
    def _firsts(self) -> Indices:
        return np.cumsum(self._in_strata) - self._in_strata

    @cached_property
    def stratum(self) -> Codes:
        """Of each bucket."""
        return np.repeat(np.arange(len(self._in_strata), dtype=np.uint32), self._in_strata)

    def __len__(self) -> int:
        return len(self.stratum)

    @cached_property
    def of_clusters(self) -> Codes | None:
        """Listed clusters are dealt in turn, so that no two share a bucket while another is empty."""
        clusters, strata = self.population.clusters, self.population.cluster_strata
        if clusters is None:
            return None
        order, starts = order_by(strata, len(self._in_strata), uniforms(self._key, clusters.keys))
        ranks = np.empty(len(order), np.int64)
        ranks[order] = np.arange(len(order)) - starts[strata[order]]
        return (self._firsts[strata] + ranks % self._in_strata[strata]).astype(np.uint32)

    def of(self, units: Keys, strata: Codes | None) -> Codes:
        if self.of_clusters is not None and self.population.clusters is not None:
            return self.of_clusters[self.population.clusters.find(units)]
        if strata is None:
            return buckets_of(self._key, units, len(self))
        return (self._firsts[strata] + uniforms(self._key, units) * self._in_strata[strata]).astype(np.uint32)


@dataclass(frozen=True, eq=False)
class Shares:
    """How the units of each stratum are spread over its buckets."""

    stratum: Codes
    bucket_share: Floats
    bucket_rest: Floats
    """The share of a bucket's variance that is left once its stratum's mean is taken off."""
    units: Floats
    """In each stratum."""
