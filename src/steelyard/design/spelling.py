"""From a tree back to text that reads as the same."""

import ast
import copy
import keyword
from collections.abc import Mapping

from steelyard.design import syntax
from steelyard.design.variables import Variable


def spelled_column(name: str) -> str:
    if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
        return name
    return f"Q({name!r})" if "`" in name else f"`{name}`"


def spelled(tree: ast.expr, renamed: Mapping[str, str] | None = None) -> str:
    tree = copy.deepcopy(tree)
    for node in syntax.post_order(tree):
        if isinstance(node, ast.Name):
            node.id = spelled_column((renamed or {}).get(node.id, node.id))
    return ast.unparse(tree)


def spelled_term(variable: Variable) -> str:
    """As a formula takes it."""
    tree = variable.expression.tree
    if not variable.is_plain:
        return variable.name
    return spelled(tree) if isinstance(tree, ast.Name | ast.Call) else f"I({spelled(tree)})"
