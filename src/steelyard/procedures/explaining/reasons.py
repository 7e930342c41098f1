"""Why one row has its prediction: Shapley values by sampled orders (Štrumbelj and Kononenko, 2014)."""

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError
from steelyard.design.profile import Profile, canonical
from steelyard.kernels.hashing import permutation, stream
from steelyard.procedures.scoring.predicting import Predict

_MOST_ORDERS, _LEAST_ORDERS, _VALUES = 400, 4, 8_000_000
MOST_COLUMNS = 2000


def find_reasons(predict: Predict, row: pl.DataFrame, profile: Profile) -> tuple[Floats, Floats]:
    """The usual prediction's lines; and by line, order and column, what changing to the row's own value adds.

    Each order starts from a usual value of every column, drawn apart from the others, and ends at the row.
    """
    width = row.width
    if width > MOST_COLUMNS:
        raise SteelyardError(f"Reasons are given for models of up to {MOST_COLUMNS:,} columns, not {width:,}.")
    orders = int(np.clip(_VALUES // width**2, _LEAST_ORDERS, _MOST_ORDERS))
    turns = np.array([permutation(stream("orders", order), width) for order in range(orders)])
    columns = []
    for place, own in enumerate(map(canonical, row)):
        usual = profile.columns[own.name].drawn((permutation(stream("usual", place), orders) + 0.5) / orders)
        usual = usual.cast(own.dtype) if own.dtype.is_nested() else usual
        values = pl.concat([usual.to_frame(), own.to_frame()], how="vertical_relaxed").to_series()
        changed = turns[:, place, None] < np.arange(width + 1)
        columns.append(values.gather(np.where(changed, orders, np.arange(orders)[:, None]).ravel()))
    lines = predict(pl.DataFrame(columns)).reshape(-1, orders, width + 1)
    # Values that are usual apart may have no prediction together, as with an empty cell of an interaction.
    whole = np.isfinite(lines).all((0, 2))
    if not whole.any():
        raise SteelyardError("This row has no prediction: it lacks an input, or has a level that the fit never saw.")
    return lines[:, whole, 0].mean(1), np.take_along_axis(np.diff(lines[:, whole]), turns[None, whole], 2)
