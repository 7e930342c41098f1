"""The result of a fit's `explain`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from steelyard.contracts.errors import SteelyardError, quoted, require_choice, suggestion
from steelyard.design.inputs import Inputs
from steelyard.design.syntax import require_columns
from steelyard.engine.driver import driving
from steelyard.engine.resources import Resources
from steelyard.models.contract import Predictor, target_of
from steelyard.procedures.explaining.insight import MOST_CURVES, MOST_POINTS, Insight
from steelyard.procedures.explaining.leaks import leak_notes
from steelyard.procedures.explaining.reasons import find_reasons
from steelyard.procedures.scoring.predicting import Forecaster
from steelyard.report.printout import Printed, Printout, estimate_rows
from steelyard.results.tables import estimate_table
from steelyard.sources.opening import as_source
from steelyard.summaries.sample import sample_rows
lazy from steelyard.report import judging_plots, plots

PLOTS = ("importance", "dependence")


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Printed):
    """What a model relies on. That is a fact about the model, and not about what causes the outcome."""

    _title: str
    _predictor: Predictor
    _insight: Insight
    _confidence: float
    _inputs: Sequence[str | Path] = ()

    @property
    def rows_used(self) -> int:
        return self._insight.rows

    @property
    def leaks(self) -> list[str]:
        """The columns that alone nearly determine the outcome."""
        return list(self._insight.leaks)

    @property
    def notes(self) -> list[str]:
        return leak_notes(self._insight.leaks) + self._insight.notes

    def table(self) -> pl.DataFrame:
        """How much worse the score is once each column is shuffled, from the most to the least."""
        insight = self._insight
        notes = ["a likely leak" if name in insight.leaks else None for name in insight.columns]
        estimates, errors, df = insight.losses
        return estimate_table(insight.columns, estimates, errors, df, notes, self._confidence)

    def dependence(self, column: str) -> pl.DataFrame:
        """The mean prediction, in the outcome's units, if every row had each of some usual values of this column."""
        curves, target = self._insight.curves, target_of(self._predictor)
        if column not in curves:
            raise SteelyardError(
                f"There is no curve for {quoted(column)}: only the {MOST_CURVES} weightiest columns have one, and "
                f"prose has none. {suggestion(column, curves)}"
            )
        found = target.predictions(curves[column])
        grid = (
            self._insight.profile.columns[column]
            .grid[:MOST_POINTS]
            .alias("value" if column in found.columns else column)
        )
        return pl.DataFrame([grid, *found[:, int(found.width > 1) :]])

    def reasons(self, row: Any) -> pl.DataFrame:
        """What each column adds to one row's prediction, after a first line with the usual prediction.

        `row` is a dict of values, or data with one row. Of several classes, it is the likeliest one's chance.
        """
        forecaster, target, frame = Forecaster.of(self._predictor), target_of(self._predictor), self._one_row(row)
        declared = {name: pl.Enum(order) for name, order in self._predictor.trained_on.orders.items()}
        usual, shifts = find_reasons(
            lambda rows: forecaster.in_memory(rows, declared, target, Resources()), frame, self._insight.profile
        )
        line = int(np.argmax(usual + shifts.sum(2).mean(1)))
        effects, errors = shifts[line].mean(0), shifts[line].std(0) / np.sqrt(shifts.shape[1])
        order = np.argsort(-np.abs(effects), kind="stable").tolist()
        values = [None if value is None else str(value) for value in frame.row(0)] if frame.width else []
        start = f"usual chance of {target.labels[line]}" if target.kind == "classes" else "usual prediction"
        return pl.DataFrame(
            {
                "term": [start, *(frame.columns[at] for at in order)],
                "value": pl.Series([None, *(values[at] for at in order)], dtype=pl.String),
                "effect": np.append(usual[line], effects[order]),
                "sampling_error": pl.Series([None, *errors[order]], dtype=pl.Float64),
            }
        )

    def _one_row(self, row: Any) -> pl.DataFrame:
        if isinstance(row, dict):
            row = {
                name: value if isinstance(value, list | tuple | pl.Series) else [value] for name, value in row.items()
            }
        source, trained = as_source(row), self._predictor.trained_on
        names = tuple(Forecaster.of(self._predictor).columns)
        if not names:
            raise SteelyardError("This model is a constant, so every row has the same prediction.")
        require_columns(names, source.columns, source.label)
        with driving() as driver:
            table = source.open(names, driver.workspace, trained.intent)
            frame, rows = driver.run(sample_rows(table, names, 2))
        if rows != 1:
            raise SteelyardError(f"Reasons are for one row, but {source.label} has {rows:,}.")
        return Inputs.adapt(frame, trained.schema_for({name: table.schema[name] for name in names}))

    def plot(self, kind: str = "importance", *, output: str | os.PathLike[str] | None = None) -> plots.Figure:
        """A Matplotlib figure of the "importance" of each column, or of the "dependence" on the weightiest."""
        require_choice("kind of plot", kind, PLOTS)
        insight, table = self._insight, self.table()[: plots.MOST_LINES // 2]
        if not (insight.curves if kind == "dependence" else table.height):
            raise SteelyardError(f"This model has no columns whose {kind} can be drawn.")
        if kind == "importance":
            marks = {f"{insight.score} lost by shuffling": table.select("estimate", "lower", "upper").to_numpy().T}
            figure = plots.intervals(self._title, table["term"].to_list(), marks)
        else:
            figure = judging_plots.dependence(self._title, {name: self.dependence(name) for name in insight.curves})
        if output is not None:
            plots.save(figure, output, self._inputs)
        return figure

    def _printout(self) -> Printout:
        insight = self._insight
        heading = [
            self._title,
            f"How much worse {insight.score} is with each column shuffled, on {insight.rows:,} rows",
            f"{self._confidence * 100:g}% intervals, for this fit",
        ]
        return Printout(heading, estimate_rows(self.table().with_columns(p_value=None)), (), self.notes)
