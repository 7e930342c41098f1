"""Polars' threads do not survive a fork, and a child that waits for them waits for ever."""

import os
import threading
from functools import cache

import polars as pl

from steelyard.contracts.errors import SteelyardError

_PATIENCE_SECONDS = 10


def refuse_if_stranded() -> None:
    if is_stranded(_PATIENCE_SECONDS):
        raise SteelyardError(
            "This process was forked after Polars had started its threads, so Polars cannot run in it. "
            "Start workers with multiprocessing.get_context('spawn') or 'forkserver', or use threads."
        )


def is_stranded(patience: float) -> bool:
    return not _polars_answers(os.getpid(), patience)


@cache
def _polars_answers(process: int, patience: float) -> bool:
    probe = threading.Thread(target=lambda: pl.Series([1, 0]).sort(), daemon=True)
    probe.start()
    probe.join(patience)
    return not probe.is_alive()
