"""Rows that can be produced only once, or only slowly, kept so that they can be read again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from steelyard.contracts.workspace import Workspace
from steelyard.sources.table import MOST_FRAME_ROWS, Piece, PieceTable


@dataclass(frozen=True)
class FramePiece:
    frame: pl.DataFrame
    label: str

    @property
    def rows(self) -> int:
        return self.frame.height

    def read(self, columns: Sequence[str], threads: bool) -> Iterator[pl.DataFrame]:
        yield self.frame


@dataclass(frozen=True)
class _ScratchPiece:
    path: Path
    rows: int
    label: str
    columns: list[str]

    def read(self, columns: Sequence[str], threads: bool) -> Iterator[pl.DataFrame]:
        yield pl.read_ipc(self.path, columns=[name for name in columns if name in self.columns] or None)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker is sent the rows, and so need not share the scratch folder."""
        return FramePiece, (pl.read_ipc(self.path), self.label)


def frame_table(frame: pl.DataFrame, label: str = "the data frame") -> PieceTable:
    """A frame as a table, in slices of equal size so that they take equally long."""
    slices = -(-frame.height // MOST_FRAME_ROWS)
    pieces = [FramePiece(piece, label) for piece in frame.iter_slices(-(-frame.height // max(slices, 1)) or 1)]
    return PieceTable(frame.schema, pieces)


class Spool:
    """Holds frames in memory while the workspace allows, and in scratch files after that."""

    def __init__(self, workspace: Workspace) -> None:
        self.pieces: list[Piece] = []
        self._workspace = workspace
        self._reserved = 0

    def add(self, frame: pl.DataFrame, label: str) -> None:
        # Polars leaves the 16-byte handle of each text value out of its estimate.
        size = int(frame.estimated_size()) + 16 * frame.height * frame.dtypes.count(pl.String())
        if self._workspace.reserve(size):
            self._reserved += size
            self.pieces.append(FramePiece(frame, label))
            return
        with self._workspace.scratch_file() as path:
            frame.write_ipc(path)
        self.pieces.append(_ScratchPiece(path, frame.height, label, frame.columns))

    def discard(self) -> None:
        self._workspace.release(self._reserved)
        for piece in self.pieces:
            if isinstance(piece, _ScratchPiece):
                piece.path.unlink()
        self.pieces, self._reserved = [], 0
