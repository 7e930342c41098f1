"""`sy.Stepwise`: forward selection for least squares, from the sums that a lasso gathers."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from math import prod
from typing import ClassVar

import numpy as np

from steelyard.contracts.arrays import Flags, Floats, Indices
from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.source import Source
from steelyard.design.rows import Roles, parse_roles
from steelyard.models.contract import Capabilities
from steelyard.models.glm.families import Gaussian
from steelyard.models.penalised.cells import Trained
from steelyard.models.penalised.choosing import Choosing
from steelyard.models.penalised.fitter import Fitter
from steelyard.models.penalised.selection import CAPABILITIES, PathRecipe
from steelyard.models.penalised.sums import FromSums, Sums
from steelyard.solvers.penalty import ElasticNet

_DEPENDENT = 1e-9


@dataclass(frozen=True)
class Stepwise(Choosing):
    """Forward selection for least squares, in one pass. Each step adds the term that most lowers Mallows's Cp.

    Args:
        formula, offset: As for `sy.GLM`. A factor or a curve enters whole.
        steps: The most terms to add.
        rule: How to choose their number: as for `sy.Lasso`. Every fold makes its own steps.
        unpenalised: Terms that are in from the start.
        folds, split, nested, frequencies: As for `sy.Lasso`.

    >>> import steelyard as sy
    >>> fit = sy.fit(sy.Stepwise("y ~ .", rule="bic"), sy.simulate("linear", rows=5000, columns=8))
    >>> fit.path()["step"].to_list()
    [0, 1, 2, 3, 4, 5, 6, 7, 8]
    """

    _: KW_ONLY
    offset: str | None = None
    frequencies: bool = True

    axis = "step"
    capabilities: ClassVar[Capabilities] = replace(CAPABILITIES, terms=(), wide=False)

    @property
    def kind(self) -> str:
        return "forward stepwise"

    @property
    def wants_frequencies(self) -> bool:
        return self.frequencies

    def ladder(self, fitter: Fitter, downhill: Floats) -> Floats:
        terms = np.unique(fitter.terms[np.isfinite(fitter.shrinkage.factors) & (fitter.shrinkage.factors > 0)])
        return np.arange(min(self.steps, len(terms), max(fitter.cells.census.rows // 2, 1)) + 1.0)

    def fitter(self, usual: type[Fitter]) -> type[Fitter]:
        if usual is not FromSums:
            raise SteelyardError("Stepwise takes about 850 columns with 10 folds, or 1,900 with 2. Use sy.Lasso.")
        return _Forward

    def recipe(self, source: Source, roles: Roles) -> PathRecipe:
        roles = {**parse_roles({"offset": self.offset}, source), **self._roles(source, roles)}
        return PathRecipe.parse(self, Gaussian("identity"), source, roles, choosing=self)


@dataclass(frozen=True, eq=False)
class _Steps(Sums):
    terms: Indices
    inputs: Sequence[frozenset[int]]
    """The variables in each column."""
    rows_a_weight: float

    def path(self, cells: Flags, net: ElasticNet, penalties: Floats, whole: bool) -> Trained:
        """The penalties are numbers of steps; an infinite one is none."""
        quadratic, downhill, variance = self.of(cells)
        left = _Remainder(quadratic.centred, downhill - downhill[0] * quadratic.means, variance - downhill[0] ** 2)
        left.add(np.flatnonzero(net.l1 == 0)[1:])
        open_ = np.isfinite(net.l1) & (net.l1 > 0)
        waiting = [np.flatnonzero(open_ & (self.terms == term)) for term in np.unique(self.terms[open_])]
        inputs = [frozenset[int]().union(*(self.inputs[at] for at in columns.tolist())) for columns in waiting]
        rows, taken, points = self.squares[cells, 0, 0].sum() * self.rows_a_weight, 0, []
        for wanted in np.nan_to_num(penalties, posinf=0):
            while taken < wanted and waiting:
                # An interaction waits for its parts, without which it would depend on the reference level.
                held_back = [len(own) > 1 and any(other < own for other in inputs) for own in inputs]
                place = int(np.nanargmax(np.where(held_back, np.nan, left.gains(waiting, 2 / rows)).clip(-1e300)))
                left.add(waiting.pop(place))
                del inputs[place]
                taken += 1
            points.append(left.coefficients())
            points[-1][0] = downhill[0] - quadratic.means @ points[-1]
        found = self.trained(cells, np.array(points), 1.0 + np.count_nonzero(np.array(points)[:, 1:], axis=1))
        return found if whole else found.with_last_only()


class _Remainder:
    """Beaton's sweep: what the columns in use leave of the others' products."""

    def __init__(self, square: Floats, products: Floats, variance: float) -> None:
        self._table = np.block([[square, products[:, None]], [products, variance]])
        self._floors, self._used = _DEPENDENT * square.diagonal(), np.zeros(len(products), bool)

    def add(self, columns: Indices) -> None:
        for column in columns:
            if (pivot := self._table[column, column]) > self._floors[column]:
                line = self._table[column] / pivot
                self._table -= np.outer(self._table[:, column], line)
                self._table[column], self._used[column] = line, True

    def coefficients(self) -> Floats:
        return self._table[:-1, -1] * self._used

    def gains(self, terms: list[Indices], cost: float) -> Floats:
        """Less that share of the remaining variance for each column."""
        table, firsts = self._table, [columns[0] for columns in terms]
        pivots, cost = table.diagonal()[firsts], cost * table[-1, -1]
        gains = np.where(pivots > self._floors[firsts], table[firsts, -1] ** 2 / pivots - cost, -np.inf)
        for place, columns in enumerate(terms):
            if len(columns) > 1:
                scales = np.sqrt(self._floors[columns])
                sizes, vectors = np.linalg.eigh(table[np.ix_(columns, columns)] / scales / scales[:, None])
                each = ((table[columns, -1] / scales @ vectors) ** 2 / sizes - cost)[sizes > 1]
                gains[place] = each.sum() if len(each) else -np.inf
        return gains


class _Forward(FromSums):
    def _finished(self, sums: Sums) -> Sums:
        census, columns = self.cells.census, self.dealt.encoder.design.columns
        inputs = [
            frozenset([*one.factors, *(index for index, _ in one.numbers)])
            for one in columns.dense + columns.slots
            for _ in range(prod(columns.shape(one)))
        ]
        return _Steps(**vars(sums), terms=self.terms, inputs=inputs, rows_a_weight=census.rows / (census.weight or 1))
