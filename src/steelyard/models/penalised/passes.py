"""One pass for many models of one family: each has its coefficients, and the cells on which it is trained."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from steelyard.contracts.arrays import Flags, Floats, Indices
from steelyard.kernels.matrix import Layout, Matrix
from steelyard.kernels.panel import Panel
from steelyard.models.glm.families import Family, Terms
from steelyard.models.penalised.bulk import Bulk
from steelyard.models.penalised.cells import Block, beside_bulk
from steelyard.summaries.groups import BlockGram

_ENTRIES_AT_ONCE, _LEAST_ROWS = 40_000, 200
# A held-out row's fit may run away. It must stay finite, since its weight of zero multiplies it.
_LARGEST_PREDICTOR = 200.0


def bounded_terms(family: Family, y: Floats, eta: Floats) -> Terms:
    """`eta`, which is used up, has an axis for the linear predictors before that of rows. The deviance has none."""
    if family.link.unitless:
        np.clip(eta, -_LARGEST_PREDICTOR, _LARGEST_PREDICTOR, out=eta)
    terms = family.terms(y, eta)
    deviance = terms.deviance.reshape(*eta.shape[:-2], -1)
    return replace(terms, deviance=deviance, curvature=np.broadcast_to(terms.curvature, eta.shape))


@dataclass(frozen=True, eq=False)
class Probe:
    family: Family
    layout: Layout
    dense: Indices
    """The dense columns that are in play, with those of the bulk. The lines have these, and then all the slots'."""
    lines: Floats
    """One for each model and linear predictor."""
    sets: Flags
    bulk: Bulk | None
    curved: Sequence[tuple[int, Flags]] = ()
    """The Hessians that are wanted: at which model's coefficients, and over which cells."""
    everywhere: bool = False
    """Whether the gradient is wanted in every column, and not only in those in play."""


class Evaluation:
    def __init__(self, probe: Probe) -> None:
        self._probe, narrow = probe, Layout(len(probe.dense), probe.layout.slots)
        self.by_cell = np.zeros(probe.sets.shape)
        whole = probe.layout.width + (len(probe.bulk.names) if probe.bulk else 0)
        self.downhill = np.zeros((len(probe.lines), whole if probe.everywhere else narrow.width))
        self.grams = [BlockGram(narrow, probe.family.outputs, probe.family.coupled) for _ in probe.curved]

    def update(self, block: Block) -> None:
        probe, width = self._probe, self._probe.layout.width
        if not (bulk := probe.bulk):
            return self._add(block, block[0].x.select(probe.dense), None)
        own, others = probe.dense[probe.dense < width], probe.dense[probe.dense >= width] - width
        for rows, cells, places in beside_bulk(block, bulk, max(len(others), len(probe.lines))):
            pulls = np.empty((len(probe.lines), len(rows))) if probe.everywhere else None
            self._add((rows, cells), rows.x.select(own).with_dense(bulk.lines(others, places)), pulls)
            if pulls is not None:
                for columns, lines in bulk.tiles(places):
                    self.downhill[:, width + columns] += pulls @ lines.T
        return None

    def _add(self, block: Block, x: Matrix, kept_pulls: Floats | None) -> None:
        (rows, cells), probe = block, self._probe
        panel, weights = _panel(x), rows.weight
        whole = _panel(rows.x) if probe.everywhere else panel
        models, sets, family = [model for model, _ in probe.curved], probe.sets.astype(float), probe.family
        curvatures, chances = np.empty((2, len(models), family.outputs, len(rows)))
        step = max(_ENTRIES_AT_ONCE // len(probe.lines), _LEAST_ROWS)
        for own in (slice(start, start + step) for start in range(0, len(rows), step)):
            some = panel.take(own)
            eta = some.times(probe.lines)
            if rows.offset is not None:
                eta += rows.offset[own]
            terms = bounded_terms(family, rows.y[own], eta.reshape(len(sets), family.outputs, -1))
            in_cells = (np.arange(sets.shape[1])[:, None] == cells[own]) * weights[own]
            self.by_cell += terms.deviance @ in_cells.T
            pulls = ((sets @ in_cells)[:, None] * terms.score).reshape(eta.shape)
            (some if whole is panel else whole.take(own)).add_products(pulls, self.downhill[:, : whole.layout.width])
            if kept_pulls is not None:
                kept_pulls[:, own] = pulls
            curvatures[:, :, own] = terms.curvature[models]
            if family.coupled:
                chances[:, :, own] = family.chances(rows.y[own], terms)[models]
        for gram, curvature, chance, (_, among) in zip(self.grams, curvatures, chances, probe.curved, strict=True):
            gram.add(x, weights * among[cells], curvature, chance)

    def merge(self, other: Self) -> None:
        self.by_cell += other.by_cell
        self.downhill += other.downhill
        for mine, theirs in zip(self.grams, other.grams, strict=True):
            mine.merge(theirs)


def _panel(x: Matrix) -> Panel:
    return Panel(x.layout, x.dense.array(), x.codes, x.values)
