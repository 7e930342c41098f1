"""Statistical models with honest error bars, from data of any size."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from steelyard.contracts.version import __version__ as __version__

if TYPE_CHECKING:
    from steelyard.contracts.errors import SteelyardError
    from steelyard.models.classes.generative import LDA, NaiveBayes
    from steelyard.models.glm.model import GLM
    from steelyard.models.penalised.conquer import SplitAndConquer
    from steelyard.models.penalised.lasso import Lasso
    from steelyard.models.penalised.stepwise import Stepwise
    from steelyard.models.penalised.svm import SVM
    from steelyard.models.robust.huber import Huber
    from steelyard.models.robust.quantile import Quantile
    from steelyard.models.smooth.loess import Loess
    from steelyard.models.updating.online import Online
    from steelyard.results.estimates import Estimates
    from steelyard.results.fit import Fit
    from steelyard.results.online import OnlineFit
    from steelyard.results.penalised import PenalisedFit
    from steelyard.results.saving import load
    from steelyard.results.smooth import LocalFit, SmoothFit
    from steelyard.verbs.estimate import estimate
    from steelyard.verbs.fit import fit
    from steelyard.verbs.scan import scan
    from steelyard.verbs.simulate import simulate

__all__ = [
    "GLM",
    "LDA",
    "SVM",
    "Estimates",
    "Fit",
    "Huber",
    "Lasso",
    "LocalFit",
    "Loess",
    "NaiveBayes",
    "Online",
    "OnlineFit",
    "PenalisedFit",
    "Quantile",
    "SmoothFit",
    "SplitAndConquer",
    "SteelyardError",
    "Stepwise",
    "estimate",
    "fit",
    "load",
    "scan",
    "simulate",
]

# Imported on first use, so that `steelyard --help` loads none of the numerical stack.
_HOMES = {
    "OnlineFit": "results.online",
    "Online": "models.updating.online",
    "SplitAndConquer": "models.penalised.conquer",
    "Stepwise": "models.penalised.stepwise",
    "SVM": "models.penalised.svm",
    "LDA": "models.classes.generative",
    "NaiveBayes": "models.classes.generative",
    "LocalFit": "results.smooth",
    "SmoothFit": "results.smooth",
    "Loess": "models.smooth.loess",
    "Quantile": "models.robust.quantile",
    "Huber": "models.robust.huber",
    "GLM": "models.glm.model",
    "Lasso": "models.penalised.lasso",
    "PenalisedFit": "results.penalised",
    "Estimates": "results.estimates",
    "estimate": "verbs.estimate",
    "Fit": "results.fit",
    "SteelyardError": "contracts.errors",
    "fit": "verbs.fit",
    "load": "results.saving",
    "scan": "verbs.scan",
    "simulate": "verbs.simulate",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'steelyard' has no attribute {name!r}")
    return getattr(import_module(f"steelyard.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
