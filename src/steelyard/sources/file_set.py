"""Files of any formats as one source, with columns matched by name."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from steelyard.contracts.errors import SteelyardError, counted
from steelyard.contracts.source import NO_INTENT, Intent, Schema, Source, Table
from steelyard.contracts.workspace import Workspace
from steelyard.sources.arrow import ArrowReader
from steelyard.sources.delimited import CsvReader
from steelyard.sources.files import File, list_files
from steelyard.sources.json_lines import JsonLinesReader
from steelyard.sources.parquet import ParquetReader
from steelyard.sources.schema import plain, unify
from steelyard.sources.table import Piece, PieceTable
from steelyard.sources.text import TextReader, spool_text
from steelyard.sources.text_types import read_values

Reader = ParquetReader | ArrowReader | TextReader
_READERS: dict[str, Callable[[File], Reader]] = {
    "parquet": ParquetReader,
    "arrow": ArrowReader,
    "csv": CsvReader,
    "jsonl": JsonLinesReader,
}


class FileSet(Source):
    """The files as they are now. If one changes later, reading it is an error."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._files = list_files(patterns)
        self._patterns = patterns
        self._readers = [_READERS[file.format](file) for file in self._files]

    @property
    def label(self) -> str:
        return self._patterns[0] if len(self._patterns) == 1 else f"the {counted(len(self._files), 'file')}"

    @property
    def paths(self) -> Sequence[Path]:
        return [file.path for file in self._files]

    @property
    def columns(self) -> Sequence[str]:
        stored = [name for reader in self._readers for name in reader.columns]
        if not stored:
            raise SteelyardError(f"There is nothing in {self.label}.")
        return list(dict.fromkeys(stored + [name for file in self._files for name in file.partition]))

    def open(self, columns: Sequence[str], workspace: Workspace, intent: Intent = NO_INTENT) -> Table:
        opened: dict[Reader, tuple[Schema, list[Piece]]] = {}
        text_readers = []
        for reader in self._readers:
            if isinstance(reader, TextReader):
                text_readers.append(reader)
            else:
                opened[reader] = reader.open(columns)
        if text_readers:
            text = {name for types, _ in opened.values() for name in types if plain(types[name]) == pl.String}
            schema, spooled = spool_text(text_readers, columns, replace(intent, text=intent.text | text), workspace)
            opened.update({reader: (schema, own) for reader, own in zip(text_readers, spooled, strict=True)})

        partitions = _partition_values(self._files, columns, intent)
        schemas = []
        pieces: list[Piece] = []
        for index, reader in enumerate(self._readers):
            schema, own = opened[reader]
            constants = [values[index : index + 1] for values in partitions if values.name not in reader.columns]
            if any(piece.rows for piece in own):
                schemas.append((reader.file.label, {**schema, **{one.name: one.dtype for one in constants}}))
            pieces += [_WithConstants(piece, constants) for piece in own] if constants else own
        return PieceTable(unify(schemas, columns), pieces)


def _partition_values(files: Sequence[File], columns: Sequence[str], intent: Intent) -> list[pl.Series]:
    """For each wanted `name=value` column, its typed value in every file."""
    names = {name for file in files for name in file.partition}
    texts = (pl.Series(name, [f.partition.get(name) for f in files], pl.String) for name in columns if name in names)
    return [text if text.name in intent.text else read_values(text, text.name in intent.labels) for text in texts]


@dataclass(frozen=True)
class _WithConstants:
    piece: Piece
    constants: list[pl.Series]

    @property
    def rows(self) -> int:
        return self.piece.rows

    @property
    def label(self) -> str:
        return self.piece.label

    def read(self, columns: Sequence[str], threads: bool) -> Iterator[pl.DataFrame]:
        for frame in self.piece.read(columns, threads):
            yield frame.with_columns(value.new_from_index(0, frame.height) for value in self.constants)
