"""Our own threads, with BLAS held to one thread each."""

import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

from steelyard.contracts.errors import SteelyardError, first_line


class Stop:
    """Tells work to end at its next block. It is also set whenever the one that it follows is."""

    def __init__(self, follows: Stop | None = None) -> None:
        self._follows, self._set = follows, False

    def set(self) -> None:
        self._set = True

    def check(self) -> None:
        if self._set:
            raise CancelledError
        if self._follows:
            self._follows.check()


class _SerialBlas:
    """OpenBLAS's limit is process-wide and belongs to the thread that set it, while callers come and go.

    So a thread of its own sets it for the first caller, and lifts it after the last.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callers = 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._callers:
                self._keeper = ThreadPoolExecutor(1, "steelyard-blas")
                self._limiter = self._keeper.submit(limit_blas).result()
            self._callers += 1
        try:
            yield
        finally:
            with self._lock:
                self._callers -= 1
                if not self._callers:
                    self._keeper.submit(self._limiter.restore_original_limits)
                    self._keeper.shutdown()


def limit_blas() -> Any:
    """Other builds of BLAS have a limit for each thread, so every worker calls this too."""
    return _controller().limit(limits=1, user_api="blas")


@cache
def _controller() -> Any:
    # SciPy has its own BLAS, which must be loaded to be found.
    import scipy.linalg  # noqa: F401

    return ThreadpoolController()


serial_blas = _SerialBlas()


@contextmanager
def taking_work() -> Iterator[None]:
    """Around handing a task to the user's executor, which may have been shut down."""
    try:
        yield
    except BrokenExecutor:
        raise
    except RuntimeError as error:
        raise SteelyardError(f"The executor takes no work: {first_line(error)}.") from error
