"""Scores for each class, from which follow the likeliest and, for most models, the chances."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np
import polars as pl
from scipy import special

from steelyard.contracts.arrays import Floats
from steelyard.design import records
from steelyard.design.columns import Coefficients
from steelyard.design.variables import LEVEL_TYPES, Levels
from steelyard.kernels.matrix import Layout, Matrix
from steelyard.models.classes.stacking import Stack
from steelyard.models.contract import Forecast, Spread
from steelyard.models.glm.classes import Softmax
from steelyard.models.glm.scoring import Scorer
from steelyard.models.target import Target


@dataclass(frozen=True, eq=False)
class ClassPredictor(Scorer):
    classes: Levels
    lines: Floats
    """One a class."""
    calibrated: bool = True
    """Whether the scores are logarithms of chances, but for a constant."""
    bells: Floats | None = None
    """Means and standard deviations by class and dense column. Their normal densities are added to the scores."""
    event: bool = False
    """Whether, of two classes, it predicts just the chance of the second."""

    kind: ClassVar[str] = "classes"
    intervals: ClassVar[tuple[str, ...]] = ()

    @property
    def layout(self) -> Layout:
        return Stack(self.design.columns.layout, len(self.lines) - 1).layout

    @property
    def target(self) -> Target | None:
        return Target.of(self.outcome, Softmax(), {}, self.calibrated or self.event) if self.outcome else None

    @property
    def leanings(self) -> dict[str | None, Floats]:
        others = (self.lines.sum(0) - self.lines) / (len(self.lines) - 1)
        if self.bells is not None:
            # These lines are logarithms of chances, the first of them the class's own. The rest are pooled.
            priors, chances = np.exp(self.lines[:, :1]), np.exp(self.lines)
            others = np.log((1 - np.eye(len(priors))) @ (priors * chances) / (1 - priors))
        return dict(zip(map(str, self.classes.values), self.lines - others * self.calibrated, strict=True))

    def _forecast(
        self, x: Matrix, given: dict[str, Floats], forecast: Forecast, spread: Spread | None
    ) -> dict[str, Floats]:
        scores = np.array([x.times(line) for line in self.lines])
        if self.bells is not None:
            dense = x.dense.array()
            for score, means, deviations in zip(scores, *self.bells, strict=True):
                distances = (dense - means[:, None]) / deviations[:, None]
                score -= np.einsum("ji,ji->i", distances, distances) / 2 + np.log(deviations).sum()
        if self.event:
            return {"prediction": special.expit(scores[1] - scores[0])}
        name, lines = ("probability", special.softmax(scores, 0)) if self.calibrated else ("score", scores)
        by_class = {f"{name}[{label}]": line for label, line in zip(self.classes.values, lines, strict=True)}
        return {"prediction": np.where(np.isnan(lines.sum(0)), np.nan, scores.argmax(0)), **by_class}

    def _labelled(self, predictions: pl.DataFrame) -> pl.DataFrame:
        labels = pl.Series("prediction", self.classes.values, LEVEL_TYPES[self.classes.type])
        return (
            predictions
            if self.event
            else predictions.with_columns(labels.gather(predictions.to_series().cast(pl.UInt32)))
        )

    def to_record(self) -> dict[str, Any]:
        own = {"classes": asdict(self.classes), "lines": self.lines, "calibrated": self.calibrated, "bells": self.bells}
        return super().to_record() | own | {"event": self.event}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> ClassPredictor:
        common, classes = cls._restored(record), records.levels_from_record(record["classes"])
        layout, count, bells = common[0].columns.layout, len(classes.values), record["bells"]
        lines = records.array(record["lines"], (count, layout.width))
        bells = None if bells is None else records.array(bells, (2, count, layout.dense))
        return cls(*common, classes, lines, bool(record["calibrated"]), bells, count == 2 and bool(record.get("event")))


def by_class(one: Coefficients, labels: tuple[object, ...], places: np.ndarray) -> Coefficients:
    """The same coefficients for each class, given where each class has each stored column."""
    names = [f"{label}: {name}" for label in labels for name in one.names]
    return Coefficients(names, one.terms * len(labels), places[:, one.columns].ravel(), one.references, one.empty)
