"""Running tasks in threads without running far ahead of whoever takes their results."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait


def in_order[T](pool: ThreadPoolExecutor, tasks: Iterable[Callable[[], T]], ahead: int) -> Generator[T]:
    """The tasks' results in order, with at most `ahead` started and not yet consumed."""
    running: deque[Future[T]] = deque()
    try:
        for task in tasks:
            running.append(pool.submit(task))
            if len(running) >= ahead:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        # The pool may be the user's, and outlive the call.
        wait([future for future in running if not future.cancel()])
