"""The one-step jackknife for heavy clusters: inverse(H - H_g) s_g, for each cluster g.

A few large clusters each get a Gram matrix of their own, which is subtracted. Many small ones touch
few columns each, and go through Woodbury's identity on just those.
"""

from collections.abc import Iterator
from functools import partial
from typing import Self

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Floats, Indices, Keys
from steelyard.contracts.plan import Plan
from steelyard.design.basis import touched_by
from steelyard.design.weights import weighted
from steelyard.kernels import loops
from steelyard.kernels.keys import ABSENT, KeyIndex
from steelyard.kernels.matrix import Layout
from steelyard.models.contract import Curvature, Revisit, Scores
from steelyard.procedures.clusters.totals import Heavy
from steelyard.solvers.factorisation import Factorisation
from steelyard.summaries.gram import Gram

_LEAST_SHARE = 1e-3
_FEW_COLUMNS = 400
_ENTRIES_A_PASS = 5_000_000
_ENTRIES_AT_ONCE = 2_000_000
_WHOLE_SHARE = 1 - 1e-7
_LABEL = "Leaving out large clusters"


class Jackknife:
    """Sums over heavy clusters. A cluster's *loss* is the relative rise in a variance without it."""

    def __init__(self, curvature: Curvature, few_clusters: bool) -> None:
        self._curvature, self._few = curvature, few_clusters
        width = len(curvature.variances)
        self._precision = np.where(curvature.variances > 0, 1 / curvature.variances, 0.0)
        self.scores: list[sparse.csr_array] = []
        """Scores that give the jackknife when put in the ordinary sandwich."""
        self.shares = np.zeros(width)
        self.loss_powers = np.zeros((3, width))
        """The sums of the losses, their squares and their fourth powers."""
        self.decided = np.zeros(width, bool)

    def merge(self, other: Self) -> None:
        self.scores += other.scores
        self.shares += other.shares
        self.loss_powers += other.loss_powers
        self.decided |= other.decided

    def run(self, heavy: Heavy, revisit: Revisit) -> Plan[None]:
        layout = self._curvature.factors.gram.layout
        sizes = np.diff(heavy.touched.indptr).astype(np.int64)
        whole = (sizes > _FEW_COLUMNS) | (self._few and layout.corner <= _FEW_COLUMNS)
        for batch in _batches(np.flatnonzero(whole), np.full(len(sizes), layout.width * layout.corner)):
            found = yield from revisit(partial(_OwnGrams, layout, KeyIndex(heavy.keys[batch])), _LABEL)
            for number, gram in found.grams.items():
                self._subtract(gram, heavy.scores[[batch[number]]].toarray()[0])
        for batch in _batches(np.flatnonzero(~whole), sizes**2):
            touched = heavy.touched[batch]
            touched.sort_indices()
            found = yield from revisit(partial(_TouchedGrams, _Touched(heavy.keys[batch], touched)), _LABEL)
            for members, columns, grams in found.by_size():
                self._woodbury(grams, columns, heavy.scores[batch[members][:, None], columns].toarray())

    def _subtract(self, own: Gram, score: Floats) -> None:
        factors, basis = self._curvature.factors, self._curvature.basis
        rest = Factorisation(factors.gram.plus(own, -1.0), factors.free, factors.gram.diagonal)
        if rest.rank < factors.rank:
            self.decided |= touched_by(basis, rest.null_space())
        losses = np.maximum(rest.inverse.variances(basis) * self._precision - 1, 0)
        self._add(sparse.csr_array(factors.gram.times(rest.solve(score))[None]), losses[None])

    def _woodbury(self, grams: Floats, columns: Indices, scores: Floats) -> None:
        """For a stack of clusters that touch equally many columns."""
        factors, basis = self._curvature.factors, self._curvature.basis
        count, size = columns.shape
        free = factors.free[columns]
        lines, diagonal = factors.inverse.root[columns], factors.inverse.tail[columns] + ~free
        root = np.linalg.cholesky(lines @ lines.transpose(0, 2, 1) + np.eye(size) * diagonal[:, :, None])
        across = root.transpose(0, 2, 1)
        # The cluster's share of the information along each of these directions.
        shares, vectors = np.linalg.eigh(across @ (grams * free[:, :, None] * free[:, None, :]) @ root)
        directions = np.linalg.solve(across, vectors)
        decisive = shares > _WHOLE_SHARE
        growth = np.where(decisive, 0.0, 1 / (1 - shares))
        along = ((scores * free)[:, None, :] @ root @ vectors)[:, 0] * growth
        entries = (directions @ along[:, :, None])[:, :, 0] * free

        width = len(self.shares)
        adjusted = sparse.csr_array((entries.ravel(), columns.ravel(), size * np.arange(count + 1)), (count, width))

        # Following a direction to every coefficient is the costly part, and few directions matter.
        owners, kept = np.nonzero(shares > _LEAST_SHARE)
        spread = np.zeros((width, len(owners)))
        spread[columns[owners], np.arange(len(owners))[:, None]] = directions[owners, :, kept]
        squares = (basis @ factors.solve(spread)) ** 2 * self._precision[:, None]
        self.decided |= squares @ decisive[owners, kept] > 1e-7
        weights = sparse.csr_array(
            ((shares * growth)[owners, kept], (owners, np.arange(len(owners)))), (count, len(owners))
        )
        self._add(adjusted, weights @ squares.T)

    def _add(self, scores: sparse.csr_array, losses: Floats) -> None:
        self.scores.append(scores)
        self.shares += (losses / (1 + losses)).sum(0)
        squares = losses**2
        self.loss_powers += [losses.sum(0), squares.sum(0), (squares**2).sum(0)]

    def degrees_of_freedom(self, clusters: int) -> Floats:
        """Satterthwaite's, as if each coefficient were a mean; exact when it is one."""
        first, second, fourth = self.loss_powers
        # What heavy clusters do not hold is taken to be spread evenly.
        rest = np.maximum(1 - self.shares, 0)
        return np.clip((first + rest) ** 2 / (second + second**2 - fourth + rest**2 / clusters), 1, clusters - 1)


