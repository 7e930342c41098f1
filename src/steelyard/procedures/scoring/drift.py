"""How new rows' columns differ from those that a model was trained on."""

import numpy as np
import polars as pl
from scipy import special

from steelyard.design.profile import Profile

SCHEMA = {"column": pl.String, "distance": pl.Float64, "p_value": pl.Float64, "largest_change": pl.String}
NOTABLE = 0.1


def drift(training: Profile, new: pl.DataFrame) -> pl.DataFrame:
    """The distance is the share of the rows that would have to change bins. The test is chi-squared, on two samples."""
    rows = []
    for name, marginal in training.columns.items():
        if name not in new.columns or not new.height:
            continue
        before, after = marginal.shares, marginal.counts(new.get_column(name)) / new.height
        pooled, change = (before * training.rows + after * new.height) / (training.rows + new.height), after - before
        used, place = pooled > 0, int(np.argmax(change))
        chi_squared = (change[used] ** 2 / pooled[used]).sum() / (1 / training.rows + 1 / new.height)
        p_value = special.chdtrc(used.sum() - 1, chi_squared) if used.sum() > 1 else 1.0
        largest = f"{marginal.bin_name(place)}: {before[place]:.1%} to {after[place]:.1%}" if change.any() else None
        rows.append((name, float(np.abs(change).sum() / 2), float(p_value), largest))
    return pl.DataFrame(rows, SCHEMA, orient="row").sort("distance", descending=True, maintain_order=True)


def drifted(table: pl.DataFrame) -> list[str]:
    """Those that moved far, and further than chance would take any of them."""
    return table.filter(pl.col("distance") > NOTABLE, pl.col("p_value") < 0.01 / max(table.height, 1))[
        "column"
    ].to_list()
