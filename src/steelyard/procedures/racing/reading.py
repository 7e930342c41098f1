"""Data that is too large to read within a time limit is raced on random stretches of it."""

from dataclasses import replace

import polars as pl

from steelyard.contracts.excerpt import Unsampleable
from steelyard.contracts.source import Source
from steelyard.procedures.stopping import sampling
from steelyard.procedures.stopping.goals import Goals
from steelyard.procedures.stopping.reading import percent

_SHARE_OF_TIME, _LEAST_ROWS = 0.12, 50_000
# What a thread takes to decode and divide one value, and to parse one byte of text.
_VALUE_SECONDS, _BYTE_SECONDS = 1.2e-8, 1e-8
# Hashing and counting a row cost as much as so many values.
_ROW_VALUES, _VALUE_BYTES = 25, 24


def affordable(source: Source, columns: int, goals: Goals, memory_limit: int, seed: int) -> tuple[Source, list[str]]:
    """The source, or an excerpt of it with a note that says so."""
    budget = _SHARE_OF_TIME * goals.seconds * pl.thread_pool_size()
    try:
        extent = source.extent(lambda: goals.spent < _SHARE_OF_TIME * goals.seconds) if budget < float("inf") else None
    except Unsampleable:
        extent = None
    if extent is None:
        return source, []
    cost = extent.length * (_VALUE_SECONDS * (columns + _ROW_VALUES) if extent.in_rows else _BYTE_SECONDS)
    share = max(budget / cost / 2, _LEAST_ROWS / max(extent.rows, 1))
    if share >= 1 / 2:
        return source, []
    # No learner could hold more, and they would only be written to scratch.
    share = min(share, max(memory_limit / (_VALUE_BYTES * columns), _LEAST_ROWS) / extent.rows)
    excerpt = sampling.draw(extent, share, sampling.stretch_count(extent, share, float("inf")), (), seed)
    heads = sampling.decoded_share(excerpt) * cost > 2 * budget
    how = "the first rows of some row groups" if heads else "random stretches"
    note = f"Time allowed reading only {percent(share)} of the rows, as {how}. The parts and scores are of those."
    return sampling.Sampled(source, replace(excerpt, heads=heads)), [note]
