"""`sy.evaluate`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from steelyard.contracts.errors import SteelyardError, require_whole
from steelyard.contracts.source import Intent, Schema, Source
from steelyard.design.expression import Expression
from steelyard.design.profile import Profile
from steelyard.design.rows import columns_of, parse_roles
from steelyard.design.syntax import require_columns
from steelyard.engine.driver import Driver, driving
from steelyard.engine.resources import Resources
from steelyard.models.contract import target_of
from steelyard.models.glm.model import GLM
from steelyard.models.guessing import learn_target
from steelyard.procedures.options import check_confidence
from steelyard.procedures.scoring.ledger import read_ledger
from steelyard.procedures.scoring.predicting import Forecaster
from steelyard.procedures.scoring.units import check_units
from steelyard.results.completion import CompletionFit
from steelyard.results.evaluation import Evaluation
from steelyard.results.fit import Fit
from steelyard.summaries.sample import sample_rows
from steelyard.verbs.assessing import DRIFT_ROWS, Assessment, named_scores, score_columns
from steelyard.verbs.assessing_matrices import assess_matrix
from steelyard.verbs.scan import scan


def evaluate(
    model: Fit | str | Mapping[Any, str],
    data: Any,
    *,
    outcome: str | None = None,
    family: str | None = None,
    score: Any = None,
    where: str | None = None,
    by: str | None = None,
    cluster: str | None = None,
    time: str | None = None,
    frequency_weights: str | None = None,
    sampling_weights: str | None = None,
    k: int | None = None,
    query: str | None = None,
    training: Any = None,
    ledger: str | os.PathLike[str] | None = None,
    confidence: float = 0.95,
    seed: int = 0,
    memory_limit: str | int | None = None,
) -> Evaluation:
    """Score predictions, with intervals and against a constant, on data of any size.

    Args:
        model: Any fit. Or a column or expression that holds predictions; or a dict from each label to its chances.
        data: Anything that `sy.scan` takes or returns. For an honest score, rows that no choice has seen.
        outcome: The column or expression to predict. A fit knows its own.
        family: For a column of predictions, whose deviance to use. By default it follows from the outcome.
        score: In place of the usual ones: a name, a statistic of `outcome` and `prediction`, a cost matrix or a
            function; or a list or dict of those.
        where, by, cluster, frequency_weights, sampling_weights: As for `sy.estimate`.
        time: A column that orders rows that depend on their neighbours. Twenty stretches of it count as clusters.
        k: For `precision_at_k` and `ndcg`. By default a tenth of the rows, or with `query` or a recommender ten.
        query: A column whose equal values mark the rows that are ranked against each other.
        training: The rows that the model was fitted to, for drift. A model from `sy.compare` needs none.
        ledger: A file that makes `data` a reusable holdout. Only the best score so far is told.

    >>> import steelyard as sy
    >>> rows = {"late": [0, 0, 1, 1] * 10, "chance": [0.1, 0.4, 0.35, 0.8] * 10}
    >>> sy.evaluate("chance", rows, outcome="late", score="auc").table()["estimate"].round(9).to_list()
    [0.75]
    """
    source = scan(data, where=where)
    given = {"cluster": cluster, "time": time, "by": by, "query": query}
    given |= {"frequency_weights": frequency_weights, "sampling_weights": sampling_weights}
    roles, scores = check_units(parse_roles(given, source)), named_scores(score)
    if "query" in roles and (clash := roles.keys() - {"query"}):
        raise SteelyardError(f"query= cannot be used with {min(clash)}=.")
    if (group := roles.get("by")) and group.bare_column == "baseline":
        raise SteelyardError("The result has a column 'baseline' of its own. Write by='I(baseline)'.")
    if ledger is not None and (by or query or training is not None or len(scores or ()) > 1):
        raise SteelyardError("A ledger tells one score and nothing else. Leave out by=, query=, training= and others.")
    if ledger is not None:
        read_ledger(ledger, source.paths)
    k = None if k is None else require_whole("k", k, 1, 10**12)
    expression = parse_roles({"outcome": outcome}, source).get("outcome")
    forecaster, title = _forecaster(model, source, expression, family)
    target = target_of(model._predictor, expression) if isinstance(model, Fit) else None
    named = columns_of(roles.values()) + score_columns(scores, source)
    names = list(
        dict.fromkeys(
            [
                *(target.columns if target else columns_of([expression] if expression else [])),
                *forecaster.columns,
                *named,
            ]
        )
    )
    require_columns(names, source.columns, source.label)
    with driving(Resources(memory_limit)) as driver:
        intent = forecaster.intent | target.intent if target else forecaster.intent
        table = source.open(names, driver.workspace, intent | _labels(roles))
        if target is None:
            assert expression
            labelled = "multinomial" if isinstance(model, Mapping) else None
            known = GLM("", family=name)._family() if (name := family or labelled) else None
            target = driver.run(learn_target(table, expression, known, {}))
            decided = isinstance(model, str) and (target.kind == "classes" or _is_label(model, source, table.schema))
            target = replace(target, calibrated=False, decided=True) if decided and target.kind != "number" else target
        profile = model._insight.profile if isinstance(model, Fit) and model._insight else None
        if training is not None:
            profile = _profile(scan(training), forecaster, driver)
        assessment = Assessment(
            title, source, roles, check_confidence(confidence), require_whole("seed", seed, 0, 2**64 - 1), driver
        )
        if ledger is not None:
            return assessment.on_ledger(table, target, forecaster, scores, ledger)
        if isinstance(model, CompletionFit):
            return assess_matrix(assessment, model, table, target, scores, k, profile)
        return assessment.of(table, target, forecaster, scores, k=k, profile=profile)


def _labels(roles: Mapping[str, Expression]) -> Intent:
    return Intent(
        labels=frozenset(filter(None, (roles[r].bare_column for r in ("by", "cluster", "query") if r in roles)))
    )


def _is_label(column: str, source: Source, schema: Schema) -> bool:
    return Expression.parse(column, source.columns, source.label).compile(schema).kind in ("text", "boolean")


def _forecaster(
    model: object, source: Source, outcome: Expression | None, family: str | None
) -> tuple[Forecaster, str]:
    if isinstance(model, Fit):
        if family is not None:
            raise SteelyardError("family= goes with a column of predictions. A fit has its own.")
        return Forecaster.of(model._predictor), f"Evaluation of {model._account.title}"
    given = {None: model} if isinstance(model, str) else model
    if not isinstance(given, Mapping) or not given or not all(isinstance(text, str) for text in given.values()):
        hint = " Give its .best." * hasattr(model, "best")
        raise SteelyardError(f"evaluate takes a fit or the name of a column first, not a {type(model).__name__}.{hint}")
    if outcome is None:
        raise SteelyardError("A column of predictions needs outcome=, the column that it predicts.")
    parsed = {label: Expression.parse(text, source.columns, source.label) for label, text in given.items()}
    return Forecaster.of_columns(parsed), f"Evaluation of {', '.join(given.values())} against {outcome.text}"


def _profile(training: Source, forecaster: Forecaster, driver: Driver) -> Profile | None:
    if not (names := tuple(forecaster.columns)):
        return None
    require_columns(names, training.columns, training.label)
    table = training.open(names, driver.workspace, forecaster.intent)
    return Profile.of(driver.run(sample_rows(table, names, DRIFT_ROWS))[0], forecaster.prose)
