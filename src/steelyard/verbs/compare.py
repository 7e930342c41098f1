"""`sy.compare`."""

import ast
import math
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, quoted, require_whole
from steelyard.contracts.source import Intent, Source
from steelyard.design.folds import split_roles
from steelyard.design.formula import Formula, parse_formula
from steelyard.design.rows import Roles, columns_of, parse_roles, weigher
from steelyard.engine.driver import Driver, driving
from steelyard.engine.resources import Resources
from steelyard.models.contract import Model
from steelyard.models.glm.families import Family, Gaussian, NegativeBinomial
from steelyard.models.glm.model import GLM
from steelyard.models.glm.recipe import GLMRecipe
from steelyard.models.guessing import learn_target
from steelyard.models.statistics.estimators import is_estimator
from steelyard.procedures.explaining.leaks import LEAK, determinations, leak_notes
from steelyard.procedures.options import check_confidence
from steelyard.procedures.racing.candidates import STACK, Candidate, by_name, entered, recipe_of
from steelyard.procedures.racing.holding import Division, Held
from steelyard.procedures.racing.ladder import Ladder
from steelyard.procedures.racing.parts import Parts
from steelyard.procedures.racing.race import Racing
from steelyard.procedures.racing.reading import affordable
from steelyard.procedures.racing.stacking import add_stack
from steelyard.procedures.racing.training import Trainer
from steelyard.procedures.racing.tuning import tune
from steelyard.procedures.scoring.judging import Judge
from steelyard.procedures.scoring.ledger import read_ledger
from steelyard.procedures.scoring.scores import main_score, parse_score
from steelyard.procedures.stopping.goals import Goals
from steelyard.results.race import Race
from steelyard.verbs.assessing import score_columns
from steelyard.verbs.concluding import Finish
from steelyard.verbs.scan import scan

_SURVEY_VALUES, _LEAST_SURVEY, _MOST_SURVEY = 3_000_000, 2000, 100_000


def compare(
    formula: str,
    data: Any,
    *,
    models: Any = None,
    split: str = "random",
    score: Any = None,
    time_limit: str | float | None = None,
    where: str | None = None,
    family: str | None = None,
    exposure: str | None = None,
    power: float | None = None,
    sampling_weights: str | None = None,
    ledger: str | os.PathLike[str] | None = None,
    confidence: float = 0.95,
    seed: int = 0,
    memory_limit: str | int | None = None,
) -> Race:
    """Split the rows, race models from simple to complex, choose one, refit it, and test it once.

    Args:
        formula: The outcome and the columns to use, such as ``"churned ~ . - id"``.
        data: Anything that `sy.scan` takes or returns.
        models: A list or dict of names, formulas, models such as `sy.Lasso`, and scikit-learn estimators. By default
            "linear" (with prose, "naive-bayes"), "lasso", "additive", "boosting" and "stack". There are also
            "leaves", "tree", "forest", "neighbours", "kernel-svm" and "neural-network". A constant always runs.
        split: "random", "stratified", "group:COLUMN", or "time:COLUMN" to test on the latest rows.
        score: A name such as "auc", a statistic of `outcome` and `prediction`, a cost matrix or a function. By
            default the log loss, the root mean square error, or the family's deviance.
        time_limit: Such as "5min", for the whole call. Time that is left over goes on tuning.
        family, exposure, power: As for `sy.GLM`. By default text is classes, zeros and ones are an event, and any
            other number is Gaussian.
        ledger: A file that makes the test part a reusable holdout. Only the best score so far is told.

    >>> import steelyard as sy
    >>> sy.compare("y ~ .", sy.simulate("linear", rows=2000, columns=3), models=["linear", "additive"]).chosen
    'linear'
    """
    goals = Goals.checked(time_limit, None, "auto", None) or Goals(time.monotonic(), math.inf, None)
    confidence, seed = check_confidence(confidence), require_whole("seed", seed, 0, 2**64 - 1)
    source, named = scan(data, where=where), by_name(models)
    if ledger is not None:
        read_ledger(ledger, source.paths)
    given = {"exposure": exposure, "sampling_weights": sampling_weights}
    roles = parse_roles(given | split_roles(split, "stratified"), source)
    known = GLM(formula, family=family or "gaussian", power=power)._family() if family or power else None
    if exposure is not None and family is None:
        raise SteelyardError("exposure= needs a family with a log link, such as family='poisson'.")
    GLM(formula, family=family or "gaussian", exposure=exposure)
    if isinstance(known, NegativeBinomial):
        raise SteelyardError("Candidates must share one deviance, so use family='poisson' for counts.")
    call = _Call.checked(formula, source, roles, split, named, score)
    with driving(Resources(memory_limit)) as driver:
        read, notes = affordable(source, len(call.columns), goals, driver.workspace.memory_limit, seed)
        racing, ladder, strengths = call.set_up(read, known, goals, driver, seed)
        wanted = named or {name: name for name in ladder.usual}
        racing.run(call.candidates(wanted, ladder))
        tune(racing)
        stack = add_stack(racing) if any(isinstance(one, str) and one == STACK for one in wanted.values()) else None
        notes += leak_notes({name: value for name, value in strengths.items() if value >= LEAK}) + ladder.notes
        finish = Finish(formula, split, source, roles, confidence, driver, score, ledger, read is source)
        return finish(racing, ladder, strengths, stack, notes)


