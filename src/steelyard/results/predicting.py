"""Streaming new rows through a fitted model, into a frame or a file."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.plan import View
from steelyard.design.syntax import require_columns
from steelyard.engine.driver import driving
from steelyard.engine.resources import Resources
from steelyard.models.contract import Forecast, Predictor, Spread
from steelyard.sources.opening import as_source
from steelyard.sources.schema import empty_frame
from steelyard.sources.writing import check_output, write_frames


def gathered(
    first: pl.DataFrame,
    rest: Iterator[pl.DataFrame],
    output: str | os.PathLike[str] | None,
    inputs: Sequence[str | Path],
) -> pl.DataFrame | Path:
    """As one frame, or streamed to a file."""
    if output is None:
        return pl.concat([first, *rest])
    write_frames(chain([first], rest), output, inputs)
    return Path(output)


@dataclass(frozen=True)
class Predictions:
    predictor: Predictor
    spread: Spread | None
    forecast: Forecast
    keep: Sequence[str]
    memory_limit: str | int | None

    def collect(self, data: Any) -> pl.DataFrame:
        with self.frames(data) as frames:
            return pl.concat(frames)

    def write(self, data: Any, output: str | os.PathLike[str], protected: Sequence[str | Path]) -> Path:
        source = as_source(data)
        inputs = [*source.paths, *protected]
        check_output(output, inputs)
        with self.frames(source) as frames:
            write_frames(frames, output, inputs)
        return Path(output)

    @contextmanager
    def frames(self, data: Any) -> Iterator[Iterator[pl.DataFrame]]:
        """The first frame is empty, and gives the columns."""
        source = as_source(data)
        keep = list(dict.fromkeys(self.keep))
        needed = list(dict.fromkeys([*keep, *self.predictor.inputs(self.forecast)])) or list(source.columns[:1])
        require_columns(needed, source.columns, source.label)
        ours = ("prediction", "lower", "upper", *["cold"] * (self.predictor.kind == "matrix"))
        if clash := [name for name in keep if name in ours]:
            raise SteelyardError(f"Cannot keep {quoted(clash[0])}: the result has a column of that name.")
        intent = self.predictor.trained_on.intent
        # Kept columns are copied, so ids in a text file stay as they were spelled.
        intent = replace(intent, labels=frozenset(keep))
        with driving(Resources(self.memory_limit)) as driver:
            table = source.open(needed, driver.workspace, intent)
            apply = self.predictor.prepare(table.schema, self.forecast, self.spread)

            def prepare(frame: pl.DataFrame) -> pl.DataFrame:
                return pl.DataFrame([*map(frame.get_column, keep), *apply(frame).get_columns()])

            empty = prepare(empty_frame(table.schema))
            yield chain([empty], driver.stream(View(table, tuple(needed), prepare), "Predicting"))
