"""Every kind of predictor, by the name under which it is saved."""

from typing import Any

from steelyard.models.contract import Predictor
lazy from steelyard.models.blend import Blend
lazy from steelyard.models.classes.predictor import ClassPredictor
lazy from steelyard.models.denoising.relaxation import NoPredictor
lazy from steelyard.models.glm.predictor import GLMPredictor
lazy from steelyard.models.learners.predictor import LearnedPredictor
lazy from steelyard.models.matrices.predictor import MatrixPredictor
lazy from steelyard.models.smooth.loess import LocalPredictor


def predictor_from_record(kind: str, record: dict[str, Any]) -> Predictor:
    kinds: tuple[Any, ...] = (
        GLMPredictor,
        ClassPredictor,
        LocalPredictor,
        LearnedPredictor,
        Blend,
        MatrixPredictor,
        NoPredictor,
    )
    return {one.kind: one for one in kinds}[kind].from_record(record)
