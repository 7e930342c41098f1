"""Each cluster's total score, reduced to what the sandwich needs."""

from dataclasses import dataclass
from functools import reduce
from operator import iadd
from typing import Self

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Codes, Flags, Floats, Keys
from steelyard.design.weights import weighted
from steelyard.kernels.keys import KeyIndex
from steelyard.kernels.matrix import Dense, Layout, Matrix
from steelyard.models.contract import Curvature, Scores
from steelyard.solvers.factorisation import Factorisation
from steelyard.solvers.inverse import Square

_BATCH = 2048


class ByCluster:
    """Weighted sums of rows, one line a cluster. With `sparse_slots`, levels are kept as a sparse matrix."""

    def __init__(self, layout: Layout, clusters: int, sparse_slots: bool) -> None:
        self._layout = layout
        self._table = np.zeros((clusters, layout.dense if sparse_slots else layout.width))
        self._slots = sparse.csr_array((clusters, layout.width)) if sparse_slots else None

    def add(self, x: Matrix, weights: Floats, numbers: Codes, clusters: int) -> None:
        if clusters > len(self._table):
            self._table = np.pad(self._table, ((0, clusters - len(self._table)), (0, 0)))
        x.add_group_sums(weights, numbers, self._table)
        if self._slots is not None:
            shape = (clusters, self._layout.width)
            values = np.broadcast_to(x.values * weights if len(x.values) else weights, x.codes.shape)
            self._slots.resize(shape)
            self._slots += sparse.csr_array((values.ravel(), (np.tile(numbers, len(x.codes)), x.codes.ravel())), shape)

    def merge(self, other: Self) -> None:
        self._table += other._table

    @property
    def dense(self) -> Floats:
        return self._table[:, : self._layout.dense]

    def slots(self) -> sparse.csr_array:
        """As wide as X, and zero in the dense columns."""
        if self._slots is not None:
            return self._slots
        return sparse.csr_array(self._table * (np.arange(self._layout.width) >= self._layout.dense))


@dataclass(eq=False)
class Heavy:
    """The clusters that hold a large share of some coefficient's information."""

    keys: Keys
    scores: sparse.csr_array
    touched: sparse.csr_array
    """Not zero where a cluster has rows in a stored column."""


@dataclass(eq=False)
class Digest:
    clusters: int
    meat: Square
    """Of the clusters that are not heavy."""
    nested: Flags
    """Levels whose rows all lie in one cluster."""

    def merge(self, other: Self) -> None:
        self.clusters += other.clusters
        self.meat = self.meat + other.meat
        self.nested |= other.nested


class ClusterSums:
    """Given `factors`, it also measures each cluster's share of each coefficient.

    With a fixed `index` it is a summary. Without, it numbers clusters as they come and cannot be merged.
    """

    def __init__(self, layout: Layout, index: KeyIndex | None, factors: Factorisation | None) -> None:
        self._layout, self._factors, self._growing = layout, factors, index is None
        self._index = KeyIndex(np.empty(0, np.uint64)) if index is None else index
        self._seen = np.zeros(len(self._index), bool)
        self._sums = [ByCluster(layout, len(self._index), self._growing) for _ in range(3 if factors else 1)]

    def update(self, scores: Scores) -> None:
        assert scores.clusters is not None
        if self._growing:
            numbers = self._index.add(scores.clusters)
            self._seen = np.pad(self._seen, (0, len(self._index) - len(self._seen)))
        else:
            numbers = self._index.find(scores.clusters)
        # A cluster of nothing but separated rows tells nothing, and is not counted.
        self._seen[numbers[scores.information > 0]] = True
        x, counts, clusters = scores.x, scores.weights.frequency, len(self._index)
        self._sums[0].add(x, weighted(scores.score, counts), numbers, clusters)
        if self._factors:
            information = weighted(scores.information, counts)
            self._sums[1].add(x.own_products(self._factors.inverse.window).squared(), information, numbers, clusters)
            levels = Matrix(x.layout, Dense(np.zeros((1, len(x)))), x.codes, x.values**2)
            self._sums[2].add(levels, information, numbers, clusters)

    def merge(self, other: Self) -> None:
        self._seen |= other._seen
        for mine, theirs in zip(self._sums, other._sums, strict=True):
            mine.merge(theirs)

    def digest(self, curvature: Curvature, heavy_share: float) -> tuple[Digest, Heavy | None]:
        dense, slots = self._sums[0].dense, self._sums[0].slots()
        width, count = self._layout.width, int(self._seen.sum())
        if not self._factors or not count:
            return Digest(count, _meat(dense, slots), np.zeros(width, bool)), None

        masses = self._sums[2].slots()
        whole = curvature.factors.gram.diagonal
        nested = (masses.max(axis=0).toarray() >= (1 - 1e-9) * whole) & (whole > 0)
        # A nested level's coefficient is withheld, so holding all of it does not make a cluster heavy.
        variances = self._factors.inverse.window.diagonal
        scale = np.where((variances > 0) & ~nested, 1 / variances, 0.0)
        level_shares = (self._sums[1].slots() @ sparse.diags_array(scale)).max(axis=1).toarray()
        shares = np.maximum((self._sums[1].dense * scale[: self._layout.dense]).max(1), level_shares)
        heavy, light = np.flatnonzero(shares > heavy_share), np.flatnonzero(shares <= heavy_share)

        def widened(lines: Floats) -> sparse.csr_array:
            leading = sparse.csr_array(lines)
            leading.resize((len(lines), width))
            return leading

        found = Heavy(
            self._index.keys[heavy],
            widened(dense[heavy]) + slots[heavy],
            widened(np.ones_like(dense[heavy])) + masses[heavy],
        )
        return Digest(count, _meat(dense[light], slots[light]), nested), found if len(heavy) else None


def outer_products(lines: sparse.csr_array) -> Square:
    """lines.T @ lines."""
    count, width = lines.shape
    if lines.nnz <= 0.05 * count * width:
        return _compact(lines.T @ lines)
    batches = (lines[start : start + _BATCH].toarray() for start in range(0, count, _BATCH))
    return reduce(iadd, (batch.T @ batch for batch in batches))


def _compact(square: sparse.csr_array) -> Square:
    return square.toarray() if 4 * square.nnz > square.shape[0] ** 2 else sparse.csr_array(square)


def _meat(dense: Floats, slots: sparse.csr_array) -> Square:
    half = slots.T @ dense
    half[: dense.shape[1]] = dense.T @ dense / 2
    border = sparse.csr_array(half)
    border.resize((len(half), len(half)))
    return outer_products(slots) + (border + border.T)
