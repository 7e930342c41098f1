"""How nearly each column alone determines the outcome, by Chatterjee's (2021) coefficient."""

from collections.abc import Collection

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.design.profile import canonical
from steelyard.kernels.hashing import permutation, stream
from steelyard.models.target import Target

LEAK = 0.8
_MOST_ROWS, _MOST_VALUES, _LEAST_ROWS = 100_000, 3_000_000, 30


def determinations(frame: pl.DataFrame, y: Floats, target: Target, skipped: Collection[str] = ()) -> dict[str, float]:
    """One less how much the outcomes of neighbours in a column differ, over how much any two rows' do.

    It is near zero for a column that says nothing, and near one for any function of it. Gaps are neighbours too.
    """
    # Ties must be broken at random, or a file that is sorted by its outcome would make every column look guilty.
    rows = permutation(stream("leaks"), len(y))[: min(_MOST_ROWS, max(_MOST_VALUES // max(frame.width, 1), 2000))]
    _, codes, counts = np.unique(y[rows], return_inverse=True, return_counts=True)
    shares = counts / max(len(rows), 1)
    if target.kind == "classes":
        values, usual = codes * 1.0, 1 - shares @ shares
    else:
        below = np.cumsum(shares)
        values, usual = below[codes], 2 * np.diff(below) @ (below * (1 - below))[:-1]
    if len(rows) < _LEAST_ROWS or len(rows) - counts.max() < _LEAST_ROWS / 3:
        return {}
    found = {}
    for series in frame:
        if series.name not in skipped and not series.dtype.is_nested():
            order = canonical(series.gather(rows)).rank("dense").fill_null(0).to_numpy().argsort(kind="stable")
            steps = np.abs(np.diff(values[order]))
            found[series.name] = float(1 - (steps > 0 if target.kind == "classes" else steps).mean() / usual)
    return found


def leak_notes(leaks: dict[str, float]) -> list[str]:
    return [
        f"{name} alone nearly determines the outcome ({value:.2f} of 1), and so is a likely leak. Is it known before "
        "the outcome is?"
        for name, value in leaks.items()
    ]