@dataclass(frozen=True)
class _Call:
    text: str
    formula: Formula
    source: Source
    roles: Roles
    split: str
    score: Any
    columns: list[str]
    inputs: list[str]
    """Those that some candidate predicts from."""
    intent: Intent

    @classmethod
    def checked(cls, text: str, source: Source, roles: Roles, split: str, named: Any, score: Any) -> _Call:
        """Every formula is read before any row is."""
        formula = parse_formula(text, source.columns, source.label, columns_of(roles.values()))
        if formula.outcome.learned_calls:
            raise SteelyardError(
                f"The outcome {quoted(formula.outcome.text)} would differ between samples. Leave it unscaled."
            )
        everything = GLMRecipe(text, formula, Gaussian("identity"), roles, GLM.capabilities)
        columns, intent = [*everything.columns, *score_columns({0: score}, source)], everything.intent
        inputs = list(columns_of(variable.expression for variable in formula.variables))
        if not inputs:
            raise SteelyardError(f"{quoted(text)} has no column to predict from. `.` leaves out the one of the split.")
        for name, model in (named or {}).items():
            if isinstance(model, Model) or (isinstance(model, str) and "~" in model):
                own = entered(
                    name,
                    GLM(model) if isinstance(model, str) else model,
                    source.columns,
                    columns_of(roles.values()),
                    {},
                )
                recipe = recipe_of(own, {})
                if ast.dump(recipe.outcome.tree) != ast.dump(formula.outcome.tree):
                    raise SteelyardError(
                        f"{name} predicts {quoted(recipe.outcome.text)}, not {quoted(formula.outcome.text)}."
                    )
                columns, intent = [*columns, *recipe.columns], intent | recipe.intent
                inputs += set(recipe.columns) - set(columns_of([recipe.outcome, *recipe.roles.values()]))
        return cls(
            text, formula, source, roles, split, score, list(dict.fromkeys(columns)), sorted(set(inputs)), intent
        )

    def set_up(
        self, read: Source, family: Family | None, goals: Goals, driver: Driver, seed: int
    ) -> tuple[Racing, Ladder, dict[str, float]]:
        workspace, roles, outcome = driver.workspace, self.roles, self.formula.outcome
        # What may be kept goes to the rows, to each fit and to borrowed libraries. So text is parsed to scratch.
        room = workspace.spare // 3
        workspace.charge(workspace.spare)
        table = read.open(self.columns, workspace, self.intent)
        parts = driver.run(Parts.learned(table, roles, outcome if self.split == "stratified" else None, seed))
        target = driver.run(learn_target(parts.only(table, test=False), outcome, family, roles))
        started, division = time.monotonic(), Division(table, parts, target, roles)
        held = driver.run(Held.read(division, self.columns, room, goals.seconds))
        reading, outcomes = time.monotonic() - started, target.reader(table.schema)
        judge, constant = self._judge(held)
        resources = Resources(workspace.memory_limit - min(int(held.training.estimated_size() * 4 / 3), 2 * room))
        racing = Racing(Trainer(held, judge, constant, roles, resources, seed), goals, reading, workspace.progress)
        most = np.clip(_SURVEY_VALUES // len(self.columns), _LEAST_SURVEY, _MOST_SURVEY)
        sample = held.training.gather_every(int(-(-held.training.height // most)))
        inner, hidden = "random" if self.split == "stratified" else self.split, columns_of(roles.values())
        strengths = determinations(sample[self.inputs], outcomes(sample)[0], target)
        ladder = Ladder(
            self.text,
            self.formula,
            target,
            sample,
            held.rows,
            table.schema,
            strengths,
            inner,
            roles,
            self.source.columns,
            hidden,
            goals.seconds,
        )
        return racing, ladder, {name: value for name, value in strengths.items() if name not in ladder.prose}

    def _judge(self, held: Held) -> tuple[Judge, Floats]:
        """Also the best constant for the training rows."""
        target, parts, schema = held.division.target, held.division.parts, held.division.table.schema
        read, weigh = target.reader(schema), weigher(self.roles, schema)
        (y, exposure), weights, trained = (
            read(held.validation),
            weigh(held.validation),
            (*read(held.training), weigh(held.training)),
        )
        constant = target.constant(*trained)
        baseline = constant[:, None] * exposure
        # Among random rows a fold's own constant differs only by noise, which is against the rows that it predicts.
        for own, tested in held.folds if held.crossed and parts.places.roles else ():
            baseline[:, tested] = target.constant(*(line[own] for line in trained))[:, None] * exposure[tested]
        fractions = bool((y % 1).any())
        given = main_score(target, fractions) if self.score is None else self.score
        score = parse_score(given, target, self.source.columns, self.source.label, fractions)
        buckets, _ = parts.places.buckets(parts(held.validation))
        own_weights = weights if "sampling_weights" in self.roles else None
        return Judge(score, target, held.validation, y, baseline, own_weights, buckets), constant

    def candidates(self, named: Mapping[str, Any], ladder: Ladder) -> list[Candidate]:
        found: list[Candidate] = []
        for name, one in named.items():
            if isinstance(one, str) and "~" not in one:
                found += ladder.candidates(name, one)
                continue
            try:
                model = (
                    GLM(one, **ladder.family)
                    if isinstance(one, str)
                    else ladder.learner(one)
                    if is_estimator(one)
                    else one
                )
                found.append(ladder.enter(name, model))
            except SteelyardError as error:
                found.append(Candidate(name, "linear", None, note=f"failed: {error}"))
        return found
