"""From predictions to an `Evaluation`, for `evaluate` and for the test part of `compare`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, counted
from steelyard.contracts.plan import together
from steelyard.contracts.source import POSITION, Source, Table
from steelyard.contracts.workspace import LEAST_MEMORY
from steelyard.design.dropping import with_filtered
from steelyard.design.expression import Expression
from steelyard.design.profile import Profile
from steelyard.design.rows import Roles
from steelyard.engine.driver import Driver
from steelyard.models.target import Target
from steelyard.procedures.scoring import ranking
from steelyard.procedures.scoring.bins import Bins
from steelyard.procedures.scoring.columns import BLOCK, Derivation, prefixes
from steelyard.procedures.scoring.drift import drift
from steelyard.procedures.scoring.judging import Judge
from steelyard.procedures.scoring.ledger import submit
from steelyard.procedures.scoring.predicting import Forecaster
from steelyard.procedures.scoring.scored import WEIGHT, Scored
from steelyard.procedures.scoring.scores import NAMED, PUBLIC, RANKING, Score, main_score, parse_score, usual_scores
from steelyard.procedures.scoring.units import FEW_TIMES, Places
from steelyard.results.evaluation import Evaluation
from steelyard.results.tables import marks_table, p_values
from steelyard.sources.opened import Opened
from steelyard.summaries.sample import sample_rows
from steelyard.verbs.estimate import estimate

DRIFT_ROWS = 50_000
_FUNCTION_ROWS, _LEDGER_ROWS, _QUERY_K = 200_000, 1_000_000, 10
_SORTING = ("auc", "average_precision")
_PLOTS = {"event": ("calibration", "roc", "lift", "residuals"), "number": ("calibration", "residuals", "lift")}

Scores = Mapping[str | int, Any] | None
"""By name; or by place, for those that are to name themselves."""


def named_scores(given: Any) -> Scores:
    if given is None or (isinstance(given, Mapping) and given and all(isinstance(name, str) for name in given)):
        return given
    several = isinstance(given, list | tuple) and any(
        isinstance(one, str) or callable(one) or np.ndim(one) == 2 for one in given
    )
    return dict(enumerate(given if several else [given]))


def score_columns(scores: Scores, source: Source) -> tuple[str, ...]:
    """The data's own, that statistics name."""
    texts = (text for text in (scores or {}).values() if isinstance(text, str) and "(" in text)
    parsed = (Expression.parse(text, {*source.columns, *PUBLIC}, source.label) for text in texts)
    return tuple(name for expression in parsed for name in expression.columns if name not in PUBLIC)


