"""A design as plain data, and back. Expressions are stored as text and parsed again, never run."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from steelyard.contracts.arrays import Floats
from steelyard.design.columns import Columns
from steelyard.design.design import Design
from steelyard.design.expression import Expression
from steelyard.design.formula import MOST_COEFFICIENTS, MOST_INTERACTING
from steelyard.design.variables import Levels, Variable, parse_variable
from steelyard.kernels.matrix import Layout
from steelyard.summaries.gram import Gram

Record = dict[str, Any]


def array(value: object, shape: tuple[int, ...], dtype: type = float) -> NDArray[Any]:
    """Kernels do not check bounds, so an array from a file must be just what they expect."""
    if not isinstance(value, np.ndarray) or value.shape != shape or value.dtype != np.dtype(dtype):
        raise ValueError("an array has the wrong shape or type")
    return np.require(value, requirements=["C", "W"])


def matrix_to_record(matrix: Floats | sparse.csr_array | None) -> object:
    if matrix is None or isinstance(matrix, np.ndarray):
        return matrix
    rows = sparse.csr_array(matrix)
    return {"data": rows.data, "indices": rows.indices, "indptr": rows.indptr}


def matrix_from_record(record: Any, shape: tuple[int, int]) -> Floats | sparse.csr_array:
    if not isinstance(record, dict):
        return array(record, shape)
    matrix = sparse.csr_array((record["data"], record["indices"], record["indptr"]), shape, float)
    matrix.check_format(full_check=True)
    return matrix


def expression_to_record(expression: Expression) -> Record:
    return {"text": expression.text, "columns": expression.columns}


def expression_from_record(record: Record) -> Expression:
    return Expression.parse(record["text"], record["columns"])


def variable_to_record(variable: Variable) -> Record:
    return expression_to_record(variable.expression) | {
        "scalings": variable.expression.scalings,
        "curve": variable.curve and asdict(variable.curve),
        "levels": variable.levels and asdict(variable.levels),
        "hashed": variable.hashed and variable.hashed.to_record(),
    }


def variable_from_record(record: Record) -> Variable:
    variable = parse_variable(record["text"], record["columns"], "the saved model")
    scalings = tuple((float(centre), float(divisor)) for centre, divisor in record["scalings"])
    variable = replace(variable, expression=replace(variable.expression, scalings=scalings))
    curve = variable.curve and variable.curve.restored(record["curve"])
    if curve and len(curve.columns(np.zeros(len(variable.expression.parts)).squeeze()[None])) != curve.width:
        raise ValueError("a curve has the wrong number of columns")
    levels = record["levels"] and levels_from_record(record["levels"])
    hashed = variable.hashed and variable.hashed.restored(record["hashed"])
    return replace(variable, curve=curve, levels=levels or None, hashed=hashed)


def outcome_from_record(record: Record) -> Variable:
    scalings = tuple((float(centre), float(divisor)) for centre, divisor in record["scalings"])
    expression = replace(expression_from_record(record), scalings=scalings)
    return Variable(
        expression.text.strip("`"), expression, levels=record["levels"] and levels_from_record(record["levels"])
    )


def gram_from_record(record: Record, layout: Layout) -> Gram:
    gram = Gram(layout)
    gram.lower, gram.diagonal = array(record["lower"], gram.lower.shape), array(record["diagonal"], (layout.width,))
    return gram


def levels_from_record(record: Record) -> Levels:
    levels = Levels(record["type"], tuple(record["values"]))
    if not levels.are_distinct():
        raise ValueError("a factor's levels repeat")
    return levels


def design_to_record(design: Design) -> Record:
    return {
        "variables": [variable_to_record(variable) for variable in design.columns.variables],
        "terms": design.columns.terms,
        "shifts": design.shifts,
        "triangle": design.triangle,
        "dependent": design.dependent,
    }


def design_from_record(record: Record) -> Design:
    variables = tuple(map(variable_from_record, record["variables"]))
    terms = tuple(tuple(range(len(variables))[index] for index in term) for term in record["terms"])
    if len(terms) > MOST_COEFFICIENTS or max(map(len, terms)) > MOST_INTERACTING:
        raise ValueError("it has too many terms")
    columns = Columns(variables, terms)
    if sum(columns.widths.values()) > MOST_COEFFICIENTS:
        raise ValueError("it has too many columns")
    dense = columns.layout.dense
    return Design(
        columns,
        array(record["shifts"], (dense + len(columns.slots),)),
        None if record["triangle"] is None else array(record["triangle"], (dense, dense)),
        tuple(range(dense)[index] for index in record["dependent"]),
    )
