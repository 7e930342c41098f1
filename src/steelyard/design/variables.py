"""The things that a formula's terms multiply: numbers, curves and factors."""

import ast
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from steelyard.contracts.arrays import Codes
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.source import Schema, column
from steelyard.design import hashed as hashing
from steelyard.design import syntax
from steelyard.design.curves import MOST_DEGREE, MOST_SPLINE_COLUMNS, Polynomial, Spline
from steelyard.design.expression import WHOLE_TERMS, Expression, Several
from steelyard.design.hashed import SEPARATOR, Hashed
from steelyard.design.smooths import MOST_FEATURES, Fourier, Smooth
from steelyard.design.values import Value
from steelyard.kernels.keys import ABSENT, KeyIndex, keys_of

Level = str | int | float | bool
LEVEL_TYPES: dict[str, pl.DataType] = {
    "text": pl.String(),
    "integer": pl.Int64(),
    "long": pl.Int128(),
    "number": pl.Float64(),
    "boolean": pl.Boolean(),
}


def level_type(value: Value) -> str:
    if value.kind == "integer" and value.dtype in (pl.UInt64, pl.Int128, pl.UInt128):
        return "long"
    return value.kind if value.kind in LEVEL_TYPES else "text"


def as_labels(value: Value) -> pl.Expr:
    """In the one type that stands for its kind, so that equal values have equal keys."""
    if value.kind == "number":
        # Through text, a float32 0.1 becomes the float64 0.1.
        number = (
            value.expr.cast(pl.Float32).cast(pl.String).cast(pl.Float64) if value.dtype == pl.Float32 else value.expr
        )
        return pl.when(number == 0).then(0.0).when(number.is_finite()).then(number)
    if value.kind == "duration":
        return value.expr.dt.to_string()
    if value.kind == "time" and value.dtype != pl.Date:
        return value.expr.dt.to_string("%Y-%m-%d %H:%M:%S%.f" + "%:z" * bool(value.zone))
    return value.expr if value.kind == "text" else value.expr.cast(LEVEL_TYPES[level_type(value)])


def in_level_order(labels: pl.Series, value: Value) -> tuple[Level, ...]:
    """Sorted labels, put in the declared order if there is one."""
    if isinstance(value.dtype, pl.Enum):
        labels = labels.gather(labels.cast(value.dtype, strict=False).arg_sort(nulls_last=True))
    return tuple(labels)


@dataclass(frozen=True)
class Levels:
    type: str
    values: tuple[Level, ...]

    @cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex(keys_of(pl.Series(self.values, dtype=LEVEL_TYPES[self.type])))

    def are_distinct(self) -> bool:
        return len(self._index) == len(self.values) > 0

    def numeric_example(self) -> str | None:
        """If most of these labels could be read as numbers, the one that best shows why they were not."""
        if self.type != "text" or len(self.values) < 3:
            return None
        labels = pl.Series(self.values)
        strays = labels.filter(labels.cast(pl.Float64, strict=False).is_null())
        return (
            None
            if 2 * len(strays) > len(labels)
            else strays[0]
            if len(strays)
            else max(labels, key=lambda label: (label[0] == "0", len(label)))
        )

    def find(self, labels: pl.Series) -> Codes:
        """Each label's place, or ABSENT. Labels of another type are matched where that loses nothing."""
        dtype = LEVEL_TYPES[self.type]
        if labels.dtype != dtype:
            given, labels = labels, recast(labels, dtype)
            if dtype == pl.String and given.dtype.is_float():
                # A level may be spelled 1 or 1.0.
                labels = labels.zip_with(labels.is_in(self.values).fill_null(True), given.cast(dtype))
        places = self._index.find(keys_of(labels))
        if labels.has_nulls():
            places[labels.is_null().to_numpy()] = ABSENT
        return places


def recast(labels: pl.Series, dtype: pl.DataType) -> pl.Series:
    if dtype == pl.String:
        whole = recast(labels, pl.Int64()).cast(pl.String) if labels.dtype.is_float() else labels.cast(dtype)
        return whole.fill_null(labels.cast(dtype))
    if dtype == pl.Boolean and labels.dtype == pl.String:
        return labels.str.to_lowercase().replace_strict({"true": True, "false": False}, default=None)
    converted = labels.cast(dtype, strict=False)
    if labels.dtype == pl.String:
        return converted
    return converted.set((converted.cast(labels.dtype, strict=False) != labels).fill_null(True), None)


