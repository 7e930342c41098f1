"""What commands write to stdout."""

import io
import json
import math
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import polars as pl

from steelyard.contracts.errors import SteelyardError, counted, first_line, printable
from steelyard.contracts.source import Source
from steelyard.results.predicting import Predictions
from steelyard.sources.writing import as_csv, check_output, write_frames


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(_finite(content), allow_nan=False, default=str))


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class _Counted:
    def __init__(self, frames: Iterator[pl.DataFrame]) -> None:
        self._frames = frames
        self.rows = self.missing = 0

    def __iter__(self) -> Iterator[pl.DataFrame]:
        for frame in self._frames:
            self.rows += frame.height
            self.missing += frame.get_column("prediction").null_count()
            yield frame

    @property
    def summary(self) -> dict[str, Any]:
        note = f"No prediction for {counted(self.missing, 'row')} with a missing input or an unseen level"
        return {"rows_used": self.rows - self.missing, "notes": [note] * bool(self.missing)}


def deliver_predictions(
    predictions: Predictions, source: Source, output: str | None, inputs: Sequence[str | Path], as_json: bool
) -> None:
    if output is None:
        _print_predictions(predictions, source, as_json)
        return
    check_output(output, inputs)
    with predictions.frames(source) as frames:
        counter = _Counted(frames)
        write_frames(iter(counter), output, inputs)
    if as_json:
        print_json({**counter.summary, "table": [], "output": output})
    else:
        print(printable(". ".join([f"Wrote {counted(counter.rows, 'row')} to {output}", *counter.summary["notes"]])))


def _print_predictions(predictions: Predictions, source: Source, as_json: bool) -> None:
    # Held back until all is well, so that an error in a late row leaves no partial output.
    with tempfile.SpooledTemporaryFile(1 << 24, "w+", encoding="utf-8", newline="") as held:
        try:
            with predictions.frames(source) as frames:
                counter = _Counted(frames)
                (_write_json if as_json else _write_csv)(counter, held)
        except (OSError, pl.exceptions.PolarsError) as error:
            raise SteelyardError(f"Cannot print the predictions: {first_line(error)}. Use --output.") from error
        held.seek(0)
        _print_lines(held)


def print_table(table: pl.DataFrame) -> None:
    _print_lines(io.StringIO(as_csv(table, header=True)))


def _print_lines(held: IO[str]) -> None:
    if sys.stdout.isatty():
        sys.stdout.writelines(printable(line.rstrip("\n")) + "\n" for line in held)
    else:
        shutil.copyfileobj(held, sys.stdout)


def _write_csv(counter: _Counted, file: IO[str]) -> None:
    for index, frame in enumerate(counter):
        file.write(as_csv(frame, header=index == 0))


def _write_json(counter: _Counted, file: IO[str]) -> None:
    file.write('{"table": [')
    for frame in counter:
        if frame.height:
            file.write(
                "," * (counter.rows > frame.height)
                + frame.with_columns(pl.col(pl.Binary).bin.encode("hex")).write_json()[1:-1]
            )
    file.write("], " + json.dumps(counter.summary)[1:] + "\n")
