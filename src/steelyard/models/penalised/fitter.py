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
from steelyard.models.penalised.cells import Block, Dealt, Shrinkage, Spread, Trained
from steelyard.solvers.penalty import ElasticNet


class CellCensus:
    """Also, by cell: the constant that `Family.terms` leaves out of the deviance, and the outcome's moments."""

    def __init__(self, dealt: Dealt, family: Family, centre: float) -> None:
        self._family, self._centre = family, centre
        self.census = Census(dealt.encoder.design.columns.layout, family)
        self.constants, self.sums, self.squares = np.zeros((3, dealt.folds.cells))

    def update(self, block: Block) -> None:
        rows, cells = block
        self.census.update(rows)
        gaps = rows.y - self._centre if rows.offset is None else rows.y - self._centre - rows.offset
        loops.add_by_code(cells, weighted(gaps, rows.weights.all), self.sums)
        loops.add_by_code(cells, weighted(gaps * gaps, rows.weights.all), self.squares)
        if self._family.deviance_constant(rows.y, rows.weights):
            for cell in range(len(self.constants)):
                own = replace(rows.weights, sampling=weighted((cells == cell) * 1.0, rows.weights.sampling))
                self.constants[cell] += self._family.deviance_constant(rows.y, own)

    def merge(self, other: Self) -> None:
        self.census.merge(other.census)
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
    def null(self, cells: Flags) -> Plan[tuple[Trained, Floats]]:
        """The fit of the columns that are not penalised, and the downhill gradient of the mean loss there."""

    @abstractmethod
    def paths(self, sets: Sequence[Flags], penalties: Floats, guide: Floats) -> Plan[list[Trained]]:
        """Only the last penalty's coefficients are kept for each. `guide` has a start for every penalty."""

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


SATURATED = 0.999
"""A default path ends once it has explained this share of the deviance, as glmnet's does."""
