"""Named statistics and their error bars, from the same passes.

A large group is summed into buckets as it streams by. Small groups are dealt into shards and worked on in memory,
where every unit is a cell of its own. The same plans serve both.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from steelyard.contracts.arrays import Floats
from steelyard.contracts.plan import Plan, View, map_tasks, run_here, summarise, together
from steelyard.contracts.source import POSITION, Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.dropping import no_usable_rows
from steelyard.design.population import MOST_LISTED_CLUSTERS, Population
from steelyard.models.statistics.aggregate import Found, Setting
from steelyard.models.statistics.statistic import Statistic, Statistics
from steelyard.models.statistics.sums import Mean, Proportion
from steelyard.procedures.estimating.buckets import LEAST_BUCKETS
from steelyard.procedures.estimating.concluding import Conclusion, mind_constants
from steelyard.procedures.estimating.jackknife import Cells, Jackknife
from steelyard.procedures.estimating.layout import lay_out
from steelyard.procedures.estimating.notes import dropped_rows, lone_strata, units_of_time
from steelyard.procedures.estimating.observations import Account, Observer
from steelyard.procedures.findings import Findings, Measures, Term
from steelyard.procedures.limits import bucket_draws
from steelyard.procedures.options import Options
from steelyard.summaries.batches import Batches
from steelyard.summaries.partition import LinePartition, Store

_SKETCH_ENTRIES = 1 << 23
_LEAST_SKETCH = 32
_PICTURED_GROUPS = 1000
_DRAWN_BUCKETS = 1024


@dataclass(frozen=True, eq=False)
class Estimation:
    statistics: Statistics
    table: Table
    population: Population
    options: Options
    workspace: Workspace

    @cached_property
    def _observer(self) -> Observer:
        marker = self.statistics.marker(self.population.structure, self.table.schema)
        aggregates = sum(len(statistic.aggregates) for statistic in self.statistics.statistics)
        return lay_out(marker, self.population, aggregates, self.options.seed)

    @cached_property
    def _roles(self) -> set[str]:
        return set(self.population.structure.roles)

    @cached_property
    def _setting(self) -> Setting:
        confidence = None if self.options.inference == "none" else self.options.confidence
        independent = not self._roles & {"cluster", "strata", "sampling_weights"}
        return Setting(
            self.workspace, "sampling_weights" in self._roles, confidence, independent, "strata" in self._roles
        )

    @property
    def _needs_positions(self) -> bool:
        """To put rows into buckets. A quantile of independent rows has no use for them."""
        if "cluster" in self._roles or self._setting.confidence is None:
            return False
        lone = all(len(s.aggregates) == 1 and s.aggregates[0].has_own_limits for s in self.statistics.statistics)
        return not (lone and self._setting.independent)

    def plan(self) -> Plan[Findings]:
        observer, statistics, store = self._observer, self.statistics.statistics, Store(self.workspace)
        columns = observer.marker.columns + (POSITION,) * self._needs_positions
        again = observer.large and not self.statistics.one_pass
        row_bytes = 8 * (1 + len(self.statistics.arguments) + len(self._roles)) if again else None
        view = View(self.table, columns, observer.prepare, row_bytes, light=len(self.statistics.arguments) <= 2)
        means = [s.columns[0] for s in statistics if len(s.aggregates) == 1 and isinstance(s.aggregates[0], Mean)]
        new_account = partial(Account, observer, means, any(map(self._spans_groups, statistics)), store)

        # The account is complete after the first pass, which is before any plan asks for a jackknife.
        accounts: list[Account] = []

        def keep_account() -> Plan[None]:
            accounts.append((yield from summarise(view, new_account, "Adding up")))

        streamed = [
            self._find(statistic, observer.streamed(view, statistic.columns), observer.pooled_cells, accounts)
            for statistic in (statistics if observer.large else ())
        ]
        _, *founds = yield from together([keep_account(), *streamed])
        account = accounts[0]
        if not account.used:
            raise no_usable_rows(account.dropped[0], sum(self.table.part_rows))
        partition = account.partition.flush()
        work = [partial(self._shard, partition, shard, account) for shard in range(partition.shards)]
        parts = yield from map_tasks(work, "Working through groups")
        if observer.large:
            pairs = zip(statistics, founds, strict=True)
            parts.insert(0, [self._measures(s, own, observer.pooled_cells, account) for s, own in pairs])
        store.discard()
        terms = [self._term(s, Measures.concatenate(own), account) for s, *own in zip(statistics, *parts, strict=True)]
        if observer.population is not self.population:
            assert observer.population.groups is not None and self.population.groups is not None
            places = observer.population.groups.find(self.population.groups.keys)
            terms = [replace(term, measures=term.measures.take(places)) for term in terms]
        dropped, notes = dropped_rows(self.statistics, account)
        notes += units_of_time(self.statistics, self.table.schema)
        if "strata" in self._roles and self._setting.confidence:
            notes += lone_strata(account, "cluster" if "cluster" in self._roles else "row")
        return Findings(self.population.labels, terms, self._method, account.used, dropped, notes)

    def _spans_groups(self, statistic: Statistic) -> bool:
        """Whether a group's error depends on the units outside it."""
        return statistic.is_total or "strata" in self._roles

    def _is_joint(self, statistic: Statistic) -> bool:
        return len(self.population.group_rows) > 1 and ("cluster" in self._roles or self._spans_groups(statistic))

    def _jackknife(self, statistic: Statistic, cells: Cells, found: Found, account: Account) -> Jackknife:
        return Jackknife(cells, found.tally, account.shares if self._spans_groups(statistic) else None)

    def _find(
        self, statistic: Statistic, batches: Batches, cells: Cells, accounts: Sequence[Account]
    ) -> Plan[list[Found]]:
        def spread(found: Found) -> tuple[Floats, Floats]:
            return self._jackknife(statistic, cells, found, accounts[0]).spread(found)

        setting = replace(self._setting, alone=len(statistic.aggregates) == 1, spread=spread)
        return together([aggregate.find(batches, setting) for aggregate in statistic.aggregates])

    def _shard(self, partition: LinePartition, shard: int, account: Account) -> list[Measures]:
        held, measures = self._observer.held(partition, shard), []
        for statistic in self.statistics.statistics:
            plan = self._find(statistic, held.batches(statistic.columns), held.cells, [account])
            measures.append(self._measures(statistic, run_here(plan), held.cells, account))
        return measures

    def _measures(self, statistic: Statistic, founds: Sequence[Found], cells: Cells, account: Account) -> Measures:
        if self._setting.confidence is None:
            return Measures.of(statistic([found.estimates for found in founds]), founds[0].tally.rows)
        jackknife, clusters = None, np.full(len(founds[0].estimates), np.nan)
        if all(found.value for found in founds):
            jackknife = self._jackknife(statistic, cells, founds[0], account)
        if jackknife is None or "cluster" not in self._roles:
            return self._conclusion(statistic, account)(founds, jackknife, clusters)
        index, buckets = self.population.clusters, len(self._observer.buckets)
        most = len(index) if index is not None else MOST_LISTED_CLUSTERS
        known = not cells.pooled or most <= buckets
        # How many clusters it takes to fill so many buckets.
        clusters = jackknife.units if known else np.minimum(-buckets * np.log1p(-jackknife.units / buckets), most)
        if not known and len(self.population.group_rows) > 1:
            clusters = np.minimum(clusters, buckets * np.log(buckets))
        measures = self._conclusion(statistic, account)(founds, jackknife, np.minimum(clusters, founds[0].tally.counts))
        measures.clusters = clusters if known else measures.clusters
        return measures

    def _is_proportion(self, statistic: Statistic, account: Account) -> bool:
        aggregate, *others = statistic.aggregates
        if others or not isinstance(aggregate, Mean | Proportion) or self.options.inference in ("robust", "classical"):
            return False
        argument = self.statistics.arguments[aggregate.columns[0]]
        declared = isinstance(aggregate, Proportion) or argument.is_condition(self.table.schema)
        return declared or aggregate.columns[0] in account.binary

    def _conclusion(self, statistic: Statistic, account: Account) -> Conclusion:
        groups, buckets = len(self.population.group_rows), len(self._observer.buckets)
        # A sketch that is only for plots is coarse, and so cannot give single rows away.
        width = min(LEAST_BUCKETS, account.used // (4 * groups)) if groups <= _PICTURED_GROUPS else 0
        if self._is_joint(statistic) and ("cluster" in self._roles or groups * LEAST_BUCKETS * 8 <= _SKETCH_ENTRIES):
            width = max(_SKETCH_ENTRIES // groups, _LEAST_SKETCH)
        return Conclusion(
            statistic,
            self.options.confidence,
            skewed=self.options.inference not in ("robust", "classical"),
            diagnostic=self.options.diagnostic,
            independent=self._setting.independent,
            clustered="cluster" in self._roles,
            stratified="strata" in self._roles,
            proportion=self._is_proportion(statistic, account),
            sketch_width=min(width, buckets),
            draws=self._draws,
        )

    @cached_property
    def _draws(self) -> Floats | None:
        if self.options.inference != "buckets":
            return None
        most = _DRAWN_BUCKETS if len(self.population.group_rows) <= _PICTURED_GROUPS else LEAST_BUCKETS
        return bucket_draws(min(most, len(self._observer.buckets)), self.options.replicates or 1000, self.options.seed)

    def _term(self, statistic: Statistic, measures: Measures, account: Account) -> Term:
        bare, lone = statistic.bare, statistic.aggregates[0] if len(statistic.aggregates) == 1 else None
        proportion = self._is_proportion(statistic, account)
        exact = proportion or (lone is not None and lone.has_own_limits)
        mind_constants(measures, statistic, exact)
        signed = not (bare and (bare.bounds[0] == 0 or proportion))
        joint = self._is_joint(statistic) and ("cluster" in self._roles or measures.sketch.shape[1] > LEAST_BUCKETS)
        return Term(statistic.name, measures, signed, joint, smooth=not exact and self.options.inference == "auto")

    @property
    def _method(self) -> str:
        if self.options.inference == "buckets":
            return f" from {len(self._draws if self._draws is not None else ()):,} resamples of buckets"
        return " with no allowance for skewness" * (self.options.inference in ("robust", "classical"))
