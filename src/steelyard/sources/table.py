"""The one Table: pieces of any origin, grouped into parts and brought to a common schema."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Protocol

import numpy as np
import polars as pl

from steelyard.contracts.source import POSITION, Condition, Schema
from steelyard.sources.schema import conform, plain

_FRAME_BYTES = 12 * 10**6
# Not a power of two: columns that far apart would all compete for the same cache lines.
MOST_FRAME_ROWS = 60_000
MOST_FRAME_VALUES, _VERY_WIDE = 17_000_000, 2833


def frame_rows(columns: int) -> int:
    """Rows to handle at a time, so that a frame stays in the processor's cache."""
    usual = max(6_000, min(MOST_FRAME_ROWS, _FRAME_BYTES // (8 * max(columns, 1))))
    return usual if columns <= _VERY_WIDE else max(MOST_FRAME_VALUES // columns, 1)


def long_frame_rows(columns: int) -> int:
    """With a column or two, and little to do to them, starting on a frame is much of its cost."""
    return 4 * MOST_FRAME_ROWS if columns <= 2 else frame_rows(columns)


def part_target(total_rows: int) -> int:
    """Rows in a part: enough parts to share out, but few enough that merging costs little."""
    return max(MOST_FRAME_ROWS, min(1_000_000, total_rows // 32))


class Piece(Protocol):
    """Rows that are stored together, such as a row group or a slice of a frame."""

    @property
    def rows(self) -> int: ...

    @property
    def label(self) -> str: ...

    def read(self, columns: Sequence[str], threads: bool) -> Iterator[pl.DataFrame]:
        """Whichever of the columns it has, in the types that it stores."""


@dataclass(frozen=True)
class Widened:
    """The base of a piece that has another's rows, with further columns."""

    piece: Piece

    @property
    def rows(self) -> int:
        return self.piece.rows

    @property
    def label(self) -> str:
        return self.piece.label


@dataclass(frozen=True, eq=False)
class PieceTable:
    schema: Schema
    pieces: Sequence[Piece]
    conditions: tuple[Condition, ...] = ()
    condition_columns: tuple[str, ...] = ()
    condition_texts: tuple[str, ...] = ()
    identity: Callable[[], str] | None = None
    """What tells its pieces from any others without reading them."""
    first_row: int = 0

    @cached_property
    def _parts(self) -> list[list[Piece]]:
        target = part_target(sum(piece.rows for piece in self.pieces))
        parts: list[list[Piece]] = []
        rows = target
        for piece in self.pieces:
            if rows + piece.rows > target and piece.rows:
                parts.append([])
                rows = 0
            if piece.rows:
                parts[-1].append(piece)
                rows += piece.rows
        return parts

    @cached_property
    def part_rows(self) -> Sequence[int]:
        return [sum(piece.rows for piece in part) for part in self._parts]

    @property
    def grain(self) -> int:
        return max((piece.rows for piece in self.pieces), default=0)

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate(self.part_rows, initial=self.first_row))

    def where(self, condition: Condition, columns: Sequence[str], text: str) -> PieceTable:
        return replace(
            self,
            conditions=(*self.conditions, condition),
            condition_columns=(*self.condition_columns, *columns),
            condition_texts=(*self.condition_texts, text),
        )

    def alone(self, part: int) -> PieceTable:
        table = replace(self, pieces=self._parts[part], identity=None, first_row=self._starts[part])
        # Left to itself, it would divide its few rows into smaller parts.
        vars(table)["_parts"] = [self._parts[part]]
        return table

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((dict(self.schema), list(self.part_rows), self.condition_texts)).encode())
        if self.identity:
            digest.update(self.identity().encode(errors="backslashreplace"))
        for piece in () if self.identity else self.pieces:
            for frame in piece.read(list(self.schema), True):
                digest.update(frame.hash_rows().to_numpy().tobytes())
        return digest.hexdigest()

    def read(
        self, part: int, columns: Sequence[str], *, threads: bool = False, long: bool = False
    ) -> Iterator[pl.DataFrame]:
        stored = [name for name in dict.fromkeys([*columns, *self.condition_columns]) if name != POSITION]
        # A frame without columns has no height.
        stored = stored or list(self.schema)[:1]
        wanted = {name: plain(self.schema[name]) for name in stored}
        frames = (
            conform(frame, wanted, piece.label) for piece in self._parts[part] for frame in piece.read(stored, threads)
        )
        start = self._starts[part]
        for frame in _even_out(frames, (long_frame_rows if long else frame_rows)(len(stored))):
            stop = start + frame.height
            if POSITION in (*columns, *self.condition_columns):
                frame = frame.hstack([pl.Series(POSITION, np.arange(start, stop))])
            start = stop
            for condition in self.conditions:
                frame = frame.filter(condition(frame))
            yield frame


def _even_out(frames: Iterable[pl.DataFrame], rows: int) -> Iterator[pl.DataFrame]:
    """Join small frames and cut large ones, so that none has more than `rows` rows."""
    waiting: list[pl.DataFrame] = []
    held = 0
    for frame in frames:
        for piece in frame.iter_slices(rows) if frame.height > rows else [frame]:
            if waiting and held + piece.height > rows:
                yield _join(waiting)
                waiting, held = [], 0
            waiting.append(piece)
            held += piece.height
            if 2 * held > rows:
                yield _join(waiting)
                waiting, held = [], 0
    if waiting:
        yield _join(waiting)


def even_frames(frames: Iterable[pl.DataFrame], rows: int) -> Iterator[pl.DataFrame]:
    """Frames that begin at the same rows however they came."""
    rest = None
    for frame in frames:
        rest = frame if rest is None else pl.concat([rest, frame])
        while rest.height >= rows:
            yield rest[:rows]
            rest = rest[rows:]
    if rest is not None and rest.height:
        yield rest


def _join(frames: list[pl.DataFrame]) -> pl.DataFrame:
    return frames[0] if len(frames) == 1 else pl.concat(frames)
