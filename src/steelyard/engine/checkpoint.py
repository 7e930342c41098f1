"""A folder with the summary of each pass so far.

A plan asks the same questions whenever it gets the same answers. So a killed call is resumed by running its plan
from the start, with the saved summaries as answers.
"""

import math
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from steelyard.contracts.archive import damaged, read_archive, write_archive
from steelyard.contracts.errors import SteelyardError, first_line
from steelyard.contracts.output import PARTIAL_FILES, check_local
from steelyard.contracts.plan import Pass
from steelyard.contracts.source import Table
from steelyard.engine import states
from steelyard.engine.versions import versions

_KIND = "checkpoint"
_PREFIX = "steelyard-checkpoint"
_LEAST_SECONDS, _WORTH_KEEPING_SECONDS = 1.0, 30.0
# Saving within a pass may take this share of the time.
_SHARE = 0.05


class Checkpoint:
    """`call` says in words what is asked, by topic. It must be the same when a call resumes."""

    def __init__(self, folder: str | os.PathLike[str], call: Mapping[str, str]) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise SteelyardError("checkpoint= takes the name of a folder.")
        self._folder, self._call = Path(check_local(folder)).expanduser().absolute(), call
        if self._folder.exists() and not self._folder.is_dir():
            raise SteelyardError(f"checkpoint= takes a folder, but {folder} is a file. Choose another name.")
        self._passes, self._made, self._begun = 0, False, -math.inf

    def open(self, table: Table) -> None:
        """Refuse another call's checkpoint, or else begin one."""
        call, path = {"software": versions(), **self._call, "data": table.fingerprint()}, self._folder / _PREFIX
        self._call = call
        if path.exists():
            record = read_archive(path, _KIND)
            if changed := [topic for topic in call if record.get("call", {}).get(topic) != call[topic]]:
                # Another model reads other columns, which does not mean that the data changed.
                raise SteelyardError(
                    f"Cannot resume from {self._folder}: the {changed[0]} changed since it was written. "
                    "Delete it, or name another folder, to start afresh."
                )
            self._made = bool(record.get("made"))
            return
        self._made, self._begun = not self._folder.exists(), time.monotonic()
        try:
            # It holds sums and a sample of the rows, which are no one else's business.
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise SteelyardError(f"Cannot make the checkpoint {self._folder}: {first_line(error)}.") from error
        self._forget(0)
        write_archive({"call": call, "made": self._made}, path)

    def resume(self, request: Pass) -> tuple[Any, int]:
        """What is known of the next pass: a summary or None, and the number of parts in it."""
        self._passes += 1
        self._due, self._possible = time.monotonic() + _LEAST_SECONDS, True
        if self._path.exists():
            record = read_archive(self._path, _KIND)
            try:
                if (record["call"], record["label"]) == (self._call, request.label):
                    return states.restore(record["summary"], request.summary()), int(record["parts"])
            except states.Mismatch:
                pass
            except Exception as error:
                raise damaged(self._path, error, _KIND) from error
            # Another memory limit has led the plan another way.
            self._forget(self._passes)
        return None, 0

    def save(self, request: Pass, summary: Any, parts: int) -> None:
        """At the end of a pass, and within it from time to time."""
        start = time.monotonic()
        if not self._possible or (start < self._due and parts < len(request.view.table.part_rows)):
            return
        try:
            description = states.describe(summary, request.summary())
        except states.Mismatch:
            self._possible = False
            return
        write_archive(
            {"call": self._call, "label": request.label, "parts": parts, "summary": description}, self._path, mode=0o600
        )
        self._due = start + max(_LEAST_SECONDS, (time.monotonic() - start) / _SHARE)

    def fail(self) -> None:
        """After a user's mistake. What is quick to redo would only stand in the way of the corrected call."""
        if time.monotonic() - self._begun < _WORTH_KEEPING_SECONDS:
            self.remove()

    def remove(self) -> None:
        self._forget(0)
        for path in (*self._folder.glob(PARTIAL_FILES if self._made else _PREFIX), self._folder / _PREFIX):
            path.unlink(missing_ok=True)
        if self._made:
            with suppress(OSError):
                self._folder.rmdir()

    @property
    def _path(self) -> Path:
        return self._folder / f"{_PREFIX}.{self._passes}"

    def _forget(self, first: int) -> None:
        for path in self._folder.glob(f"{_PREFIX}.*"):
            if path.suffix[1:].isdecimal() and int(path.suffix[1:]) >= first:
                path.unlink(missing_ok=True)
