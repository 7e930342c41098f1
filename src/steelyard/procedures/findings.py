"""What `estimate` finds, by whatever method: estimates and limits, and nothing about single rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from steelyard.contracts.arrays import Flags, Floats
from steelyard.contracts.errors import counted

LEAST_UNITS = 10


@dataclass(eq=False)
class Measures:
    """Of one term, by group. NaN stands for what is withheld or unknown."""

    estimate: Floats
    error: Floats
    lower: Floats
    upper: Floats
    df: Floats
    rows: Floats
    clusters: Floats
    note: NDArray[np.object_]
    sketch: NDArray[np.float32]
    """For each group, what some random parts of the data add to its estimate, in standard errors. The parts
    are the same for all."""

    @classmethod
    def of(cls, estimate: Floats, rows: Floats) -> Measures:
        error, lower, upper, df, clusters = np.full((5, len(rows)), np.nan)
        notes, sketch = np.full(len(rows), None), np.empty((len(rows), 0), np.float32)
        finite = np.where(np.isfinite(estimate) & (rows > 0), estimate, np.nan)
        measures = cls(finite, error, lower, upper, df, rows, clusters, notes, sketch)
        measures.remark(rows == 0, "no usable rows")
        measures.remark(np.isnan(finite), "it is undefined for these rows")
        return measures

    @classmethod
    def concatenate(cls, parts: Sequence[Measures]) -> Measures:
        if len(parts) == 1:
            return parts[0]
        return cls(*(np.concatenate([getattr(part, one.name) for part in parts]) for one in fields(cls)))

    def take(self, groups: Any) -> Measures:
        return Measures(*(getattr(self, one.name)[groups] for one in fields(self)))

    def remark(self, groups: Flags, note: str | Callable[[float], str], counts: Floats | None = None) -> None:
        """A group keeps its first note. One that is a function is given the group's entry in `counts`."""
        places = np.flatnonzero(groups)
        places = places[~self.note[places].astype(bool)]
        if isinstance(note, str):
            self.note[places] = note
        elif counts is not None:
            distinct, which = np.unique(counts[places], return_inverse=True)
            self.note[places] = np.array([note(count) for count in distinct], object)[which]

    def withhold(self, groups: Flags, note: str | Callable[[float], str], counts: Floats | None = None) -> None:
        self.remark(groups, note, counts)
        self.error[groups] = self.lower[groups] = self.upper[groups] = np.nan


@dataclass(frozen=True, eq=False)
class Term:
    name: str
    measures: Measures
    signed: bool = True
    """Whether it can be negative, so that a test against zero means something."""
    joint: bool = False
    """Whether groups share their errors, as the sketches then show."""
    smooth: bool = False
    """Whether limits can be had from a sketch alone."""


@dataclass(frozen=True, eq=False)
class Trace:
    """The replicates of one group, for plots."""

    terms: Sequence[str]
    roots: Floats
    """Replicates less what they scatter about, one column a term, on the scale of all the rows."""
    seconds: Floats
    errors: Floats
    """The standard errors as they stood at each of those times."""


@dataclass(frozen=True, eq=False)
class Findings:
    labels: pl.DataFrame
    terms: Sequence[Term]
    method: str
    rows_used: int
    dropped: dict[str, int]
    notes: list[str] = field(default_factory=list)
    traces: Sequence[Trace | None] = ()


def too_few(noun: str) -> Callable[[float], str]:
    return lambda count: f"{counted(count, noun)} {'is' if count == 1 else 'are'} too few for an interval"
