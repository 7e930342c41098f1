"""A progress bar on stderr, on a terminal only, and only for work that takes a while."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

lazy from rich import progress
lazy from rich.console import Console

from steelyard.contracts.errors import printable
from steelyard.contracts.workspace import Progress

_QUIET_SECONDS = 0.5


class _Bar:
    def __init__(self) -> None:
        self._born = time.monotonic()
        self._display: Any = None
        self._label = ""

    def show(self, label: str, share: float | None) -> None:
        if self._display is None:
            if time.monotonic() - self._born < _QUIET_SECONDS:
                return
            self._start()
        if label != self._label:
            for task in self._display.task_ids:
                self._display.remove_task(task)
            self._display.add_task(printable(label), total=None if share is None else 1.0)
            self._label = label
        self._display.update(self._display.task_ids[0], completed=share)

    def _start(self) -> None:
        self._display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._display.start()

    def close(self) -> None:
        if self._display is not None:
            self._display.stop()


def on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@contextmanager
def terminal_progress() -> Iterator[Progress]:
    if not on_terminal():
        yield lambda label, share: None
        return
    bar = _Bar()
    try:
        yield bar.show
    finally:
        bar.close()
