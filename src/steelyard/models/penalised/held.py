"""Paths by coordinate descent on columns in memory, where they are sparse or outnumber the rows.

Bulk columns come into memory only as they near the path. Each round fits some penalties on those that are held, and
then checks all the others at once (Qian and others, 2020).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Codes, Flags, Floats, Indices
from steelyard.contracts.plan import Plan, map_tasks
from steelyard.models.glm.families import Family
from steelyard.models.penalised.cells import Trained
from steelyard.models.penalised.fitter import SATURATED, entries_allowed
from steelyard.models.penalised.kept import Kept
from steelyard.models.penalised.passes import bounded_terms
from steelyard.solvers.columnwise import HeldColumns, minimise_held
from steelyard.solvers.penalty import ElasticNet

# For the gain of one move, as a share of the null model's mean deviance. glmnet's is 1e-7.
_TOLERANCE, _FOLD_TOLERANCE, _CHEAP_TOLERANCE, _CHEAP_ENTRIES = 2e-8, 1e-7, 1e-17, 200_000
_ROUND_PENALTIES, _ROUND_VALUES = 12, 8_000_000
# A few candidates too many cost less than a look at every column.
_LEAST_CANDIDATES, _CANDIDATE_VALUES = 150, 1_000_000


@dataclass(frozen=True, eq=False)
class _Rows:
    family: Family
    y: Floats
    offset: Floats
    weights: Floats
    cells: Codes

    def loss(self, shares: Floats, eta: Floats) -> tuple[float, Floats, Floats]:
        deviance, score, curvature = self.terms(eta)
        return float(shares @ deviance) / 2, score * shares, curvature * shares

    def terms(self, eta: Floats) -> tuple[Floats, Floats, Floats]:
        terms = bounded_terms(self.family, self.y, eta + self.offset)
        return terms.deviance, terms.score, terms.curvature


@dataclass(eq=False)
class _Walk:
    """One training set on its way down the path. `net` is of one predictor's columns."""

    cells: Flags
    net: ElasticNet
    points: Floats
    nearness: Floats
    """Of each bulk column's gradient to its threshold."""
    required: set[int] = field(default_factory=set)
    """The bulk columns that were once wrongly left out. They stay, so that each round gets further."""
    found: list[Trained] = field(default_factory=list)
    ended: bool = False


def _stride(
    rows: _Rows,
    x: HeldColumns,
    cells: Flags,
    net: ElasticNet,
    start: Floats,
    penalties: Floats,
    goal: tuple[float, float],
) -> list[tuple[Trained, Floats]]:
    """Each penalty's fit, with its rows' slopes if they are wanted, until one fails or the deviance is low enough."""
    shares, points, found = rows.weights * cells[rows.cells], start.copy(), []
    shares, family, before = shares / shares.sum(), rows.family, start
    for place, penalty in enumerate(penalties):
        own, last = net.times(penalty), points.copy()
        if place > 1 and family.is_linear:
            # Until a term comes or goes, a lasso's path is a straight line.
            points += (penalty - penalties[place - 1]) / (penalties[place - 1] - penalties[place - 2]) * (last - before)
            points[points * last <= 0] = 0.0
        before = last
        eta = minimise_held(x, partial(rows.loss, shares), own, points, goal[0], family.is_linear, family.coupled)
        if eta is None:
            break
        deviance, score, curvature = rows.terms(eta)
        by_cell, df = np.bincount(rows.cells, deviance * rows.weights, len(cells)).astype(float), float(len(points))
        for point, line in zip(points, curvature, strict=True):
            used = 1 + np.flatnonzero(point[1:])
            ridged = cells.all() and own.l2[used].any()
            df += x.freedom(used, line * shares, own.l2[used]) if ridged else len(used)
        fit = Trained(sparse.csr_array(points.reshape(1, -1)), by_cell[None], by_cell[None] @ cells, np.array([df]))
        found.append((fit, score * shares if len(penalties) <= _ROUND_PENALTIES else score[:0]))
        if fit.deviance[0] < goal[1]:
            break
    return found


