"""Compiled expressions, run together on each frame."""

import re
from collections.abc import Sequence

import polars as pl

from steelyard.contracts.errors import SteelyardError, first_line, quoted


class Program:
    """Gives one value a row for each expression, and blames a failure on the right label."""

    def __init__(self, exprs: Sequence[pl.Expr], labels: Sequence[str]) -> None:
        # Most terms are a column as it stands, and starting Polars' engine costs more than they do.
        self._shortcuts = [_shortcut(expr) for expr in exprs]
        self._computed = [
            (expr.alias(str(index)), label)
            for index, (expr, label) in enumerate(zip(exprs, labels, strict=True))
            if self._shortcuts[index] is None
        ]

    def __call__(self, frame: pl.DataFrame) -> list[pl.Series]:
        computed = iter(_run(frame, self._computed) if self._computed else ())
        results = []
        for shortcut in self._shortcuts:
            series = next(computed) if shortcut is None else frame.get_column(shortcut[0]).alias("")
            results.append(series.cast(shortcut[1]) if shortcut and shortcut[1] else series)
        return results


def _shortcut(expr: pl.Expr) -> tuple[str, pl.DataType | None] | None:
    """The column and type, if the expression is only a column, perhaps widened."""
    for name in expr.meta.root_names()[:1]:
        for dtype in (None, pl.Float64(), pl.Int64()):
            if expr.meta.eq(pl.col(name).cast(dtype) if dtype else pl.col(name)):
                return name, dtype
    return None


def _run(frame: pl.DataFrame, labelled: Sequence[tuple[pl.Expr, str]]) -> list[pl.Series]:
    try:
        results = frame.select(expr for expr, _ in labelled).get_columns()
    except SteelyardError as error:
        # Polars appends its own account of the expression.
        raise SteelyardError(re.split(r"\n|\\n", str(error))[0]) from None
    except pl.exceptions.PolarsError as error:
        for one in labelled if len(labelled) > 1 else ():
            _run(frame, [one])
        found = re.search(r'from `str` to `(\w+).*? failed.*?values: \["(.*?)"[,\]]', str(error))
        needs = "one of the declared categories" if found and found[1] == "enum" else "numbers"
        reason = f"it needs {needs}, but finds the text {quoted(found[2])}" if found else first_line(error)
        raise SteelyardError(f"Cannot compute {quoted(labelled[0][1])}: {reason}.") from error
    # Constants alone give one row.
    if len(results[0]) != frame.height:
        return [series.new_from_index(0, frame.height) for series in results]
    return results
