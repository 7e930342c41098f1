"""Linear hypotheses: reading them, and Wald tests of them."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse, special
from scipy.linalg import lapack, solve_triangular

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, quoted, suggestion
from steelyard.design.columns import Coefficients, find_term
from steelyard.design.syntax import parse_python
from steelyard.procedures.uncertainty import Uncertainty

_Form = dict[int | None, float]
"""Multipliers by stored column, and the constant under None."""


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """matrix @ coefficients == targets, over stored columns."""

    matrix: sparse.csr_array
    targets: Floats

    @classmethod
    def joined(cls, parts: Sequence[Hypothesis]) -> Hypothesis:
        return cls(sparse.vstack([one.matrix for one in parts], "csr"), np.concatenate([one.targets for one in parts]))


def parse_hypothesis(text: str, coefficients: Coefficients, width: int) -> Hypothesis:
    columns = dict(zip(coefficients.names, coefficients.columns.tolist(), strict=True))
    term = find_term(text, list(dict.fromkeys(coefficients.terms)))
    members = [column for own, column in zip(coefficients.terms, columns.values(), strict=True) if own == term]
    forms: list[_Form] = [{column: 1.0} for column in members] or _equations(text, columns, coefficients.terms)
    matrix = sparse.lil_array((len(forms), width))
    for row, form in enumerate(forms):
        for column, multiplier in form.items():
            if column is not None:
                matrix[row, column] = multiplier
    return Hypothesis(matrix.tocsr(), -np.array([form.get(None, 0.0) for form in forms]))


def _equations(text: str, columns: dict[str, int], terms: Sequence[str]) -> list[_Form]:
    """Names may hold any character, so they are swapped for plain ones before parsing."""
    present = sorted((name for name in columns if name in text), key=len, reverse=True)
    pattern = "|".join(rf"`?(?<![\w.]){re.escape(name)}(?![\w\[(])`?" for name in present) or "(?!)"
    plain = re.sub(pattern, lambda found: f"_c{columns.get(found[0], columns.get(found[0].strip('`')))}_", text)
    if unknown := re.search(r"(?<![\w.])(?!_c\d+_)[^\W\d][\w.]*(\([^)]*\))?(\[[^\]]*\])?", plain):
        if find_term(unknown[0], list(dict.fromkeys(terms))):
            raise SteelyardError(f"{quoted(unknown[0])} is a whole term. Test it alone, or name its coefficients.")
        near = suggestion(unknown[0], dict.fromkeys([*terms, *columns]))
        reference = " A reference level has no coefficient: it is zero." * ("[" in unknown[0])
        raise SteelyardError(f"The fit has no term or coefficient {quoted(unknown[0])}. {near}{reference}")
    forms = []
    for equation in plain.split(","):
        sides = [_linear(parse_python(side), text) for side in re.split("==?", equation)]
        forms += [_combine(side, sides[-1], -1.0) for side in sides[:-1]] or sides
    known = {*columns.values(), None}
    for form in forms:
        usable = any(value for key, value in form.items() if key is not None) and np.isfinite(list(form.values())).all()
        if not usable or not form.keys() <= known:
            raise _not_linear(text)
    return forms


def _combine(first: _Form, second: _Form, scale: float) -> _Form:
    return {key: first.get(key, 0.0) + scale * second.get(key, 0.0) for key in first | second}


def _linear(node: ast.expr, text: str) -> _Form:
    match node:
        case ast.Name(name) if re.fullmatch(r"_c\d+_", name):
            return {int(name[2:-1]): 1.0}
        case ast.Constant(int() | float() as number) if abs(number) < 1e300:
            return {None: float(number)}
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return _combine({}, _linear(operand, text), -1.0 if isinstance(sign, ast.USub) else 1.0)
        case ast.BinOp(left, op, right):
            first, second = _linear(left, text), _linear(right, text)
            if isinstance(op, ast.Add | ast.Sub):
                return _combine(first, second, -1.0 if isinstance(op, ast.Sub) else 1.0)
            if isinstance(op, ast.Mult) and first.keys() == {None}:
                return _combine({}, second, first[None])
            if isinstance(op, ast.Mult) and second.keys() == {None}:
                return _combine({}, first, second[None])
            if isinstance(op, ast.Div) and second.keys() == {None} and second[None]:
                return _combine({}, first, 1 / second[None])
    raise _not_linear(text)


def _not_linear(text: str) -> SteelyardError:
    return SteelyardError(f"{quoted(text)} is not a linear hypothesis about coefficients, such as 'x1 = 2 * x2'.")


@dataclass(frozen=True)
class Wald:
    statistic: float
    """F, or chi-squared over its degrees of freedom."""
    df: int
    denominator_df: float
    std_error: float
    """Of the first restriction."""

    @property
    def p_value(self) -> float:
        if np.isinf(self.denominator_df):
            return float(special.chdtrc(self.df, self.statistic * self.df))
        return float(special.fdtrc(self.df, self.denominator_df, self.statistic))


def wald(
    matrix: sparse.csr_array, gaps: Floats, basis: sparse.csr_array, errors: Floats, uncertainty: Uncertainty
) -> Wald | None:
    """None if the covariance cannot support so many restrictions at once, as with few clusters."""
    shares = matrix.power(2) @ sparse.diags_array(np.nan_to_num(errors) ** 2)
    denominator = float(1 / np.mean(shares @ (1 / uncertainty.df) / shares.sum(axis=1)))
    thin = bool((abs(matrix) @ uncertainty.thin).any())
    working = matrix @ basis
    results = []
    for covariance in uncertainty.cautious if thin else (uncertainty.covariance,):
        square = np.hstack(
            [working @ covariance.times(working[at : at + 256].T.toarray()) for at in range(0, len(gaps), 256)]
        )
        results.append((_distance(square, gaps), float(np.sqrt(max(square[0, 0], 0)))))
    count = len(gaps)
    distances = [distance for distance, _ in results if distance is not None]
    if not distances:
        return None
    statistic = min(distances) / count
    if uncertainty.clusters is not None and count > 1:
        # Hotelling's correction: a covariance from few clusters is itself noisy in every direction.
        room = denominator - count + 1
        if room < 1:
            return None
        statistic, denominator = statistic * room / (room + count - 1), room
    return Wald(statistic, count, denominator, max(error for _, error in results))


def _distance(square: Floats, gaps: Floats) -> float | None:
    """gaps @ inverse(square) @ gaps, or None if the square is singular."""
    if not (square.diagonal() > 0).all():
        return None
    scale = square.diagonal() ** -0.5
    root, pivots, rank, _ = lapack.dpstrf(square * scale * scale[:, None], tol=1e-12, lower=True)
    if rank < len(gaps):
        return None
    return float((solve_triangular(root, (gaps * scale)[pivots - 1], lower=True) ** 2).sum())
