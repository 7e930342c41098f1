"""Every function that an expression may call."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import polars as pl

from steelyard.design.values import Kind, Value, common, ordered


@dataclass(frozen=True)
class Function:
    apply: Callable[..., Value]
    arguments: tuple[int, ...] = (1,)
    """How many it may be given."""


def _numeric(apply: Callable[..., pl.Expr], arguments: int = 1) -> Function:
    return Function(lambda *values: Value(apply(*(v.as_number() for v in values)), "number"), (arguments,))


def _date_part(apply: Callable[[pl.Expr], pl.Expr]) -> Function:
    def part(value: Value) -> Value:
        time = value.as_time()
        stamp = time.expr.cast(pl.Datetime("us")) if time.dtype == pl.Date else time.expr
        return Value(apply(stamp).cast(pl.Int64), "integer")

    return Function(part)


def _textual(apply: Callable[..., pl.Expr], kind: Kind, arguments: int = 1) -> Function:
    return Function(lambda *values: Value(apply(*(v.as_text() for v in values)), kind), (arguments,))


def choose(condition: Value, yes: Value, no: Value) -> Value:
    """Null where the condition is."""
    (first, second), like = common(yes, no)
    test = condition.as_boolean()
    return replace(like, expr=pl.when(test).then(first).when(~test).then(second))


def _extreme(greater: bool) -> Function:
    def extreme(a: Value, b: Value) -> Value:
        first, second = ordered(a, b)
        return choose(Value(first > second if greater else first < second, "boolean"), a, b)

    return Function(extreme, (2,))


def _fill_null(value: Value, default: Value) -> Value:
    (first, second), like = common(value, default)
    return replace(like, expr=pl.coalesce(first, second))


def _round(value: Value, digits: Value | None = None) -> Value:
    scale = 1.0 if digits is None else 10.0 ** digits.as_number()
    return Value((value.as_number() * scale).round() / scale, "number")


def _number(value: Value) -> Value:
    """Asked for by name, so text that is not a number is null instead of an error."""
    return Value(
        value.trimmed().cast(pl.Float64, strict=False) if value.kind == "text" else value.as_number(), "number"
    )


def _log(value: Value, base: Value | None = None) -> Value:
    natural = value.as_number().log()
    return Value(natural if base is None else natural / base.as_number().log(), "number")


_SAME_NAME_IN_POLARS = "exp log10 log1p sqrt abs sign floor ceil sin cos tan arcsin arccos arctan sinh cosh tanh"

FUNCTIONS: dict[str, Function] = {
    **{name: _numeric(getattr(pl.Expr, name)) for name in _SAME_NAME_IN_POLARS.split()},
    "I": Function(lambda value: value),
    "log": Function(_log, (1, 2)),
    "log2": _numeric(lambda x: x.log(2)),
    "square": _numeric(lambda x: x.pow(2)),
    "power": _numeric(pl.Expr.pow, 2),
    "round": Function(_round, (1, 2)),
    "clip": _numeric(pl.Expr.clip, 3),
    "minimum": _extreme(greater=False),
    "maximum": _extreme(greater=True),
    "where": Function(choose, (3,)),
    "is_null": Function(lambda value: Value(value.present().is_null(), "boolean")),
    "fill_null": Function(_fill_null, (2,)),
    "number": Function(_number),
    "date": Function(lambda value: Value(value.as_time().expr.dt.date(), "time", pl.Date())),
    "year": _date_part(lambda t: t.dt.year()),
    "quarter": _date_part(lambda t: t.dt.quarter()),
    "month": _date_part(lambda t: t.dt.month()),
    "week": _date_part(lambda t: t.dt.week()),
    "day": _date_part(lambda t: t.dt.day()),
    "dayofyear": _date_part(lambda t: t.dt.ordinal_day()),
    "weekday": _date_part(lambda t: t.dt.weekday()),
    "hour": _date_part(lambda t: t.dt.hour()),
    "minute": _date_part(lambda t: t.dt.minute()),
    "second": _date_part(lambda t: t.dt.second()),
    "lower": _textual(lambda s: s.str.to_lowercase(), "text"),
    "upper": _textual(lambda s: s.str.to_uppercase(), "text"),
    "strip": _textual(lambda s: s.str.strip_chars(), "text"),
    "len": _textual(lambda s: s.str.len_chars(), "integer"),
    "startswith": _textual(lambda s, start: s.str.starts_with(start), "boolean", 2),
    "endswith": _textual(lambda s, end: s.str.ends_with(end), "boolean", 2),
    "contains": _textual(lambda s, part: s.str.contains(part, literal=True), "boolean", 2),
}

LEARNED = ("center", "scale", "impute")
"""Functions whose constants come from the training rows."""

REPEATING = ("minimum", "maximum", "where")
"""Functions that mention an argument more than once when compiled."""
