"""The one expression language, compiled to Polars."""

import ast
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import polars as pl

from steelyard.contracts.errors import SteelyardError, quoted, suggestion
from steelyard.contracts.source import Schema
from steelyard.design import syntax
from steelyard.design.functions import FUNCTIONS, LEARNED, REPEATING, choose
from steelyard.design.program import Program
from steelyard.design.values import Value, column_value, common, constant_value, ordered

MOST_OPERATIONS = 50_000
WHOLE_TERMS = ("C", "poly", "bs", "s", "rff", "text", "hash")

_Operators = dict[type, Callable[[Any, Any], Any]]
_ARITHMETIC: _Operators = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_LOGIC: _Operators = {ast.And: operator.and_, ast.Or: operator.or_, ast.BitAnd: operator.and_, ast.BitOr: operator.or_}
_COMPARISONS: _Operators = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


class Several(ast.Tuple):
    """Numbers that go into one term together. Only the formula's parser makes these."""


@dataclass(frozen=True)
class Expression:
    text: str
    tree: ast.expr
    scalings: tuple[tuple[float, float], ...] = ()
    """The centre and divisor of each `center`, `scale` or `impute` in it, innermost first, once learned."""

    @classmethod
    def parse(cls, text: str, columns: Collection[str], where: str = "the data") -> Expression:
        return cls(text, syntax.parse(text, columns, where))

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node.id for node in syntax.post_order(self.tree) if isinstance(node, ast.Name)))

    @property
    def bare_column(self) -> str | None:
        return self.tree.id if isinstance(self.tree, ast.Name) else None

    @property
    def parts(self) -> Sequence[ast.expr]:
        return self.tree.elts if isinstance(self.tree, Several) else [self.tree]

    @cached_property
    def learned_calls(self) -> list[ast.Call]:
        nodes = syntax.post_order(self.tree)
        return [node for node in nodes if isinstance(node, ast.Call) and syntax.function_name(node) in LEARNED]

    def compile(self, schema: Schema, part: ast.expr | None = None) -> Value:
        """The whole expression, or one node of its tree."""
        if _operations(self.tree) > MOST_OPERATIONS:
            raise SteelyardError(f"{quoted(self.text)} expands to more than {MOST_OPERATIONS:,} operations.")
        scalings = dict(zip(self.learned_calls, self.scalings, strict=False))
        try:
            return _Compiler(schema, scalings).compile(part or self.tree)
        except SteelyardError as error:
            raise SteelyardError(f"In {quoted(self.text)}: {error}") from None


def _operations(node: ast.AST) -> int:
    repeats = (
        isinstance(node, ast.IfExp) or len(getattr(node, "ops", ())) > 1 or syntax.function_name(node) in REPEATING
    )
    return 1 + (3 if repeats else 1) * sum(map(_operations, syntax.operands(node)))


