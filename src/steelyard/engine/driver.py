"""Answers the requests of plans: reads parts, runs summaries in threads or on workers, and merges them in order.

How rows are divided into tasks depends on the table alone, so the number of threads or workers never
changes an answer.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.futures import in_order
from steelyard.contracts.plan import Mergeable, Pass, Peek, Plan, Tasks, View, run_plan
from steelyard.contracts.source import Table
from steelyard.contracts.workspace import Workspace
from steelyard.engine.cache import BlockCache
from steelyard.engine.checkpoint import Checkpoint
from steelyard.engine.progress import terminal_progress
from steelyard.engine.resources import Resources
from steelyard.engine.threads import Stop, limit_blas, serial_blas
from steelyard.kernels.memory import keep_freed_memory
from steelyard.sources.forking import refuse_if_stranded
from steelyard.sources.table import even_frames
lazy from steelyard.engine.remote.executors import Workers

_Summarised = tuple[Mergeable, int, float]
"""A summary, the part in which its rows begin, and their number."""

# A part with more than this share of the rows would leave threads idle, so its frames are shared out.
_LARGE_SHARE = 1 / 8
# A Parquet reader holds a page of every column, so wide tables get one reader, not one a thread.
_WIDE = 256
_PEEK_ROWS = 6000
_THREAD_BYTES = 60 * 10**6


class Driver:
    def __init__(
        self, workspace: Workspace, pool: ThreadPoolExecutor, threads: int, workers: Workers | None, stop: Stop
    ) -> None:
        self.workspace = workspace
        self._pool, self._workers, self._stop = pool, workers, stop
        self._ahead = threads + 1
        self._cache = BlockCache(workspace)
        self._checkpoint: Checkpoint | None = None

    def run[T](self, plan: Plan[T]) -> T:
        return run_plan(plan, self._respond)

    @contextmanager
    def resuming(self, checkpoint: Checkpoint | None, table: Table) -> Iterator[None]:
        """Passes in the block are saved, and taken from what was saved. The checkpoint goes once all is well."""
        if checkpoint:
            checkpoint.open(table)
        self._checkpoint = checkpoint
        try:
            yield
        except SteelyardError:
            if checkpoint:
                checkpoint.fail()
            raise
        if checkpoint:
            checkpoint.remove()

    def _respond(self, request: Pass | Peek | Tasks) -> Any:
        match request:
            case Pass():
                return self._in_turn(request) if request.in_turn else self._pass(request)
            case Peek(view):
                windows = even_frames(_frames(view), _PEEK_ROWS)
                return next((block for block in map(view.prepare, windows) if len(block)), None)
            case Tasks():
                return self._tasks(request)

    def stream[T](self, view: View[T], label: str) -> Iterator[T]:
        """Every block in row order. Only a few are prepared ahead of a slow consumer."""
        total, done = sum(view.table.part_rows), 0

        def prepare(frame: pl.DataFrame) -> tuple[int, T]:
            return frame.height, view.prepare(frame)

        for rows, block in self._in_order(partial(prepare, frame) for frame in _frames(view)):
            done += rows
            self.workspace.progress(label, done / total)
            yield block

    def results[T](self, tasks: Sequence[Callable[[], T]], label: str) -> Iterator[T]:
        """In order, from threads. Only a few are found ahead of a slow consumer."""
        for done, result in enumerate(self._in_order(tasks), 1):
            self.workspace.progress(label, done / len(tasks))
            yield result

    def forget(self) -> None:
        """Give the kept blocks' memory back to the system."""
        self._cache = BlockCache(self.workspace)
        pa.default_memory_pool().release_unused()
        self.workspace.device.release()

    def _in_order[T](self, tasks: Iterable[Callable[[], T]], task_bytes: int = 0) -> Iterator[T]:
        ahead = min(self._ahead, max(2, self.workspace.memory_limit // max(2 * task_bytes, 1)))
        return in_order(self._pool, (partial(_quietly, task) for task in tasks), ahead)

    def _tasks(self, request: Tasks) -> Any:
        if self._workers and not request.at_hand:
            results = (result for result, _ in self._workers.results(request, self._stop))
        else:
            results = (result for result in self._in_order(request.work, request.task_bytes))
        merged = None
        with closing(results):
            for done, result in enumerate(results, 1):
                merged = _merged(merged, result)
                self.workspace.progress(request.label, done / len(request.work))
        return merged

    def _pass(self, request: Pass) -> Any:
        checkpoint, sizes = self._checkpoint, request.view.table.part_rows
        merged, first = checkpoint.resume(request) if checkpoint else (None, 0)
        whole, done, total = first, float(sum(sizes[:first])), sum(sizes)
        with closing(self._summaries(request, first)) as summaries:
            for summary, part, rows in summaries:
                if checkpoint and part > whole:
                    checkpoint.save(request, merged, whole := part)
                merged, done = _merged(merged, summary), done + rows
                self.workspace.progress(request.label, done / total)
        merged = request.summary() if merged is None else merged
        if checkpoint and first < len(sizes):
            checkpoint.save(request, merged, len(sizes))
        return merged

    def _in_turn(self, request: Pass) -> Any:
        """Blocks are prepared in threads, never by workers: they would have to travel."""
        checkpoint, view, sizes = self._checkpoint, request.view, request.view.table.part_rows
        learner, whole = checkpoint.resume(request) if checkpoint else (None, 0)
        learner, done = learner or request.summary(), sum(sizes[:whole])

        def prepare(part: int, frame: pl.DataFrame) -> tuple[int, int, Any]:
            return part, frame.height, view.prepare(frame)

        parts = range(whole, len(sizes))
        tasks = (
            partial(prepare, at, frame) for at in parts for frame in view.table.read(at, view.columns, threads=True)
        )
        turn: Future[None] | None = None
        for part, rows, block in self._in_order(tasks):
            # In a thread, so that this one can go on reading.
            if turn:
                turn.result()
            if checkpoint and part > whole:
                checkpoint.save(request, learner, whole := part)
            turn = self._pool.submit(_quietly, partial(learner.update, block))
            self.workspace.progress(request.label, (done := done + rows) / sum(sizes))
        if turn:
            turn.result()
        if checkpoint and parts:
            checkpoint.save(request, learner, len(sizes))
        return learner

    def _summaries(self, request: Pass, first: int) -> Generator[_Summarised]:
        sizes = request.view.table.part_rows
        if not self._workers or request.view.at_hand:
            yield from self._in_order(self._pass_tasks(request, first))
        elif first < len(sizes):
            for summary, parts in self._workers.summaries(request, first, self._stop):
                yield summary, parts.start, sum(sizes[parts.start : parts.stop])

    def _pass_tasks(self, request: Pass, first: int) -> Iterator[Callable[[], _Summarised]]:
        view = request.view
        total = sum(view.table.part_rows)

        def summarise(blocks: Iterable[Any], part: int, rows: float) -> _Summarised:
            summary = request.summary()
            for block in blocks:
                self._stop.check()
                summary.update(block)
            return summary, part, rows

        for part, rows in islice(enumerate(view.table.part_rows), first, None):
            shared = rows > _LARGE_SHARE * total or len(view.columns) > _WIDE
            if (kept := self._cache.blocks(view, part)) is not None:
                groups = [[block] for block in kept] if shared else [kept]
                yield from (partial(summarise, group, part, rows / len(groups)) for group in groups)
                continue
            shelf = self._cache.shelf(view, part)
            frames = view.table.read(part, view.columns, threads=shared, long=view.light)
            if not shared:
                yield partial(summarise, _prepared(view, frames, shelf, 0), part, rows)
                continue
            for place, frame in enumerate(frames):
                if shelf is not None:
                    shelf.append(None)
                yield partial(summarise, _prepared(view, [frame], shelf, place), part, frame.height)


def _merged(earlier: Any, later: Mergeable) -> Any:
    if earlier is None:
        return later
    earlier.merge(later)
    return earlier


def _frames(view: View[Any]) -> Iterator[pl.DataFrame]:
    for part in range(len(view.table.part_rows)):
        yield from view.table.read(part, view.columns, threads=True)


def _prepared[T](view: View[T], frames: Iterable[pl.DataFrame], shelf: list[Any] | None, first: int) -> Iterator[T]:
    for place, frame in enumerate(frames, first):
        block = view.prepare(frame)
        if shelf is not None:
            shelf[place : place + 1] = [block]
        yield block


def _quietly[T](task: Callable[[], T]) -> T:
    # Overflow is expected at trial points and is caught by checking results. The setting is per thread.
    with np.errstate(all="ignore"):
        return task()


@contextmanager
def driving(resources: Resources | None = None) -> Iterator[Driver]:
    """A driver whose threads have stopped, and whose scratch files are gone, however the block ends."""
    refuse_if_stranded()
    with (resources or Resources()).connected() as resources, terminal_progress() as show:
        stop = Stop(resources.stop)

        def progress(label: str, share: float | None) -> None:
            stop.check()
            show(label, share)
            if resources.watch:
                resources.watch(label, share)

        with Workspace(resources.memory_limit, progress, resources.device) as workspace:
            threads = getattr(resources.own_threads, "_max_workers", pl.thread_pool_size())
            threads = min(threads, max(2, workspace.memory_limit // (2 * _THREAD_BYTES)))
            workspace.charge(_THREAD_BYTES * max(0, threads - 2))
            keep_freed_memory()
            pool = ThreadPoolExecutor(threads, "steelyard", limit_blas)
            workers = resources.workers(pool)
            workspace.shared = workers is not None
            driver = Driver(workspace, resources.own_threads or pool, threads, workers, stop)
            with serial_blas(), np.errstate(all="ignore"):
                try:
                    yield driver
                finally:
                    stop.set()
                    pool.shutdown(cancel_futures=True)
                    driver.forget()
