"""CSV and JSON Lines: parsed once, typed from every row, and spooled."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import polars as pl

from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.source import Intent, Schema
from steelyard.contracts.workspace import Workspace
from steelyard.sources.files import File
from steelyard.sources.schema import widen
from steelyard.sources.spool import Spool
from steelyard.sources.table import Piece, frame_rows
from steelyard.sources.text_types import read_values

_SEPARATORS = (",", "\t", ";", "|")
_TAIL_BYTES = 1 << 20
_SNIFFED_ROWS = 200


class CsvReader:
    def __init__(self, file: File) -> None:
        self.file = file
        self.columns: list[str] = []
        self._separator = ","
        with file.reading():
            head = pl.scan_lines(file.path, glob=False).head(_SNIFFED_ROWS).collect().to_series()
        if lines := [line.lstrip("\ufeff") for line in head if line.strip("\ufeff")]:
            unquoted = re.sub('"[^"]*"', "", lines[0])
            widths = {mark: unquoted.count(mark) + 1 for mark in _SEPARATORS}
            tabbed = ".tsv" in file.path.name.lower() and widths["\t"] > 1
            self._separator = "\t" if tabbed else max(widths, key=lambda mark: widths[mark])
            self._header = [name.strip() for name in _fields(lines[0], self._separator)]
            self._check_header(lines)
            with file.reading():
                self.columns = _tidied(self._scan().collect_schema().names())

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

    def frames(self, columns: Sequence[str], as_text: Collection[str]) -> Iterator[pl.DataFrame]:
        """The columns as text, except that plainly fractional ones are parsed directly, which is faster."""
        if repeated := [name for name in columns if name and self._header.count(name) > 1]:
            raise SteelyardError(f"{self.file.label} has two columns named {quoted(repeated[0])}. Rename one.")
        self._check_last_line()
        done = 0
        try:
            head = self._scan(new_columns=self.columns).head(_SNIFFED_ROWS).collect()
            fractional = [name for name in columns if name not in as_text and _is_fractional(head[name].alias(""))]
            with suppress(*[pl.exceptions.ComputeError] * bool(fractional)):
                for frame in self._rows(columns, fractional, 0):
                    done += frame.height
                    yield frame
                return
            yield from self._rows(columns, [], done)
        except pl.exceptions.ComputeError as error:
            if "more fields" in str(error):
                problem = f"a line has more fields than the header. Quote values that contain {quoted(self._separator)}"
            elif "malformed" in str(error) or "not properly escaped" in str(error):
                problem = 'a quote is unmatched. Write a value such as 5" pipe as "5"" pipe"; or the file is cut short'
            else:
                raise
            raise SteelyardError(f"Cannot read {self.file.label} beyond row {done:,}: {problem}.") from error

    def _rows(self, columns: Sequence[str], fractional: Sequence[str], first: int) -> Iterator[pl.DataFrame]:
        types = dict.fromkeys(fractional, pl.Float64) or None
        query = self._scan(new_columns=self.columns, schema_overrides=types, null_values=[""]).slice(first)
        # Every column is split off, since otherwise Polars does not notice a line with too many.
        for frame in query.collect_batches(chunk_size=frame_rows(len(self.columns))):
            yield pl.DataFrame([frame.get_column(name) for name in columns])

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


def _tidied(names: list[str]) -> list[str]:
    """Without padding, and with pandas' name for a blank one."""
    tidy = [name.strip() or f"Unnamed: {place}" for place, name in enumerate(names)]
    return (
        [name if tidy.count(name) == 1 else f"{name} ({place + 1})" for place, name in enumerate(tidy)]
        if len(set(tidy)) < len(tidy)
        else tidy
    )


def _is_fractional(text: pl.Series) -> bool:
    numbers = text.cast(pl.Float64, strict=False)
    return numbers.null_count() == text.null_count() and bool((numbers != numbers.floor()).any())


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

    def frames(self, columns: Sequence[str], as_text: Collection[str]) -> Iterator[pl.DataFrame]:
        with self.file.path.open("rb") as opened:
            query = pl.scan_ndjson(opened, schema=dict.fromkeys(columns, pl.String))
            yield from query.collect_batches(chunk_size=frame_rows(len(columns)))


TextReader = CsvReader | JsonLinesReader


def spool_text(
    readers: Sequence[TextReader], columns: Sequence[str], intent: Intent, workspace: Workspace
) -> tuple[Schema, list[list[Piece]]]:
    """The files' common schema, and each file's pieces."""
    while True:
        parse = _Parse(columns, intent, workspace)
        try:
            return parse.types, [parse.file(reader) for reader in readers]
        except _LateText:
            parse.spool.discard()
            intent = replace(intent, text=frozenset(parse.as_text))


class _LateText(Exception):
    """A column turned out to be text after rows of it were kept as something else: start again."""


class _Parse:
    def __init__(self, columns: Sequence[str], intent: Intent, workspace: Workspace) -> None:
        self.types: dict[str, pl.DataType] = dict.fromkeys(columns, pl.Null())
        self.as_text = set(intent.text)
        self.spool = Spool(workspace)
        self._labels, self._progress = intent.labels, workspace.progress

    def file(self, reader: TextReader) -> list[Piece]:
        present, first = set(reader.columns), len(self.spool.pieces)
        columns = [name for name in self.types if name in present] or reader.columns[:1]
        with reader.file.reading():
            for frame in reader.frames(columns, self.as_text | self._labels) if columns else ():
                known = len(self.as_text)
                typed = pl.DataFrame([self._typed(series) for series in frame])
                if self.spool.pieces and len(self.as_text) > known:
                    raise _LateText
                self.spool.add(typed, reader.file.label)
                self._progress(f"Parsing {reader.file.path.name}", None)
        return self.spool.pieces[first:]

    def _typed(self, raw: pl.Series) -> pl.Series:
        """Also widens the column's type to cover it."""
        name = raw.name
        values = raw if name in self.as_text or raw.dtype != pl.String else read_values(raw, name in self._labels)
        if name in self.types:
            self.types[name] = _widen_text(self.types[name], values.dtype)
            if self.types[name] == pl.String:
                self.as_text.add(name)
        return values


def _widen_text(first: pl.DataType, second: pl.DataType) -> pl.DataType:
    """As `widen`, but `true` and `1` are different texts, and any conflict is settled as text."""
    if first != second and pl.Boolean in (first, second) and pl.Null not in (first, second):
        return pl.String()
    return widen(first, second) or pl.String()
