"""How large the next sample should be, and when to turn to all the rows."""

import math
import time
from concurrent.futures import CancelledError
from dataclasses import dataclass

from steelyard.procedures.stopping.goals import Goals

ALL = 1.0
_GROWTH, _MOST_GROWTH, _LEAST_GROWTH = 8.0, 32.0, 1.3
# Past these shares a sample costs too much of what all the rows do: if it is only a step, and if it should be the last.
_LARGEST_STEP, _LARGEST_LAST, _LARGEST = 1 / 16, 1 / 4, 1 / 2
# An interval's width is itself an estimate, so aim below the margin.
_SPARE_ROWS = 1.3
_USED_TIME = 0.8
_STEP_TIME = 0.15


@dataclass
class Pace:
    goals: Goals
    saving: float
    """How many times faster, row for row, the plan is on all the rows than on a sample."""
    tried_all: bool = False
    seconds: float = 0.0
    """That the last sample took."""
    rate: float = 0.0
    """Further seconds for a further share of one."""
    _share: float = 0.0
    _rounds: int = 0
    _fixed: float = math.inf

    def record(self, share: float, read: float, seconds: float) -> None:
        """`read` counts the suspects too. The first samples are so small that they show what any size costs."""
        self._share, self.seconds, self._rounds = share, seconds, self._rounds + 1
        self._fixed = min(self._fixed, seconds)
        self.rate = max(seconds - self._fixed, seconds / 4) / read

    @property
    def seconds_for_all(self) -> float:
        return max(self.rate / self.saving, self.seconds)

    def next_share(self, excess: float, reaching: float) -> float | None:
        """None if nothing better can be had in time.

        `excess` is how many times too wide the intervals are, or NaN. `reaching` is a cost that the last sample
        did not have.
        """
        share, seconds, left, rate = self._share, self.seconds, self.goals.left, self.rate
        needed = share * max(_SPARE_ROWS * min(excess, 1e9) ** 2, 2) if excess == excess else math.inf
        last = needed <= _LARGEST_LAST
        wanted = min(needed, _MOST_GROWTH * share) if last else _GROWTH * share
        may_finish = not self.tried_all and self.seconds_for_all <= 1.2 * left
        if may_finish and not last and (wanted > _LARGEST_STEP or rate * wanted > _STEP_TIME * left):
            return ALL
        affordable = share + (_USED_TIME * left - seconds - reaching) / rate
        if self._rounds == 1:
            # The first sample also paid for loading the kernels.
            affordable = max(affordable, 4 * share)
        elif not last and not may_finish and affordable < 3 * wanted:
            wanted = affordable
        if (wanted := min(wanted, affordable, _LARGEST)) >= _LEAST_GROWTH * share:
            return wanted
        return ALL if not self.tried_all and self.seconds_for_all <= 4 * left else None


class Watchdog:
    """Follows the progress of a run, and ends it once a single pass is seen to be too slow for the time left."""

    def __init__(self, goals: Goals) -> None:
        self._goals, self._label, self._last = goals, "", 0.0

    def __call__(self, label: str, share: float | None) -> None:
        now = time.monotonic()
        if share is None:
            return
        if label != self._label or share < self._last:
            self._label, self._since, self._first = label, now, share
        self._last, taken = share, now - self._since
        if taken > 0.05 * self._goals.seconds and taken * (1 - share) > 1.3 * self._goals.left * (share - self._first):
            raise CancelledError
