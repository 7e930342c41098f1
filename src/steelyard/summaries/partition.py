"""Rows sorted into shards, each small enough to work on in memory. Within a shard they keep their order."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Self, cast

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Codes, Floats, Indices
from steelyard.contracts.workspace import Workspace, check_scratch
from steelyard.kernels.ordering import order_by, place_by_shard, starts_of

MOST_SHARDS = 4096
# Each run is read once for every shard, so runs must be few.
_RUN_BYTES = 12 * 10**6
_RUN_BYTES_A_COLUMN = 40_000


@dataclass(frozen=True, eq=False)
class Packed:
    """Some arrays, in memory or in one scratch file."""

    content: np.ndarray | Path
    shapes: list[tuple[int, ...]]
    types: list[np.dtype]
    starts: list[int]

    def arrays(self) -> list[np.ndarray]:
        content = (
            np.memmap(check_scratch(self.content), np.uint8, "c") if isinstance(self.content, Path) else self.content
        )
        places = zip(self.shapes, self.types, self.starts, strict=False)
        return [np.ndarray(shape, dtype, content, start) for shape, dtype, start in places]


class Store:
    """Keeps arrays in memory while the workspace allows, and in scratch files after that."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._reserved: list[int] = []
        self._files: list[Path] = []

    def keep(self, array: np.ndarray) -> np.ndarray | Path:
        sent_often = self._workspace.shared and sum(self._reserved) + array.nbytes > _RUN_BYTES
        if not sent_often and self._workspace.reserve(array.nbytes):
            self._reserved.append(array.nbytes)
            return array
        with self._workspace.scratch_file() as path:
            path.write_bytes(array.data)
        self._files.append(path)
        return path

    def pack(self, arrays: Sequence[np.ndarray]) -> Packed:
        """A lone array in C's order is kept as it is, and must not be altered."""
        starts = np.cumsum([0, *(-(-array.nbytes // 8) * 8 for array in arrays)]).tolist()
        lone = len(arrays) == 1 and arrays[0].flags.c_contiguous
        content = arrays[0].reshape(-1).view(np.uint8) if lone else np.empty(starts[-1], np.uint8)
        packed = Packed(content, [array.shape for array in arrays], [array.dtype for array in arrays], starts)
        for place, array in () if lone else zip(packed.arrays(), arrays, strict=True):
            place[...] = array
        return replace(packed, content=self.keep(content))

    def discard(self) -> None:
        self._workspace.release(sum(self._reserved))
        for path in self._files:
            path.unlink()
        self._reserved, self._files = [], []


@dataclass(frozen=True, eq=False)
class _Run:
    content: np.ndarray | Path
    starts: Indices
    """Of each shard, in bytes."""
    fields: int

    def shard(self, number: int) -> np.ndarray:
        start, stop = self.starts[number : number + 2]
        if isinstance(self.content, Path):
            return np.fromfile(check_scratch(self.content), np.uint8, stop - start, offset=start)
        return self.content[start:stop]


class _Partition[T](ABC):
    """A summary of blocks of (rows, the shard of each)."""

    def __init__(self, shards: int, store: Store) -> None:
        self.shards, self.store = shards, store
        self._runs: list[_Run] = []
        self._waiting: list[tuple[T, Codes]] = []
        self._waiting_runs = 0.0

    def update(self, block: tuple[T, Codes]) -> None:
        if len(block[1]):
            self._waiting.append(block)
            self._waiting_runs += self._share_of_run(block[0])
        if self._waiting_runs >= 1:
            self.flush()

    def merge(self, other: Self) -> None:
        if other._runs:
            self.flush()
            self._runs += other._runs
        for block in other._waiting:
            self.update(block)

    def flush(self) -> Self:
        """Must be called before reading."""
        if self._waiting:
            blocks, shards = zip(*self._waiting, strict=True)
            self._waiting, self._waiting_runs = [], 0.0
            run = self._pack(self._join(list(blocks)), np.concatenate(shards))
            assert isinstance(run.content, np.ndarray)
            self._runs.append(replace(run, content=self.store.keep(run.content)))
        return self

    def read(self, shard: int) -> Iterator[T]:
        """A shard's rows, in blocks of bounded size however large it is."""
        waiting: list[T] = []
        held = 0.0
        for run in self._runs:
            if run.starts[shard] < run.starts[shard + 1]:
                waiting.append(self._unpack(run.shard(shard), run.fields))
                held += self._share_of_run(waiting[-1])
            if waiting and (held > 1 or run is self._runs[-1]):
                yield self._join(waiting)
                waiting, held = [], 0.0

    def whole(self, shard: int) -> T | None:
        blocks = list(self.read(shard))
        return self._join(blocks) if blocks else None

    @abstractmethod
    def _share_of_run(self, rows: T) -> float: ...

    @abstractmethod
    def _join(self, blocks: list[T]) -> T: ...

    @abstractmethod
    def _pack(self, rows: T, shards: Codes) -> _Run: ...

    @abstractmethod
    def _unpack(self, content: np.ndarray, fields: int) -> T: ...


class _Lines[T: np.ndarray](_Partition[T]):
    """Of (fields, rows) arrays."""

    _dtype: type

    def _share_of_run(self, rows: T) -> float:
        return rows.nbytes / _RUN_BYTES

    def _join(self, blocks: list[T]) -> T:
        return blocks[0] if len(blocks) == 1 else cast(T, np.concatenate(blocks, axis=1))

    def _pack(self, rows: T, shards: Codes) -> _Run:
        starts = starts_of(shards, self.shards)
        flat = rows.ravel() if self.shards == 1 else np.empty(rows.size, rows.dtype)
        if self.shards > 1:
            place_by_shard(np.ascontiguousarray(rows), shards, starts, flat)
        return _Run(flat.view(np.uint8), rows.itemsize * len(rows) * starts, len(rows))

    def _unpack(self, content: np.ndarray, fields: int) -> T:
        return cast(T, content.view(self._dtype).reshape(fields, -1))


class LinePartition(_Lines[Floats]):
    _dtype = np.float64


class CodePartition(_Lines[Codes]):
    _dtype = np.uint32


class FramePartition(_Partition[pl.DataFrame]):
    def _share_of_run(self, rows: pl.DataFrame) -> float:
        return rows.estimated_size() / max(_RUN_BYTES, _RUN_BYTES_A_COLUMN * rows.width)

    def _join(self, blocks: list[pl.DataFrame]) -> pl.DataFrame:
        return pl.concat(blocks, rechunk=True)

    def _pack(self, rows: pl.DataFrame, shards: Codes) -> _Run:
        order, starts = order_by(shards, self.shards)
        frame = rows if self.shards == 1 else rows[order]
        files = [io.BytesIO() for _ in range(self.shards)]
        for file, (start, stop) in zip(files, pairwise(starts.tolist()), strict=True):
            if stop > start:
                frame[start:stop].write_ipc(file)
        parts = [np.frombuffer(file.getbuffer(), np.uint8) for file in files]
        return _Run(np.concatenate(parts), np.cumsum([0, *map(len, parts)]), rows.width)

    def _unpack(self, content: np.ndarray, fields: int) -> pl.DataFrame:
        return pl.read_ipc(content.tobytes())
