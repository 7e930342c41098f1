"""The rounds of a call that may stop early. They run in a thread, so that the caller can leave on time."""

import math
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
import polars as pl

from steelyard.contracts.errors import SteelyardError, printable
from steelyard.contracts.excerpt import Excerpt, Extent, Stretch, Unsampleable
from steelyard.contracts.source import Schema, Source
from steelyard.contracts.workspace import Workspace
from steelyard.engine.driver import driving
from steelyard.engine.progress import on_terminal
from steelyard.engine.resources import Resources
from steelyard.engine.threads import Stop
from steelyard.procedures.stopping import sampling
from steelyard.procedures.stopping.goals import Goals
from steelyard.procedures.stopping.pacing import ALL, Pace, Watchdog
from steelyard.procedures.stopping.reading import INTERRUPTED, Reading, percent, spoken
from steelyard.procedures.stopping.screening import Screen, Watch

_LEAST_ROWS = 1000
_FOOTER_TIME = _SCREENING_TIME = 0.2
# What decoding a value costs a thread, roughly; and what screening one does.
_DECODING_SECONDS, _SCREENING_SECONDS = 5e-9, 1.5e-8
_NEGLIGIBLE_SECONDS = 0.05
# A first sample must be quick, so its suspects may make it only so many times larger.
_FIRST_SUSPECTS = 10
_WORTH_SENDING_SECONDS = 1.0
_GRACE_SECONDS = 0.05

_ONLY = "speak only for the parts that were read"
_UNSCREENED = f"The figures {_ONLY}: a burst, a rare extreme, or a group or level elsewhere would be missed."
_HEADS = f"Time allowed only the first rows of some row groups, which are no fair sample. The figures {_ONLY}."


class Result(Protocol):
    def table(self) -> pl.DataFrame: ...

    def _with_reading(self, reading: Reading) -> Self: ...

    def _glimpse(self, line: int | None) -> str:
        """A line of the table, or the first of interest, in a few words."""


@dataclass(frozen=True)
class Work[R: Result]:
    attempt: Callable[[Source, Resources], R]
    """On all of a source, or on a `Sampled` one."""
    columns: Sequence[str]
    watch: Callable[[Schema], Watch]
    first_rows: int
    saving: float
    """As `Pace` has it."""
    seed: int
    only_reads: bool = False
    """Whether reading the columns is most of it."""
    longest_stretch: float = math.inf
    """In rows. Resampling needs many clusters to fit in memory at once."""


def stop_early[R: Result](work: Work[R], source: Source, goals: Goals, resources: Resources) -> R:
    """The best result when the goals are met or the user interrupts. It waits past a time limit only for a first."""
    with resources.connected() as resources:
        stop = Stop()
        rounds = _Rounds(work, source, goals, replace(resources, stop=stop))
        thread = threading.Thread(target=rounds.run, name="steelyard-rounds")
        thread.start()
        cause = "stopped at the time limit"
        try:
            # In short waits, since not every system lets Ctrl-C end a long one.
            while not rounds.over.wait(min(max(goals.left, 0.005), 0.2)) and (goals.left > 0 or not rounds.outcome):
                pass
        except KeyboardInterrupt:
            if not isinstance(rounds.outcome, tuple):
                raise
            cause = INTERRUPTED
        finally:
            outcome, late = rounds.outcome, -goals.left
            stop.set()
            thread.join(_GRACE_SECONDS)
    assert outcome
    if isinstance(outcome, BaseException):
        raise outcome
    result, reading = outcome
    if late > max(0.1 * goals.seconds, 0.3):
        note = f"The time limit was too short even for a first estimate, and was overrun by {spoken(late)}."
        reading = replace(reading, notes=(*reading.notes, note))
    return result._with_reading(replace(reading, cause=reading.cause or cause * (reading.share < 1)))


