"""Which type a column of text really has, judged from every value in it.

Nothing is rounded and no two ids are merged: a column stays text unless *all* its values read as one
type without loss.
"""

import polars as pl

GAPS = ["", "NA", "N/A", "n/a", "na", "NaN", "nan", "NULL", "null", "Null", "None", "#N/A", "<NA>", ".", "-", "\\N"]
"""Missing among numbers, dates and booleans. Among text these are values: NA is Namibia."""

# A leading zero, or more digits than a float holds, marks an id.
_PADDED = r"^[+-]?0\d+$"
_LONG = r"^[+-]?\d{16,}$"
_DATE = r"^\d{4}-\d\d-\d\d$"
_TIMESTAMP = r"^\d{4}-\d\d-\d\d[T ]\d\d:\d\d"
_ZONED = r"(Z|[+-]\d\d:?\d\d|[+-]\d\d)$"


def read_values(text: pl.Series, labels: bool = False) -> pl.Series:
    """The values in the narrowest type that loses nothing; of Null type if all are gaps.

    With `labels`, fractions must be spelled in their one shortest way, so that none can merge.
    """
    # Polars takes some names for patterns.
    unnamed = text.alias("")
    typed = _narrowest(unnamed)
    if labels and typed.dtype == pl.Float64:
        trimmed, shortest = unnamed.str.strip_chars(), typed.cast(pl.String)
        if not ((shortest == trimmed) | (shortest == trimmed + ".0") | typed.is_nan()).all():
            return text
    return typed.alias(text.name)


def _narrowest(text: pl.Series) -> pl.Series:
    typed = _as_number(text)
    if typed is not None and typed.null_count() < len(typed):
        return typed
    trimmed = text.str.strip_chars()
    values = trimmed.set(trimmed.is_in(GAPS).fill_null(False), None)
    if values.null_count() == len(values):
        return pl.Series(text.name, dtype=pl.Null).extend_constant(None, len(text))
    for read in (_as_number, _as_boolean, as_time):
        if (typed := read(values)) is not None:
            return typed
    return text


def _as_number(text: pl.Series) -> pl.Series | None:
    whole = text.cast(pl.Int64, strict=False)
    if whole.null_count() == text.null_count():
        return None if text.str.contains(_PADDED).any() else whole
    numbers = text.cast(pl.Float64, strict=False)
    if numbers.null_count() > text.null_count():
        return None
    integral = text.filter(numbers == numbers.floor())
    return None if integral.str.contains(f"{_PADDED}|{_LONG}").any() else numbers


def _as_boolean(text: pl.Series) -> pl.Series | None:
    lowered = text.str.to_lowercase()
    return lowered == "true" if lowered.is_in(["true", "false"]).all() else None


def as_time(text: pl.Series) -> pl.Series | None:
    """ISO 8601 only: other spellings can be ambiguous between day and month. Offsets become UTC."""
    if text.str.ends_with(" UTC").any():
        text = text.str.replace(" UTC$", "+00:00")
    if text.str.contains(_DATE).all():
        times = text.str.to_date("%Y-%m-%d", strict=False)
    elif text.str.contains(f"{_DATE}|{_TIMESTAMP}").all():
        zoned = text.str.contains(_TIMESTAMP + ".*" + _ZONED)
        if zoned.any() and not zoned.all():
            return None
        try:
            times = text.str.to_datetime(time_unit="us", time_zone="UTC" if zoned.any() else None, strict=False)
        except pl.exceptions.ComputeError:
            return None
    else:
        return None
    return times if times.null_count() == text.null_count() else None
