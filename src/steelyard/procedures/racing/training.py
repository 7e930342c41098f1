"""Fitting one candidate and scoring it, within the time that it is given."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, fields, replace

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.contracts.source import Table
from steelyard.contracts.workspace import LEAST_MEMORY
from steelyard.design.rows import Roles
from steelyard.engine.driver import driving
from steelyard.engine.resources import Resources
from steelyard.engine.threads import Stop
from steelyard.models.contract import Fitted, Recipe
from steelyard.models.learners.learner import LearnerRecipe
from steelyard.procedures.inference import Inference
from steelyard.procedures.racing.candidates import Candidate, recipe_of
from steelyard.procedures.racing.holding import Held
from steelyard.procedures.scoring.judging import Judge
from steelyard.procedures.scoring.predicting import Forecaster

# Boosting ends by itself after this share of its time. Its trees must still be kept and used.
_TREES_SHARE = 0.8
_GRACE_SECONDS = 0.05


def within[T](seconds: float, resources: Resources, work: Callable[[Resources], T]) -> T:
    """Raises TimeoutError on time. Work that cannot be stopped, as scikit-learn's cannot, is left to end unheeded."""
    if math.isinf(seconds):
        return work(resources)
    stop, outcome = Stop(), Future[T]()

    def run() -> None:
        try:
            outcome.set_result(work(replace(resources, stop=stop)))
        except BaseException as error:
            outcome.set_exception(TimeoutError() if isinstance(error, CancelledError) else error)

    thread = threading.Thread(target=run, name="steelyard-candidate", daemon=True)
    thread.start()
    try:
        return outcome.result(max(seconds, 0))
    finally:
        stop.set()
        thread.join(_GRACE_SECONDS)


@dataclass(frozen=True, eq=False)
class Trial:
    """One candidate, on one size of sample."""

    share: float
    marks: Floats
    seconds: float
    predicting: float
    """The part of those seconds that went on the validation rows."""
    unpredicted: int


@dataclass(frozen=True, eq=False)
class Trainer:
    held: Held
    judge: Judge
    constant: Floats
    """The baseline's lines for an exposure of one."""
    roles: Roles
    resources: Resources
    seed: int

    def fit(self, recipe: Recipe, table: Table, seconds: float, resources: Resources) -> Fitted:
        if isinstance(recipe, LearnerRecipe) and recipe.model.boosts and seconds < math.inf:
            allowed = min(recipe.model.seconds or math.inf, max(_TREES_SHARE * seconds, 1e-3))
            recipe = replace(recipe, model=replace(recipe.model, seconds=allowed))
        if not isinstance(recipe, LearnerRecipe) and isinstance(resources.memory_limit, int):
            # The learners' libraries stay in memory, and our own models lose nothing but a cache by making room.
            resources = replace(resources, memory_limit=max(resources.memory_limit * 3 // 4, LEAST_MEMORY))
        with driving(resources) as driver:
            fitted = driver.run(recipe.plan(table, Inference(silent=True), driver.workspace, self.seed))
        # A solution can revisit its rows, and so would keep them alive.
        return Fitted(**{one.name: getattr(fitted, one.name) for one in fields(Fitted)})

    def predict(
        self, fits: list[Fitted], frame: pl.DataFrame, folds: np.ndarray | None, resources: Resources
    ) -> Floats:
        """Each row by its own fold's fit."""
        schema, target = self.held.division.table.schema, self.judge.target
        lines = np.empty((target.family.outputs, frame.height))
        for fold, fit in enumerate(fits):
            forecaster = Forecaster.of(fit.predictor)
            rows = frame[list(forecaster.columns) or frame.columns[:1]]
            own = slice(None) if folds is None else folds == fold
            if (rows := rows if folds is None else rows.filter(folds == fold)).height:
                lines[:, own] = forecaster.in_memory(rows, schema, target, resources)
        return lines

    @property
    def folds(self) -> np.ndarray | None:
        """Of each validation row."""
        return np.argmax(np.array([own for _, own in self.held.folds]), 0) if self.held.crossed else None

    def trial(self, candidate: Candidate, share: float, seconds: float) -> tuple[Trial, list[Fitted], Floats]:
        """Also the fit of each fold, and their lines for the validation rows."""
        held, started = self.held, time.monotonic()

        def work(resources: Resources) -> tuple[list[Fitted], Floats, float]:
            recipe, fits = recipe_of(candidate, self.roles), []
            for fold in range(len(held.folds)):
                left = (seconds - (time.monotonic() - started)) / (len(held.folds) - fold)
                fits.append(self.fit(recipe, held.sample(fold, share, recipe.columns), left, resources))
            fitted = time.monotonic()
            return fits, self.predict(fits, held.validation, self.folds, resources), time.monotonic() - fitted

        fits, lines, predicting = within(seconds, self.resources, work)
        marks, unpredicted = self.judge(lines), int((~np.isfinite(lines).all(0)).sum())
        return Trial(share, marks, time.monotonic() - started, predicting, unpredicted), fits, lines
