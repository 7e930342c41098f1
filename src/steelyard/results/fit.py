"""The result of `sy.fit`."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import polars as pl
from scipy import sparse

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, listed, require_choice, require_whole
from steelyard.design.columns import Coefficients
from steelyard.design.dropping import with_filtered
from steelyard.design.filtered import Filtered
from steelyard.design.rows import Roles
from steelyard.models.contract import Fitted, Forecast, Predictor
from steelyard.procedures.hypotheses import Hypothesis, parse_hypothesis, wald
from steelyard.procedures.options import check_confidence
from steelyard.procedures.stopping.reading import Reading
from steelyard.procedures.uncertainty import Uncertainty
from steelyard.report import numbers
from steelyard.report.printout import Printed, Printout, estimate_rows, row_lines
from steelyard.results import words
from steelyard.results.partial import MaybePartial
from steelyard.results.predicting import Predictions
from steelyard.results.tables import estimate_table, exponentiated
from steelyard.results.test import Test
from steelyard.sources.opening import as_source
lazy from steelyard.procedures.explaining.insight import Insight
lazy from steelyard.report import plots
lazy from steelyard.report.plots import Figure
lazy from steelyard.results.explaining import insight_on
lazy from steelyard.results.explanation import Explanation
lazy from steelyard.results.saving import save
lazy from steelyard.results.updating import update

_SHOWN = {
    "scale": "Scale",
    "edf": "Effective degrees of freedom",
    "r_squared": "R-squared",
    "deviance": "deviance",
    "aic": "AIC",
    "bic": "BIC",
}
_Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Account:
    """What was fitted, and to which rows."""

    title: str
    options: dict[str, str]
    rows_read: int
    rows_used: int
    dropped: dict[str, int]
    statistics: dict[str, float | None]
    notes: list[str]
    confidence: float
    reading: Reading | None = None

    @classmethod
    def of(cls, fitted: Fitted, roles: Roles, rows_read: int, confidence: float) -> Account:
        statistics = fitted.statistics.items()
        return cls(
            title=fitted.title,
            options={role: expression.text for role, expression in roles.items() if role != "cluster"},
            rows_read=rows_read,
            rows_used=fitted.rows_used,
            dropped=with_filtered(fitted.dropped, rows_read, fitted.rows_used),
            statistics={name: float(v) if v is not None and math.isfinite(v) else None for name, v in statistics},
            notes=fitted.notes,
            confidence=confidence,
        )


def _statistic(name: str, doc: str) -> property:
    return property(lambda fit: fit.statistics.get(name), doc=doc)


@dataclass(frozen=True, eq=False, repr=False)
class Fit(MaybePartial, Printed):
    """A fitted model: its coefficients and their uncertainty, but none of its rows."""

    _account: Account
    _predictor: Predictor
    _coefficients: Coefficients
    _working: Floats
    _basis: sparse.csr_array
    _inestimable: Mapping[int, str]
    _uncertainty: Uncertainty | None
    _detail: Any = None
    _inputs: Sequence[str | Path] = ()
    _insight: Insight | None = None

    _PLOTS: ClassVar[tuple[str, ...]] = ("coefficients",)

    deviance = _statistic("deviance", "For least squares, the residual sum of squares.")
    null_deviance = _statistic("null_deviance", "Of the model with a constant and the offset only.")
    r_squared = _statistic("r_squared", "The share of the null deviance that is explained.")
    log_likelihood = _statistic("log_likelihood", "None for Tweedie, and with sampling weights.")
    aic = _statistic("aic", "As R's: an estimated dispersion counts as a parameter.")
    bic = _statistic("bic", "As R's.")
    dispersion = _statistic("dispersion", "Pearson's, or one where the family fixes it.")
    df_resid = _statistic("df_resid", "Rows less coefficients.")

    @property
    def statistics(self) -> dict[str, float | None]:
        return dict(self._account.statistics)

    @property
    def rows_used(self) -> int:
        return self._account.rows_used

    @property
    def rows_dropped(self) -> dict[str, int]:
        """By cause."""
        return dict(self._account.dropped)

    @property
    def references(self) -> dict[str, str]:
        """Each factor's reference level."""
        return dict(self._coefficients.references)

    @property
    def inference(self) -> str:
        """The kind of error, in words."""
        return self._uncertainty.method if self._uncertainty else "no error bars"

    @property
    def notes(self) -> list[str]:
        dropped = [f"Rows that {cause}: {count:,}" for cause, count in self._account.dropped.items()]
        return dropped + self._reading_lines(self._account.rows_read) * (self.share_read < 1) + self._cautions()

    @property
    def _reading(self) -> Reading | None:
        return self._account.reading

    def _with_reading(self, reading: Reading) -> Fit:
        return replace(self, _account=replace(self._account, reading=reading))

    def _glimpse(self, line: int | None) -> str:
        names = self._coefficients.names
        line = int(names[0] == "Intercept" and len(names) > 1) if line is None else line
        return self._in_brief(names[line], self.table()[line])

    def _cautions(self) -> list[str]:
        by_reason: dict[str, list[str]] = {}
        for name, note in zip(self._coefficients.names, self._term_notes, strict=True):
            if note:
                by_reason.setdefault(note, []).append(name)
        notes = [f"{listed(names)}: {reason}" for reason, names in by_reason.items()]
        return notes + self._account.notes + self._reading_notes

    @cached_property
    def _withheld(self) -> dict[int, str]:
        return {**(self._uncertainty.withheld if self._uncertainty else {}), **self._inestimable}

    @cached_property
    def _term_notes(self) -> list[str | None]:
        return [self._withheld.get(column) for column in self._coefficients.columns.tolist()]

    @cached_property
    def _estimates(self) -> Floats:
        estimates = self._basis @ self._working
        estimates[list(self._inestimable)] = np.nan
        return estimates

    @cached_property
    def _errors(self) -> Floats:
        with np.errstate(all="ignore"):
            errors = self._uncertainty.standard_errors(self._basis) if self._uncertainty else self._working * np.nan
        errors[list(self._withheld)] = np.nan
        return errors

    def table(self, exp: bool = False, *, confidence: float | None = None) -> pl.DataFrame:
        """One row a coefficient, with null for what is withheld. `exp` gives odds or rate ratios."""
        columns = self._coefficients.columns
        df = self._uncertainty.df[columns] if self._uncertainty else np.ones(len(columns))
        estimates, errors = self._estimates[columns], self._errors[columns]
        table = estimate_table(
            self._coefficients.names, estimates, errors, df, self._term_notes, self._level(confidence)
        )
        return exponentiated(table) if exp else table

    def _level(self, confidence: float | None) -> float:
        return self._account.confidence if confidence is None else check_confidence(confidence)

    def _needs_errors(self, purpose: str) -> Uncertainty:
        if self._uncertainty is None:
            raise SteelyardError(f"{purpose} needs error bars, but inference='none' or this kind of model gives none.")
        return self._uncertainty

    def test(self, hypothesis: str | Sequence[str]) -> Test:
        """Test a whole term (`"area"`), or linear equations (`"x1 = x2, x3 = 0"`), or a list of them at once."""
        uncertainty = self._needs_errors("A test")
        texts = [hypothesis] if isinstance(hypothesis, str) else hypothesis
        if not isinstance(texts, Sequence) or not texts or not all(isinstance(text, str) for text in texts):
            raise SteelyardError("test() takes a term such as 'area', or an equation such as 'x1 = x2'.")
        parsed = Hypothesis.joined(list(map(self._hypothesis, texts)))
        gaps = parsed.matrix @ self._estimates - parsed.targets
        testable = np.flatnonzero(np.isfinite(parsed.matrix @ self._errors))
        notes = []
        if len(testable) < len(gaps):
            notes.append(
                f"{len(gaps) - len(testable):,} of {len(gaps):,} restrictions are left out: their errors are withheld"
            )
        result = None
        if len(testable):
            with np.errstate(all="ignore"):
                result = wald(parsed.matrix[testable], gaps[testable], self._basis, self._errors, uncertainty)
            if result is None:
                notes.append(
                    "withheld: the restrictions repeat each other, or are too many for the clusters or rows behind them"
                )
        single = [gaps[0], result.std_error if result else np.nan] if len(gaps) == 1 else [np.nan, np.nan]
        estimate, error, df = np.array([*single, result.denominator_df if result else 1.0])[:, None]
        label = ", ".join(texts)
        table = estimate_table([label], estimate, error, df, ["; ".join(notes) or None], self._account.confidence)
        return Test(label, self.inference, self.rows_used, notes, table, result)

    def _hypothesis(self, text: str) -> Hypothesis:
        return parse_hypothesis(text, self._coefficients, len(self._working))

    def predict(
        self,
        data: Any,
        *,
        where: str | None = None,
        output: _Path | None = None,
        interval: str | None = None,
        confidence: float | None = None,
        unseen: str = "error",
        keep: str | Sequence[str] = (),
        memory_limit: str | int | None = None,
    ) -> pl.DataFrame | Path:
        """One row for each row of `data`, in order, on the scale of the outcome. Null where an input is missing.

        Args:
            where: Predict only the rows that meet this condition.
            output: Stream to this file and return its path, instead of returning a frame.
            interval: "mean" for the expected outcome, or "prediction" for one new outcome.
            unseen: For a level that the fit never saw, "error" or "null". A completion marks it `cold` instead.
            keep: Columns of `data`, such as ids, to copy into the result.
        """
        predictions = self._predictions(interval, confidence, unseen, keep, memory_limit)
        data = data if where is None else Filtered(as_source(data), where)
        return predictions.collect(data) if output is None else predictions.write(data, output, self._inputs)

    def _predictions(
        self,
        interval: str | None,
        confidence: float | None,
        unseen: str,
        keep: str | Sequence[str],
        memory_limit: str | int | None,
    ) -> Predictions:
        require_choice("unseen", unseen, ("error", "null"))
        if interval is not None:
            require_choice("interval", interval, ("mean", "prediction"))
            self._check_interval(interval)
        forecast = Forecast(interval, self._level(confidence), unseen)
        kept = [keep] if isinstance(keep, str) else list(keep)
        return Predictions(self._predictor, self._uncertainty, forecast, kept, memory_limit)

    def _check_interval(self, interval: str) -> None:
        self._needs_errors("An interval")
        if interval not in self._predictor.intervals:
            other = "".join(f" Use interval={one!r}." for one in self._predictor.intervals)
            raise SteelyardError(f"This kind of model has no {interval} interval.{other}")

    def plot(self, kind: str | None = None, *, output: _Path | None = None) -> Figure:
        """A Matplotlib figure. Most fits have the kind "coefficients"; some have others, and show one by default."""
        kind = self._usual_plot if kind is None else kind
        require_choice("kind of plot", kind, self._PLOTS)
        figure = self._figure(kind)
        if output is not None:
            plots.save(figure, output, self._inputs)
        return figure

    @property
    def _usual_plot(self) -> str:
        return self._PLOTS[0]

    def _figure(self, kind: str) -> Figure:
        table, title = self._shown(), self._account.title
        if words.hashed_terms(self._predictor):
            table = words.as_coefficients(self._predictor, plots.MOST_LINES * 2 // 3)
        slopes = table.filter(~pl.col("term").str.contains("(^|: )Intercept$"))
        table = slopes if slopes.height else table
        title += f" (the first {plots.MOST_LINES} of {table.height:,})" * (table.height > plots.MOST_LINES)
        marks = table[: plots.MOST_LINES].select("estimate", "lower", "upper").to_numpy().T
        return plots.intervals(title, table["term"][: plots.MOST_LINES].to_list(), {"": marks})

    def _shown(self, exp: bool = False) -> pl.DataFrame:
        """The lines of the table that a printout or a plot has."""
        table, hashed = self.table(exp), words.hashed_terms(self._predictor)
        return table.filter(~pl.Series(self._coefficients.terms, dtype=pl.String).is_in(hashed)) if hashed else table

    def _more_tables(self) -> dict[str, pl.DataFrame]:
        """What else the command line's JSON holds."""
        return {"top_words": self.top_words()} if words.hashed_terms(self._predictor) else {}

    def top_words(self, n: int = 20) -> pl.DataFrame:
        """For each `text()` or `hash()` term, the words that weigh most for each class, or most up and most down."""
        return words.top_words(self._predictor, require_whole("n", n, 1, 10**9))

    def explain(
        self,
        data: Any = None,
        *,
        where: str | None = None,
        score: Any = None,
        cluster: str | None = None,
        time: str | None = None,
        sampling_weights: str | None = None,
    ) -> Explanation:
        """What it relies on, from a sample of `data`, which should be rows that it was not fitted to.

        A model from `sy.compare` needs no data. The options are those of `sy.evaluate`.
        """
        roles = {"cluster": cluster, "time": time, "sampling_weights": sampling_weights}
        insight, inputs = self._insight, list(self._inputs)
        if data is not None:
            insight, paths = insight_on(self._predictor, data, where, score, roles)
            inputs += paths
        elif insight is None or any(one is not None for one in (where, score, *roles.values())):
            raise SteelyardError("explain needs rows with their outcomes, best ones that the model was not fitted to.")
        assert insight
        return Explanation(self._account.title, self._predictor, insight, self._account.confidence, inputs)

    def update(self, data: Any, *, where: str | None = None, memory_limit: str | int | None = None) -> Fit:
        """A new fit, to the earlier rows and these. For least squares and `sy.Online`. This fit is unchanged."""
        return update(self, data, where, memory_limit)

    def save(self, path: _Path) -> None:
        """Write one file that `sy.load` reads back. It holds no rows and no code."""
        save(self, path)

    def summary(self, exp: bool = False) -> str:
        """The printout, with every coefficient."""
        return self._printout(exp).text()

    def _printout(self, exp: bool = False) -> Printout:
        account = self._account
        heading = [account.title, *row_lines(account.rows_used, account.rows_read, account.dropped, account.options)]
        heading += self._reading_lines(account.rows_read)
        heading.append(
            f"{account.confidence * 100:g}% intervals from {self.inference}" if self._uncertainty else "No error bars"
        )
        known = {label: value for name, label in _SHOWN.items() if (value := account.statistics.get(name)) is not None}
        footing = [
            *words.lines(self._predictor),
            "; ".join(f"{label} {numbers.significant(value)}" for label, value in known.items()),
        ]
        if self.references:
            footing.append(
                f"Reference levels: {', '.join(f'{name} = {level}' for name, level in self.references.items())}"
            )
        rows = estimate_rows(self._shown(exp), "exp(estimate)" if exp else "estimate")
        return Printout(heading, rows, footing, self._cautions())
