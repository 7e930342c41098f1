"""What finds paths: for any training set, from shared reads."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Flags, Floats
from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.plan import Plan, View, summarise, summarise_as, together
from steelyard.contracts.workspace import DEFAULT_MEMORY, Workspace
from steelyard.design.weights import weighted
from steelyard.kernels import loops
from steelyard.models.glm.census import Census
from steelyard.models.glm.families import Family
from steelyard.models.penalised.bulk import Bulk
from steelyard.models.penalised.cells import Block, Dealt, Shrinkage, Spread, Trained, beside_bulk, gaps
from steelyard.solvers.penalty import ElasticNet
from steelyard.summaries.groups import GroupSums

# A default path ends once it has explained this share of the deviance, as glmnet's does.
SATURATED = 0.999
_BYTES_AN_ENTRY = 50


def entries_allowed(workspace: Workspace) -> int:
    """Of X, in memory. A low limit changes nothing here, so that it changes no answer."""
    return max(workspace.memory_limit, DEFAULT_MEMORY) // _BYTES_AN_ENTRY


class CellCensus:
    """Also, by cell: the constant that `Family.terms` leaves out of the deviance, and the outcome's moments."""

    def __init__(self, dealt: Dealt, family: Family, centre: float) -> None:
        self._family, self._centre = family, centre
        self.census = Census(dealt.encoder.design.columns.layout, family)
        self.rows_used = 0
        """A counted row may be in several cells."""
        self.classes = np.zeros(getattr(family, "classes", 0))
        self.constants, self.sums, self.squares = np.zeros((3, dealt.folds.cells))

    def update(self, block: Block) -> None:
        rows, cells = block
        self.census.update(rows)
        assert rows.positions is not None
        self.rows_used += int(np.count_nonzero(np.diff(rows.positions))) + bool(len(rows))
        if len(self.classes):
            self.classes += np.bincount(rows.y.astype(np.int64), rows.weight, len(self.classes))
        centred = gaps(rows, self._centre)
        loops.add_by_code(cells, weighted(centred, rows.weights.all), self.sums)
        loops.add_by_code(cells, weighted(centred * centred, rows.weights.all), self.squares)
        if self._family.deviance_constant(rows.y, rows.weights):
            for cell in range(len(self.constants)):
                own = replace(rows.weights, sampling=weighted((cells == cell) * 1.0, rows.weights.sampling))
                self.constants[cell] += self._family.deviance_constant(rows.y, own)

    def merge(self, other: Self) -> None:
        self.census.merge(other.census)
        self.rows_used += other.rows_used
        self.classes += other.classes
        self.constants += other.constants
        self.sums += other.sums
        self.squares += other.squares


class _BulkSpread:
    def __init__(self, bulk: Bulk, cells: int) -> None:
        self._bulk = bulk
        self.sums, self.squares = np.zeros((2, cells, len(bulk.names)))

    def update(self, block: Block) -> None:
        for rows, cells, places in beside_bulk(block, self._bulk, 0):
            in_cells = (np.arange(len(self.sums))[:, None] == cells) * rows.weight
            for columns, lines in self._bulk.tiles(places):
                self.sums[:, columns] += in_cells @ lines.T
                self.squares[:, columns] += in_cells @ np.square(lines, out=lines).T

    def merge(self, other: Self) -> None:
        self.sums += other.sums
        self.squares += other.squares


