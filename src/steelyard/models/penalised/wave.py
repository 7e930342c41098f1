"""Proximal Newton steps for many models at once, over a working set of columns. Every step of all is one pass.

Where Hessians are dear, a few serve all the models. That slows the steps a little, but does not move their end,
which the gradients alone decide.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from steelyard.contracts.arrays import Flags, Floats, Indices
from steelyard.contracts.plan import Plan, summarise
from steelyard.models.penalised.fitter import Fitter
from steelyard.models.penalised.passes import Evaluation, Probe
from steelyard.solvers.penalty import ElasticNet, Quadratic

_MOST_PASSES = 300
# The Hessians of one pass may take so many multiplications, and so much memory; or else there are just a few.
_HESSIAN_WORK, _HESSIAN_BYTES, _FEW_HESSIANS = 3e9, 50 * 10**6, 4
_SLOT_WORK = 1000
# A shared Hessian is renewed when a step gains more than this share of what the last did.
_SLOW, _LONG = 0.03, 2e-3
_SHORTEST_STEP = 1e-9


@dataclass(eq=False)
class Model:
    """One training set and one penalty, as the search goes."""

    cells: Flags
    net: ElasticNet
    point: Floats
    by_cell: Floats | None = None
    deviance: float = np.nan
    df: float = np.nan
    """NaN unless the search has ended."""
    quadratic: Quadratic | None = None
    """A Hessian for the working set that should be near its own: given at the start, or left at the end."""

    @property
    def converged(self) -> bool:
        return not np.isnan(self.df)


@dataclass(eq=False)
class _Search:
    """A model in the columns of the working set, where its loss is a mean over its rows."""

    model: Model
    weight: float
    net: ElasticNet
    base: Floats
    step: Floats
    value: float = np.inf
    gain: float = np.inf
    slow: bool = True


def hessians_allowed(fitter: Fitter, dense: int) -> int:
    slots, outputs = fitter.layout.slots, fitter.family.outputs
    grams = fitter.cells.census.stored_rows * outputs * ((outputs + 1) / 2 if fitter.family.coupled else 1)
    work, size = grams * (dense**2 + _SLOT_WORK * (1 + len(slots))), 8 * (outputs * (dense + sum(slots))) ** 2
    return int(max(min(_HESSIAN_WORK / work, _HESSIAN_BYTES / size), _FEW_HESSIANS))


@dataclass(frozen=True, eq=False)
class Wave:
    fitter: Fitter
    working: Indices
    """In order, beginning with the constant."""
    scale: float
    """A typical mean deviance."""
    precision: float = 0.0
    """The share of that which may still be gained at the end."""

    @property
    def tolerance(self) -> float:
        return self.precision * self.scale

    @cached_property
    def _flat(self) -> Indices:
        """Of the working columns in a model's point, which has every linear predictor's."""
        return (np.arange(self.fitter.family.outputs)[:, None] * self.fitter.columns + self.working).ravel()

    def _quadratic(self, square: Floats) -> Quadratic:
        return Quadratic(square, self.fitter.family.outputs * self.fitter.family.coupled)

    @cached_property
    def _slotted(self) -> Flags:
        return (self.working >= self.fitter.layout.dense) & (self.working < self.fitter.layout.width)

    @property
    def _dense(self) -> Indices:
        return self.working[~self._slotted]

    @cached_property
    def _places(self) -> Indices:
        """Of the working columns in a probe's lines."""
        slotted = self.working - self.fitter.layout.dense + len(self._dense)
        return np.where(self._slotted, slotted, np.cumsum(~self._slotted) - 1)

    def _probe(self, models: Sequence[Model], points: Sequence[Floats]) -> Probe:
        layout = self.fitter.layout
        lines = np.zeros((len(models) * self.fitter.family.outputs, len(self._dense) + sum(layout.slots)))
        lines[:, self._places] = np.reshape(points, (len(lines), -1))
        sets = np.array([model.cells for model in models])
        return Probe(self.fitter.family, layout, self._dense, lines, sets, self.fitter.bulk)

    def _evaluate(self, probe: Probe, label: str) -> Plan[Evaluation]:
        return summarise(self.fitter.dealt.view, partial(Evaluation, probe), label)

    def gradients(self, models: Sequence[Model]) -> Plan[Floats]:
        """Of the mean loss, downhill, in every column."""
        probe = replace(self._probe(models, [model.point[self._flat] for model in models]), everywhere=True)
        found = yield from self._evaluate(probe, "Checking the other columns")
        return found.downhill.reshape(len(models), -1) / np.array(
            [[self.fitter.weight(model.cells)] for model in models]
        )

    def settle(self, models: Sequence[Model]) -> Plan[None]:
        """Each model ends at its best point in the working set, with its deviances; or else with a `df` of NaN."""
        searches = []
        for model in models:
            net, model.df = model.net.take(self._flat), np.nan
            start = np.where(np.isinf(net.l1), 0.0, model.point[self._flat])
            searches.append(_Search(model, self.fitter.weight(model.cells), net, start, np.zeros(len(start))))
            searches[-1].slow = model.quadratic is None
        for number in range(_MOST_PASSES):
            if not searches:
                return
            probe = self._probe([one.model for one in searches], [one.base + one.step for one in searches])
            curved, own = self._wishes(searches, probe.lines.reshape(len(searches), -1))
            found = yield from self._evaluate(replace(probe, curved=curved), f"Fitting the path, pass {number + 1}")
            self._renew(searches, found, curved, own)
            searches = [one for at, one in enumerate(searches) if self._advance(one, found, at)]

    def _wishes(self, searches: Sequence[_Search], lines: Floats) -> tuple[list[tuple[int, Flags]], list[int] | None]:
        """The Hessians to gather; and which is each model's, unless they are shared. -1 keeps the last."""
        linear, wishes, own = self.fitter.family.is_linear, dict[bytes, tuple[int, int]](), []
        allowed = hessians_allowed(self.fitter, len(self._dense))
        for at, one in enumerate(searches):
            key = one.model.cells.tobytes() + (b"" if linear else lines[at].tobytes())
            wanted = one.slow or (not linear and len(searches) <= allowed and allowed > _FEW_HESSIANS)
            own.append(wishes.setdefault(key, (len(wishes), at))[0] if wanted else -1)
        if len(wishes) <= allowed:
            return [(at, searches[at].model.cells) for _, at in wishes.values()], own
        # A model's Hessian changes along the path much as its deviance does.
        slow = [at for at, place in enumerate(own) if place >= 0]
        deviances = np.array([searches[at].model.deviance / searches[at].weight for at in slow])
        deviances = np.arange(len(slow)) if np.isnan(deviances).any() else deviances
        marks = np.linspace(np.min(deviances), np.max(deviances), 1 if linear else _FEW_HESSIANS)
        anchors = dict.fromkeys(slow[int(np.argmin(np.abs(deviances - mark)))] for mark in marks)
        cells = np.any([one.model.cells for one in searches], axis=0)
        return [(at, cells) for at in anchors], None

    def _renew(
        self, searches: Sequence[_Search], found: Evaluation, curved: Sequence[tuple[int, Flags]], own: list[int] | None
    ) -> None:
        pairs = zip(found.grams, curved, strict=True)
        squares = [gram.among(self._places) / self.fitter.weight(cells) for gram, (_, cells) in pairs]
        if own is not None:
            quadratics = list(map(self._quadratic, squares))
            for one, place in zip(searches, own, strict=True):
                one.model.quadratic = quadratics[place] if place >= 0 else one.model.quadratic
            return
        deviances = [found.by_cell[at] @ one.model.cells / one.weight for at, one in enumerate(searches)]
        order = np.argsort([deviances[at] for at, _ in curved])
        marks, between = [deviances[curved[at][0]] for at in order], dict[float, Quadratic]()
        for one, deviance in zip(searches, deviances, strict=True):
            if one.slow:
                # Rounded, so that neighbours on the path share one matrix.
                mark = round(16 * float(np.nan_to_num(np.interp(deviance, marks, np.arange(len(marks)))))) / 16
                if mark not in between:
                    low, high, share = order[int(mark)], order[int(np.ceil(mark))], mark % 1
                    between[mark] = self._quadratic((1 - share) * squares[low] + share * squares[high])
                one.model.quadratic = between[mark]

    def _advance(self, search: _Search, found: Evaluation, at: int) -> bool:
        """Whether it needs another pass."""
        model, point, quadratic = search.model, search.base + search.step, search.model.quadratic
        assert quadratic
        deviance = float(found.by_cell[at] @ model.cells)
        value = deviance / 2 / search.weight + search.net(point)
        if not value <= search.value + 1e-13 * abs(search.value):
            search.step, search.slow = search.step / 2, True
            return np.isfinite(search.value) and quadratic.gain(search.step) > _SHORTEST_STEP * self.tolerance
        outputs = self.fitter.family.outputs
        downhill = found.downhill[at * outputs : (at + 1) * outputs, self._places].ravel() / search.weight
        goal = quadratic.minimise(search.net, point, downhill, point, 1e-6 * self.tolerance)
        gain = quadratic.gain(step := goal - point)
        model.deviance = deviance - 2 * search.weight * (float(downhill @ step) - gain)
        if gain > self.tolerance:
            # A long step changes the Hessian, and a short one that is not much shorter than the last shows it wrong.
            search.slow = gain > min(_SLOW * search.gain, _LONG * self.scale)
            search.base, search.step, search.value, search.gain = point, step, value, gain
        elif gain == gain:
            model.point = np.zeros(len(model.point))
            model.point[self._flat], model.by_cell = goal, found.by_cell[at]
            model.df = quadratic.degrees_of_freedom(search.net, goal) if model.cells.all() else 0.0
        return gain > self.tolerance
