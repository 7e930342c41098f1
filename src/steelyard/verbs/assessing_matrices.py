"""`evaluate` for a completion: warm and cold rows apart, and a recommender's lists against popularity."""

from dataclasses import replace

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, counted, listed
from steelyard.contracts.plan import View, summarise
from steelyard.contracts.source import Table
from steelyard.design.dropping import no_usable_rows, with_filtered
from steelyard.design.profile import Profile
from steelyard.models.matrices.ranking import SCORES
from steelyard.models.target import Target
from steelyard.procedures.scoring.predicting import Forecaster
from steelyard.procedures.scoring.recommendations import rank_users
from steelyard.results.completion import CompletionFit
from steelyard.results.evaluation import Evaluation
from steelyard.results.recommending import MOST_RECOMMENDED, RecommenderFit
from steelyard.summaries.moments import Moments
from steelyard.verbs.assessing import Assessment, Scores

_K = 10


def _joined(first: Evaluation, scores: pl.DataFrame, differences: pl.DataFrame | None, notes: list[str]) -> Evaluation:
    assert first._differences is not None and differences is not None
    return replace(
        first,
        _scores=pl.concat([first._scores, scores]),
        _differences=pl.concat([first._differences, differences]),
        _cautions=first._cautions + notes,
    )


def assess_matrix(
    assessment: Assessment,
    fit: CompletionFit,
    table: Table,
    target: Target,
    scores: Scores,
    k: int | None,
    profile: Profile | None,
) -> Evaluation:
    own, roles, recommends = fit._predictor, assessment.roles, isinstance(fit, RecommenderFit)
    listing = recommends and "query" not in roles
    ranked = [one for one in (scores or {}).values() if listing and isinstance(one, str) and one in SCORES]
    others = scores and {name: one for name, one in scores.items() if not (isinstance(one, str) and one in ranked)}
    if scores is None and listing and (own.implicit or not roles):
        ranked = list(SCORES)
    if ranked and roles:
        raise SteelyardError(f"A recommender's lists are scored user by user, so {ranked[0]} takes no {min(roles)}=.")
    if listing and own.implicit and others:
        raise SteelyardError(f"Implicit feedback is scored by its lists: {listed(SCORES)}.")
    found = None
    if others or not (scores or (own.implicit and listing)):
        units = (
            {}
            if roles.keys() & {"cluster", "time", "query", "frequency_weights"}
            else {"cluster": own.ids[0].expression}
        )
        found = _of_values(replace(assessment, roles={**roles, **units}), fit, table, target, others, k, profile)
    if not ranked:
        assert found
        return found
    k, read = min(k or _K, MOST_RECOMMENDED), sum(table.part_rows)
    users, used, dropped = assessment.driver.run(
        rank_users(table, own, fit._detail.lists, target, k, assessment.driver.workspace)
    )
    if not used:
        if found and scores is None:
            return replace(
                found, _cautions=[*found._cautions, "No known user likes a new item here, so no list is scored."]
            )
        raise no_usable_rows(dropped, read)
    means, differences = assessment.of_means(ranked, users)
    means = means.with_columns(differences["p_value"])
    liked = "" if own.implicit else " An item counts if it is rated at or above the training mean."
    whom = counted(sum(users.part_rows), "known user")
    note = f"{listed(ranked)}: means over {whom}, with k = {k:,}; the baseline is the most popular items.{liked}"
    if found:
        return _joined(found, means, differences, [note])
    inference = f"{assessment.confidence * 100:g}% intervals over users"
    return Evaluation(
        assessment.title,
        inference,
        means,
        differences,
        (used, read),
        with_filtered(dropped, read, used),
        [note],
        assessment.source.paths,
    )


def _of_values(
    assessment: Assessment,
    fit: CompletionFit,
    table: Table,
    target: Target,
    scores: Scores,
    k: int | None,
    profile: Profile | None,
) -> Evaluation:
    own, forecaster = fit._predictor, Forecaster.of(fit._predictor)
    found, places = assessment.of(table, target, forecaster, scores, k, profile), own.places(table.schema)
    if assessment.roles.keys() & {"by", "query"}:
        return found

    def is_cold(frame: pl.DataFrame) -> pl.Series:
        return own.coldness(*(codes for codes, _ in places(frame))).is_not_null()

    parts = {
        "warm": table.where(lambda frame: ~is_cold(frame), own.inputs(), "warm"),
        "cold": table.where(is_cold, own.inputs(), "cold"),
    }
    read = target.reader(table.schema)

    def usable(frame: pl.DataFrame) -> tuple[Floats, Floats]:
        named = np.all([ids.is_not_null().to_numpy() for _, ids in places(frame)], 0)
        return np.zeros(frame.height), (named & np.isfinite(read(frame)[0])).astype(float)

    view = View(parts["cold"], tuple(dict.fromkeys([*own.inputs(), *target.columns])), usable)
    cold = assessment.driver.run(summarise(view, Moments, "Finding new ids")).weight
    if cold:
        note = (
            f"{counted(cold, 'row')} with a new {' or '.join(own.words)}, and so called cold, had no factors to go by."
        )
        found = replace(found, _cautions=[*found._cautions, note])
    for name, part in parts.items() if 0 < cold < found.rows_used else ():
        apart, named = assessment.of(part, target, forecaster, scores or {0: "rmse"}, k), pl.col("term") + f", {name}"
        assert apart._differences is not None
        found = _joined(found, apart._scores.with_columns(named), apart._differences.with_columns(named), [])
    return found