def _batches(members: Indices, entries: Indices) -> list[Indices]:
    passes = np.cumsum(entries[members]) // _ENTRIES_A_PASS
    return [members[passes == number] for number in np.unique(passes)]


def _members(scores: Scores, index: KeyIndex) -> tuple[Indices, Indices, Floats]:
    """The rows in the indexed clusters, cluster by cluster; their clusters; and their information."""
    assert scores.clusters is not None
    numbers = index.find(scores.clusters)
    rows = np.flatnonzero(numbers != ABSENT)
    rows = rows[np.argsort(numbers[rows].astype(np.min_scalar_type(len(index))), kind="stable")]
    return rows, numbers[rows].astype(np.int64), weighted(scores.information, scores.weights.frequency)[rows]


class _OwnGrams:
    def __init__(self, layout: Layout, index: KeyIndex) -> None:
        self._index = index
        self.grams = {number: Gram(layout) for number in range(len(index))}

    def update(self, scores: Scores) -> None:
        rows, numbers, information = _members(scores, self._index)
        x = scores.x.take(rows)
        bounds = np.searchsorted(numbers, np.arange(len(self._index) + 1))
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            own, gram = slice(*bounds[number : number + 2]), self.grams[number]
            x.take(np.arange(own.start, own.stop)).add_gram(information[own], gram.lower, gram.diagonal)

    def merge(self, other: Self) -> None:
        for number, gram in other.grams.items():
            self.grams[number].merge(gram)


class _Touched:
    """Where each cluster's square lies in one flat array, and each of its columns in that square."""

    def __init__(self, keys: Keys, touched: sparse.csr_array) -> None:
        self.index, self.width = KeyIndex(keys), touched.shape[1]
        self.columns, self.firsts = touched.indices.astype(np.int64), touched.indptr.astype(np.int64)
        self.sizes = np.diff(self.firsts)
        self.starts = np.concatenate([[0], np.cumsum(self.sizes**2)])
        self.pairs = np.repeat(np.arange(len(keys)), self.sizes) * self.width + self.columns


class _TouchedGrams:
    def __init__(self, touched: _Touched) -> None:
        self._touched = touched
        self._flat = np.zeros(touched.starts[-1])

    def update(self, scores: Scores) -> None:
        touched, dense = self._touched, scores.x.layout.dense
        rows, numbers, information = _members(scores, touched.index)
        entries, places = scores.x.take(rows).entries()
        found = np.searchsorted(touched.pairs, numbers * touched.width + places[dense:]) - touched.firsts[numbers]
        # A column is missing only where the row adds nothing to it, so any place inside the square will do.
        places[dense:] = np.minimum(found, touched.sizes[numbers] - 1)
        by_row = (np.ascontiguousarray(entries.T), np.ascontiguousarray(places.T))
        loops.add_group_grams(*by_row, information, touched.starts[numbers], touched.sizes[numbers], self._flat)

    def merge(self, other: Self) -> None:
        self._flat += other._flat

    def by_size(self) -> Iterator[tuple[Indices, Indices, Floats]]:
        """Stacks of clusters of one size: their numbers, their columns and their Gram matrices."""
        touched = self._touched
        for size in np.unique(touched.sizes).tolist():
            members, step = (
                np.flatnonzero(touched.sizes == size),
                max(1, _ENTRIES_AT_ONCE // (4 * size * max(size, touched.width // 10))),
            )
            for stack in (members[start : start + step] for start in range(0, len(members), step)):
                lower = self._flat[touched.starts[stack][:, None] + np.arange(size**2)].reshape(-1, size, size)
                columns = touched.columns[touched.firsts[stack][:, None] + np.arange(size)]
                yield stack, columns, lower + np.tril(lower, -1).transpose(0, 2, 1)
