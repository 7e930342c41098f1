"""JSON Lines, in runs of whole lines. Polars would map the whole file into memory."""

import codecs
import io
import json
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import polars as pl
import pyarrow as pa

from steelyard.sources.files import File
from steelyard.sources.text import SNIFFED_ROWS, TextReader

_RUN_BYTES = 1 << 22
_FLAT_VALUE = r'(?:"(?:[^"\\]|\\.)*"|[-+.0-9A-Za-z]+)'
_MOST_MATCHED_KEYS = 2000


class JsonLinesReader(TextReader):
    def __init__(self, file: File) -> None:
        self.file = file

    @cached_property
    def columns(self) -> list[str]:  # type: ignore[override]
        """A key may first appear on any line. Matching a line costs a sixth as much as learning its keys."""
        keys: dict[str, None] = {}
        with self.file.reading():
            for run in self._runs():
                lines = pl.read_lines(run).to_series()
                for some in (lines[:SNIFFED_ROWS], lines[SNIFFED_ROWS:]):
                    if unknown := some.filter(~some.str.contains(_line_of(keys))).str.join("\n").item().strip():
                        query = pl.scan_ndjson(unknown.encode(), infer_schema_length=None)
                        keys |= dict.fromkeys(query.collect_schema())
        return list(keys)

    @cached_property
    def first_columns(self) -> list[str]:
        with self.file.reading():
            run = next(self._runs(1 << 16), b"").strip()
            return pl.scan_ndjson(run, infer_schema_length=None).collect_schema().names() if run else []

    def _of(self, window: File) -> JsonLinesReader:
        return JsonLinesReader(window)

    def _runs(self, size: int = _RUN_BYTES) -> Iterator[bytes]:
        compression = "gzip" if self.file.is_gzipped else None
        with self.file.open() as file, io.BufferedReader(pa.input_stream(file, compression)) as stream:
            while run := stream.read(size):
                yield run.removeprefix(codecs.BOM_UTF8) + stream.readline()

    def _head(self, columns: Sequence[str]) -> pl.DataFrame:
        return pl.read_ndjson(next(self._runs(1 << 16)), schema=dict.fromkeys(columns, pl.String))

    def _rows(self, columns: Sequence[str], fractional: Sequence[str], first: int) -> Iterator[pl.DataFrame]:
        schema = dict.fromkeys(columns, pl.String) | dict.fromkeys(fractional, pl.Float64)
        for run in self._runs():
            frame = pl.read_ndjson(run, schema=schema)
            if frame.height > first:
                yield frame[first:]
            first = max(first - frame.height, 0)


def _line_of(keys: Collection[str]) -> str:
    """A pattern for an object that has nothing nested, and no keys but these."""
    spelled = [pl.escape_regex(json.dumps(key, ensure_ascii=False)) for key in keys][:_MOST_MATCHED_KEYS]
    return rf"^\s*\{{(?:\s*(?:{'|'.join(spelled)})\s*:\s*{_FLAT_VALUE}\s*,?)*\}}\s*$"
