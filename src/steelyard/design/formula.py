"""The formula grammar: from text to an outcome and a list of terms."""

import ast
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.design import syntax
from steelyard.design.expression import Expression
from steelyard.design.variables import Variable, parse_variable

MOST_COEFFICIENTS = 12_000
MOST_INTERACTING = 8
MOST_CHARACTERS = 1_000_000
MOST_BULK = 1_000_000
_LEAST_BULK = 1000
_MOST_NESTING = 50

_TOKEN = re.compile(rf"\s*({syntax.STRING}|`[^`]*`|\*\*|[\w.\u0300-\u036f]+|\S)")
# What pandas calls the row numbers that it saves along with a frame.
ROW_INDEX = re.compile(r"__index_level_\d+__|Unnamed: \d+|_duplicated_\d+")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_OPERATORS = ("+", "-", "*", "/", ":", "**", "^")
# Any of these between parentheses makes them an expression instead of a group of terms.
_EXPRESSION_MARKS = {"<", ">", "=", "!", "&", "in", "is", "and", "or", "not", "if"}

Term = tuple[int, ...]
"""The variables that are multiplied, as places in `Formula.variables`. The intercept has none."""
_Terms = dict[frozenset[int], Term]


@dataclass(frozen=True)
class Formula:
    outcome: Expression
    variables: tuple[Variable, ...]
    terms: tuple[Term, ...]
    """The intercept, then main effects, then interactions by order."""
    bulk: tuple[str, ...] = ()
    """Further terms, each a plain column, that are too many to have been made into variables."""

    def expanded(self, names: Sequence[str]) -> Formula:
        """With these taken out of the bulk, as the last terms."""
        variables, taken = tuple(Variable(name, Expression(name, ast.Name(name))) for name in names), set(names)
        terms = tuple((len(self.variables) + place,) for place in range(len(names)))
        _check_count(len(self.terms + terms))
        bulk = tuple(name for name in self.bulk if name not in taken)
        return Formula(self.outcome, self.variables + variables, self.terms + terms, bulk)


def parse_formula(
    text: str, columns: Sequence[str], where: str, reserved: Collection[str] = (), wide: bool = False
) -> Formula:
    """`.` stands for every column that is neither in the outcome nor `reserved`. If `wide`, there may be a bulk."""
    if not isinstance(text, str):
        raise SteelyardError("A formula is text, such as 'y ~ x + z'.")
    if len(text) > MOST_CHARACTERS:
        raise SteelyardError(f"A formula may have {MOST_CHARACTERS:,} characters. Use `.` for all columns.")
    tildes = [token for token in _TOKEN.finditer(text.rstrip()) if token[1] == "~"]
    left, right = (text[: tildes[0].start()], text[tildes[0].end() :]) if tildes else ("", "")
    if not left.strip() or not right.strip():
        raise SteelyardError(f"A formula looks like 'outcome ~ x + z', not {quoted(text)}.")
    known = dict.fromkeys(columns)
    outcome = Expression.parse(left.strip(), known, where)
    taken = {*outcome.columns, *reserved}
    others = [name for name in known if name not in taken and not ROW_INDEX.fullmatch(name)]
    bulk = _bulk(right.strip(), others) if wide and len(others) > _LEAST_BULK else {}
    parser = _Parser(right.strip(), known, where, [name for name in others if name not in bulk])
    terms = sorted(parser.parse().values(), key=len)
    if not terms:
        raise SteelyardError(f"{quoted(text)} has no terms, not even an intercept.")
    if crossed := [parser.variables[at] for term in terms for at in term if term[1:] and parser.variables[at].hashed]:
        raise SteelyardError(f"{quoted(crossed[0].name)} cannot be part of an interaction.")
    places = {old: new for new, old in enumerate(dict.fromkeys(index for term in terms for index in term))}
    variables = tuple(parser.variables[old] for old in places)
    if any(ast.dump(v.expression.tree) == ast.dump(outcome.tree) for v in variables if v.is_plain):
        raise SteelyardError(f"{quoted(outcome.text)} is on both sides of the formula. Remove it from the right.")
    return Formula(outcome, variables, tuple(tuple(places[index] for index in term) for term in terms), tuple(bulk))


def _bulk(text: str, others: Sequence[str]) -> dict[str, None]:
    """Where `.` is simply added, its columns that the formula does not name."""
    tokens = ["+", *_TOKEN.findall(text), "+"]
    dots = [at for at, token in enumerate(tokens) if token == "."]
    before = tokens[: dots[0]] if len(dots) == 1 else []
    if not before or before[-1] != "+" or tokens[dots[0] + 1] not in "+-" or before.count("(") != before.count(")"):
        return {}
    if len(others) > MOST_BULK:
        raise SteelyardError(f"`.` stands for {len(others):,} columns, and the limit is {MOST_BULK:,}.")
    named = {token.strip("`'\"") for token in tokens}
    return dict.fromkeys(name for name in others if name not in named)


def _collect(terms: Iterable[Term]) -> _Terms:
    """Without repeats, where a:b repeats b:a."""
    collected: _Terms = {}
    for term in terms:
        collected.setdefault(frozenset(term), term)
        if len(term) > MOST_INTERACTING:
            raise SteelyardError(f"An interaction may have {MOST_INTERACTING} variables.")
        _check_count(len(collected))
    return collected


def _check_count(terms: int) -> None:
    if terms > MOST_COEFFICIENTS:
        raise SteelyardError(
            f"The formula has more than {MOST_COEFFICIENTS:,} terms. Use fewer; or sy.Lasso, where `.` may be more."
        )


