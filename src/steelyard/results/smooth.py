"""The results of fits that have curves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from scipy import sparse

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, quoted, require_whole, suggestion
from steelyard.design.columns import find_term
from steelyard.kernels.matrix import Matrix
from steelyard.models.contract import critical_value
from steelyard.models.smooth.additive import Curve
from steelyard.procedures.hypotheses import Hypothesis
from steelyard.report import numbers
from steelyard.report.printout import Printout
from steelyard.results.fit import Fit
lazy from steelyard.report import plots
lazy from steelyard.report.plots import Figure

_POINTS, _PRINTED_POINTS = 200, 11
_LIMITS = ("estimate", "lower", "upper")


@dataclass(frozen=True, eq=False, repr=False)
class SmoothFit(Fit):
    """An additive model. Its table has the other terms."""

    _PLOTS = ("effects", "coefficients")

    def _curves(self, term: str | None) -> list[Curve]:
        """Those of one name, or of one term."""
        curves: list[Curve] = self._detail.curves
        if term is None or (found := [curve for curve in curves if curve.name == term]):
            return curves if term is None else found
        whole = find_term(term, list(dict.fromkeys([*self._coefficients.terms, *(curve.term for curve in curves)])))
        return [curve for curve in curves if curve.term == whole]

    def smooths(self) -> pl.DataFrame:
        """Each curve's effective degrees of freedom, of which a straight line has one; and a test that it is zero."""
        curves = self._curves(None)
        p_values = [self.test(curve.name).p_value if self._uncertainty else None for curve in curves]
        lines = {"term": [curve.name for curve in curves], "edf": [curve.edf for curve in curves], "p_value": p_values}
        return pl.DataFrame(lines, {"term": pl.String, "edf": pl.Float64, "p_value": pl.Float64})

    def effects(
        self, term: str | None = None, *, points: int = _POINTS, confidence: float | None = None
    ) -> pl.DataFrame:
        """Curves on the scale of the linear predictor, with pointwise bands: one term's, or all."""
        if not (curves := self._curves(term)):
            names = [curve.name for curve in self._curves(None)]
            raise SteelyardError(f"The fit has no smooth {quoted(term)}. {suggestion(str(term), names)}")
        points, frames = require_whole("points", points, 2, 100_000), []
        for curve in curves:
            variable = self._predictor.design.columns.variables[curve.variable]  # type: ignore[attr-defined]
            for name, (x, inputs) in zip(variable.input_names, variable.curve.slices(points), strict=True):
                found = self._band(curve, np.array(variable.curve.columns(inputs)), self._level(confidence))
                lines = {"term": curve.name, "input": name, "x": x}
                frames.append(pl.DataFrame(lines | found, nan_to_null=True))
        return pl.concat(frames)

    def _band(self, curve: Curve, values: Floats, confidence: float) -> dict[str, Floats]:
        x = Matrix.of_columns(self._predictor.layout, curve.columns, values)
        estimate = x.times(self._working) * (np.nan if self._unbounded(curve) else 1)
        with np.errstate(all="ignore"):
            errors, df = self._uncertainty.of_rows(x) if self._uncertainty else (estimate * np.nan, np.ones(len(x)))
        reach = critical_value(confidence, df) * errors
        return {"estimate": estimate, "std_error": errors, "lower": estimate - reach, "upper": estimate + reach}

    def _unbounded(self, curve: Curve) -> bool:
        return any(self._inestimable.get(column, "").startswith("separation") for column in curve.columns.tolist())

    def _hypothesis(self, text: str) -> Hypothesis:
        if not (curves := self._curves(text)):
            return super()._hypothesis(text)
        lines = []
        for curve in curves:
            lines.append(np.zeros((len(curve.contrasts), len(self._working))))
            dropped = np.isin(curve.columns, list(self._inestimable)) & (not self._unbounded(curve))
            lines[-1][:, curve.columns] = curve.contrasts * ~dropped
        return Hypothesis(sparse.csr_array(np.vstack(lines)), np.zeros(sum(map(len, lines))))

    def _cautions(self) -> list[str]:
        notes = []
        for curve in self._curves(None):
            reasons = (self._withheld.get(column, "dropped") for column in curve.columns.tolist())
            notes += [
                f"{curve.name}: {reason}" for reason in dict.fromkeys(reasons) if not reason.startswith("dropped")
            ]
        return notes + super()._cautions()

    def _figure(self, kind: str) -> Figure:
        if kind == "coefficients":
            return super()._figure(kind)
        groups = self.effects().partition_by("term", "input", as_dict=True).items()
        panels = [(str(term), str(name), own.select("x", *_LIMITS).to_numpy().T) for (term, name), own in groups]
        return plots.curves(self._account.title, "effect on the linear predictor", panels)

    def _more_tables(self) -> dict[str, pl.DataFrame]:
        return {"smooths": self.smooths(), "effects": self.effects()}

    def _printout(self, exp: bool = False) -> Printout:
        plain = super()._printout(exp)
        return replace(plain, footing=[*map(_in_words, self.smooths().iter_rows()), *plain.footing])


def _in_words(smooth: Sequence[object]) -> str:
    name, edf, p_value = smooth
    tested = f", p {numbers.p_value(p_value)}" if isinstance(p_value, float) else ""
    return f"{name}: {edf:.1f} effective degrees of freedom{tested}"


@dataclass(frozen=True, eq=False, repr=False)
class LocalFit(Fit):
    """A local regression. Its table has the curve at each of its points."""

    _PLOTS = ("effects",)

    def effects(self, *, confidence: float | None = None) -> pl.DataFrame:
        """The curve, with its pointwise band."""
        table = self.table(confidence=confidence).select("estimate", "std_error", "lower", "upper")
        name = self._coefficients.terms[0]
        return pl.DataFrame({"term": name, "input": name, "x": self._detail.points}).hstack(table)

    def _shown(self, exp: bool = False) -> pl.DataFrame:
        table = self.table(exp)
        return table[np.unique(np.linspace(0, table.height - 1, _PRINTED_POINTS).round().astype(int))]

    def _figure(self, kind: str) -> Figure:
        panel = ("", self._coefficients.terms[0], self.effects().select("x", *_LIMITS).to_numpy().T)
        return plots.curves(self._account.title, "mean outcome", [panel], (self._detail.centres, self._working[1:]))

    def _more_tables(self) -> dict[str, pl.DataFrame]:
        return {"effects": self.effects()}
