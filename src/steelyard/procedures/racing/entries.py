"""A candidate's record in the race, and what it foretells."""

from dataclasses import dataclass, field

import numpy as np

from steelyard.contracts.arrays import Floats
from steelyard.models.contract import Fitted
from steelyard.procedures.racing.candidates import Candidate
from steelyard.procedures.racing.training import Trial
from steelyard.procedures.scoring.judging import error_of

GROWTH = 4
# Each fourfold step is hoped to gain this share of what the last did. Excess risk that falls as one over the root of
# the rows would give a half, and a model of fixed size a quarter.
_HOPE = 0.75
_LEAST_POWER, _CAUTION = 0.8, 1.2


@dataclass(eq=False)
class Entry:
    candidate: Candidate
    share: float = 1.0
    """Of the training rows, for its next trial."""
    trials: list[Trial] = field(default_factory=list)
    fits: list[Fitted] = field(default_factory=list)
    lines: Floats | None = None
    """These two are of its last trial, and are let go once it cannot be chosen."""
    spent: float = 0.0
    ended: str | None = None
    """Why it has no more trials. Empty if it has seen all the training rows."""
    members: list[tuple[Entry, float]] = field(default_factory=list)
    """Of a stack, with their weights."""

    @property
    def name(self) -> str:
        return self.candidate.name

    @property
    def marks(self) -> Floats:
        return self.trials[-1].marks

    def fitting_seconds(self, share: float) -> float:
        """A cautious forecast, from its last two trials."""
        if not self.trials:
            return 0.0
        (earlier, before), (last, seconds) = [(0.0, 0.0), *((t.share, t.seconds - t.predicting) for t in self.trials)][
            -2:
        ]
        slope = max(seconds - before, 0) / (last - earlier)
        along = seconds + slope * (share - last) if share > last else seconds * (share / last) ** _LEAST_POWER
        # Trees grow in number as well as in cost, but a first trial is mostly fixed cost.
        floor = seconds * (share / last) ** (_LEAST_POWER if seconds > 0.2 else 0)
        return _CAUTION * max(along, floor)

    def affordable_share(self, seconds: float, most: float) -> float:
        """The largest, up to `most`, that can be fitted in this time."""
        shares = most * 0.95 ** np.arange(300)
        return next((float(share) for share in shares if self.fitting_seconds(share) <= seconds), 0.0)

    def hope(self, sign: float, most: float) -> float:
        """How much its score might yet improve by the time that it has `most` of the rows, on a generous view."""
        if len(self.trials) < 2:
            return np.inf
        before, last = self.trials[-2:]
        gain = sign * (last.marks - before.marks)
        steps, length = (np.log(ratio) / np.log(GROWTH) for ratio in (most / last.share, last.share / before.share))
        return float(max(gain[0] + 2 * error_of(gain), 0) / length * _HOPE * (1 - _HOPE**steps) / (1 - _HOPE))
