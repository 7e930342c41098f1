"""Answers the requests of plans: reads parts, runs summaries in threads, and merges them in order.

How rows are divided into tasks depends on the table alone, so the number of threads never changes
an answer.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import polars as pl
import pyarrow as pa

from steelyard.contracts.plan import Mergeable, Pass, Peek, Plan, Tasks, View, run_plan
from steelyard.contracts.workspace import Workspace
from steelyard.engine.cache import BlockCache
from steelyard.engine.progress import terminal_progress
from steelyard.engine.threads import in_order, limit_blas, serial_blas
from steelyard.sources.forking import refuse_if_stranded

T = TypeVar("T")

# A part with more than this share of the rows would leave threads idle, so its frames are shared out.
_LARGE_SHARE = 1 / 8
# A Parquet reader holds a page of every column, so wide tables get one reader, not one a thread.
_WIDE = 200
_PEEK_ROWS = 6000
_THREAD_BYTES = 60 * 10**6


class Driver:
    def __init__(self, workspace: Workspace, pool: ThreadPoolExecutor, threads: int) -> None:
        self.workspace = workspace
        self._pool = pool
        self._ahead = threads + 1
        self._cache = BlockCache(workspace)
        self._stopping = threading.Event()

    def run(self, plan: Plan[T]) -> T:
        return run_plan(plan, self._respond)

    def _respond(self, request: Pass | Peek | Tasks) -> Any:
        match request:
            case Pass():
                return self._pass(request)
            case Peek(view):
                return next((block for block in map(view.prepare, _windows(view)) if len(block)), None)
            case Tasks():
                return self._tasks(request)

    def stream(self, view: View[T], label: str) -> Iterator[T]:
        """Every block in row order. Only a few are prepared ahead of a slow consumer."""
        total, done = sum(view.table.part_rows), 0

        def prepare(frame: pl.DataFrame) -> tuple[int, T]:
            return frame.height, view.prepare(frame)

        for rows, block in self._in_order(partial(prepare, frame) for frame in _frames(view)):
            done += rows
            self.workspace.progress(label, done / total)
            yield block

    def stop(self) -> None:
        self._stopping.set()

    def forget(self) -> None:
        """Give the kept blocks' memory back to the system."""
        self._cache = BlockCache(self.workspace)
        pa.default_memory_pool().release_unused()

    def _in_order(self, tasks: Iterable[Callable[[], T]], task_bytes: int = 0) -> Iterator[T]:
        ahead = min(self._ahead, max(2, self.workspace.memory_limit // max(2 * task_bytes, 1)))
        return in_order(self._pool, (partial(_quietly, task) for task in tasks), ahead)

    def _tasks(self, request: Tasks) -> Any:
        share = 1 / len(request.work)
        results = self._in_order(request.work, request.task_bytes)
        return self._merge(((result, share) for result in results), request.label)

    def _pass(self, request: Pass) -> Any:
        merged = self._merge(self._in_order(self._pass_tasks(request)), request.label)
        return request.summary() if merged is None else merged

    def _merge(self, results: Iterable[tuple[Mergeable, float]], label: str) -> Any:
        merged, done = None, 0.0
        for result, share in results:
            if merged is None:
                merged = result
            else:
                merged.merge(result)
            done += share
            self.workspace.progress(label, done)
        return merged

    def _pass_tasks(self, request: Pass) -> Iterator[Callable[[], tuple[Mergeable, float]]]:
        view = request.view
        total = sum(view.table.part_rows)

        def summarise(blocks: Iterable[Any], share: float) -> tuple[Mergeable, float]:
            summary = request.summary()
            for block in blocks:
                if self._stopping.is_set():
                    raise CancelledError
                summary.update(block)
            return summary, share

        for part, rows in enumerate(view.table.part_rows):
            shared = rows > _LARGE_SHARE * total or len(view.columns) > _WIDE
            if (kept := self._cache.blocks(view, part)) is not None:
                groups = [[block] for block in kept] if shared else [kept]
                yield from (partial(summarise, group, rows / total / len(groups)) for group in groups)
                continue
            shelf = self._cache.shelf(view, part)
            frames = view.table.read(part, view.columns, threads=shared, long=view.light)
            if not shared:
                yield partial(summarise, _prepared(view, frames, shelf, 0), rows / total)
                continue
            for place, frame in enumerate(frames):
                if shelf is not None:
                    shelf.append(None)
                yield partial(summarise, _prepared(view, [frame], shelf, place), frame.height / total)


def _frames(view: View[Any]) -> Iterator[pl.DataFrame]:
    for part in range(len(view.table.part_rows)):
        yield from view.table.read(part, view.columns, threads=True)


def _windows(view: View[Any]) -> Iterator[pl.DataFrame]:
    """Frames that begin at the same rows however the table is split into files."""
    rest = None
    for frame in _frames(view):
        rest = frame if rest is None else pl.concat([rest, frame])
        while rest.height >= _PEEK_ROWS:
            yield rest[:_PEEK_ROWS]
            rest = rest[_PEEK_ROWS:]
    if rest is not None:
        yield rest


def _prepared(view: View[T], frames: Iterable[pl.DataFrame], shelf: list[Any] | None, first: int) -> Iterator[T]:
    for place, frame in enumerate(frames, first):
        block = view.prepare(frame)
        if shelf is not None:
            shelf[place : place + 1] = [block]
        yield block


def _quietly(task: Callable[[], T]) -> T:
    # Overflow is expected at trial points and is caught by checking results. The setting is per thread.
    with np.errstate(all="ignore"):
        return task()


def _keep_freed_memory() -> None:
    """glibc returns freed memory to the system, and faults it in again for the next block, unless it has
    seen a larger block freed. This shows it one."""
    np.empty(31 << 20, np.uint8)


@contextmanager
def driving(memory_limit: str | int | None = None) -> Iterator[Driver]:
    """A driver whose threads have stopped, and whose scratch files are gone, however the block ends."""
    refuse_if_stranded()
    with terminal_progress() as progress, Workspace(memory_limit, progress) as workspace:
        threads = min(pl.thread_pool_size(), max(2, workspace.memory_limit // (2 * _THREAD_BYTES)))
        workspace.charge(_THREAD_BYTES * max(0, threads - 2))
        _keep_freed_memory()
        pool = ThreadPoolExecutor(threads, "steelyard", limit_blas)
        driver = Driver(workspace, pool, threads)
        with serial_blas(), np.errstate(all="ignore"):
            try:
                yield driver
            finally:
                driver.stop()
                pool.shutdown(cancel_futures=True)
                driver.forget()
