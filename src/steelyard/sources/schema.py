"""One type for each column, where files disagree: widen without loss, or name the conflict."""

from collections.abc import Iterable, Sequence

import polars as pl

from steelyard.contracts.errors import SteelyardError, first_line, quoted
from steelyard.contracts.source import Schema

_EXACT_IN_FLOAT = 2**53


def plain(dtype: pl.DataType) -> pl.DataType:
    """Dictionary codes mean nothing outside their file, so coded text is read as text."""
    return pl.String() if isinstance(dtype, pl.Categorical | pl.Enum) else dtype


def empty_frame(schema: Schema) -> pl.DataFrame:
    return pl.DataFrame(schema={name: plain(dtype) for name, dtype in schema.items()})


def widen(first: pl.DataType, second: pl.DataType) -> pl.DataType | None:
    """A type that holds both, if there is one."""
    if isinstance(first, pl.Null):
        return second
    if first == second or second == pl.Null:
        return first
    if plain(first) == plain(second):
        return pl.String()
    pair = (first, second)
    if all(dtype.is_integer() or dtype == pl.Boolean for dtype in pair):
        return pl.Int128() if pl.UInt64() in pair or pl.Int128() in pair else pl.Int64()
    if all(dtype.is_numeric() or dtype == pl.Boolean for dtype in pair):
        return pl.Float64()
    if all(isinstance(dtype, pl.Date | pl.Datetime) for dtype in pair):
        times = [dtype for dtype in pair if isinstance(dtype, pl.Datetime)]
        if len({dtype.time_zone for dtype in times}) == 1:
            return min(times, key=lambda dtype: ("ns", "us", "ms").index(dtype.time_unit))
    if all(isinstance(dtype, pl.Duration) for dtype in pair):
        return pl.Duration("ns")
    return None


def unify(schemas: Iterable[tuple[str, Schema]], columns: Sequence[str]) -> dict[str, pl.DataType]:
    """The common schema of labelled files. A column that a file lacks is null there."""
    null = pl.Null()
    common: dict[str, pl.DataType] = dict.fromkeys(columns, null)
    origin: dict[str, str] = {}
    for label, schema in schemas:
        for name in columns:
            dtype = schema.get(name, null)
            wider = widen(common[name], dtype)
            if wider is None:
                raise SteelyardError(
                    f"Column {quoted(name)} is {dtype} in {label} but {common[name]} in {origin[name]}. "
                    "Give it one type in all the files."
                )
            if wider is not common[name]:
                common[name], origin[name] = wider, label
    return common


def conform(frame: pl.DataFrame, schema: Schema, label: str) -> pl.DataFrame:
    """The frame with exactly these columns and types."""
    if frame.columns == list(schema) and frame.dtypes == list(schema.values()):
        return frame
    present = {series.name: series for series in frame.get_columns()}
    return pl.DataFrame(
        [_convert(present.get(name), frame.height, dtype, label).alias(name) for name, dtype in schema.items()]
    )


def _convert(series: pl.Series | None, rows: int, dtype: pl.DataType, label: str) -> pl.Series:
    if series is not None and series.dtype == dtype:
        return series
    if series is None or series.null_count() == rows:
        return pl.Series(dtype=dtype).extend_constant(None, rows)
    if dtype.is_float() and series.dtype.is_integer():
        large = series.filter(series.cast(pl.Int128).abs() > _EXACT_IN_FLOAT)
        if len(large):
            raise SteelyardError(
                f"Column {quoted(series.name)} holds {large[0]} in {label} and fractions elsewhere, "
                "and no type holds both exactly. Give it one type in all the files."
            )
    try:
        return series.cast(dtype)
    except pl.exceptions.PolarsError as error:
        raise SteelyardError(f"Cannot read {quoted(series.name)} in {label}: {first_line(error)}.") from error
