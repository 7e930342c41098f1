"""Candidates on growing samples, each given as much computation as the others (Agarwal and others, 2011).

The next trial always goes to the one that will then have cost least. Without a time limit the cost is counted in
rows, so that the race does not depend on the clock.
"""

import math
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from steelyard.contracts.errors import SteelyardError, first_line
from steelyard.contracts.workspace import Progress
from steelyard.models.learners.engine import MissingExtra
from steelyard.models.learners.learner import Learner
from steelyard.procedures.racing.candidates import BASELINE, Candidate
from steelyard.procedures.racing.entries import GROWTH, Entry
from steelyard.procedures.racing.training import Trainer, Trial
from steelyard.procedures.scoring.judging import error_of, reach_of
from steelyard.procedures.stopping.goals import Goals

HOPELESS, LATE = "dropped: more rows could not bring it level", "stopped by the time limit"
_FIRST_ROWS, _LEAST_ROWS, _LEAST_GROWTH = 1500, 50, 1.6
# Shares of the time limit: for the test and the explanation; at most for the refit; at most for one first trial.
CLOSING, _REFIT, _FIRST_TRIAL = 0.1, 0.45, 0.2
_SURE = 0.99
# A stack may be chosen in the end, and its other members want refitting too.
_STACKED = 1.5


@dataclass(eq=False)
class Racing:
    trainer: Trainer
    goals: Goals
    reading: float
    """The seconds that a read of the source takes."""
    progress: Progress
    entries: list[Entry] = field(default_factory=list)

    @property
    def timed(self) -> bool:
        return math.isfinite(self.goals.seconds)

    @property
    def sign(self) -> float:
        return self.trainer.judge.sign

    @property
    def scored(self) -> list[Entry]:
        """From the best down."""
        return sorted((entry for entry in self.entries if entry.trials), key=lambda entry: -self.sign * entry.marks[0])

    @property
    def whole(self) -> float:
        """All the rows outside the test part, as a share of a fold's training rows."""
        return self.trainer.held.rows / self.trainer.held.size

    def refit_seconds(self, entry: Entry) -> float:
        held = self.trainer.held
        if entry.members:
            return sum(self.refit_seconds(member) for member, _ in entry.members)
        return entry.fitting_seconds(self.whole) / len(held.folds) + 2 * self.reading * (held.height < held.rows)

    @property
    def closing_seconds(self) -> float:
        return CLOSING * self.goals.seconds + self.reading if self.timed else 0.0

    @property
    def left(self) -> float:
        """For racing, once time is set aside to refit the one that looks like being chosen."""
        if not self.timed:
            return math.inf
        scored = self.scored
        level = (e for e in scored if abs((gap := e.marks - scored[0].marks)[0]) <= 2 * error_of(gap))
        likely = min(level, key=lambda entry: entry.candidate.rank, default=None)
        refit = min(_STACKED * self.refit_seconds(likely), _REFIT * self.goals.seconds) if likely else 0.0
        return self.goals.left - self.closing_seconds - refit

    def run(self, candidates: Sequence[Candidate]) -> None:
        judge, size = self.trainer.judge, self.trainer.held.size
        steps = max(int(math.log(size / _FIRST_ROWS, GROWTH)), size >= GROWTH * _LEAST_ROWS, 0)
        baseline = Trial(1.0, judge(judge.baseline), 0.0, 0.0, 0)
        self.entries = [Entry(Candidate(BASELINE, BASELINE, None), 1.0, [baseline], lines=judge.baseline, ended="")]
        if not np.isfinite(baseline.marks[0]):
            self.entries[0].trials, self.entries[0].ended = [], "its score is undefined"
        self.entries += [Entry(one, float(GROWTH) ** -steps, ended=None if one.model else "") for one in candidates]
        while going := [entry for entry in self.entries if entry.ended is None]:
            self._advance(min(going, key=self._cost_after))
            self._drop_hopeless()

    def _cost_after(self, entry: Entry) -> float:
        if not self.timed:
            return entry.share
        if entry.trials:
            return entry.spent + entry.fitting_seconds(entry.share)
        # Everyone has a first trial before anyone has a second.
        return entry.share - 2

    def _advance(self, entry: Entry) -> None:
        seconds = self.left
        if self.timed and entry.trials:
            last = entry.trials[-1]
            share = entry.affordable_share(seconds - last.predicting, entry.share)
            if share < min(entry.share, _LEAST_GROWTH * last.share):
                entry.ended = LATE
                return
            entry.share = share
        elif self.timed:
            if seconds > 0 and isinstance(model := entry.candidate.model, Learner):
                # Importing a library takes longer than a first trial, and would spoil the forecasts.
                with suppress(MissingExtra):
                    model.borrow()
            seconds = min(self.left, _FIRST_TRIAL * self.goals.seconds + 1)
            # As `fit` does, it waits past the limit for one first result.
            if not any(other.spent for other in self.entries) and not isinstance(entry.candidate.model, Learner):
                seconds = math.inf
        self.attempt(entry, seconds)
        if entry.ended is None:
            entry.ended, entry.share = "" if entry.share >= 1 else None, min(GROWTH * entry.share, 1.0)

    def attempt(self, entry: Entry, seconds: float) -> None:
        """One trial. A failure ends the entry, unless a larger sample may mend it."""
        rows, started = entry.share * self.trainer.held.size, time.monotonic()
        self.progress(f"Trying {entry.name} on {rows:,.0f} rows", self.goals.spent / self.goals.seconds or None)
        try:
            if seconds <= 0:
                raise TimeoutError
            trial, fits, lines = self.trainer.trial(entry.candidate, entry.share, seconds)
            if not np.isfinite(trial.marks[0]):
                raise SteelyardError("its score is undefined")
            entry.trials.append(trial)
            entry.fits, entry.lines = fits, lines
        except TimeoutError:
            entry.ended = LATE
        except CancelledError:
            raise
        except Exception as error:
            own = isinstance(error, SteelyardError)
            if isinstance(error, MissingExtra) or entry.trials or entry.share >= 1:
                entry.ended = f"failed: {error}" if own else f"failed: {type(error).__name__}: {first_line(error)}"
                entry.trials, entry.fits, entry.lines = [], [], None
        entry.spent += time.monotonic() - started

    def _drop_hopeless(self) -> None:
        scored = self.scored
        for entry in scored[1:]:
            if entry.ended is None:
                behind = self.sign * (scored[0].marks - entry.marks)
                if behind[0] - reach_of(behind, _SURE) > entry.hope(self.sign, max(self.whole, 1.0)):
                    entry.ended = HOPELESS
        self.forget_beaten()

    def forget_beaten(self) -> None:
        """Only the best of each rank can be chosen or stacked."""
        ranks = set()
        for entry in self.scored:
            if entry.ended is not None:
                if entry.candidate.rank in ranks:
                    entry.fits, entry.lines = [], None
                ranks.add(entry.candidate.rank)
