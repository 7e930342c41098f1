"""Where a call runs, and with how much."""

import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from steelyard.contracts.devices import HOST, Device
from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.workspace import Progress
from steelyard.engine.threads import Stop, taking_work
lazy from steelyard.engine.remote.dask_cluster import DaskCluster, connected
lazy from steelyard.engine.remote.executors import Pool, Workers


@dataclass(frozen=True)
class Resources:
    memory_limit: str | int | None = None
    executor: Any = None
    device: Device = HOST
    stop: Stop | None = None
    watch: Progress | None = None
    """It may end the work by raising `CancelledError`."""

    def __post_init__(self) -> None:
        if not (self.executor is None or isinstance(self.executor, str | Executor) or _is_client(self.executor)):
            raise SteelyardError(
                "executor= takes a Dask client, a scheduler's address or a concurrent.futures.Executor, "
                f"not a {type(self.executor).__name__}."
            )

        if self.own_threads:
            with taking_work():
                self.own_threads.submit(int).cancel()
        # Only after that does a pool surely list the thread that it has just started.
        if threading.current_thread() in getattr(self.executor, "_threads", ()):
            # A call that waited for the pool in which it runs could wait for ever.
            object.__setattr__(self, "executor", None)

    @property
    def own_threads(self) -> ThreadPoolExecutor | None:
        """The user's pool, if it is plainly threads, to which nothing need be sent."""
        return self.executor if type(self.executor) is ThreadPoolExecutor else None

    @contextmanager
    def connected(self) -> Iterator[Resources]:
        """With a client in place of an address."""
        if not isinstance(self.executor, str):
            yield self
            return
        with connected(self.executor) as client:
            yield replace(self, executor=client)

    def workers(self, spare: Executor) -> Workers | None:
        """`spare` takes over if the executor breaks."""
        if self.executor is None or self.own_threads:
            return None
        return DaskCluster(self.executor) if _is_client(self.executor) else Pool(self.executor, spare)


def _is_client(executor: object) -> bool:
    return "distributed" in sys.modules and isinstance(executor, sys.modules["distributed"].Client)
