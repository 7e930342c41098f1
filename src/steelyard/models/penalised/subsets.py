"""Prepared rows, dealt into random subsets that can each be read alone, a block at a time."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from steelyard.contracts.plan import Pass, Peek, Plan, Tasks, run_plan
from steelyard.design.rows import Rows
from steelyard.design.weights import Weights
from steelyard.kernels.hashing import stream, uniforms
from steelyard.kernels.matrix import Layout, Matrix
from steelyard.models.penalised.cells import Block
from steelyard.summaries.partition import LinePartition, Store

_LEADING = 3


class Subsets:
    """Each has two shards: a sample of this share of its rows, and the rest."""

    def __init__(self, layout: Layout, count: int, share: float, store: Store) -> None:
        self.layout, self.count, self._share = layout, count, share
        self.partition = LinePartition(2 * count, store)
        self.dropped: Counter[str] = Counter()

    def update(self, block: Block) -> None:
        rows, cells = block
        assert rows.positions is not None
        self.dropped += rows.dropped
        offset = np.zeros(len(rows)) if rows.offset is None else rows.offset
        rest = uniforms(stream("subsets' samples"), rows.positions) >= self._share
        self.partition.update((rows.x.lines([rows.y, offset, rows.weight]), np.uint32(2) * cells + rest))

    def merge(self, other: Self) -> None:
        self.partition.merge(other.partition)
        self.dropped += other.dropped


@dataclass(frozen=True, eq=False)
class Subset:
    subsets: Subsets
    number: int
    weighted: bool

    def blocks(self, sample: bool = False) -> Iterator[Rows]:
        for shard in range(2 * self.number, 2 * self.number + 2 - sample):
            for lines in self.subsets.partition.read(shard):
                (y, offset, weights), x = lines[:_LEADING], Matrix.of_lines(self.subsets.layout, lines[_LEADING:])
                yield Rows(x, y, offset, Weights(precision=weights if self.weighted else None), None, Counter())

    def run[T](self, plan: Plan[T], sample: bool = False) -> T:
        """The plan's passes see these rows, whichever view they name."""

        def respond(request: Pass | Peek | Tasks) -> object:
            assert isinstance(request, Pass)
            summary = request.summary()
            for block in self.blocks(sample):
                summary.update(block)
            return summary

        return run_plan(plan, respond)
