"""What finds paths: for any training set, from shared reads."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from steelyard.contracts.arrays import Flags, Floats
from steelyard.contracts.plan import Plan
from steelyard.design.weights import weighted
from steelyard.kernels import loops
from steelyard.models.glm.census import Census
from steelyard.models.glm.families import Family
from steelyard.models.penalised.cells import Block, Dealt, Shrinkage, Spread, Trained, gaps
from steelyard.solvers.penalty import ElasticNet

# A default path ends once it has explained this share of the deviance, as glmnet's does.
_SATURATED = 0.999


class CellCensus:
    """Also, by cell: the constant that `Family.terms` leaves out of the deviance, and the outcome's moments."""

    def __init__(self, dealt: Dealt, family: Family, centre: float) -> None:
        self._family, self._centre = family, centre
        self.census = Census(dealt.encoder.design.columns.layout, family)
        self.rows_used = 0
        """A counted row may be in several cells."""
        self.constants, self.sums, self.squares = np.zeros((3, dealt.folds.cells))

    def update(self, block: Block) -> None:
        rows, cells = block
        self.census.update(rows)
        assert rows.positions is not None
        self.rows_used += int(np.count_nonzero(np.diff(rows.positions))) + bool(len(rows))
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
        self.constants += other.constants
        self.sums += other.sums
        self.squares += other.squares


class Fitter(ABC):
    """`survey` sets `cells` and `spread`; whoever then knows which columns have coefficients sets `shrinkage`."""

    cells: CellCensus
    spread: Spread
    shrinkage: Shrinkage

    def __init__(self, dealt: Dealt, family: Family, intercept: float) -> None:
        self.dealt, self.family, self.intercept = dealt, family, intercept
        self.layout = dealt.encoder.design.columns.layout

    @abstractmethod
    def survey(self) -> Plan[None]: ...

    @abstractmethod
    def null(self, cells: Flags, net: ElasticNet) -> Plan[tuple[Trained, Floats]]:
        """The fit of the columns that `net` leaves free, and the downhill gradient of the mean loss there."""

    @abstractmethod
    def paths(self, sets: Sequence[Flags], penalties: Floats, guide: Floats | None) -> Plan[list[Trained]]:
        """Only the last penalty's coefficients are kept for each. `guide` may have a start for every penalty."""

    @abstractmethod
    def whole_path(self, penalties: Floats, null: Trained, cut: bool) -> Plan[Trained]:
        """On all the cells. If `cut`, it may end once nothing is left to explain."""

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
        plentiful = self.family.is_linear and self.cells.census.rows > self.layout.width
        saturated = np.flatnonzero((self.explained(found.deviance, null) > _SATURATED) & (cut and not plentiful))
        return found.first(saturated[0] + 1) if len(saturated) else found