class Held(Kept):
    def survey(self) -> Plan[None]:
        yield from super().survey()
        if not (pieces := list(self.pieces())):
            return
        self.store.discard()
        self.packed, self._steepness = [], np.zeros(self.columns)
        names = ("y", "offset", "weights", "cells", "positions")
        *lines, positions = (np.concatenate([getattr(piece, name) for piece in pieces]) for name in names)
        self._rows = _Rows(self.family, *lines)
        dense, rest = np.hstack([one.dense for one in pieces]), sparse.vstack([one.rest for one in pieces], "csr")
        del pieces
        self._x = HeldColumns(dense, rest.tocsc())
        if self.bulk:
            self._places = self.bulk.places(positions)

    @property
    def _cheap(self) -> bool:
        rest = self._x.rest
        return self.exacting and rest.nnz + rest.shape[0] * (self.columns - rest.shape[1]) <= _CHEAP_ENTRIES

    def null(self, cells: Flags, net: ElasticNet) -> Plan[tuple[Trained, Floats]]:
        start = self.start.reshape(self.family.outputs, -1)[:, : self.layout.width]
        own = net.take(np.arange(self.layout.width))
        found = _stride(self._rows, self._x, cells, own, start, np.array([np.inf]), (1e-20 * self.scale, -np.inf))
        if not found:
            raise self.unconverged(np.inf)
        (fit, pulls), bulk = found[0], self.bulk
        self.rescale(fit, cells)
        slopes = [self._x.transposed_times(pulls), *([(yield from bulk.products(pulls, self._places))] if bulk else [])]
        self._steepness = np.abs(np.hstack(slopes)).max(0)
        return fit.widened(np.arange(self.layout.width), self.columns), np.hstack(slopes).ravel()

    def whole_path(self, penalties: Floats, null: Trained, cut: bool, start: Trained) -> Plan[Trained]:
        cells, constant = np.ones(self.dealt.folds.cells, bool), self.cells.constants.sum()
        enough = (1 - SATURATED) * (null.deviance[0] + constant) - constant if cut else -np.inf
        tolerance = _CHEAP_TOLERANCE if self._cheap else _TOLERANCE
        (walk,) = yield from self._walk([cells], penalties, start.coefficients[-1:], tolerance, enough)
        if len(walk.found) < len(penalties) and not cut:
            raise self.unconverged(penalties[len(walk.found)])
        return Trained.joined([null.first(0), *walk.found])

    def paths(self, sets: Sequence[Flags], penalties: Floats, guide: sparse.csr_array | None) -> Plan[list[Trained]]:
        start = sparse.csr_array(self.start[None]) if guide is None else guide
        walks = yield from self._walk(sets, penalties, start, _FOLD_TOLERANCE / (1000 if self._cheap else 1), -np.inf)
        return [Trained.joined([self.nothing, *walk.found]).with_last_only() for walk in walks]

    def _walk(
        self, sets: Sequence[Flags], penalties: Floats, start: sparse.csr_array, tolerance: float, enough: float
    ) -> Plan[list[_Walk]]:
        own, points = np.arange(self.columns), start[[0]].toarray().reshape(self.family.outputs, -1)
        nets = [self.net(cells).take(own) for cells in sets]
        walks = [
            _Walk(cells, net, points, np.nan_to_num(self._steepness / net.l1)[self.layout.width :])
            for cells, net in zip(sets, nets, strict=True)
        ]
        # A round holds each fit's slopes, by row and by column.
        room = max(_ROUND_VALUES // (self.family.outputs * max(self.columns, len(self._rows.y))), 1)
        while going := [walk for walk in walks if not walk.ended and len(walk.found) < len(penalties)]:
            going = going[: max(room // 4, 1)] if self.bulk else going
            size = min(max(room // len(going), 1), _ROUND_PENALTIES) if self.bulk else len(penalties)
            yield from self._round(going, penalties, size, (tolerance * self.scale, enough))
        return walks

    def _round(self, walks: list[_Walk], penalties: Floats, size: int, goal: tuple[float, float]) -> Plan[None]:
        width, x = self.layout.width, self._x
        chosen, order = np.empty(0, np.int64), np.arange(width)
        if bulk := self.bulk:
            chosen = np.unique(np.concatenate([self._candidates(walk, len(walks)) for walk in walks]))
            if len(chosen) * len(self._rows.y) > entries_allowed(self.workspace):
                if len(walks) == 1:
                    walks[0].ended = True
                    self.fall_short()
                for half in (walks[::2], walks[1::2]) if walks[1:] else ():
                    yield from self._round(half, penalties, size, goal)
                return
            x = HeldColumns(np.vstack([x.dense, bulk.lines(chosen, self._places)]), x.rest)
            order = np.concatenate([order[: len(self._x.dense)], width + chosen, order[len(self._x.dense) :]])
        ahead = [penalties[len(walk.found) :][:size] for walk in walks]
        work = [
            partial(_stride, self._rows, x, walk.cells, walk.net.take(order), walk.points[:, order], own, goal)
            for walk, own in zip(walks, ahead, strict=True)
        ]
        strides = yield from map_tasks(work, "Fitting the path")
        pulls = [lines for stride in strides for _, lines in stride]
        slopes = iter(
            np.split((yield from bulk.products(np.vstack(pulls), self._places)), len(pulls)) if bulk and pulls else ()
        )
        for walk, stride, own in zip(walks, strides, ahead, strict=True):
            valid, nearness = True, np.zeros(len(walk.nearness))
            for (fit, _), penalty in zip(stride, own, strict=False):
                if bulk:
                    ratios = np.nan_to_num(np.abs(next(slopes)).max(0) / (penalty * walk.net.l1[width:]))
                    nearness, ratios[chosen] = np.maximum(nearness, ratios), 0.0
                    if valid and (missed := np.count_nonzero(ratios > 1 + 1e-7)):
                        valid = False
                        walk.required.update(np.argsort(-ratios)[: min(missed, _LEAST_CANDIDATES)].tolist())
                if valid:
                    walk.found.append(fit.widened(order, self.columns))
            if walk.found:
                walk.points = walk.found[-1].coefficients.toarray().reshape(walk.points.shape)
            walk.nearness = nearness
            walk.ended = valid and (len(stride) < len(own) or stride[-1][0].deviance[0] < goal[1])

    def _candidates(self, walk: _Walk, walks: int) -> Indices:
        used = np.logical_or.reduce(walk.points[:, self.layout.width :])
        used[list(walk.required)] = True
        spare = max(_LEAST_CANDIDATES, int(used.sum()) // 2, _CANDIDATE_VALUES // len(self._rows.y) // min(walks, 2))
        count = min(int(used.sum()) + spare, len(used))
        return np.argpartition(-np.where(used, np.inf, walk.nearness), count - 1)[:count]
