"""Reading a statistic: arithmetic of aggregates, each over row expressions."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, quoted, suggestion
from steelyard.contracts.source import Schema, Source
from steelyard.design import syntax
from steelyard.design.expression import Expression
from steelyard.design.functions import FUNCTIONS
from steelyard.design.program import Program
from steelyard.design.rows import columns_of
from steelyard.design.structure import Marker, Structure
from steelyard.models.statistics import ranks, sums
from steelyard.models.statistics.aggregate import Aggregate

MOST_AGGREGATES = 1000

AGGREGATES: dict[str, type[Aggregate]] = {
    "mean": sums.Mean,
    "sum": sums.Sum,
    "count": sums.Count,
    "proportion": sums.Proportion,
    "variance": sums.Variance,
    "sd": sums.StandardDeviation,
    "skewness": sums.Skewness,
    "kurtosis": sums.Kurtosis,
    "covariance": sums.Covariance,
    "correlation": sums.Correlation,
    "median": ranks.Quantile,
    "quantile": ranks.Quantile,
    "min": ranks.Quantile,
    "max": ranks.Quantile,
    "trimmed_mean": ranks.TrimmedMean,
    "auc": ranks.AreaUnderCurve,
    "average_precision": ranks.AveragePrecision,
    "log_loss": sums.LogLoss,
    "rmse": sums.RootMeanSquareError,
    "f1": sums.F1,
}
_FIXED_SHARES = {"median": 0.5, "min": 0.0, "max": 1.0}
_ALIASES = {"var": "variance", "std": "sd", "skew": "skewness", "cov": "covariance", "roc_auc": "auc"}
_ALIASES |= {"corr": "correlation", "cor": "correlation", "avg": "mean", "logloss": "log_loss"}


@dataclass(frozen=True)
class Argument:
    expression: Expression = field(compare=False)
    identity: str
    counted: bool
    """Whether only its presence matters, or for a condition its truth."""

    def compile(self, schema: Schema) -> pl.Expr:
        value = self.expression.compile(schema)
        if self.counted and value.kind != "boolean":
            return value.present().is_not_null().cast(pl.Float64)
        return value.as_number()

    def is_condition(self, schema: Schema) -> bool:
        return self.expression.compile(schema).kind == "boolean"


@dataclass(frozen=True, eq=False)
class Statistic:
    name: str
    aggregates: tuple[Aggregate, ...]
    arithmetic: Expression
    """In which each aggregate is a column, named by its place."""

    @cached_property
    def columns(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(column for aggregate in self.aggregates for column in aggregate.columns))

    @property
    def bare(self) -> Aggregate | None:
        return self.aggregates[0] if self.arithmetic.bare_column else None

    @cached_property
    def _program(self) -> Program:
        value = self.arithmetic.compile({str(place): pl.Float64() for place in range(len(self.aggregates))})
        if value.kind != "number":
            raise SteelyardError(f"{quoted(self.arithmetic.text)} is not a number. Compare rows inside the statistic.")
        return Program([value.expr], [self.arithmetic.text])

    def __call__(self, values: Sequence[Floats]) -> Floats:
        """From the aggregates' values, element by element."""
        if self.bare:
            return values[0]
        frame = pl.DataFrame({str(place): line.ravel() for place, line in enumerate(values)})
        return self._program(frame)[0].to_numpy().reshape(values[0].shape).copy()

    @cached_property
    def is_total(self) -> bool:
        """Whether it would change if every row came twice, as a sum would and a ratio of sums would not."""
        if not any(aggregate.is_total for aggregate in self.aggregates):
            return False
        trials = 0.3 + 0.4 * np.sin(1.0 + np.arange(len(self.aggregates))) ** 2
        once, twice = self([np.array([x, x * (1 + a.is_total)]) for a, x in zip(self.aggregates, trials, strict=True)])
        return not np.isclose(once, twice, 1e-9, 0)

    @cached_property
    def divisors(self) -> list[int]:
        """The places of aggregates that it divides by."""
        divisions = (n for n in ast.walk(self.arithmetic.tree) if isinstance(n, ast.BinOp) and type(n.op) is ast.Div)
        return sorted({int(name) for node in divisions for name in Expression("", node.right).columns})


