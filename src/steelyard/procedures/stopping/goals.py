"""The `time_limit=` and `margin=` options."""

import math
import re
import time
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, quoted

_UNITS = {"ms": 1e-3, "": 1, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_UNITS |= {"h": 3600, "hr": 3600, "hour": 3600}
_UNITS |= {name + "s": size for name, size in _UNITS.items() if len(name) > 1 and name != "ms"}
_NUMBER = r"(\d{1,20}\.?\d*|\.\d+)(e[-+]?\d{1,2})?"
_MOST_SECONDS = 10**6


def parse_seconds(limit: object) -> float:
    seconds = math.nan
    if isinstance(limit, timedelta):
        seconds = limit.total_seconds()
    elif isinstance(limit, Real) and not isinstance(limit, bool):
        seconds = float(limit)
    elif match := re.fullmatch(rf"({_NUMBER}) ?([a-z]*)", str(limit).strip().lower()):
        seconds = float(match[1]) * _UNITS.get(match[4], math.nan)
    if not 0 < seconds <= _MOST_SECONDS:
        raise SteelyardError(
            f"time_limit must be a time such as '30s', '5min' or '2h', of at most {_MOST_SECONDS:,} seconds, "
            f"not {quoted(limit)}."
        )
    return seconds


@dataclass(frozen=True)
class Margin:
    """Half the width of an interval: as a share of its estimate, or in the estimate's own units."""

    size: float
    relative: bool

    @classmethod
    def parse(cls, margin: object) -> Margin:
        match = re.fullmatch(rf"(?:±|\+-|\+/-)? ?({_NUMBER}) ?(%?)", str(margin).strip().lower())
        if not match or not float(match[1]):
            raise SteelyardError(
                "margin must be a share of the estimate, such as '1%', or a number above zero in its units, "
                f"not {quoted(margin)}."
            )
        return cls(float(match[1]) / (100 if match[4] else 1), bool(match[4]))

    def __str__(self) -> str:
        return f"{100 * self.size:.3g}%" if self.relative else f"{self.size:.3g}"

    def excesses(self, table: pl.DataFrame) -> Floats:
        """How many times too wide each line's interval is. NaN where it has none."""
        estimate, lower, upper = (table.get_column(name).to_numpy() for name in ("estimate", "lower", "upper"))
        with np.errstate(all="ignore"):
            return np.where(
                upper == lower, 0, (upper - lower) / 2 / self.size / (abs(estimate) if self.relative else 1)
            )


@dataclass(frozen=True)
class Goals:
    started: float
    seconds: float
    margin: Margin | None

    @classmethod
    def checked(cls, time_limit: object, margin: object, inference: str, checkpoint: object) -> Goals | None:
        """The clock starts here."""
        if time_limit is None and margin is None:
            return None
        if margin is not None and inference == "none":
            raise SteelyardError("margin= is the half-width of an interval, and inference='none' gives none.")
        if checkpoint is not None:
            raise SteelyardError(
                "checkpoint= is for a call that reads all the rows. Leave out time_limit= and margin=."
            )
        seconds = math.inf if time_limit is None else parse_seconds(time_limit)
        return cls(time.monotonic(), seconds, None if margin is None else Margin.parse(margin))

    @property
    def spent(self) -> float:
        return time.monotonic() - self.started

    @property
    def left(self) -> float:
        return self.seconds - self.spent
