"""Whatever a verb is given as data, as a Source."""

import os
import sys
from typing import Any

import polars as pl

from steelyard.contracts.errors import SteelyardError, first_line
from steelyard.contracts.source import Source
from steelyard.sources.file_set import FileSet
from steelyard.sources.forking import refuse_if_stranded
from steelyard.sources.frames import LazyQuery, PandasFrame, PolarsFrame


def as_source(data: Any) -> Source:
    refuse_if_stranded()
    if isinstance(data, Source):
        return data
    if isinstance(data, str | os.PathLike):
        return FileSet([os.fsdecode(data)])
    if isinstance(data, list | tuple) and all(isinstance(path, str | os.PathLike) for path in data):
        return FileSet([os.fsdecode(path) for path in data])
    if isinstance(data, pl.DataFrame):
        return PolarsFrame(data)
    if isinstance(data, pl.LazyFrame):
        return LazyQuery(data)
    # A pandas frame cannot exist unless pandas has been imported, so there is no need to import it.
    if "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame):
        return PandasFrame(data)
    if isinstance(data, dict) or hasattr(data, "__arrow_c_stream__"):
        try:
            return _from_columns(data) if isinstance(data, dict) else PolarsFrame(pl.DataFrame(data))
        except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
            raise SteelyardError(f"Cannot make a table of the data: {first_line(error)}.") from error
    raise SteelyardError(
        "Data must be a path, a glob, a list of paths, a dict of columns, or a Polars, pandas or Arrow table, "
        f"not a {type(data).__name__}."
    )


def _from_columns(columns: dict[str, Any]) -> Source:
    if any(type(values).__module__.startswith("pandas") for values in columns.values()):
        # pandas pairs its own columns by their index.
        return PandasFrame(sys.modules["pandas"].DataFrame(columns))
    gapped = {
        name: [None if isinstance(value, float) and value != value else value for value in values]
        if isinstance(values, list | tuple)
        else values
        for name, values in columns.items()
    }
    return PolarsFrame(pl.DataFrame(gapped, strict=False))
