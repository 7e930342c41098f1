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

# Rows per tile: a tile of 20 columns stays in the first-level cache.
_TILE = 256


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
def add_narrow_gram(dense: Floats, weights: Floats, out: Floats) -> None:
    """The lower triangle of D'diag(w)D, three columns by three. `out` has two spare rows and columns."""
    width, rows = dense.shape
    last = width - 1
    for start in range(0, rows, _TILE):
        stop = min(rows, start + _TILE)
        w = weights[start:stop]
        for a in range(0, width, 3):
            x0 = dense[a, start:stop]
            x1 = dense[min(a + 1, last), start:stop]
            x2 = dense[min(a + 2, last), start:stop]
            for b in range(0, a + 1, 3):
                y0 = dense[b, start:stop]
                y1 = dense[min(b + 1, last), start:stop]
                y2 = dense[min(b + 2, last), start:stop]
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
def add_dense_by_code(dense: Floats, codes: Codes, weights: Floats, out: Floats) -> None:
    """out[codes[i], :width] += w[i] * D[i], for one vector of codes."""
    width, rows = dense.shape
    stride = out.shape[1]
    fours = width - width % 4
    for j in range(0, fours, 4):
        x0, x1, x2, x3 = dense[j], dense[j + 1], dense[j + 2], dense[j + 3]
        for i in range(rows):
            _add_four(out, np.int64(codes[i]) * stride + j, weights[i], x0[i], x1[i], x2[i], x3[i])
    for j in range(fours, width):
        x, target = dense[j], out[:, j]
        for i in range(rows):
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
    for k in range(len(codes)):
        for i in range(rows):
            line = square[codes[k, i]]
            total = 0.0
            for j in range(width):
                total += line[j] * dense[j, i]
            total *= dense_scale
            for other in range(len(codes)):
                total += line[codes[other, i]] * (values[other, i] if len(values) else 1.0)
            out[k, i] += total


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
