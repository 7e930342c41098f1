"""Permutation importance and partial dependence, from rows that the model was not trained on."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.design import records
from steelyard.design.dropping import no_usable_rows
from steelyard.design.profile import Profile
from steelyard.kernels.hashing import permutation, stream
from steelyard.procedures.scoring.judging import Judge, degrees_of, error_of
from steelyard.procedures.scoring.predicting import Predict
from steelyard.procedures.scoring.scored import UNPREDICTED

MOST_CURVES, MOST_POINTS = 12, 30
_MOST_ROWS, _LEAST_ROWS, _CURVE_ROWS, _PROBE_ROWS = 20_000, 200, 400, 1000
# Few rows are shuffled several times, so that the luck of one shuffle matters little.
_MOST_SHUFFLES, _SHUFFLED_ROWS = 5, 4000
_VALUES_AT_ONCE, _VALUES_IN_ALL = 2_000_000, 100_000_000


@dataclass(frozen=True, eq=False)
class Insight:
    """All that an explanation shows, but for the reasons of single rows."""

    profile: Profile
    score: str
    rows: int
    columns: list[str]
    losses: Floats
    """Lines of the estimates, standard errors and degrees of freedom of what shuffling each column costs."""
    curves: dict[str, Floats]
    """For the weightiest columns, the mean lines at each value of the profile's grid."""
    leaks: dict[str, float]
    notes: list[str]

    def to_record(self) -> dict[str, Any]:
        pairs = {name: list(getattr(self, name).items()) for name in ("curves", "leaks")}
        return vars(self) | pairs | {"profile": self.profile.to_record()}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Insight:
        profile = Profile.from_record(record["profile"])
        curves = {
            name: records.array(at, (len(at), len(profile.columns[name].grid[:MOST_POINTS])))
            for name, at in record["curves"]
        }
        losses, leaks = records.array(record["losses"], (3, len(record["columns"]))), dict(record["leaks"])
        return cls(
            profile, record["score"], int(record["rows"]), record["columns"], losses, curves, leaks, record["notes"]
        )


def _with_each(predict: Predict, frame: pl.DataFrame, columns: Iterator[pl.Series]) -> Iterator[Floats]:
    """The lines with each of these in place of its namesake. Small frames are predicted several at a time."""
    for batch in batched(columns, max(_VALUES_AT_ONCE // (frame.height * frame.width), 1), strict=False):
        copies = pl.concat([frame.with_columns(column) for column in batch], how="vertical_relaxed", rechunk=True)
        yield from np.split(predict(copies), len(batch), axis=1)


def affordable_rows(predict: Predict, frame: pl.DataFrame, columns: int, seconds: float) -> int:
    """How many rows can be shuffled in every column. Without a time limit, that depends on their size alone."""
    most = min(_MOST_ROWS, _VALUES_IN_ALL // max(columns * frame.width, 1))
    if seconds < np.inf:
        started, probe = time.monotonic(), frame[:_PROBE_ROWS]
        predict(probe)
        most = min(most, int(seconds / 2 / (time.monotonic() - started) * probe.height / (columns + 1)))
    return max(most, _LEAST_ROWS)


def _loss(marks: Floats) -> tuple[float, float, float]:
    """From marks by shuffle, with the buckets first of the rows that got a value and then of those that gave it.

    A row counts in both parts, so they are added; the noise of single pairs is then in twice, and comes off once.
    """
    receiving = marks[:, 0].mean(0)
    variance = error_of(marks.sum(1).mean(0)) ** 2 - np.mean(error_of(marks[:, 0]) ** 2) / len(marks)
    return receiving[0], float(np.sqrt(np.maximum(variance, error_of(receiving) ** 2))), float(degrees_of(receiving))


def find_insight(
    predict: Predict,
    frame: pl.DataFrame,
    judge: Judge,
    profile: Profile,
    columns: Sequence[str],
    leaks: dict[str, float],
    notes: list[str],
    seconds: float = np.inf,
) -> Insight:
    """`columns` are those to shuffle, of which the later are left out if time ends."""
    deadline, key = time.monotonic() + seconds, stream("shuffles")
    count = affordable_rows(predict, frame, len(columns), seconds)
    rows = permutation(key, frame.height)[:count]
    intact_lines = predict(frame[rows])
    if not (predicted := np.isfinite(intact_lines).all(0)).any():
        raise no_usable_rows({UNPREDICTED: len(rows)}, len(rows))
    if not predicted.all():
        notes.append(f"{(~predicted).sum():,} of {len(rows):,} rows are left out: they {UNPREDICTED}.")
    rows, intact_lines = rows[predicted], intact_lines[:, predicted]
    frame, sign, judge = frame[rows], judge.sign, judge.take(rows)
    shuffles = min(max(min(_SHUFFLED_ROWS, count) // len(rows), 1), _MOST_SHUFFLES)
    orders = [permutation(stream(key, turn), len(rows)) for turn in range(shuffles)]
    each = _with_each(predict, frame, (frame.get_column(name).gather(order) for name in columns for order in orders))
    judges = [(judge, replace(judge, buckets=judge.buckets[order])) for order in orders]
    intact, losses = [[one(intact_lines) for one in pair] for pair in judges], []
    for found in batched(each, shuffles, strict=True):
        shuffled = [[one(lines) for one in pair] for pair, lines in zip(judges, found, strict=True)]
        losses.append(_loss(sign * (np.array(intact) - np.array(shuffled))))
        if time.monotonic() > deadline:
            break
    lines = np.array(losses, float).reshape(-1, 3).T
    order = np.argsort(-lines[0], kind="stable")
    names, curves = [columns[at] for at in order.tolist()], dict[str, Floats]()
    some = judge.take(np.arange(min(len(rows), _CURVE_ROWS, max(count // 10, _LEAST_ROWS // 4))))
    for name in names[:MOST_CURVES]:
        if len(grid := profile.columns[name].grid[:MOST_POINTS]) and not (curves and time.monotonic() > deadline):
            levels = (grid.new_from_index(at, len(some.y)) for at in range(len(grid)))
            filled = map(some.filled, _with_each(predict, frame[: len(some.y)], levels))
            curves[name] = np.array([np.average(one, 1, some.weights) for one in filled]).T.copy()
    return Insight(profile, judge.score.name, len(rows), names, lines[:, order].copy(), curves, leaks, notes)
