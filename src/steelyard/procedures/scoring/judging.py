"""Scores of many predictions of the same rows in memory, such that any two can be compared.

A score comes as *marks*: its value, and then its value without each bucket of the rows in turn. The difference of two
scores' marks is the marks of their difference, so the jackknife pairs them at no further cost.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Codes, Floats
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.plan import run_here
from steelyard.contracts.workspace import Workspace
from steelyard.design.program import Program
from steelyard.kernels.hashing import permutation, stream
from steelyard.kernels.keys import zero_codes
from steelyard.models.contract import critical_value
from steelyard.models.statistics.aggregate import Found, Setting
from steelyard.models.statistics.statistic import Statistics
from steelyard.models.target import Target
from steelyard.procedures.scoring.scores import DERIVED, Outcomes, Score
from steelyard.sources.frames import PolarsFrame
from steelyard.summaries.batches import Batch, Batches

BUCKETS, TIME_BLOCKS, LEAST_BUCKETS = 60, 20, 8


def error_of(marks: Floats) -> Floats:
    """The standard error, along the last axis."""
    return np.sqrt((marks.shape[-1] - 2) * marks[..., 1:].var(-1))


def degrees_of(marks: Floats) -> Floats:
    return np.array(marks.shape[-1] - 2.0)


def reach_of(marks: Floats, confidence: float) -> Floats:
    """Half the width of the interval."""
    return critical_value(confidence, degrees_of(marks)) * error_of(marks)


def blocks_of(places: Floats, count: int) -> Codes:
    """Runs of about equal size, numbered without gaps. Equal places stay together."""
    edges = np.quantile(places, np.arange(1, count) / count) if len(places) else places
    return np.unique(np.searchsorted(edges, places), return_inverse=True)[1].astype(np.uint32)


@dataclass(frozen=True, eq=False)
class Judge:
    score: Score
    target: Target
    frame: pl.DataFrame
    """With any columns that the score names."""
    y: Floats
    baseline: Floats
    weights: Floats | None
    buckets: Codes

    def __post_init__(self) -> None:
        if self.score.at_k:
            raise SteelyardError("precision_at_k is for a plain evaluate. Use average_precision, which ranks too.")

    def __call__(self, lines: Floats) -> Floats:
        """A row without a prediction is given the baseline's."""
        rows = Outcomes(self.target, self.y, self.filled(lines), self.baseline)
        with np.errstate(all="ignore"):
            return self._of_function(rows) if self.score.function else self._of_statistic(rows)

    def filled(self, lines: Floats) -> Floats:
        return lines if np.isfinite(lines.sum()) else np.where(np.isfinite(lines).all(0), lines, self.baseline)

    def take(self, rows: np.ndarray) -> Judge:
        weights, buckets = None if self.weights is None else self.weights[rows], self.buckets[rows]
        own = np.unique(buckets, return_inverse=True)[1].astype(np.uint32)
        return Judge(self.score, self.target, self.frame[rows], self.y[rows], self.baseline[:, rows], weights, own)

    @cached_property
    def sign(self) -> float:
        """One if a higher score is better, and otherwise minus one: found by scoring the outcomes themselves."""
        perfect = self.target.perfect(self.y)
        best, constant, shuffled = (
            self(lines)[0] for lines in (perfect, self.baseline, perfect[:, permutation(stream("sign"), len(self.y))])
        )
        gap = best - shuffled if best != shuffled and np.isfinite(shuffled) else best - constant
        if not abs(gap) > 0:
            raise SteelyardError(
                f"The score {quoted(self.score.name)} is no different for perfect predictions than for random ones on "
                f"{len(self.y):,} rows, so it cannot rank models. Are there too few events?"
            )
        return float(np.sign(gap))

    @cached_property
    def _count(self) -> int:
        return int(self.buckets.max(initial=0)) + 1

    def _of_function(self, rows: Outcomes) -> Floats:
        marks = [self.score.call(rows, self.weights)]
        for bucket in range(self._count):
            own = self.buckets != bucket
            some = Outcomes(self.target, rows.y[own], rows.lines[:, own], rows.baseline[:, own])
            marks.append(self.score.call(some, None if self.weights is None else self.weights[own]))
        return np.array(marks)

    def _columns(self, rows: Outcomes) -> pl.DataFrame:
        assert self.score.statistic
        names = self.score.statistic.columns
        return pl.DataFrame({n: rows.column(n, self.score.costs) if n in DERIVED else self.frame[n] for n in names})

    @cached_property
    def _compiled(self) -> tuple[Statistics, Program]:
        some = Outcomes(self.target, self.y[:1], self.baseline[:, :1], self.baseline[:, :1])
        frame = replace(self, frame=self.frame[:1])._columns(some)
        statistics = Statistics.parse({self.score.name: self.score.text("")}, PolarsFrame(frame))
        exprs = [argument.compile(frame.schema) for argument in statistics.arguments]
        return statistics, Program(exprs, [self.score.name] * len(exprs))

    def _of_statistic(self, rows: Outcomes) -> Floats:
        (statistics, program), count = self._compiled, self._count
        values, buckets, weights = [one.to_numpy() for one in program(self._columns(rows))], self.buckets, self.weights
        if not (usable := np.isfinite(values).all(0)).all():
            values, buckets = [line[usable] for line in values], buckets[usable]
            weights = None if weights is None else weights[usable]
        batch = Batch(dict(enumerate(values)), zero_codes(len(buckets)), buckets, weights)
        batches = Batches(1, zero_codes(count), len(buckets), batch)

        def marks(found: Found) -> Floats:
            if found.value is None:
                return np.append(found.estimates, np.full(count, np.nan))
            rest = (found.tally.totals - found.tally.left_out) * count / max(count - 1, 1)
            return np.append(found.estimates, found.value(rest, zero_codes(count)))

        def spread(found: Found) -> tuple[Floats, Floats]:
            return error_of(own := marks(found))[None], degrees_of(own)[None]

        setting = Setting(Workspace(), weights is not None, 0.95, weights is None, spread=spread)
        (statistic,) = statistics.statistics
        return statistic([marks(run_here(aggregate.find(batches, setting))) for aggregate in statistic.aggregates])
