"""The result of `sy.evaluate`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from steelyard.contracts.errors import SteelyardError, listed, require_choice
from steelyard.procedures.scoring.bins import Bins
from steelyard.procedures.scoring.drift import drifted
from steelyard.report import numbers
from steelyard.report.printout import Printed, Printout, estimate_rows, row_lines
lazy from steelyard.report import judging_plots, plots

PLOTS = ("calibration", "lift", "roc", "residuals", "drift")


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Printed):
    """Scores with intervals, but none of the rows. The baseline is the best constant for the rows that were scored."""

    _title: str
    _inference: str
    _scores: pl.DataFrame
    _differences: pl.DataFrame | None
    _rows: tuple[int, int]
    """Used, and read."""
    _dropped: dict[str, int]
    _cautions: list[str]
    _inputs: Sequence[str | Path] = ()
    _options: dict[str, str] = field(default_factory=dict)
    _bins: Bins | None = None
    _plots: tuple[str, ...] = ()
    _drift: pl.DataFrame | None = None
    _entries: list[dict[str, Any]] | None = None

    @property
    def rows_used(self) -> int:
        return self._rows[0]

    @property
    def rows_dropped(self) -> dict[str, int]:
        """By cause."""
        return dict(self._dropped)

    @property
    def inference(self) -> str:
        """How the intervals were made, in words."""
        return self._inference

    @property
    def notes(self) -> list[str]:
        return [f"Rows that {cause}: {count:,}" for cause, count in self._dropped.items()] + self._notes

    @property
    def _notes(self) -> list[str]:
        moved = [] if self._drift is None else drifted(self._drift)
        noted = (
            self._scores.drop_nulls("note")
            .group_by("note", maintain_order=True)
            .agg(pl.col("term").unique(maintain_order=True))
        )
        notes = [f"{listed(terms)}: {note}" for note, terms in noted.rows()] + self._cautions
        return notes + [f"These rows differ from the training rows in {listed(moved)}. See the drift."] * bool(moved)

    def table(self) -> pl.DataFrame:
        """One row a score. `p_value` tests whether it differs from the baseline's."""
        return self._scores.clone()

    def against_baseline(self) -> pl.DataFrame:
        """Each score less the baseline's, with a paired interval; and last, the `baseline`'s own."""
        if self._differences is None:
            raise SteelyardError("A ledger tells only the best score so far.")
        return self._differences.clone()

    def drift(self) -> pl.DataFrame:
        """For each input, the share of these rows that would have to change for it to look as it did in training."""
        if self._drift is None:
            raise SteelyardError(
                "Drift needs a model from sy.compare, or the training rows: give training= to evaluate."
            )
        return self._drift.clone()

    def ledger(self) -> pl.DataFrame:
        """Every submission to the holdout: its model and time, the score that was told, and whether it improved."""
        if self._entries is None:
            raise SteelyardError("There is no ledger. Give ledger= to evaluate or compare.")
        return pl.DataFrame(self._entries)

    def plot(self, kind: str | None = None, *, output: str | os.PathLike[str] | None = None) -> plots.Figure:
        """A Matplotlib figure: "calibration", "lift", "roc", "residuals" or "drift". By default, all that apply."""
        if kind is not None:
            require_choice("kind of plot", kind, PLOTS)
        if kind == "drift":
            figure = judging_plots.drift(self._title, self.drift())
        elif self._bins is None or not self._plots or kind not in (None, *self._plots):
            raise SteelyardError(
                f"There is no {kind or 'such'} plot for these predictions. {listed(self._plots)}".strip()
            )
        else:
            clustered = "cluster" in self._inference
            figure = judging_plots.by_prediction(
                self._title, self._bins, [kind] if kind else self._plots, not clustered
            )
        if output is not None:
            plots.save(figure, output, self._inputs)
        return figure

    def _printout(self) -> Printout:
        table, extra = self._scores, {}
        if groups := table.columns[: table.columns.index("term")]:
            table = table.with_columns(
                term=pl.concat_str(*(pl.col(name).cast(pl.String) for name in [*groups, "term"]), separator=": ")
            )
        if self._differences is not None:
            extra = against(self._differences, "less baseline")
            pairs = zip(self._differences["baseline"], table["std_error"], strict=True)
            extra = {"baseline": [numbers.to_match(*pair) for pair in pairs], **extra}
        heading = [self._title, *row_lines(*self._rows, self._dropped, self._options), self._inference]
        return Printout(heading, estimate_rows(table.with_columns(p_value=None), extra=extra), (), self._notes)


def against(differences: pl.DataFrame, label: str) -> dict[str, list[str]]:
    """A printout's column of paired differences with their intervals."""
    cells = []
    for estimate, error, lower, upper in differences.select("estimate", "std_error", "lower", "upper").rows():
        value, low, high = (numbers.to_match(one, error and 10 * error) for one in (estimate, lower, upper))
        cells.append(f"{value} [{low}, {high}]" if low and high else value)
    return {label: cells}
