"""Every kind of predictor and of detail, by the name under which it is saved; and the class of result for each."""

from typing import Any

from steelyard.models.classes.predictor import ClassPredictor
from steelyard.models.glm.predictor import GLMPredictor
from steelyard.models.penalised.path import Path
from steelyard.models.smooth.additive import Curves
from steelyard.models.smooth.loess import LocalPredictor, Points
from steelyard.results.fit import Fit
from steelyard.results.penalised import PenalisedFit
from steelyard.results.smooth import LocalFit, SmoothFit

PREDICTORS: dict[str, Any] = {kind.kind: kind for kind in (GLMPredictor, LocalPredictor, ClassPredictor)}
RESULTS: dict[Any, type[Fit]] = {Path: PenalisedFit, Curves: SmoothFit, Points: LocalFit}


def result_class(detail: object) -> type[Fit]:
    return RESULTS.get(type(detail), Fit)
