"""The loops behind `Matrix`. Each adds into `out`, and none checks bounds.

`dense` is (columns, rows). `codes` is (slots, rows) and holds column numbers, increasing down the
slots. `values` matches `codes`, or has no slots when every value is one.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from steelyard.contracts.arrays import Codes, Floats, Indices
from steelyard.kernels.compiling import kernel

# Rows per tile: enough to repay starting a loop, and few enough to stay in cache.
_TILE = 512


@intrinsic  # type: ignore[untyped-decorator]
def _add_four(typing: Any, array: Any, start: Any, scale: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """`array.flat[start:start + 4] += scale * (a, b, c, d)` as one vector operation.

    Numba vectorises loops only, and a scatter is limited by its number of stores.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(ir.DoubleType(), 4)

        def pack(numbers: Any) -> Any:
            packed = ir.Constant(vector, ir.Undefined)
            for lane, number in enumerate(numbers):
                packed = builder.insert_element(packed, number, ir.IntType(32)(lane))
            return packed

        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), vector.as_pointer())
        product = builder.fmul(pack([arguments[2]] * 4), pack(arguments[3:]), flags=["contract"])
        total = builder.fadd(builder.load(address, align=8), product, flags=["contract"])
        builder.store(total, address, align=8)

    return types.void(array, types.int64, *[types.float64] * 5), generate


@kernel
def add_gram(
    dense: Floats, codes: Codes, values: Floats, weights: Floats, square: Floats, lower: Floats, diagonal: Floats
) -> None:
    """X'diag(w)X, a tile of rows at a time so that each is fetched from memory once.

    Products of dense columns go to `square`, which has two spare rows and columns; if it is empty,
    they are left out. All others go to `lower` and `diagonal`.
    """
    weighted = np.empty(_TILE)
    for start in range(0, len(weights), _TILE):
        stop = min(len(weights), start + _TILE)
        if len(square):
            _add_dense_products(dense, start, weights[start:stop], square)
        w = weighted[: stop - start]
        for k in range(len(codes)):
            slot = codes[k, start:stop]
            for i in range(len(w)):
                value = values[k, start + i] if len(values) else 1.0
                w[i] = weights[start + i] * value
                diagonal[slot[i]] += w[i] * value
            add_dense_by_code(dense, start, slot, w, lower)
            for earlier in range(k):
                other = codes[earlier, start:stop]
                for i in range(len(w)):
                    lower[slot[i], other[i]] += w[i] * (values[earlier, start + i] if len(values) else 1.0)


@kernel
def _add_dense_products(dense: Floats, start: int, w: Floats, out: Floats) -> None:
    """The lower triangle, three columns by three, which just fills the vector registers."""
    stop, last = start + len(w), len(dense) - 1
    for a in range(0, len(dense), 3):
        x0, x1, x2 = dense[a, start:stop], dense[min(a + 1, last), start:stop], dense[min(a + 2, last), start:stop]
        for b in range(0, a + 1, 3):
            y0, y1, y2 = dense[b, start:stop], dense[min(b + 1, last), start:stop], dense[min(b + 2, last), start:stop]
            s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = 0.0
            for i in range(len(w)):
                p, q, r = x0[i] * w[i], x1[i] * w[i], x2[i] * w[i]
                s00, s01, s02 = s00 + p * y0[i], s01 + p * y1[i], s02 + p * y2[i]
                s10, s11, s12 = s10 + q * y0[i], s11 + q * y1[i], s12 + q * y2[i]
                s20, s21, s22 = s20 + r * y0[i], s21 + r * y1[i], s22 + r * y2[i]
            for row, sums in enumerate(((s00, s01, s02), (s10, s11, s12), (s20, s21, s22))):
                for place in range(3):
                    out[a + row, b + place] += sums[place]


@kernel
def add_dense_by_code(dense: Floats, start: int, codes: Codes, weights: Floats, out: Floats) -> None:
    """out[codes[i], :width] += weights[i] * D[start + i], for one vector of codes."""
    width, stop, stride = len(dense), start + len(codes), out.shape[1]
    fours = width - width % 4
    for j in range(0, fours, 4):
        x0, x1 = dense[j, start:stop], dense[j + 1, start:stop]
        x2, x3 = dense[j + 2, start:stop], dense[j + 3, start:stop]
        for i in range(len(codes)):
            _add_four(out, np.int64(codes[i]) * stride + j, weights[i], x0[i], x1[i], x2[i], x3[i])
    for j in range(fours, width):
        x, target = dense[j, start:stop], out[:, j]
        for i in range(len(codes)):
            target[codes[i]] += weights[i] * x[i]


