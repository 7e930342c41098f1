"""Learning what a formula needs from all the rows: levels, centres and knots."""

import ast
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.plan import Plan, View, summarise, together
from steelyard.contracts.source import Table
from steelyard.contracts.workspace import format_bytes
from steelyard.design import syntax
from steelyard.design.curves import Weighted
from steelyard.design.expression import Expression
from steelyard.design.formula import MOST_COEFFICIENTS
from steelyard.design.hashed import Hashed, Vocabulary
from steelyard.design.program import Program
from steelyard.design.smooths import Fourier
from steelyard.design.variables import LEVEL_TYPES, Levels, Variable, as_labels, in_level_order, level_type
from steelyard.design.weights import check_counts
from steelyard.sources.text_types import GAPS
from steelyard.summaries.distinct import Distinct
from steelyard.summaries.moments import Moments

# Text that was surely meant as a measurement or a date, and must not quietly become a factor.
_MEASUREMENT = r"^\s*[-+(]?\s*[$€£]?\s*\d+([., ']\d+)+\s*[$€£%)]?\s*$|^\s*[$€£]\s*\d+\s*$|^\s*-?\d+\s*[€%]\s*$"
_DATE = r"^\s*\d{1,4}[-/.](\d{1,2}|[A-Za-z]{3})[-/.]\d{1,4}\b|^\s*(\d\d? )?[A-Za-z]{3,9}\.? (\d\d?, )?\d{4}\b"
_FEW_LEVELS = 12


class Survey:
    """Each variable is learned from the rows that have it, as in R, and so costs a read of its columns only."""

    def __init__(self, table: Table, frequency: Expression | None) -> None:
        self._table = table
        self._frequency = frequency

    def variable(self, variable: Variable) -> Plan[Variable]:
        if variable.hashed:
            return replace(variable, hashed=(yield from self.words(variable, variable.hashed)))
        expression = yield from self.scalings(variable.expression)
        variable = replace(variable, expression=expression)
        if isinstance(variable.curve, Fourier):
            inputs = [self._moments(self._numbers(expression, part), variable.name) for part in expression.parts]
            curve = variable.curve.scaled(variable.name, (yield from together(inputs)))
            return replace(variable, curve=(yield from curve.centred(self._numbers(expression, expression.tree))))
        if variable.curve is not None:
            view = self._numbers(expression, expression.tree)
            moments = yield from self._moments(view, variable.name)
            return replace(variable, curve=(yield from variable.curve.learn(variable.name, view, moments)))
        if variable.categorical or expression.compile(self._table.schema).kind == "text":
            return replace(variable, levels=(yield from self._levels(variable)))
        return variable

    def words(self, variable: Variable, hashed: Hashed) -> Plan[Hashed]:
        program = Program([variable.compile(self._table.schema)], [variable.name])
        texts = View(self._table, variable.expression.columns, lambda frame: program(frame)[0])
        return (yield from summarise(texts, partial(Vocabulary, hashed), "Finding words")).result()

    def scalings(self, expression: Expression) -> Plan[Expression]:
        # Stand-in constants let every mistake be reported before anything is read.
        replace(expression, scalings=((0.0, 1.0),) * len(expression.learned_calls)).compile(self._table.schema)
        for call in expression.learned_calls:
            moments = yield from self._moments(self._numbers(expression, call.args[0]), expression.text)
            divisor = 1.0
            if syntax.function_name(call) == "scale":
                if moments.least == moments.greatest:
                    raise SteelyardError(f"Cannot compute {quoted(expression.text)}: the value never varies.")
                divisor = (moments.squares / (moments.weight - 1)) ** 0.5
            expression = replace(expression, scalings=(*expression.scalings, (moments.mean, divisor)))
        return expression

    def distinct(self, expression: Expression, limit: int) -> Plan[Distinct]:
        value = expression.compile(self._table.schema)
        program = Program([as_labels(value)], [expression.text])
        view = View(self._table, expression.columns, lambda frame: program(frame)[0])
        return summarise(view, partial(Distinct, LEVEL_TYPES[level_type(value)], limit), "Finding levels")

    def _levels(self, variable: Variable) -> Plan[Levels]:
        value = variable.expression.compile(self._table.schema)
        distinct = yield from self.distinct(variable.expression, MOST_COEFFICIENTS)
        found = distinct.values.sort()
        if not variable.categorical and value.dtype != pl.Enum:
            check_meant_as_factor(variable.name, found)
        if distinct.overflowed:
            raise SteelyardError(
                f"{quoted(variable.name)} has more than {MOST_COEFFICIENTS:,} levels, which is the limit for a "
                f"factor: their covariance alone would need over {format_bytes(8 * MOST_COEFFICIENTS**2)}. "
                "If it is an id, remove it or pass it as cluster=; otherwise merge its rare levels. "
                f"sy.Lasso and the classifiers also take hash({variable.name}), or for prose text({variable.name})."
            )
        if found.is_empty():
            raise _no_values(variable.name)
        return Levels(level_type(value), in_level_order(found, value))

    def _moments(self, view: Weighted, name: str) -> Plan[Moments]:
        moments = yield from summarise(view, Moments, f"Learning {name}")
        if not moments.weight:
            raise _no_values(name)
        return moments

    def _numbers(self, expression: Expression, part: ast.expr) -> Weighted:
        exprs, labels = [expression.compile(self._table.schema, part).as_number()], [expression.text]
        columns = expression.columns
        if frequency := self._frequency:
            exprs.append(frequency.compile(self._table.schema).as_number())
            labels.append(frequency.text)
            columns += frequency.columns
        program = Program(exprs, labels)

        def prepare(frame: pl.DataFrame) -> tuple[Floats, Floats]:
            values, *counts = (series.to_numpy() for series in program(frame))
            weights = check_counts(counts[0], labels[1]) if counts else np.ones(len(values))
            usable = np.isfinite((values if values.ndim == 1 else values.sum(1)) + weights) & (weights > 0)
            return values[usable], weights[usable]

        return View(self._table, tuple(dict.fromkeys(columns)), prepare)


