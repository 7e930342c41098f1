"""From a search, through its passes, to a solution."""

from collections.abc import Callable
from typing import Any

import numpy as np

from steelyard.contracts.plan import Plan, Summary, summarise_as
from steelyard.design.basis import touched_by
from steelyard.design.rows import Encoder
from steelyard.models.contract import Curvature, Scores, Solution
from steelyard.models.glm.evaluation import scores_of
from steelyard.models.glm.families import Family, NegativeBinomial
from steelyard.models.glm.recipe import GLMRecipe
from steelyard.models.glm.refit import Refit
from steelyard.models.glm.search import SEPARATED, Search
from steelyard.models.glm.statistics import dispersions, fit_statistics
from steelyard.models.glm.steps import MOST_THETA, Iterate


def solved(recipe: GLMRecipe, search: Search, sample: Encoder | None) -> Plan[Solution]:
    final = yield from search.run(sample)
    null_deviance = yield from search.null.finish(search.encoder.view, final.state.family)
    return search.finished(recipe, _solution(recipe, search, final, null_deviance))


def _solution(recipe: GLMRecipe, search: Search, final: Iterate, null_deviance: float) -> Solution:
    encoder, census, state = search.encoder, search.census, final.moved(1.0)
    spent = search.freedom(final)
    rank = int(search.active.sum()) - final.factors.rank + spent
    dispersion, cautious = dispersions(final, census, spent, recipe.roles)

    def revisit(summary: Callable[[], Summary[Scores]], label: str) -> Plan[Any]:
        at = final.state
        return summarise_as(encoder.view, lambda rows: scores_of(rows, at.terms(rows)[1], at.family), summary, label)

    separated = np.flatnonzero(touched_by(search.basis, final.factors.null_space())).tolist()
    withheld = dict.fromkeys(separated, SEPARATED)
    return Solution(
        title=f"{state.family.title}: {recipe.shown}",
        predictor=recipe.predictor(encoder, state, census.occupied, cautious),
        coefficients=search.coefficients,
        estimates=state.coefficients,
        basis=search.basis,
        curvature=Curvature(final.factors, search.basis),
        withheld=withheld | search.left_out,
        rows=census.rows - final.evaluation.set_aside[0],
        rank=spent,
        dispersion=dispersion,
        cautious_dispersion=cautious,
        statistics=fit_statistics(final, census, rank, null_deviance, recipe.roles)
        | {"dispersion": 1.0 if dispersion is None else dispersion},
        rows_used=census.stored_rows,
        dropped=dict(census.dropped),
        gathered=final.evaluation.rider,
        revisit=revisit,
        refit=None if state.boundary else Refit(encoder, state, search.active, final.factors.inverse),
        notes=_notes(recipe, search, state.family),
    )


def _notes(recipe: GLMRecipe, search: Search, family: Family) -> list[str]:
    notes = recipe.notes(search.encoder, search.coefficients)
    if search.estimates_theta and isinstance(family, NegativeBinomial) and family.theta > 0.99 * MOST_THETA:
        notes.append("The counts vary no more than Poisson counts do, so theta is at its upper limit.")
    return notes
