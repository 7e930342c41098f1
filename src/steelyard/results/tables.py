"""The columns that every table of estimates has."""

from collections.abc import Sequence
from numbers import Real

import numpy as np
import polars as pl
from scipy import special

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError


def check_confidence(confidence: object) -> float:
    if not isinstance(confidence, Real) or not 0 < float(confidence) < 1:
        raise SteelyardError(f"confidence must lie between 0 and 1, such as 0.95, not {confidence!r}.")
    return float(confidence)


def estimate_table(
    terms: Sequence[str], estimates: Floats, errors: Floats, df: Floats, notes: Sequence[str | None], confidence: float
) -> pl.DataFrame:
    """NaN, for what is withheld, becomes null."""
    with np.errstate(all="ignore"):
        reach = special.stdtrit(df, (1 + confidence) / 2) * errors
        p_values = 2 * special.stdtr(df, -np.abs(estimates / errors))
    numbers = {
        "estimate": estimates,
        "std_error": errors,
        "lower": estimates - reach,
        "upper": estimates + reach,
        "p_value": p_values,
    }
    columns = [pl.Series(name, values, nan_to_null=True) for name, values in numbers.items()]
    return pl.DataFrame([pl.Series("term", terms, pl.String), *columns, pl.Series("note", notes, pl.String)])


def exponentiated(table: pl.DataFrame) -> pl.DataFrame:
    """The standard error is the delta method's; the interval is the original one, transformed."""
    return table.with_columns(
        pl.col("estimate", "lower", "upper").exp(), std_error=pl.col("std_error") * pl.col("estimate").exp()
    )
