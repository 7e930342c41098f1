"""The result of `sy.estimate`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Indices
from steelyard.contracts.errors import SteelyardError, listed, quoted, require_choice, suggestion
from steelyard.design.dropping import with_filtered
from steelyard.procedures.contrasts import contrast
from steelyard.procedures.findings import Findings, Term
from steelyard.procedures.stopping.reading import Reading
from steelyard.report.printout import ROWS_IN_REPR, Printout, estimate_rows, row_lines
from steelyard.results.partial import MaybePartial
from steelyard.results.tables import p_values, table_of
lazy from steelyard.report import plots
lazy from steelyard.report.plots import Figure
lazy from steelyard.results import plotting

PLOTS = ("intervals", "replicates", "convergence")
_MOST_NOTES = 20


@dataclass(frozen=True)
class Heading:
    title: str
    options: dict[str, str]
    rows_read: int
    confidence: float
    inference: str
    null: float | None = None
    """For a contrast, the value that means no difference."""
    reading: Reading | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Estimates(MaybePartial):
    """Statistics and their intervals, by group, but none of the rows."""

    _heading: Heading
    _findings: Findings
    _order: Indices
    """Of the groups, as shown."""
    _inputs: Sequence[str | Path] = ()

    @property
    def rows_used(self) -> int:
        """By at least one of the statistics. `counts()` has each one's own."""
        return self._findings.rows_used

    @property
    def rows_dropped(self) -> dict[str, int]:
        """By cause."""
        return with_filtered(self._findings.dropped, self._heading.rows_read, self.rows_used)

    @property
    def inference(self) -> str:
        """How the intervals were made, in words."""
        return self._heading.inference

    @property
    def notes(self) -> list[str]:
        dropped = [f"Rows that {cause}: {count:,}" for cause, count in self.rows_dropped.items()]
        stopped = self._reading_lines(self._heading.rows_read) * (self.share_read < 1)
        return dropped + stopped + self._cautions + self._reading_notes

    @property
    def _reading(self) -> Reading | None:
        return self._heading.reading

    def _with_reading(self, reading: Reading) -> Estimates:
        return replace(self, _heading=replace(self._heading, reading=reading))

    def _glimpse(self, line: int | None) -> str:
        return self._in_brief(self._line_names(np.array([line or 0]))[0], self._table[line or 0])

    def _flat(self, name: str) -> Any:
        """Group by group, and within each term by term."""
        return np.array([getattr(term.measures, name)[self._order] for term in self._findings.terms]).T.ravel()

    def _labelled(self, frame: pl.DataFrame) -> pl.DataFrame:
        labels = self._findings.labels
        return labels[np.repeat(self._order, len(self._findings.terms))].hstack(frame) if labels.width else frame

    @cached_property
    def _terms(self) -> pl.Series:
        names = pl.Series("term", [term.name for term in self._findings.terms], pl.String)
        return names.gather(np.tile(np.arange(len(names)), len(self._order)))

    @cached_property
    def _table(self) -> pl.DataFrame:
        estimates, errors, lower, upper, df = map(self._flat, ("estimate", "error", "lower", "upper", "df"))
        chances = p_values(estimates, lower, upper, df, self._heading.null or 0.0, self._heading.confidence)
        if self._heading.null is None:
            chances[~np.tile([term.signed for term in self._findings.terms], len(self._order))] = np.nan
        notes = self._flat("note").tolist()
        return self._labelled(table_of(self._terms, estimates, errors, lower, upper, chances, notes=notes))

    def table(self) -> pl.DataFrame:
        """One row for each group and term, with null for what is withheld. `p_value` tests against zero."""
        return self._table.clone()

    def counts(self) -> pl.DataFrame:
        """The rows behind each line of the table; and its clusters, unless they were only hashed."""
        counts = [pl.Series(name, self._flat(name), nan_to_null=True).cast(pl.Int64) for name in ("rows", "clusters")]
        return self._labelled(pl.DataFrame([self._terms, *counts]))

    def contrast(self, a: Any, b: Any, *, ratio: bool = False) -> Estimates:
        """Group `a` less group `b`, or over it, for every term. Name a group of several `by` columns with a tuple."""
        first, second = self._group(a), self._group(b)
        if first == second:
            raise SteelyardError(f"contrast() needs two different groups, but both are {quoted(a)}.")
        findings = self._findings
        with np.errstate(all="ignore"):
            found = [contrast(term, first, second, ratio, self._heading.confidence) for term in findings.terms]
        terms = [Term(term.name, measures) for term, measures in zip(findings.terms, found, strict=True)]
        label = f" {'/' if ratio else '-'} ".join(self._names([first, second]))
        labels = pl.DataFrame({", ".join(findings.labels.columns): [label]})
        findings = replace(findings, labels=labels, terms=terms, traces=())
        return Estimates(replace(self._heading, null=float(ratio)), findings, np.zeros(1, np.int64), self._inputs)

    def _group(self, name: Any) -> int:
        labels = self._findings.labels
        if not labels.width or self._heading.null is not None:
            raise SteelyardError("There are no groups here. Give by= to estimate.")
        parts = list(name) if isinstance(name, tuple | list) else [name]
        if len(parts) != labels.width:
            raise SteelyardError(
                f"A group is named by its {listed(labels.columns)}, not by {listed(map(quoted, parts))}."
            )
        matches = np.ones(labels.height, bool)
        for series, part in zip(labels, parts, strict=True):
            matches &= _equal(series.alias(""), part)
        if not matches.any():
            hint = suggestion(", ".join(map(str, parts)), self._names(self._order[:5000]))
            raise SteelyardError(f"There is no group {quoted(name)}. {hint}")
        return int(matches.argmax())

    def _names(self, groups: Sequence[int] | Indices) -> list[str]:
        labels = self._findings.labels
        return [", ".join(map(str, row)) for row in labels[list(groups)].rows()] if labels.width else [""] * len(groups)

    def _line_names(self, lines: Indices) -> list[str]:
        terms = self._findings.terms
        groups = self._names(self._order[lines // len(terms)])
        if not self._findings.labels.width:
            return [terms[line].name for line in lines]
        return (
            groups
            if len(terms) == 1
            else [f"{g}: {terms[at % len(terms)].name}" for g, at in zip(groups, lines, strict=True)]
        )

    @cached_property
    def _cautions(self) -> list[str]:
        notes = self._table.get_column("note")
        if notes.null_count() == len(notes):
            return list(self._findings.notes)
        noted = notes.to_frame().with_row_index().drop_nulls()
        reasons = noted.group_by("note", maintain_order=True).agg(pl.col("index").head(6), pl.len())
        cautions = []
        for reason, lines, count in reasons.head(_MOST_NOTES).rows():
            more = f" and {count - len(lines):,} more" * (count > len(lines))
            cautions.append(f"{'; '.join(self._line_names(np.array(lines)))}{more}: {reason}")
        rest = int(reasons.get_column("len")[_MOST_NOTES:].sum())
        return cautions + [f"{rest:,} more lines have a note in the table"] * bool(rest) + self._findings.notes

    def plot(
        self,
        kind: str = "intervals",
        *,
        output: str | os.PathLike[str] | None = None,
        term: str | None = None,
        group: Any = None,
    ) -> Figure:
        """A Matplotlib figure, also written to `output` (.png, .svg or .pdf) if that is given.

        Args:
            kind: "intervals" by group; the distribution of the "replicates"; or the "convergence" of the standard
                error against time, for a result that was resampled.
            term: Show only this one.
            group: Show only this one. The last two kinds show one group, by default the largest.
        """
        require_choice("kind of plot", kind, PLOTS)
        findings = self._findings
        if term is not None:
            require_choice("term", term, [one.name for one in findings.terms])
        terms = [one for one in findings.terms if term in (None, one.name)]
        largest = np.argsort(-terms[0].measures.rows[self._order], kind="stable")
        most = plots.MOST_LINES if kind == "intervals" else 1
        groups = self._order[np.sort(largest[:most])].tolist() if group is None else [self._group(group)]
        if kind == "intervals":
            title = self.inference + f" (the {most} largest of {len(largest):,} groups)" * (
                1 < len(groups) < len(largest)
            )
            figure = plotting.intervals(title, terms, groups, self._names(groups))
        else:
            title = ": ".join(filter(None, [*self._names(groups), self.inference]))
            figure = getattr(plotting, kind)(title, findings, terms, groups[0])
        if output is not None:
            plots.save(figure, output, self._inputs)
        return figure

    def summary(self) -> str:
        """The printout, with every line."""
        return self._printout(self._table.height).text()

    def _printout(self, most: int = ROWS_IN_REPR) -> Printout:
        heading, lines = self._heading, self._table.height
        shown = lines if lines <= most + 5 else most
        table = self._table.head(shown).with_columns(term=pl.Series(self._line_names(np.arange(shown))))
        extra = {}
        if heading.null is None:
            table = table.with_columns(p_value=None)
            extra = {name: self._flat(name)[:shown] for name in ("rows", "clusters")}
        text = {
            name: ["" if np.isnan(count) else f"{count:,.0f}" for count in counts] for name, counts in extra.items()
        }
        rows = estimate_rows(table, extra=text)
        rows += [[f"... {lines - shown:,} more in .table()"] + [""] * (len(rows[0]) - 1)] * (shown < lines)
        account = row_lines(self.rows_used, heading.rows_read, self.rows_dropped, heading.options)
        top = [heading.title, *account, *self._reading_lines(heading.rows_read), self.inference]
        return Printout(top, rows, (), self._cautions + self._reading_notes)

    def __repr__(self) -> str:
        return self._printout().text()

    def _repr_html_(self) -> str:
        return self._printout().html()


def _equal(labels: pl.Series, name: Any) -> Any:
    """By value; or by spelling, for names from the command line."""
    if labels.dtype.is_numeric():
        number = pl.Series([str(name)]).cast(labels.dtype, strict=False).item()
        number = name if number is None and isinstance(name, float) else number
        return np.zeros(len(labels), bool) if number is None else (labels == number).to_numpy()
    if labels.dtype == pl.Boolean:
        return (labels.cast(pl.String) == str(name).lower()).to_numpy()
    spelled = labels if labels.dtype == pl.String else pl.Series([str(label) for label in labels])
    return (spelled == str(name)).to_numpy()
