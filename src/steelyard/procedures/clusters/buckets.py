"""`inference="buckets"` for a fit: rows, or clusters if they are many, are hashed into buckets that act as clusters."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np

from steelyard.contracts.plan import Plan, Summary
from steelyard.contracts.source import Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.rows import Roles
from steelyard.kernels.hashing import buckets_of, stream
from steelyard.kernels.keys import KeyIndex
from steelyard.models.contract import Curvature, Scores, Solution
from steelyard.procedures.clusters.inference import Clustered
from steelyard.procedures.uncertainty import Uncertainty

BUCKETS = 2000


class _InBuckets:
    def __init__(self, inner: Summary[Scores], key: np.uint64, of_rows: bool) -> None:
        self.inner, self._key, self._of_rows = inner, key, of_rows

    def update(self, scores: Scores) -> None:
        assert scores.clusters is not None
        units = scores.clusters
        scores = replace(scores, clusters=buckets_of(self._key, units, BUCKETS).astype(np.uint64))
        if self._of_rows and (counts := scores.weights.frequency) is not None:
            # Copies are independent, so their scores add up to the root of their number. A random sign keeps
            # what that leaves over from adding up within a bucket.
            signs = 2.0 * buckets_of(stream(self._key, "signs"), units, 2) - 1
            scores = replace(scores, score=scores.score * signs / np.sqrt(counts))
        self.inner.update(scores)

    def merge(self, other: Self) -> None:
        self.inner.merge(other.inner)


class Bucketed(Clustered):
    numbers_rows = True

    def __init__(self, workspace: Workspace, seed: int) -> None:
        super().__init__(workspace, jackknife=True)
        self._key, self._name = stream(seed, "buckets"), "rows"

    def survey(self, table: Table, roles: Roles) -> Plan[None]:
        self._of_rows, self._rows = "cluster" not in roles, sum(table.part_rows)
        if not self._of_rows:
            yield from super().survey(table, roles)
        self._hashed = self._of_rows or self._index is None or len(self._index) > BUCKETS
        if self._hashed:
            self._index = KeyIndex(np.arange(BUCKETS, dtype=np.uint64))

    def _wrapped(self, new: Callable[[], Summary[Scores]]) -> Callable[[], Summary[Scores]]:
        return lambda: _InBuckets(new(), self._key, self._of_rows)

    def summary(self, curvature: Curvature) -> Callable[[], Summary[Scores]]:
        new = super().summary(curvature)
        return self._wrapped(new) if self._hashed else new

    def finish(self, solution: Solution) -> Plan[Uncertainty | None]:
        if not self._hashed:
            return (yield from super().finish(solution))

        def revisit(new: Callable[[], Summary[Scores]], label: str) -> Plan[Any]:
            return (yield from solution.revisit(self._wrapped(new), label)).inner

        return (yield from super().finish(replace(solution, gathered=solution.gathered.inner, revisit=revisit)))

    def _describe(self, count: int, kind: str) -> str:
        if not self._hashed:
            return super()._describe(count, kind)
        return f"{count:,} random buckets of {self._name} ({kind})"
