"""The end of `compare`: choose, explain, refit, and only then read the test part."""

import os
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from steelyard.contracts.errors import SteelyardError, listed
from steelyard.contracts.source import Source
from steelyard.design.rows import Roles
from steelyard.engine.driver import Driver
from steelyard.models.contract import Fitted
from steelyard.procedures.racing import closing
from steelyard.procedures.racing.candidates import BASELINE
from steelyard.procedures.racing.choice import Choice
from steelyard.procedures.racing.entries import Entry
from steelyard.procedures.racing.holding import Held
from steelyard.procedures.racing.ladder import Ladder
from steelyard.procedures.racing.race import CLOSING, Racing
from steelyard.procedures.scoring.predicting import Forecaster
from steelyard.procedures.scoring.scores import SHARES, usual_scores
from steelyard.procedures.stopping.reading import percent, spoken
from steelyard.results.evaluation import Evaluation
from steelyard.results.fit import Account, Fit
from steelyard.results.kinds import result_of
from steelyard.results.race import Race, advice, leaderboard, learning_curves
from steelyard.verbs.assessing import Assessment

_TESTING, _LEAST_TEST_ROWS, _MOST_TEST_ROWS = 0.6 * CLOSING, 5000, 400_000
# What scoring a test row costs, besides predicting it.
_ROW_SECONDS = 1.5e-6


@dataclass(frozen=True, eq=False)
class Finish:
    formula: str
    split: str
    source: Source
    roles: Roles
    confidence: float
    driver: Driver
    score: Any
    ledger: str | os.PathLike[str] | None
    whole: bool
    """Whether all the source was read, and not an excerpt."""

    def __call__(
        self, racing: Racing, ladder: Ladder, strengths: dict[str, float], stack: pl.DataFrame | None, notes: list[str]
    ) -> Race:
        held, judge, goals = racing.trainer.held, racing.trainer.judge, racing.goals
        if not racing.scored:
            raise SteelyardError(f"No candidate has a score. {listed(f'{e.name}: {e.ended}' for e in racing.entries)}")
        choice = Choice.among(racing.scored, racing.sign, self.confidence)
        entry, heading = choice.entry, self._heading(held, judge.score.name)
        table = leaderboard(choice, racing.entries, held.size, self.confidence)
        if judge.score.name in SHARES:
            table = table.with_columns(pl.col("lower", "upper").clip(0, 1))
        curves = learning_curves(racing.entries, held.size, racing.sign, self.confidence)
        if entry.name == BASELINE:
            entry.candidate = replace(ladder.enter(BASELINE, ladder.constant), rung=BASELINE)
            entry.fits = [closing.constant(racing, entry.candidate)] * len(held.folds)
        insight = closing.explain(racing, entry, strengths, ladder.prose)
        fitted, remarks = (entry.fits[0], []) if entry.name == BASELINE else self._refit(racing, entry)
        account = Account.of(fitted, {}, fitted.rows_used + sum(fitted.dropped.values()), self.confidence)
        best = replace(result_of(account, fitted, None, tuple(self.source.paths)), _insight=insight)
        held.release()
        test = self._test(racing, entry, best, remarks)
        first = test.table().row(0, named=True)
        remarks += [f"In the test, {first['term']}: {first['note']}"] * bool(first["note"])
        remarks += [
            f"In the test: {note}" for note in test._cautions if not note.startswith(("precision_at_k", "The event"))
        ]
        if not any(one.trials for one in racing.entries if one.name != BASELINE) and len(racing.entries) > 1:
            heading.append("No candidate but the baseline has a score. The notes say why.")
        shown = max(entry.members, key=lambda member: member[1])[0] if entry.members else entry
        remarks += advice(curves, shown.name, fitted.rows_used, held.rows)
        if (late := -goals.left) > max(0.1 * goals.seconds, 0.3):
            remarks.append(f"The time limit was too short for this data, and was overrun by {spoken(late)}.")
        model = {member.name: member.candidate.model for member, _ in entry.members} or entry.candidate.model
        return Race(
            *(best, entry.name, model, choice.expected_loss, test, judge.score.name, held.rows + held.test_rows),
            *(heading, table, curves, stack, notes + remarks, tuple(self.source.paths)),
            held.division.parts if self.whole else None,
        )

    def _heading(self, held: Held, score: str) -> list[str]:
        checked = f"{len(held.folds)} folds of them" if held.crossed else f"{held.validation.height:,} of them"
        lacking = f"; {held.unusable:,} lack the outcome, a weight or what the split goes by" * bool(held.unusable)
        return [
            f"Comparison: {' '.join(self.formula.split())}",
            f"Split {self.split}: {held.test_rows:,} rows to test, and {held.rows:,} to learn from{lacking}",
            f"{score} on {checked}, with {self.confidence * 100:g}% intervals",
        ]

    def _refit(self, racing: Racing, entry: Entry) -> tuple[Fitted, list[str]]:
        goals, trainer = racing.goals, racing.trainer
        seconds = goals.left - (_TESTING * goals.seconds + racing.reading if racing.timed else 0)
        jobs = closing.plan_refit(racing, entry, seconds, self.driver.workspace.memory_limit)
        trainer.held.release()
        return closing.refit(trainer, entry, jobs, trainer.held.size, seconds)

    def _test(self, racing: Racing, entry: Entry, best: Fit, notes: list[str]) -> Evaluation:
        held, judge, rows = racing.trainer.held, racing.trainer.judge, float(_MOST_TEST_ROWS)
        if racing.timed and self.ledger is None:
            # The refit may well have twice the trees.
            each = 2 * entry.trials[-1].predicting / held.validation.height + _ROW_SECONDS
            rows = min(max((racing.goals.left - racing.reading) / each, _LEAST_TEST_ROWS), rows)
        share = min(rows / held.test_rows, 1.0)
        notes += [f"The test is of a random {percent(share)} of the test part."] * (share < 1)
        roles = {role: one for role, one in self.roles.items() if role != "exposure"}
        constant = racing.trainer.constant
        title = f"Test of {entry.name}: {' '.join(self.formula.split())}"
        assessment = Assessment(title, self.source, roles, self.confidence, racing.trainer.seed, self.driver, constant)
        table, forecaster = held.division.parts.only(held.division.table, True, share), Forecaster.of(best._predictor)
        scores: dict[str | int, Any] = {0: judge.score.name if self.score is None else self.score}
        if self.ledger is not None:
            found = assessment.on_ledger(table, judge.target, forecaster, scores, self.ledger)
        else:
            usual = usual_scores(judge.target, bool((judge.y % 1).any()))
            scores |= {name: name for name in usual if name != judge.score.name}
            profile = best._insight.profile if best._insight else None
            found = assessment.of(table, judge.target, forecaster, scores, profile=profile)
        dropped = {cause: count for cause, count in found._dropped.items() if "where condition" not in cause}
        return replace(found, _dropped=dropped, _rows=(found.rows_used, found.rows_used + sum(dropped.values())))
