"""CSV and its kin."""

import copy
import csv
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import polars as pl

from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.excerpt import Unsampleable
from steelyard.sources.files import File
from steelyard.sources.table import frame_rows
from steelyard.sources.text import SNIFFED_ROWS, TextReader

_SEPARATORS = (",", "\t", ";", "|")
_TAIL_BYTES = 1 << 20


class CsvReader(TextReader):
    def __init__(self, file: File) -> None:
        self.file = file
        self.columns = []
        self._separator = ","
        with file.reading():
            head = pl.scan_lines(file.content, glob=False).head(SNIFFED_ROWS).collect().to_series()
        if lines := [line.lstrip("\ufeff") for line in head if line.strip("\ufeff")]:
            unquoted = re.sub('"[^"]*"', "", lines[0])
            widths = {mark: unquoted.count(mark) + 1 for mark in _SEPARATORS}
            tabbed = ".tsv" in file.name.lower() and widths["\t"] > 1
            self._separator = "\t" if tabbed else max(widths, key=lambda mark: widths[mark])
            self._header = [name.strip() for name in _fields(lines[0], self._separator)]
            self._check_header(lines)
            with file.reading():
                self.columns = _tidied(self._scan().collect_schema().names())

    def _header_bytes(self) -> bytes:
        match = re.match(rb"(?:\xef\xbb\xbf)?[\r\n]*[^\n]*\n?", self._opening(_TAIL_BYTES))
        return match[0] if match else b""

    def _of(self, window: File) -> CsvReader:
        reader = copy.copy(self)
        reader.file = window
        return reader

    def _check_whole_lines(self) -> None:
        content = self.file.content
        if not isinstance(content, bytes) or b'"' not in content:
            return
        if (pl.read_lines(content).to_series().str.count_matches('"', literal=True) % 2 == 1).any():
            raise Unsampleable(
                f"{self.file.label} has line breaks inside quotes, so it can only be read from its start, and no "
                "fair sample of it can be read. Convert it to Parquet."
            )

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
        return pl.scan_csv(self.file.content, glob=False, separator=self._separator, infer_schema=False, **options)

    def frames(self, columns: Sequence[str], as_text: Collection[str]) -> Iterator[pl.DataFrame]:
        if repeated := [name for name in columns if name and self._header.count(name) > 1]:
            raise SteelyardError(f"{self.file.label} has two columns named {quoted(repeated[0])}. Rename one.")
        self._check_last_line()
        self._check_whole_lines()
        done = 0
        try:
            for frame in super().frames(columns, as_text):
                done += frame.height
                yield frame
        except pl.exceptions.ComputeError as error:
            if "more fields" in str(error):
                problem = f"a line has more fields than the header. Quote values that contain {quoted(self._separator)}"
            elif "malformed" in str(error) or "not properly escaped" in str(error):
                problem = 'a quote is unmatched. Write a value such as 5" pipe as "5"" pipe"; or the file is cut short'
            else:
                raise
            raise SteelyardError(f"Cannot read {self.file.label} beyond row {done:,}: {problem}.") from error

    def _head(self, columns: Sequence[str]) -> pl.DataFrame:
        return self._scan(new_columns=self.columns).head(SNIFFED_ROWS).collect()

    def _rows(self, columns: Sequence[str], fractional: Sequence[str], first: int) -> Iterator[pl.DataFrame]:
        types = dict.fromkeys(fractional, pl.Float64) or None
        query = self._scan(new_columns=self.columns, schema_overrides=types, null_values=[""]).slice(first)
        # Every column is split off, since otherwise Polars does not notice a line with too many.
        for frame in query.collect_batches(chunk_size=frame_rows(len(self.columns))):
            yield pl.DataFrame([frame.get_column(name) for name in columns])

    def _check_last_line(self) -> None:
        """Short lines read as nulls, so a download that stopped in mid-number would go unnoticed."""
        if self.file.is_gzipped or self.file.window:
            return
        with self.file.open() as file:
            last = file.read_at(_TAIL_BYTES, max(0, self.file.size - _TAIL_BYTES)).rpartition(b"\n")[2]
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
