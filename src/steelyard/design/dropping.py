"""Why rows could not be used."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Flags
from steelyard.contracts.errors import SteelyardError, listed
from steelyard.design.expression import Expression


def causes_of(frame: pl.DataFrame, inputs: Iterable[tuple[Expression, pl.Series, bool]], bad: Flags) -> Counter[str]:
    """Each bad row is counted once, under the first input that fails it.

    An input is an expression, its values, and whether a zero drops the row, as it does for a weight.
    """
    causes: Counter[str] = Counter()
    rows = np.flatnonzero(bad)
    for expression, series, zero_drops in inputs:
        values = series.to_numpy()[rows] if series.dtype == pl.Float64 else None
        failed = series.gather(rows).is_null().to_numpy() if values is None else ~np.isfinite(values)
        explained = failed.copy()
        for name in expression.columns if failed.any() else ():
            lacking = failed & _lacks(frame.get_column(name).alias("").gather(rows))
            causes[f"lack {name}"] += int(lacking.sum())
            failed = failed & ~lacking
        causes[f"have an infinite or undefined {expression.text}"] += int(failed.sum())
        if values is not None and zero_drops:
            causes[f"have zero {expression.text}"] += int((values == 0).sum())
            explained |= values == 0
        rows = rows[~explained]
        if not len(rows):
            break
    causes["have values too large to multiply"] += len(rows)
    return +causes


def _lacks(series: pl.Series) -> Flags:
    return (series.fill_nan(None) if series.dtype.is_float() else series).is_null().to_numpy()


def with_filtered(dropped: dict[str, int], rows_read: int, rows_used: int) -> dict[str, int]:
    """Rows that are neither used nor dropped never passed `where=`."""
    filtered = rows_read - rows_used - sum(dropped.values())
    return ({"do not meet the where condition": filtered} if filtered else {}) | dropped


def no_usable_rows(dropped: dict[str, int], stored: int) -> SteelyardError:
    causes = listed(f"{count:,} {cause}" for cause, count in dropped.items())
    otherwise = f"none of the {stored:,} meets the where condition" if stored else "the data is empty"
    return SteelyardError(f"No usable rows: {causes or otherwise}.")
