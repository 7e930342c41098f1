"""CSV and JSON Lines: parsed once, typed from every row, and spooled."""

import csv
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import polars as pl

from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.source import Schema, column
from steelyard.contracts.workspace import Workspace
from steelyard.sources.files import File
from steelyard.sources.schema import widen
from steelyard.sources.spool import Spool
from steelyard.sources.table import Piece, frame_rows
from steelyard.sources.text_types import read_values

_SEPARATORS = (",", "\t", ";", "|")
_TAIL_BYTES = 1 << 20
_SNIFFED_ROWS = 200
_SURPLUS = "__steelyard_surplus__"


class CsvReader:
    def __init__(self, file: File) -> None:
        self.file = file
        self.columns: list[str] = []
        self._separator = ","
        with file.reading():
            head = pl.scan_lines(file.path, glob=False).head(_SNIFFED_ROWS).collect().to_series()
        if lines := [line.lstrip("\ufeff") for line in head if line.strip("\ufeff")]:
            widths = {mark: len(_fields(lines[0], mark)) for mark in _SEPARATORS}
            tabbed = ".tsv" in file.path.name.lower() and widths["\t"] > 1
            self._separator = "\t" if tabbed else max(widths, key=lambda mark: widths[mark])
            self._header = [name.strip() for name in _fields(lines[0], self._separator)]
            self._check_header(lines)
            with file.reading():
                self._spelled = self._scan().collect_schema().names()
            self.columns = _trimmed(self._spelled)

    def _check_header(self, lines: list[str]) -> None:
        if "\r" in lines[0].strip():
            raise SteelyardError(f"{self.file.label} has old Mac line endings (CR). Save it with LF or CRLF.")
        lone = sum(map(bool, self._header)) == 1 and len(lines) > 2
        if lone and self._header[0] and any(sum(map(bool, _fields(lines[-1], mark))) > 2 for mark in _SEPARATORS):
            raise SteelyardError(
                f"{self.file.label} begins with {quoted(self._header[0])}, which is not a header for the lines "
                "below. Remove whatever comes before the column names."
            )

    def _scan(self, **options: Any) -> pl.LazyFrame:
        return pl.scan_csv(self.file.path, glob=False, separator=self._separator, infer_schema=False, **options)

    def _named(self, query: pl.LazyFrame) -> pl.LazyFrame:
        return query.rename({old: new for old, new in zip(self._spelled, self.columns, strict=True) if old != new})

    def frames(self, columns: Sequence[str], as_text: set[str]) -> Iterator[pl.DataFrame]:
        """The columns as text, except that plainly fractional ones are parsed directly, which is faster."""
        if repeated := [name for name in columns if self._header.count(name) > 1]:
            raise SteelyardError(f"{self.file.label} has two columns named {quoted(repeated[0])}. Rename one.")
        self._check_last_line()
        head = self._named(self._scan()).select(map(column, columns)).head(_SNIFFED_ROWS).collect()
        fractional = [series.name for series in head if series.name not in as_text and _is_fractional(series.alias(""))]
        done = 0
        try:
            for frame in self._rows(columns, fractional, 0):
                done += frame.height
                yield frame
        except pl.exceptions.ComputeError:
            if not fractional:
                raise
            yield from self._rows(columns, [], done)

    def _rows(self, columns: Sequence[str], fractional: Sequence[str], first: int) -> Iterator[pl.DataFrame]:
        # Polars ignores surplus fields when it reads only some columns. One more column catches them.
        types = (pl.Float64 if name in fractional else pl.String for name in self.columns)
        schema = dict(zip(self._spelled, types, strict=True)) | {_SURPLUS: pl.String}
        query = self._named(self._scan(schema=schema, missing_columns="insert", null_values=[""])).slice(first)
        for frame in _batches(query, [*columns, _SURPLUS]):
            surplus = frame.drop_in_place(_SURPLUS)
            if surplus.null_count() < frame.height:
                row = first + surplus.is_not_null().arg_true()[0] + 1
                raise SteelyardError(
                    f"Row {row:,} of {self.file.label} has more fields than its header. "
                    f"Put quotes around any value that contains {quoted(self._separator)}."
                )
            first += frame.height
            yield frame

    def _check_last_line(self) -> None:
        """Short lines read as nulls, so a download that stopped in mid-number would go unnoticed."""
        if self.file.path.suffix.lower() == ".gz":
            return
        with self.file.path.open("rb") as file:
            file.seek(max(0, self.file.stamp[1] - _TAIL_BYTES))
            last = file.read().rpartition(b"\n")[2]
        fields = last.count(self._separator.encode()) + 1
        if last.strip() and b'"' not in last and fields < len(self.columns):
            raise SteelyardError(
                f"{self.file.label} seems to be cut short: its last line, "
                f"{quoted(last.decode(errors='replace'))}, has {fields} of {len(self.columns)} fields. "
                "Complete or remove that line."
            )


