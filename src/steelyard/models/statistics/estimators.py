"""A scikit-learn estimator as a function of (frame, weights)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
lazy from sklearn.base import clone
lazy from sklearn.utils.validation import has_fit_parameter

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, quoted


def is_estimator(candidate: object) -> bool:
    return hasattr(candidate, "fit") and hasattr(candidate, "get_params")


@dataclass(frozen=True, eq=False)
class Refitting:
    """Fits a fresh copy, and gives its coefficients or else its feature importances."""

    estimator: Any
    features: Sequence[str]
    outcome: str
    seed: int

    def __post_init__(self) -> None:
        if isinstance(self.estimator, type):
            raise SteelyardError(f"Give an estimator, not its class: {self.name}().")
        if not has_fit_parameter(self.estimator, "sample_weight"):
            raise SteelyardError(
                f"{self.name}.fit takes no sample_weight, so it cannot be resampled as it is. Give a function of "
                "(frame, weights) that passes the weights on."
            )

    @property
    def name(self) -> str:
        return getattr(self.estimator, "__name__", type(self.estimator).__name__)

    def __call__(self, frame: pl.DataFrame, weights: Floats) -> dict[str, float]:
        columns = [frame.get_column(name) for name in self.features]
        if odd := [series for series in columns if not (series.dtype.is_numeric() or series.dtype == pl.Boolean)]:
            raise SteelyardError(
                f"{self.name} needs numbers, but {quoted(odd[0].name)} holds {odd[0].dtype}. Omit it from columns=."
            )
        model = clone(self.estimator)
        if getattr(model, "random_state", 0) is None:
            model.set_params(random_state=self.seed % 2**32)
        features = np.array([series.cast(pl.Float64).to_numpy() for series in columns]).T
        model.fit(features, frame.get_column(self.outcome).to_numpy(), sample_weight=weights)
        if not hasattr(model, "coef_"):
            if not hasattr(model, "feature_importances_"):
                raise SteelyardError(
                    f"{self.name} has neither coefficients nor feature importances. Give a function of "
                    "(frame, weights) that fits it and returns what you want to know, such as some predictions."
                )
            return dict(zip(self.features, model.feature_importances_, strict=True))
        lines, names = np.atleast_2d(model.coef_), list(self.features)
        if getattr(model, "fit_intercept", True) and hasattr(model, "intercept_"):
            lines, names = (
                np.column_stack([np.broadcast_to(model.intercept_, len(lines)), lines]),
                ["Intercept", *names],
            )
        classes = getattr(model, "classes_", ())
        labels = (
            [""]
            if len(lines) == 1
            else [f"[{c}]" for c in (classes if len(classes) == len(lines) else range(len(lines)))]
        )
        return {
            name + label: value
            for label, line in zip(labels, lines, strict=True)
            for name, value in zip(names, line, strict=True)
        }
