"""Synthetic regression data of any size. Any part can be made alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.contracts.excerpt import Extent
from steelyard.contracts.source import NO_INTENT, Intent, Source, Table
from steelyard.contracts.workspace import Workspace
from steelyard.sources import cutting
from steelyard.sources.table import PieceTable, frame_rows

_Draw = Callable[[np.random.Generator, Floats], np.ndarray]
OUTCOMES: dict[str, tuple[pl.DataType, _Draw]] = {
    "linear": (pl.Float64(), lambda rng, eta: rng.normal(eta)),
    "logistic": (pl.Int64(), lambda rng, eta: (rng.logistic(eta) > 0).astype(np.int64)),
    "poisson": (pl.Int64(), lambda rng, eta: rng.poisson(np.exp(eta))),
    "gamma": (pl.Float64(), lambda rng, eta: rng.gamma(2.0, np.exp(eta) / 2)),
}
_INTERCEPT = -0.5
_LEVEL_SPREAD = 0.3
_MOST_PIECES = 10_000


@dataclass(frozen=True)
class Simulation(Source):
    kind: str
    rows: int
    width: int
    factors: tuple[int, ...]
    correlation: float
    clusters: int | None
    seed: int

    @property
    def label(self) -> str:
        return "the simulated data"

    @cached_property
    def schema(self) -> dict[str, pl.DataType]:
        schema = {"y": OUTCOMES[self.kind][0]}
        schema |= {f"x{j + 1}": pl.Float64() for j in range(self.width)}
        schema |= {f"f{k + 1}": pl.String() for k in range(len(self.factors))}
        return schema | ({"cluster": pl.Int64()} if self.clusters else {})

    @property
    def columns(self) -> Sequence[str]:
        return list(self.schema)

    @cached_property
    def _slopes(self) -> Floats:
        """Random signs and sizes, scaled so that together the columns have variance one half."""
        slopes = self._generator(0).uniform(-1, 1, self.width)
        variance = (1 - self.correlation) * slopes @ slopes + self.correlation * slopes.sum() ** 2
        return slopes / np.sqrt(2 * variance) if self.width else slopes

    @cached_property
    def _levels(self) -> list[tuple[pl.Series, Floats]]:
        """Each factor's labels and effects. The first level, the reference, has none."""
        levels = []
        for index, count in enumerate(self.factors):
            labels = pl.Series([f"L{level + 1:0{len(str(count))}}" for level in range(count)])
            effects = self._generator(1, index).normal(0, _LEVEL_SPREAD, count)
            effects[0] = 0.0
            levels.append((labels, effects))
        return levels

    @property
    def coefficients(self) -> dict[str, float]:
        truth = {"Intercept": _INTERCEPT} | {f"x{j + 1}": float(b) for j, b in enumerate(self._slopes)}
        for index, (labels, effects) in enumerate(self._levels):
            names = (f"f{index + 1}[T.{label}]" for label in labels[1:])
            truth.update(zip(names, effects[1:].tolist(), strict=True))
        return truth

    def open(self, columns: Sequence[str], workspace: Workspace, intent: Intent = NO_INTENT) -> Table:
        batch = frame_rows(len(self.schema))
        excerpt = intent.excerpt and replace(intent.excerpt, stretches=cutting.packed(intent.excerpt.stretches))
        rows = self.rows if excerpt is None else min(self.rows, -(-excerpt.stretches[-1].stop // batch) * batch)
        step = batch * -(-rows // (batch * _MOST_PIECES))
        pieces = [_Batches(self, start, min(step, rows - start)) for start in range(0, rows, step)]
        table = PieceTable({name: self.schema[name] for name in columns}, pieces, identity=self.__repr__)
        return cutting.as_wanted(table, excerpt, workspace)

    def extent(self, patient: Callable[[], bool]) -> Extent:
        """Any rows are as fair a sample as any others, so an excerpt takes the first."""
        return Extent(self.rows, self.rows, shuffled=True)

    def _generator(self, *stream: int) -> np.random.Generator:
        return np.random.Generator(np.random.SFC64(np.random.SeedSequence(self.seed, spawn_key=stream)))

    def make(self, start: int, rows: int, columns: Sequence[str]) -> pl.DataFrame:
        """The batch that begins at `start`. Labels are drawn first, as they are often wanted alone."""
        rng = self._generator(2, start)
        made = {}
        eta = np.full(rows, _INTERCEPT)
        for index, (labels, effects) in enumerate(self._levels):
            codes = rng.integers(0, len(labels), rows)
            made[f"f{index + 1}"] = labels.gather(codes)
            eta += effects[codes]
        if self.clusters:
            made["cluster"] = pl.Series(rng.integers(0, self.clusters, rows))
        if not made.keys() >= set(columns):
            x = rng.standard_normal((self.width, rows))
            x *= np.sqrt(1 - self.correlation)
            x += np.sqrt(self.correlation) * rng.standard_normal(rows)
            made.update({f"x{j + 1}": pl.Series(values) for j, values in enumerate(x)})
            made["y"] = pl.Series(OUTCOMES[self.kind][1](rng, eta + self._slopes @ x))
        return pl.DataFrame({name: made[name] for name in columns})


@dataclass(frozen=True)
class _Batches:
    simulation: Simulation
    start: int
    rows: int
    label = "the simulated data"

    def read(self, columns: Sequence[str], threads: bool) -> Iterator[pl.DataFrame]:
        batch = frame_rows(len(self.simulation.schema))
        for offset in range(0, self.rows, batch):
            yield self.simulation.make(self.start + offset, min(batch, self.rows - offset), columns or ["y"])
