"""Handing tasks to a `concurrent.futures.Executor`, and what any kind of cluster has in common with one."""

import os
import pickle
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from dataclasses import dataclass
from typing import Any

import cloudpickle

from steelyard.contracts.errors import first_line
from steelyard.contracts.plan import Pass, Tasks
from steelyard.engine.remote import worker
from steelyard.engine.remote.parcels import Parcel, pack
from steelyard.engine.threads import Stop, taking_work

LARGE_BYTES = 10**6
"""A parcel or part of this size is worth some trouble not to send, or hold, many times."""
POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Branch:
    """Consecutive tasks whose answers reach the caller as one."""

    first: int
    arguments: list[Any]
    """One for each task."""


class Workers(ABC):
    @abstractmethod
    def _capacity(self) -> int:
        """How many tasks can run at once."""

    def _branch_size(self, parts: int) -> int:
        return 1

    def _shared(self, parcel: Parcel) -> Any:
        """What stands for the parcel in tasks."""
        return parcel

    @abstractmethod
    def _start(self, job: worker.Job, parcel: Any, branch: Branch) -> Any:
        """Something with `cancel`, for `_answer`."""

    @abstractmethod
    def _answer(self, started: Any) -> bytes | None:
        """None if it is not ready after a short wait."""

    def summaries(self, request: Pass, first: int, stop: Stop) -> Iterator[tuple[Any, range]]:
        """Of the parts from `first` on, in order; each with the parts that it covers."""
        return self._in_order(worker.summarise, request, self._branches(request, first), stop)

    def results(self, request: Tasks, stop: Stop) -> Iterator[tuple[Any, range]]:
        branches = (Branch(number, [number]) for number in range(len(request.work)))
        return self._in_order(worker.perform, request, branches, stop)

    def _branches(self, request: Pass, first: int) -> Iterator[Branch]:
        table, waiting = request.view.table, list[bytes]()
        parts = len(table.part_rows)
        size = self._branch_size(parts)
        for part in range(first, parts):
            waiting.append(cloudpickle.dumps(table.alone(part), pickle.HIGHEST_PROTOCOL))
            # A large part carries its rows, and many of those must not wait in memory.
            if (part + 1) % size == 0 or part + 1 == parts or len(waiting[-1]) > LARGE_BYTES // 4:
                yield Branch(part + 1 - len(waiting), waiting)
                waiting = []

    def _in_order(
        self, job: worker.Job, request: Pass | Tasks, branches: Iterable[Branch], stop: Stop
    ) -> Iterator[tuple[Any, range]]:
        parcel, contents = pack(request)
        shared, ahead = self._shared(parcel), 3 * self._capacity()
        running: deque[tuple[Any, range]] = deque()

        def oldest() -> tuple[Any, range]:
            while (answer := self._answer(running[0][0])) is None:
                stop.check()
            return contents.load(answer), running.popleft()[1]

        try:
            for branch in branches:
                numbers = range(branch.first, branch.first + len(branch.arguments))
                running.append((self._start(job, shared, branch), numbers))
                while numbers.stop - running[0][1].stop >= ahead:
                    yield oldest()
            while running:
                yield oldest()
        finally:
            for started, _ in running:
                started.cancel()


@dataclass
class _Started:
    future: Future[bytes | None]
    executor: Executor
    again: Callable[[], _Started]

    def cancel(self) -> None:
        self.future.cancel()


class Pool(Workers):
    """Its tasks cannot feed each other, so the caller merges all their answers."""

    def __init__(self, executor: Executor, spare: Executor) -> None:
        self._executor, self._spare = executor, spare
        self._sent = ("", 0)

    def _capacity(self) -> int:
        return getattr(self._executor, "_max_workers", None) or 4 * (os.cpu_count() or 1)

    def _start(self, job: worker.Job, parcel: Parcel, branch: Branch) -> _Started:
        sent = self._sent[1] if self._sent[0] == parcel.key else 0
        self._sent = parcel.key, sent + 1
        seen = len(parcel.payload or b"") > LARGE_BYTES and sent >= 2 * self._capacity()
        return self._submit(job, Parcel(parcel.key, parcel.sender, None) if seen else parcel, parcel, branch)

    def _submit(self, job: worker.Job, sent: Parcel, whole: Parcel, branch: Branch) -> _Started:
        executor = self._executor
        try:
            with taking_work():
                future = executor.submit(worker.run, job, sent, *branch.arguments)
        except BrokenExecutor as error:
            future = Future()
            future.set_exception(error)
        return _Started(future, executor, lambda: self._submit(job, whole, whole, branch))

    def _answer(self, started: _Started) -> bytes | None:
        try:
            if (answer := started.future.result(POLL_SECONDS)) is not None:
                return answer
        except TimeoutError:
            return None
        except BrokenExecutor as error:
            if started.executor is self._spare:
                raise
            if self._executor is not self._spare:
                # A pool that has lost one process refuses all further work.
                warnings.warn(f"The executor broke ({first_line(error)}). Going on in this process.", stacklevel=1)
                self._executor = self._spare
        vars(started).update(vars(started.again()))
        return None
