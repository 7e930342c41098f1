"""The first pass of a classifier: its columns' sums by class, for the classes that have usable rows."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from steelyard.contracts.arrays import Flags, Floats
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.plan import Plan, View, summarise_as, together
from steelyard.design.rows import Encoder, Rows
from steelyard.design.variables import Levels
from steelyard.models.contract import Gatherer
from steelyard.models.glm.families import Gaussian
from steelyard.models.glm.preparation import Prepared
from steelyard.models.glm.search import Search
from steelyard.summaries.gram import Gram
from steelyard.summaries.groups import GroupSums


def labels_of(encoder: Encoder) -> Levels:
    assert encoder.outcome.levels
    return encoder.outcome.levels


def class_sums(encoder: Encoder, squares: bool = False, view: View[Rows] | None = None) -> Plan[GroupSums]:
    def grouped(rows: Rows) -> tuple[Any, ...]:
        return rows.x, rows.weight, rows.y.astype(np.uint32)

    new = partial(GroupSums, encoder.design.columns.layout, len(labels_of(encoder).values), squares)
    return summarise_as(view or encoder.view, grouped, new, "Adding up the classes")


def with_only(encoder: Encoder, present: Flags) -> Encoder:
    """Without the classes that have no usable rows."""
    if present.sum() < 2:
        raise SteelyardError(
            f"The outcome {quoted(encoder.outcome.name)} is the same in every usable row, so there is nothing to fit."
        )
    labels = labels_of(encoder)
    kept = replace(labels, values=tuple(label for label, own in zip(labels.values, present, strict=True) if own))
    return encoder if present.all() else replace(encoder, outcome=replace(encoder.outcome, levels=kept))


def settle_columns(prepared: Prepared, gatherer: Gatherer) -> Plan[tuple[Search, Gram, Floats]]:
    """Least squares' first pass says which columns get a coefficient. Also returns X'WX, and the classes' sums."""
    search = Search(prepared, Gaussian("identity"), gatherer)
    point, found = yield from together([search.begin(), class_sums(prepared.encoder)])
    if search.encoder is not prepared.encoder:
        found = yield from class_sums(search.encoder)
    present = found.sums[:, 0] > 0
    search.encoder = with_only(search.encoder, present)
    return search, point.factors.gram, found.sums[present]
