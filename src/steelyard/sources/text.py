"""Text files: parsed once, typed from every row, and spooled."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import polars as pl

from steelyard.contracts.excerpt import Unsampleable
from steelyard.contracts.source import Intent, Schema
from steelyard.contracts.workspace import Workspace
from steelyard.sources.files import File, Window
from steelyard.sources.schema import widen
from steelyard.sources.spool import Spool
from steelyard.sources.table import Piece
from steelyard.sources.text_types import read_values

SNIFFED_ROWS = 200
_WINDOW_BYTES = 1 << 24


class TextReader(ABC):
    file: File
    columns: list[str]
    grain = 20_000
    """Starting on a stretch costs as much as parsing so many rows."""

    @property
    def first_columns(self) -> list[str]:
        """Those that its first lines show."""
        return self.columns

    def _opening(self, size: int) -> bytes:
        with self.file.reading(), self.file.open() as file:
            return file.read(size)

    @cached_property
    def rows(self) -> float:
        """A guess."""
        opening = self._opening(1 << 16)
        return self.file.size * max(opening.count(b"\n"), 1) / max(len(opening), 1)

    def between(self, start: int, stop: int) -> Iterator[TextReader]:
        """Readers of the lines that begin in this range of bytes."""
        if self.file.is_gzipped:
            raise Unsampleable(
                f"{self.file.label} can only be unpacked from its start, so no fair sample of it can be read. "
                "Unpack it, or convert it to Parquet."
            )
        header = self._header_bytes()
        for at in range(max(start, len(header)) if self.first_columns else stop, stop, _WINDOW_BYTES):
            yield self._of(replace(self.file, window=Window(header, at, min(at + _WINDOW_BYTES, stop))))

    def _header_bytes(self) -> bytes:
        return b""

    @abstractmethod
    def _of(self, window: File) -> TextReader: ...

    def frames(self, columns: Sequence[str], as_text: Collection[str]) -> Iterator[pl.DataFrame]:
        """The columns as text, except that plainly fractional ones are parsed directly, which is faster."""
        head, done = self._head(columns), 0
        fractional = [name for name in columns if name not in as_text and _is_fractional(head[name].alias(""))]
        with suppress(*[pl.exceptions.ComputeError] * bool(fractional)):
            for frame in self._rows(columns, fractional, 0):
                done += frame.height
                yield frame
            return
        yield from self._rows(columns, [], done)

    @abstractmethod
    def _head(self, columns: Sequence[str]) -> pl.DataFrame:
        """The first few rows, as text."""

    @abstractmethod
    def _rows(self, columns: Sequence[str], fractional: Sequence[str], first: int) -> Iterator[pl.DataFrame]:
        """From row `first` on: the fractional columns as floats, and the others as text."""


def _is_fractional(text: pl.Series) -> bool:
    numbers = text.cast(pl.Float64, strict=False)
    return numbers.null_count() == text.null_count() and bool((numbers != numbers.floor()).any())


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
                self._progress(f"Parsing {reader.file.name}", None)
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