@dataclass(frozen=True)
class Statistics:
    statistics: tuple[Statistic, ...]
    arguments: tuple[Argument, ...]
    """Shared between the statistics."""

    @classmethod
    def parse(cls, texts: Mapping[str, str], source: Source) -> Statistics:
        arguments: dict[Argument, int] = {}
        statistics = []
        for name, text in texts.items():
            reader = _Reader(text, arguments)
            tree = reader.visit(syntax.parse(text, source.columns, source.label))
            if not reader.aggregates:
                raise SteelyardError(f"{quoted(text)} has no statistic in it, such as mean(x).")
            statistics.append(Statistic(name, tuple(reader.aggregates), Expression(text, tree)))
            statistics[-1]([np.ones(1)] * len(reader.aggregates))
        if sum(len(statistic.aggregates) for statistic in statistics) > MOST_AGGREGATES:
            raise SteelyardError(f"One call may hold {MOST_AGGREGATES:,} aggregates, such as means. Split this one.")
        return cls(tuple(statistics), tuple(arguments))

    @property
    def columns(self) -> tuple[str, ...]:
        return columns_of(argument.expression for argument in self.arguments)

    @property
    def one_pass(self) -> bool:
        return all(aggregate.one_pass for statistic in self.statistics for aggregate in statistic.aggregates)

    @property
    def watched(self) -> list[Expression]:
        return [argument.expression for argument in self.arguments]

    def marker(self, structure: Structure, schema: Schema) -> Marker:
        values = [(argument.expression, argument.compile(schema)) for argument in self.arguments]
        return Marker(structure, schema, values, [statistic.columns for statistic in self.statistics])


def _aggregate_name(node: ast.AST) -> str | None:
    name = (syntax.function_name(node) or "").lower()
    return _ALIASES.get(name, name) if name in AGGREGATES or name in _ALIASES else None


class _Reader(ast.NodeTransformer):
    def __init__(self, text: str, arguments: dict[Argument, int]) -> None:
        self._text, self._arguments = text, arguments
        self.aggregates: dict[Aggregate, int] = {}

    def visit_Name(self, node: ast.Name) -> ast.expr:
        raise SteelyardError(
            f"In {quoted(self._text)}, the column {quoted(node.id)} must be inside a statistic, as in mean({node.id})."
        )

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if name := _aggregate_name(node):
            aggregate = self._aggregate(name, node)
            return ast.Name(str(self.aggregates.setdefault(aggregate, len(self.aggregates))))
        if (function := str(syntax.function_name(node))) not in FUNCTIONS:
            raise SteelyardError(f"There is no statistic {quoted(function)}. {suggestion(function, AGGREGATES)}")
        return ast.Call(node.func, [self.visit(argument) for argument in node.args], node.keywords)

    def _aggregate(self, name: str, call: ast.Call) -> Aggregate:
        kind, given, share = AGGREGATES[name], list(call.args), _FIXED_SHARES.get(name, np.nan)
        wanted = [*kind.arguments, *([kind.takes_share] if kind.takes_share and name not in _FIXED_SHARES else [])]
        if len(wanted) > len(kind.arguments):
            given += [option.value for option in call.keywords]
        elif call.keywords:
            raise SteelyardError(f"{name}() takes no named options. Weights are given to estimate, for all statistics.")
        if len(given) != len(wanted) and (given or name != "count"):
            raise SteelyardError(f"In {quoted(self._text)}, write {name}({', '.join(wanted)}).")
        if len(wanted) > len(kind.arguments):
            share = self._share(name, given.pop())
        for argument in given:
            if inner := next(filter(None, map(_aggregate_name, syntax.post_order(argument))), None):
                hint = f" For the {inner}imum of two values, write {inner}imum(a, b)." * (inner in ("min", "max"))
                raise SteelyardError(f"In {quoted(self._text)}, {inner}() cannot be inside {name}().{hint}")
        arguments = (Argument(Expression(ast.unparse(tree), tree), ast.dump(tree), name == "count") for tree in given)
        return kind(
            ast.unparse(call), tuple(self._arguments.setdefault(a, len(self._arguments)) for a in arguments), share
        )

    def _share(self, name: str, node: ast.expr) -> float:
        trimmed, share = name == "trimmed_mean", getattr(node, "value", None)
        if not isinstance(share, int | float) or not (0 <= share < 0.5 if trimmed else 0 <= share <= 1):
            span, example = ("at least 0 and below 0.5", 0.1) if trimmed else ("between 0 and 1", 0.95)
            raise SteelyardError(f"In {quoted(self._text)}, the share must be a number {span}, such as {example}.")
        return float(share)
