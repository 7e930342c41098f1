"""Matching new rows' ids to those that were fitted, though they may have changed their type on the way."""

from collections.abc import Callable

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Codes
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.design.variables import LEVEL_TYPES, Levels, Variable, recast
from steelyard.kernels.keys import ABSENT

_EXACT = 2**53


def _padded_width(levels: Levels) -> int:
    """If all are digits, padded with zeros to one width. A shorter one has then lost its zeros, as in a spreadsheet."""
    if not (isinstance(first := levels.values[0], str) and first.startswith("0")):
        return 0
    return len(first) * bool(pl.Series(levels.values).str.contains(rf"^\d{{{len(first)}}}$").all())


def finder(variable: Variable, dtype: pl.DataType) -> Callable[[pl.Series], Codes]:
    """To each id's place. One that is new, or missing, gets the place after the last."""
    assert variable.levels
    levels, name, new = variable.levels, quoted(variable.name), np.uint32(variable.width)
    if levels.type == "text" and dtype.is_numeric():
        return _by_number(variable, dtype)
    width = _padded_width(levels) if dtype == pl.String else 0

    def find(labels: pl.Series) -> Codes:
        if labels.dtype == pl.String and levels.type != "text" and len(given := labels.drop_nulls()):
            wanted = pl.Boolean() if levels.type == "boolean" else pl.Float64()
            if recast(given, wanted).is_null().all():
                raise SteelyardError(
                    f"{name} held ids such as {levels.values[0]} when the model was fitted, but now holds text such "
                    f"as {quoted(given[0])}. Write them as they were."
                )
        if labels.dtype.is_float() and levels.type != "number" and (labels.abs() > _EXACT).any():
            raise SteelyardError(
                f"{name} now holds floats, which cannot keep ids this long apart. Read it as integers."
            )
        if width:
            labels = labels.str.zfill(width).zip_with(labels.str.contains(r"^\d+$").fill_null(False), labels)
        return np.minimum(levels.find(labels), new)

    return find


def _by_number(variable: Variable, dtype: pl.DataType) -> Callable[[pl.Series], Codes]:
    """A number has lost its spelling, so 7 is '007', unless there is a '7' too."""
    texts = pl.Series(variable.labels, dtype=pl.String)
    numbers = texts.str.strip_chars().cast(dtype, strict=False)
    numbers = numbers.fill_null(texts.str.strip_suffix(".0").cast(dtype, strict=False))
    places, now = np.flatnonzero(numbers.is_not_null()), f"{quoted(variable.name)} held text when the model was fitted"
    if not len(places):
        raise SteelyardError(f"{now}, such as {quoted(texts[0])}, but now holds numbers. Write the ids as they were.")
    numbers, kind = numbers[places], next(name for name, own in LEVEL_TYPES.items() if own == dtype)
    shared, first = numbers.is_duplicated().to_numpy(), numbers.is_first_distinct().to_numpy()
    levels, shared = Levels(kind, tuple(numbers.filter(first))), np.append(shared[first], False)
    codes = np.append(places[first], variable.width).astype(np.uint32)

    def find(labels: pl.Series) -> Codes:
        found = levels.find(labels)
        found[found == ABSENT] = len(codes) - 1
        if shared[found].any():
            raise SteelyardError(
                f"{now}, and several of its ids are the number {labels.filter(shared[found])[0]}. Give them as text."
            )
        return codes[found]

    return find
