"""Data that is already in Python: Polars, pandas and Arrow tables, and lazy queries."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from steelyard.contracts.errors import SteelyardError, first_line, quoted
from steelyard.contracts.excerpt import Extent
from steelyard.contracts.source import NO_INTENT, Intent, Source, Table, column
from steelyard.contracts.workspace import Workspace
from steelyard.sources import cutting
from steelyard.sources.spool import Spool, frame_table
from steelyard.sources.table import PieceTable, frame_rows


class PolarsFrame(Source):
    label = "the data frame"

    def __init__(self, frame: pl.DataFrame) -> None:
        self._frame = frame

    @property
    def columns(self) -> Sequence[str]:
        return self._frame.columns

    def open(self, columns: Sequence[str], workspace: Workspace, intent: Intent = NO_INTENT) -> Table:
        table = frame_table(pl.DataFrame([self._frame.get_column(name) for name in columns]))
        return cutting.as_wanted(table, intent.excerpt, workspace)

    def extent(self, patient: Callable[[], bool]) -> Extent:
        return Extent(self._frame.height, self._frame.height)


class PandasFrame(Source):
    """Converts only the columns that are used."""

    label = "the data frame"

    def __init__(self, frame: Any) -> None:
        self._frame = frame

    @property
    def columns(self) -> Sequence[str]:
        return [str(name) for name in self._frame.columns]

    def open(self, columns: Sequence[str], workspace: Workspace, intent: Intent = NO_INTENT) -> Table:
        rows: Any = slice(None)
        if excerpt := intent.excerpt:
            rows = np.concatenate([np.arange(s.start, s.stop, s.step) for s in excerpt.stretches])
            excerpt = replace(excerpt, stretches=cutting.packed(excerpt.stretches))
        table = frame_table(pl.DataFrame([self._convert(name, rows) for name in columns]))
        return cutting.as_wanted(table, excerpt, workspace)

    def extent(self, patient: Callable[[], bool]) -> Extent:
        return Extent(len(self._frame), len(self._frame))

    def _convert(self, name: str, rows: Any) -> pl.Series:
        names = self.columns
        if names.count(name) > 1:
            raise SteelyardError(f"The data frame has two columns named {quoted(name)}. Rename one.")
        values = self._frame.iloc[:, names.index(name)].iloc[rows]
        try:
            if values.dtype.name.startswith(("period", "interval")):
                values = values.astype("category")
            if values.dtype.name != "category":
                return pl.Series(name, values, nan_to_null=True)
            # The declared order decides the reference level, as it does in statsmodels.
            categories = values.cat.categories
            codes = pl.Series(values.cat.codes.to_numpy()).replace(-1, None)
            labels = [str(label) for label in categories]
            return pl.Series(name, labels, pl.Enum(labels)).gather(codes)
        except (TypeError, ValueError, OverflowError, pa.ArrowException, pl.exceptions.PolarsError) as error:
            raise SteelyardError(
                f"Cannot convert column {quoted(name)}: {first_line(error)}. "
                "Give its values one type; and times, a named zone such as UTC."
            ) from error


class LazyQuery(Source):
    """Runs the query once, because a second run may return the rows in another order."""

    label = "the lazy query"

    def __init__(self, query: pl.LazyFrame) -> None:
        self._query = query

    @property
    def columns(self) -> Sequence[str]:
        try:
            return self._query.collect_schema().names()
        except (pl.exceptions.PolarsError, OSError) as error:
            raise _query_failed(error) from error

    def open(self, columns: Sequence[str], workspace: Workspace, intent: Intent = NO_INTENT) -> Table:
        query = self._query.select(map(column, columns))
        spool = Spool(workspace)
        try:
            for frame in query.collect_batches(chunk_size=frame_rows(len(columns))):
                spool.add(frame, self.label)
                workspace.progress("Running the query", None)
        except (pl.exceptions.PolarsError, OSError) as error:
            raise _query_failed(error) from error
        return PieceTable(query.collect_schema(), spool.pieces)


def _query_failed(error: Exception) -> SteelyardError:
    return SteelyardError(f"The lazy query failed: {first_line(error)}.")
