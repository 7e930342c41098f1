"""A block of a design matrix, with factors kept as codes instead of dummies."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import iadd

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, hstack

from steelyard.contracts.arrays import Codes, Flags, Floats, Indices
from steelyard.kernels import loops

# Up to this many columns our own loop beats BLAS, which must first scale and repack the block.
_NARROW = 60
_PANEL_ROWS = 1000


@dataclass(frozen=True)
class Layout:
    """Dense columns come first. Each *slot* then owns a run of columns, of which a row uses one.

    Last come any sparse columns, of which a row uses a few. A layout that has those has no X'WX.
    """

    dense: int
    slots: tuple[int, ...] = ()
    sparse: int = 0

    @cached_property
    def starts(self) -> tuple[int, ...]:
        """The first column of each slot, and last the end of the slots."""
        return tuple(int(start) for start in np.cumsum([self.dense, *self.slots]))

    @property
    def width(self) -> int:
        return self.starts[-1] + self.sparse

    @property
    def corner(self) -> int:
        """Columns before the last slot. Past these, X'WX is diagonal."""
        return self.starts[-2] if self.slots else self.dense


@dataclass(frozen=True, eq=False)
class Window:
    """The entries of a square that a row of X can meet, since it uses one column of the last slot."""

    left: Floats
    """Its first `corner` columns."""
    top: Floats
    """Its first `corner` lines."""
    diagonal: Floats

    @classmethod
    def symmetric(cls, left: Floats, diagonal: Floats) -> Window:
        return cls(np.ascontiguousarray(left), np.ascontiguousarray(left.T), diagonal)


class Dense:
    """Columns that stay wherever the reader put them, and are shifted as they are used.

    Copying them side by side would cost as much as the arithmetic that follows.
    """

    def __init__(self, lines: Sequence[Floats] | Floats, shifts: Floats | None = None) -> None:
        self.rows = len(lines[0])
        self._shifts = shifts
        if isinstance(lines, np.ndarray):
            self._lines: Sequence[Floats] | Floats = np.ascontiguousarray(lines, np.float64)
            addresses = self._lines.ctypes.data + 8 * self.rows * np.arange(len(lines))
        else:
            self._lines = [np.ascontiguousarray(line, np.float64) for line in lines]
            if any(len(line) != self.rows for line in lines):
                raise ValueError("columns differ in length")
            addresses = np.array([line.ctypes.data for line in self._lines], np.int64)
        self.located = (addresses, np.zeros(len(lines)) if shifts is None else shifts)
        """What the kernels take. The addresses are good for as long as this object lives."""

    def __reduce__(self) -> tuple[type, tuple[Floats]]:
        return Dense, (self.array(),)

    def part(self, lines: Indices | slice, start: int, stop: int) -> Dense:
        """Some of the columns and a run of the rows, where they are."""
        some = copy.copy(self)
        some._shifts = self.located[1][lines]
        some.rows, some.located = stop - start, (self.located[0][lines] + 8 * start, some._shifts)
        return some

    def reach(self) -> Floats:
        """The largest size of each shifted column."""
        sizes = np.zeros(len(self.located[0]))
        loops.raise_to_sizes(*self.located, self.rows, sizes)
        return sizes

    def array(self, rows: Indices | None = None) -> Floats:
        """The shifted values, one column of X to a line. Not to be altered."""
        if isinstance(self._lines, np.ndarray) and self._shifts is None:
            return self._lines if rows is None else self._lines.take(rows, 1)
        stacked = np.empty((len(self.located[0]), self.rows if rows is None else len(rows)))
        if rows is None:
            loops.load(*self.located, 0, np.ones(self.rows), stacked)
        else:
            loops.load_rows(*self.located, self.rows, np.ascontiguousarray(rows, np.int64), stacked)
        return stacked

    def halved(self) -> NDArray[np.float32]:
        """As `array`, in 32 bits."""
        stacked = np.empty((len(self.located[0]), self.rows), np.float32)
        loops.load(*self.located, 0, np.ones(self.rows), stacked)
        return stacked


def sparse_slots(codes: Codes, values: Floats, width: int) -> csr_array:
    rows, entries = codes.shape[1], values if len(values) else np.ones(codes.shape)
    starts = (len(codes) * np.arange(rows + 1)).astype(np.int32 if codes.size < 2**31 else np.int64)
    return csr_array((entries.T.ravel(), codes.T.ravel().astype(starts.dtype), starts), (rows, width))


