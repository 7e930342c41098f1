"""Statistical models with honest error bars, from data of any size."""

# Imports are lazy, so that `steelyard --help` loads none of the numerical stack.
from steelyard.contracts.version import __version__ as __version__
lazy from steelyard.contracts.errors import SteelyardError
lazy from steelyard.models.classes.generative import LDA, NaiveBayes
lazy from steelyard.models.denoising.model import Denoiser
lazy from steelyard.models.glm.model import GLM
lazy from steelyard.models.learners.learner import Learner
lazy from steelyard.models.matrices.model import Completion, Recommender
lazy from steelyard.models.penalised.conquer import SplitAndConquer
lazy from steelyard.models.penalised.lasso import Lasso
lazy from steelyard.models.penalised.stepwise import Stepwise
lazy from steelyard.models.penalised.svm import SVM
lazy from steelyard.models.robust.huber import Huber
lazy from steelyard.models.robust.quantile import Quantile
lazy from steelyard.models.smooth.loess import Loess
lazy from steelyard.models.updating.online import Online
lazy from steelyard.results.completion import CompletionFit
lazy from steelyard.results.denoising import DenoisedFit
lazy from steelyard.results.estimates import Estimates
lazy from steelyard.results.evaluation import Evaluation
lazy from steelyard.results.explanation import Explanation
lazy from steelyard.results.fit import Fit
lazy from steelyard.results.online import OnlineFit
lazy from steelyard.results.penalised import PenalisedFit
lazy from steelyard.results.race import Race
lazy from steelyard.results.recommending import RecommenderFit
lazy from steelyard.results.saving import load
lazy from steelyard.results.smooth import LocalFit, SmoothFit
lazy from steelyard.verbs.compare import compare
lazy from steelyard.verbs.estimate import estimate
lazy from steelyard.verbs.evaluate import evaluate
lazy from steelyard.verbs.fit import fit
lazy from steelyard.verbs.scan import scan
lazy from steelyard.verbs.simulate import simulate

__all__ = [
    "GLM",
    "LDA",
    "SVM",
    "Completion",
    "CompletionFit",
    "DenoisedFit",
    "Denoiser",
    "Estimates",
    "Evaluation",
    "Explanation",
    "Fit",
    "Huber",
    "Lasso",
    "Learner",
    "LocalFit",
    "Loess",
    "NaiveBayes",
    "Online",
    "OnlineFit",
    "PenalisedFit",
    "Quantile",
    "Race",
    "Recommender",
    "RecommenderFit",
    "SmoothFit",
    "SplitAndConquer",
    "SteelyardError",
    "Stepwise",
    "compare",
    "estimate",
    "evaluate",
    "fit",
    "load",
    "scan",
    "simulate",
]
