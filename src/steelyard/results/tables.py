"""The columns that every table of estimates has."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from scipy import special

from steelyard.contracts.arrays import Floats
from steelyard.models.contract import critical_value
lazy from steelyard.procedures.scoring.judging import degrees_of, error_of

COLUMNS = ("term", "estimate", "std_error", "lower", "upper", "p_value", "note")


def table_of(terms: Sequence[str] | pl.Series, *numbers: Floats, notes: Sequence[str | None]) -> pl.DataFrame:
    """The numbers come in the order of the columns. NaN, for what is withheld, becomes null."""
    columns = [pl.Series(name, values, nan_to_null=True) for name, values in zip(COLUMNS[1:-1], numbers, strict=True)]
    return pl.DataFrame([pl.Series("term", terms, pl.String), *columns, pl.Series("note", notes, pl.String)])


def estimate_table(
    terms: Sequence[str], estimates: Floats, errors: Floats, df: Floats, notes: Sequence[str | None], confidence: float
) -> pl.DataFrame:
    """With Student's intervals."""
    with np.errstate(all="ignore"):
        reach = special.stdtrit(df, (1 + confidence) / 2) * errors
        chances = 2 * special.stdtr(df, -np.abs(estimates / errors))
    return table_of(terms, estimates, errors, estimates - reach, estimates + reach, chances, notes=notes)


def exponentiated(table: pl.DataFrame) -> pl.DataFrame:
    """The standard error is the delta method's; the interval is the original one, transformed."""
    return table.with_columns(
        pl.col("estimate", "lower", "upper").exp(), std_error=pl.col("std_error") * pl.col("estimate").exp()
    )


def p_values(estimates: Floats, lower: Floats, upper: Floats, df: Floats, null: float, confidence: float) -> Floats:
    """From the side of the interval that faces the null, so that the two always agree."""
    with np.errstate(all="ignore"):
        df = np.nan_to_num(df, nan=np.inf)
        reach = np.where(estimates > null, estimates - lower, upper - estimates)
        return 2 * special.stdtr(df, -np.abs(estimates - null) / reach * critical_value(confidence, df))


def marks_table(terms: Sequence[str], marks: Floats, confidence: float) -> pl.DataFrame:
    """From a judge's marks, with one line a term."""
    return estimate_table(terms, marks[:, 0], error_of(marks), degrees_of(marks), [None] * len(terms), confidence)
