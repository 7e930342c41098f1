"""The Bag of Little Bootstraps (Kleiner et al. 2014), the bootstrap, subsampling and m-out-of-n.

Each gives *roots*: replicates less what they scatter about, on the scale of an estimate from all the rows.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl
from scipy import special

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, counted
from steelyard.contracts.plan import Plan, map_tasks
from steelyard.contracts.workspace import format_bytes
from steelyard.kernels.hashing import stream, uniforms
from steelyard.models.contract import Problem, Solved
from steelyard.procedures.options import Options
from steelyard.procedures.resampling.pools import Pool
from steelyard.procedures.resampling.samples import Sample, replicate_keys

GAMMA = 0.7
REPLICATES = 1000
_BATCH = 50
_WEIGHTS_AT_ONCE = 4_000_000
_LEAST_IN_STRATUM = 5
# Replicates are added until the last 20 have each left the errors within 3% of where they end.
_WINDOW, _SETTLED, _MOST_REPLICATES = 20, 0.03, 300
# Subsets are added until the error of the errors is 2.5%.
_WAVE, _PRECISE, _MOST_SUBSETS = 4, 0.025, 64

Build = Callable[[Iterator[pl.DataFrame]], Problem]


@dataclass(frozen=True, eq=False)
class Chunk:
    problem: Problem
    sample: Sample
    population: Floats
    """The units in each stratum of the whole group."""

    def solve(self, sample: Sample) -> Solved:
        return self.problem.at(sample.rows, sample.weights(self.population))


@dataclass(frozen=True, eq=False)
class Batch:
    roots: Floats
    centre: Floats
    """What the replicates scatter about."""
    size: float
    """Of the subset, in units."""
    population: float
    finished: float = field(default_factory=time.time)


@dataclass(frozen=True, eq=False)
class Replicates:
    scheme: str
    batches: list[Batch]
    """For BLB, one a subset."""
    started: float

    @cached_property
    def roots(self) -> Floats:
        return np.concatenate([batch.roots for batch in self.batches])

    @property
    def size(self) -> float:
        return float(np.mean([batch.size for batch in self.batches]))

    @property
    def population(self) -> float:
        return float(np.mean([batch.population for batch in self.batches]))

    @cached_property
    def _variances(self) -> Floats:
        return np.array([batch.roots.var(0, ddof=1) for batch in self.batches])

    def running_errors(self) -> Floats:
        """After each batch. Variances are averaged, not errors: a subset that meets the tail must count in full."""
        if self.scheme == "blb":
            return np.sqrt(np.cumsum(self._variances, 0) / np.arange(1, len(self.batches) + 1)[:, None])
        ends = np.cumsum([len(batch.roots) for batch in self.batches])
        return _running_errors(self.roots)[np.maximum(ends - 2, 0)]

    @property
    def errors(self) -> Floats:
        return self.running_errors()[-1]

    @property
    def df(self) -> Floats:
        """How well the replicates pin down each error, as degrees of freedom."""
        df = np.full(self.roots.shape[1], len(self.roots) - 1.0)
        if self.scheme == "blb" and len(self.batches) > 1:
            df = np.fmin(df, 2 * len(self.batches) * self._variances.mean(0) ** 2 / self._variances.var(0, ddof=1))
        return df


def _running_errors(roots: Floats) -> Floats:
    """From the first two on."""
    counts = np.arange(1, len(roots) + 1)[:, None]
    squares = np.cumsum(roots * roots, 0) - np.cumsum(roots, 0) ** 2 / counts
    return np.sqrt(np.maximum(squares[1:], 0) / counts[:-1])


def _average(values: Floats) -> Floats:
    """Over the terms that have one."""
    return np.nansum(values, -1) / np.maximum((values == values).sum(-1), 1)


@dataclass(frozen=True, eq=False)
class Resampler:
    pool: Pool
    build: Build
    options: Options
    key: np.uint64
    least: float = 0
    """The fewest units that a subset should have, unless the options give gamma."""
    poisson: bool = False
    block: float | None = None
    kept: dict[int, Chunk] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """A worker loads the rows for itself."""
        return {one.name: getattr(self, one.name) for one in fields(self)} | {"kept": {}}

    def chunk(self, number: int) -> Chunk:
        number %= len(self.pool.chunks)
        return self.first() if self.pool.whole else self.kept.get(number) or self._load(number)

    def _load(self, number: int) -> Chunk:
        problem = self.build(self.pool.frames(number))
        sample = Sample.of(problem.units, stream(self.key, number))
        return Chunk(problem, sample, sample.sizes * self.pool.scales[number])

    def first(self) -> Chunk:
        """The first chunk, which from now on stays in memory."""
        return self.kept.get(0) or self.kept.setdefault(0, self._load(0))

    @cached_property
    def _solved(self) -> Solved:
        return self.first().solve(self.first().sample)

    def subset_size(self, chunk: Chunk) -> int:
        population = float(chunk.population.sum())
        size = population ** (self.options.gamma or GAMMA)
        if self.options.gamma is None:
            size = max(size, self.least)
        if len(chunk.population) > 1:
            size = max(size, _LEAST_IN_STRATUM * population / chunk.population[chunk.population > 0].min())
        # A chunk that was drawn to be one subset is a little more or less than that.
        whole = size > chunk.sample.size * (1.0 if self.pool.whole else 0.9)
        return int(chunk.sample.size if whole else max(round(size), 2))

    def run(self, scheme: str, least_subsets: int = 0) -> Plan[Replicates]:
        started = time.time()
        if scheme == "blb":
            return (yield from self._bag(started, least_subsets))
        if scheme == "bootstrap" and not self.pool.whole:
            raise SteelyardError(
                f"The bootstrap holds every row in memory, and {self.pool.rows:,.0f} rows need a memory_limit of about "
                f"{format_bytes(4.1 * self.pool.chunk_bytes * self.pool.scales.min())}. Or use inference='blb'."
            )
        # Loaded now, so that threads do not each load it.
        self.first()
        total = self.options.replicates or REPLICATES
        step = int(np.clip(total // 20, 2, _BATCH))
        task = self._bootstrap if scheme == "bootstrap" else partial(self._picks, scheme)
        work = [partial(task, start, min(start + step, total)) for start in range(0, total, step)]
        return Replicates(scheme, (yield from map_tasks(work, "Resampling")), started)

    def roots(self, sample: Sample, solved: Solved, population: Floats, key: np.uint64, numbers: range) -> Floats:
        step, found = max(_WEIGHTS_AT_ONCE // max(sample.height, 1), 1), []
        for start in numbers[::step]:
            keys = replicate_keys(key, start, min(start + step, numbers.stop))
            found.append(solved.again(sample.resample(population, keys, self.poisson, self.block)))
        # Blocks that wrap round a short stretch cannot stray far from its mean.
        lost = 0.0 if self.block is None else min((2 * self.block - 1) / sample.count, 0.5)
        return (np.concatenate(found) - solved.values) / np.sqrt(1 - lost)

    def _bootstrap(self, start: int, stop: int) -> Batch:
        chunk, solved = self.first(), self._solved
        roots = self.roots(chunk.sample, solved, chunk.population, stream(self.key, "bootstrap"), range(start, stop))
        return Batch(roots, solved.values, chunk.sample.size, chunk.sample.size)

    def _picks(self, scheme: str, start: int, stop: int) -> Batch:
        chunk, solved = self.first(), self._solved
        again, held, population = scheme == "m-out-of-n", chunk.sample.size, chunk.population.sum()
        size = min(self.subset_size(chunk), int(held if again else held / 2))
        unpicked, values = 1.0 if again else 1 - size / held, []
        for number in range(start, stop):
            # Where the size of the group is a matter of chance, so is that of a sample from it.
            luck = self.poisson * special.ndtri(uniforms(stream(self.key, "size", number), 1)[0])
            drawn = int(np.clip(round(size + luck * np.sqrt(size * unpicked)), 1, held))
            sample = chunk.sample.pick(number, drawn, again)
            values.append(chunk.problem.at(sample.rows, sample.weights(chunk.population * drawn / size)).values)
        scale = np.sqrt(size / population / unpicked)
        return Batch((np.array(values) - solved.values) * scale, solved.values, size, population)

    def _bag(self, started: float, least: int) -> Plan[Replicates]:
        batches: list[Batch] = []
        if self.pool.whole:
            self.first()
        while True:
            numbers = range(len(batches), len(batches) + (self.options.subsets or _WAVE))
            work = [partial(self._little_bootstrap, number) for number in numbers]
            batches += yield from map_tasks(work, "Resampling subsets", 0 if self.pool.whole else self.pool.chunk_bytes)
            found = Replicates("blb", batches, started)
            distinct = found.population / found.size * (1 / self.pool.scales).sum()
            precise = _average((2 * found.df) ** -0.5) <= _PRECISE and len(batches) >= min(least, distinct)
            hopeless = np.isnan(found.errors).all()
            if (
                self.options.subsets
                or precise
                or hopeless
                or len(batches) >= np.clip(distinct, 2 * _WAVE, _MOST_SUBSETS)
            ):
                return found

    def _little_bootstrap(self, number: int) -> Batch:
        chunk, fixed = self.chunk(number), self.options.replicates
        subset = chunk.sample.part(number // len(self.pool.chunks), self.subset_size(chunk))
        solved, key = chunk.solve(subset), stream(self.key, "subset", number)
        roots = self.roots(subset, solved, chunk.population, key, range(fixed or _BATCH))
        while not fixed and len(roots) < _MOST_REPLICATES:
            errors = _running_errors(roots)[-_WINDOW - 1 :]
            if _average(np.abs(errors / errors[-1] - 1)).max() <= _SETTLED:
                break
            more = self.roots(subset, solved, chunk.population, key, range(len(roots), len(roots) + _BATCH))
            roots = np.concatenate([roots, more])
        return Batch(roots, solved.values, subset.size, chunk.population.sum())


def describe(replicates: Replicates, unit: str, block: float | None = None) -> str:
    count, size = counted(len(replicates.roots), "replicate"), counted(replicates.size, unit)
    blocks = "" if block is None else f", in blocks of about {block:,.0f}"
    if replicates.scheme == "blb":
        return f"the Bag of Little Bootstraps ({counted(len(replicates.batches), 'subset')} of {size}, {count}{blocks})"
    if replicates.scheme == "bootstrap":
        return f"the bootstrap ({count}{blocks})"
    return f"{'subsampling' if replicates.scheme == 'subsampling' else 'the m-out-of-n bootstrap'} ({count} of {size})"
