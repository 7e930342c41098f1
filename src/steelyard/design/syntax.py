"""Reading an expression: Python's syntax over column names. Nothing is ever evaluated as Python."""

import ast
import keyword
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Iterator

from steelyard.contracts.errors import SteelyardError, quoted, suggestion

MOST_CHARACTERS = 100_000
MOST_DEPTH = 150

STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_QUOTED = re.compile(rf"{STRING}|`([^`]*)`")
_CONSTANTS = {"pi": 3.141592653589793, "np.pi": 3.141592653589793, "np.e": 2.718281828459045}
_CONSTANTS |= {"np.inf": float("inf"), "true": True, "false": False, "TRUE": True, "FALSE": False}
_ALLOWED = (
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Constant, ast.List, ast.Tuple, ast.Set),
    *(ast.keyword, ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.Load),
)


def missing_column(name: str, columns: Collection[str], where: str) -> SteelyardError:
    return SteelyardError(f"There is no column {quoted(name)} in {where}. {suggestion(name, columns)}")


def require_columns(names: Iterable[str], columns: Collection[str], where: str) -> None:
    known = dict.fromkeys(columns)
    for name in names:
        if name not in known:
            raise missing_column(name, known, where)


def parse_python(text: str) -> ast.expr:
    """A syntax tree of bounded size."""
    if len(text) > MOST_CHARACTERS:
        raise SteelyardError(f"An expression may have {MOST_CHARACTERS:,} characters; {quoted(text)} has more.")
    too_deep = SteelyardError(f"An expression may nest {MOST_DEPTH} operations; {quoted(text)} nests more.")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip().replace("\n", " "), mode="eval").body
    except RecursionError, MemoryError:
        raise too_deep from None
    except (SyntaxError, ValueError) as error:
        hint = "Write == to compare. " if re.search(r"[^=!<>]=[^=]", text) else ""
        if re.search(r"(?<!['\"\d])\d{4}-\d\d-\d\d", text):
            raise SteelyardError(f"Cannot read {quoted(text)}. Put a date in quotes, as in '2024-03-31'.") from None
        raise SteelyardError(
            f"Cannot read {quoted(text)}: {getattr(error, 'msg', error)}. {hint}"
            "Put `backticks` around a column name that has spaces or symbols or is a Python keyword."
        ) from None
    level: list[ast.AST] = [tree]
    for _ in range(MOST_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise too_deep
    return tree


def parse(text: str, columns: Collection[str], where: str) -> ast.expr:
    """A tree in which every `Name` is a column and every call is to a plain function name."""
    if text in columns:
        return ast.Name(text)
    return _Resolver(text, columns, where).visit(parse_python(_QUOTED.sub(_as_call, text)))


def _as_call(match: re.Match[str]) -> str:
    return match[0] if match[1] is None else f"Q({match[1]!r})"


def _dotted(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value)):
        return f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def function_name(node: ast.AST) -> str | None:
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else None


def operands(node: ast.AST) -> Iterator[ast.AST]:
    """The children of a node, except the name of a called function."""
    return (child for child in ast.iter_child_nodes(node) if child is not getattr(node, "func", None))


def post_order(node: ast.AST) -> Iterator[ast.AST]:
    for child in operands(node):
        yield from post_order(child)
    yield node


class _Resolver(ast.NodeTransformer):
    def __init__(self, text: str, columns: Collection[str], where: str) -> None:
        self._text, self._columns, self._where = text, columns, where

    def _column(self, name: str) -> ast.expr:
        if name in self._columns:
            return ast.Name(name)
        # Python normalises identifiers, and so turns a micro sign into a Greek mu.
        spellings = [
            c for c in self._columns if unicodedata.normalize("NFKC", c) == unicodedata.normalize("NFKC", name)
        ]
        if len(spellings) == 1:
            return ast.Name(spellings[0])
        if name in _CONSTANTS:
            return ast.Constant(_CONSTANTS[name])
        raise missing_column(name, self._columns, self._where)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._column(node.id)

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        return self._column(_dotted(node) or self._refuse(node))

    def visit_Call(self, node: ast.Call) -> ast.expr:
        name = re.sub(r"^(np|numpy|math)\.", "", _dotted(node.func) or self._refuse(node))
        if name == "Q" and len(node.args) == 1 and isinstance(node.args[0], ast.Constant):
            return self._column(str(node.args[0].value))
        arguments = [self.visit(argument) for argument in node.args]
        return ast.Call(ast.Name(name), arguments, [self.visit(option) for option in node.keywords])

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if not isinstance(node, _ALLOWED):
            self._refuse(node)
        return super().generic_visit(node)

    def _refuse(self, node: ast.AST) -> str:
        reserved = [
            word for word in re.findall(r"\w+", self._text) if keyword.iskeyword(word) and word in self._columns
        ]
        hint = f" Write the column as `{reserved[0]}`." if reserved else ""
        raise SteelyardError(
            f"{quoted(ast.unparse(node))} is not allowed in {quoted(self._text)}. An expression has columns, "
            f"constants, operators and the listed functions only.{hint}"
        )