@dataclass(frozen=True)
class _Compiler:
    schema: Schema
    scalings: Mapping[ast.Call, tuple[float, float]]

    def compile(self, node: ast.expr) -> Value:
        match node:
            case ast.Name(name):
                return column_value(name, self.schema[name])
            case ast.Constant(constant):
                return constant_value(constant)
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as constant)):
                return constant_value(-constant)
            case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
                return Value(~self.compile(operand).as_boolean(), "boolean")
            case ast.UnaryOp(sign, operand):
                number = self.compile(operand).as_number()
                return Value(-number if isinstance(sign, ast.USub) else number, "number")
            case ast.BoolOp(op, operands):
                return self._logic(op, operands)
            case ast.BinOp(left, ast.BitAnd() | ast.BitOr() as op, right):
                return self._logic(op, [left, right])
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return _arithmetic(op, self.compile(left), self.compile(right))
            case ast.BinOp(_, ast.BitXor(), _):
                raise SteelyardError("Write a power with **, not ^.")
            case ast.Compare(left, ops, rights):
                links = map(self._compare, [left, *rights[:-1]], ops, rights, strict=True)
                return Value(pl.all_horizontal(links), "boolean")
            case ast.IfExp(test, yes, no):
                return choose(self.compile(test), self.compile(yes), self.compile(no))
            case Several(parts):
                numbers = [self.compile(part).as_number() for part in parts]
                present = pl.all_horizontal(number.is_finite() for number in numbers)
                return Value(pl.when(present).then(pl.concat_arr(numbers)), "number")
            case ast.Call():
                return self._call(node)
        raise SteelyardError(f"{quoted(ast.unparse(node))} is not a value.")

    def _logic(self, op: ast.AST, operands: Sequence[ast.expr]) -> Value:
        if len(operands) > syntax.MOST_DEPTH:
            raise SteelyardError(f"More than {syntax.MOST_DEPTH} conditions are joined. Use `x in [...]`.")
        values = [self.compile(operand) for operand in operands]
        if isinstance(op, ast.operator) and any(value.kind not in ("boolean", "null") for value in values):
            raise SteelyardError("Join conditions with `and` and `or`, or put each in parentheses.")
        return Value(reduce(_LOGIC[type(op)], (value.as_boolean() for value in values)), "boolean")

    def _compare(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> pl.Expr:
        value = self.compile(left)
        if isinstance(op, ast.In | ast.NotIn):
            if not isinstance(right, ast.List | ast.Tuple | ast.Set):
                raise SteelyardError("`in` needs a list, as in `origin in ['JFK', 'LGA']`.")
            (subject, *choices), _ = common(value, *map(self.compile, right.elts), exactly=True)
            if any(choice.meta.root_names() for choice in choices):
                raise SteelyardError("The list after `in` must hold constants. Put text in quotes.")
            members = pl.concat(Program(choices, ["in"] * len(choices))(pl.DataFrame({"": [0]})) or [pl.Series()])
            found = subject.is_in(members.implode()) if choices else subject.is_null() & pl.lit(None)
            return found if isinstance(op, ast.In) else ~found
        other = self.compile(right)
        if isinstance(right, ast.Constant) and right.value is None and isinstance(op, ast.Is | ast.Eq):
            return value.present().is_null()
        if isinstance(right, ast.Constant) and right.value is None and isinstance(op, ast.IsNot | ast.NotEq):
            return value.present().is_not_null()
        if type(op) not in _COMPARISONS:
            raise SteelyardError("`is` goes with None only. Write == to compare.")
        sides = common(value, other, exactly=True)[0] if isinstance(op, ast.Eq | ast.NotEq) else ordered(value, other)
        return _COMPARISONS[type(op)](*sides)

    def _call(self, node: ast.Call) -> Value:
        name = str(syntax.function_name(node))
        if name in WHOLE_TERMS:
            raise SteelyardError(f"{name}() must be a whole term of a formula, not part of an expression.")
        if name in ("factor", "as.factor"):
            raise SteelyardError("Write C(x) for a factor.")
        if name not in FUNCTIONS and name not in LEARNED:
            raise SteelyardError(f"There is no function {quoted(name)}. {suggestion(name, [*FUNCTIONS, *LEARNED])}")
        counts = FUNCTIONS[name].arguments if name in FUNCTIONS else (1,)
        if len(node.args) not in counts or node.keywords:
            raise SteelyardError(f"{name}() takes {' or '.join(map(str, counts))} unnamed arguments.")
        values = [self.compile(argument) for argument in node.args]
        if name in FUNCTIONS:
            return FUNCTIONS[name].apply(*values)
        if node not in self.scalings:
            raise SteelyardError(f"{name}() can be used only in the terms or outcome of a formula.")
        centre, divisor = self.scalings[node]
        if name == "impute":
            return Value(values[0].as_number().fill_nan(None).fill_null(centre), "number")
        return Value((values[0].as_number() - centre) / divisor, "number")


def _arithmetic(op: ast.operator, left: Value, right: Value) -> Value:
    apply = _ARITHMETIC[type(op)]
    if isinstance(op, ast.FloorDiv | ast.Mod) and left.kind == right.kind == "integer":
        # These cannot overflow, and an id too long for a float must keep its last digits.
        exprs, like = common(left, right)
        return replace(like, expr=apply(*exprs))
    if isinstance(op, ast.Sub) and "time" in (left.kind, right.kind) and {left.kind, right.kind} <= {"time", "text"}:
        return Value(apply(*common(left, right)[0]), "duration")
    return Value(apply(left.as_number(), right.as_number()), "number")