class _Rounds[R: Result]:
    def __init__(self, work: Work[R], source: Source, goals: Goals, resources: Resources) -> None:
        self._work, self._source, self._goals, self._resources = work, source, goals, resources
        self.outcome: tuple[R, Reading] | BaseException | None = None
        """Of the last round that ended."""
        self.over = threading.Event()
        self._pace = Pace(goals, work.saving)
        # A later sample, however large, is no better if it is drawn less well.
        self._was_fair = self._had_suspects = False

    def run(self) -> None:
        try:
            self._climb()
        except CancelledError as error:
            self.outcome = self.outcome or error
        except BaseException as error:
            self.outcome = error
        finally:
            self.over.set()

    def _patient(self, seconds: float) -> Callable[[], bool]:
        def patient() -> bool:
            assert self._resources.stop
            self._resources.stop.check()
            return self._goals.spent < seconds

        return patient

    def _climb(self) -> None:
        timed = math.isfinite(self._goals.seconds)
        try:
            extent = self._source.extent(self._patient(_FOOTER_TIME * self._goals.seconds))
        except Unsampleable as error:
            self.outcome = _in_time(error) if timed else None
            return self._read_all()
        if extent.rows < _LEAST_ROWS:
            return self._read_all()
        screen = Screen(self._source, extent, self._work.watch(self._schema(extent)))
        if not timed:
            self._read_hidden(screen)
            if not screen.complete:
                return self._read_all()
        share: float | None = min(self._work.first_rows * (1 if timed else 2) / extent.rows, 1 / 4)
        while share is not None:
            if share < ALL:
                excess, reaching = self._sample(screen, share)
                if excess <= 1:
                    return None
                self._read_hidden(screen)
            else:
                try:
                    return self._read_all()
                except CancelledError:
                    # Unless time is up, the watchdog saw that it could not finish. There is time for a larger sample.
                    self._patient(0)()
                    self._pace.tried_all = True
            share = self._pace.next_share(excess, reaching)
        return None if isinstance(self.outcome, tuple) else self._read_all()

    def _read_all(self) -> None:
        started, goals = time.monotonic(), self._goals
        with suppress(Unsampleable):
            self._source.extent(self._patient(math.inf))
        watchdog = Watchdog(goals) if isinstance(self.outcome, tuple) else None
        result = self._work.attempt(self._source, replace(self._resources, watch=watchdog))
        seconds = time.monotonic() - started
        missed = goals.margin and not (goals.margin.excesses(result.table()) <= 1).all()
        notes = (f"Even all the rows do not give every line a margin of {goals.margin}.",) * bool(missed)
        self.outcome = result, Reading(1.0, seconds, 0.0, seconds, notes=notes)

    def _schema(self, extent: Extent) -> Schema:
        """From the first row. Data that cannot be screened has no need of one."""
        if extent.shuffled or not extent.in_rows:
            return {}
        first = sampling.Sampled(self._source, Excerpt(extent, [Stretch(0, 1, 1.0, 0)], heads=True))
        return first.open(self._work.columns, Workspace()).schema

    def _read_hidden(self, screen: Screen) -> None:
        """If there is time, and it is not as good as the whole job."""
        columns, work = screen.unread, self._work
        seconds = _SCREENING_SECONDS * screen.extent.rows * len(columns) / pl.thread_pool_size()
        whole_job = work.only_reads and set(columns) >= set(work.columns)
        if columns and seconds < _SCREENING_TIME * self._goals.left and not whole_job:
            with driving(self._resources) as driver:
                screen.read(driver)

    def _draw(self, screen: Screen, share: float) -> tuple[Excerpt, bool, float]:
        """Also whether it takes in every suspect; and the seconds that fair stretches would take to reach."""
        extent, work, left, first = screen.extent, self._work, self._goals.left, self.outcome is None
        units = sampling.stretch_count(extent, share, work.longest_stretch)
        decoded = min(units * extent.grain / 2, extent.rows)
        reaching = _DECODING_SECONDS * decoded * len(work.columns) / pl.thread_pool_size()
        heads = not self._was_fair and reaching > max(_NEGLIGIBLE_SECONDS, left / (4 if first else 2))
        excerpt = sampling.draw(extent, share, units, screen.suspects, work.seed)
        read = sampling.share_of(excerpt)
        too_many = read * extent.rows > _FIRST_SUSPECTS * work.first_rows if first else self._pace.rate * read > left
        if heads or (screen.suspects and too_many and math.isfinite(left) and not self._had_suspects):
            return replace(sampling.draw(extent, share, units, (), work.seed), heads=heads), False, reaching
        return excerpt, screen.complete, reaching

    def _sample(self, screen: Screen, share: float) -> tuple[float, float]:
        """How many times too wide its intervals are, or NaN; and the cost of reaching rows that it was spared."""
        goals, pace, first = self._goals, self._pace, self.outcome is None
        excerpt, screened, reaching = self._draw(screen, share)
        heads = excerpt.heads
        short = first or pace.rate * share < _WORTH_SENDING_SECONDS
        resources = replace(self._resources, executor=None) if short else self._resources
        sampled = sampling.Sampled(self._source, excerpt)
        started, read = time.monotonic(), sampling.share_of(excerpt)
        try:
            result = self._work.attempt(sampled, resources)
        except SteelyardError as error:
            # More rows may mend it. If not, the run on all of them gives the error in its own words.
            if isinstance(self.outcome, tuple):
                found, reading = self.outcome
                self.outcome = found, replace(reading, notes=(*reading.notes, f"A larger sample failed: {error}"))
            else:
                self.outcome = _in_time(error, read)
            return math.nan, 0.0
        finally:
            pace.record(share, sampled, time.monotonic() - started)
        self._was_fair, self._had_suspects = not heads, any(stretch.stratum for stretch in excerpt.stretches)
        excesses = goals.margin.excesses(result.table()) if goals.margin else np.array([math.nan])
        excess = float(excesses.max()) if screened else math.nan
        notes = () if screened else (_HEADS if heads else _UNSCREENED,)
        cause = f"the margin of {goals.margin} was reached" * (excess <= 1)
        self.outcome = result, Reading(read, pace.seconds, pace.rate, pace.seconds_for_all, cause, notes)
        if on_terminal() and not excess <= 1:
            line = int(np.argmax(np.nan_to_num(excesses))) if goals.margin else None
            glimpse = result._glimpse(line) + " (first rows only)" * heads
            print(
                printable(f"{spoken(goals.spent):>8} {percent(read):>9} read   {glimpse}"),
                file=sys.stderr,
            )
        return excess, reaching * (heads and reaching < goals.left / 2)


def _in_time(error: SteelyardError, share: float | None = None) -> SteelyardError:
    where = "" if share is None or isinstance(error, Unsampleable) else f" In a sample of {percent(share)} of them:"
    return SteelyardError(f"The time limit is too short to read all the rows.{where} {error}")
