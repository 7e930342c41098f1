"""Fitters that read the source once, and keep its prepared rows: in memory where they fit, and otherwise on disk."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Codes, Floats, Indices
from steelyard.contracts.plan import Plan, summarise
from steelyard.models.penalised.cells import Block
from steelyard.models.penalised.fitter import Fitter
from steelyard.summaries.partition import Packed, Store


@dataclass(frozen=True, eq=False)
class Piece:
    dense: Floats
    rest: sparse.csr_array
    y: Floats
    offset: Floats
    weights: Floats
    cells: Codes
    positions: Indices

    @classmethod
    def unpacked(cls, packed: Packed, width: int) -> Piece:
        dense, data, indices, indptr, *lines = packed.arrays()
        return cls(dense, sparse.csr_array((data, indices, indptr), (len(indptr) - 1, width - len(dense))), *lines)


class _Shelf:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.packed: list[Packed] = []

    def update(self, block: Block) -> None:
        rows, cells = block
        if len(rows) and rows.positions is not None:
            rest, offset = rows.x.beyond_dense(), np.zeros(len(rows)) if rows.offset is None else rows.offset
            lines = (rows.y, offset, rows.weight, cells, rows.positions.view(np.int64))
            self.packed.append(self._store.pack([rows.x.dense.array(), rest.data, rest.indices, rest.indptr, *lines]))

    def merge(self, other: Self) -> None:
        self.packed += other.packed


class Kept(Fitter):
    store: Store
    packed: list[Packed]
    staged = True

    def survey(self) -> Plan[None]:
        self.store = Store(self.workspace)
        view = self.dealt.view_once
        shelf = yield from self._survey_with(view, summarise(view, partial(_Shelf, self.store), ""))
        self.packed = shelf.packed

    def close(self) -> None:
        self.store.discard()

    def pieces(self) -> Iterator[Piece]:
        return (Piece.unpacked(packed, self.layout.width) for packed in self.packed)
