"""After the choice: explaining the winner on the validation rows, and fitting it to all but the test part."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.source import Table
from steelyard.design.profile import Profile
from steelyard.engine.resources import Resources
from steelyard.models.blend import Blend
from steelyard.models.classes.predictor import ClassPredictor
from steelyard.models.contract import Fitted, named_values
from steelyard.models.learners.boosting import DEFAULTS
from steelyard.models.learners.learner import Learner
from steelyard.procedures.explaining.insight import Insight, find_insight
from steelyard.procedures.explaining.leaks import LEAK
from steelyard.procedures.racing.candidates import Candidate, recipe_of
from steelyard.procedures.racing.entries import Entry
from steelyard.procedures.racing.race import CLOSING, Racing
from steelyard.procedures.racing.training import Trainer, within
from steelyard.procedures.scoring.predicting import Forecaster

_FOLD = "__steelyard_fold__"
_MOST_SHUFFLED, _PROFILE_ROWS, _PROFILE_VALUES = 50, 50_000, 2_000_000
_EXPLAINING = 0.4 * CLOSING
# Up to so many times the rows, boosting is told its number of trees, and so need hold none out. Beyond
# that it gets larger trees. Either grows as this power of the rows.
_NEAR, _GROWING = 2.0, 0.3


def _members(entry: Entry) -> list[tuple[Entry, float]]:
    """From the lightest, so that whatever time the others leave goes to the weightiest."""
    return sorted(entry.members, key=lambda member: member[1]) or [(entry, 1.0)]


def explain(racing: Racing, entry: Entry, strengths: dict[str, float], prose: set[str]) -> Insight:
    """The refit will have trained on the validation rows, so this is of the fits from the race."""
    trainer, held, members = racing.trainer, racing.trainer.held, _members(entry)
    forecasters = [Forecaster.of(fit.predictor) for member, _ in members for fit in member.fits]
    names = list(dict.fromkeys(name for one in forecasters for name in one.columns))
    shuffled, folds = sorted(names, key=lambda name: -strengths.get(name, 1))[:_MOST_SHUFFLED], trainer.folds
    frame = pl.DataFrame(
        [
            *map(held.validation.get_column, names),
            pl.Series(_FOLD, np.zeros(held.validation.height) if folds is None else folds),
        ]
    )

    def predict(rows: pl.DataFrame) -> Floats:
        own = None if folds is None else rows.get_column(_FOLD).to_numpy()
        lines = np.array([trainer.predict(member.fits, rows, own, trainer.resources) for member, _ in members])
        return Blend.mean(lines, np.array([weight for _, weight in members]))

    every = -(-held.training.height // min(_PROFILE_ROWS, max(_PROFILE_VALUES // max(len(names), 1), 2000)))
    training = pl.DataFrame([held.training.get_column(name).gather_every(every) for name in names])
    leaks = {name: strengths[name] for name in names if strengths.get(name, 0) >= LEAK}
    profile = Profile.of(training, prose.union(*(one.prose for one in forecasters)))
    seconds, notes = _EXPLAINING * racing.goals.seconds, ["It is from the validation rows, before the refit."]
    found = find_insight(predict, frame, trainer.judge, profile, shuffled, leaks, notes, seconds)
    if len(found.columns) < len(names):
        notes.append(f"Only {len(found.columns):,} of {len(names):,} columns were shuffled. explain(data) does all.")
    return found


@dataclass(frozen=True, eq=False)
class _Job:
    entry: Entry
    rows: float
    seconds: float
    table: Table
    resources: Resources

    def run(self, trainer: Trainer, size: float, seconds: float) -> tuple[Fitted, list[str]]:
        entry, candidate = self.entry, self.entry.candidate
        ratio, model = self.rows / (entry.trials[-1].share * size), candidate.model
        if ratio < 1.05:
            return entry.fits[-1], [f"There was no time to refit {entry.name}, so it has not seen the validation rows."]
        if isinstance(model, Learner) and model.name == "boosting" and model.subsets == 1:
            options = dict(model.options)
            if ratio < _NEAR:
                trees = np.mean([fit.statistics["trees"] or 1 for fit in entry.fits]) * ratio**_GROWING
                options.setdefault("num_iterations", round(trees))
            elif candidate.tunable:
                options["num_leaves"] = round((DEFAULTS | options)["num_leaves"] * ratio**_GROWING)
            candidate = replace(candidate, model=replace(model, options=options))
        try:
            return within(
                seconds, self.resources, partial(trainer.fit, recipe_of(candidate, trainer.roles), self.table, seconds)
            ), []
        except (TimeoutError, SteelyardError) as error:
            cause = f"failed ({error})" if str(error) else "ran out of time"
            return entry.fits[-1], [f"The refit of {entry.name} {cause}, so this is its fit from the race."]


def plan_refit(racing: Racing, entry: Entry, seconds: float, memory_limit: int) -> list[_Job]:
    """The jobs hold only the rows that they need, so that the others can be let go."""
    held, jobs = racing.trainer.held, []
    for member, weight in _members(entry):
        need, own, resources = racing.refit_seconds(member), seconds * weight, racing.trainer.resources
        columns = recipe_of(member.candidate, racing.trainer.roles).columns
        # From memory, and from the source.
        at_hand, further = (
            held.size * member.affordable_share(left * len(held.folds), racing.whole) if own < need else held.rows
            for left in (own, own - 2 * racing.reading)
        )
        rows = held.at_hand(at_hand)
        table = held.everything(rows, columns)
        if further > rows * (1.5 if own < need else 1):
            rows, resources = further, replace(resources, memory_limit=memory_limit)
            table = held.division.parts.only(held.division.table, False, rows / held.rows)
        jobs.append(_Job(member, rows, own, table, resources))
    return jobs


def refit(trainer: Trainer, entry: Entry, jobs: list[_Job], size: float, seconds: float) -> tuple[Fitted, list[str]]:
    """Time that one member leaves over goes to the next."""
    deadline, fits, notes = time.monotonic() + seconds, [], []
    for at, job in enumerate(jobs):
        later = sum(other.seconds for other in jobs[at + 1 :]) if math.isfinite(seconds) else 0
        fit, remarks = job.run(trainer, size, deadline - time.monotonic() - later)
        fits.append(_with_chances(fit))
        notes += remarks
    if not entry.members:
        return fits[0], notes
    target, weights = trainer.judge.target, {member.name: weight for member, weight in _members(entry)}
    stack = Fitted(
        title=f"Stack ({target.family.name}): {target.outcome.name}",
        predictor=Blend(target, [fit.predictor for fit in fits], np.array(list(weights.values()))),
        **named_values(weights),
        statistics={},
        rows_used=max(fit.rows_used for fit in fits),
        dropped={},
        notes=["Each estimate is a member's weight."],
    )
    return stack, notes


def _with_chances(fit: Fitted) -> Fitted:
    """Whichever model wins, its prediction of an event is a chance."""
    own = fit.predictor
    binary = isinstance(own, ClassPredictor) and len(own.lines) == 2
    return replace(fit, predictor=replace(own, event=True)) if binary and isinstance(own, ClassPredictor) else fit


def constant(racing: Racing, candidate: Candidate) -> Fitted:
    """From the rows that are held, which are plenty for a mean."""
    held, trainer = racing.trainer.held, racing.trainer
    recipe = recipe_of(candidate, trainer.roles)
    table = held.everything(held.at_hand(held.rows), recipe.columns)
    return trainer.fit(recipe, table, math.inf, trainer.resources)
