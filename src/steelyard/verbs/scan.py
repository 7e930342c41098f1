"""`sy.scan`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from steelyard.contracts.errors import listed, printable
from steelyard.contracts.plan import View
from steelyard.contracts.source import Derived, column
from steelyard.design.filtered import Filtered
from steelyard.engine.driver import driving
from steelyard.sources.opening import as_source
from steelyard.sources.schema import empty_frame
from steelyard.sources.writing import check_output, write_frames


class Data(Derived):
    """Rows that have been named but not read. Any verb takes it."""

    def collect(self) -> pl.DataFrame:
        """Every row, in memory."""
        with self._frames("Reading") as frames:
            return pl.concat(frames)

    def write(self, path: str | os.PathLike[str]) -> Path:
        """Stream every row to a Parquet, Arrow, CSV or JSON Lines file, which appears whole or not at all."""
        check_output(path, self.paths)
        with self._frames("Writing") as frames:
            write_frames(frames, path, self.paths)
        return Path(path)

    @contextmanager
    def _frames(self, label: str) -> Iterator[Iterator[pl.DataFrame]]:
        names = tuple(self.columns)
        with driving() as driver:
            table = self.open(names, driver.workspace)
            view = View(table, names, lambda frame: frame.select(map(column, names)))
            yield chain([view.prepare(empty_frame(table.schema))], driver.stream(view, label))

    def __repr__(self) -> str:
        return printable(f"<{self.label}, with columns {listed(self.columns, 12)}>")


def scan(data: Any, *, where: str | None = None) -> Data:
    """Name data, and optionally a subset of its rows, without reading it.

    Args:
        data: A path, glob, folder or list of paths (Parquet, CSV, TSV, Arrow IPC, JSON Lines); or a
            Polars, pandas or Arrow table; or a Polars lazy query.
        where: A condition such as ``"fare > 0 and zone != 'EWR'"``.

    >>> import steelyard as sy
    >>> sy.scan({"fare": [4.5, -1.0, 12.0]}, where="fare > 0").collect()["fare"].to_list()
    [4.5, 12.0]
    """
    source = as_source(data)
    return Data(source if where is None else Filtered(source, where))
