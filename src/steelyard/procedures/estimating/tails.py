"""Telling when a few extreme units decide an estimate, and always would: a mean of Cauchy data, say.

The evidence is Hill's (1975) estimate of the tail of the units' parts in the estimate. It is 1/2 where the variance
stops being finite, and 1 for the Cauchy. A heavy tail only ever withholds an interval; a light one certifies nothing.
"""

import numpy as np

from steelyard.contracts.arrays import Flags, Floats
from steelyard.kernels.ordering import order_by
from steelyard.procedures.estimating.jackknife import Jackknife

_LEAST_CELLS = 100
# With a tail worth testing, the variance nearly always rests on fewer cells than this.
_FEW_CELLS = 30
# One gap between two clumps of values is no tail.
_LONGEST_SPACING = 4.0


def too_heavy(jackknife: Jackknife, parts: Floats, bases: list[Floats], rows: Floats) -> Flags:
    """By group. A part that is large because its cell is large does not count: the degrees of freedom see to that."""
    heavy, parts = np.zeros(len(rows), bool), parts[: jackknife.filled]
    squares = parts * parts
    suspects = jackknife.units >= _LEAST_CELLS
    if suspects.any():
        suspects &= jackknife.by_group(squares) ** 2 < _FEW_CELLS * jackknife.by_group(squares * squares)
    if not suspects.any():
        return heavy
    group = jackknife.group[: jackknife.filled]
    sizes = np.max([base * (jackknife.units / jackknife.by_group(base))[group] for base in bases], axis=0)
    scaled = parts / np.maximum(sizes, 1)
    order, starts = order_by(group, len(rows))
    for suspect in np.flatnonzero(suspects):
        own = order[starts[suspect] : starts[suspect + 1]]
        copies = np.ones(len(own)) if jackknife.copies is None else jackknife.copies[own]
        heavy[suspect] = _is_heavy(scaled[own], copies, int(min(rows[suspect] ** 0.5, copies.sum() / 8, 10_000)))
    return heavy


def _is_heavy(parts: Floats, copies: Floats, count: int) -> bool:
    """One tail must be far heavier than a lognormal's looks in a sample. Two need only lack a variance."""
    order = np.argsort(parts)
    parts, through = parts[order], np.cumsum(copies[order])
    ranks = np.arange(count + 1) + 0.5
    middle = parts[np.searchsorted(through, through[-1] / 2)]
    sides = (
        middle - parts[np.searchsorted(through, ranks)],
        parts[np.searchsorted(through, through[-1] - ranks)] - middle,
    )
    spacings = np.nan_to_num(-np.diff(np.log(sides)) * np.arange(1, count + 1), nan=0.0, posinf=0.0)
    spacings = np.minimum(spacings, _LONGEST_SPACING)
    whole, outer = spacings.mean(1), spacings[:, : count // 3].mean(1)
    one = (whole > 0.55 + 3.2 / count**0.5) & (outer > 0.6)
    both = whole.min() > 0.45 and whole.mean() > 0.5 + 1.5 / count**0.5 and outer.mean() > 0.5
    return bool(one.any() or both)