class Fitter(ABC):
    """`survey` sets `cells` and `spread`; whoever then knows which columns have coefficients sets `shrinkage`,
    and fills `terms` with the number of each column's term."""

    cells: CellCensus
    spread: Spread
    shrinkage: Shrinkage

    scale = 1.0
    """The null model's mean deviance, once it is known."""
    exacting = False
    """Whether the penalties are the user's own, and so worth every digit where that is cheap."""
    shortfall: str | None = None
    """Why a path ended early, if it was not for lack of convergence."""

    def __init__(
        self, dealt: Dealt, family: Family, intercept: float, workspace: Workspace, bulk: Bulk | None = None
    ) -> None:
        self.dealt, self.family, self.intercept, self.workspace, self.bulk = dealt, family, intercept, workspace, bulk
        self.layout = dealt.encoder.design.columns.layout
        self.columns = self.layout.width + (len(bulk.names) if bulk else 0)
        """Of one linear predictor. Any bulk columns come last."""
        self.terms = np.zeros(self.columns, np.int64)
        self.start = np.tile(intercept * (np.arange(self.columns) == 0), family.outputs)
        empty = np.empty(0)
        self.nothing = Trained(sparse.csr_array((0, len(self.start))), np.empty((0, dealt.folds.cells)), empty, empty)

    @abstractmethod
    def survey(self) -> Plan[None]: ...

    def _survey_with(self, view: View[Block], *others: Plan[Any]) -> Plan[Any]:
        """Returns the result of the last plan."""
        census = partial(CellCensus, self.dealt, self.family, self.intercept)
        sums = partial(GroupSums, self.layout, self.dealt.folds.cells)
        self.cells, found, *rest = yield from together(
            [
                summarise(view, census, "Surveying the folds"),
                summarise_as(view, lambda block: (block[0].x, block[0].weight, block[1]), sums, ""),
                *others,
            ]
        )
        self.spread = Spread(found.sums, found.squares)
        if bulk := self.bulk:
            more = yield from summarise(view, partial(_BulkSpread, bulk, self.dealt.folds.cells), "Surveying the folds")
            self.spread = Spread(np.hstack([found.sums, more.sums]), np.hstack([found.squares, more.squares]))
        if not self.family.link.unitless and self.cells.census.stored_rows:
            self.scale = self.cells.squares.sum() / self.spread.weights.sum() or 1.0
        return rest[-1] if rest else None

    @property
    def staged(self) -> bool:
        """Whether the far end of a path is dear enough to be left, once it is seen to be no use."""
        return self.family.coupled

    def is_dear(self, df: float) -> bool:
        """Whether, with so many columns in use, a few penalties too many would cost more than all before them."""
        return False

    def fall_short(self) -> None:
        self.shortfall = (
            "The path ends where the columns in use would not fit in memory. Raise memory_limit, or give larger "
            "penalties or a larger mix."
        )

    def close(self) -> None:  # noqa: B027
        """Let go of any rows that it has kept."""

    def rescale(self, null: Trained, cells: Flags) -> None:
        self.scale = (null.deviance[0] + self.cells.constants.sum()) / self.weight(cells) or 1.0

    def unconverged(self, penalty: float) -> SteelyardError:
        if np.isinf(penalty):
            return SteelyardError(
                "The fit of the terms that are not penalised did not converge. Penalise more of them."
            )
        if self.shortfall:
            return SteelyardError(f"A penalty of {penalty:g} cannot be reached. {self.shortfall}")
        return SteelyardError(f"The fit did not converge at a penalty of {penalty:g}. Give larger penalties.")

    @abstractmethod
    def null(self, cells: Flags, net: ElasticNet) -> Plan[tuple[Trained, Floats]]:
        """The fit of the columns that `net` leaves free, and the downhill gradient of the mean loss there."""

    @abstractmethod
    def paths(self, sets: Sequence[Flags], penalties: Floats, guide: sparse.csr_array | None) -> Plan[list[Trained]]:
        """Only the last penalty's coefficients are kept for each. `guide` may have a start for every penalty."""

    @abstractmethod
    def whole_path(self, penalties: Floats, null: Trained, cut: bool, start: Trained) -> Plan[Trained]:
        """On all the cells, from the last fit of `start`. If `cut`, it may end once nothing is left to explain."""

    def net(self, cells: Flags) -> ElasticNet:
        if not self.family.is_linear:
            return self.shrinkage.net(cells)
        mean, square = (sums[cells].sum() / self.weight(cells) for sums in (self.cells.sums, self.cells.squares))
        return self.shrinkage.net(cells, float(np.sqrt(max(square - mean * mean, 0))))

    def weight(self, cells: Flags) -> float:
        return float(self.spread.weights[cells].sum())

    def explained(self, deviance: Floats, null: Trained) -> Floats:
        constant = self.cells.constants.sum()
        return 1 - (deviance + constant) / (null.deviance[0] + constant)

    def unsaturated(self, found: Trained, null: Trained, cut: bool) -> Trained:
        """With many rows least squares has no reason to stop: small terms may remain, and they cost no pass."""
        plentiful = self.family.is_linear and self.cells.census.rows > self.columns
        saturated = np.flatnonzero((self.explained(found.deviance, null) > SATURATED) & (cut and not plentiful))
        return found.first(saturated[0] + 1) if len(saturated) else found
