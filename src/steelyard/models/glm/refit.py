"""A GLM on rows in memory, refitted under many sets of weights at once.

Everything is a change from given coefficients, whose linear predictor is computed once in full precision. Changes
are small, so the products that find them can use 32-bit numbers, at twice the speed and half the memory.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Flags, Floats, Indices
from steelyard.contracts.devices import Array, Device, namespace_of
from steelyard.contracts.source import Table
from steelyard.design.rows import Encoder, Rows
from steelyard.design.weights import weighted
from steelyard.kernels.panel import Panel
from steelyard.models.contract import Solved, Units
from steelyard.models.glm.evaluation import State
from steelyard.models.glm.families import Family
from steelyard.solvers.factorisation import Factorisation
from steelyard.solvers.inverse import Inverse
from steelyard.solvers.together import minimise_together
from steelyard.summaries.gram import Gram

_PANEL_ROWS, _DEVICE_ROWS = 2000, 200_000
_WIDE = 200
_SUBSET_TOLERANCE, _REPLICATE_TOLERANCE = 1e-7, 1e-3
# In standard errors.
_NEGLIGIBLE_STEP = 0.01


@dataclass(frozen=True, eq=False)
class Refit:
    encoder: Encoder
    state: State
    active: Flags
    guide: Inverse
    """Of the information in all the rows, or something near it."""

    @property
    def table(self) -> Table:
        return self.encoder.table

    @property
    def columns(self) -> tuple[str, ...]:
        return self.encoder.view.columns

    def problem(self, frames: Iterable[pl.DataFrame]) -> GLMProblem:
        """Its terms are changes in the working coefficients."""
        panels, clusters, copies = [], [], []
        for rows in map(self.encoder.prepare, frames):
            panels.append(_Rows.of(rows, self.state))
            clusters += [] if rows.clusters is None else [rows.clusters]
            copies += [] if rows.weights.frequency is None or clusters else [rows.weights.frequency]
        keys, counts = np.concatenate(clusters) if clusters else None, np.concatenate(copies) if copies else None
        units = Units(sum(map(len, panels)), keys, counts)
        return GLMProblem(panels, self.state.family, self.active, self.guide, units, self.encoder.device)


@dataclass(frozen=True, eq=False)
class _Rows:
    x: Panel
    """In 32 bits."""
    y: Array
    eta: Array
    weights: Array

    @classmethod
    def of(cls, rows: Rows, state: State) -> _Rows:
        x, own = rows.x, rows.weights.each if rows.clusters is None else rows.weights.all
        panel = Panel(x.layout, x.dense.halved(), x.codes, x.values)
        return cls(panel, rows.y.copy(), state.predictor(rows), weighted(np.ones(len(x)), own))

    @classmethod
    def joined(cls, parts: list[_Rows], device: Device) -> _Rows:
        lines = (np.concatenate([getattr(part, name) for part in parts]) for name in ("y", "eta", "weights"))
        return cls(Panel.joined([part.x for part in parts], device), *map(device.put, lines))

    def __len__(self) -> int:
        return self.y.shape[0]

    def take(self, rows: Indices | slice) -> _Rows:
        return _Rows(self.x.take(rows), self.y[rows], self.eta[rows], self.weights[rows])

    def predictors(self, changes: Floats) -> Array:
        """One line for each line of changes."""
        return self.eta + self.x.times(changes)


@dataclass(frozen=True, eq=False)
class GLMProblem:
    panels: list[_Rows]
    family: Family
    active: Flags
    guide: Inverse
    units: Units
    device: Device

    def at(self, rows: Indices | None, weights: Floats) -> Solved:
        """`rows` may come in any order, and more than once."""
        order = slice(None) if rows is None else np.argsort(rows, kind="stable")
        panels = self._panels(None if rows is None else rows[order])
        (inverse, least), width = self._guide(panels, weights[order]), len(self.active)
        if inverse is None:
            return Solved(np.full(width, np.nan), lambda lines: np.full((len(lines), width), np.nan))

        def solve(lines: Floats) -> Floats:
            return inverse.times(lines.T).T

        if not self.device.is_host:
            step = _DEVICE_ROWS // _PANEL_ROWS
            panels = [_Rows.joined(panels[at : at + step], self.device) for at in range(0, len(panels), step)]
        own = self.device.put(weights[None, order])
        change = minimise_together(partial(self._evaluate, panels, own), solve, (1, width), _SUBSET_TOLERANCE, least)
        moved = [replace(panel, eta=panel.predictors(change)[0, :]) for panel in panels]
        # What is left of the gradient would otherwise shift every replicate alike.
        residue = self._evaluate(moved, own, np.zeros((1, width)))[1][0]

        def again(lines: Floats) -> Floats:
            drawn = self.device.put(lines[:, order])

            def evaluate(at: Floats) -> tuple[Floats, Floats]:
                values, downhill = self._evaluate(moved, drawn, at)
                return values + at @ residue, downhill - residue

            return change + minimise_together(evaluate, solve, (len(lines), width), _REPLICATE_TOLERANCE, least)

        return Solved(change[0], again)

    def _panels(self, rows: Indices | None) -> list[_Rows]:
        """Of sorted rows, in pieces whose replicates fit in the cache."""
        taken, start = [], 0
        for panel in self.panels:
            own = None if rows is None else rows[slice(*np.searchsorted(rows, [start, start + len(panel)]))] - start
            start += len(panel)
            panel = panel if own is None else panel.take(own)
            taken += [panel.take(slice(at, at + _PANEL_ROWS)) for at in range(0, len(panel), _PANEL_ROWS)]
        return taken

    def _guide(self, panels: list[_Rows], weights: Floats) -> tuple[Inverse | None, float]:
        """What steers the steps, or None if these rows leave a coefficient open; and the gain from a step too small
        to matter. With many columns, a few more steps cost less than the rows' own information matrix."""
        layout = self.panels[0].x.layout
        gram, sums = Gram(layout) if layout.dense <= _WIDE else None, np.zeros(2)
        for panel, own in _paired(panels, weights):
            terms = self.family.terms(panel.y, panel.eta)
            information = terms.information * panel.weights * own
            sums += [own @ (terms.score * panel.weights) ** 2, information.sum()]
            if gram:
                gram.update((panel.x.matrix(), information))
        least = _NEGLIGIBLE_STEP**2 * sums[0] / sums[1]
        if gram is None:
            return self.guide, least
        factors = Factorisation(gram, self.active)
        return factors.inverse if factors.rank == self.active.sum() else None, least

    def _evaluate(self, panels: list[_Rows], lines: Array, changes: Floats) -> tuple[Floats, Floats]:
        """Half the deviance under each line of weights, and its downhill gradient."""
        values, downhill, still = np.zeros(len(changes)), np.zeros(changes.shape), not changes.any()
        for panel, own in _paired(panels, lines):
            terms, weights = (
                self.family.terms(panel.y, panel.eta if still else panel.predictors(changes)),
                own * panel.weights,
            )
            values += self.device.get(namespace_of(weights).vecdot(weights, terms.deviance)) / 2
            panel.x.add_products(weights * terms.score, downhill)
        return values, downhill


def _paired(panels: list[_Rows], weights: Array) -> Iterator[tuple[_Rows, Array]]:
    start = 0
    for panel in panels:
        yield panel, weights[..., start : start + len(panel)]
        start += len(panel)
