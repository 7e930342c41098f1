"""The result of a denoiser."""

import timeit
from dataclasses import dataclass, replace
from functools import cached_property, partial

import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError
from steelyard.models.denoising.complexity import complexity
from steelyard.models.denoising.signals import FAMILIES
from steelyard.report import numbers
from steelyard.report.printout import Printout
from steelyard.results.fit import Fit
lazy from steelyard.report import matrix_plots
lazy from steelyard.report.plots import Figure

_MEASURES = {
    "complexity": pl.Float64,
    "std_error": pl.Float64,
    "rows_needed": pl.Int64,
    "risk": pl.Float64,
    "seconds": pl.Float64,
}
_SHOWN = {
    "noise": "noise",
    "complexity": "complexity",
    "risk": "risk, at most",
    "risk_of_mean": "risk of the plain mean",
    "rows_needed": "rows needed",
}


@dataclass(frozen=True, eq=False, repr=False)
class DenoisedFit(Fit):
    """Its table has an estimate for each cell. `statistics["risk"]` bounds their expected sum of squared errors."""

    _PLOTS = ("estimate", "tradeoff")

    @property
    def onto(self) -> str:
        """The set that was used."""
        return self._detail.onto

    def matrix(self) -> Floats:
        return self._working.reshape(self._detail.mean.shape).copy()

    def tradeoff(self) -> pl.DataFrame:
        """For every set of the family: its complexity; the rows that it needs for the risk that was asked, or else
        for a risk of one; its risk with the rows at hand; and the seconds that it takes here to project their mean."""
        return self._tradeoff.clone()

    @cached_property
    def _tradeoff(self) -> pl.DataFrame:
        own, lines = self._detail, []
        if own.signal is None:
            raise SteelyardError("A set's complexity depends on the signal. Give signal= for a trade-off.")
        variance, bounded = (self.statistics["noise"] or 0.0) ** 2, "risk" in self.statistics
        for name in FAMILIES[own.signal.family]:
            if note := own.signal.refusal(name):
                lines.append((name, *[None] * len(_MEASURES), note))
                continue
            found = complexity(project := own.signal.projection(name), own.signal.member, own.seed)
            seconds = min(timeit.repeat(partial(project, own.mean), number=1, repeat=3))
            risk = found.risk(variance, self.rows_used) if bounded else None
            lines.append((name, found.value, found.error, found.rows_for(variance, own.risk or 1), risk, seconds, None))
        table = pl.DataFrame(lines, {"set": pl.String, **_MEASURES, "note": pl.String}, orient="row")
        return table.with_columns(used=pl.col("set") == self.onto)

    def _figure(self, kind: str) -> Figure:
        title = self._account.title
        if kind == "estimate":
            return matrix_plots.matrices(title, {"mean": self._detail.mean, "estimate": self.matrix()})
        table = self.tradeoff().drop_nulls("seconds")
        rows, seconds = table["rows_needed", "seconds"].to_numpy().T
        title += f"; for a risk of {self._detail.risk or 1:g}"
        return matrix_plots.tradeoff(title, table["set"].to_list(), rows, seconds, self.onto, self.rows_used)

    def _more_tables(self) -> dict[str, pl.DataFrame]:
        """The trade-off may take longer than the fit, so it is given only if it has been found."""
        return {"tradeoff": self.tradeoff()} if "_tradeoff" in vars(self) else {}

    def _printout(self, exp: bool = False) -> Printout:
        plain, known = super()._printout(), self.statistics
        rows = [[label, numbers.significant(known[name], 3)] for name, label in _SHOWN.items() if name in known]
        footing = ["The estimate is in .matrix() and .table(); from the command line, in --json or --plot"]
        return replace(plain, heading=plain.heading[:-1], rows=[["", "value"], *rows], footing=footing)
