"""What every aggregate, such as a mean or a quantile, has in common.

Each is found exactly, and also stated as a function of sums over cells. Leaving a cell out is then a subtraction,
whatever the aggregate, and any arithmetic of aggregates gets its error bar in the same way.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from steelyard.contracts.arrays import Codes, Floats
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.plan import Plan
from steelyard.contracts.workspace import Workspace
from steelyard.summaries.batches import Batch, Batches, Tally


@dataclass(frozen=True, eq=False)
class Found:
    """An aggregate's value in every group."""

    estimates: Floats
    tally: Tally
    value: Callable[[Floats, Codes], Floats] | None = None
    """From lines like the tally's, and the group of each column. None where leaving cells out tells nothing."""
    bases: Sequence[Floats] = ()
    """By cell, anything besides the weight that the value rests on, such as the events behind an AUC."""
    limits: Floats | None = None
    """Lower and upper, where the aggregate has a better interval than its standard error gives."""
    amounts: Callable[[], Floats] | None = None
    """For a mean or total, the sum in each cell."""


@dataclass(frozen=True, eq=False)
class Setting:
    workspace: Workspace
    sampled: bool
    """Whether the weights are sampling weights, and so do not count rows."""
    confidence: float | None = None
    """None if only the estimates are wanted."""
    independent: bool = True
    """Whether the rows are a simple random sample."""
    stratified: bool = False
    alone: bool = False
    """Whether nothing but the aggregate's own interval is wanted of it."""
    spread: Callable[[Found], tuple[Floats, Floats]] | None = None
    """Standard errors and degrees of freedom, by group."""


@dataclass(frozen=True)
class Aggregate(ABC):
    text: str = field(compare=False)
    columns: tuple[int, ...]
    """Its arguments, as places in a batch's values."""
    share: float = math.nan

    arguments: ClassVar[tuple[str, ...]] = ("x",)
    takes_share: ClassVar[str | None] = None
    """What its last argument, a constant, is called."""
    bounds: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    is_total: ClassVar[bool] = False
    """Whether it grows with the number of rows."""
    one_pass: ClassVar[bool] = True
    has_own_limits: ClassVar[bool] = False

    @abstractmethod
    def find(self, batches: Batches, setting: Setting) -> Plan[Found]: ...

    def binary(self, batch: Batch, place: int = 0) -> Floats:
        values = batch.values[self.columns[place]]
        if (odd := (values != 0) & (values != 1)).any():
            raise SteelyardError(
                f"In {quoted(self.text)}, the {self.arguments[place]} must be true or false, or 0 or 1, but includes "
                f"{values[odd][0]:g}. Write a condition, such as x > 0."
            )
        return values
