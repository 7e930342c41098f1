"""CR1, and for `inference="auto"` the jackknife wherever a cluster is large enough for CR1 to mislead."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import sparse

from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.plan import Plan, Summary, run_here, run_tasks
from steelyard.contracts.source import Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.basis import touched_by
from steelyard.design.population import survey_population
from steelyard.design.rows import Roles
from steelyard.design.structure import Structure
from steelyard.models.contract import Curvature, Revisit, Scores, Solution
from steelyard.procedures.clusters.jackknife import Jackknife
from steelyard.procedures.clusters.spill import Spill, shard_count
from steelyard.procedures.clusters.totals import ClusterSums, Digest, outer_products
from steelyard.procedures.inference import Inference
from steelyard.procedures.uncertainty import Uncertainty, plain
from steelyard.solvers.inverse import Sandwich
from steelyard.summaries.partition import Store

# Below this share of every coefficient, leaving a cluster out changes its term by under 2%.
_HEAVY_SHARE = 0.01
_SPILL_BYTES = 150 * 10**6
_FEW_CLUSTERS = 300
# Every task fills a table of its own, so one may take only this share of the memory limit.
_TABLE_SHARE = 1 / 20


@dataclass
class _Totals:
    digest: Digest
    jackknife: Jackknife

    def merge(self, other: Self) -> None:
        self.digest.merge(other.digest)
        self.jackknife.merge(other.jackknife)


class Clustered(Inference):
    def __init__(self, workspace: Workspace, jackknife: bool) -> None:
        self._workspace, self._jackknife = workspace, jackknife
        self._store = Store(workspace)
        self.negligible_leverage = 0.0 if jackknife else np.inf

    def survey(self, table: Table, roles: Roles) -> Plan[None]:
        self._name, self._rows = roles["cluster"].text, sum(table.part_rows)
        self._index = (yield from survey_population(table, Structure((), {"cluster": roles["cluster"]}))).clusters
        if self._index is None:
            self._workspace.charge(_SPILL_BYTES)

    def tolerance(self, rows: float) -> float:
        # A cluster's score adds up its rows' errors, but its own size grows only as their root.
        return 1.0 if self._index is None else min(1.0, 0.1 * len(self._index) / rows**0.5)

    def summary(self, curvature: Curvature) -> Callable[[], Summary[Scores]]:
        layout = curvature.factors.gram.layout
        line_bytes = 8 * layout.width * (3 if self._jackknife else 1)
        if self._index is not None and len(self._index) * line_bytes <= _TABLE_SHARE * self._workspace.memory_limit:
            return partial(ClusterSums, layout, self._index, curvature.factors if self._jackknife else None)
        # An earlier pass that turned out not to be the last may have left its rows.
        self._store.discard()
        return partial(Spill, layout, shard_count(self._rows, layout), self._store)

    def finish(self, solution: Solution) -> Plan[Uncertainty | None]:
        gathered, curvature = solution.gathered, solution.curvature
        if isinstance(gathered, ClusterSums):
            totals = yield from self._totals(gathered, curvature, solution.revisit)
        else:
            shards = range(gathered.partition.flush().shards)
            work = [partial(self._shard, gathered, shard, curvature) for shard in shards]
            totals = yield from run_tasks(work, "Adding up clusters")
            self._store.discard()
        return self._uncertainty(solution, totals.digest, totals.jackknife)

    def _totals(self, sums: ClusterSums, curvature: Curvature, revisit: Revisit) -> Plan[_Totals]:
        clusters = np.inf if self._index is None else len(self._index)
        digest, heavy = sums.digest(curvature, _HEAVY_SHARE if clusters * _HEAVY_SHARE > 1 else 0.0)
        jackknife = Jackknife(curvature, clusters <= _FEW_CLUSTERS)
        if heavy:
            yield from jackknife.run(heavy, revisit)
        return _Totals(digest, jackknife)

    def _shard(self, spill: Spill, shard: int, curvature: Curvature) -> _Totals:
        """A shard holds all the rows of its clusters, so it needs nothing more from the source."""

        def revisit(new: Callable[[], Summary[Scores]], label: str = "") -> Plan[Any]:
            yield from ()
            summary = new()
            for scores in spill.read(shard):
                summary.update(scores)
            return summary

        new_sums = partial(
            ClusterSums, curvature.factors.gram.layout, None, curvature.factors if self._jackknife else None
        )
        return run_here(self._totals(run_here(revisit(new_sums)), curvature, revisit))

    def _describe(self, count: int, kind: str) -> str:
        return f"errors clustered by {self._name} ({count:,} clusters, {kind})"

    def _uncertainty(self, solution: Solution, digest: Digest, jackknife: Jackknife) -> Uncertainty:
        count, factors = digest.clusters, solution.curvature.factors
        if not factors.rank:
            return plain(solution, self._describe(count, "CR1"), Sandwich(factors.inverse, None))
        if count < 2:
            raise SteelyardError(
                f"cluster={quoted(self._name)} has one value in the rows that count; it needs at least two."
            )
        nested = digest.nested & factors.free
        # Levels nested in clusters cost no degrees of freedom between clusters.
        spare = solution.rows - solution.rank + int(nested.sum())
        meat = digest.meat * (count / (count - 1) * (solution.rows - 1) / max(spare, 1))
        if jackknife.scores:
            meat = outer_products(sparse.vstack(jackknife.scores, format="csr")) + meat
        decided = jackknife.decided | touched_by(solution.curvature.basis, sparse.diags_array(nested * 1.0))
        method = self._describe(count, "jackknife" if jackknife.scores else "CR1")
        reason = "one cluster alone identifies it, so its error is unknown"
        return replace(
            plain(solution, method, Sandwich(factors.inverse, meat)),
            df=jackknife.degrees_of_freedom(count),
            withheld=dict.fromkeys(np.flatnonzero(decided).tolist(), reason),
            clusters=count,
        )
