"""The rows on which candidates race: as many as fit in memory of all but the test part."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Flags, Floats
from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.plan import Plan, View, peek, summarise
from steelyard.contracts.source import Table
from steelyard.design.rows import Roles, columns_of, weigher
from steelyard.kernels.memory import return_freed_memory
from steelyard.models.target import Target
from steelyard.procedures.racing.parts import TEST_FROM, Parts
from steelyard.procedures.scoring.judging import blocks_of
from steelyard.sources.opened import held_table
from steelyard.summaries.sample import Frames, picked

FOLDS, SMALL, LEAST_ROWS = 5, 20_000, 20
_VALIDATION, _MOST_VALIDATION, _LEAST_HELD = 0.2, 100_000, 2000
# Every trial predicts them all.
_VALIDATION_A_SECOND = 500


class _Counts:
    def __init__(self) -> None:
        self.counts = np.zeros(3, np.int64)

    def update(self, counts: Sequence[int]) -> None:
        self.counts += counts

    def merge(self, other: Self) -> None:
        self.counts += other.counts


@dataclass(frozen=True, eq=False)
class Division:
    """A table's rows by part."""

    table: Table
    parts: Parts
    target: Target
    roles: Roles

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.target.columns, *columns_of(self.roles.values()), *self.parts.columns]))

    @cached_property
    def _readers(self) -> tuple[Callable[[pl.DataFrame], tuple[Floats, Floats]], Callable[[pl.DataFrame], Floats]]:
        return self.target.reader(self.table.schema), weigher(self.roles, self.table.schema)

    def places(self, frame: pl.DataFrame) -> Floats:
        """NaN also for a row without an outcome or a weight."""
        read, weigh = self._readers
        return np.where(np.isnan(read(frame)[0]) | (weigh(frame) == 0), np.nan, self.parts(frame))

    def count(self) -> Plan[list[int]]:
        """The usable rows outside the test part, the test rows, and the rest."""

        def counts(frame: pl.DataFrame) -> list[int]:
            places = self.places(frame)
            return [int(flags.sum()) for flags in (places < TEST_FROM, places >= TEST_FROM, np.isnan(places))]

        return (yield from summarise(View(self.table, self.columns, counts), _Counts, "Counting rows")).counts.tolist()


@dataclass(eq=False)
class Held:
    division: Division
    training: pl.DataFrame
    validation: pl.DataFrame
    """Under cross-validation these are training rows too."""
    folds: list[tuple[Flags | None, Flags | None]]
    """Which training rows each is fitted to, and which validation rows it predicts. None is all."""
    rows: int
    """Usable and outside the test part, whether or not they are held."""
    test_rows: int
    unusable: int

    @classmethod
    def read(cls, division: Division, names: Sequence[str], room: int, seconds: float) -> Plan[Held]:
        """`room` is in bytes, and `seconds` the time limit."""
        rows, test_rows, unusable = yield from division.count()
        if rows < LEAST_ROWS or not test_rows:
            hint = " That takes at least five groups or distinct times." * bool(division.parts.places.roles)
            raise SteelyardError(
                f"The split leaves {rows:,} usable rows to learn from and {test_rows:,} to test on, but needs "
                f"{LEAST_ROWS} and one.{hint} Leave out rows without an outcome with where=."
            )
        table, columns = division.table, tuple(dict.fromkeys([*names, *division.columns]))
        first = yield from peek(View(table, columns, lambda frame: frame))
        assert first is not None
        most = max(room / (first.estimated_size() / first.height + 16 * first.dtypes.count(pl.String())), _LEAST_HELD)
        crossed, per_place = rows <= min(SMALL, most), rows / TEST_FROM
        # In time, a shorter stretch would stand for less; but of random rows, those not needed may as well train.
        checked = min(_VALIDATION * per_place, _MOST_VALIDATION, most / 4, SMALL + _VALIDATION_A_SECOND * seconds)
        width = 0 if crossed else checked / per_place if not division.parts.places.roles else _VALIDATION
        trained = per_place * (TEST_FROM - width)
        shares = (min((most - checked * bool(width)) / trained, 1), checked / max(width * per_place, 1))

        def divided(frame: pl.DataFrame) -> list[pl.DataFrame]:
            places, chances, frame = division.places(frame), division.parts.chances(frame), frame[list(columns)]
            own = (places < TEST_FROM - width, (places >= TEST_FROM - width) & (places < TEST_FROM))
            return [picked(frame, flags & (chances < share)) for flags, share in zip(own, shares, strict=True)]

        found = yield from summarise(View(table, columns, divided), lambda: Frames(2), "Reading the training rows")
        training, validation = found.joined()
        return_freed_memory()
        folds: list[tuple[Flags | None, Flags | None]] = [(None, None)]
        if crossed:
            timed = division.parts.places.timed
            cells = blocks_of(division.parts(training), FOLDS + timed)
            validation, tested = training.filter(cells >= timed), cells[cells >= timed]
            folds = [(cells < at if timed else cells != at, tested == at) for at in range(timed, cells.max() + 1)]
        if not (training.height and validation.height) or len(folds) < 1 + crossed:
            raise SteelyardError("There are too few groups or distinct times to leave some for validation.")
        return cls(division, training, validation, folds, rows, test_rows, unusable)

    @property
    def crossed(self) -> bool:
        return len(self.folds) > 1

    @cached_property
    def _chances(self) -> Floats:
        return self.division.parts.chances(self.training)

    @cached_property
    def size(self) -> float:
        """The rows of a fold's whole training set, on average."""
        return float(np.mean([self.training.height if own is None else own.sum() for own, _ in self.folds]))

    def _table(self, frame: pl.DataFrame) -> Table:
        return held_table(frame, self.division.table.schema)

    def sample(self, fold: int, share: float, columns: Sequence[str]) -> Table:
        own, frame = self.folds[fold][0], self.training[list(columns)]
        if share < 1:
            drawn = self._chances < share * self._chances.max()
            own = drawn if own is None else own & drawn
        return self._table(frame if own is None else frame.filter(own))

    @cached_property
    def height(self) -> int:
        return self.training.height + self.validation.height * (not self.crossed)

    def release(self) -> None:
        """Lets go of the training rows, once the race is over."""
        self.training = self.training.clear()
        return_freed_memory()

    def at_hand(self, rows: float) -> float:
        """As many of these as a sample of the held rows can have."""
        return rows if self.height == self.rows else min(rows, self.rows * float(self._chances.max()))

    def everything(self, rows: float, columns: Sequence[str]) -> Table:
        """About so many of the rows outside the test part, validation rows included."""
        share, frames = rows / self.rows, [self.training, *[self.validation] * (not self.crossed)]
        if share < 1:
            frames = [
                frame
                if (drawn := self.division.parts.chances(frame) <= share).all()
                else frame[[*columns]].filter(drawn)
                for frame in frames
            ]
        return self._table(pl.concat([frame[list(columns)] for frame in frames]))
