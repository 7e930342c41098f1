"""A Dask cluster, whose workers also merge the summaries, and whose scheduler redoes what a lost worker held."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

lazy from distributed import KilledWorker
lazy from distributed.client import ClosedClientError, FutureCancelledError

from steelyard.contracts.errors import SteelyardError, first_line, quoted
from steelyard.engine.remote import worker
from steelyard.engine.remote.executors import LARGE_BYTES, POLL_SECONDS, Branch, Workers
from steelyard.engine.remote.parcels import Parcel

_FAN = 4
_MOST_IN_BRANCH = _FAN**3
# The caller merges at least so many branches, which are its steps of progress and its chances to save a checkpoint.
_LEAST_BRANCHES = 8
_CONNECT_SECONDS = 10


class DaskCluster(Workers):
    def __init__(self, client: Any) -> None:
        if client.status != "running" or client.asynchronous:
            raise SteelyardError("The Dask client must be open, and not asynchronous.")
        self._client = client

    def _capacity(self) -> int:
        with _explained():
            return max(sum(self._client.nthreads().values()), 2)

    def _branch_size(self, parts: int) -> int:
        size = 1
        while size < _MOST_IN_BRANCH and _FAN * size * _LEAST_BRANCHES <= parts:
            size *= _FAN
        return size

    def _shared(self, parcel: Parcel) -> Any:
        if len(parcel.payload or b"") <= LARGE_BYTES:
            return parcel
        # As a task's result and not scattered, so that it outlives the worker that holds it.
        return self._submit(Parcel, *parcel.__reduce__()[1])

    def _start(self, job: worker.Job, parcel: Any, branch: Branch) -> Any:
        level = [self._submit(worker.run, job, parcel, argument) for argument in branch.arguments]
        while len(level) > 1:
            level = [
                self._submit(worker.run, worker.merge, parcel, *level[start : start + _FAN])
                for start in range(0, len(level), _FAN)
            ]
        return level[0]

    def _submit(self, function: Any, *arguments: Any) -> Any:
        with _explained(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(function, *arguments, pure=False)

    def _answer(self, started: Any) -> bytes | None:
        with _explained():
            try:
                error = started.exception(POLL_SECONDS)
            except TimeoutError:
                return None
            if not isinstance(error, OSError):
                return started.result()
        raise SteelyardError(f"A worker failed: {first_line(error)}.") from error


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except KilledWorker as error:
        raise SteelyardError(
            "One task ended every worker that tried it, most likely for want of memory. Give the workers more, or "
            "fewer threads each."
        ) from error
    except (ClosedClientError, FutureCancelledError, OSError) as error:
        raise SteelyardError(f"Lost the Dask scheduler: {first_line(error)}.") from error
    except ImportError as error:
        raise SteelyardError(f"Install steelyard on the scheduler and workers: {first_line(error)}.") from error


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Given no address, Dask would start a cluster of its own and open ports."""
    if not re.fullmatch(r"(\w+://)?[^\s/@]+:\d+|\w+://[^\s@]+", address):
        raise SteelyardError(f"executor= takes a scheduler's address, such as tcp://host:8786, not {quoted(address)}.")
    try:
        from distributed import Client
    except ImportError:
        raise SteelyardError("A scheduler's address needs Dask: pip install 'steelyard[cluster]'") from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise SteelyardError(f"Cannot reach a Dask scheduler at {address}: {first_line(error)}.") from error
    with client:
        yield client
