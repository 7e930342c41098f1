"""Files of any formats as one source, with columns matched by name."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from steelyard.contracts.errors import SteelyardError, counted
from steelyard.contracts.excerpt import Bounds, Excerpt, Extent, Stretch
from steelyard.contracts.source import NO_INTENT, Intent, Schema, Source, Table
from steelyard.contracts.workspace import Workspace
from steelyard.sources import cutting
from steelyard.sources.arrow import ArrowReader
from steelyard.sources.delimited import CsvReader
from steelyard.sources.files import File
from steelyard.sources.json_lines import JsonLinesReader
from steelyard.sources.listing import list_files
from steelyard.sources.parquet import ParquetReader
from steelyard.sources.schema import plain, unify
from steelyard.sources.table import Piece, PieceTable, Widened
from steelyard.sources.text import TextReader, spool_text
from steelyard.sources.text_types import read_values

Reader = ParquetReader | ArrowReader | TextReader
_READERS: dict[str, Callable[[File], Reader]] = {
    "parquet": ParquetReader,
    "arrow": ArrowReader,
    "csv": CsvReader,
    "jsonl": JsonLinesReader,
}
# Waiting for an object store takes no processor.
_REQUESTS_AT_ONCE = 16
_GLANCED_FILES = 16
# A footer takes about 2 kB for each column of each row group.
_KEPT_CHUNKS = 50_000


@dataclass(frozen=True, eq=False)
class _Opening:
    """A file, and the stretches of it that are wanted, if not all."""

    number: int
    reader: Reader
    stretches: Sequence[Stretch] = ()


class FileSet(Source):
    """The files as they are now. If one changes later, reading it is an error. Footers are read when needed."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._files = list_files(patterns)
        self._patterns = patterns
        self._readers: dict[int, Reader] = {}
        self._chunks = 0
        self._first: ParquetReader | None = None
        self._read_footers([0])

    def _read_footers(self, numbers: Iterable[int]) -> None:
        def read(number: int) -> None:
            reader = self._readers[number] = _READERS[self._files[number].format](self._files[number])
            if isinstance(reader, ParquetReader):
                self._chunks, self._first = self._chunks + reader.chunks, self._first or reader
                if self._chunks > _KEPT_CHUNKS and reader is not self._first:
                    reader.lighten(self._first)

        unread = [number for number in numbers if number not in self._readers]
        if unread and self._files[unread[0]].is_remote:
            with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
                list(pool.map(read, unread))
        else:
            list(map(read, unread))

    @property
    def _every_reader(self) -> list[Reader]:
        self._read_footers(range(len(self._files)))
        return [self._readers[number] for number in range(len(self._files))]

    @property
    def label(self) -> str:
        return self._patterns[0] if len(self._patterns) == 1 else f"the {counted(len(self._files), 'file')}"

    @property
    def paths(self) -> Sequence[str]:
        return [file.address for file in self._files if not file.is_remote]

    @cached_property
    def columns(self) -> Sequence[str]:
        if not any(stored := [reader.columns for reader in self._every_reader]):
            raise SteelyardError(f"There is nothing in {self.label}.")
        return self._with_partitions(stored)

    @property
    def known_columns(self) -> Sequence[str]:
        # Columns come and go over time, so files are taken from all along the list.
        self._read_footers(np.unique(np.linspace(0, len(self._files) - 1, _GLANCED_FILES).astype(int)).tolist())
        readers = (reader for _, reader in sorted(self._readers.items()))
        return self._with_partitions(r.first_columns if isinstance(r, TextReader) else r.columns for r in readers)

    def _with_partitions(self, stored: Iterable[Sequence[str]]) -> list[str]:
        names = [name for own in dict.fromkeys(map(tuple, stored)) for name in own]
        return list(dict.fromkeys(names + [name for file in self._files for name in file.partition]))

    def extent(self, patient: Callable[[], bool]) -> Extent:
        for start in range(0, len(self._files), _REQUESTS_AT_ONCE):
            if not patient():
                break
            self._read_footers(range(start, min(start + _REQUESTS_AT_ONCE, len(self._files))))
        seen, settled = list(self._readers.values()), len(self._readers) == len(self._files)
        rows, grain = sum(reader.rows for reader in seen), max(reader.grain for reader in seen)
        if settled and not any(isinstance(reader, TextReader) for reader in seen):
            return Extent(int(rows), rows, grain=grain)
        size = sum(file.size for file in self._files)
        return Extent(size, rows * size / max(sum(r.file.size for r in seen), 1), False, grain)

    def bounds(self, name: str) -> Bounds | None:
        readers = [reader for reader in self._every_reader if isinstance(reader, ParquetReader)]
        found = [reader.bounds(name) for reader in readers]
        if len(readers) < len(self._files) or None in found:
            return None
        rows, least, greatest, missing = np.array([g for own in found for g in own or () if g[0]]).reshape(-1, 4).T
        return Bounds(np.append(0, np.cumsum(rows)).astype(np.int64), least, greatest, 1 - missing / rows)

    def open(self, columns: Sequence[str], workspace: Workspace, intent: Intent = NO_INTENT) -> Table:
        excerpt = intent.excerpt
        openings = list(self._excerpted(excerpt)) if excerpt else [_Opening(*o) for o in enumerate(self._every_reader)]
        opened: dict[_Opening, tuple[Schema, list[Piece]]] = {}
        texts: dict[_Opening, TextReader] = {}
        for done, opening in enumerate(openings):
            workspace.progress("Opening files", done / len(openings))
            if isinstance(opening.reader, TextReader):
                texts[opening] = opening.reader
            elif excerpt:
                opened[opening] = opening.reader.cut(columns, opening.stretches, excerpt.heads)
            else:
                opened[opening] = opening.reader.open(columns)
        if texts:
            text = {name for types, _ in opened.values() for name in types if plain(types[name]) == pl.String}
            schema, spooled = spool_text(
                [*texts.values()], columns, replace(intent, text=intent.text | text), workspace
            )
            for opening, own in zip(texts, spooled, strict=True):
                whole = [replace(stretch, start=0, stop=sum(p.rows for p in own)) for stretch in opening.stretches]
                opened[opening] = schema, cutting.cut(own, whole) if excerpt else own
        partitions = _partition_values(self._files, columns, intent)
        schemas = []
        pieces: list[Piece] = []
        for opening in openings:
            (schema, own), reader, at = opened[opening], opening.reader, opening.number
            constants = [values[at : at + 1] for values in partitions if values.name not in reader.columns]
            if any(piece.rows for piece in own):
                schemas.append((reader.file.label, {**schema, **{one.name: one.dtype for one in constants}}))
            pieces += [_WithConstants(piece, constants) for piece in own] if constants else own
        if excerpt:
            return cutting.excerpt_table(unify(schemas, columns), pieces, excerpt.extent, workspace)
        return PieceTable(unify(schemas, columns), pieces, identity=self._identity)

    def _identity(self) -> str:
        return repr([(file.address, file.stamp) for file in self._files])

    def _excerpted(self, excerpt: Excerpt) -> Iterator[_Opening]:
        in_rows = excerpt.extent.in_rows
        lengths = [int(r.rows) for r in self._every_reader] if in_rows else [file.size for file in self._files]
        shares = cutting.divide(lengths, excerpt.stretches)
        self._read_footers(shares)
        for number, own in shares.items():
            reader, length = self._readers[number], lengths[number]
            if isinstance(reader, TextReader):
                yield from (_Opening(number, part, [s]) for s in own for part in reader.between(s.start, s.stop))
            else:
                rows = reader.rows
                scaled = [replace(s, start=s.start * rows // length, stop=s.stop * rows // length) for s in own]
                yield _Opening(number, reader, scaled)


def _partition_values(files: Sequence[File], columns: Sequence[str], intent: Intent) -> list[pl.Series]:
    """For each wanted `name=value` column, its typed value in every file."""
    names = {name for file in files for name in file.partition}
    texts = (pl.Series(name, [f.partition.get(name) for f in files], pl.String) for name in columns if name in names)
    return [text if text.name in intent.text else read_values(text, text.name in intent.labels) for text in texts]


@dataclass(frozen=True)
class _WithConstants(Widened):
    constants: list[pl.Series]

    def read(self, columns: Sequence[str], threads: bool) -> Iterator[pl.DataFrame]:
        for frame in self.piece.read(columns, threads):
            yield frame.with_columns(value.new_from_index(0, frame.height) for value in self.constants)
