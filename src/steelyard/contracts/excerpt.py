"""How a source is sampled: as a line, from which stretches are cut."""

from collections.abc import Sequence
from dataclasses import dataclass

from steelyard.contracts.arrays import Floats, Indices
from steelyard.contracts.errors import SteelyardError

UNIT, WEIGHT, STRATUM = LABELS = ("__steelyard_unit__", "__steelyard_weight__", "__steelyard_stratum__")
"""Columns that an excerpt supplies on request, though it does not list them."""
THINNED = "__steelyard_thinned__"
"""Where only a share of the negatives is kept: the rows that each row stands for."""


class Unsampleable(SteelyardError):
    """The data can be read only from its start."""


@dataclass(frozen=True)
class Extent:
    length: int
    rows: float
    """The length; or, where that is in bytes, a guess."""
    in_rows: bool = True
    grain: int = 0
    """Reaching a row may mean decoding so many before it."""
    shuffled: bool = False
    """Whether rows are in random order by construction."""


@dataclass(frozen=True)
class Stretch:
    """Every `step`th row from `start` up to `stop`. They are dealt in turn into `units` units, from `unit` on."""

    start: int
    stop: int
    weight: float
    unit: int
    stratum: int = 0
    units: int = 1
    step: int = 1


@dataclass(frozen=True)
class Excerpt:
    extent: Extent
    stretches: Sequence[Stretch]
    """In order, and apart."""
    heads: bool = False
    """Take as many rows from the start of their row group. That is quick, but not a fair sample."""


@dataclass(frozen=True, eq=False)
class Bounds:
    """What footers tell of a column, by row group."""

    edges: Indices
    """Where each begins, and last the number of rows."""
    least: Floats
    greatest: Floats
    present: Floats
    """The share of its rows that have a value."""
    filtered: bool = False
    """Whether only some of these rows count, of which footers tell nothing."""
