"""What `score=` may be: a name, a statistic, a cost matrix or a function."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, first_line, listed, quoted, suggestion
from steelyard.design import syntax
from steelyard.design.expression import Expression
from steelyard.design.spelling import spelled
from steelyard.models.target import Target

PUBLIC = ("outcome", "prediction", "probability", "baseline")
"""What a statistic may name, besides the data's columns."""
DERIVED = (*PUBLIC, "_deviance", "_correct", "_cost", "_hit")
SHARES = ("auc", "accuracy", "average_precision", "f1")
"""The named scores that lie between 0 and 1."""
RANKING = ("precision_at_k", "ndcg")


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Some rows' outcomes and predictions, as `Target` has them."""

    target: Target
    y: Floats
    lines: Floats
    baseline: Floats
    """The lines of a constant."""

    def of_baseline(self) -> Outcomes:
        return replace(self, lines=self.baseline)

    def column(self, name: str, costs: Floats | None = None) -> pl.Series:
        target, y, lines = self.target, self.y, self.lines
        if name == "_deviance":
            return pl.Series(target.deviance(y, lines))
        if name == "_cost":
            assert costs is not None
            # Each row gets the label whose expected cost is least.
            decisions = (costs.T @ target.chances(lines)).argmin(0)
            return pl.Series(np.vstack([costs, costs.max(0)])[y.astype(np.int64), decisions])
        if name == "_correct":
            return pl.Series((lines[0] > 0.5 if target.kind == "event" else lines.argmax(0)) == y)
        if name == "probability":
            return pl.Series((target.chances(lines) * target.chances(target.perfect(y))).sum(0))
        if target.kind == "classes":
            return target.labelled(
                y if name == "outcome" else (self.baseline if name == "baseline" else lines).argmax(0)
            )
        return pl.Series({"outcome": y, "prediction": lines[0], "baseline": self.baseline[0]}[name])


@dataclass(frozen=True, eq=False)
class Score:
    """A statistic of the derived columns and the data's, or else a function."""

    name: str
    statistic: Expression | None = None
    function: Callable[..., Any] | None = None
    costs: Floats | None = None
    """By actual label and then by decision."""
    chance: float | None = None
    """What any constant scores, if that is known."""

    @property
    def columns(self) -> list[str]:
        """Of the data."""
        return [name for name in self.statistic.columns if name not in DERIVED] if self.statistic else []

    @property
    def at_k(self) -> bool:
        """Whether it rests on which rows have the highest predictions."""
        return self.statistic is not None and "_hit" in self.statistic.columns

    def text(self, prefix: str) -> str:
        """With the derived columns under other names."""
        assert self.statistic
        return spelled(self.statistic.tree, {name: prefix + name for name in DERIVED})

    @cached_property
    def _parameters(self) -> list[str]:
        assert self.function
        try:
            return list(inspect.signature(self.function).parameters)
        except ValueError:
            return []

    def call(self, rows: Outcomes, weights: Floats | None) -> float:
        """As `estimate` calls a function if its second parameter is `weights`; otherwise as scikit-learn does."""
        assert self.function
        outcome = rows.column("outcome")
        try:
            if self._parameters[1:2] == ["weights"]:
                frame = pl.DataFrame({name: rows.column(name) for name in PUBLIC[: 2 + (rows.target.kind != "number")]})
                return float(self.function(frame, np.ones(len(rows.y)) if weights is None else weights))
            predictions = rows.lines.T.copy() if rows.target.kind == "classes" else rows.lines[0].copy()
            more = {} if weights is None else {"sample_weight": weights}
            return float(self.function(outcome.to_numpy(writable=True), predictions, **more))
        except Exception as error:
            raise SteelyardError(
                f"The score {self.name} raised {type(error).__name__}: {first_line(error)}. It must take (outcome, "
                "prediction), and sample_weight= if there are weights, or else (frame, weights); and give a number."
            ) from error