def _interact(left: _Terms, right: _Terms) -> _Terms:
    _check_count(len(left) * len(right) // 20)
    return _collect(tuple(dict.fromkeys(a + b)) for a in left.values() for b in right.values())


def _union(*groups: _Terms) -> _Terms:
    return _collect(term for group in groups for term in group.values())


class _Parser:
    def __init__(self, text: str, columns: Collection[str], where: str, others: Sequence[str]) -> None:
        self._text, self._columns, self._where, self._others = text, columns, where, others
        self._tokens = list(_TOKEN.finditer(text))
        self._at = 0
        self._depth = 0
        self._places: dict[str, int] = {}
        self.variables: list[Variable] = []

    def parse(self) -> _Terms:
        terms = self._sum(_collect([()]))
        if self._next:
            raise self._unexpected()
        return terms

    @property
    def _next(self) -> str:
        return self._tokens[self._at][1] if self._at < len(self._tokens) else ""

    def _take(self, *choices: str) -> str:
        token = self._next
        self._at += token in choices
        return token if token in choices else ""

    def _sum(self, terms: _Terms) -> _Terms:
        sign = self._take("+", "-") or "+"
        while sign:
            removing = (sign == "-") != (self._take("-") == "-")
            if self._take("0"):
                removing, operand = not removing, _collect([()])
            else:
                operand = self._product()
            for key, term in operand.items():
                if removing:
                    terms.pop(key, None)
                else:
                    terms.setdefault(key, term)
            _check_count(len(terms))
            sign = self._take("+", "-")
        return terms

    def _product(self) -> _Terms:
        terms = self._interaction()
        while operator := self._take("*", "/"):
            right = self._interaction()
            if operator == "*":
                terms = _union(terms, right, _interact(terms, right))
            else:
                parents = tuple(dict.fromkeys(index for term in terms.values() for index in term))
                terms = _union(terms, _interact(_collect([parents]), right))
        return terms

    def _interaction(self) -> _Terms:
        terms = self._power()
        while self._take(":"):
            terms = _interact(terms, self._power())
        return terms

    def _power(self) -> _Terms:
        base = terms = self._atom()
        if self._take("**", "^"):
            order = self._take(*map(str, range(1, MOST_INTERACTING + 1)))
            if not order or len(base) == 1:
                raise SteelyardError(
                    "In a formula, (a + b)**2 means interactions up to that order. For a square, write I(x**2)."
                )
            for _ in range(int(order) - 1):
                terms = _union(terms, _interact(terms, base))
        return terms

    def _atom(self) -> _Terms:
        token, first = self._next, self._at
        if self._take("1"):
            return _collect([()])
        if self._take("."):
            return _collect((self._variable(name),) for name in self._others)
        if token == "(" and not self._is_expression(first):
            return self._group()
        if token in ("(", "{"):
            self._at = self._closer(first) + 1
            inner = self._span(first, self._at - 1)[1:-1].strip()
            return _collect([(self._variable(inner),)])
        if not re.match(r"[\w`]", token) or (token[0].isdigit() and token not in self._columns):
            raise self._unexpected()
        self._at += 1
        if self._next == "(":
            self._at = self._closer(self._at) + 1
        return _collect([(self._variable(self._span(first, self._at - 1)),)])

    def _group(self) -> _Terms:
        self._at += 1
        self._depth += 1
        if self._depth > _MOST_NESTING:
            raise SteelyardError(f"A formula may nest {_MOST_NESTING} pairs of parentheses.")
        terms = self._sum({})
        if not self._take(")"):
            raise self._unexpected()
        self._depth -= 1
        return terms

    def _span(self, first: int, last: int) -> str:
        return self._text[self._tokens[first].start(1) : self._tokens[last].end(1)]

    def _closer(self, opener: int) -> int:
        depth = 0
        for place in range(opener, len(self._tokens)):
            token = self._tokens[place][1]
            depth += (token in _CLOSERS) - (token in _CLOSERS.values())
            if not depth:
                return place
        raise SteelyardError(f"A {quoted(self._tokens[opener][1])} is never closed in {quoted(self._text)}.")

    def _is_expression(self, opener: int) -> bool:
        place, closer = opener + 1, self._closer(opener)
        while place < closer:
            token = self._tokens[place][1]
            if token in _EXPRESSION_MARKS and token not in self._columns:
                return True
            place = (self._closer(place) if token in _CLOSERS else place) + 1
        return False

    def _variable(self, text: str) -> int:
        variable = parse_variable(text, self._columns, self._where)
        if variable.identity not in self._places:
            self._places[variable.identity] = len(self.variables)
            self.variables.append(variable)
        return self._places[variable.identity]

    def _unexpected(self) -> SteelyardError:
        token = self._next
        if not token:
            return SteelyardError(f"{quoted(self._text)} ends too early: a term is missing.")
        if token == "|":
            hint = "Add a factor as an ordinary term, as in y ~ x + C(group)."
        elif token in _OPERATORS:
            hint = "A term is missing before it."
        elif token in _EXPRESSION_MARKS or token[0].isdigit():
            hint = "Put arithmetic and comparisons inside I(), as in I(x > 5) or I(2 * x)."
        else:
            hint = "Join terms with +, and put `backticks` around a name that has spaces or symbols."
        return SteelyardError(f"Unexpected {quoted(token)} in {quoted(self._text)}. {hint}")
