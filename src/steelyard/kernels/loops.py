"""The loops behind `Matrix`. Each adds into `out`, and none checks bounds.

Dense columns arrive as `addresses`, each of as many floats as there are rows, and `shifts` to subtract.
`codes` is (slots, rows) and holds column numbers, increasing down the slots. `values` matches `codes`,
or has no slots when every value is one.
"""

import numpy as np
from numba import carray

from steelyard.contracts.arrays import Codes, Floats, Indices
from steelyard.kernels.compiling import kernel
from steelyard.kernels.intrinsics import add_four, floats_at, shifted

# Rows per tile: enough to repay starting a loop, and few enough to stay in cache.
_TILE = 512


@kernel
def _new_tile(width: int) -> Floats:
    """Spare lines of zeros let loops take three or four columns at a time; spare rows stagger the cache sets."""
    return np.zeros((width + 3, _TILE + 8))


@kernel
def load(addresses: Indices, shifts: Floats, start: int, scales: Floats, tile: np.ndarray) -> None:
    """Fetch as many rows as there are `scales`, and multiply them by those."""
    for j in range(len(addresses)):
        x, line, shift = carray(floats_at(addresses[j] + 8 * start), len(scales)), tile[j], shifts[j]
        for i in range(len(scales)):
            line[i] = shifted(x[i], shift) * scales[i]


@kernel
def load_rows(addresses: Indices, shifts: Floats, count: int, rows: Indices, out: Floats) -> None:
    for j in range(len(addresses)):
        x, line, shift = carray(floats_at(addresses[j]), count), out[j], shifts[j]
        for i in range(len(rows)):
            line[i] = shifted(x[np.uint64(rows[i])], shift)


@kernel
def add_times(addresses: Indices, shifts: Floats, vector: Floats, out: Floats) -> None:
    """The dense columns' share of X @ vector."""
    for start in range(0, len(out), 4 * _TILE):
        total = out[start : start + 4 * _TILE]
        for j in range(len(addresses)):
            x, shift, multiplier = carray(floats_at(addresses[j] + 8 * start), len(total)), shifts[j], vector[j]
            for i in range(len(total)):
                total[i] += shifted(x[i], shift) * multiplier


@kernel
def add_transposed_times(addresses: Indices, shifts: Floats, vector: Floats, out: Floats) -> None:
    """The dense columns' share of X' @ vector."""
    for j in range(len(addresses)):
        x, shift, total = carray(floats_at(addresses[j]), len(vector)), shifts[j], 0.0
        for i in range(len(vector)):
            total += shifted(x[i], shift) * vector[i]
        out[j] += total


@kernel
def raise_to_sizes(addresses: Indices, shifts: Floats, rows: int, out: Floats) -> None:
    for j in range(len(addresses)):
        x, shift, largest = carray(floats_at(addresses[j]), rows), shifts[j], np.int64(0)
        # Positive floats sort as their bits do, and only an integer maximum vectorises.
        for i in range(rows):
            bits = np.float64(abs(x[i] - shift)).view(np.int64)
            largest = bits if bits > largest else largest
        out[j] = max(out[j], np.int64(largest).view(np.float64))


@kernel
def add_gram(
    addresses: Indices,
    shifts: Floats,
    codes: Codes,
    values: Floats,
    weights: Floats,
    out: tuple[Floats, Floats, Floats],
) -> None:
    """X'diag(w)X into (square, lower, diagonal).

    Products of dense columns go to `square`, which has two spare rows and columns; if it is empty,
    they are left out.
    """
    square, lower, diagonal = out
    width = len(addresses)
    tile, roots, scaled = _new_tile(width), np.empty(_TILE), np.empty((len(codes), _TILE))
    for start in range(0, len(weights), _TILE):
        rows = min(len(weights) - start, _TILE)
        w = weights[start : start + rows]
        for i in range(rows):
            roots[i] = np.sqrt(w[i])
        load(addresses, shifts, start, roots[:rows], tile)
        if len(square):
            _add_dense_products(tile, width, rows, square)
        for k in range(len(codes)):
            slot, mine = codes[k, start : start + rows], scaled[k]
            for i in range(rows):
                mine[i] = roots[i] * values[k, start + i] if len(values) else roots[i]
            for i in range(rows):
                diagonal[slot[i]] += mine[i] * mine[i]
            _scatter(tile, width, slot, mine, lower)
            for earlier in range(k):
                other, theirs = codes[earlier, start : start + rows], scaled[earlier]
                for i in range(rows):
                    lower[slot[i], other[i]] += mine[i] * theirs[i]


