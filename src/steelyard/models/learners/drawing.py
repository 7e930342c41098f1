"""The rows on which a learner trains: a random share of a table, encoded as it streams by."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from steelyard.contracts.plan import Plan, View, summarise
from steelyard.contracts.source import POSITION, Table
from steelyard.design.folds import Folds
from steelyard.design.rows import Roles, weigher
from steelyard.kernels.hashing import stream, uniforms
from steelyard.models.learners.engine import Examples
from steelyard.models.learners.features import Features
from steelyard.models.target import Target

_Block = tuple[Examples, Examples, Counter[str]]


class Drawn:
    def __init__(self) -> None:
        self.training: list[Examples] = []
        self.held_out: list[Examples] = []
        self.dropped: Counter[str] = Counter()

    def update(self, block: _Block) -> None:
        training, held_out, dropped = block
        self.training.append(training)
        self.held_out.append(held_out)
        self.dropped += dropped

    def merge(self, other: Self) -> None:
        self.training += other.training
        self.held_out += other.held_out
        self.dropped += other.dropped


@dataclass(frozen=True, eq=False)
class Drawing:
    table: Table
    columns: tuple[str, ...]
    target: Target
    features: Features
    roles: Roles
    folds: Folds | None
    """Their last cell is held out."""
    seed: int

    def between(self, low: float, high: float) -> Plan[Drawn]:
        """The rows whose hash, from 0 to 1, lies there."""
        schema, target, folds = self.table.schema, self.target, self.folds
        encode, read, weigh = self.features.encoder(schema), target.reader(schema), weigher(self.roles, schema)

        def prepare(whole: pl.DataFrame) -> _Block:
            chances = uniforms(stream(self.seed, "learner"), whole.get_column(POSITION).to_numpy().view(np.uint64))
            frame = whole if high - low >= 1 else whole.filter((low <= chances) & (chances < high))
            (y, exposure), weights = read(frame), weigh(frame)
            usable, examples = (y == y) & (weights > 0), Examples([encode(frame)], y, exposure, weights)
            held = folds.cell_of(frame) == folds.cells - 1 if folds else np.zeros(len(y), bool)
            lacking = int(np.isnan(y).sum())
            dropped = Counter({target.lacking: lacking})
            dropped["have a weight that is zero or missing"] = int((~usable).sum()) - lacking
            return examples.take(usable & ~held), examples.take(usable & held), +dropped

        return summarise(View(self.table, (*self.columns, POSITION), prepare), Drawn, "Drawing rows")
