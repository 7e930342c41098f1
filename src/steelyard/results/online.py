"""The result of an online fit."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from steelyard.report import numbers
from steelyard.report.printout import Printout
from steelyard.results.fit import Fit
lazy from steelyard.report import plots
lazy from steelyard.report.plots import Figure


@dataclass(frozen=True, eq=False, repr=False)
class OnlineFit(Fit):
    _PLOTS = ("progress", "coefficients")

    def progress(self) -> pl.DataFrame:
        """For each step size and period: the mean deviance of its rows, each scored before it was learned."""
        (ends, means), rates = self._detail.curve(), self._detail.learner.pace.rates
        lines = {"rate": np.repeat(rates, len(ends)), "rows": np.tile(ends, len(rates)), "error": means.ravel()}
        return pl.DataFrame(lines, nan_to_null=True).with_columns(chosen=pl.col("rate") == self.statistics["rate"])

    def _figure(self, kind: str) -> Figure:
        if kind == "coefficients":
            return super()._figure(kind)
        (ends, means), rates = self._detail.curve(), self._detail.learner.pace.rates
        return plots.race(self._account.title, ends, means, rates, self._detail.best)

    def _more_tables(self) -> dict[str, pl.DataFrame]:
        return super()._more_tables() | {"progress": self.progress()}

    def _printout(self, exp: bool = False) -> Printout:
        plain, known = super()._printout(exp), self.statistics
        line = f"Later rows' mean deviance before learning: {numbers.significant(known['progressive_error'])}"
        forgetting = f"; half-life {known['half_life']:,.0f} rows" if "half_life" in known else ""
        return replace(plain, footing=[f"{line}; step size {known['rate']:g}{forgetting}", *plain.footing])
