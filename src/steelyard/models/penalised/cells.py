"""Rows with the cell of each, and what any set of cells says of the columns' spread."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl
from scipy import sparse

from steelyard.contracts.arrays import Codes, Flags, Floats, Indices
from steelyard.contracts.plan import View
from steelyard.contracts.source import POSITION
from steelyard.design.folds import Folds
from steelyard.design.rows import Encoder, Rows
from steelyard.models.penalised.bulk import Bulk
from steelyard.solvers.penalty import ElasticNet

Block = tuple[Rows, Codes]
_CONSTANT = 1e-12


@dataclass(frozen=True, eq=False)
class Dealt:
    encoder: Encoder
    folds: Folds

    @cached_property
    def view(self) -> View[Block]:
        own = self.encoder.view
        columns = tuple(dict.fromkeys([*own.columns, *self.folds.columns]))
        copies = self.folds.cells if self.folds.divides_rows else 1
        return View(own.table, columns, self._prepare, own.row_bytes and own.row_bytes * copies)

    @cached_property
    def view_once(self) -> View[Block]:
        return replace(self.view, row_bytes=None)

    def _prepare(self, frame: pl.DataFrame) -> Block:
        rows, cells = self.encoder.prepare(frame), self.folds.cell_of(frame)
        assert rows.positions is not None
        if len(rows) < frame.height:
            cells = cells[np.searchsorted(frame.get_column(POSITION).to_numpy(), rows.positions.view(np.int64))]
        if not self.folds.divides_rows or rows.weights.frequency is None:
            return rows, cells
        copies = self.folds.copies(rows.positions, rows.weights.frequency, cells)
        own, places = np.nonzero(copies)
        offset, own = None if rows.offset is None else rows.offset[own], np.ascontiguousarray(own)
        weights = replace(rows.weights.take(own), frequency=copies[own, places])
        divided = Rows(rows.x.take(own), rows.y[own], offset, weights, None, rows.dropped, rows.positions[own])
        return divided, places.astype(np.uint32)


def beside_bulk(block: Block, bulk: Bulk, columns: int) -> Iterator[tuple[Rows, Codes, Indices]]:
    """Runs of rows that are short enough to be given so many more columns, with their places in the bulk."""
    length = bulk.rows_at_once(columns)
    for number, rows in enumerate(block[0].runs(length)):
        assert rows.positions is not None
        yield rows, block[1][number * length :][:length], bulk.places(rows.positions)


def gaps(rows: Rows, centre: float) -> Floats:
    return rows.y - centre if rows.offset is None else rows.y - centre - rows.offset


@dataclass(frozen=True, eq=False)
class Spread:
    """By cell and stored column. The first column is the constant, so its sums are the weights."""

    sums: Floats
    squares: Floats

    @property
    def weights(self) -> Floats:
        return self.sums[:, 0]

    def deviations(self, cells: Flags) -> Floats:
        """With the divisor n. Zero for a column that does not vary there."""
        weight = self.weights[cells].sum()
        mean, square = self.sums[cells].sum(0) / weight, self.squares[cells].sum(0) / weight
        return np.sqrt(np.where(square - mean * mean > _CONSTANT * square, square - mean * mean, 0.0))


@dataclass(frozen=True, eq=False)
class Shrinkage:
    """How columns are penalised, as glmnet does it."""

    spread: Spread
    factors: Floats
    """By stored column: zero if it is free, and infinite if it has no coefficient."""
    mix: float
    standardised: Flags
    """The columns whose penalty is scaled by their spread."""
    outputs: int

    def net(self, cells: Flags, outcome_deviation: float = 1.0) -> ElasticNet:
        """Scaled by these cells alone. For least squares glmnet also scales the outcome, which eases the ridge."""
        deviations = self.spread.deviations(cells)
        usable = np.isfinite(self.factors) & (deviations > 0)
        scales, factors = np.where(self.standardised, deviations, 1.0), np.where(usable, self.factors, 0.0)
        l1 = np.where(usable, self.mix * factors * scales, np.inf)
        l1[0] = 0.0
        l2 = (1 - self.mix) * factors * scales**2 / (outcome_deviation or 1.0)
        return ElasticNet(np.tile(l1, self.outputs), np.tile(l2, self.outputs))


@dataclass(frozen=True, eq=False)
class Trained:
    """The path of one training set, with one line a penalty. It may be shorter than was asked."""

    coefficients: sparse.csr_array
    """The columns of one linear predictor after another. A fold keeps only its last line."""
    by_cell: Floats
    """The deviance of every cell, but for a constant."""
    deviance: Floats
    """Of the training set, but for a constant."""
    df: Floats

    def first(self, count: int) -> Trained:
        return Trained(self.coefficients[:count], self.by_cell[:count], self.deviance[:count], self.df[:count])

    @classmethod
    def joined(cls, parts: Sequence[Trained]) -> Trained:
        lines = (np.concatenate([getattr(part, name) for part in parts]) for name in ("by_cell", "deviance", "df"))
        return cls(sparse.vstack([part.coefficients for part in parts], "csr"), *lines)

    def with_last_only(self) -> Trained:
        return replace(self, coefficients=self.coefficients[-1:])

    def line(self, place: int) -> Floats:
        return self.coefficients[[place]].toarray()[0]

    def widened(self, columns: Indices, width: int) -> Trained:
        """Where each predictor's columns are these, among so many."""
        own, outputs = self.coefficients, self.coefficients.shape[1] // len(columns)
        places = own.indices // len(columns) * width + columns[own.indices % len(columns)]
        return replace(
            self, coefficients=sparse.csr_array((own.data, places, own.indptr), (len(self.df), outputs * width))
        )
