"""A file, here or in object storage, as it was when it was listed."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import polars as pl
import pyarrow as pa

from steelyard.contracts.errors import SteelyardError, first_line
from steelyard.sources import s3

FORMATS = {
    ".parquet": "parquet",
    ".parq": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".ipc": "arrow",
    ".csv": "csv",
    ".tsv": "csv",
    ".tab": "csv",
    ".txt": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}
_DESCRIPTIONS = {
    "parquet": "a Parquet file",
    "arrow": "an Arrow IPC file",
    "csv": "UTF-8 text with a header and the same fields on every line",
    "jsonl": "one JSON object to a line",
}
_LINE_BYTES = 1 << 14


def format_of(name: str) -> str | None:
    name = name.lower()
    kind = FORMATS.get("." + name.removesuffix(".gz").rpartition(".")[2]) if "." in name[1:] else None
    return None if name.endswith(".gz") and kind in ("parquet", "arrow") else kind


@dataclass(frozen=True)
class Window:
    """The lines of a text file that begin in a range of bytes, after a header."""

    header: bytes
    start: int
    stop: int


@dataclass(frozen=True)
class File:
    label: str
    address: str
    """An absolute path, or an s3:// address."""
    format: str
    stamp: tuple[int, int]
    """Its size and the time of its last change."""
    inode: tuple[str, int] | None = None
    """With the machine on which the number holds."""
    partition: dict[str, str | None] = field(default_factory=dict, compare=False)
    """Values that `name=value` folders give to all its rows."""
    window: Window | None = None

    @property
    def name(self) -> str:
        return os.path.basename(self.address)

    @property
    def size(self) -> int:
        return self.stamp[0]

    @property
    def is_remote(self) -> bool:
        return self.address.startswith(s3.SCHEME)

    @property
    def is_gzipped(self) -> bool:
        return self.address.lower().endswith(".gz")

    @property
    def content(self) -> str | bytes:
        """What Polars is to read."""
        if self.window is None:
            return self.address
        with self._whole() as file:
            start, stop = (_line_start(file, at) for at in (self.window.start, self.window.stop))
            return self.window.header + file.read_at(stop - start, start)

    def open(self) -> Any:
        """For Arrow."""
        return self._whole() if self.window is None else pa.BufferReader(self.content)

    def _whole(self) -> Any:
        if not self.is_remote:
            return pa.OSFile(self.address)
        system, path = s3.locate(self.address)
        return system.open_input_file(path)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Blame a reader's failure on this file, and stop if it has been rewritten."""
        # A look afterwards would do. One before spares work, unless it costs a request.
        if not self.is_remote:
            self._check_unchanged()
        with self.blamed():
            yield
        self._check_unchanged()

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, pa.ArrowException, OSError) as error:
            self._check_unchanged()
            if self.is_remote:
                raise s3.failure(self.label, error) from None
            raise SteelyardError(
                f"Cannot read {self.label}: {first_line(error)}. "
                f"It may be damaged, cut short, or not {_DESCRIPTIONS[self.format]}."
            ) from error

    def _check_unchanged(self) -> None:
        elsewhere = self.inode is not None and self.inode[0] != platform.node()
        try:
            if self.is_remote:
                same = s3.stamp(self.address) == self.stamp
            else:
                stamp, inode = local_stamps(os.stat(self.address))
                same = stamp == self.stamp and (elsewhere or inode == self.inode)
        except (OSError, pa.ArrowException) as error:
            if self.is_remote:
                raise s3.failure(self.label, error) from None
            same = False
        if not same and elsewhere:
            raise SteelyardError(
                f"The worker on {platform.node()} does not see {self.address} as the caller saw it. Every worker "
                "needs the same files at the same paths, on shared storage; and they must not change."
            )
        if not same:
            raise SteelyardError(f"{self.label} changed while it was being read. Run again once it is complete.")


def local_stamps(status: os.stat_result) -> tuple[tuple[int, int], tuple[str, int]]:
    return (status.st_size, status.st_mtime_ns), (platform.node(), status.st_ino)


def _line_start(file: Any, at: int) -> int:
    """Of the first line that begins at or after a byte."""
    while 0 < at < file.size():
        if (found := file.read_at(_LINE_BYTES, at - 1).find(b"\n")) >= 0:
            return at + found
        at += _LINE_BYTES
    return min(at, file.size())
