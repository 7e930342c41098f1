"""Arrow IPC files, also known as Feather."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polars as pl
import pyarrow as pa

from steelyard.contracts.excerpt import Stretch
from steelyard.contracts.source import Schema, column
from steelyard.sources import cutting
from steelyard.sources.files import File
from steelyard.sources.parquet import frame_from_arrow
from steelyard.sources.table import Piece, frame_rows


def _scan(file: File) -> pl.LazyFrame:
    return pl.scan_ipc(file.address, glob=False, hive_partitioning=False)


class ArrowReader:
    grain = 0

    def __init__(self, file: File) -> None:
        self.file = file
        with file.reading():
            self._schema = _scan(file).collect_schema()
            self.rows: int = _scan(file).select(pl.len()).collect().item()
        self.columns = list(self._schema)

    def open(self, columns: Sequence[str]) -> tuple[Schema, list[Piece]]:
        names = [name for name in columns if name in self._schema] or self.columns[:1]
        schema = {name: self._schema[name] for name in names}
        rows, step = self.rows, 4 * frame_rows(len(names))
        batch_rows, mapped = self._long_batches(rows, step)
        if mapped:
            return schema, [
                _MappedSlice(self.file, start, min(step, size - start), tuple(names), batch)
                for batch, size in enumerate(batch_rows)
                for start in range(0, size, step)
            ]
        # A compressed batch can only be unpacked whole, so that is done once.
        step = max([step, *batch_rows])
        starts = range(0, rows, step)
        return schema, [_Slice(self.file, start, min(step, rows - start), tuple(names)) for start in starts]

    def cut(self, columns: Sequence[str], stretches: Sequence[Stretch], heads: bool) -> tuple[Schema, list[Piece]]:
        schema, pieces = self.open(columns)
        return schema, cutting.cut(pieces, stretches)

    def _long_batches(self, rows: int, step: int) -> tuple[list[int], bool]:
        """The rows of each record batch, if Polars would hold too many; and whether they can be read in place."""
        # PyArrow lacks 128-bit integers, which only Polars writes, and in short batches.
        if rows <= step or self.file.is_remote or {pl.Int128(), pl.UInt128()} & set(self._schema.values()):
            return [], False
        with self.file.reading():
            content = pa.memory_map(self.file.address).read_buffer()
            reader = pa.ipc.open_file(content)
            count = reader.num_record_batches
            if rows <= count * step:
                return [], False
            first = reader.get_batch(0)
            buffers = (buffer for values in first.columns for buffer in values.buffers() if buffer)
            if not all(0 <= buffer.address - content.address < content.size for buffer in buffers):
                return [first.num_rows], False
            return [reader.get_batch(batch).num_rows for batch in range(count)], True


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
        with self.file.reading():
            frame = self._frame([name for name in columns if name in self.columns] or self.columns[:1])
        yield frame

    def _frame(self, names: Sequence[str]) -> pl.DataFrame:
        return _scan(self.file).slice(self.start, self.rows).select(map(column, names)).collect()


@dataclass(frozen=True)
class _MappedSlice(_Slice):
    """Each has a map of its own, so that the pages that it touched are let go with it."""

    batch: int

    def _frame(self, names: Sequence[str]) -> pl.DataFrame:
        whole = pa.ipc.open_file(pa.memory_map(self.file.address)).get_batch(self.batch).select(names)
        whole.validate()
        rows = whole.slice(self.start, self.rows)
        rows.validate(full=True)
        # A copy, since rows that are kept must not change with the file.
        return frame_from_arrow(pa.concat_batches([rows]))
