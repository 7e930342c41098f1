"""Named statistics of rows in memory, under one set of weights after another."""

from dataclasses import dataclass, replace

import numpy as np

from steelyard.contracts.arrays import Floats, Indices
from steelyard.contracts.plan import run_here
from steelyard.contracts.workspace import Workspace
from steelyard.design.structure import Marked, all_of, is_finite
from steelyard.design.weights import weighted
from steelyard.models.contract import Solved, Units
from steelyard.models.statistics.aggregate import Setting
from steelyard.models.statistics.statistic import Statistic, Statistics
from steelyard.summaries.batches import Batch, Batches


@dataclass(frozen=True, eq=False)
class StatisticsProblem:
    statistics: Statistics
    marked: Marked
    units: Units
    weights: Floats | None
    workspace: Workspace

    def at(self, rows: Indices | None, weights: Floats) -> Solved:
        bound = [_Bound(self, statistic, rows) for statistic in self.statistics.statistics]

        def again(lines: Floats) -> Floats:
            return np.array([one(lines) for one in bound]).T

        return Solved(again(weights[None])[0], again)


class _Bound:
    """One statistic and its rows, which are sorted only once."""

    def __init__(self, problem: StatisticsProblem, statistic: Statistic, rows: Indices | None) -> None:
        self._statistic = statistic
        self._setting = Setting(problem.workspace, sampled=problem.marked.sampling is not None)
        chosen = slice(None) if rows is None else rows
        values = {column: problem.marked.values[column][chosen] for column in statistic.columns}
        usable = all_of([is_finite(line) for line in values.values()])
        self._usable = slice(None) if usable is None else np.flatnonzero(usable)
        self._own = None if problem.weights is None else problem.weights[chosen][self._usable]
        zeros = np.zeros(problem.units.rows if rows is None else len(rows), np.uint32)[self._usable]
        self._rows = Batch({column: line[self._usable] for column, line in values.items()}, zeros, zeros)
        self._batches = Batches(1, np.zeros(1, np.uint32), len(zeros), self._rows)

    def __call__(self, lines: Floats) -> Floats:
        estimates = np.empty((len(self._statistic.aggregates), len(lines)))
        for place, line in enumerate(lines):
            drawn = line[self._usable]
            weights = weighted(drawn, self._own)
            rows = replace(self._rows, weight=weights, counts=drawn if self._setting.sampled else weights)
            batches = replace(self._batches, source=rows)
            for aggregate, own in zip(self._statistic.aggregates, estimates, strict=True):
                own[place] = run_here(aggregate.find(batches, self._setting)).estimates[0]
        return self._statistic(list(estimates))