@dataclass(frozen=True, eq=False)
class Assessment:
    title: str
    source: Source
    roles: Roles
    confidence: float
    seed: int
    driver: Driver
    fallback: Floats | None = None
    """The constant for a row without a prediction, which is otherwise dropped."""

    def _read(self, table: Table, target: Target, forecaster: Forecaster, scores: Scores, drifts: Sequence[str]) -> Any:
        kept, workspace = score_columns(scores, self.source), self.driver.workspace
        # Half of what may be kept is left for `estimate`.
        workspace.charge(workspace.spare // 2)
        plans = [Scored.read(table, target, forecaster, kept, self.roles, self.fallback, workspace)]
        return self.driver.run(together([*plans, *([sample_rows(table, drifts, DRIFT_ROWS)] if drifts else [])]))

    def _parsed(self, scores: Scores, scored: Scored) -> list[Score]:
        found = []
        for name, given in (scores or {}).items():
            score = parse_score(given, scored.target, self.source.columns, self.source.label, scored.fractions)
            found.append(replace(score, name=name) if isinstance(name, str) else score)
        if len({score.name for score in found}) < len(found):
            raise SteelyardError("Two scores have one name. Give score= a dict, with a name for each.")
        return found

    def _result(self, table: Table, scored: Scored, notes: list[str], **parts: Any) -> Evaluation:
        if scored.filled:
            notes = [f"{counted(scored.filled, 'row')} had no prediction, and got the baseline's.", *notes]
        if scored.target.kind == "event" and scored.target.outcome.levels:
            notes = [scored.target.event_note, *notes]
        read = sum(table.part_rows)
        return Evaluation(
            self.title,
            _rows=(scored.rows, read),
            _dropped=with_filtered(scored.dropped, read, scored.rows),
            _cautions=notes,
            _inputs=self.source.paths,
            _options={role: one.text for role, one in self.roles.items() if role not in ("cluster", "time")},
            **parts,
        )

    def of(
        self,
        table: Table,
        target: Target,
        forecaster: Forecaster,
        scores: Scores,
        k: int | None = None,
        profile: Profile | None = None,
    ) -> Evaluation:
        drifts = [name for name in forecaster.columns if profile and name in profile.columns]
        scored, *sampled = self._read(table, target, forecaster, scores, drifts)
        target, query, grouped = scored.target, self.roles.get("query"), "by" in self.roles
        if scores is None:
            usual = (name for name in usual_scores(target, scored.fractions) if not (name in RANKING and grouped))
            scores = dict(enumerate([*usual, *["ndcg"] * bool(query)]))
        ranked = [one for one in scores.values() if isinstance(one, str) and one in RANKING[0 if query else 1 :]]
        if ranked and (not query or target.kind == "classes"):
            raise SteelyardError(f"{ranked[0]} needs query=, and an outcome that is a number or an event.")
        parsed = self._parsed(
            {n: one for n, one in scores.items() if not (isinstance(one, str) and one in ranked)}, scored
        )
        if (at_k := any(score.at_k for score in parsed)) and grouped:
            raise SteelyardError("For precision_at_k within groups, give query= in place of by=.")
        plans = [Derivation.learned(scored, self.roles, at_k, k, self.seed), Bins.of(scored)]
        derivation, bins = self.driver.run(together(plans))
        tables, notes = [], [FEW_TIMES] * ("time" in self.roles and not derivation.blocked)
        # Sorting takes several passes, in which the other scores' columns need not be computed.
        for sorts in (False, True):
            statistics = [s for s in parsed if s.statistic and (s.name in _SORTING and not grouped) == sorts]
            tables += [self._of_statistics(statistics, derivation)] if statistics else []
        notes += [f"precision_at_k is of the {derivation.k:,} highest predictions, and any that tie."] * at_k
        if functions := [score for score in parsed if score.function]:
            tables.append(self._of_functions(functions, scored, notes))
        if ranked and query:
            tables.append(self._of_queries(ranked, scored, query, k or _QUERY_K, notes))
        own, differences = (pl.concat(part) for part in zip(*tables, strict=True))
        if len(tables) > 1:
            order = pl.col("term").cast(pl.Enum([*(score.name for score in parsed), *ranked]))
            own, differences = own.sort(order), differences.sort(order)
        plots = (
            _PLOTS.get(target.kind, ("calibration",))
            if target.calibrated
            else ("roc", "lift") * (target.kind == "event" and not target.decided)
        )
        unfit = {
            "roc": scored.fractions,
            "calibration": target.quantile is not None,
            "lift": not (bins.sums[2] >= 0).all() or not bins.sums[2].any(),
        }
        cluster = self.roles.get("cluster", query)
        unit = f", clustered by {cluster.text}" if cluster else ""
        unit = f", clustered by stretches of {self.roles['time'].text}" if derivation.blocked else unit
        return self._result(
            table,
            scored,
            notes,
            _inference=f"{self.confidence * 100:g}% intervals{unit}; the baseline is the best constant for these rows",
            _scores=own.with_columns(differences["p_value"]),
            _differences=differences,
            _bins=bins,
            _plots=tuple(kind for kind in plots if not unfit.get(kind)),
            _drift=drift(profile, sampled[0][0]) if profile and sampled else None,
        )

    def _estimate(self, texts: dict[str, str], table: Table, **roles: Any) -> pl.DataFrame:
        # Its cache comes on top of the predictions that are kept.
        source, share = Opened(table, self.source.label), max(self.driver.workspace.memory_limit * 3 // 4, LEAST_MEMORY)
        return estimate(texts, source, confidence=self.confidence, seed=self.seed, memory_limit=share, **roles).table()

    def _of_statistics(self, scores: list[Score], derivation: Derivation) -> tuple[pl.DataFrame, pl.DataFrame]:
        texts, chances = {}, {}
        for score in scores:
            mine, constant = map(score.text, prefixes(score))
            texts[score.name], chance = mine, derivation.chance(score)
            if chance is None:
                texts[f"{score.name} "] = f"({mine}) - ({constant})"
            else:
                chances[score.name] = chance
        roles = {"cluster" if role == "query" else role: one.text for role, one in self.roles.items()}
        if roles.pop("time", None) and derivation.blocked:
            roles["cluster"] = BLOCK
        # The losses of chances are bounded, so their tails cannot be too heavy for a mean.
        bounded = derivation.scored.target.kind != "number" and all(score.name in NAMED for score in scores)
        found = self._estimate(texts, derivation.table(scores), diagnostic=not bounded, **roles)
        own = found.filter(pl.col("term").is_in([score.name for score in scores]))
        return own, _differences(own, found, chances, self.confidence)

    def _of_queries(
        self, names: list[str], scored: Scored, query: Expression, k: int, notes: list[str]
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        queries = self.driver.run(ranking.rank_queries(scored, query, k, self.driver.workspace))
        notes.append(f"{' and '.join(names)}: means over {sum(queries.part_rows):,} independent queries, with k = {k}.")
        return self.of_means(names, queries)

    def of_means(self, names: list[str], table: Table) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Of columns of scores, each with its baseline's beside it; and of their differences."""
        texts = {name: f"mean({name})" for name in names} | {f"{n} ": f"mean({n} - `baseline {n}`)" for n in names}
        found = self._estimate(texts, table)
        return (own := found.filter(pl.col("term").is_in(names))), _differences(own, found, {}, self.confidence)

    def _judge(self, score: Score, scored: Scored, most: int, notes: list[str]) -> tuple[Judge, Floats]:
        if unmet := self.roles.keys() & {"by", "frequency_weights"}:
            raise SteelyardError(f"{min(unmet)}= cannot be used with a ledger, or with a score that is a function.")
        places = self.driver.run(Places.learned(scored.table, scored.structure.roles, self.seed))
        frame, rows = self.driver.run(sample_rows(scored.table, (*scored.table.schema, POSITION), most))
        buckets, remarks = places.buckets(places(frame))
        remarks += [f"{score.name} is from a random {frame.height:,} of the rows."] * (rows > 1.1 * frame.height)
        notes += [remark for remark in remarks if remark not in notes]
        outcomes, weights = scored.outcomes(frame), frame.get_column(WEIGHT).to_numpy(writable=True)
        weighted = weights if (weights != 1).any() else None
        return Judge(score, scored.target, frame, outcomes.y, outcomes.baseline, weighted, buckets), outcomes.lines

    def _of_functions(self, scores: list[Score], scored: Scored, notes: list[str]) -> tuple[pl.DataFrame, pl.DataFrame]:
        judge, lines = self._judge(scores[0], scored, _FUNCTION_ROWS, notes)
        marks = np.array([[replace(judge, score=score)(own) for own in (lines, judge.baseline)] for score in scores])
        table = partial(marks_table, [score.name for score in scores], confidence=self.confidence)
        return table(marks[:, 0]), table(marks[:, 0] - marks[:, 1]).with_columns(baseline=marks[:, 1, 0])

    def on_ledger(
        self, table: Table, target: Target, forecaster: Forecaster, scores: Scores, path: str | os.PathLike[str]
    ) -> Evaluation:
        # Every submission must be scored on the same rows, so one without a prediction stays, and gets the baseline's.
        blind = replace(self, fallback=np.full(target.family.outputs, np.nan))
        (scored,), notes = blind._read(table, target, forecaster, scores, ()), list[str]()
        (score,) = self._parsed(scores or {0: main_score(scored.target, scored.fractions)}, scored)
        judge, lines = self._judge(score, scored, _LEDGER_ROWS, notes)
        standing = submit(path, judge, lines, self.title.removeprefix("Evaluation of ")[:200], self.source.paths)
        count, confidence = len(standing.entries), 1 - (1 - self.confidence) / len(standing.entries)
        best = max(at for at, entry in enumerate(standing.entries, 1) if entry["improved"])
        notes.append(
            f"Submission {count:,} is the best so far."
            if best == count
            else f"Submission {count:,} did not clearly beat submission {best:,}, whose score this is."
        )
        return self._result(
            table,
            scored,
            notes,
            _inference=f"{self.confidence * 100:g}% interval, widened for {counted(count, 'submission')} to the ledger",
            _scores=marks_table([score.name], standing.marks[None], confidence).with_columns(
                p_value=pl.lit(None, pl.Float64)
            ),
            _differences=None,
            _entries=standing.entries,
        )


def _differences(own: pl.DataFrame, found: pl.DataFrame, chances: dict[str, float], confidence: float) -> pl.DataFrame:
    """In the order of `own`. A score whose chance value is known is just shifted by it."""
    groups, shift = (
        own.columns[: own.columns.index("term")],
        pl.col("term").replace_strict(chances, default=None, return_dtype=pl.Float64),
    )
    shifted = own.filter(shift.is_not_null()).with_columns(pl.col("estimate", "lower", "upper") - shift)
    gaps, lower, upper = (shifted[name].to_numpy() for name in ("estimate", "lower", "upper"))
    shifted = shifted.with_columns(
        p_value=pl.Series(p_values(gaps, lower, upper, np.array(np.inf), 0.0, confidence), nan_to_null=True)
    )
    paired = found.filter(~pl.col("term").is_in(own["term"].implode())).with_columns(pl.col("term").str.head(-1))
    keys = own.select(*groups, "term", baseline="estimate")
    joined = keys.join(pl.concat([shifted, paired]), [*groups, "term"], "left", maintain_order="left")
    return joined.select(*own.columns, baseline=pl.col("baseline") - pl.col("estimate"))
