"""The result of `Fit.test`."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from steelyard.procedures.hypotheses import Wald
from steelyard.report import numbers
from steelyard.report.printout import Printout, estimate_rows


def _of_wald(name: str) -> property:
    return property(lambda test: getattr(test._wald, name, None))


@dataclass(frozen=True, repr=False)
class Test:
    """A Wald test. `statistic` is F on `df` and `denominator_df`; all are None if it is withheld."""

    __test__ = False

    hypothesis: str
    method: str
    rows_used: int
    notes: list[str]
    _estimate: pl.DataFrame
    _wald: Wald | None

    statistic = _of_wald("statistic")
    df = _of_wald("df")
    denominator_df = _of_wald("denominator_df")
    p_value = _of_wald("p_value")

    def table(self) -> pl.DataFrame:
        """One row. A single restriction also has an estimate: its left side less its right."""
        extra = {"statistic": self.statistic, "df": self.df, "denominator_df": self.denominator_df}
        return self._estimate.with_columns(
            p_value=pl.lit(self.p_value, pl.Float64),
            **{name: pl.lit(value, pl.Float64) for name, value in extra.items()},
        )

    def _printout(self) -> Printout:
        footing = []
        if self._wald:
            if np.isinf(self.denominator_df):
                footing = [f"chi-squared({self.df}) = {numbers.significant(self.statistic * self.df)}"]
            else:
                denominator = numbers.significant(self.denominator_df, 3)
                footing = [f"F({self.df}, {denominator}) = {numbers.significant(self.statistic)}"]
        return Printout(
            [f"Wald test: {self.hypothesis}", self.method], estimate_rows(self.table()), footing, self.notes
        )

    def __repr__(self) -> str:
        return self._printout().text()

    def _repr_html_(self) -> str:
        return self._printout().html()
