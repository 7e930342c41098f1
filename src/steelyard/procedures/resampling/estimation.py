"""`estimate` by resampling: of a user's function, or of named statistics."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, counted
from steelyard.contracts.plan import Plan
from steelyard.contracts.source import POSITION, Table, column
from steelyard.contracts.workspace import Workspace
from steelyard.design.dropping import no_usable_rows
from steelyard.design.population import Population
from steelyard.design.structure import Marked, Marker
from steelyard.design.weights import product
from steelyard.kernels.hashing import stream
from steelyard.models.contract import Problem, Units
from steelyard.models.statistics.functions import Function, FunctionProblem, Terms
from steelyard.models.statistics.problem import StatisticsProblem
from steelyard.models.statistics.statistic import Statistics
from steelyard.procedures.estimating.estimation import Estimation
from steelyard.procedures.findings import Findings, Measures, Term, Trace
from steelyard.procedures.options import Options
from steelyard.procedures.resampling.centre import find_centre
from steelyard.procedures.resampling.judging import SHARED_REPLICATES, Judgement, judge, shared_replicates
from steelyard.procedures.resampling.pools import Drawn, Sizes, draw_pools
from steelyard.procedures.resampling.schemes import Resampler, describe

MOST_GROUPS = 10_000
_TRACED_GROUPS = 100
_CHUNKS_FOR_STATISTICS = 2


@dataclass(frozen=True, eq=False)
class Resampling:
    table: Table
    population: Population
    options: Options
    workspace: Workspace

    def __post_init__(self) -> None:
        if (groups := len(self.population.group_rows)) > MOST_GROUPS:
            raise SteelyardError(
                f"Resampling works on one group at a time, and on at most {MOST_GROUPS:,}; by= makes {groups:,}. "
                "Named statistics with inference='auto' take many more."
            )

    def of_function(self, function: Function) -> Plan[Findings]:
        marker = function.marker(self.population.structure, self.table.schema)
        drawn = yield from self._draw(function.columns, marker, np.inf)
        used = int(sum(pool.rows for pool in drawn.pools))
        if not used:
            raise no_usable_rows(drawn.dropped, sum(self.table.part_rows))

        def build(frames: Iterator[pl.DataFrame]) -> Problem:
            frame, marked = self._load(marker, frames)
            return FunctionProblem(function, frame.select(map(column, function.columns)), *self._units(marked))

        returned, judgements = [], []
        for group in range(len(drawn.pools)):
            resampler = self._resampler(drawn, group, build)
            centre = yield from find_centre(resampler)
            returned.append(centre.terms)
            judgements.append(
                (yield from self._judge(_with_terms(resampler, centre.terms), centre.estimates, centre.bias))
            )
        yield from self._pair(judgements, lambda at: _with_terms(self._resampler(drawn, at, build), returned[at]))
        names = [terms.names(function.name) for terms in returned]
        chunks = max(len(pool.chunks) for pool in drawn.pools)
        pieced = f"The rows do not fit in memory, so the estimate is pieced together from {counted(chunks, 'part')}."
        findings = Findings(self.population.labels, [], "", used, drawn.dropped, notes=[pieced] * (chunks > 1))
        return self._findings(findings, names, judgements, drawn)

    def of_statistics(self, statistics: Statistics) -> Plan[Findings]:
        """The estimates are exact, whatever their error bars come from."""
        plain = replace(self.options, inference="none")
        findings = yield from Estimation(statistics, self.table, self.population, plain, self.workspace).plan()
        marker = statistics.marker(self.population.structure, self.table.schema)
        if any(statistic.is_total for statistic in statistics.statistics):
            # Which rows are missing is a matter of chance, and a total depends on it.
            marker = replace(marker, needs=((),))
        drawn = yield from self._draw((), marker, _CHUNKS_FOR_STATISTICS)

        def build(frames: Iterator[pl.DataFrame]) -> Problem:
            marked = self._load(marker, frames)[1]
            return StatisticsProblem(statistics, marked, *self._units(marked), self.workspace)

        judgements = []
        for group in range(len(drawn.pools)):
            estimates = np.array([term.measures.estimate[group] for term in findings.terms])
            judgements.append((yield from self._judge(self._resampler(drawn, group, build), estimates, None)))
            judgements[-1].measures.rows = np.array([term.measures.rows[group] for term in findings.terms])
        yield from self._pair(judgements, lambda at: self._resampler(drawn, at, build))
        names = [term.name for term in findings.terms]
        found = self._findings(findings, [names] * len(judgements), judgements, drawn)
        for term, statistic in zip(found.terms, statistics.statistics, strict=True):
            if bare := statistic.bare:
                term.measures.lower, term.measures.upper = np.clip(
                    [term.measures.lower, term.measures.upper], *bare.bounds
                )
        return replace(
            found, terms=[replace(a, signed=b.signed) for a, b in zip(found.terms, findings.terms, strict=True)]
        )

    def _draw(self, columns: Sequence[str], marker: Marker, most_chunks: float) -> Plan[Drawn]:
        sizes = Sizes.fitting(self.table, tuple({*columns, *marker.columns}), self.workspace)
        sizes = replace(sizes, most_chunks=most_chunks)
        return draw_pools(self.table, columns, marker, self.population, sizes, self.options.seed, self.workspace)

    def _load(self, marker: Marker, frames: Iterator[pl.DataFrame]) -> tuple[pl.DataFrame, Marked]:
        """In the order of the data, or of time."""
        frame = pl.concat(frames, rechunk=True)
        if not frame.get_column(POSITION).is_sorted():
            frame = frame.sort(POSITION)
        marked = marker(frame)
        if marked.time is None:
            return frame, marked
        frame = frame[np.argsort(marked.time, kind="stable")]
        return frame, marker(frame)

    def _units(self, marked: Marked) -> tuple[Units, Floats | None]:
        """Also the rows' own weights, which multiply those of a resample."""
        clusters = marked.unit if self._unit == "cluster" else None
        copies = marked.frequency if self._unit == "row" else None
        units = Units(marked.rows, clusters, copies, self.population.stratum_of(marked), marked.time)
        return units, product(marked.sampling, marked.frequency if copies is None else None)

    @property
    def _unit(self) -> str:
        roles = self.population.structure.roles
        return "cluster" if "cluster" in roles else "time point" if "time" in roles else "row"

    @property
    def _joint(self) -> bool:
        return self._unit != "row" and len(self.population.group_rows) > 1 and self.options.inference != "none"

    def _resampler(self, drawn: Drawn, group: int, build: Callable[[Iterator[pl.DataFrame]], Problem]) -> Resampler:
        # How many rows fall into a group is itself a matter of chance.
        poisson = self.options.draws == "poisson" if self.options.draws else len(drawn.pools) > 1
        return Resampler(drawn.pools[group], build, self.options, stream(self.options.seed, "group", group), 0, poisson)

    def _fills_its_strata(self, resampler: Resampler) -> bool:
        """Then the design, and not chance, set the group's size."""
        if self.population.strata is None or not resampler.pool.whole or not resampler.pool.chunks:
            return False
        met = np.flatnonzero(resampler.first().population)
        return bool(self.population.stratum_rows[met].sum() == resampler.pool.rows)

    def _judge(self, resampler: Resampler, estimates: Floats, bias: Floats | None) -> Plan[Judgement]:
        if resampler.poisson and not self.options.draws and self._fills_its_strata(resampler):
            resampler = replace(resampler, poisson=False)
        return judge(resampler, estimates, bias, self._unit)

    def _pair(self, judgements: list[Judgement], resampler_of: Callable[[int], Resampler]) -> Plan[None]:
        """Groups that share clusters or times get replicates in common."""
        span = max(judgement.span for judgement in judgements) or 1.0
        for group, judgement in enumerate(judgements if self._joint else ()):
            terms = len(judgement.measures.rows)
            sketch = np.zeros((terms, SHARED_REPLICATES))
            if judgement.replicates:
                sketch = yield from shared_replicates(resampler_of(group), terms, span)
            judgement.measures.sketch = (sketch / judgement.measures.error[:, None]).astype(np.float32)

    def _findings(self, base: Findings, names: list[list[str]], judgements: list[Judgement], drawn: Drawn) -> Findings:
        """Every group gets every term, whichever ones its own rows gave."""
        drawn.store.discard()
        every = list(dict.fromkeys(name for own in names for name in own))
        parts = []
        for own, judgement, pool in zip(names, judgements, drawn.pools, strict=True):
            absent = Measures.of(np.array([np.nan]), np.array([pool.rows]))
            absent.sketch = np.zeros((1, judgement.measures.sketch.shape[1]), np.float32)
            places = {name: place for place, name in enumerate(own)}
            parts.append(Measures.concatenate([judgement.measures, absent]).take([places.get(n, -1) for n in every]))
        measures = Measures.concatenate(parts)
        terms = [
            Term(name, measures.take(slice(at, None, len(every))), joint=self._joint, smooth=True)
            for at, name in enumerate(every)
        ]
        resampled = [judgement for judgement in judgements if judgement.replicates]
        largest = max(resampled, key=lambda one: one.measures.rows.max(), default=None)
        method = ""
        if largest and largest.replicates:
            method = f" from {describe(largest.replicates, self._unit, largest.block)}"
            method += ", in the largest group" * (len(judgements) > 1)
        traces = [_trace(own, judgement) for own, judgement in zip(names, judgements, strict=True)]
        return replace(base, terms=terms, method=method, traces=traces if len(traces) <= _TRACED_GROUPS else ())


def _with_terms(resampler: Resampler, terms: Terms) -> Resampler:
    def name(problem: Problem) -> Problem:
        assert isinstance(problem, FunctionProblem)
        return replace(problem, terms=terms)

    kept = {number: replace(chunk, problem=name(chunk.problem)) for number, chunk in resampler.kept.items()}
    return replace(resampler, build=lambda frames: name(resampler.build(frames)), kept=kept)


def _trace(names: list[str], judgement: Judgement) -> Trace | None:
    if (found := judgement.replicates) is None:
        return None
    seconds = np.maximum.accumulate([batch.finished for batch in found.batches]) - found.started
    return Trace(names, found.roots, seconds, found.running_errors())
