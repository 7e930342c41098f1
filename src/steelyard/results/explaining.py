"""A fit's `explain`, on rows that it is given."""

from typing import Any

import numpy as np

from steelyard.contracts.source import POSITION
from steelyard.design.dropping import no_usable_rows
from steelyard.design.filtered import Filtered
from steelyard.design.profile import Profile
from steelyard.design.rows import columns_of, parse_roles, weigher
from steelyard.design.syntax import require_columns
from steelyard.engine.driver import driving
from steelyard.engine.resources import Resources
from steelyard.models.contract import Predictor, target_of
from steelyard.procedures.explaining.insight import Insight, find_insight
from steelyard.procedures.explaining.leaks import LEAK, determinations
from steelyard.procedures.scoring.judging import Judge
from steelyard.procedures.scoring.predicting import Forecaster
from steelyard.procedures.scoring.scores import main_score, parse_score
from steelyard.procedures.scoring.units import Places, check_units
from steelyard.sources.opening import as_source
from steelyard.summaries.sample import sample_rows

_SAMPLE_ROWS = 50_000


def insight_on(
    predictor: Predictor, data: Any, where: str | None, score: Any, given: dict[str, str | None]
) -> tuple[Insight, list[str]]:
    """Also the files that were read."""
    source = as_source(data) if where is None else Filtered(as_source(data), where)
    target, forecaster, roles = target_of(predictor), Forecaster.of(predictor), check_units(parse_roles(given, source))
    named = (
        parse_score(score, target, source.columns, source.label).columns
        if isinstance(score, str) and "(" in score
        else []
    )
    names = tuple(dict.fromkeys([*target.columns, *forecaster.columns, *columns_of(roles.values()), *named]))
    require_columns(names, source.columns, source.label)
    with driving() as driver:
        table = source.open(names, driver.workspace, forecaster.intent | target.intent)
        places = driver.run(Places.learned(table, roles, 0))
        frame, _ = driver.run(sample_rows(table, (*names, POSITION), _SAMPLE_ROWS))
    read, weigh = target.reader(table.schema), weigher(roles, table.schema)
    frame = frame.filter(np.isfinite(read(frame)[0] + places(frame)) & (weigh(frame) > 0))
    if not frame.height:
        raise no_usable_rows({}, sum(table.part_rows))
    (y, exposure), weights, (buckets, notes) = read(frame), weigh(frame), places.buckets(places(frame))
    fractions = bool((y % 1).any())
    parsed = parse_score(
        main_score(target, fractions) if score is None else score, target, source.columns, source.label, fractions
    )
    baseline = target.constant(y, exposure, weights)[:, None] * exposure
    judge = Judge(parsed, target, frame, y, baseline, weights if np.ptp(weights) else None, buckets)
    inputs = frame[list(forecaster.columns)] if forecaster.columns else frame[[POSITION]]
    leaks = {
        name: value
        for name, value in determinations(inputs, y, target, (*forecaster.prose, POSITION)).items()
        if value >= LEAK
    }
    found = find_insight(
        lambda rows: forecaster.in_memory(rows, table.schema, target, Resources()),
        inputs,
        judge,
        Profile.of(inputs.drop(POSITION, strict=False), forecaster.prose),
        forecaster.columns,
        leaks=leaks,
        notes=notes,
    )
    return found, list(source.paths)
