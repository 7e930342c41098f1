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
from steelyard.models.learners.learner import Learner
from steelyard.procedures.explaining.insight import Insight, find_insight
from steelyard.procedures.explaining.leaks import LEAK
from steelyard.procedures.racing.candidates import Candidate, recipe_of
from steelyard.procedures.racing.entries import Entry
from steelyard.procedures.racing.race import CLOSING, Racing
from steelyard.procedures.racing.training import Trainer, within
from steelyard.procedures.scoring.predicting import Forecaster

_FOLD = "__steelyard_fold__"
_MOST_SHUFFLED, _PROFILE_ROWS = 50, 50_000
_EXPLAINING = 0.4 * CLOSING
# Up to so many times the rows, boosting is told its number of trees, and so need hold none out.
_NEAR, _MORE_TREES = 2.0, 0.3


def _members(entry: Entry) -> list[tuple[Entry, float]]:
    return entry.members or [(entry, 1.0)]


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

    training = held.training[names].gather_every(-(-held.training.height // _PROFILE_ROWS))
    leaks = {name: strengths[name] for name in names if strengths.get(name, 0) >= LEAK}
    profile = Profile.of(training, prose.union(*(one.prose for one in forecasters)))
    seconds, notes = _EXPLAINING * racing.goals.seconds, ["It is from the validation rows, before the refit."]
    found = find_insight(predict, frame, trainer.judge, profile, shuffled, seconds, leaks=leaks, notes=notes)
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
        if isinstance(model, Learner) and model.name == "boosting" and ratio < _NEAR and model.subsets == 1:
            trees = np.mean([fit.statistics["trees"] or 1 for fit in entry.fits]) * ratio**_MORE_TREES
            candidate = replace(
                candidate, model=replace(model, options={"num_iterations": round(trees), **model.options})
            )
        try:
            return within(seconds, self.resources, partial(trainer.fit, candidate, self.table, seconds)), []
        except (TimeoutError, SteelyardError) as error:
            cause = f"failed ({error})" if str(error) else "ran out of time"
            return entry.fits[-1], [f"The refit of {entry.name} {cause}, so this is its fit from the race."]


def plan_refit(racing: Racing, entry: Entry, seconds: float, resources: Resources) -> list[_Job]:
    """The jobs hold only the rows that they need, so that the others can be let go."""
    held, members, jobs = racing.trainer.held, [member for member, _ in _members(entry)], []
    needs = [racing.refit_seconds(member) + 1e-3 for member in members]
    for member, need in zip(members, needs, strict=True):
        own, rows = seconds * need / sum(needs), float(held.rows)
        if own < need:
            rows = held.size * member.affordable_share(own * len(held.folds), racing.whole)
        table = held.everything(rows, recipe_of(member.candidate, racing.trainer.roles).columns)
        if table is None:
            if own < need:
                rows = held.size * member.affordable_share((own - 2 * racing.reading) * len(held.folds), racing.whole)
            table = held.division.parts.only(held.division.table, False, rows / held.rows if rows < held.rows else 1.0)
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
    target, weights = trainer.judge.target, {member.name: weight for member, weight in entry.members}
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
    held, trainer = racing.trainer.held, racing.trainer
    rows = min(held.rows, held.training.height) if held.height < held.rows else held.rows
    table = held.everything(rows * (1 if rows == held.rows else 0.9), recipe_of(candidate, trainer.roles).columns)
    assert table
    return trainer.fit(candidate, table, math.inf, trainer.resources)
