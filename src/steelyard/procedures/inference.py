"""The kinds of error bar, and the simple ones among them."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

from steelyard.contracts.plan import Plan, Summary
from steelyard.contracts.source import Table
from steelyard.design.rows import Roles
from steelyard.design.weights import weighted
from steelyard.kernels.matrix import Layout
from steelyard.models.contract import Curvature, Fitted, Scores, Solution
from steelyard.procedures.uncertainty import Uncertainty, from_replicas, plain
from steelyard.solvers.inverse import Sandwich
from steelyard.summaries.gram import Gram


class Inference:
    """No error bars. Subclasses override the steps that they need; see `Gatherer` for the first four."""

    numbers_rows = False
    negligible_leverage = math.inf
    _silent = False

    def __init__(self, silent: bool = False) -> None:
        """If `silent`, not even a model's own replicas give error bars."""
        self._silent = silent

    def survey(self, table: Table, roles: Roles) -> Plan[None]:
        yield from ()

    def tolerance(self, rows: float) -> float:
        return 1.0

    def summary(self, curvature: Curvature) -> Callable[[], Summary[Scores]] | None:
        return None

    def allowed_drift(self, leverage: float, gathered: Any = None) -> float:
        return math.inf

    def assess(self, fitted: Fitted) -> Plan[Uncertainty | None]:
        """The error bars, with whatever the model knows of them that its scores do not show."""
        doubts, uncertainty = fitted.doubts, None if self._silent else from_replicas(fitted)
        if isinstance(fitted, Solution) and (uncertainty := (yield from self.finish(fitted))):
            uncertainty = uncertainty if fitted.extra_meat is None else uncertainty.plus(fitted.extra_meat)
            if fitted.rows == fitted.rank and (fitted.dispersion is not None or fitted.gathered):
                reason = "there are as many coefficients as rows, so its error is unknown"
                doubts = dict.fromkeys(fitted.coefficients.columns.tolist(), reason)
        return uncertainty and replace(uncertainty, withheld={**uncertainty.withheld, **doubts})

    def finish(self, solution: Solution) -> Plan[Uncertainty | None]:
        yield from ()
        return self._conclude(solution)

    def _conclude(self, solution: Solution) -> Uncertainty | None:
        return None


class Classical(Inference):
    def _conclude(self, solution: Solution) -> Uncertainty:
        dispersion = 1.0 if solution.dispersion is None else solution.dispersion
        return plain(solution, "classical errors", Sandwich(solution.curvature.factors.inverse, None, dispersion))


class Meat:
    """The sum of the outer products of the rows' scores."""

    def __init__(self, layout: Layout) -> None:
        self.gram = Gram(layout)

    def update(self, scores: Scores) -> None:
        self.gram.update((scores.x, weighted(scores.score**2, scores.weights.frequency)))

    def merge(self, other: Self) -> None:
        self.gram.merge(other.gram)


class Robust(Inference):
    def summary(self, curvature: Curvature) -> Callable[[], Summary[Scores]]:
        return partial(Meat, curvature.factors.gram.layout)

    def _conclude(self, solution: Solution) -> Uncertainty:
        return hc1(solution, solution.gathered)


def hc1(solution: Solution, meat: Meat) -> Uncertainty:
    scale = solution.rows / max(solution.rows - solution.rank, 1)
    return plain(
        solution, "robust errors (HC1)", Sandwich(solution.curvature.factors.inverse, meat.gram.whole(), scale)
    )
