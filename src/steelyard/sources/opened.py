"""A table that is already open, as a source for a further call."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import polars as pl

from steelyard.contracts.source import NO_INTENT, Intent, Schema, Source, Table
from steelyard.contracts.workspace import Workspace
from steelyard.sources.spool import frame_table
from steelyard.sources.table import PieceTable, Widened


class Opened(Source):
    """`columns` may name more than the table has, so that a formula reads as it did on the first source."""

    def __init__(self, table: Table, label: str, columns: Sequence[str] | None = None) -> None:
        self._table, self._label, self._columns = table, label, list(table.schema) if columns is None else columns

    @property
    def label(self) -> str:
        return self._label

    @property
    def columns(self) -> Sequence[str]:
        return self._columns

    def open(self, columns: Sequence[str], workspace: Workspace, intent: Intent = NO_INTENT) -> Table:
        return self._table


def held_table(frame: pl.DataFrame, schema: Schema) -> PieceTable:
    """Of rows from a table with this schema, whose declared orders they keep."""
    return replace(frame_table(frame), schema={name: schema.get(name, own) for name, own in frame.schema.items()})


@dataclass(frozen=True)
class Extended(Widened):
    """A piece with further columns, each computed only when it is read."""

    stored: Sequence[str]
    extend: Callable[[pl.DataFrame, Sequence[str]], pl.DataFrame]

    def read(self, columns: Sequence[str], threads: bool) -> Iterator[pl.DataFrame]:
        return (self.extend(frame, columns) for frame in self.piece.read(self.stored, threads))