def _fields(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator))
    except csv.Error:
        return [line]


def _trimmed(names: list[str]) -> list[str]:
    trimmed = [name.strip() for name in names]
    return trimmed if len(set(trimmed)) == len(names) else names


def _is_fractional(text: pl.Series) -> bool:
    numbers = text.cast(pl.Float64, strict=False)
    return numbers.null_count() == text.null_count() and bool((numbers != numbers.floor()).any())


def _batches(query: pl.LazyFrame, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
    return query.select(map(column, columns)).collect_batches(chunk_size=frame_rows(len(columns)))


class JsonLinesReader:
    def __init__(self, file: File) -> None:
        self.file = file

    @cached_property
    def columns(self) -> list[str]:
        if not self.file.stamp[1]:
            return []
        # A key may first appear on any line.
        with self.file.reading(), self.file.path.open("rb") as opened:
            return pl.scan_ndjson(opened, infer_schema_length=None).collect_schema().names()

    def frames(self, columns: Sequence[str], as_text: set[str]) -> Iterator[pl.DataFrame]:
        with self.file.path.open("rb") as opened:
            yield from _batches(pl.scan_ndjson(opened, schema=dict.fromkeys(columns, pl.String)), columns)


TextReader = CsvReader | JsonLinesReader


def spool_text(
    readers: Sequence[TextReader], columns: Sequence[str], known_text: set[str], workspace: Workspace
) -> tuple[Schema, list[list[Piece]]]:
    """The files' common schema, and each file's pieces."""
    as_text = set(known_text)
    spool = Spool(workspace)
    while True:
        types: dict[str, pl.DataType] = dict.fromkeys(columns, pl.Null())
        try:
            return types, [_spool_file(reader, types, as_text, spool, workspace) for reader in readers]
        except _LateText:
            spool.discard()


class _LateText(Exception):
    """A column turned out to be text after rows of it were kept as something else: start again."""


def _spool_file(
    reader: TextReader, types: dict[str, pl.DataType], as_text: set[str], spool: Spool, workspace: Workspace
) -> list[Piece]:
    present = set(reader.columns)
    columns = [name for name in types if name in present] or reader.columns[:1]
    first = len(spool.pieces)
    with reader.file.reading():
        for frame in reader.frames(columns, as_text) if columns else ():
            spool.add(_typed(frame, types, as_text, bool(spool.pieces)), reader.file.label)
            workspace.progress(f"Parsing {reader.file.path.name}", None)
    return spool.pieces[first:]


def _typed(frame: pl.DataFrame, types: dict[str, pl.DataType], as_text: set[str], late: bool) -> pl.DataFrame:
    """Type a frame, and widen `types` to cover it."""
    result = []
    known = len(as_text)
    for raw in frame.get_columns():
        name = raw.name
        values = raw if name in as_text or raw.dtype != pl.String else read_values(raw.alias("")).alias(name)
        wider = _widen_text(types.get(name, pl.Null()), values.dtype)
        if wider == pl.String:
            as_text.add(name)
        if name in types:
            types[name] = wider
        result.append(values)
    if late and len(as_text) > known:
        raise _LateText
    return pl.DataFrame(result)


def _widen_text(first: pl.DataType, second: pl.DataType) -> pl.DataType:
    """As `widen`, but `true` and `1` are different texts, and any conflict is settled as text."""
    if first != second and pl.Boolean in (first, second) and pl.Null not in (first, second):
        return pl.String()
    return widen(first, second) or pl.String()
