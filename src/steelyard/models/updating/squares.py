"""Least squares with new rows. The earlier rows' sum of squares is a quadratic, which is added to every pass."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from steelyard.contracts.arrays import Floats, Indices
from steelyard.contracts.plan import Plan, summarise_as
from steelyard.contracts.source import Table
from steelyard.contracts.workspace import Workspace
from steelyard.design import records
from steelyard.design.columns import Coefficients
from steelyard.design.rows import Encoder
from steelyard.models.contract import Fitted, Gatherer, Solution
from steelyard.models.glm.census import Census
from steelyard.models.glm.evaluation import Evaluation
from steelyard.models.glm.predictor import GLMPredictor
from steelyard.models.glm.preparation import Prepared
from steelyard.models.glm.recipe import GLMRecipe
from steelyard.models.glm.search import Search
from steelyard.models.glm.solving import solved
from steelyard.models.updating.resumable import Origin, Resumable, spread_over
from steelyard.summaries.gram import Gram

MOST_KEPT = 4_000_000
_ROUNDING = 1e-10


@dataclass(frozen=True, eq=False)
class Squares(Resumable):
    gram: Gram
    census: Census
    deviance: float
    null_deviance: float
    null_intercept: float

    kind: ClassVar[str] = "squares"

    def resumed(
        self, recipe: GLMRecipe, predictor: GLMPredictor, table: Table, gatherer: Gatherer, workspace: Workspace
    ) -> Plan[tuple[Fitted, Indices]]:
        encoder, places = yield from self.origin.encoder(recipe, predictor, table)
        encoder = (yield from _with_any_freed(encoder)) if encoder.design.dependent else encoder
        layout = encoder.design.columns.layout
        search = _Continued(Prepared(encoder, None, None), recipe.family, gatherer)
        search.earlier = replace(self, gram=self.gram.moved(layout, places), census=self.census.moved(layout, places))
        search.best = spread_over(predictor.state.coefficients, places, layout.width)
        search.null.intercept = self.null_intercept
        return (yield from solved(recipe, search, None)), places

    def to_record(self) -> dict[str, Any]:
        return {name: np.array(own) if isinstance(own, float) else own.to_record() for name, own in vars(self).items()}

    @classmethod
    def from_record(cls, record: dict[str, Any], predictor: GLMPredictor, coefficients: Coefficients) -> Squares:
        census = Census(predictor.layout, predictor.state.family).restored(record["census"])
        gram = records.gram_from_record(record["gram"], predictor.layout)
        numbers = (float(record[name]) for name in ("deviance", "null_deviance", "null_intercept"))
        return cls(Origin.from_record(record["origin"]), gram, census, *numbers)


def _with_any_freed(encoder: Encoder) -> Plan[Encoder]:
    """A column that others determined in the earlier rows, as a constant month is, may differ in these."""
    design = encoder.design
    assert design.triangle is not None
    freed = replace(encoder, design=replace(design, dependent=()))
    new = partial(Gram, design.columns.layout)
    squares = (
        yield from summarise_as(freed.view, lambda rows: (rows.x, rows.weight), new, "Checking columns")
    ).diagonal
    sizes = (np.triu(design.triangle, 1) ** 2).sum(0) + design.shifts[: len(design.triangle)] ** 2
    still = tuple(at for at in design.dependent if squares[at] <= _ROUNDING**2 * sizes[at] * squares[0])
    return replace(encoder, design=replace(design, dependent=still))


class Updatable(Search):
    """Least squares that keeps its sums, unless they are large."""

    def finished(self, recipe: GLMRecipe, solution: Solution) -> Solution:
        gram, known = solution.curvature.factors.gram, solution.statistics
        numbers = np.array([known["deviance"], known["null_deviance"], self.null.intercept], float).tolist()
        kept = Squares(Origin.of(recipe, self.encoder), gram, self.census, *numbers)
        return replace(solution, detail=kept) if gram.lower.size <= MOST_KEPT else solution


class _Continued(Updatable):
    earlier: Squares
    best: Floats
    """For the earlier rows."""

    def _needs_rotation(self, evaluation: Evaluation) -> bool:
        return False

    def _complete(self, evaluation: Evaluation) -> None:
        earlier, gap = self.earlier, self.best - evaluation.probe.state.coefficients
        pull = earlier.gram.times(gap)
        evaluation.deviance += earlier.deviance + float(gap @ pull)
        evaluation.gradient += pull
        if evaluation.gram:
            evaluation.gram.merge(earlier.gram)
        if evaluation.census:
            evaluation.census.merge(earlier.census)
        if evaluation.null:
            weight, short = earlier.census.weight, earlier.null_intercept - evaluation.null.intercept
            evaluation.null.sums += [earlier.null_deviance + weight * short**2, weight * short, weight]

    def finished(self, recipe: GLMRecipe, solution: Solution) -> Solution:
        """What the earlier rows' squared residuals have grown by is taken to be spread evenly over them."""
        gap, gram = self.best - solution.estimates, self.earlier.gram
        growth = float(gap @ gram.times(gap)) / self.earlier.census.rows
        return replace(super().finished(recipe, solution), extra_meat=gram.whole() * growth, refit=None)
