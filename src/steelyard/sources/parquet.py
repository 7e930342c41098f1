"""Parquet, streamed page by page, so that the size of a row group does not matter."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise, starmap
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from steelyard.contracts.excerpt import Stretch
from steelyard.contracts.source import Schema
from steelyard.sources import cutting
from steelyard.sources.files import File
from steelyard.sources.schema import plain
from steelyard.sources.table import Piece, long_frame_rows, part_target

_READ_BUFFER = 1 << 16
_REMOTE_BUFFERS = 1 << 25
_LEAST_BATCH_ROWS = 1000
_READ_AGAIN = "read when it is needed"
# Below this many stored bytes a value, text must be dictionary-coded, and is fastest read as codes.
_CODED_BYTES = 4


class _Columns:
    """Files that are alike share one of these, which is large where they are wide."""

    def __init__(self, schema: Any, leaves: int) -> None:
        self.schema, self._leaves = schema, leaves
        self.names: list[str] = schema.names

    @cached_property
    def stored(self) -> dict[str, range]:
        """The file's own columns that hold each of ours. A nested one may take several."""
        counts = [1] * self._leaves if self._leaves == len(self.names) else map(_leaf_count, self.schema.types)
        return dict(zip(self.names, starmap(range, pairwise(accumulate(counts, initial=0))), strict=True))


class ParquetReader:
    def __init__(self, file: File) -> None:
        self.file = file
        with _opened(file) as opened:
            self._kept = opened.metadata
            self._columns = _Columns(opened.schema_arrow, self._kept.num_columns)
        self.rows: int = self._kept.num_rows
        self.grain: int = self.rows // max(self._kept.num_row_groups, 1)
        self.chunks: int = self._kept.num_columns * self._kept.num_row_groups
        """What a footer's size depends on."""

    def lighten(self, other: ParquetReader) -> None:
        """Hold nothing that can be read again, or that the other holds."""
        self._kept = None
        if self._schema.equals(other._schema, check_metadata=True):
            self._columns = other._columns

    @property
    def columns(self) -> list[str]:
        return self._columns.names

    @property
    def _footer(self) -> Any:
        return self._kept or _footer_of(self.file)

    @property
    def _schema(self) -> Any:
        return self._columns.schema

    @property
    def _stored(self) -> dict[str, range]:
        return self._columns.stored

    def open(self, columns: Sequence[str]) -> tuple[Schema, list[Piece]]:
        return self._open(columns, part_target(self.rows))

    def cut(self, columns: Sequence[str], stretches: Sequence[Stretch], heads: bool) -> tuple[Schema, list[Piece]]:
        # Decoding stops with the batch in which the last wanted row lies.
        schema, groups = self._open(columns, -1, max(map(cutting.count, stretches)) if heads else None)
        cuts: list[Piece] = []
        for number, own in cutting.divide((group.rows for group in groups), stretches).items():
            own, group = cutting.packed(own) if heads else own, groups[number]
            assert isinstance(group, _RowGroups)
            later = [cutting.within(stretch, own[0].start, group.rows) for stretch in own]
            cuts.append(cutting.Cut(replace(group, skipped=own[0].start), later))
        return schema, cuts

    def bounds(self, name: str) -> list[tuple[int, float, float, float]] | None:
        """Of each row group: its rows, its least and greatest number or else NaN, and how many are missing."""
        footer, found = self._footer, []
        if name not in self._stored or not _is_number(self._schema.field(name).type):
            return None
        for group in map(footer.row_group, range(footer.num_row_groups)):
            chunk = group.column(self._stored[name][0])
            if (known := chunk.statistics) is not None and known.has_min_max:
                found.append((group.num_rows, float(known.min), float(known.max), known.null_count or 0))
            elif _all_null(chunk):
                found.append((group.num_rows, math.nan, math.nan, group.num_rows))
            else:
                return None
        return found

    def _open(self, columns: Sequence[str], target: int, batch_rows: int | None = None) -> tuple[Schema, list[Piece]]:
        footer = self._footer
        wanted = set(columns)
        # With none of the columns, one is still needed to count the rows.
        names = [name for name in self.columns if name in wanted] or self.columns[:1]
        groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
        types, stored = dict(zip(self.columns, self._schema.types, strict=True)), self._stored
        with self.file.blamed():
            schema = {name: _polars_type(types[name]) for name in names}
        coded = []
        for name in (name for name in names if not types[name].num_fields):
            chunks = (group.column(stored[name][0]) for group in groups)
            # Writers give a column of nothing but nulls whatever type they like.
            if all(map(_all_null, chunks)):
                schema[name] = pl.Null()
            elif isinstance(schema[name], pl.String):
                size = sum(group.column(stored[name][0]).total_uncompressed_size for group in groups)
                coded += [name] * (size < _CODED_BYTES * footer.num_rows)
        dictionaries = (self._schema.field(name) for name in names if isinstance(types[name], pa.DictionaryType))
        if declared := [field.name for field in dictionaries if self._declares_order(field)]:
            schema |= self._declared_orders(declared) if footer.num_rows else {}
        places = stored if len(names) == len(stored) else {name: stored[name] for name in names}
        runs = _runs([group.num_rows for group in groups], target)
        shared = self._kept or (_READ_AGAIN if len(runs) > 1 else None)
        return schema, [_RowGroups(self.file, shared, run, rows, places, coded, batch_rows) for run, rows in runs]

    def _declares_order(self, field: Any) -> bool:
        """Whether its dictionary is a list of categories, and not merely the order in which values came."""
        if plain(_polars_type(field.type)) != pl.String:
            return False
        described = (self._schema.pandas_metadata or {}).get("columns", ())
        return field.type.ordered or any(column["field_name"] == field.name for column in described)

    def _declared_orders(self, names: list[str]) -> dict[str, pl.DataType]:
        declared = pl.Schema(pa.schema([self._schema.field(name) for name in names]))
        with _opened(self.file) as opened:
            first = next(
                opened.iter_batches(1, range(self._footer.num_row_groups), [self._stored[name][0] for name in names])
            )
        listed = {name: pl.Enum(first.column(name).dictionary.to_pylist()) for name in names}
        return {name: declared[name] if declared[name] == pl.Enum else listed[name] for name in names}


