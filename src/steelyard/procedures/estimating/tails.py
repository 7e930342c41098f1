"""Telling when a few extreme units decide an estimate, and always would: a mean of Cauchy data, say.

The evidence is Hill's (1975) estimate of the tail of the units' parts in the estimate. It is 1/2 where the variance
stops being finite, and 1 for the Cauchy. A heavy tail only ever withholds an interval; a light one certifies nothing.
"""

import numpy as np

from steelyard.contracts.arrays import Flags, Floats
from steelyard.kernels.ordering import hill_spacings, order_by
from steelyard.procedures.estimating.jackknife import Jackknife

_LEAST_CELLS = 100
# With a tail worth testing, the variance nearly always rests on fewer cells than this.
_FEW_CELLS = 30
# Strata of unlike spread look like a tail.
_FEW_CELLS_IN_STRATA = 8
# One gap between two clumps of values is no tail.
_LONGEST_SPACING = 4.0


def too_heavy(jackknife: Jackknife, parts: Floats, bases: list[Floats], rows: Floats, stratified: bool) -> Flags:
    """By group. A part that is large because its cell is large does not count: the degrees of freedom see to that."""
    heavy, parts = np.zeros(len(rows), bool), parts[: jackknife.cells]
    squares = parts * parts
    suspects = jackknife.units >= _LEAST_CELLS
    few = _FEW_CELLS_IN_STRATA if stratified else _FEW_CELLS
    if suspects.any():
        suspects &= jackknife.by_group(squares) ** 2 < few * jackknife.by_group(squares * squares)
    if not suspects.any():
        return heavy
    group = jackknife.group[: jackknife.cells]
    sizes = np.max([base * (jackknife.units / jackknife.by_group(base))[group] for base in bases], axis=0)
    cells = np.flatnonzero(suspects[group])
    scaled = (parts / np.maximum(sizes, 0.5))[cells]
    order, starts = order_by((np.cumsum(suspects) - 1).astype(np.uint32)[group[cells]], int(suspects.sum()), scaled)
    copies = np.ones(len(cells)) if jackknife.copies is None else jackknife.copies[cells[order]]
    counts = np.sqrt(rows)[suspects].astype(np.int64)
    whole, outer = hill_spacings(scaled[order], copies, starts, counts, _LONGEST_SPACING).T
    # One tail must be far heavier than a lognormal's looks in a sample. Two need only lack a variance.
    one = ((whole > 0.55 + 3.2 / np.sqrt(counts)) & (outer > np.maximum(0.6, 0.9 - 3.5 / np.sqrt(counts)))).any(0)
    both = (whole.min(0) > 0.45) & (whole.mean(0) > 0.5 + 1.5 / np.sqrt(counts)) & (outer.mean(0) > 0.5)
    heavy[suspects] = one | both
    return heavy
