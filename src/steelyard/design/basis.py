"""From coefficients of the working columns back to those of the columns that the user wrote."""

from collections.abc import Callable
from math import prod

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular

from steelyard.contracts.arrays import Flags, Indices
from steelyard.design.design import Design


def user_basis(
    design: Design, active: Flags, occupied: Flags, dependence: Callable[[Indices], sparse.csr_array]
) -> sparse.csr_array:
    """The matrix M with user coefficients = M @ working coefficients, both zero where not `active`.

    `dependence(columns)` gives, for each, a mix of it and the active columns that is zero in every row.
    """
    undo = undo_shifts(design)
    basis = undo @ sparse.diags_array(active.astype(float))
    # Undoing a shift may load a column that has no coefficient, such as a reference level.
    # Move that load on to the active columns that determine it.
    loaded = abs(basis).sum(axis=1) > 0
    loaded[1 : design.columns.layout.dense] = design.triangle is not None
    loaded[list(design.dependent)] = False
    helpers = np.flatnonzero(loaded & ~active & occupied)
    if len(helpers):
        zeros = undo @ dependence(helpers)
        basis = basis - zeros @ (sparse.csr_array(np.linalg.inv(zeros[helpers].toarray())) @ basis[helpers])
    return sparse.csr_array(sparse.diags_array(active.astype(float)) @ basis)


def undo_shifts(design: Design) -> sparse.csr_array:
    columns = design.columns
    width, dense = columns.layout.width, columns.layout.dense
    targets, sources, amounts = [np.arange(width)], [np.arange(width)], [np.ones(width)]
    for one, shift in zip(columns.dense + columns.slots, design.shifts, strict=True):
        if shift and (anchor := columns.anchor(one)):
            cells = np.arange(prod(columns.shape(one)))
            targets.append(columns.starts[anchor] + cells)
            sources.append(columns.starts[one] + cells)
            amounts.append(np.full(len(cells), -shift))
    places = (np.concatenate(targets), np.concatenate(sources))
    undo = sparse.csr_array((np.concatenate(amounts), places), shape=(width, width))
    if design.triangle is None:
        return undo
    inverse = solve_triangular(design.triangle, np.eye(dense))
    return undo @ sparse.block_diag([sparse.csr_array(inverse), sparse.eye_array(width - dense)], format="csr")


def touched_by(basis: sparse.csr_array, directions: sparse.csr_array) -> Flags:
    """The user coefficients that change along any of these directions in the working basis."""
    return (abs(basis @ directions) - 1e-7 * (abs(basis) @ abs(directions)) > 0).sum(axis=1) > 0
