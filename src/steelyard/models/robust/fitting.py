"""What Huber and quantile regression share: a start that no outlier sways, and the way to error bars."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.plan import Plan, Summary, summarise, summarise_as
from steelyard.contracts.source import Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.rows import Rows
from steelyard.kernels.hashing import stream
from steelyard.models.contract import Capabilities, Curvature, Gatherer, Scores, Solution, gather
from steelyard.models.glm.evaluation import State
from steelyard.models.glm.preparation import prepare
from steelyard.models.glm.recipe import GLMRecipe
from steelyard.models.glm.search import Search
from steelyard.models.robust.nearby import Chances, Held, Nearby
from steelyard.solvers.factorisation import Factorisation
from steelyard.solvers.interior import least_check_loss

CAPABILITIES = Capabilities(
    ("auto", "robust", "buckets", "none"), ("frequency_weights", "sampling_weights"), clusters=True
)
_LEAST_ROWS, _ROWS_A_COLUMN = 5000, 200
_MOST_VALUES = 10**7
_TIE, _ROUNDING = 1e-8, 1e-13
_MOST_STARTS = 8


@dataclass(eq=False)
class Fitting:
    """After the first pass, which is that of least squares, and settles which columns get a coefficient."""

    recipe: GLMRecipe
    search: Search
    gatherer: Gatherer
    squares: Factorisation
    coefficients: Floats
    seed: int
    rounding: float = 0.0

    @classmethod
    def begun(
        cls, recipe: GLMRecipe, table: Table, gatherer: Gatherer, workspace: Workspace, seed: int
    ) -> Plan[Fitting]:
        prepared = yield from prepare(recipe, table, gatherer, workspace)
        search = Search(replace(prepared, encoder=replace(prepared.encoder, numbered=True)), recipe.family, gatherer)
        point = yield from search.begin()
        return cls(recipe, search, gatherer, point.factors, np.zeros(len(point.step)), seed)

    def rows_held(self, share: float) -> int:
        layout = self.squares.gram.layout
        wanted = max(_LEAST_ROWS, _ROWS_A_COLUMN * self.squares.rank, 50 / min(share, 1 - share))
        return int(max(min(wanted, _MOST_VALUES / (layout.dense + 2 * len(layout.slots) + 20)), 20 * self.squares.rank))

    def nearby(self, share: float, chances: Chances, step: Floats) -> Plan[Nearby]:
        new = partial(Nearby, self.squares.gram.layout, self.coefficients, step, share, chances)
        return summarise(self.search.encoder.view, new, "Finding the rows near the fit")

    def tie(self, scale: float) -> float:
        """The gap below which a row is on the fit, but for rounding."""
        return _TIE * scale + self.rounding

    def start(self, share: float) -> Plan[tuple[Held, Chances, float]]:
        """Move to the quantile regression of a sample. Returns that sample, how it was drawn, and a typical gap."""
        rows = self.rows_held(share)
        by_leverage = np.inf if self.search.census.stored_rows <= 2 * rows else rows / self.squares.rank
        chances = Chances(stream(self.seed, "nearby"), self.squares.inverse.window, by_leverage)
        held = (yield from self.nearby(share, chances, 0 * self.coefficients)).held()
        scale = held.scale(0.0)
        self.rounding = _ROUNDING * scale
        for _ in range(_MOST_STARTS):
            if not scale:
                break
            step = least_check_loss(held.x, held.gaps, held.inflated, share, self.search.active, scale)
            if step is None:
                raise unconverged()
            self.coefficients, held = self.coefficients + step, held.moved(step)
            # A solution has the precision of its first gaps, so if they were far larger it is found again.
            before, scale = scale, held.scale(self.rounding)
            if scale > 1e-2 * before:
                break
        return held, replace(chances, by_leverage=by_leverage / 4), held.scale(self.tie(scale))

    def solution(
        self, title: str, factors: Factorisation, scores: Callable[[Rows], Scores], dispersion: float, **more: Any
    ) -> Plan[Solution]:
        """`dispersion` over the information is the variance where every row's noise is alike."""
        search, census = self.search, self.search.census
        curvature, state = Curvature(factors, search.basis), State(self.recipe.family, self.coefficients)

        def revisit(summary: Callable[[], Summary[Scores]], label: str) -> Plan[Any]:
            return summarise_as(search.encoder.view, scores, summary, label)

        return Solution(
            title=f"{title}: {self.recipe.shown}",
            predictor=self.recipe.predictor(search.encoder, state, census.occupied, np.nan),
            coefficients=search.coefficients,
            estimates=self.coefficients,
            basis=search.basis,
            curvature=curvature,
            withheld=search.left_out,
            rows=census.rows,
            rank=self.squares.rank,
            dispersion=dispersion,
            cautious_dispersion=dispersion,
            rows_used=census.stored_rows,
            dropped=dict(census.dropped),
            gathered=(yield from gather(self.gatherer, curvature, revisit)),
            revisit=revisit,
            refit=None,
            notes=self.recipe.notes(search.encoder, search.coefficients),
            **more,
        )


def unconverged() -> SteelyardError:
    return SteelyardError("The fit did not converge. Look for extreme values among the predictors and weights.")
