"""Loops over a matrix's entries, each of which is fitted by the product of two lines of factors.

A line stays in registers while its entries go by. Only the first `used` purposes of entry count.
"""

import numpy as np

from steelyard.contracts.arrays import Codes, Floats, Indices, Singles
from steelyard.kernels.compiling import kernel
from steelyard.kernels.entries import PURPOSES, Ordered
from steelyard.kernels.vectors import dot, load_wide, over, plus_times, prefetch, store, times

Size = tuple[int, ...]
_AHEAD, _RUN = np.uint64(16), np.uint64(64)
_WAY, _PULL, _ZERO = range(3)


@kernel
def improve_lines(
    entries: Ordered,
    used: int,
    lines: Singles,
    others: Singles,
    terms: Singles,
    shared: Singles,
    steps: int,
    size: Size,
) -> tuple[float, float]:
    """Conjugate-gradient steps towards each line's ridge fit. Returns the squared error before them, and their gain.

    The lines of `terms` are: the penalties; what an entry adds to the Hessian's diagonal; what else is on it; ones
    for the factors that may move; and a, b, c, d, where a value v has the weight a + b v and pulls with c + d v.
    `shared` is a square that every Hessian has besides, if it has any lines.
    """
    (starts, ids, values), width, loss, gain = entries, lines.shape[1], 0.0, 0.0
    a, b, c, d = terms[4, 0], terms[4, 1], terms[4, 2], terms[4, 3]
    state, errors, last = np.zeros((3, width), np.float32), np.empty(_RUN, np.float32), np.uint64(max(len(ids) - 1, 0))
    for own in range(len(lines)):
        start, stop = np.uint64(starts[PURPOSES * own]), np.uint64(starts[PURPOSES * own + used])
        store(state, _WAY * width, load_wide(lines, own * width, size))
        left = least = np.float32(0)
        # The first round finds the gradient, and each later one the Hessian times the way. Both are negated.
        for step in range(steps + 1):
            way, pulling = load_wide(state, _WAY * width, size), np.float32(step == 0)
            total = plus_times(load_wide(state, _ZERO * width, size), -1, times(load_wide(terms, 0, size), way))
            for k in range(len(shared)):
                total = plus_times(total, -state[_WAY, k], load_wide(shared, k * width, size))
            summed, curvature = 0.0, -dot(way, total)
            for begun in range(start, stop, _RUN):
                # Apart, each of these loops has registers enough.
                first, count, squares = np.uint64(begun), np.uint64(min(_RUN, stop - np.uint64(begun))), np.float32(0)
                way = load_wide(state, _WAY * width, size)
                for at in range(count):
                    if not step:
                        prefetch(others, np.int64(ids[min(first + at + _AHEAD, last)]) * width, size)
                    errors[at] = dot(way, load_wide(others, np.int64(ids[first + at]) * width, size))
                for at in range(count):
                    fitted = errors[at]
                    errors[at] = pulling * (c + d * values[first + at]) - (a + b * values[first + at]) * fitted
                    squares += errors[at] * (pulling * errors[at] - (np.float32(1) - pulling) * fitted)
                # The last step needs only its length.
                for at in range(count if step < steps else np.uint64(0)):
                    total = plus_times(total, errors[at], load_wide(others, np.int64(ids[first + at]) * width, size))
                summed += float(squares)
            way, before = load_wide(state, _WAY * width, size), left
            if not step:
                loss += summed
            else:
                curvature += np.float32(summed)
                if not curvature > 0:
                    break
                store(lines, own * width, plus_times(load_wide(lines, own * width, size), left / curvature, way))
                total = plus_times(load_wide(state, _PULL * width, size), left / curvature, total)
                gain += left * left / curvature
            bends = plus_times(load_wide(terms, 2 * width, size), stop - start, load_wide(terms, width, size))
            eased = times(over(load_wide(terms, 3 * width, size), bends), total)
            left = dot(eased, total)
            least = least if step else np.float32(1e-12) * left + np.float32(1e-30)
            if not left > least:
                break
            store(state, _PULL * width, total)
            store(state, _WAY * width, plus_times(eased, left / before if step else np.float32(0), way))
    return loss, gain


@kernel
def add_pulls(
    entries: Ordered,
    used: int,
    lines: tuple[Singles, Singles, Singles],
    others: tuple[Singles, Singles, Singles],
    terms: tuple[float, float, float],
    size: Size,
) -> tuple[float, float]:
    """The residuals, at a point beyond the present one, times a basis.

    `lines` are the present ones, the earlier ones and the sums; `others` are the same two, and the basis. `terms` are
    the centre, the momentum and Huber's threshold. Returns twice the present loss, and its clipped residuals' squares.
    """
    (starts, ids, values), (centre, momentum, threshold), width = entries, terms, lines[0].shape[1]
    (now, before, sums), (others_now, others_before, basis), loss, squares = lines, others, 0.0, 0.0
    for own in range(len(now)):
        point, earlier = load_wide(now, own * width, size), load_wide(before, own * width, size)
        total = load_wide(sums, own * width, size)
        for at in range(np.uint64(starts[PURPOSES * own]), np.uint64(starts[PURPOSES * own + used])):
            place = np.int64(ids[at]) * width
            fitted = dot(point, load_wide(others_now, place, size))
            error = np.float64(values[at]) - centre - fitted
            clipped = min(max(error, -threshold), threshold)
            loss, squares = loss + clipped * (2 * error - clipped), squares + clipped * clipped
            error -= momentum * (fitted - dot(earlier, load_wide(others_before, place, size)))
            total = plus_times(total, min(max(error, -threshold), threshold), load_wide(basis, place, size))
        store(sums, own * width, total)
    return loss, squares


@kernel
def products(lines: Singles, others: Singles, own: Codes, theirs: Codes, out: Floats) -> None:
    for at in range(len(out)):
        line, other, total = lines[own[at]], others[theirs[at]], 0.0
        for k in range(len(line)):
            total += line[k] * other[k]
        out[at] = total


@kernel
def pick_best(scores: Singles, starts: Indices, barred: Codes, best: Indices) -> None:
    """Each line's highest places, in order, less those that are barred. `best` begins as -1; `scores` is used up."""
    count = best.shape[1]
    for own in range(len(scores)):
        line, found, least, held = scores[own], best[own], np.float32(-np.inf), 0
        for at in range(starts[own], starts[own + 1]):
            line[barred[at]] = -np.inf
        for place in range(len(line)):
            if line[place] > least:
                at, held = min(held, count - 1), min(held + 1, count)
                while at and line[found[at - 1]] < line[place]:
                    found[at], at = found[at - 1], at - 1
                found[at] = place
                if held == count:
                    least = line[found[-1]]
