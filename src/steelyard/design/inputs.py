"""The kinds of column that a model was fitted to, so that new rows are read the same way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.source import Intent, Schema
from steelyard.design.values import column_value, parse_times


def kind_of(name: str, dtype: pl.DataType) -> str:
    """text, date, time (with any zone after a space), duration, list, or number."""
    if dtype == pl.List:
        return "list"
    value = column_value(name, dtype)
    if value.kind == "time":
        return "date" if dtype == pl.Date else f"time {value.zone or ''}".strip()
    return value.kind if value.kind in ("text", "duration") else "number"


@dataclass(frozen=True)
class Inputs:
    kinds: Mapping[str, str]
    orders: Mapping[str, Sequence[str]]
    """Of the columns that declared one."""

    @classmethod
    def of(cls, schema: Schema, names: Sequence[str]) -> Inputs:
        orders = {name: dtype.categories.to_list() for name in names if isinstance(dtype := schema[name], pl.Enum)}
        return cls({name: kind_of(name, schema[name]) for name in names}, orders)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Inputs:
        kinds = {name: str(kind) for name, kind in dict(record["kinds"]).items()}
        return cls(kinds, {name: list(map(str, order)) for name, order in dict(record["orders"]).items()})

    @property
    def intent(self) -> Intent:
        """Otherwise the type guessed for a text file's column would depend on which rows it happens to hold."""
        return Intent(text=frozenset(name for name, kind in self.kinds.items() if kind == "text"))

    def schema_for(self, schema: Schema) -> dict[str, pl.DataType]:
        """The types of these columns after `adapt`."""
        return {name: self._type_for(name, dtype) for name, dtype in schema.items()}

    def check_alike(self, schema: Schema) -> None:
        """For rows that are to be fitted along with the earlier ones."""
        for name, trained in self.kinds.items():
            if schema[name] != pl.Null and (given := kind_of(name, schema[name])) != trained:
                raise SteelyardError(
                    f"{quoted(name)} held a {trained} when the model was fitted, but now holds a {given}."
                )

    def _type_for(self, name: str, dtype: pl.DataType) -> pl.DataType:
        (trained, _, zone), given = self.kinds[name].partition(" "), kind_of(name, dtype).partition(" ")[0]
        times = ("date", "time")
        if trained in times and (given in (*times, "text") or dtype == pl.Null):
            return pl.Date() if trained == "date" else pl.Datetime("us", zone or None)
        if given != trained and "text" not in (given, trained) and dtype != pl.Null:
            raise SteelyardError(f"{quoted(name)} held a {trained} when the model was fitted, but now holds a {given}.")
        if given == "text":
            return pl.Enum(self.orders[name]) if name in self.orders else pl.String()
        return dtype

    @staticmethod
    def adapt(frame: pl.DataFrame, schema: Schema) -> pl.DataFrame:
        """Times go to the training zone: the hour of an instant depends on it."""
        changed = [
            name for name, dtype in schema.items() if dtype.is_temporal() and frame.get_column(name).dtype != dtype
        ]
        return (
            frame.with_columns(_as_time(frame.get_column(name).alias(""), schema[name]).alias(name) for name in changed)
            if changed
            else frame
        )


def _as_time(series: pl.Series, dtype: pl.DataType) -> pl.Series:
    zone = getattr(dtype, "time_zone", None)
    if not series.dtype.is_temporal():
        series = parse_times(series.cast(pl.String), zone)
    elif series.dtype == pl.Date:
        series = series.cast(pl.Datetime("us"))
    if zone and getattr(series.dtype, "time_zone", None):
        return series.dt.convert_time_zone(zone).cast(dtype)
    return series.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null").cast(dtype)
