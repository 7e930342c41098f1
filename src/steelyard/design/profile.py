"""What each input column usually holds. Drift is measured against it, and explanations draw values from it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats, Indices
from steelyard.design.values import column_value

_POINTS, _MOST_LEVELS = 20, 100
# A rarer label may be somebody's name or address, and a result holds no rows.
_LEAST_ROWS = 5
_TYPES: dict[str, pl.DataType] = {
    "text": pl.String(),
    "boolean": pl.Boolean(),
    "integer": pl.Int64(),
    "number": pl.Float64(),
    "date": pl.Date(),
    "duration": pl.Duration("us"),
}


def canonical(series: pl.Series) -> pl.Series:
    """In the one type of its kind, and with null for NaN and infinity."""
    dtype = series.dtype
    if isinstance(dtype, pl.Datetime):
        return series.dt.cast_time_unit("us")
    if dtype == pl.Date or dtype.is_nested():
        return series
    kind = column_value(series.name, dtype).kind
    kind = "number" if kind == "null" or dtype in (pl.UInt64, pl.Int128, pl.UInt128) else kind
    series = series.cast(_TYPES[kind])
    return series.set(~series.is_finite().fill_null(True), None) if kind == "number" else series


def series_to_record(series: pl.Series) -> dict[str, Any]:
    series = canonical(series)
    kind = next((kind for kind, dtype in _TYPES.items() if dtype == series.dtype), "time")
    return {"kind": kind, "zone": getattr(series.dtype, "time_zone", None), "values": series.to_physical().to_list()}


def series_from_record(name: str, record: Mapping[str, Any]) -> pl.Series:
    dtype = pl.Datetime("us", record["zone"]) if record["kind"] == "time" else _TYPES[record["kind"]]
    return pl.Series(name, record["values"], pl.Int64 if dtype.is_temporal() else dtype).cast(dtype)


@dataclass(frozen=True, eq=False)
class Marginal:
    values: pl.Series
    """Evenly spaced quantiles; or the values, if they are fewer; or the commonest labels."""
    shares: Floats
    """By bin: up to each distinct value, or at each label; above the last, or any other; below the first; missing."""

    @classmethod
    def of(cls, series: pl.Series, prose: bool = False) -> Marginal:
        present = canonical(series).drop_nulls().alias("value")
        if prose or series.dtype.is_nested():
            values = pl.Series(dtype=pl.String)
        elif present.dtype in (pl.String, pl.Boolean):
            counts = present.value_counts().filter(pl.col("count") >= _LEAST_ROWS)
            values = counts.sort("count", "value", descending=[True, False]).head(_MOST_LEVELS)["value"]
        elif present.n_unique() < _POINTS:
            values = present.unique().sort()
        else:
            places = ((np.arange(_POINTS) + 0.5) / _POINTS * len(present)).astype(np.int64)
            values = present.sort().gather(places)
        values = values.alias(series.name)
        return cls(values, cls(values, np.empty(0)).counts(series) / max(len(series), 1))

    @property
    def labelled(self) -> bool:
        return self.values.dtype in (pl.String, pl.Boolean)

    @property
    def grid(self) -> pl.Series:
        return self.values.unique(maintain_order=True)

    def counts(self, series: pl.Series) -> Floats:
        """By bin."""
        present, grid = canonical(series).drop_nulls(), self.grid
        if not len(grid) or not len(present):
            bins: Any = np.full(len(present), len(grid))
        elif self.labelled:
            bins = present.cast(pl.String).replace_strict(grid.cast(pl.String), range(len(grid)), default=len(grid))
        else:
            alike = present.cast(grid.dtype if grid.dtype.is_temporal() else pl.Float64, strict=False).drop_nulls()
            edges, numbers = grid.to_physical().to_numpy(), alike.to_physical().to_numpy()
            bins = np.where(numbers < edges[0], len(grid) + 1, np.searchsorted(edges, numbers))
        found = np.bincount(np.asarray(bins, np.int64), minlength=len(grid) + 2)
        return np.append(found, len(series) - len(bins)).astype(float)

    def bin_name(self, place: int) -> str:
        grid = self.grid
        if place >= len(grid):
            beyond = f"above {_shown(grid[-1])}" if len(grid) and not self.labelled else "other values"
            return [beyond, f"below {_shown(grid[0])}" if len(grid) else "", "missing"][place - len(grid)]
        if self.labelled or not place or len(self.values) < _POINTS:
            return _shown(grid[place])
        return f"over {_shown(grid[place - 1])} up to {_shown(grid[place])}"

    def drawn(self, chances: Floats) -> pl.Series:
        """A usual value for each number in [0, 1). Prose, which has none, is left empty."""
        if not len(self.values):
            return pl.Series(self.values.name, ["" if self.labelled else None] * len(chances), self.values.dtype)
        shares = self.shares[:-3] if self.labelled or len(self.values) < _POINTS else np.ones(len(self.values))
        places: Indices = np.searchsorted(np.cumsum(shares) / shares.sum(), chances).clip(max=len(shares) - 1)
        return self.values.gather(places)


def _shown(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


@dataclass(frozen=True, eq=False)
class Profile:
    rows: int
    columns: dict[str, Marginal]

    @classmethod
    def of(cls, frame: pl.DataFrame, prose: Collection[str] = ()) -> Profile:
        return cls(frame.height, {series.name: Marginal.of(series, series.name in prose) for series in frame})

    def to_record(self) -> dict[str, Any]:
        columns = [[name, series_to_record(one.values), one.shares.tolist()] for name, one in self.columns.items()]
        return {"rows": self.rows, "columns": columns}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Profile:
        columns = {
            name: Marginal(series_from_record(name, values), np.array(shares, float))
            for name, values, shares in record["columns"]
        }
        if any(one.shares.shape != (len(one.grid) + 3,) for one in columns.values()):
            raise ValueError("a column's shares and values differ in number")
        return cls(int(record["rows"]), columns)
