"""Numbers in groups, and their sums over *cells*: the parts of a group that an error bar leaves out in turn."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from steelyard.contracts.arrays import Codes, Floats, Indices
from steelyard.contracts.plan import Plan, Summary
from steelyard.kernels import loops
from steelyard.kernels.keys import read_only
from steelyard.kernels.ordering import order_by


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows whose values are all finite. None stands for weights of one."""

    values: Mapping[int, Floats]
    group: Codes
    cell: Codes
    weight: Floats | None = None
    cell_weight: Floats | None = None
    """What a row takes away when its cell is left out, if not `weight`: one of its copies, say."""
    counts: Floats | None = None
    """How many rows each stands for."""

    def __len__(self) -> int:
        return len(self.group)


Fields = Callable[[Batch], Sequence[Floats]]


@dataclass(frozen=True, eq=False)
class Batches:
    """Rows that can be shown to summaries again and again: from memory, or else by a pass."""

    groups: int
    cell_group: Codes
    rows: int
    """At most."""
    source: Batch | Callable[[Callable[[], Summary[Batch]], str], Plan[Any]]
    orders: dict[int, tuple[Indices, Indices]] = field(default_factory=dict)
    """May be shared with the same rows under other weights."""

    @property
    def held(self) -> Batch | None:
        return self.source if isinstance(self.source, Batch) else None

    def summarise[S: Summary[Any]](self, new: Callable[[], S], label: str) -> Plan[S]:
        if not isinstance(self.source, Batch):
            return (yield from self.source(new, label))
        summary = new()
        summary.update(self.source)
        return summary

    def tally(self, fields: Fields, count: int, centred: bool = False) -> Plan[Tally]:
        return self.summarise(partial(Tally, self, fields, count, centred), "Adding up")

    def order(self, column: int) -> tuple[Indices, Indices]:
        """Of held rows, by group and then value; and where each group begins."""
        assert self.held is not None
        if column not in self.orders:
            self.orders[column] = order_by(self.held.group, self.groups, self.held.values[column])
        return self.orders[column]


def add_up(codes: Codes, values: Floats, count: int) -> Floats:
    sums = np.zeros(count)
    loops.add_by_code(codes, values, sums)
    return sums


class Tally:
    """For each cell, its weight and the weighted sums of `count` fields.

    If `centred`, the first field is summed less a value from its own group, in `shifts`. It then rounds less, and
    a constant not at all.
    """

    def __init__(self, batches: Batches, fields: Fields, count: int, centred: bool = False) -> None:
        self.shifts, self._unshifted = np.zeros(batches.groups), np.full(batches.groups, centred)
        self._centred = centred
        self._cell_group, self._groups, self._fields = batches.cell_group, batches.groups, fields
        # Lines that lay a power of two apart would compete for the same places in the cache.
        self.sums = np.zeros((1 + count, len(batches.cell_group) + 8))[:, :-8]
        self._apart: Floats | None = None
        self._sizes: Floats | None = None

    def update(self, batch: Batch) -> None:
        self.add(batch, self._fields(batch))

    def add(self, batch: Batch, fields: Sequence[Floats]) -> None:
        shift = 0.0
        if self._centred:
            self._choose_shifts(batch.group, fields[0])
            if self._groups == 1:
                shift = float(self.shifts[0])
            else:
                fields = [fields[0] - self.shifts[batch.group], *fields[1:]]
        _add(batch.cell, batch.weight, fields, self.sums, shift)
        if batch.cell_weight is not None:
            self._apart = np.zeros_like(self.sums) if self._apart is None else self._apart
            _add(batch.cell, batch.cell_weight, fields, self._apart, shift)
        if batch.weight is not None:
            self._sizes = np.zeros((2, self._groups)) if self._sizes is None else self._sizes
            _add(batch.group, None, [] if batch.counts is None else [batch.counts], self._sizes)
            if batch.counts is None:
                self._sizes[1] = self._sizes[0]

    def _choose_shifts(self, group: Codes, values: Floats) -> None:
        if not self._unshifted.any() or not len(values):
            return
        if self._groups == 1:
            some = np.sort(values[:: -(-len(values) // 101)])
            self.shifts[0], self._unshifted[0] = some[len(some) // 2], False
            return
        new = np.flatnonzero(self._unshifted[group])
        self.shifts[group[new]], self._unshifted[group[new]] = values[new], False

    def merge(self, other: Self) -> None:
        if self._centred:
            self.shifts = np.where(self._unshifted, other.shifts, self.shifts)
            self._unshifted &= other._unshifted
            gaps = (other.shifts - self.shifts)[self._cell_group]
            for sums in (other.sums, other._apart):
                if sums is not None:
                    sums[1] += gaps * sums[0]
        self.sums += other.sums
        for name in ("_apart", "_sizes"):
            mine, theirs = getattr(self, name), getattr(other, name)
            if theirs is not None:
                setattr(self, name, theirs if mine is None else mine + theirs)

    def joined(self, other: Tally) -> Self:
        """With the fields of another tally of the same rows."""
        if self._apart is not None:
            self._apart = np.concatenate([self._apart, other.left_out[1:]])
        self.sums = np.concatenate([self.sums, other.sums[1:]])
        vars(self).pop("totals", None)
        return self

    @property
    def left_out(self) -> Floats:
        """What goes when each cell is left out."""
        return self.sums if self._apart is None else self._apart

    @cached_property
    def totals(self) -> Floats:
        """By group."""
        if self._groups == 1:
            return self.sums.sum(1, keepdims=True)
        return np.array([add_up(self._cell_group, line, self._groups) for line in self.sums])

    @property
    def rows(self) -> Floats:
        return self.totals[0] if self._sizes is None else self._sizes[0]

    @property
    def counts(self) -> Floats:
        """Rows, each as often as its frequency weight says."""
        return self.totals[0] if self._sizes is None else self._sizes[1]


def _add(codes: Codes, weights: Floats | None, fields: Sequence[Floats], out: Floats, shift: float = 0.0) -> None:
    if weights is None and fields and out.shape[1] > 1:
        loops.count_and_add(codes, read_only(fields[0]), shift, out[0], out[1])
        for line, values in zip(out[2:], fields[1:], strict=True):
            loops.add_by_code(codes, values, line)
        return
    fields = [fields[0] - shift, *fields[1:]] if shift else fields
    if out.shape[1] == 1:
        out[0] += len(codes) if weights is None else weights.sum()
        for line, values in zip(out[1:], fields, strict=False):
            line += values.sum() if weights is None else values @ weights
    elif weights is None:
        loops.count_codes(codes, out[0])
    else:
        for line, products in zip(out, [weights, *(values * weights for values in fields)], strict=False):
            loops.add_by_code(codes, products, line)
