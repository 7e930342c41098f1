"""The result of fitting a model that has a path."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from steelyard.contracts.errors import SteelyardError
from steelyard.models.penalised.path import Path
from steelyard.procedures.uncertainty import Uncertainty
from steelyard.report import numbers
from steelyard.report.printout import Printout, estimate_rows
from steelyard.results.fit import Fit

if TYPE_CHECKING:
    from steelyard.report.plots import Figure

_CRITERIA = {"cv_error": "cross-validated mean deviance", "aic": "AIC", "bic": "BIC", "cp": "Cp"}
_NO_INTERVALS = "intervals that ignore the shrinking and the choice of terms would be wrong"


@dataclass(frozen=True, eq=False, repr=False)
class PenalisedFit(Fit):
    """A fit at one penalty, with the path from which that was chosen."""

    _PLOTS = ("path", "error", "coefficients")

    @property
    def _path(self) -> Path:
        return self._detail

    @property
    def penalty(self) -> float:
        return float(self._path.measures["penalty"][self._path.chosen])

    def path(self) -> pl.DataFrame:
        """One row a penalty, largest first: its fit, its criteria and any cross-validated error."""
        measures = pl.DataFrame(dict(self._path.measures), nan_to_null=True).cast({"nonzero": pl.Int64})
        return measures.with_columns(chosen=pl.int_range(pl.len()) == self._path.chosen)

    def path_coefficients(self) -> pl.DataFrame:
        """`penalty`, `term` and `estimate`, for every coefficient on the path that is not zero."""
        entries = self._path.coefficients.tocoo()
        terms = pl.Series(self._coefficients.names).gather(entries.col)
        return pl.DataFrame(
            {"penalty": self._path.measures["penalty"][entries.row], "term": terms, "estimate": entries.data}
        )

    @property
    def has_frequencies(self) -> bool:
        return self._path.frequencies is not None

    def frequencies(self) -> pl.DataFrame:
        """For each term, the share of 20 random halves of the data on which the chosen penalty keeps it."""
        if self._path.frequencies is None:
            raise SteelyardError(
                "There are no frequencies for a ridge fit, for one cluster, or with frequencies=False."
            )
        return pl.DataFrame({"term": self._coefficients.names, "frequency": self._path.frequencies})[1:]

    def _figure(self, kind: str) -> "Figure":
        from steelyard.report import plots

        if kind == "coefficients":
            return super()._figure(kind)
        path, title = self._path, f"{self._account.title}. Penalty: {self._path.how}"
        penalties = path.measures["penalty"]
        if len(penalties) < 2:
            raise SteelyardError("One penalty makes no path to plot. Leave penalty= out, or give several.")
        if kind == "path":
            lines = path.coefficients[:, 1:].T.multiply(path.scales[1:, None]).tocsr()
            figure = plots.paths(title, penalties, lines, self._coefficients.names[1:], path.chosen)
        else:
            scores, errors = path.measures[path.criterion], path.measures.get("cv_std_error")
            figure = plots.error_curve(title, _CRITERIA[path.criterion], penalties, scores, errors, path.chosen)
        return figure

    def _more_tables(self) -> dict[str, pl.DataFrame]:
        return {"path": self.path(), "frequencies": self.frequencies() if self.has_frequencies else pl.DataFrame()}

    def _needs_errors(self, purpose: str) -> Uncertainty:
        raise SteelyardError(f"{purpose} needs error bars, and a penalised fit has none: {_NO_INTERVALS}.")

    def _printout(self, exp: bool = False) -> Printout:
        plain, path, known = super()._printout(exp), self._path, self.statistics
        shown = np.flatnonzero((self._estimates[self._coefficients.columns] != 0) | (np.arange(len(path.scales)) == 0))
        extra = (
            {}
            if path.frequencies is None
            else {"kept on halves": ["", *(f"{f:.0%}" for f in path.frequencies[shown[1:]])]}
        )
        rows = estimate_rows(self.table(exp)[shown], "exp(estimate)" if exp else "estimate", extra)
        kept = f"{len(shown) - 1:,} of {len(path.scales) - 1:,} coefficients are not zero"
        heading = [*plain.heading[:-1], f"Penalty {numbers.significant(self.penalty)}, {path.how}; {kept}"]
        errors = [
            f"{label}: {' ± '.join(numbers.together([error, known[f'{name}_std_error']], known[f'{name}_std_error']))}"
            for name, label in (("cv", "Cross-validated mean deviance"), ("nested", "With the choice tested too"))
            if (error := known.get(f"{name}_error")) is not None
        ]
        footing = [*errors, *plain.footing, f"No error bars: {_NO_INTERVALS}"]
        return Printout(heading, rows, footing, plain.notes)