_SQUARES = "mean((outcome - prediction) ** 2)"
NAMED: dict[str, tuple[str, tuple[str, ...], float | None]] = {
    "auc": ("auc(outcome, prediction)", ("event", "ranks"), 0.5),
    "log_loss": ("mean(_deviance) / 2", ("event", "classes"), None),
    "brier": (_SQUARES, ("event",), None),
    "accuracy": ("proportion(_correct)", ("event", "classes", "labels", "decisions"), None),
    "average_precision": ("average_precision(outcome, prediction)", ("event", "ranks"), None),
    "f1": ("f1(outcome, prediction > 0.5)", ("event", "decisions"), None),
    "precision_at_k": ("proportion(_hit)", ("event", "ranks"), None),
    "rmse": ("rmse(outcome, prediction)", ("number", "event"), None),
    "mae": ("mean(abs(outcome - prediction))", ("number",), None),
    "r_squared": (f"1 - {_SQUARES} / mean((outcome - baseline) ** 2)", ("number",), 0.0),
    "deviance": ("mean(_deviance)", ("number", "event", "classes"), None),
    "pinball": ("mean(_deviance)", ("quantile",), None),
    "share_below": ("proportion(outcome <= prediction)", ("quantile",), None),
}
_ALIASES = {"roc_auc": "auc", "logloss": "log_loss", "r2": "r_squared"}
_KINDS = {"ranks": "an event, from predictions that are not chances", "labels": "classes, without their chances"}


def _kind(target: Target, fractions: bool) -> str:
    if target.quantile is not None:
        return "quantile"
    if target.decided:
        return "decisions" if target.kind == "event" else "labels"
    if fractions and target.kind == "event":
        return "number"
    return target.kind if target.calibrated else {"event": "ranks", "classes": "labels"}.get(target.kind, target.kind)


def usual_scores(target: Target, fractions: bool = False) -> list[str]:
    return [name for name, (_, kinds, _) in NAMED.items() if _kind(target, fractions) in kinds]


def main_score(target: Target, fractions: bool = False) -> str:
    """One that only the true mean or chances can make best, where there is such."""
    usual = usual_scores(target, fractions)
    preferred = ("log_loss", "rmse" if target.family.name == "gaussian" else "deviance", "pinball", "auc", "accuracy")
    return next(name for name in preferred if name in usual)


def parse_score(given: Any, target: Target, columns: Sequence[str], label: str, fractions: bool = False) -> Score:
    """`fractions` says whether an event's outcomes include proportions."""
    if callable(given):
        return Score(getattr(given, "__name__", "score").replace("<lambda>", "score"), function=given)
    if not isinstance(given, str):
        return Score("cost", Expression.parse("mean(_cost)", DERIVED), costs=_costs(given, target))
    name, usual = _ALIASES.get(given.lower(), given.lower()), usual_scores(target, fractions)
    if name in usual:
        return Score(name, Expression.parse(NAMED[name][0], DERIVED), chance=NAMED[name][2])
    if name in NAMED:
        kind = _kind(target, fractions)
        raise SteelyardError(
            f"{name} cannot score {_KINDS.get(kind, 'this kind of outcome')}. Use {listed(usual, 12)}."
        )
    if "(" not in given:
        raise SteelyardError(f"There is no score {quoted(given)}. {suggestion(given, usual)}")
    own = PUBLIC if target.kind != "number" else tuple(name for name in PUBLIC if name != "probability")
    statistic = Expression(given, syntax.parse(given, dict.fromkeys([*columns, *own]), label))
    if not {"prediction", "probability"} & set(statistic.columns):
        raise SteelyardError(
            f"The score {quoted(given)} must use `prediction`, as in 'median(abs(outcome - prediction))'."
        )
    return Score(given, statistic)


def _costs(given: Any, target: Target) -> Floats:
    labels = [str(label).lower() for label in target.labels]
    if target.kind == "number" or not target.calibrated:
        raise SteelyardError(
            "A cost matrix needs labels and their chances. Give a score's name, a statistic or a function."
        )
    try:
        if not isinstance(given, Mapping):
            costs = np.array(given, float)
        else:
            places = {name: at for at, name in enumerate(labels)} | ({} if target.outcome.levels else {"0": 0, "1": 1})
            costs = np.zeros((len(labels),) * 2)
            for (actual, decided), cost in given.items():
                costs[places[str(actual).lower()], places[str(decided).lower()]] = cost
    except TypeError, ValueError, KeyError:
        costs = np.array(math.nan)
    if costs.shape != (len(labels),) * 2 or not np.isfinite(costs).all():
        raise SteelyardError(
            f"A cost matrix has a row for each actual label and a column for each decision, in the order "
            f"{listed(map(quoted, target.labels))}; or it is a dict from (actual, decided) to a cost."
        )
    return costs
