"""Paths over sparse rows that are too many for memory: quasi-Newton steps, each one pass over the kept rows."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Self

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Flags, Floats, Indices
from steelyard.contracts.plan import Plan, run_tasks
from steelyard.kernels.descent import level
from steelyard.models.glm.families import Family
from steelyard.models.penalised.bulk import Bulk
from steelyard.models.penalised.cells import Trained
from steelyard.models.penalised.kept import Kept, Piece
from steelyard.models.penalised.passes import bounded_terms
from steelyard.solvers.orthant import MEMORY, minimise_orthantwise
from steelyard.solvers.penalty import ElasticNet
from steelyard.summaries.partition import Packed

# For the gain in sight, as a share of the null model's mean deviance.
_TOLERANCE, _FOLD_TOLERANCE = 1e-9, 1e-7
_VALUES_HELD = 25_000_000
_TASKS = 16


def _tiles(piece: Piece, bulk: Bulk | None) -> Iterator[tuple[slice, Indices, Floats]]:
    if bulk:
        for start in range(0, len(piece.y), step := bulk.rows_at_once(0)):
            rows = slice(start, start + step)
            yield from ((rows, *tile) for tile in bulk.tiles(bulk.places(piece.positions[rows])))


class _Slopes:
    """Each model's deviance by cell, and its downhill gradient over its own cells."""

    def __init__(
        self, family: Family, packed: Sequence[Packed], bulk: Bulk | None, points: Floats, sets: Flags
    ) -> None:
        lines = points.reshape(len(sets) * family.outputs, -1)
        columns, self.by_cell = np.ascontiguousarray(lines.T), np.zeros(sets.shape)
        self.downhill, width = np.zeros(columns.shape), len(columns) - (len(bulk.names) if bulk else 0)
        for piece in (Piece.unpacked(one, width) for one in packed):
            dense = len(piece.dense)
            eta = lines[:, :dense] @ piece.dense + (piece.rest @ columns[dense:width]).T + piece.offset
            for rows, some, tile in _tiles(piece, bulk):
                eta[:, rows] += lines[:, width + some] @ tile
            terms = bounded_terms(family, piece.y, eta.reshape(len(sets), family.outputs, -1))
            self.by_cell += [np.bincount(piece.cells, own * piece.weights, sets.shape[1]) for own in terms.deviance]
            pulls = (terms.score * (sets[:, piece.cells] * piece.weights)[:, None]).reshape(len(lines), -1).T
            self.downhill[:dense] += piece.dense @ pulls
            self.downhill[dense:width] += piece.rest.T @ pulls
            for rows, some, tile in _tiles(piece, bulk):
                self.downhill[width + some] += tile @ pulls[rows]

    def merge(self, other: Self) -> None:
        self.by_cell += other.by_cell
        self.downhill += other.downhill


class Descending(Kept):
    def _slopes(self, points: Floats, sets: Flags) -> Plan[tuple[Floats, Floats]]:
        step = -(-len(self.packed) // _TASKS)
        runs = (self.packed[at : at + step] for at in range(0, len(self.packed), step))
        work = [partial(_Slopes, self.family, run, self.bulk, points, sets) for run in runs]
        found = yield from run_tasks(work, "Fitting")
        return found.by_cell, found.downhill.T.reshape(points.shape) / (sets @ self.spread.weights)[:, None]

    def _fit(self, sets: Flags, nets: Sequence[ElasticNet], start: Floats, tolerance: float) -> Plan[list[Trained]]:
        """An empty path for a set that does not converge."""
        weights, outputs = sets @ self.spread.weights, self.family.outputs

        def evaluate(points: Floats) -> Plan[tuple[Floats, Floats]]:
            by_cell, downhill = yield from self._slopes(points, sets)
            return np.vecdot(by_cell, sets) / 2 / weights, downhill

        y = np.array([self.cells.census.mean])
        curvature = bounded_terms(self.family, y, self.start[None, :: self.columns, None]).curvature.max()
        bends = np.tile(sets @ self.spread.squares / weights[:, None], outputs) * curvature
        l1, l2 = np.array([net.l1 for net in nets]), np.array([net.l2 for net in nets])
        points, done = yield from minimise_orthantwise(evaluate, l1, l2, bends, start, tolerance * self.scale)
        by_cell, fits = (yield from self._slopes(points, sets))[0], []
        for point, net, own, cells, converged in zip(points, nets, by_cell, sets, done, strict=True):
            if self.family.coupled:
                level(point.reshape(outputs, -1), net.l1, net.l2)
            df = np.nan if net.l2.any() else np.count_nonzero(point)
            fits.append(
                Trained(sparse.csr_array(point[None]), own[None], own[None] @ cells, np.array([df])).first(
                    int(converged)
                )
            )
        return fits

    def null(self, cells: Flags, net: ElasticNet) -> Plan[tuple[Trained, Floats]]:
        (found,) = yield from self._fit(cells[None], [net.times(np.inf)], self.start[None], 1e-4 * _TOLERANCE)
        if not len(found.df):
            raise self.unconverged(np.inf)
        self.rescale(found, cells)
        return found, (yield from self._slopes(found.coefficients.toarray(), cells[None]))[1][0]

    def whole_path(self, penalties: Floats, null: Trained, cut: bool, start: Trained) -> Plan[Trained]:
        sets, parts, last = np.ones((1, self.dealt.folds.cells), bool), [null.first(0)], start.with_last_only()
        net = self.net(sets[0])
        for penalty in penalties:
            (last,) = yield from self._fit(sets, [net.times(penalty)], last.coefficients.toarray(), _TOLERANCE)
            if not len(last.df) and not cut:
                raise self.unconverged(penalty)
            parts.append(last)
            if not len(last.df) or self.unsaturated(last, null, cut) is not last:
                break
        return Trained.joined(parts)

    def paths(self, sets: Sequence[Flags], penalties: Floats, guide: sparse.csr_array | None) -> Plan[list[Trained]]:
        step, found = max(_VALUES_HELD // ((4 * MEMORY + 16) * len(self.start)), 1), []
        for some in (np.array(sets[at : at + step]) for at in range(0, len(sets), step)):
            nets, paths = list(map(self.net, some)), [self.nothing] * len(some)
            points = np.tile(self.start if guide is None else guide[[0]].toarray(), (len(some), 1))
            for place, penalty in enumerate(penalties):
                fits = yield from self._fit(some, [net.times(penalty) for net in nets], points, _FOLD_TOLERANCE)
                for at, fit in enumerate(fits):
                    if len(fit.df) and len(paths[at].df) == place:
                        paths[at], points[at] = (
                            Trained.joined([paths[at], fit]).with_last_only(),
                            fit.coefficients.toarray(),
                        )
            found += paths
        return found
