"""A learned, frozen design: turns the values of a formula's variables into a Matrix.

Fitting happens in a *working basis*: numbers are shifted to near zero and, where they are nearly
dependent, rotated apart. `basis.py` maps coefficients back to the ones that the user asked for.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import mul

import numpy as np
import polars as pl
from scipy import sparse
from scipy.linalg import solve_triangular

from steelyard.contracts.arrays import Codes, Flags, Floats
from steelyard.design.columns import Columns, Product
from steelyard.kernels.keys import ABSENT
from steelyard.kernels.matrix import Dense, Matrix
from steelyard.sources.table import MOST_FRAME_ROWS
from steelyard.summaries.triangle import upper_triangle

# A column that differs from a mix of earlier ones by less than this share of its size is rounding.
_ROUNDING = 1e-13
_SHIFT_ROWS = 501
_ONES = np.ones(MOST_FRAME_ROWS)


@dataclass(frozen=True, eq=False)
class Encoded:
    x: Matrix
    """Every row; those that are not `usable` hold nonsense."""
    usable: Flags
    places: dict[int, Codes]
    """For each factor, the level of each row, or ABSENT."""


@dataclass(frozen=True, eq=False)
class Design:
    columns: Columns
    shifts: Floats
    """Subtracted from each dense column, and then from each slot's values."""
    triangle: Floats | None = None
    """R, where the working columns are the shifted ones times its inverse."""
    dependent: tuple[int, ...] = ()
    """Dense columns that earlier ones determine. They are zero in the working basis, where the triangle would leave
    what those do not explain."""

    @classmethod
    def unshifted(cls, columns: Columns) -> Design:
        return cls(columns, np.zeros(len(columns.dense) + len(columns.slots)))

    @property
    def row_bytes(self) -> int:
        columns = self.columns
        words = sum(variable.hashed.row_bytes for variable in columns.variables if variable.hashed)
        return 8 * len(columns.dense) + len(columns.slots) * (12 if self._has_values else 4) + words

    @property
    def _has_values(self) -> bool:
        return any(slot.numbers for slot in self.columns.slots)

    def encode(self, values: Sequence[pl.Series], rows: int) -> Encoded:
        """`values` holds the compiled variables, in order."""
        columns = self.columns
        numbers: dict[int, list[Floats]] = {}
        places: dict[int, Codes] = {}
        usable, words = np.ones(rows, bool), []
        for index, (variable, series) in enumerate(zip(columns.variables, values, strict=True)):
            if variable.levels:
                places[index] = variable.levels.find(series)
                usable &= places[index] != ABSENT
            elif variable.hashed:
                words.append(variable.hashed.matrix(series))
                usable &= series.is_not_null().to_numpy()
            else:
                plain = series.to_numpy()
                numbers[index] = variable.curve.columns(plain) if variable.curve else [plain]

        ones = _ONES[:rows] if rows <= len(_ONES) else np.ones(rows)

        def multiply(one: Product) -> Floats:
            return reduce(mul, (numbers[index][k] for index, k in one.numbers)) if one.numbers else ones

        width = len(columns.dense)
        dense = Dense([multiply(one) for one in columns.dense], self.shifts[:width])
        codes = np.empty((len(columns.slots), rows), np.uint32)
        entries = np.empty((len(columns.slots) * self._has_values, rows))
        for place, slot in enumerate(columns.slots):
            np.add(self._cells(slot, places), columns.starts[slot], out=codes[place])
            if len(entries):
                np.subtract(multiply(slot), self.shifts[width + place], out=entries[place])
        x = Matrix(
            columns.layout, dense, codes, entries, sparse.hstack(words, "csr") if words[1:] else next(iter(words), None)
        )
        usable &= x.finite_rows()
        return Encoded(
            x if self.triangle is None or not rows else replace(x, dense=self._rotate(dense)), usable, places
        )

    def _cells(self, slot: Product, places: dict[int, Codes]) -> Codes:
        cells = places[slot.factors[0]]
        for index in slot.factors[1:]:
            cells = cells * np.uint32(self.columns.variables[index].width) + places[index]
        return cells

    def _rotate(self, dense: Dense) -> Dense:
        rotated = solve_triangular(self.triangle, dense.array(), trans="T", check_finite=False)
        rotated[list(self.dependent)] = 0.0
        return Dense(rotated)

    def centred_on(self, x: Matrix, slots: bool = True) -> Design:
        """Shifted to the middle of some unshifted rows. Any shift gives the same fit; a near one, more digits.

        A level absorbs the shift of a number in its slot, which will not do if the level is penalised.
        """
        some = x.take(np.arange(0, len(x), -(-len(x) // _SHIFT_ROWS)))
        middles = np.sort(some.entries()[0], axis=1)[:, len(some) // 4 : len(some) - len(some) // 4].mean(1)
        movable = [
            self.columns.anchor(one) is not None and (slots or not one.factors)
            for one in self.columns.dense + self.columns.slots
        ]
        return replace(self, shifts=np.where(movable, middles, 0.0))

    def rotated_by(self, r: Floats) -> tuple[Design, Floats]:
        """The design whose dense columns are orthonormal, given the R of the present ones.

        Also returns the matrix that carries present coefficients over to it.
        """
        width = len(r)
        r = r / np.abs(r[0, 0])
        sizes = np.hypot(np.linalg.norm(r, axis=0), self.shifts[:width])
        # Without a constant in the model, no column may be measured against it.
        first = 0 if self.columns.has_constant else 1
        carry, kept = np.zeros((width, width)), []
        carry[0, 0] = 1.0
        rest = upper_triangle(r[:, first:])
        for column in range(first, width):
            if abs(rest[0, 0]) > _ROUNDING * sizes[column]:
                kept.append(column)
                carry[column, column:] = rest[0] * np.sign(rest[0, 0])
                rest = rest[1:, 1:]
            elif column + 1 < width:
                rest = upper_triangle(rest[:, 1:])
        dependent = sorted(set(range(1, width)) - set(kept))
        triangle = carry.copy()
        triangle[dependent, dependent] = 1.0
        return replace(self, triangle=triangle, dependent=tuple(dependent)), carry
