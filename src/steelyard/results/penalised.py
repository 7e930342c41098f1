"""The result of fitting a model that has a path."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Flags, Floats
from steelyard.contracts.errors import SteelyardError
from steelyard.models.penalised.path import Path
from steelyard.procedures.uncertainty import Uncertainty
from steelyard.report import numbers
from steelyard.report.printout import Printout, estimate_rows
from steelyard.results.fit import Fit
lazy from steelyard.report import plots
lazy from steelyard.report.plots import Figure

_CRITERIA = {"cv_error": "cross-validated mean deviance", "aic": "AIC", "bic": "BIC", "cp": "Cp"}
_NO_INTERVALS = "intervals that ignore the shrinking and the choice of terms would be wrong"


@dataclass(frozen=True, eq=False, repr=False)
class PenalisedFit(Fit):
    """One model, with the path from which that was chosen."""

    _PLOTS = ("path", "error", "coefficients")

    @property
    def _path(self) -> Path:
        return self._detail

    @property
    def _places(self) -> Floats:
        return self._path.measures[self._path.axis]

    @property
    def _choice(self) -> str:
        return f"{self._path.axis} {numbers.significant(self._places[self._path.chosen])}, {self._path.how}"

    @property
    def _slopes(self) -> Flags:
        return np.array(self._coefficients.terms, object) != "Intercept"

    @property
    def penalty(self) -> float | None:
        """None where the path is not one of penalties."""
        return self.statistics.get("penalty")

    def path(self) -> pl.DataFrame:
        """One row a model, simplest first: its fit, its criteria and any cross-validated error."""
        measures = pl.DataFrame(dict(self._path.measures), nan_to_null=True)
        whole = pl.col(name for name in measures.columns if name in ("nonzero", "step", "votes"))
        return measures.with_columns(whole.cast(pl.Int64), chosen=pl.int_range(pl.len()) == self._path.chosen)

    def path_coefficients(self) -> pl.DataFrame:
        """The place on the path, `term` and `estimate`, for every coefficient that is not zero."""
        entries = self._path.coefficients.tocoo()
        terms, places = pl.Series(self._coefficients.names).gather(entries.col), self.path().to_series()
        return pl.DataFrame({places.name: places.gather(entries.row), "term": terms, "estimate": entries.data})

    @property
    def has_frequencies(self) -> bool:
        return self._path.frequencies is not None

    def frequencies(self) -> pl.DataFrame:
        """For each term, the share that keep it: of 20 random halves of the data, or of the subsets that voted."""
        if self._path.frequencies is None:
            raise SteelyardError(
                "There are no frequencies for a ridge fit, for one cluster, or with frequencies=False."
            )
        return pl.DataFrame({"term": self._coefficients.names, "frequency": self._path.frequencies}).filter(
            self._slopes
        )

    @property
    def _usual_plot(self) -> str:
        return "path" if len(self._places) > 1 else "coefficients"

    def _figure(self, kind: str) -> Figure:
        if kind == "coefficients":
            return super()._figure(kind)
        path = self._path
        title, along = f"{self._account.title}; {self._choice}", (path.axis, self._places)
        if len(self._places) < 2:
            raise SteelyardError("One penalty makes no path to plot. Leave penalty= out, or give several.")
        if kind == "path":
            lines = path.coefficients.T.multiply((path.scales * self._slopes)[:, None]).tocsr()
            return plots.paths(title, along, lines, self._coefficients.names, path.chosen)
        scores, errors = path.measures[path.criterion], path.measures.get("cv_std_error")
        return plots.error_curve(title, _CRITERIA[path.criterion], along, scores, errors, path.chosen)

    def _shown(self, exp: bool = False) -> pl.DataFrame:
        used = pl.Series(self._coefficients.names).filter((self.table()["estimate"] != 0).to_numpy() | ~self._slopes)
        return super()._shown(exp).filter(pl.col("term").is_in(used.implode()))

    def _more_tables(self) -> dict[str, pl.DataFrame]:
        return super()._more_tables() | {
            "path": self.path(),
            "frequencies": self.frequencies() if self.has_frequencies else pl.DataFrame(),
        }

    def _needs_errors(self, purpose: str) -> Uncertainty:
        raise SteelyardError(f"{purpose} needs error bars, and this fit has none: {_NO_INTERVALS}.")

    def _printout(self, exp: bool = False) -> Printout:
        plain, path, known = super()._printout(exp), self._path, self.statistics
        shown, extra = self._shown(exp), {}
        if self.has_frequencies:
            shares = shown.join(self.frequencies(), "term", "left", maintain_order="left")["frequency"]
            label = "kept by subsets" if path.axis == "votes" else "kept on halves"
            extra[label] = ["" if share is None else f"{share:.0%}" for share in shares]
        rows = estimate_rows(shown, "exp(estimate)" if exp else "estimate", extra)
        kept = f"{known['nonzero']:,.0f} of {self._slopes.sum():,} coefficients are not zero"
        heading = [*plain.heading[:-1], f"{self._choice[0].upper()}{self._choice[1:]}; {kept}"]
        errors = [
            f"{label}: {' ± '.join(numbers.together([error, known[f'{name}_std_error']], known[f'{name}_std_error']))}"
            for name, label in (("cv", "Cross-validated mean deviance"), ("nested", "With the choice tested too"))
            if (error := known.get(f"{name}_error")) is not None
        ]
        footing = [*errors, *plain.footing, f"No error bars: {_NO_INTERVALS}"]
        return Printout(heading, rows, footing, plain.notes)
