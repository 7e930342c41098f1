"""What runs on a worker. Every task is a pure function of bytes, so running one twice does no harm."""

import pickle
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from steelyard.contracts.plan import Pass
from steelyard.engine.remote.parcels import Contents, Parcel
from steelyard.engine.remote.relay import relayed
from steelyard.engine.threads import limit_blas, serial_blas
from steelyard.kernels.memory import keep_freed_memory
from steelyard.sources.forking import is_stranded

_REMEMBERED, _IDLE_SECONDS = 2, 3.0
# Only the first task of a forked worker waits this long, and a false alarm merely costs a second process.
_PATIENCE_SECONDS = 1.0

Job = Callable[..., Any]

_parcels: dict[str, Parcel] = {}
_lock = threading.Lock()
_timers: list[threading.Timer] = []


def summarise(contents: Contents, part: bytes) -> Any:
    request: Pass = contents.request
    view, summary = request.view, request.summary()
    for frame in pickle.loads(part).read(0, view.columns, long=view.light):  # noqa: S301
        summary.update(view.prepare(frame))
    return summary


def perform(contents: Contents, number: int) -> Any:
    return contents.request.work[number]()


def merge(contents: Contents, *answers: bytes) -> Any:
    merged = contents.load(answers[0])
    for answer in answers[1:]:
        merged.merge(contents.load(answer))
    return merged


def run(job: Job, parcel: Parcel, *arguments: Any) -> bytes | None:
    """None if the parcel has no payload, and is new here."""
    if is_stranded(_PATIENCE_SECONDS):
        return relayed(_run_here, job, parcel, *arguments)
    return _run_here(job, parcel, *arguments)


def _run_here(job: Job, parcel: Parcel, *arguments: Any) -> bytes | None:
    with _lock:
        parcel = _parcels.pop(parcel.key, parcel)
        if parcel.payload is None:
            return None
        contents, _parcels[parcel.key] = parcel.opened, parcel
        while len(_parcels) > _REMEMBERED:
            del _parcels[next(iter(_parcels))]
    keep_freed_memory()
    try:
        with serial_blas(), limit_blas(), np.errstate(all="ignore"):
            return contents.dump(job(contents, *arguments))
    finally:
        _forget_when_idle()


def _forget_when_idle() -> None:
    """No task knows that it is the last, and an open parcel may hold rows."""

    def forget() -> None:
        with _lock:
            _parcels.clear()

    timer = threading.Timer(_IDLE_SECONDS, forget)
    timer.daemon = True
    with _lock:
        for earlier in _timers:
            earlier.cancel()
        _timers[:] = [timer]
    timer.start()
