"""How large the next sample should be, and when to turn to all the rows."""

import math
import time
from concurrent.futures import CancelledError
from dataclasses import dataclass

from steelyard.procedures.stopping.goals import Goals
from steelyard.procedures.stopping.sampling import Sampled, decoded_share, share_of

ALL = 1.0
_GROWTH, _MOST_GROWTH, _LEAST_GROWTH = 8.0, 32.0, 1.3
# Past these shares a sample costs too much of what all the rows do: if it is only a step, and if it should be the last.
_LARGEST_STEP, _LARGEST_LAST, _LARGEST = 1 / 16, 1 / 4, 1 / 2
# An interval's width is itself an estimate, so aim below the margin.
_SPARE_ROWS = 1.3
_USED_TIME = 0.7
_STEP_TIME = 0.15


@dataclass
class Pace:
    goals: Goals
    saving: float
    """How many times faster, row for row, the plan is on all the rows than on a sample."""
    tried_all: bool = False
    seconds: float = 0.0
    """That the last sample took."""
    _share: float = 0.0
    _rounds: int = 0
    # In seconds: of any sample however small; and for all the rows, of reading and of the plan.
    _fixed: float = math.inf
    _reading: float = 0.0
    _working: float = 0.0

    def record(self, share: float, sampled: Sampled, seconds: float) -> None:
        self._share, self.seconds, self._rounds = share, seconds, self._rounds + 1
        working = seconds - sampled.opening_seconds
        self._fixed = min(self._fixed, working)
        self._working = max(working - self._fixed, working / 5) / share_of(sampled.excerpt)
        # A sample that is too large to hold is read by the plan, and not on opening.
        if sampled.opening_seconds > 0.02 * seconds:
            self._reading = sampled.opening_seconds / decoded_share(sampled.excerpt)

    @property
    def rate(self) -> float:
        """Further seconds for a further share of one."""
        return self._working + 1.5 * self._reading

    @property
    def seconds_for_all(self) -> float:
        return max(self._reading + self._working / self.saving, self.seconds)

    def next_share(self, excess: float, reaching: float) -> float | None:
        """None if nothing better can be had in time.

        `excess` is how many times too wide the intervals are, or NaN. `reaching` is a cost that the last sample
        did not have.
        """
        share, seconds, left, rate = self._share, self.seconds, self.goals.left, self.rate
        if left <= 0:
            return None
        needed = share * max(_SPARE_ROWS * min(excess, 1e9) ** 2, 2) if excess == excess else math.inf
        last = needed <= _LARGEST_LAST
        wanted = min(needed, _MOST_GROWTH * share) if last else _GROWTH * share
        may_finish = not self.tried_all and self.seconds_for_all <= 1.4 * left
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
