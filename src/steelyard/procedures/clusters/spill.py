"""Scores sorted into buckets by cluster, for when a table of all clusters would not fit in memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np

from steelyard.contracts.arrays import Floats, Indices
from steelyard.contracts.workspace import Workspace
from steelyard.design.weights import Weights, weighted
from steelyard.kernels.keys import GOLDEN
from steelyard.kernels.matrix import Dense, Layout, Matrix
from steelyard.models.contract import Scores

_BUCKET_BYTES = 12 * 10**6
_MOST_BUCKETS = 1024
_LEADING = 3


def bucket_count(rows: int, layout: Layout) -> int:
    size = 8 * rows * (_LEADING + layout.dense + len(layout.slots))
    return min(max(size // _BUCKET_BYTES, 4), _MOST_BUCKETS)


@dataclass(frozen=True, eq=False)
class _Run:
    """One block: bucket after bucket, each as a (fields, rows) array."""

    store: Floats | Path
    fields: int
    starts: Indices

    def bucket(self, number: int) -> Floats:
        start, stop = self.starts[number : number + 2] * self.fields
        if isinstance(self.store, Path):
            return np.fromfile(self.store, count=stop - start, offset=8 * start).reshape(self.fields, -1)
        return self.store[start:stop].reshape(self.fields, -1)


class Store:
    """Keeps arrays in memory while the workspace allows, and in scratch files after that."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._reserved: list[int] = []
        self._files: list[Path] = []

    def keep(self, array: Floats) -> Floats | Path:
        if self._workspace.reserve(array.nbytes):
            self._reserved.append(array.nbytes)
            return array
        with self._workspace.scratch_file() as path:
            path.write_bytes(array.data)
        self._files.append(path)
        return path

    def discard(self) -> None:
        self._workspace.release(sum(self._reserved))
        for path in self._files:
            path.unlink()
        self._reserved, self._files = [], []


class Spill:
    def __init__(self, layout: Layout, buckets: int, store: Store) -> None:
        self._layout, self.buckets, self._store = layout, buckets, store
        self._runs: list[_Run] = []

    def update(self, scores: Scores) -> None:
        assert scores.clusters is not None
        keys, counts = scores.clusters, scores.weights.frequency
        mixed = (keys ^ keys >> np.uint64(32)) * GOLDEN >> np.uint64(32)
        buckets = (mixed % np.uint64(self.buckets)).astype(np.uint16)
        order = np.argsort(buckets, kind="stable")
        starts = np.concatenate([[0], np.cumsum(np.bincount(buckets, minlength=self.buckets))])
        leading = [keys.view(np.float64), weighted(scores.score, counts), weighted(scores.information, counts)]
        x = scores.x.take(order)
        groups: list[np.ndarray] = [np.array(leading).take(order, 1), x.dense.array(), x.codes, x.values]
        fields = sum(map(len, groups))
        flat = np.empty(fields * len(x))
        for start, stop in pairwise(starts):
            out = flat[fields * start : fields * stop].reshape(fields, -1)
            np.concatenate([group[:, start:stop] for group in groups], out=out)
        self._runs.append(_Run(self._store.keep(flat), fields, starts))

    def merge(self, other: Self) -> None:
        self._runs += other._runs

    def read(self, bucket: int) -> Iterator[Scores]:
        """A bucket's rows, in blocks of bounded size even if one cluster is huge."""
        waiting, held = [], 0
        for run in self._runs:
            waiting.append(run.bucket(bucket))
            held += waiting[-1].nbytes
            if held > 2 * _BUCKET_BYTES or run is self._runs[-1]:
                yield self._scores(np.concatenate(waiting, axis=1))
                waiting, held = [], 0

    def _scores(self, lines: Floats) -> Scores:
        ends = np.cumsum([_LEADING, self._layout.dense, len(self._layout.slots)])
        (keys, score, information), dense, codes, values = np.split(lines, ends)
        x = Matrix(self._layout, Dense(dense), codes.astype(np.uint32), values)
        return Scores(x, score, information, Weights(), keys.view(np.uint64))
