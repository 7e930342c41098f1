"""A holdout that can be used again and again: the Ladder of Blum and Hardt (2015), without parameters.

A submission's score is told only if it beats the best so far by more than the standard error of their difference.
Otherwise the best is told again, so most answers carry nothing about the holdout's noise.
"""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from steelyard.contracts.archive import damaged, read_archive, write_archive
from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.output import check_destination
from steelyard.design import records
from steelyard.procedures.scoring.judging import Judge, error_of


@dataclass(frozen=True, eq=False)
class Standing:
    marks: Floats
    """Of the best submission so far."""
    entries: list[dict[str, Any]]
    """One for each submission: its name and time, the score that was told, and whether it became the best."""


def read_ledger(path: str | os.PathLike[str], inputs: Sequence[str | Path]) -> dict[str, Any] | None:
    """None if there is none yet. Any other kind of file is refused, and so never overwritten."""
    file = check_destination(path, inputs)
    if not file.exists():
        return None
    record = read_archive(file, "ledger")
    try:
        ledger = record["ledger"]
        records.array(ledger["marks"], ledger["marks"].shape[:1])
        return {name: ledger[name] for name in ("holdout", "score", "probe", "marks", "entries")}
    except Exception as error:
        raise damaged(file, error, "ledger") from error


def submit(
    path: str | os.PathLike[str], judge: Judge, lines: Floats, name: str, inputs: Sequence[str | Path]
) -> Standing:
    digest = hashlib.sha256()
    for line in (judge.y, judge.buckets, judge.weights, judge.score.costs):
        digest.update(b"" if line is None else np.ascontiguousarray(line).tobytes())
    marks, holdout, score = judge(lines), digest.hexdigest(), judge.score.name
    if not np.isfinite(marks).all():
        raise SteelyardError(f"The score {quoted(score)} or its error is undefined here, so nothing was recorded.")
    # Two functions may share a name, but hardly what they make of the same predictions.
    improved, entries, probe = True, [], judge(np.roll(judge.target.perfect(judge.y), 1, axis=1))[:1]
    if ledger := read_ledger(path, inputs):
        if ledger["holdout"] != holdout:
            raise SteelyardError(f"The ledger {path} is for other rows, or another split or seed. Name a new ledger.")
        if ledger["score"] != score or not np.allclose(ledger["probe"], probe, equal_nan=True):
            raise SteelyardError(
                f"The ledger {path} is for another score, named {quoted(ledger['score'])}. Give that one."
            )
        gain, entries = judge.sign * (marks - ledger["marks"]), ledger["entries"]
        improved = bool(gain[0] > error_of(gain))
        marks = marks if improved else ledger["marks"]
    when = datetime.now(UTC).isoformat(timespec="seconds")
    entries.append({"model": name, "time": when, "score": float(marks[0]), "improved": improved})
    write_archive(
        {"ledger": {"holdout": holdout, "score": score, "probe": probe, "marks": marks, "entries": entries}},
        path,
        inputs,
    )
    return Standing(marks, entries)
