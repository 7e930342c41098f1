"""How much of the data a call read, and what more would cost."""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl

from steelyard.procedures.stopping.goals import Margin

INTERRUPTED = "interrupted"


@dataclass(frozen=True)
class Reading:
    share: float
    seconds: float
    """That the last sample took."""
    rate: float
    """Further seconds for a further share of one."""
    seconds_for_all: float
    cause: str = ""
    """Why it stopped short, if it did."""
    notes: tuple[str, ...] = ()

    def seconds_for(self, excess: float) -> float:
        """To make the intervals so many times narrower. Widths fall as the root of the rows."""
        share = self.share * min(excess, 1e9) ** 2
        if share > 1:
            # Whether all the rows would do cannot be told from a sample: its stretches may differ more than rows do.
            return self.seconds_for_all if self.share < 1 else math.inf
        return min(self.seconds + self.rate * max(share - self.share, 0), self.seconds_for_all)

    def forecast(self, margin: Margin, table: pl.DataFrame) -> float:
        excesses = margin.excesses(table)
        return math.inf if np.isnan(excesses).all() else self.seconds_for(float(np.nanmax(excesses)))

    def line(self, rows_read: int, has_intervals: bool) -> str:
        if self.share == 1:
            return "All the rows were read"
        halving, whole = self.seconds_for(2), spoken(self.seconds_for_all)
        ahead = f"All the rows would take about {whole}"
        if has_intervals and halving < self.seconds_for_all:
            ahead = f"Half the margin would take about {spoken(halving)}, and all the rows {whole}"
        rows = float(f"{rows_read / self.share:.3g}")
        return f"Read {percent(self.share)} of about {rows:,.0f} rows; {self.cause}. {ahead}"


def percent(share: float) -> str:
    return f"{np.format_float_positional(100 * share, 2, fractional=False, trim='-')}%"


def spoken(seconds: float) -> str:
    size, unit = next(pair for pair in ((86_400, "days"), (3600, "h"), (60, "min"), (0, "s")) if seconds >= 2 * pair[0])
    return f"{np.format_float_positional(seconds / max(size, 1), 2, fractional=False, trim='-')} {unit}"
