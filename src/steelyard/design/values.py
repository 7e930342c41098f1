"""Typed Polars expressions, and the conversions between their kinds."""

from dataclasses import dataclass
from typing import Literal

import polars as pl

from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.source import column
from steelyard.sources.text_types import GAPS, as_time

Kind = Literal["integer", "number", "boolean", "text", "time", "duration", "null"]
_MICROSECONDS_A_DAY = 86_400e6


@dataclass(frozen=True)
class Value:
    expr: pl.Expr
    kind: Kind
    dtype: pl.DataType | None = None
    """As stored, where that matters: a time's zone, an Enum's order, an integer's width."""

    def as_number(self) -> pl.Expr:
        """Float64. Times count days since 1970, and durations count days."""
        if self.kind == "time":
            return self.expr.dt.epoch("us") / _MICROSECONDS_A_DAY
        if self.kind == "duration":
            return self.expr.dt.total_microseconds() / _MICROSECONDS_A_DAY
        if self.kind == "text":
            return self.trimmed().cast(pl.Float64)
        return self.expr if self.kind == "number" else self.expr.cast(pl.Float64)

    def trimmed(self) -> pl.Expr:
        """Text without padding, and with spellings of a gap as null."""
        return self.expr.str.strip_chars().replace(GAPS, None)

    def present(self) -> pl.Expr:
        """With NaN as null, so that comparing it gives null rather than an arbitrary truth."""
        return self.expr.fill_nan(None) if self.kind == "number" else self.expr

    def as_boolean(self) -> pl.Expr:
        if self.kind not in ("boolean", "null"):
            raise SteelyardError(f"Expected a condition such as `x > 0`, not a value of type {self.kind}.")
        return self.expr.cast(pl.Boolean)

    def as_text(self) -> pl.Expr:
        return self.present().cast(pl.String)

    def as_time(self, zone: str | None = None) -> Value:
        """Text without an offset is taken to be in `zone`."""
        if self.kind == "time":
            return self
        if self.kind not in ("text", "null"):
            raise SteelyardError(f"Expected a date or time, not a value of type {self.kind}. Put a date in quotes.")
        dtype = pl.Datetime("us", zone)
        parsed = self.as_text().map_batches(lambda text: parse_times(text, zone), dtype, is_elementwise=True)
        return Value(parsed, "time", dtype)

    @property
    def zone(self) -> str | None:
        return getattr(self.dtype, "time_zone", None)


def unit_note(name: str, value: Value) -> str | None:
    """What a time or duration means as a number."""
    if value.kind not in ("time", "duration"):
        return None
    return f"{name} is in days{' since 1970-01-01' * (value.kind == 'time')}."


def parse_times(text: pl.Series, zone: str | None) -> pl.Series:
    text = text.str.strip_chars().replace(GAPS, None)
    times = as_time(text)
    if times is None:
        odd = next((value for value in text.drop_nulls().head(1000) if as_time(pl.Series([value])) is None), text[0])
        raise SteelyardError(
            f"Cannot read {quoted(odd)} as a date. Write dates like 2024-03-31 and times like 2024-03-31 14:30:00, "
            "all with an offset or all without. Other spellings can confuse day and month."
        )
    if getattr(times.dtype, "time_zone", None):
        return times.dt.convert_time_zone(zone) if zone else times.dt.replace_time_zone(None)
    return times.cast(pl.Datetime("us")).dt.replace_time_zone(zone, ambiguous="earliest")


def column_value(name: str, dtype: pl.DataType) -> Value:
    expr = column(name)
    if dtype.is_integer():
        return Value(expr, "integer", dtype)
    if isinstance(dtype, pl.Decimal) and not dtype.scale:
        return Value(expr.cast(pl.Int128), "integer", pl.Int128())
    if dtype.is_numeric():
        return Value(expr if dtype == pl.Float64 else expr.cast(pl.Float64), "number", dtype)
    if isinstance(dtype, pl.String | pl.Categorical | pl.Enum):
        return Value(expr, "text", dtype)
    if isinstance(dtype, pl.Date | pl.Datetime):
        return Value(expr, "time", dtype)
    if isinstance(dtype, pl.Time):
        return Value(expr.cast(pl.Duration("ns")), "duration")
    if isinstance(dtype, pl.Binary):
        return Value(expr.bin.encode("hex"), "text")
    kinds: dict[type, Kind] = {pl.Boolean: "boolean", pl.Duration: "duration", pl.Null: "null"}
    if type(dtype) not in kinds:
        raise SteelyardError(f"Column {quoted(name)} holds {dtype}; only numbers, text and times can be used.")
    return Value(expr, kinds[type(dtype)])


def constant_value(constant: object) -> Value:
    match constant:
        case None:
            return Value(pl.lit(None), "null")
        case bool():
            return Value(pl.lit(constant), "boolean")
        case int() if abs(constant) < 2**63:
            return Value(pl.lit(constant, pl.Int64), "integer", pl.Int64())
        case int() if abs(constant) < 2**127:
            return Value(pl.lit(constant, pl.Int128), "integer", pl.Int128())
        case float():
            return Value(pl.lit(constant, pl.Float64), "number")
        case str() if not any("\ud800" <= character <= "\udfff" for character in constant):
            return Value(pl.lit(constant), "text")
    raise SteelyardError("A constant must be text, True, False, None or a number of ordinary size.")


def ordered(first: Value, second: Value) -> list[pl.Expr]:
    """Two values, such that `<` means what it should. Declared categories compare in their own order."""
    declared = next((value.dtype for value in (first, second) if isinstance(value.dtype, pl.Enum)), None)
    if declared and first.kind == second.kind == "text":
        return [value.expr.cast(declared).to_physical() for value in (first, second)]
    return common(first, second, exactly=True)[0]


def common(*values: Value, exactly: bool = False) -> tuple[list[pl.Expr], Value]:
    """The values in one type, so that they can be compared or chosen between; and one of that type."""
    known = [value for value in values if value.kind != "null"] or list(values)
    kinds = {value.kind for value in known}
    if "time" in kinds:
        zone = next((value.zone for value in known if value.zone), None)
        times = [value.as_time(zone) for value in values]
        exprs = [
            time.expr.dt.cast_time_unit("us").dt.convert_time_zone(zone)
            if zone and time.zone
            else time.expr.cast(pl.Datetime("us")).dt.replace_time_zone(zone, ambiguous="earliest")
            for time in times
        ]
        return exprs, Value(exprs[0], "time", pl.Datetime("us", zone))
    if kinds == {"integer"}:
        wide = any(value.dtype in (pl.UInt64, pl.Int128, pl.UInt128) for value in known)
        dtype = pl.Int128() if wide else pl.Int64()
        return [value.expr.cast(dtype) for value in values], Value(known[0].expr, "integer", dtype)
    if exactly and kinds == {"text", "integer"}:
        # Such text is often an id with more digits than a float holds.
        exact = pl.Decimal(38, 6)
        return [(v.trimmed() if v.kind == "text" else v.expr).cast(exact) for v in values], Value(
            known[0].expr, "number"
        )
    if len(kinds) == 1 and kinds != {"number"}:
        return [value.expr for value in values], Value(known[0].expr, known[0].kind)
    exprs = [value.as_number().fill_nan(None) for value in values]
    if kinds <= {"number", "integer"} and any(value.dtype == pl.Float32 for value in known):
        # A float32 0.1 equals the constant 0.1 only at its own precision.
        exprs = [e.cast(pl.Float32).cast(pl.Float64) if not e.meta.root_names() else e for e in exprs]
    return exprs, Value(exprs[0], "number")
