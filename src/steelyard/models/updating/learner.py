"""The state of an online fit, which takes blocks strictly in turn."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from steelyard.contracts.arrays import Floats, Indices
from steelyard.design import records
from steelyard.design.rows import Rows
from steelyard.kernels import sgd
from steelyard.kernels.hashing import stream, uniforms
from steelyard.kernels.matrix import Layout
from steelyard.models.glm.census import Census
from steelyard.models.glm.families import Family
from steelyard.models.updating.resumable import spread_over
from steelyard.summaries.gram import Gram

LINKS = {"identity": sgd.IDENTITY, "logit": sgd.LOGIT, "log": sgd.LOG}
_SHARES = (np.arange(2**sgd.DRAW_BITS) + 0.5) / 2**sgd.DRAW_BITS
_DRAWS = np.searchsorted(special.pdtr(np.arange(20), 1.0), _SHARES).astype(float)
_PERIODS, _FIRST_PERIOD = 128, 4


@dataclass(frozen=True, eq=False)
class Pace:
    family: Family
    rates: Floats
    replicas: int
    half_life: float
    seed: int
    information: float
    """Of a typical row."""
    doubt: float
    """How far a coefficient may be from its start."""

    @property
    def lanes(self) -> int:
        return len(self.rates) * (1 + self.replicas)

    def starts(self, layout: Layout) -> Floats:
        """Replicas start scattered, so that they stay apart in any direction that the rows have not yet settled."""
        points = np.zeros((layout.width, len(self.rates), 1 + self.replicas))
        draws = uniforms(stream(self.seed, "starts"), layout.width * self.replicas) + 2.0**-54
        scales = np.where(np.arange(layout.width) < layout.dense, layout.dense**-0.5, 1.0) * self.doubt
        points[:, :, 1:] = (special.ndtri(draws).reshape(layout.width, -1) * scales[:, None])[:, None]
        return points.reshape(layout.width, -1)


class Learner:
    def __init__(self, pace: Pace, layout: Layout, intercept: float = 0.0) -> None:
        self.pace, self.layout = pace, layout
        self.points, self.lags = pace.starts(layout), np.zeros((layout.width, pace.lanes))
        self.points[0] += intercept
        self.seen, self.clock = np.zeros((layout.width, 2)), np.array([0.0, 0.0, 1.0, 0.0])
        self.losses = np.zeros((1 + len(pace.rates), _PERIODS))
        """By period: the weight, and each rate's deviance on rows that it had not yet learned."""
        self.neighbours = np.zeros((4, layout.dense + len(layout.slots)))
        """Of the outcome and each term: the last value, and the sums of values, squares and neighbours' products."""
        self.census, self.gram = Census(layout, pace.family), Gram(replace(layout, sparse=0))

    @property
    def rows(self) -> int:
        return int(self.clock[0])

    @property
    def period(self) -> int:
        return _FIRST_PERIOD << max(math.ceil(math.log2(max(self.rows, 1) / _FIRST_PERIOD / _PERIODS)), 0)

    def averages(self) -> Floats:
        """By column, rate and replica. The first replica is the fit itself."""
        return (self.points - self.lags / (self.clock[1] or 1)).reshape(len(self.points), len(self.pace.rates), -1)

    def update(self, rows: Rows) -> None:
        self.census.update(rows)
        if not len(rows):
            return
        pace, first, period, weights = self.pace, self.rows, self.period, rows.weight
        self.gram.update((rows.x, weights))
        dense, rest, forecasts = rows.x.dense.array(), rows.x.beyond_dense(), np.empty((len(pace.rates), len(rows)))
        self._note_order(np.vstack([rows.y, dense[1:], np.cos(2.4 * rows.x.codes)]))
        times = np.arange(first, first + len(rows), dtype=np.uint64)
        offsets, units = (
            np.zeros(len(rows)) if rows.offset is None else rows.offset,
            times if rows.clusters is None else rows.clusters,
        )
        rates, memory = np.repeat(pace.rates / pace.information, 1 + pace.replicas), pace.half_life / math.log(2)
        sgd.learn(
            (dense.T.copy(), rest.indptr.astype(np.int32), rest.indices.astype(np.int32), rest.data.copy()),
            (rows.y.copy(), offsets.copy(), weights, units.copy()),
            (LINKS[pace.family.link_name], memory, rates, _DRAWS, stream(pace.seed, "replicas")),
            (self.points, self.lags, self.seen, self.clock),
            forecasts,
        )
        while period < self.period:
            self.losses, period = (
                np.pad(self.losses[:, ::2] + self.losses[:, 1::2], ((0, 0), (0, _PERIODS // 2))),
                2 * period,
            )
        periods = times.astype(np.int64) // period
        starts = np.flatnonzero(np.diff(periods, prepend=-1))
        lines = np.vstack([weights, pace.family.terms(rows.y, forecasts).deviance * weights])
        self.losses[:, periods[starts]] += np.add.reduceat(lines, starts, axis=1)

    def _note_order(self, lines: Floats) -> None:
        last = self.neighbours[0]
        products = np.vecdot(lines[:, 1:], lines[:, :-1]) + lines[:, 0] * (last if self.rows else lines[:, 0])
        self.neighbours[1:] += [lines.sum(1), np.vecdot(lines, lines), products]
        self.neighbours[0] = lines[:, -1]

    def correlations(self) -> Floats:
        """Between neighbouring rows: of the outcome, and then of each term."""
        mean, square, product = self.neighbours[1:] / self.rows
        variance = square - mean * mean
        return np.where(variance > 1e-9 * square, (product - mean * mean) / variance, 0.0)

    def moved(self, layout: Layout, places: Indices) -> "Learner":
        """A copy, with the columns at new places."""
        new = Learner(self.pace, layout)
        new.points[places] = self.points
        new.lags, new.seen = (spread_over(lines, places, layout.width) for lines in (self.lags, self.seen))
        new.clock, new.losses, new.neighbours = self.clock.copy(), self.losses.copy(), self.neighbours.copy()
        new.census = self.census.moved(layout, places)
        new.gram = self.gram.moved(new.gram.layout, places[: self.gram.layout.width])
        return new

    def to_record(self) -> dict[str, Any]:
        numbers = np.array([self.pace.half_life, self.pace.information, self.pace.doubt])
        pace = {"rates": self.pace.rates, "replicas": self.pace.replicas, "seed": self.pace.seed, "numbers": numbers}
        sums = {"census": self.census.to_record(), "gram": self.gram.to_record()}
        return {name: getattr(self, name) for name in _ARRAYS} | pace | sums

    @classmethod
    def from_record(cls, record: dict[str, Any], family: Family, layout: Layout) -> "Learner":
        rates, (half_life, *scales) = record["rates"], records.array(record["numbers"], (3,)).tolist()
        pace = Pace(family, records.array(rates, (len(rates),)), record["replicas"], half_life, record["seed"], *scales)
        records.array(record["points"], (layout.width, pace.lanes))
        learner = cls(pace, layout)
        for name in _ARRAYS:
            setattr(learner, name, records.array(record[name], getattr(learner, name).shape))
        learner.census.restored(record["census"])
        learner.gram = records.gram_from_record(record["gram"], learner.gram.layout)
        return learner


_ARRAYS = ("points", "lags", "seen", "clock", "losses", "neighbours")
