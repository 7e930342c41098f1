"""Paths of any family by passes over the rows, and of least squares where the columns are too many for sums."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, repeat, takewhile

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Flags, Floats, Indices
from steelyard.contracts.plan import Plan
from steelyard.models.penalised.cells import Trained
from steelyard.models.penalised.fitter import Fitter, entries_allowed
from steelyard.models.penalised.wave import Model, Wave, hessians_allowed
from steelyard.solvers.penalty import ElasticNet, Quadratic

# Of the null model's mean deviance. The last step is taken but not evaluated, so coefficients are closer still.
_TOLERANCE, _FOLD_TOLERANCE = 1e-11, 3e-8
# Where passes are dear, a fold stops sooner. Its error is then out by a thousandth of its standard error.
_MANY_VALUES, _LOOSER = 10**7, 7
NARROW, _ROWS_A_COLUMN = 600, 20
_LEAST_ADDED, _ALONE, _CLEARINGS = 30, 200, 4
_WAVE_PENALTIES, _WAVE_ENTRIES = 10, 2_000_000


class Streamed(Fitter):
    def survey(self) -> Plan[None]:
        self._hessians: dict[float, Quadratic | None] = {}
        return self._survey_with(self.dealt.view)

    def _in_any(self, flags: Sequence[Flags] | Flags) -> Flags:
        """The columns that are flagged in any model and linear predictor."""
        return np.logical_or.reduce(np.reshape(flags, (-1, self.columns)))

    @property
    def _dense(self) -> int:
        return self.columns - sum(self.layout.slots)

    @property
    def staged(self) -> bool:
        return super().staged or bool(self.bulk)

    def is_dear(self, df: float) -> bool:
        return bool(self.bulk) and df > _LEAST_ADDED

    @property
    def _narrow(self) -> bool:
        """Then every column is in play from the start, and one wave can take the whole path."""
        width = self.columns
        return width * self.family.outputs <= NARROW and self.cells.census.stored_rows >= _ROWS_A_COLUMN * width

    def _solve(self, models: Sequence[Model], tolerance: float) -> Plan[None]:
        """The working set grows until no column outside it would move."""
        usable = self._in_any([np.isfinite(model.net.l1) for model in models])
        for model in models:
            # The whole fit's Hessians have all its columns, of which these are some.
            if model.quadratic and len(model.quadratic.means) != usable.sum() * self.family.outputs:
                model.quadratic = None
        started = self._in_any([(model.point != 0) | (model.net.l1 == 0) for model in models])
        working, settled = np.flatnonzero(usable & (started | self._narrow) | (np.arange(len(usable)) == 0)), False
        clearings = repeat(1, _CLEARINGS)
        while True:
            wave = Wave(self, working, self.scale, tolerance)
            if not self._narrow and len(working) < usable.sum():
                excess = self._excess(models, (yield from wave.gradients(models)), working)
                used = np.flatnonzero(self._in_any([(model.point != 0) | (model.net.l1 == 0) for model in models]))
                if len(working) >= self._most_working and (excess > 1).any() and next(clearings, 0):
                    # Candidates that stayed at zero make room for others.
                    working = np.union1d([0], np.intersect1d(used, working))
                if len(working) >= self._most_working and (short := excess.max(1) > 1).any():
                    self.fall_short()
                    for model in compress(models, short):
                        model.df = np.nan
                    if not (models := list(compress(models, ~short))):
                        return
                worst = np.argsort(-excess.max(0), kind="stable")[: max(len(working), _LEAST_ADDED)]
                more = worst[excess.max(0)[worst] > 1][: max(self._most_working - len(working), 0)]
                if len(more):
                    for model in models:
                        model.quadratic = None
                    wave, settled = replace(wave, working=(working := np.union1d(working, more))), False
            if settled:
                return
            yield from wave.settle(models)
            models, settled = [model for model in models if model.converged], True
            if not models:
                return

    @property
    def _most_working(self) -> int:
        """Without a bulk, the number of columns has been limited already."""
        return math.isqrt(entries_allowed(self.workspace) // 4) // self.family.outputs if self.bulk else self.columns

    def _excess(self, models: Sequence[Model], gradients: Floats, working: Indices) -> Floats:
        """By model and column outside the working set: over one if it would move."""
        ratios = np.nan_to_num(np.abs(gradients) / [model.net.l1 for model in models], posinf=0)
        excess = ratios.reshape(len(models), -1, self.columns).max(1) - 1e-9
        excess[:, working] = 0.0
        return excess

    def null(self, cells: Flags, net: ElasticNet) -> Plan[tuple[Trained, Floats]]:
        model = Model(cells, net.times(np.inf), self.start)
        yield from self._solve([model], _TOLERANCE)
        if not model.converged:
            raise self.unconverged(np.inf)
        self.rescale(found := _trained([model]), cells)
        working = np.union1d([0], np.flatnonzero(self._in_any(model.point != 0)))
        return found, (yield from Wave(self, working, self.scale).gradients([model]))[0]

    def whole_path(self, penalties: Floats, null: Trained, cut: bool, start: Trained) -> Plan[Trained]:
        cells, last, parts = np.ones(self.dealt.folds.cells, bool), start.line(-1), []
        net, size = self.net(cells), len(penalties) if self._narrow else _WAVE_PENALTIES
        for first in range(0, len(penalties), size):
            models = [Model(cells, net.times(penalty), last) for penalty in penalties[first : first + size]]
            yield from self._solve(models, _TOLERANCE)
            if self._narrow:
                self._hessians = {penalty: model.quadratic for penalty, model in zip(penalties, models, strict=True)}
            parts.append(found := _trained(models))
            if len(found.df) < len(models) and not cut:
                raise self.unconverged(penalties[first + len(found.df)])
            parts[-1] = self.unsaturated(found, null, cut)
            if parts[-1] is not found or len(found.df) < len(models):
                break
            last = found.line(-1)
        return Trained.joined(parts)

    def paths(self, sets: Sequence[Flags], penalties: Floats, guide: sparse.csr_array | None) -> Plan[list[Trained]]:
        """As many sets and penalties go together as have room, and where the rows are few, Hessians of their own."""
        starts = np.tile(self.start, (len(penalties), 1)) if guide is None else guide.toarray()
        room = max(_WAVE_ENTRIES // len(self.start), 1)
        size = min(len(penalties) if self._narrow else _WAVE_PENALTIES, room)
        if not self._narrow:
            dense = min(2 * int(self._in_any(starts != 0).sum()) + _LEAST_ADDED, self._dense)
            allowed = hessians_allowed(self, dense)
            size = size if self.family.is_linear else min(size, allowed)
            room = min(room, allowed * size if self.family.is_linear else allowed)
        # Among so many columns, each set chooses its own noise, and a working set for all would be several times any.
        found, alone = [], self.bulk and self._in_any(starts != 0).sum() > _ALONE
        for first in range(0, len(sets), step := 1 if alone else max(room // size, 1)):
            found += yield from self._paths(sets[first : first + step], penalties, starts, size)
        return found

    def _paths(self, sets: Sequence[Flags], penalties: Floats, guide: Floats, size: int) -> Plan[list[Trained]]:
        tolerance = _FOLD_TOLERANCE * (_LOOSER if self.cells.census.stored_rows * self._dense > _MANY_VALUES else 1)
        nets, done = [self.net(cells) for cells in sets], [list[Model]() for _ in sets]
        for start in range(0, len(penalties), size):
            places, waves = range(start, min(start + size, len(penalties))), []
            for cells, net, own in zip(sets, nets, done, strict=True):
                # With few rows a fold strays far from the whole, and its own last fit is the better start.
                starts = [own[-1].point if own else guide[at] for at in places]
                pairs = zip(penalties[start : start + size], starts, strict=True)
                waves.append([Model(cells, net.times(one), at, quadratic=self._hessians.get(one)) for one, at in pairs])
            yield from self._solve([model for wave in waves for model in wave], tolerance)
            for own, wave in zip(done, waves, strict=True):
                own += wave
                for model in own[:-1]:
                    model.point, model.quadratic = model.point[:0], None
        return [replace(_trained(own, False), coefficients=sparse.csr_array(own[-1].point[None])) for own in done]


def _trained(models: Sequence[Model], coefficients: bool = True) -> Trained:
    """As far as the first that did not converge."""
    width, cells = len(models[-1].point), len(models[0].cells)
    models = list(takewhile(lambda model: model.converged, models))
    return Trained(
        sparse.csr_array(np.array([model.point for model in models if coefficients]).reshape(-1, width)),
        np.array([model.by_cell for model in models]).reshape(-1, cells),
        np.array([model.deviance for model in models]),
        np.array([model.df for model in models]),
    )
