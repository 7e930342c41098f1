"""The jobs that are timed, and the files that they read."""

from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq

FAMILIES = {"linear": "gaussian", "logistic": "binomial", "poisson": "poisson", "gamma": "gamma"}


@dataclass(frozen=True)
class Case:
    title: str
    kind: str
    target: float
    """The least acceptable ratio to the fastest peer."""
    rows: int = 10_000_000
    columns: int = 20
    factors: tuple[int, ...] = (50, 200)
    storage: str = "parquet"

    @property
    def family(self):
        return FAMILIES[self.kind]

    @property
    def numbers(self):
        return [f"x{j + 1}" for j in range(self.columns)]

    @property
    def labels(self):
        return [f"f{k + 1}" for k in range(len(self.factors))]

    def small(self):
        """The same job in miniature, run first so that nobody is timed importing or compiling."""
        return replace(self, rows=20_000, columns=min(self.columns, 20), factors=(5,) * len(self.factors))

    def path(self, folder):
        name = "-".join(map(str, [self.kind, self.rows, self.columns, *self.factors, self.storage]))
        return Path(folder) / f"{name}.{'csv' if self.storage == 'csv' else 'parquet'}"

    def write(self, folder):
        path = self.path(folder)
        if path.exists():
            return
        import steelyard as sy

        data = sy.simulate(self.kind, rows=self.rows, columns=self.columns, factors=self.factors, seed=1)
        if self.storage in ("parquet", "csv", "frame"):
            data.write(path)
            return
        frame, partial = data.collect(), path.with_suffix(".partial")
        if self.storage == "float32":
            pq.write_table(frame.cast(dict.fromkeys(self.numbers, pl.Float32)).to_arrow(), partial)
        elif self.storage == "small groups":
            pq.write_table(frame.to_arrow(), partial, row_group_size=5000)
        elif self.storage == "zstd":
            frame.write_parquet(partial)
        partial.rename(path)


MILLION = 1_000_000
CASES = {
    "logistic": Case("Logistic", "logistic", 10),
    "linear": Case("Least squares", "linear", 10),
    "poisson": Case("Poisson", "poisson", 8, rows=5 * MILLION),
    "gamma": Case("Gamma", "gamma", 8, rows=5 * MILLION),
    "narrow": Case("Logistic, 3 columns", "logistic", 2, columns=3, factors=()),
    "narrow-linear": Case("Least squares, 3 columns", "linear", 2, columns=3, factors=()),
    "wide": Case("Logistic, 500 columns", "logistic", 2, rows=500_000, columns=500, factors=()),
    "wide-linear": Case("Least squares, 500 columns", "linear", 2, rows=500_000, columns=500, factors=()),
    "three-factors": Case("Logistic, three factors", "logistic", 8, rows=5 * MILLION, factors=(50, 200, 1000)),
    "large-factor": Case("Least squares, 5,000 levels", "linear", 8, factors=(50, 5000)),
    "float32": Case("Logistic, float32", "logistic", 8, rows=5 * MILLION, storage="float32"),
    "small-groups": Case("Logistic, row groups of 5,000", "logistic", 8, rows=5 * MILLION, storage="small groups"),
    "zstd": Case("Logistic, Zstandard", "logistic", 8, rows=5 * MILLION, storage="zstd"),
    "csv": Case("Logistic, CSV", "logistic", 2, rows=2 * MILLION, storage="csv"),
    "frame": Case("Logistic, frame in memory", "logistic", 2, rows=100_000, storage="frame"),
    "frame-linear": Case("Least squares, frame in memory", "linear", 2, rows=100_000, storage="frame"),
}
