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
    whitening: Floats
    """Steps are taken in the dense columns times this, which were uncorrelated in the first rows."""

    @property
    def lanes(self) -> int:
        return len(self.rates) * (1 + self.replicas)

    def starts(self, layout: Layout) -> Floats:
        """Replicas start scattered, so that they stay apart in any direction that the rows have not yet settled."""
        points = _aligned((layout.width, -(-self.lanes // 8) * 8))
        draws = uniforms(stream(self.seed, "starts"), layout.width * self.replicas) + 2.0**-54
        scales = np.where(np.arange(layout.width) < layout.dense, layout.dense**-0.5, 1.0) * self.doubt
        scattered = special.ndtri(draws).reshape(layout.width, -1) * scales[:, None]
        points[:, len(self.rates) : self.lanes] = np.repeat(scattered, len(self.rates), 1)
        return points


def _aligned(shape: tuple[int, int]) -> Floats:
    """Zeros, of which no eight straddle two cache lines."""
    spare = np.zeros(shape[0] * shape[1] + 8)
    return spare[-spare.ctypes.data // 8 % 8 :][: len(spare) - 8].reshape(shape)


class Lesson:
    """A block, with all the work done that need not wait its turn."""

    def __init__(self, pace: Pace, rows: Rows) -> None:
        x, self.rows, self.weights = rows.x, rows, rows.weight
        self.census, self.gram = Census(x.layout, pace.family), Gram(replace(x.layout, sparse=0))
        self.census.update(rows)
        self.gram.update((x, self.weights))
        dense, rest = x.dense.array(), x.beyond_dense()
        self.entries = (
            dense.T @ pace.whitening,
            rest.indptr.astype(np.int32),
            rest.indices.astype(np.int32),
            rest.data.copy(),
        )
        lines = [rows.y, *dense[1:], *np.cos(2.4 * x.codes)] if len(rows) else []
        self.order = np.array([(own[0], own[-1], own.sum(), own @ own, own[1:] @ own[:-1]) for own in lines]).T


class Learner:
    def __init__(self, pace: Pace, layout: Layout, intercept: float = 0.0) -> None:
        self.pace, self.layout = pace, layout
        self.points = pace.starts(layout)
        self.points[0] += intercept
        self.lags, self.seen, self.clock = (
            _aligned(self.points.shape),
            np.zeros((2, layout.width)),
            np.array([0.0, 0, 1, 0]),
        )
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

    def averages(self, rate: int) -> Floats:
        """By column and replica, of which the first is the fit itself."""
        own, dense = slice(rate, self.pace.lanes, len(self.pace.rates)), self.layout.dense
        found = self.points[:, own] - self.lags[:, own] / (self.clock[1] or 1)
        found[:dense] = self.pace.whitening @ found[:dense]
        return found

    def update(self, lesson: Lesson) -> None:
        self.census.merge(lesson.census)
        if not len(rows := lesson.rows):
            return
        pace, first, period, weights = self.pace, self.rows, self.period, lesson.weights
        self.gram.merge(lesson.gram)
        firsts, lasts, *sums = lesson.order
        self.neighbours[1:] += sums
        self.neighbours[3] += firsts * (self.neighbours[0] if first else firsts)
        self.neighbours[0] = lasts
        times, forecasts = np.arange(first, first + len(rows), dtype=np.uint64), np.empty((len(pace.rates), len(rows)))
        offsets = np.zeros(len(rows)) if rows.offset is None else rows.offset.copy()
        rates, memory = np.tile(pace.rates / pace.information, 1 + pace.replicas), pace.half_life / math.log(2)
        sgd.learn(
            lesson.entries,
            (rows.y.copy(), offsets, weights, times if rows.clusters is None else rows.clusters.copy()),
            (LINKS[pace.family.link_name], memory, rates, _DRAWS, stream(pace.seed, "replicas")),
            (self.points, self.lags, self.seen, self.clock),
            forecasts,
        )
        while period < self.period:
            self.losses, period = (
                np.pad(self.losses[:, ::2] + self.losses[:, 1::2], ((0, 0), (0, _PERIODS // 2))),
                2 * period,
            )
        starts = np.maximum(np.arange(first // period * period, self.rows, period) - first, 0)
        deviances = (pace.family.terms(rows.y, line).deviance * weights for line in forecasts)
        sums = [np.add.reduceat(line, starts) for line in (weights, *deviances)]
        self.losses[:, first // period :][:, : len(starts)] += sums

    def correlations(self) -> Floats:
        """Between neighbouring rows: of the outcome, and then of each term."""
        mean, square, product = self.neighbours[1:] / self.rows
        variance = square - mean * mean
        return np.where(variance > 1e-9 * square, (product - mean * mean) / variance, 0.0)

    def moved(self, layout: Layout, places: Indices) -> Learner:
        """A copy, with the columns at new places."""
        new = Learner(self.pace, layout)
        new.points[places], new.lags[places], new.seen[:, places] = self.points, self.lags, self.seen
        new.clock, new.losses, new.neighbours = self.clock.copy(), self.losses.copy(), self.neighbours.copy()
        new.census = self.census.moved(layout, places)
        new.gram = self.gram.moved(new.gram.layout, places[: self.gram.layout.width])
        return new

    def to_record(self) -> dict[str, Any]:
        numbers = np.array([self.pace.half_life, self.pace.information, self.pace.doubt])
        pace = {"rates": self.pace.rates, "replicas": self.pace.replicas, "seed": self.pace.seed, "numbers": numbers}
        sums = {"census": self.census.to_record(), "gram": self.gram.to_record()}
        return {name: getattr(self, name) for name in _ARRAYS} | pace | sums | {"whitening": self.pace.whitening}

    @classmethod
    def from_record(cls, record: dict[str, Any], family: Family, layout: Layout) -> Learner:
        rates, (half_life, information, doubt) = record["rates"], records.array(record["numbers"], (3,)).tolist()
        whitening = records.array(record["whitening"], (layout.dense, layout.dense))
        pace = Pace(
            family,
            records.array(rates, (len(rates),)),
            record["replicas"],
            half_life,
            record["seed"],
            information,
            doubt,
            whitening,
        )
        if not 0 < len(rates) <= sgd.MOST_RATES or not 0 < pace.lanes <= record["points"].shape[1]:
            raise ValueError("its lanes are not those of its rates and replicas")
        learner = cls(pace, layout)
        for name in _ARRAYS:
            setattr(learner, name, records.array(record[name], getattr(learner, name).shape))
        learner.census.restored(record["census"])
        learner.gram = records.gram_from_record(record["gram"], learner.gram.layout)
        return learner


_ARRAYS = ("points", "lags", "seen", "clock", "losses", "neighbours")
