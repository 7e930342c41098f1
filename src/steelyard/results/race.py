"""The result of `sy.compare`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from steelyard.contracts.errors import SteelyardError, listed, require_choice
from steelyard.contracts.plan import View
from steelyard.contracts.source import POSITION
from steelyard.design.structure import Structure
from steelyard.design.syntax import require_columns
from steelyard.engine.driver import driving
from steelyard.procedures.racing.choice import Choice
from steelyard.procedures.racing.entries import Entry
from steelyard.procedures.racing.parts import TEST_FROM, Parts
from steelyard.procedures.scoring.judging import degrees_of, error_of, reach_of
from steelyard.report import numbers
from steelyard.report.printout import ROWS_IN_REPR, Printed, Printout, estimate_rows
from steelyard.results.evaluation import Evaluation, against
from steelyard.results.fit import Fit
from steelyard.results.tables import marks_table, p_values
from steelyard.sources.opening import as_source
lazy from steelyard.report import judging_plots, plots

PLOTS = ("leaderboard", "learning")
_DIFFERENCES = ("difference", "difference_std_error", "difference_lower", "difference_upper")


@dataclass(frozen=True, eq=False, repr=False)
class Race(Printed):
    """The candidates' validation scores, the model that was chosen, and its one test."""

    best: Fit
    """The simplest candidate that cannot be told from the top one, fitted to the rows outside the test part."""
    chosen: str
    """Its name in the table."""
    model: Any
    """It as `sy.fit` takes it; for a stack, a dict of its members."""
    expected_loss: float
    """By how much the top candidate's score is expected to be better, in the score's units."""
    test: Evaluation
    """Of `best`, on rows that no choice has seen."""
    score: str
    rows_used: int
    _heading: list[str]
    _table: pl.DataFrame
    _curves: pl.DataFrame
    _stack: pl.DataFrame | None
    _cautions: list[str]
    _inputs: Sequence[str | Path]
    _parts: Parts | None
    """None if only an excerpt was read."""

    @property
    def notes(self) -> list[str]:
        noted = self._table.drop_nulls("note").group_by("note", maintain_order=True).agg("term")
        return self._cautions + [f"{listed(names)}: {note}" for note, names in noted.rows()]

    def table(self) -> pl.DataFrame:
        """The leaderboard, from the best validation score down. `difference` and `p_value` are against the top one."""
        return self._table.clone()

    def learning_curves(self) -> pl.DataFrame:
        """Each candidate's score at each size of sample, with its `gain` over the size before."""
        return self._curves.clone()

    def stacking(self) -> pl.DataFrame:
        """The stack's members: their weights, and how correlated their errors are."""
        if self._stack is None:
            raise SteelyardError("There is no stack. It needs two kinds of model, and 'stack' among any models=.")
        return self._stack.clone()

    def parts(self, data: Any) -> pl.DataFrame:
        """For each row of the same data, before any `where=`, its `part`: "test", "learning", or null for neither."""
        if (parts := self._parts) is None:
            raise SteelyardError("Only an excerpt of the data was read, so most rows are in no part.")
        source, names = as_source(data), [name for name in parts.columns if name != POSITION]
        require_columns(names, source.columns, source.label)
        with driving() as driver:
            table = source.open(names or source.columns[:1], driver.workspace, Structure((), parts.places.roles).intent)
            parts = replace(parts, places=replace(parts.places, schema=table.schema))
            places = np.concatenate([[], *driver.stream(View(table, parts.columns, parts), "Dividing the rows")])
        labels = pl.Series("part", ["learning", "test", None])
        return labels.gather(np.where(np.isnan(places), 2, places >= TEST_FROM)).to_frame()

    def plot(self, kind: str = "leaderboard", *, output: str | os.PathLike[str] | None = None) -> plots.Figure:
        """A Matplotlib figure of the "leaderboard", or of the "learning" curves."""
        require_choice("kind of plot", kind, PLOTS)
        table = self._table.drop_nulls("estimate")[: plots.MOST_LINES // 2]
        if kind == "learning":
            names = [name for name in dict.fromkeys([self.chosen, *table["term"]]) if name in self._curves["model"]]
            curves = {name: self._curves.filter(model=name) for name in names}
            figure = judging_plots.learning(self._heading[0], self.score, curves, self.chosen)
        else:
            panels = {
                f"validation {self.score}": table.select("estimate", "lower", "upper"),
                "less the top one's, paired": table.select("difference", *_DIFFERENCES[2:]),
            }
            labels = [name + " (chosen)" * (name == self.chosen) for name in table["term"]]
            figure = plots.intervals(self._heading[0], labels, {name: one.to_numpy().T for name, one in panels.items()})
        if output is not None:
            plots.save(figure, output, self._inputs)
        return figure

    def _printout(self) -> Printout:
        table = self._table.with_columns(p_value=None)
        table = table.with_columns(term=pl.col("term") + pl.Series([" *" * (n == self.chosen) for n in table["term"]]))
        paired = table.select(
            *(
                pl.col(old).alias(new)
                for old, new in zip(_DIFFERENCES, ("estimate", "std_error", "lower", "upper"), strict=True)
            )
        )
        extra = against(paired, "less the top one")
        extra["less the top one"][0] = ""
        extra["rows"] = ["" if rows is None else f"{rows:,}" for rows in table["rows"]]
        extra["seconds"] = [f"{seconds:.1f}" for seconds in table["seconds"]]
        why = "It is the top one."
        if self.chosen != self._table["term"][0]:
            loss = numbers.significant(self.expected_loss, 2)
            why = f"It is the simplest that cannot be told from the top one, at an expected loss of {loss}."
        tested = self.test.table().row(0, named=True)
        value, lower, upper = numbers.together(
            [tested[name] for name in ("estimate", "lower", "upper")], tested["std_error"]
        )
        interval = f" [{lower}, {upper}]" * bool(lower and upper)
        told = "The ledger's best" if self.test._entries else "Test"
        footing = [
            f"* Chosen: {self.chosen}. {why}",
            f"{told} {tested['term']}: {value or 'undefined'}{interval}, on {self.test.rows_used:,} rows",
        ]
        return Printout(self._heading, estimate_rows(table, self.score, extra), footing, self.notes[:ROWS_IN_REPR])


def leaderboard(choice: Choice, entries: Sequence[Entry], size: float, confidence: float) -> pl.DataFrame:
    every = [*choice.entries, *(entry for entry in entries if not entry.trials)]
    blank = np.full((len(every) - len(choice.entries), choice.differences.shape[1]), np.nan)
    marks, differences = (
        np.vstack([[entry.marks for entry in choice.entries], blank]),
        np.vstack([choice.differences, blank]),
    )
    names, reaches = [entry.name for entry in every], np.append(choice.reaches, blank[:, 0])
    gaps = differences[:, 0]
    ends = (gaps, error_of(differences), gaps - reaches, gaps + reaches)
    return marks_table(names, marks, confidence).with_columns(
        pl.Series("p_value", p_values(gaps, ends[2], ends[3], degrees_of(marks), 0.0, confidence), nan_to_null=True),
        pl.Series("note", list(map(_note, every)), pl.String),
        *(pl.Series(name, line, nan_to_null=True) for name, line in zip(_DIFFERENCES, ends, strict=True)),
        rows=pl.Series(
            [round(entry.trials[-1].share * size) if entry.trials else None for entry in every], dtype=pl.Int64
        ),
        seconds=pl.Series([entry.spent for entry in every]),
    )


def _note(entry: Entry) -> str | None:
    missing = entry.trials[-1].unpredicted if entry.trials else 0
    filled = "rows that it cannot predict were given the baseline's prediction" * bool(missing)
    return "; ".join(filter(None, [entry.candidate.note, entry.ended, filled])) or None


def learning_curves(entries: Sequence[Entry], size: float, sign: float, confidence: float) -> pl.DataFrame:
    rows = []
    for entry in entries:
        for at, trial in enumerate(entry.trials if entry.candidate.model else ()):
            gain = sign * (trial.marks - entry.trials[at - 1].marks) * (1 if at else np.nan)
            lines = [
                (one[0], one[0] - (reach := reach_of(one, confidence)), one[0] + reach) for one in (trial.marks, gain)
            ]
            rows.append((entry.name, round(trial.share * size), trial.seconds, *map(float, np.ravel(lines))))
    floats = dict.fromkeys(("seconds", "estimate", "lower", "upper", "gain", "gain_lower", "gain_upper"), pl.Float64)
    return pl.DataFrame(rows, {"model": pl.String, "rows": pl.Int64, **floats}, orient="row").fill_nan(None)


def advice(curves: pl.DataFrame, name: str, trained: int, rows: int) -> list[str]:
    """Whether more rows or more time would help, by the last step of this candidate's curve."""
    own = curves.filter(model=name)
    if own.height < 2 or own["gain_lower"][-1] is None:
        return []
    gain, lower, upper = (numbers.significant(own[end][-1], 2) for end in ("gain", "gain_lower", "gain_upper"))
    step = f"from {own['rows'][-2]:,} to {own['rows'][-1]:,} rows, {name} gained {gain} [{lower}, {upper}]"
    if own["gain_lower"][-1] <= 0:
        return [f"There is no sign that more rows would help: {step}."]
    lacking = "More time or memory should help" if trained < 0.9 * rows else "More rows should help"
    return [f"{lacking}: {step}."]