@dataclass(frozen=True)
class Variable:
    name: str
    """As the user spelled it."""
    expression: Expression
    """The value, or what a function such as C or bs is applied to."""
    categorical: bool = False
    """Marked with C(). Text is a factor without it."""
    reference: Level | None = None
    curve: Polynomial | Spline | Smooth | Fourier | None = None
    levels: Levels | None = None
    hashed: Hashed | None = None

    @property
    def is_plain(self) -> bool:
        return not self.categorical and not self.function

    @property
    def function(self) -> str | None:
        """The one that makes its columns, if it has several."""
        return self.curve.function if self.curve else self.hashed.function if self.hashed else None

    @property
    def costs(self) -> tuple[float, ...]:
        """Of each column's squared coefficient, if the term is meant to be penalised."""
        return self.curve.costs if isinstance(self.curve, Smooth | Fourier) else ()

    @property
    def input_names(self) -> list[str]:
        return list(map(ast.unparse, self.expression.parts))

    @cached_property
    def identity(self) -> str:
        return repr((ast.dump(self.expression.tree), self.categorical, self.reference, self.curve, self.hashed))

    @property
    def width(self) -> int:
        return len(self.labels) if self.levels or self.hashed else self.curve.width if self.curve else 1

    @property
    def labels(self) -> Sequence[Level]:
        """Its levels, or its words."""
        return self.hashed.names if self.hashed else self.levels.values if self.levels else ()

    def compile(self, schema: Schema) -> pl.Expr:
        if self.hashed and (name := self.expression.bare_column) and schema[name] == pl.List:
            return column(name).cast(pl.List(pl.String)).list.join(SEPARATOR)
        value = self.expression.compile(schema)
        if self.hashed:
            # An id that has become a float must still meet its bucket.
            text = as_labels(value).cast(pl.String)
            return text.str.strip_suffix(".0") if value.kind == "number" else text
        return as_labels(value) if self.levels else value.as_number()


def parse_variable(text: str, columns: Collection[str], where: str) -> Variable:
    # Q() and backticks only quote, and are no part of the name.
    name = text[1:-1] if re.fullmatch("`[^`]*`", text) else text
    if re.match(r"C\(.*,\s*(Sum|Helmert|Diff|Poly|contr\.(?!treatment))", text):
        raise SteelyardError(f"In {quoted(text)}, only treatment coding is offered: C(x, reference='a').")
    tree = syntax.parse(text, columns, where)
    function = syntax.function_name(tree)
    if function == "offset":
        raise SteelyardError(f"Give {quoted(text)} through offset= or exposure=, not in the formula.")
    if not isinstance(tree, ast.Call) or function not in WHOLE_TERMS:
        return Variable(name, Expression(text, tree))
    if not tree.args:
        raise SteelyardError(f"{quoted(text)} needs a column.")
    if function == "rff":
        return Variable(name, Expression(text, Several(tree.args)), curve=_fourier(tree, text))
    expression = Expression(text, tree.args[0])
    if function in ("text", "hash"):
        return Variable(name, expression, hashed=_hashed(function, tree, text))
    if function == "s":
        return Variable(name, expression, curve=_smooth(tree, text))
    if function == "C":
        return Variable(name, expression, categorical=True, reference=_reference(tree, text))
    return Variable(name, expression, curve=_polynomial(tree, text) if function == "poly" else _spline(tree, text))


def _options(call: ast.Call, names: Sequence[str], text: str, skip: int = 1) -> dict[str, Any]:
    given: dict[Any, ast.expr] = dict(zip(names, call.args[skip:], strict=False))
    given.update({option.arg: option.value for option in call.keywords})
    if len(given) < len(call.args) + len(call.keywords) - skip or not given.keys() <= set(names):
        raise SteelyardError(f"In {quoted(text)}, the options are {', '.join(names)}.")
    try:
        return {name: ast.literal_eval(node) for name, node in given.items()}
    except ValueError, TypeError:
        raise SteelyardError(f"In {quoted(text)}, options must be constants. Put text in quotes.") from None