@kernel
def _add_dense_products(tile: Floats, width: int, rows: int, out: Floats) -> None:
    """The lower triangle, three columns by three, which just fills the vector registers."""
    for a in range(0, width, 3):
        x0, x1, x2 = tile[a], tile[a + 1], tile[a + 2]
        for b in range(0, a + 1, 3):
            y0, y1, y2 = tile[b], tile[b + 1], tile[b + 2]
            s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = 0.0
            for i in range(rows):
                s00, s01, s02 = s00 + x0[i] * y0[i], s01 + x0[i] * y1[i], s02 + x0[i] * y2[i]
                s10, s11, s12 = s10 + x1[i] * y0[i], s11 + x1[i] * y1[i], s12 + x1[i] * y2[i]
                s20, s21, s22 = s20 + x2[i] * y0[i], s21 + x2[i] * y1[i], s22 + x2[i] * y2[i]
            for row, sums in enumerate(((s00, s01, s02), (s10, s11, s12), (s20, s21, s22))):
                for place in range(3):
                    out[a + row, b + place] += sums[place]


@kernel
def _scatter(tile: Floats, width: int, codes: Codes, weights: Floats, out: Floats) -> None:
    """out[codes[i], :width] += weights[i] * tile[:width, i]."""
    stride, fours = out.shape[1], width - width % 4
    for j in range(0, fours, 4):
        x0, x1, x2, x3 = tile[j], tile[j + 1], tile[j + 2], tile[j + 3]
        for i in range(len(codes)):
            add_four(out, np.int64(codes[i]) * stride + j, weights[i], (x0[i], x1[i], x2[i], x3[i]))
    for j in range(fours, width):
        x, target = tile[j], out[:, j]
        for i in range(len(codes)):
            target[codes[i]] += weights[i] * x[i]


@kernel
def add_dense_by_code(addresses: Indices, shifts: Floats, codes: Codes, weights: Floats, out: Floats) -> None:
    """out[codes[i], :width] += weights[i] * D[i], for one vector of codes."""
    tile, ones = _new_tile(len(addresses)), np.ones(_TILE)
    for start in range(0, len(codes), _TILE):
        load(addresses, shifts, start, weights[start : start + _TILE], tile)
        _scatter(tile, len(addresses), codes[start : start + _TILE], ones, out)


@kernel
def add_by_two_codes(first: Codes, second: Codes, weights: Floats, out: Floats) -> None:
    for i in range(len(weights)):
        out[first[i], second[i]] += weights[i]


@kernel
def add_by_code(codes: Codes, weights: Floats, out: Floats) -> None:
    for i in range(len(weights)):
        out[codes[i]] += weights[i]


@kernel
def count_codes(codes: Codes, out: Floats) -> None:
    for code in codes:
        out[code] += 1


@kernel
def count_and_add(codes: Codes, values: Floats, shift: float, counts: Floats, sums: Floats) -> None:
    for i in range(len(codes)):
        code, value = codes[i], shifted(values[i], shift)
        counts[code] += 1
        sums[code] += value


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
def add_slot_lookups(codes: Codes, values: Floats, left: Floats, top: Floats, diagonal: Floats, out: Floats) -> None:
    """out[k, i] += the slots' share of square[codes[k, i]] @ X[i], given the square's `Window`."""
    for k in range(len(codes)):
        for other in range(len(codes)):
            mine, theirs, total, square = codes[k], codes[other], out[k], left if other < k else top
            for i in range(len(total)):
                entry = diagonal[mine[i]] if other == k else square[mine[i], theirs[i]]
                total[i] += entry * values[other, i] if len(values) else entry