@dataclass(frozen=True, eq=False)
class Matrix:
    """Rows of X. Arrays are C-ordered, with one *column of X* to a line."""

    layout: Layout
    dense: Dense
    codes: Codes
    """For each slot, the column of X that each row uses."""
    values: Floats
    """The entry in that column; no lines at all when every entry is one."""
    sparse: csr_array | None = None

    @classmethod
    def of_columns(cls, layout: Layout, columns: Indices, lines: Floats) -> Matrix:
        """Zero but for these columns, no two of which share a slot."""
        entries, leading = np.zeros((layout.dense + len(layout.slots), lines.shape[1])), columns < layout.dense
        slots = np.searchsorted(layout.starts, columns[~leading], "right") - 1
        codes = np.repeat(np.array(layout.starts[: len(layout.slots)], np.uint32)[:, None], lines.shape[1], 1)
        entries[columns[leading]], entries[layout.dense + slots] = lines[leading], lines[~leading]
        codes[slots] = columns[~leading, None]
        return cls(layout, Dense(entries[: layout.dense]), codes, entries[layout.dense :])

    def lines(self, leading: Sequence[Floats]) -> Floats:
        """One array for a scratch file: these lines, and then everything here but the sparse columns."""
        width = len(leading) + self.layout.dense
        lines = np.empty((width + len(self.codes) + len(self.values), len(self)))
        lines[: len(leading)], lines[width:] = leading, np.concatenate([self.codes, self.values])
        loops.load(*self.dense.located, 0, np.ones(len(self)), lines[len(leading) : width])
        return lines

    @classmethod
    def of_lines(cls, layout: Layout, lines: Floats) -> Matrix:
        """From what followed the leading lines."""
        dense, codes, values = np.split(lines, [layout.dense, layout.dense + len(layout.slots)])
        return cls(layout, Dense(dense), codes.astype(np.uint32), values)

    def __len__(self) -> int:
        return self.dense.rows

    def take(self, rows: Indices) -> Matrix:
        codes, values = self.codes.take(rows, 1), self.values.take(rows, 1)
        return Matrix(self.layout, Dense(self.dense.array(rows)), codes, values, self._sparse_rows(rows))

    def _sparse_rows(self, rows: Indices | slice) -> csr_array | None:
        return None if self.sparse is None else self.sparse[rows]

    def between(self, start: int, stop: int) -> Matrix:
        codes, values = self.codes[:, start:stop].copy(), self.values[:, start:stop].copy()
        return Matrix(
            self.layout, self.dense.part(slice(None), start, stop), codes, values, self._sparse_rows(slice(start, stop))
        )

    def with_dense(self, lines: Floats) -> Matrix:
        """With more dense columns after its own."""
        layout = replace(self.layout, dense=self.layout.dense + len(lines))
        return Matrix(layout, Dense([*self.dense.array(), *lines]), self.codes + np.uint32(len(lines)), self.values)

    def select(self, dense: Indices) -> Matrix:
        """With only these dense columns, which are in order, and every slot."""
        if not (dropped := self.layout.dense - len(dense)):
            return self
        layout = Layout(len(dense), self.layout.slots)
        return Matrix(layout, self.dense.part(dense, 0, len(self)), self.codes - np.uint32(dropped), self.values)

    def squared(self) -> Matrix:
        squares = None if self.sparse is None else self.sparse.copy()
        if squares is not None:
            squares.data **= 2
        return Matrix(self.layout, Dense(self.dense.array() ** 2), self.codes, self.values**2, squares)

    def _in_slot(self, slot: int, weights: Floats) -> Floats:
        return weights * self.values[slot] if len(self.values) else weights

    def entries(self) -> tuple[Floats, Indices]:
        """Each row's stored entries and their columns, as two (dense + slots, rows) arrays."""
        dense, values = self.dense.array(), self.values if len(self.values) else np.ones(self.codes.shape)
        leading = np.broadcast_to(np.arange(len(dense))[:, None], dense.shape)
        return np.concatenate([dense, values]), np.concatenate([leading, self.codes], dtype=np.int64)

    def finite_rows(self) -> Flags:
        """One NaN or infinity spoils a row's sum."""
        sums = self.values.sum(0)
        loops.add_times(*self.dense.located, np.ones(self.layout.dense), sums)
        return np.isfinite(sums)

    def times(self, vector: Floats) -> Floats:
        """X @ vector."""
        product = np.zeros(len(self))
        loops.add_times(*self.dense.located, vector, product)
        loops.add_lookups(self.codes, self.values, vector, product)
        return product if self.sparse is None else product + self.sparse @ vector[self.layout.starts[-1] :]

    def to_sparse(self) -> csr_array:
        entries, columns = self.entries()
        starts = len(entries) * np.arange(len(self) + 1)
        return csr_array((entries.T.ravel(), columns.T.ravel(), starts), (len(self), self.layout.width))

    def beyond_dense(self) -> csr_array:
        """The slots' columns and the sparse ones."""
        width = sum(self.layout.slots)
        slots = sparse_slots(self.codes - np.uint32(self.layout.dense), self.values, width)
        return slots if self.sparse is None else hstack([slots, self.sparse], "csr") if width else self.sparse

    def transposed_times(self, vector: Floats) -> Floats:
        """X' @ vector."""
        product = np.zeros(self.layout.width)
        loops.add_transposed_times(*self.dense.located, vector, product)
        for slot, codes in enumerate(self.codes):
            loops.add_by_code(codes, self._in_slot(slot, vector), product)
        if self.sparse is not None:
            product[self.layout.starts[-1] :] = self.sparse.T @ vector
        return product

    def add_gram(self, weights: Floats, lower: Floats, diagonal: Floats) -> None:
        """Add X'diag(weights)X, for weights that are not negative.

        `lower` is (width, corner) and is meaningful below its diagonal only.
        """
        width = self.layout.dense
        square = np.zeros((width + 2, width + 2) if width <= _NARROW else (0, 0))
        if width <= _NARROW or len(self.codes):
            loops.add_gram(*self.dense.located, self.codes, self.values, weights, (square, lower, diagonal))
        if width > _NARROW:
            products = (panel @ panel.T for panel in self._panels(np.sqrt(weights)))
            square = reduce(iadd, products) if len(self) else np.zeros((width, width))
        lower[:width, :width] += square[:width, :width]
        diagonal[:width] += square.diagonal()[:width]

    def _panels(self, scales: Floats) -> Iterator[Floats]:
        """The dense columns times `scales`, in runs of rows that BLAS will find in the cache."""
        for start in range(0, len(self), _PANEL_ROWS):
            panel = np.empty((self.layout.dense, min(_PANEL_ROWS, len(self) - start)))
            loops.load(*self.dense.located, start, scales[start : start + _PANEL_ROWS], panel)
            yield panel

    def add_group_sums(self, weights: Floats, groups: Codes, out: Floats) -> None:
        """out[g] += the weighted sum of the rows in group g. A narrow `out` takes the dense part only."""
        loops.add_dense_by_code(*self.dense.located, groups, weights, out)
        if out.shape[1] > self.layout.dense:
            for slot, codes in enumerate(self.codes):
                loops.add_by_two_codes(groups, codes, self._in_slot(slot, weights), out)
        if (x := self.sparse) is not None:
            sizes, first = np.diff(x.indptr), np.uint32(self.layout.starts[-1])
            columns = x.indices.astype(np.uint32) + first
            loops.add_by_two_codes(np.repeat(groups, sizes), columns, np.repeat(weights, sizes) * x.data, out)

    def own_products(self, square: Window) -> Matrix:
        """X @ square.T, at the places where X stores an entry and nowhere else."""
        width = self.layout.dense
        dense, values = square.left[:width, :width] @ self.dense.array(), np.zeros(self.codes.shape)
        if len(self.codes):
            for line, products in zip(square.top, dense, strict=False):
                loops.add_lookups(self.codes, self.values, line, products)
            loops.add_dense_lookups(*self.dense.located, self.codes, square.left, np.empty(0), values)
            loops.add_slot_lookups(self.codes, self.values, square.left, square.top, square.diagonal, values)
        return Matrix(self.layout, Dense(dense), self.codes, values)

    def quadratic_forms(self, square: Window) -> Floats:
        """The diagonal of X @ square @ X', for a symmetric square."""
        forms, products = self._dense_forms(square)
        # By symmetry, dense-by-slot terms are met twice.
        products *= 2
        loops.add_slot_lookups(self.codes, self.values, square.left, square.top, square.diagonal, products)
        for slot, line in enumerate(products):
            forms += self._in_slot(slot, line)
        return forms

    def _dense_forms(self, square: Window) -> tuple[Floats, Floats]:
        """Each row's form in the dense columns; and for each slot, its line of the square times those columns."""
        width = self.layout.dense
        forms, products = np.zeros(len(self) if width <= _NARROW else 0), np.zeros(self.codes.shape)
        if width <= _NARROW or len(self.codes):
            loops.add_dense_lookups(*self.dense.located, self.codes, square.left, forms, products)
        if width > _NARROW and len(self):
            corner = np.ascontiguousarray(square.left[:width, :width])
            forms = np.concatenate([np.einsum("ji,ji->i", corner @ p, p) for p in self._panels(np.ones(len(self)))])
        return forms, products
