"""Facts about the usable rows that no coefficient affects."""

from collections import Counter
from typing import Any, Self

import numpy as np

from steelyard.contracts.arrays import Flags, Floats, Indices
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.design.dropping import no_usable_rows
from steelyard.design.records import array
from steelyard.design.rows import Rows
from steelyard.design.weights import total, weighted
from steelyard.kernels.matrix import Layout
from steelyard.models.glm.families import Family


class Census:
    def __init__(self, layout: Layout, family: Family) -> None:
        self._family = family
        self.dropped: Counter[str] = Counter()
        self.cells = np.zeros((layout.width, 3), np.int64)
        """Rows in each stored column whose outcome is inside its range, lowest, and highest."""
        self.reach = np.zeros(layout.dense)
        """The largest size of each dense column."""
        self._sums = np.zeros(6)

    def update(self, rows: Rows) -> None:
        self.dropped += rows.dropped
        x, y, weights, family = rows.x, rows.y, rows.weights, self._family
        edges = family.edges(y)
        states = np.zeros(len(y), np.uint8) if edges is None else edges[0] + np.uint8(2) * edges[1]
        self.cells[: x.layout.dense] += [np.count_nonzero(states == state) for state in range(3)]
        for codes in x.codes:
            self.cells += np.bincount(codes * np.uint32(3) + states, minlength=self.cells.size).reshape(-1, 3)
        if x.sparse is not None:
            self.cells[x.layout.starts[-1] :, 0] += np.bincount(x.sparse.indices, minlength=x.layout.sparse)
        if not family.is_linear:
            self.reach = np.maximum(self.reach, x.dense.reach())
        ones = np.ones(len(y))
        self._sums += [
            total(ones, weights.frequency),
            total(ones, weights.all),
            total(weighted(ones, weights.sampling), weights.frequency),
            total(y, weights.all),
            family.deviance_constant(y, weights),
            family.likelihood_constant(y, weights),
        ]

    def merge(self, other: Self) -> None:
        self.dropped += other.dropped
        self.cells += other.cells
        self.reach = np.maximum(self.reach, other.reach)
        self._sums += other._sums

    def moved(self, layout: Layout, places: Indices) -> Census:
        """A copy, with the columns at new places."""
        new = Census(layout, self._family)
        new.dropped, new.reach, new._sums = self.dropped.copy(), self.reach.copy(), self._sums.copy()
        new.cells[places] = self.cells
        return new

    def to_record(self) -> dict[str, Any]:
        return {"dropped": self.dropped, "cells": self.cells, "sums": self._sums}

    def restored(self, record: dict[str, Any]) -> Self:
        self.dropped = Counter({str(cause): int(count) for cause, count in record["dropped"].items()})
        self.cells, self._sums = array(record["cells"], self.cells.shape, np.int64), array(record["sums"], (6,))
        return self

    def check(self, outcome: str, rows_read: int) -> None:
        if not self.stored_rows:
            raise no_usable_rows(self.dropped, rows_read)
        if self.cells[0, 1:].max() == self.stored_rows:
            raise SteelyardError(
                f"The outcome {quoted(outcome)} is the same in every usable row, so there is nothing to fit."
            )

    @property
    def stored_rows(self) -> int:
        return int(self.cells[0].sum())

    @property
    def has_edge_rows(self) -> bool:
        return bool(self.cells[0, 1:].any())

    @property
    def rows(self) -> float:
        """Counting each as often as its frequency weight says."""
        return float(self._sums[0])

    @property
    def weight(self) -> float:
        return float(self._sums[1])

    @property
    def population(self) -> float:
        """The rows that the sampling weights stand for."""
        return float(self._sums[2])

    @property
    def mean(self) -> float:
        return float(self._sums[3] / self._sums[1])

    @property
    def deviance_constant(self) -> float:
        return float(self._sums[4])

    @property
    def likelihood_constant(self) -> float:
        return float(self._sums[5])

    @property
    def occupied(self) -> Flags:
        return self.cells.sum(1) > 0

    def pure_cells(self, indicators: Flags) -> tuple[Floats, Floats]:
        """Directions that set aside the levels whose outcomes are all lowest, and all highest."""
        pure = (self.cells == self.cells.sum(1, keepdims=True)) & (indicators & self.occupied)[:, None]
        return -2.0 * pure[:, 1], 2.0 * pure[:, 2]
