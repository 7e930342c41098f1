"""Every kind of detail, and the class of result for each."""

from collections.abc import Sequence
from typing import Any

from steelyard.models.contract import Fitted
from steelyard.models.denoising.relaxation import Relaxation
from steelyard.models.matrices.recipe import Search, Seen
from steelyard.models.penalised.path import Path
from steelyard.models.smooth.additive import Curves
from steelyard.models.smooth.loess import Points
from steelyard.models.updating.online import Progress
from steelyard.models.updating.squares import Squares
from steelyard.procedures.uncertainty import Uncertainty
from steelyard.results.completion import CompletionFit
from steelyard.results.denoising import DenoisedFit
from steelyard.results.fit import Account, Fit
from steelyard.results.online import OnlineFit
from steelyard.results.penalised import PenalisedFit
from steelyard.results.recommending import RecommenderFit
from steelyard.results.smooth import LocalFit, SmoothFit

RESULTS: dict[Any, type[Fit]] = {
    Path: PenalisedFit,
    Curves: SmoothFit,
    Points: LocalFit,
    Progress: OnlineFit,
    Squares: Fit,
    Search: CompletionFit,
    Seen: RecommenderFit,
    Relaxation: DenoisedFit,
}


def result_class(detail: object) -> type[Fit]:
    return RESULTS.get(type(detail), Fit)


def result_of(account: Account, fitted: Fitted, uncertainty: Uncertainty | None, inputs: Sequence[Any]) -> Fit:
    parts = (fitted.predictor, fitted.coefficients, fitted.estimates, fitted.basis, fitted.withheld)
    return result_class(fitted.detail)(account, *parts, uncertainty, fitted.detail, inputs)
