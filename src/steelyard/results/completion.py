"""The result of a completion or a robust factorisation."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from steelyard.contracts.errors import SteelyardError, require_choice, require_positive
from steelyard.contracts.plan import View
from steelyard.design.rows import columns_of
from steelyard.design.syntax import require_columns
from steelyard.design.variables import LEVEL_TYPES
from steelyard.engine.driver import driving
from steelyard.models.contract import Forecast
from steelyard.models.matrices.entries import Cells
from steelyard.models.matrices.predictor import MatrixPredictor
from steelyard.models.matrices.recipe import TRIED
from steelyard.report import numbers
from steelyard.report.printout import Printout
from steelyard.results.fit import Fit
from steelyard.results.predicting import gathered
from steelyard.sources.opening import as_source
from steelyard.sources.schema import empty_frame
lazy from steelyard.report import matrix_plots
lazy from steelyard.report.plots import Figure


@dataclass(frozen=True, eq=False, repr=False)
class CompletionFit(Fit):
    """Its table has the rank, the penalty and the held-out error. `predict` marks a new id as `cold`."""

    _predictor: MatrixPredictor

    _PLOTS = ("tuning", "spectrum")

    @property
    def rank(self) -> int:
        return self._predictor.factors.rank

    @property
    def inference(self) -> str:
        calibration = self._predictor.calibration
        if not (calibration and calibration.count):
            return "no error bars"
        return f"prediction intervals calibrated on {calibration.count:,} held-out entries"

    def _check_interval(self, interval: str) -> None:
        if interval not in self._predictor.intervals:
            raise SteelyardError(
                "Implicit feedback gives scores to rank by, with no intervals."
                if self._predictor.implicit
                else "This kind of model has no mean interval. Use interval='prediction'."
            )

    def _labels(self, side: int) -> pl.Series:
        own = self._predictor.ids[side]
        assert own.levels
        labels = pl.Series(own.name, own.labels, LEVEL_TYPES[own.levels.type])
        kind, _, zone = self._predictor.trained_on.kinds.get(own.expression.bare_column or "", "").partition(" ")
        if kind == "time":
            unit: Any = "ns" if labels.str.contains(r"\.\d{9}").any() else "us"
            return labels.str.to_datetime("%F %T%.f" + "%:z" * bool(zone), time_unit=unit, time_zone=zone or None)
        return labels.str.to_date() if kind == "date" else labels

    def _with_ids(self, ids: list[pl.Series], rest: pl.DataFrame) -> pl.DataFrame:
        """An id column that has the name of one of ours gives way."""
        return pl.DataFrame([one.alias(one.name + "_id" * (one.name in rest.columns)) for one in ids]).hstack(rest)

    def factors(self, side: str) -> pl.DataFrame:
        """For each id of one side: its entries, bias and factors. An entry is the mean, plus two biases, plus the
        sum of the products of the factors.

        Args:
            side: "row" or "column"; for a recommender, "user" or "item"; or the name of that column.
        """
        own = self._predictor
        sides = {name: at for at in (0, 1) for name in (own.ids[at].name,)} | {
            word: at for at, word in enumerate(own.words)
        }
        require_choice("side", side, sides)
        at, unit = sides[side], 1.0 if own.implicit else own.scale
        lines = own.factors.factors[at][:-1].T.astype(float) * np.sqrt(unit)
        columns = {
            "entries": own.counts[at][:-1].astype(np.int64),
            "bias": own.factors.biases[at][:-1].astype(float) * unit,
        }
        columns |= {f"factor_{number}": line for number, line in enumerate(lines, 1)}
        return self._with_ids([self._labels(at)], pl.DataFrame(columns))

    @property
    def _score_name(self) -> str:
        return "ndcg" if self._predictor.implicit else "trimmed_rmse" if "threshold" in self.statistics else "rmse"

    def tuning(self) -> pl.DataFrame:
        """Each rank and penalty that was tried, in order, with its score on the held-out entries."""
        table = pl.DataFrame(dict(zip(TRIED, self._detail.tried, strict=True))).cast({"rank": pl.Int64})
        table = table.with_columns(chosen=pl.int_range(pl.len()).eq_missing(self._detail.chosen))
        return table.rename({"score": self._score_name}).drop(["emphasis"] * (not self._predictor.implicit))

    def outliers(self, data: Any, *, beyond: float = 4, output: str | Path | None = None) -> pl.DataFrame | Path:
        """The rows of `data` that lie over so many robust standard deviations from the fit: its sparse part."""
        own, source, beyond = self._predictor, as_source(data), require_positive("beyond", beyond)
        if not (calibration := own.calibration) or not calibration.count:
            raise SteelyardError("Outliers need held-out errors to compare with, and this fit has none.")
        names = tuple(dict.fromkeys([*own.inputs(), *columns_of([own.outcome.expression])]))
        require_columns(names, source.columns, source.label)
        with driving() as driver:
            table = source.open(names, driver.workspace, own.trained_on.intent)
            places, read = own.places(table.schema), own.target.reader(table.schema)

            def far(frame: pl.DataFrame) -> pl.DataFrame:
                (rows, _), (columns, _) = places(frame)
                counts = own.counts[0][rows], own.counts[1][columns]
                fitted = own.forecasts(own.factors.at(Cells(rows, columns)), counts, Forecast(None, 0, ""))[
                    "prediction"
                ]
                residuals, usual = (
                    read(frame)[0] - fitted,
                    own.scale * calibration.typical * calibration.scales(*counts),
                )
                found = pl.DataFrame({"prediction": fitted, "residual": residuals})
                kept = (np.abs(residuals) > beyond * usual) & (counts[0] > 0) & (counts[1] > 0)
                return self._with_ids(list(map(frame.get_column, names)), found).filter(kept)

            frames = driver.stream(View(table, names, far), "Finding outliers")
            return gathered(far(empty_frame(table.schema)), frames, output, [*source.paths, *self._inputs])

    @property
    def _usual_plot(self) -> str:
        return "tuning" if self._detail.tried.size else "spectrum"

    def _figure(self, kind: str) -> Figure:
        own = self._predictor
        if kind == "tuning":
            if not self._detail.tried.size:
                raise SteelyardError("This fit has no tuning to plot: it was given its settings, or was divided.")
            return matrix_plots.tuning(self._account.title, self._score_name, self._detail.tried, self._detail.chosen)
        if not self.rank:
            raise SteelyardError("This fit has no factors to plot.")
        cells = own.ids[0].width * own.ids[1].width
        return matrix_plots.spectrum(
            self._account.title, own.factors.sizes / cells**0.5 * (1 if own.implicit else own.scale)
        )

    def _more_tables(self) -> dict[str, pl.DataFrame]:
        return {"tuning": self.tuning()}

    def _printout(self, exp: bool = False) -> Printout:
        plain, own = super()._printout(), self._predictor
        share = (self.statistics["entries"] or 0) / own.ids[0].width / own.ids[1].width
        how = "" if self.inference == "no error bars" else f"; {self.inference}"
        rows = [
            [term.replace("_", " "), numbers.significant(value)]
            for term, value in self.table()["term", "estimate"].rows()
        ]
        heading = [*plain.heading[:-1], f"{numbers.significant(100 * share, 3)}% of the matrix is known{how}"]
        return replace(plain, heading=heading, rows=[["", "value"], *rows])