def _no_values(name: str) -> SteelyardError:
    return SteelyardError(f"No usable rows: {quoted(name)} is always missing, or no row meets the where condition.")


def check_meant_as_factor(name: str, levels: pl.Series) -> None:
    measured, dates = levels.str.contains(_MEASUREMENT), levels.str.contains(_DATE)
    numeric = levels.str.strip_chars().cast(pl.Float64, strict=False).is_not_null()
    strays = levels.filter(~numeric & ~levels.is_in(GAPS))
    many = len(levels) > _FEW_LEVELS
    if many and 2 * dates.sum() > len(levels):
        odd = levels.filter(~levels.str.contains(r"^\d{4}-\d\d-\d\d") & ~levels.is_in(GAPS))
        remedy = f"{quoted(odd[-1])} is not like 2024-03-31. Correct such values" if len(odd) else f"write date({name})"
        raise SteelyardError(f"{quoted(name)} holds dates as text: {remedy}, or write C({name}) if they are labels.")
    # Words among many plain numbers are gaps or errors; with digits in them, they may be ids.
    spoiled = strays.str.starts_with("#").any() or (
        many and 0 < len(strays) <= 2 and not strays.str.contains(r"\d").any()
    )
    if (measured.any() or spoiled) and 2 * (measured | numeric).sum() > len(levels):
        if not len(strays):
            raise SteelyardError(
                f"{quoted(name)} holds numbers as text, such as {quoted(levels.filter(measured)[0])}. "
                f"Write number({name}) for the numbers, or C({name}) for labels."
            )
        dropping = "" if strays.str.contains(_MEASUREMENT).any() else f"number({name}) to drop such rows, or "
        raise SteelyardError(
            f"{quoted(name)} looks numeric, but {quoted(strays[0])} is not a plain number. "
            f"Correct the values, or write {dropping}C({name}) if they are labels."
        )