def _reference(call: ast.Call, text: str) -> Level | None:
    inner = call.args[1] if len(call.args) == 2 and not call.keywords else None
    if isinstance(inner, ast.Call):
        if syntax.function_name(inner) not in ("Treatment", "contr.treatment"):
            raise SteelyardError(f"In {quoted(text)}, only treatment coding is offered: C(x, reference='a').")
        options = _options(inner, ("reference", "base"), text, skip=0)
    else:
        options = _options(call, ("reference", "ref"), text)
    reference = next(iter(options.values()), None)
    if reference is not None and not isinstance(reference, Level):
        raise SteelyardError(f"In {quoted(text)}, the reference must be one level.")
    return reference


def _whole(value: object, name: str, least: int, most: int, text: str) -> int:
    if not isinstance(value, int) or not least <= value <= most:
        raise SteelyardError(f"In {quoted(text)}, {name} must be a whole number from {least} to {most}.")
    return value


def _finite(value: object, text: str) -> float:
    if not isinstance(value, int | float) or not abs(value) < 1e300:
        raise SteelyardError(f"In {quoted(text)}, knots and bounds must be numbers.")
    return float(value)


def _polynomial(call: ast.Call, text: str) -> Polynomial:
    options = _options(call, ("degree", "raw"), text)
    return Polynomial(_whole(options.get("degree", 1), "degree", 1, MOST_DEGREE, text), bool(options.get("raw")))


def _spline(call: ast.Call, text: str) -> Spline:
    options = _options(call, ("df", "knots", "degree", "include_intercept", "lower_bound", "upper_bound"), text)
    degree = _whole(options.get("degree", 3), "degree", 1, MOST_DEGREE, text)
    intercept = bool(options.get("include_intercept"))
    knots, width = options.get("knots"), options.get("df", degree + intercept)
    if knots is not None:
        if "df" in options:
            raise SteelyardError(f"In {quoted(text)}, give df or knots, not both.")
        knots = tuple(sorted(_finite(knot, text) for knot in (knots if isinstance(knots, list | tuple) else [knots])))
        width += len(knots)
    lower, upper = (_finite(options[end], text) if end in options else None for end in ("lower_bound", "upper_bound"))
    return Spline(
        degree, _whole(width, "df", degree + intercept, MOST_SPLINE_COLUMNS, text), intercept, knots, lower, upper
    )


def _smooth(call: ast.Call, text: str) -> Smooth:
    if len(call.args) > 1 and not isinstance(call.args[1], ast.Constant):
        raise SteelyardError(f"{quoted(text)} takes one number. For a surface, write rff(x, z).")
    if any(option.arg == "by" for option in call.keywords):
        raise SteelyardError(f"In {quoted(text)}, there is no by=. For a curve in each group, write g + s(x):g.")
    return Smooth(_whole(_options(call, ("k",), text).get("k", 20), "k", 5, MOST_SPLINE_COLUMNS, text))


def _fourier(call: ast.Call, text: str) -> Fourier:
    options = _options(call, ("features", "bandwidth", "seed"), text, skip=len(call.args))
    features, bandwidth = options.get("features", 200), options.get("bandwidth", (len(call.args) / 2) ** 0.5)
    if _whole(features, "features", 2, MOST_FEATURES, text) % 2:
        raise SteelyardError(f"In {quoted(text)}, features must be even: they are pairs of a sine and a cosine.")
    if not isinstance(bandwidth, int | float) or not 1e-3 <= bandwidth <= 1e3:
        raise SteelyardError(f"In {quoted(text)}, bandwidth is in standard deviations, from 0.001 to 1,000.")
    return Fourier(features, float(bandwidth), _whole(options.get("seed", 0), "seed", 0, 2**63, text))


def _hashed(function: str, call: ast.Call, text: str) -> Hashed:
    if len(call.args) > 1:
        raise SteelyardError(f"{quoted(text)} takes one column, and then options by name.")
    options = _options(call, ("features", "binary", *["ngrams"] * (function == "text")), text)
    features = _whole(options.get("features", hashing.FEATURES), "features", 2, hashing.MOST_FEATURES, text)
    ngrams = _whole(options.get("ngrams", 1), "ngrams", 1, hashing.MOST_NGRAMS, text)
    return Hashed(function, features, ngrams, bool(options.get("binary")))