@kernel
def add_by_two_codes(first: Codes, second: Codes, weights: Floats, out: Floats) -> None:
    for i in range(len(weights)):
        out[first[i], second[i]] += weights[i]


@kernel
def add_by_code(codes: Codes, weights: Floats, out: Floats) -> None:
    for i in range(len(weights)):
        out[codes[i]] += weights[i]


@kernel
def add_lookups(codes: Codes, values: Floats, vector: Floats, out: Floats) -> None:
    """The slots' share of X @ vector."""
    for k in range(len(codes)):
        slot = codes[k]
        if len(values):
            for i in range(len(out)):
                out[i] += vector[slot[i]] * values[k, i]
        else:
            for i in range(len(out)):
                out[i] += vector[slot[i]]


@kernel
def add_own_products(
    dense: Floats, codes: Codes, values: Floats, square: Floats, dense_scale: float, out: Floats
) -> None:
    """out[k, i] += square[codes[k, i]] @ X[i], with the dense part of X[i] times `dense_scale`."""
    width, rows = dense.shape
    fours = width - width % 4
    for start in range(0, rows, _TILE):
        stop = min(rows, start + _TILE)
        for k in range(len(codes)):
            slot, total = codes[k, start:stop], out[k, start:stop]
            for j in range(0, fours, 4):
                x0, x1 = dense[j, start:stop], dense[j + 1, start:stop]
                x2, x3 = dense[j + 2, start:stop], dense[j + 3, start:stop]
                four = square[:, j:]
                for i in range(len(slot)):
                    line = four[slot[i]]
                    total[i] += dense_scale * (line[0] * x0[i] + line[1] * x1[i] + line[2] * x2[i] + line[3] * x3[i])
            for j in range(fours, width):
                x, entries = dense[j, start:stop], square[:, j]
                for i in range(len(slot)):
                    total[i] += dense_scale * entries[slot[i]] * x[i]
            for other in range(len(codes)):
                second = codes[other, start:stop]
                for i in range(len(slot)):
                    total[i] += square[slot[i], second[i]] * (values[other, start + i] if len(values) else 1.0)


@kernel
def add_dense_forms(dense: Floats, square: Floats, out: Floats) -> None:
    """out[i] += D[i] @ square @ D[i], from the lower triangle of a symmetric square."""
    width, rows = dense.shape
    for start in range(0, rows, _TILE):
        stop = min(rows, start + _TILE)
        total = out[start:stop]
        for a in range(width):
            x = dense[a, start:stop]
            for b in range(0, a + 1, 4):
                y0, y1 = dense[b, start:stop], dense[min(b + 1, a), start:stop]
                y2, y3 = dense[min(b + 2, a), start:stop], dense[min(b + 3, a), start:stop]
                c0, c1 = _folded(square, a, b), _folded(square, a, b + 1)
                c2, c3 = _folded(square, a, b + 2), _folded(square, a, b + 3)
                for i in range(len(total)):
                    total[i] += x[i] * (c0 * y0[i] + c1 * y1[i] + c2 * y2[i] + c3 * y3[i])


@kernel
def _folded(square: Floats, row: int, column: int) -> float:
    return 0.0 if column > row else square[row, column] * (1.0 if column == row else 2.0)


@kernel
def add_group_grams(
    entries: Floats, places: Indices, weights: Floats, starts: Indices, sizes: Indices, out: Floats
) -> None:
    """Add each row's outer product to the lower triangle of its group's square, kept flat in `out`.

    Row i has `entries[i]` at the increasing `places[i]` of a square with side `sizes[i]` that
    begins at `starts[i]`.
    """
    for i in range(len(entries)):
        x, place = entries[i], places[i]
        for a in range(len(x)):
            line = out[starts[i] + place[a] * sizes[i] :]
            scaled = weights[i] * x[a]
            for b in range(a + 1):
                line[np.uint64(place[b])] += scaled * x[b]
