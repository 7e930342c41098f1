"""Arrow IPC files, also known as Feather."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from steelyard.contracts.source import Schema, column
from steelyard.sources.files import File
from steelyard.sources.table import Piece, frame_rows


def _scan(file: File) -> pl.LazyFrame:
    return pl.scan_ipc(file.path, glob=False, hive_partitioning=False)


class ArrowReader:
    def __init__(self, file: File) -> None:
        self.file = file
        with file.reading():
            self._schema = _scan(file).collect_schema()
        self.columns = list(self._schema)

    def open(self, columns: Sequence[str]) -> tuple[Schema, list[Piece]]:
        names = [name for name in columns if name in self._schema] or self.columns[:1]
        schema = {name: self._schema[name] for name in names}
        with self.file.reading():
            rows = _scan(self.file).select(pl.len()).collect().item()
        step = 4 * frame_rows(len(names))
        starts = range(0, rows, step)
        return schema, [_Slice(self.file, start, min(step, rows - start), tuple(names)) for start in starts]


@dataclass(frozen=True)
class _Slice:
    file: File
    start: int
    rows: int
    columns: tuple[str, ...]

    @property
    def label(self) -> str:
        return self.file.label

    def read(self, columns: Sequence[str], threads: bool) -> Iterator[pl.DataFrame]:
        names = [name for name in columns if name in self.columns] or self.columns[:1]
        with self.file.reading():
            frame = _scan(self.file).slice(self.start, self.rows).select(map(column, names)).collect()
        yield frame
