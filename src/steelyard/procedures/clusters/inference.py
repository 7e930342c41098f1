"""CR1, and for `inference="auto"` the jackknife wherever a cluster is large enough for CR1 to mislead."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.plan import Plan, Summary, run_tasks
from steelyard.contracts.source import Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.basis import touched_by
from steelyard.design.rows import Roles
from steelyard.design.survey import Survey
from steelyard.models.contract import Curvature, Scores, Solution
from steelyard.procedures.clusters.jackknife import Jackknife
from steelyard.procedures.clusters.spill import Spill, bucket_count
from steelyard.procedures.clusters.totals import ClusterSums, Digest, Heavy, outer_products
from steelyard.procedures.inference import Inference
from steelyard.procedures.uncertainty import Uncertainty, plain, sandwich

# Below this share of every coefficient, leaving a cluster out changes its term by under 2%.
_HEAVY_SHARE = 0.01
_MOST_INDEXED = 300_000
# Every task fills a table of its own, so one may take only this share of the memory limit.
_TABLE_SHARE = 1 / 20


class Clustered(Inference):
    def __init__(self, workspace: Workspace, jackknife: bool) -> None:
        self._workspace, self._jackknife = workspace, jackknife
        self._spilled: Spill | None = None

    def survey(self, table: Table, roles: Roles) -> Plan[None]:
        self._name, self._rows = roles["cluster"].text, sum(table.part_rows)
        distinct = yield from Survey(table, None).distinct(roles["cluster"], _MOST_INDEXED)
        self._index = None if distinct.overflowed else distinct.index

    def tolerance(self, rows: float) -> float:
        # A cluster's score adds up its rows' errors, but its own size grows only as their root.
        return 1.0 if self._index is None else min(1.0, 0.1 * len(self._index) / rows**0.5)

    def summary(self, curvature: Curvature) -> Callable[[], Summary[Scores]]:
        layout = curvature.factors.gram.layout
        line_bytes = 8 * layout.width * (3 if self._jackknife else 1)
        if self._index is not None and len(self._index) * line_bytes <= _TABLE_SHARE * self._workspace.memory_limit:
            return partial(ClusterSums, layout, self._index, curvature.factors if self._jackknife else None)
        if self._spilled:
            self._spilled.discard()
        return partial(Spill, layout, bucket_count(self._rows, layout), self._workspace)

    def accepts(self, gathered: Any, drift: float) -> bool:
        self._spilled = gathered if isinstance(gathered, Spill) else None
        return True

    def finish(self, solution: Solution) -> Plan[Uncertainty | None]:
        digest = yield from self._digest(solution)
        count, factors = digest.clusters, solution.curvature.factors
        if count < 2:
            raise SteelyardError(
                f"cluster={quoted(self._name)} has the same value in every usable row; at least two are needed."
            )
        # Levels nested in clusters cost no degrees of freedom between clusters.
        spent = solution.rank - int((digest.nested & factors.free).sum())
        digest.meat *= count / (count - 1) * (solution.rows - 1) / max(solution.rows - spent, 1)
        keys = np.concatenate([np.empty(0, np.uint64), *(heavy.keys for heavy in digest.heavy)])
        decided = touched_by(solution.curvature.basis, sparse.diags_array((digest.nested & factors.free) * 1.0))
        df, kind = np.full(len(decided), count - 1.0), "CR1"
        if len(keys):
            scores = sparse.vstack([heavy.scores for heavy in digest.heavy], format="csr")
            touched = sparse.vstack([heavy.touched for heavy in digest.heavy], format="csr")
            jackknife = Jackknife(solution.curvature)
            yield from jackknife.run(Heavy(keys, scores, touched), solution)
            digest.meat += outer_products(sparse.vstack(jackknife.scores, format="csr"))
            df = np.fmax(np.fmin(jackknife.degrees_of_freedom(count - len(keys)), df), 1.0)
            decided, kind = decided | jackknife.decided, "jackknife"
        method = f"errors clustered by {self._name} ({count:,} clusters, {kind})"
        reason = "one cluster alone identifies it, so its error is unknown"
        return replace(
            plain(solution, method, sandwich(factors, digest.meat)),
            df=df,
            withheld=dict.fromkeys(np.flatnonzero(decided).tolist(), reason),
            clusters=count,
        )

    def _digest(self, solution: Solution) -> Plan[Digest]:
        gathered, curvature = solution.gathered, solution.curvature
        few = self._index is not None and len(self._index) * _HEAVY_SHARE <= 1
        heavy_share = 0.0 if few else _HEAVY_SHARE
        if isinstance(gathered, ClusterSums):
            return gathered.digest(curvature, heavy_share)

        def add_up(bucket: int) -> Digest:
            sums = ClusterSums(curvature.factors.gram.layout, None, curvature.factors if self._jackknife else None)
            for scores in gathered.read(bucket):
                sums.update(scores)
            return sums.digest(curvature, heavy_share)

        digest = yield from run_tasks(
            [partial(add_up, bucket) for bucket in range(gathered.buckets)], "Adding up clusters"
        )
        gathered.discard()
        return digest
