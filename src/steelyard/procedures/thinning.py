"""Rare outcomes: every positive row, and a share of the negatives that stand for the rest through a weight.

Weights make every model estimate what it would from all the rows, whether or not it is true. So its coefficients,
probabilities, deviance and cross-validated errors need no other correction.
"""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
import polars as pl

from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.excerpt import THINNED
from steelyard.contracts.plan import Plan, View, summarise
from steelyard.contracts.source import POSITION, Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.expression import Expression
from steelyard.design.program import Program
from steelyard.design.rows import Roles
from steelyard.design.variables import as_labels
from steelyard.kernels.hashing import stream, uniforms
from steelyard.kernels.keys import keys_of
from steelyard.sources.spool import Spool
from steelyard.sources.table import PieceTable
from steelyard.summaries.distinct import Census, pick

CAUSE = "are negatives that were not drawn"
_MOST_LABELS = 1000


class _Drawn:
    def __init__(self, workspace: Workspace) -> None:
        self.spool, self.left_out, self.negatives = Spool(workspace), 0, 0

    def update(self, block: tuple[pl.DataFrame, int, int]) -> None:
        self.spool.add(block[0], "the rows that were drawn")
        self.left_out, self.negatives = self.left_out + block[1], self.negatives + block[2]

    def merge(self, other: Self) -> None:
        self.spool.pieces += other.spool.pieces
        self.left_out, self.negatives = self.left_out + other.left_out, self.negatives + other.negatives


@dataclass(frozen=True)
class Thinning:
    share: float
    seed: int

    @classmethod
    def checked(cls, share: object, seed: int, roles: Sequence[str], inference: str) -> Thinning | None:
        if share is None:
            return None
        if not isinstance(share, Real) or not 1e-6 <= float(share) <= 1:
            raise SteelyardError(f"negatives is the share of them to keep, such as 0.05, not {quoted(share)}.")
        if "frequency_weights" in roles or inference == "classical":
            raise SteelyardError(
                "negatives= weights single rows, so it rules out frequency_weights= and classical errors."
            )
        return cls(float(share), seed)

    def weighted(self, given: Roles) -> Roles:
        weight, text = ast.Name(THINNED), f"{1 / self.share:g} for a negative"
        if own := given.get("sampling_weights"):
            both = Expression(f"{own.text}, times {text}", ast.BinOp(own.tree, ast.Mult(), weight))
            return {**given, "sampling_weights": both}
        return {**given, "sampling_weights": Expression(text, weight)}

    def draw(
        self, table: Table, columns: Sequence[str], outcome: Expression, labelled: bool, workspace: Workspace
    ) -> Plan[tuple[Table, int]]:
        """The rows that are kept, from one read; and the number left out."""
        value, key = outcome.compile(table.schema), stream(self.seed, "negatives")
        if labelled or value.kind == "text":
            labels = as_labels(value)
            negative = labels == pl.lit((yield from _commonest(table, outcome, Program([labels], [outcome.text]))))
        else:
            negative = value.as_number() == 0
        program = Program([negative.fill_null(False)], [outcome.text])

        def thinned(frame: pl.DataFrame) -> tuple[pl.DataFrame, int, int]:
            flags, positions = program(frame)[0].to_numpy(), frame.get_column(POSITION).to_numpy().view(np.uint64)
            rows = np.flatnonzero(~flags | (uniforms(key, positions) < self.share))
            places, weights = pl.Series(rows.astype(np.uint32)), np.where(flags[rows], 1 / self.share, 1.0)
            kept = pl.DataFrame(
                [*(pick(frame.get_column(name), places) for name in columns), pl.Series(THINNED, weights)]
            )
            return kept, frame.height - len(rows), int(flags.sum())

        view = View(table, (*columns, POSITION), thinned)
        drawn = yield from summarise(view, partial(_Drawn, workspace), "Drawing negatives")
        if drawn.spool.pieces and not drawn.negatives and any(piece.rows for piece in drawn.spool.pieces):
            raise SteelyardError(
                f"negatives= thins the rows in which {quoted(outcome.text)} is zero, but there are none."
            )
        if 0 < drawn.negatives == drawn.left_out:
            raise SteelyardError(f"negatives={self.share:g} kept none of the {drawn.negatives:,}. Give a larger share.")
        return PieceTable({**table.schema, THINNED: pl.Float64()}, drawn.spool.pieces), drawn.left_out


def _commonest(table: Table, outcome: Expression, program: Program) -> Plan[Any]:
    def labels(frame: pl.DataFrame) -> tuple[np.ndarray, list[pl.Series], None]:
        own = program(frame)[0].drop_nulls()
        return keys_of(own), [own], None

    found = yield from summarise(View(table, outcome.columns, labels), partial(Census, _MOST_LABELS), "Counting labels")
    return found.labels[0][int(found.sizes.argmax())] if len(found.sizes) else None