@contextmanager
def _opened(file: File, columns: int = 1, **options: Any) -> Iterator[Any]:
    # Each refill of a column's buffer is a request to an object store.
    size = max(_READ_BUFFER, file.is_remote * _REMOTE_BUFFERS // max(columns, 4))
    with file.reading(), file.open() as content:
        # ParquetFile would index every column's name each time, which in a wide file takes longer than reading it.
        reader = pq.ParquetReader()
        reader.open(
            content,
            pre_buffer=False,
            buffer_size=size,
            page_checksum_verification=True,
            arrow_extensions_enabled=True,
            **options,
        )
        yield reader


@lru_cache(maxsize=2)
def _footer_of(file: File) -> Any:
    with _opened(file) as opened:
        return opened.metadata


def _is_number(dtype: Any) -> bool:
    return pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_decimal(dtype)


@lru_cache(maxsize=256)
def _polars_type(dtype: Any) -> pl.DataType:
    return pl.Schema(pa.schema([("", dtype)]))[""]


def _leaf_count(dtype: Any) -> int:
    dtype = getattr(dtype, "storage_type", dtype)
    return sum(_leaf_count(dtype.field(at).type) for at in range(dtype.num_fields)) or 1


def _all_null(chunk: Any) -> bool:
    statistics = chunk.statistics
    return not chunk.num_values or (statistics is not None and statistics.null_count == chunk.num_values)


def _runs(sizes: list[int], target: int) -> list[tuple[range, int]]:
    """Consecutive row groups that together hold about `target` rows."""
    runs, first, rows = [], 0, 0
    for index, size in enumerate(sizes):
        rows += size
        if index + 1 == len(sizes) or rows + sizes[index + 1] > target:
            runs.append((range(first, index + 1), rows))
            first, rows = index + 1, 0
    return runs


@dataclass(frozen=True)
class _RowGroups:
    file: File
    footer: Any
    groups: range
    rows: int
    columns: dict[str, range]
    coded: list[str]
    batch_rows: int | None = None
    skipped: int = 0
    """Rows that must be decoded, but are not given."""

    def __getstate__(self) -> dict[str, Any]:
        """A footer may be far larger than all else in a task, so a worker reads it for itself."""
        return vars(self) | {"footer": self.footer and _READ_AGAIN}

    @property
    def label(self) -> str:
        return self.file.label

    def read(self, columns: Sequence[str], threads: bool) -> Iterator[pl.DataFrame]:
        names = [name for name in columns if name in self.columns] or [next(iter(self.columns))]
        footer = _footer_of(self.file) if isinstance(self.footer, str) else self.footer
        size = min(long_frame_rows(len(columns)), max(self.batch_rows or math.inf, _LEAST_BATCH_ROWS))
        with _opened(self.file, len(names), metadata=footer, read_dictionary=self.coded) as opened:
            rows = 0
            for batch in self._batches(opened, names, int(size), threads):
                unwanted, rows = self.skipped - rows, rows + batch.num_rows
                if rows > self.skipped:
                    yield frame_from_arrow(batch.slice(unwanted) if unwanted > 0 else batch)
            if rows != self.rows:
                raise OSError(f"its footer promises {self.rows:,} rows where {rows:,} were found")

    def _batches(self, opened: Any, names: Sequence[str], rows: int, threads: bool) -> Iterator[Any]:
        sizes = [opened.metadata.row_group(group).num_rows for group in self.groups]
        places = [place for name in names for place in self.columns[name]]
        if max(sizes) > rows:
            return opened.iter_batches(rows, self.groups, places, use_threads=threads)
        # Batches would stop at the end of every small group, where the dictionaries change.
        runs = (self.groups[run.start : run.stop] for run, _ in _runs(sizes, rows))
        return (opened.read_row_groups(run, places, use_threads=threads) for run in runs)


def frame_from_arrow(batch: Any) -> pl.DataFrame:
    """Decode dictionaries ourselves: Polars would enter every value in a process-wide registry."""
    coded = [field.name for field in batch.schema if pa.types.is_dictionary(field.type)]
    if not coded:
        return pl.DataFrame(batch)
    found = {series.name: series for series in pl.DataFrame(batch.drop_columns(coded)).get_columns()}
    for name in coded:
        values = batch.column(name)
        if isinstance(values, pa.ChunkedArray):
            values = values.combine_chunks()
        indices = values.indices.view(pa.uint32()) if values.indices.type == pa.int32() else values.indices
        found[name] = pl.Series(name, values.dictionary)[pl.Series(indices)]
    return pl.DataFrame([found[name] for name in batch.schema.names])
