"""Frames to a file, one at a time, in the format that the file's name asks for."""

import gzip
import os
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import IO, cast

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from steelyard.contracts.errors import SteelyardError, first_line
from steelyard.contracts.output import atomic_write, check_destination
from steelyard.contracts.source import column
from steelyard.sources.files import FORMATS, format_of

_ROW_GROUP_BYTES = 64 * 10**6
_FORMULA_START = r"^[=+\-@\t\r]"


def check_output(path: str | os.PathLike[str], inputs: Iterable[str | Path]) -> str:
    """The format that will be written."""
    check_destination(path, inputs)
    kind = format_of(Path(path).name)
    if kind is None:
        raise SteelyardError(f"Cannot tell what to write from the name {path}. End it with {', '.join(FORMATS)}.")
    return kind


def write_frames(frames: Iterator[pl.DataFrame], path: str | os.PathLike[str], inputs: Iterable[str | Path]) -> None:
    """`frames` must give at least one frame, which may be empty."""
    kind = check_output(path, inputs)
    name = Path(path).name.lower()
    first = next(frames)
    every = chain([first], frames)
    with atomic_write(path) as file:
        try:
            if kind == "parquet":
                _write_parquet(every, first, file)
            elif kind == "arrow":
                with pa.ipc.new_file(file, first.to_arrow().schema) as writer:
                    for frame in every:
                        writer.write_table(frame.to_arrow())
            else:
                packed = gzip.GzipFile("", "wb", 3, file) if name.endswith(".gz") else nullcontext(file)
                tabbed = name.removesuffix(".gz").endswith((".tsv", ".tab"))
                with packed as text:
                    _write_text(every, cast(IO[bytes], text), kind, "\t" if tabbed else ",")
        except (pl.exceptions.PolarsError, pa.ArrowException) as error:
            raise SteelyardError(f"Cannot write {path}: {first_line(error)}.") from error


def _write_parquet(frames: Iterable[pl.DataFrame], first: pl.DataFrame, file: IO[bytes]) -> None:
    coded = [name for name, dtype in first.schema.items() if not dtype.is_float()]
    with pq.ParquetWriter(file, first.to_arrow().schema, use_dictionary=coded) as writer:
        waiting: list[pl.DataFrame] = []
        for frame in frames:
            waiting.append(frame)
            if sum(held.estimated_size() for held in waiting) >= _ROW_GROUP_BYTES:
                writer.write_table(pl.concat(waiting).to_arrow())
                waiting = []
        if waiting:
            writer.write_table(pl.concat(waiting).to_arrow())


def _write_text(frames: Iterable[pl.DataFrame], file: IO[bytes], kind: str, separator: str) -> None:
    for index, frame in enumerate(frames):
        if kind == "jsonl":
            file.write(frame.write_ndjson().encode())
        else:
            file.write(as_csv(frame, header=index == 0, separator=separator).encode())


def as_csv(frame: pl.DataFrame, header: bool, separator: str = ",") -> str:
    """CSV in which no text can be taken for a spreadsheet formula."""
    texts = [name for name, dtype in frame.schema.items() if dtype in (pl.String, pl.Categorical, pl.Enum)]
    safe = frame.with_columns(_defused(column(name).cast(pl.String)).alias(name) for name in texts)
    if header:
        safe.columns = pl.select(_defused(pl.lit(pl.Series(frame.columns)))).to_series().to_list()
    return safe.write_csv(include_header=header, separator=separator)


def _defused(text: pl.Expr) -> pl.Expr:
    risky = text.str.contains(_FORMULA_START) & text.cast(pl.Float64, strict=False).is_null()
    return pl.when(risky).then("'" + text).otherwise(text)