@kernel
def add_dense_lookups(
    addresses: Indices, shifts: Floats, codes: Codes, square: Floats, forms: Floats, out: Floats
) -> None:
    """out[k, i] += square[codes[k, i], :width] @ D[i].

    Unless `forms` is empty, the dense columns' own quadratic form is added to it from the same fetch.
    """
    width, rows = len(addresses), codes.shape[1]
    tile, ones = _new_tile(width), np.ones(_TILE)
    for start in range(0, rows, _TILE):
        stop = min(rows, start + _TILE)
        load(addresses, shifts, start, ones[: stop - start], tile)
        if len(forms):
            _add_dense_forms(tile, width, square, forms[start:stop])
        for k in range(len(codes)):
            _gather(tile, width, codes[k, start:stop], square, out[k, start:stop])


@kernel
def _gather(tile: Floats, width: int, codes: Codes, square: Floats, out: Floats) -> None:
    """out[i] += square[codes[i], :width] @ tile[:width, i]."""
    fours = width - width % 4
    for j in range(0, fours, 4):
        x0, x1, x2, x3, four = tile[j], tile[j + 1], tile[j + 2], tile[j + 3], square[:, j:]
        for i in range(len(codes)):
            at = codes[i]
            out[i] += four[at, 0] * x0[i] + four[at, 1] * x1[i] + four[at, 2] * x2[i] + four[at, 3] * x3[i]
    for j in range(fours, width):
        x, entries = tile[j], square[:, j]
        for i in range(len(codes)):
            out[i] += entries[codes[i]] * x[i]


@kernel
def _add_dense_forms(tile: Floats, width: int, square: Floats, out: Floats) -> None:
    """out[i] += tile[:width, i] @ square @ tile[:width, i], from the lower triangle of a symmetric square."""
    for a in range(width):
        x = tile[a]
        for b in range(0, a + 1, 4):
            y0, y1, y2, y3 = tile[b], tile[b + 1], tile[b + 2], tile[b + 3]
            c0, c1 = _folded(square, a, b), _folded(square, a, b + 1)
            c2, c3 = _folded(square, a, b + 2), _folded(square, a, b + 3)
            for i in range(len(out)):
                out[i] += x[i] * (c0 * y0[i] + c1 * y1[i] + c2 * y2[i] + c3 * y3[i])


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


@kernel
def evaluate_cubics(x: Floats, knots: Floats, table: Floats, out: Floats) -> None:
    """out[j, i] is set to curve j at x[i]. `table` has the powers' coefficients by interval and curve, for a distance
    into the interval from 0 to 1. Beyond the knots each curve goes straight on."""
    places, powers = np.empty(_TILE, np.uint32), np.empty((_TILE, 3))
    for start in range(0, len(x), _TILE):
        rows = min(len(x) - start, _TILE)
        for i in range(rows):
            place = 0
            for knot in knots[1:-1]:
                place += knot <= x[start + i]
            into = (x[start + i] - knots[place]) / (knots[place + 1] - knots[place])
            edge = 0.0 if into < 0 else 1.0 if into > 1 else into
            places[i], powers[i, 0] = place, into
            powers[i, 1], powers[i, 2] = edge * (2 * into - edge), edge * edge * (3 * into - 2 * edge)
        for j in range(len(out)):
            line = out[j, start:]
            for i in range(rows):
                at = places[i]
                linear = table[at, j, 0] + table[at, j, 1] * powers[i, 0]
                line[i] = linear + table[at, j, 2] * powers[i, 1] + table[at, j, 3] * powers[i, 2]
