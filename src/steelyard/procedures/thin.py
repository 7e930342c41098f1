"""`inference="auto"` for independent rows: HC1, widened for coefficients that rest on few rows.

Row i moves coefficient j by a[i, j] times its residual, where a = sqrt(W) X inverse(H). The effective
number of rows behind a coefficient is (sum a^2)^2 / sum a^4. No row's share of any coefficient exceeds
its leverage, so rows of low leverage can be skipped, and in well-populated data that is all of them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Flags, Floats
from steelyard.contracts.plan import Summary
from steelyard.design.weights import product, weighted
from steelyard.kernels.matrix import Matrix
from steelyard.models.contract import Curvature, Scores, Solution
from steelyard.procedures.inference import Inference, Meat, hc1
from steelyard.procedures.uncertainty import Uncertainty, sandwich, user_variances
from steelyard.summaries.gram import Gram

THIN_ROWS = 500
# Shares below this change 1 / df by less than it, and HC2 by less than that fraction.
_NEGLIGIBLE = 2e-4
_DECISIVE = 1 - 1e-7
_ENTRIES_AT_ONCE = 1_000_000


class _Influence:
    """Matrices that turn a row into its shares of the coefficients' variances. Made only if needed."""

    def __init__(self, curvature: Curvature) -> None:
        self.curvature = curvature

    @cached_property
    def _unit_basis(self) -> sparse.csr_array:
        variances = self.curvature.variances
        return sparse.diags_array(np.where(variances > 0, variances**-0.5, 0.0)) @ self.curvature.basis

    @cached_property
    def by_coefficient(self) -> Floats:
        return np.ascontiguousarray(self._unit_basis @ self.curvature.factors.inverse)

    @cached_property
    def by_column(self) -> Floats:
        return np.ascontiguousarray(self.by_coefficient.T)

    @cached_property
    def summed(self) -> Floats:
        """Its quadratic form is a row's shares added over all coefficients."""
        square = self._unit_basis.T @ self.by_coefficient
        for start in range(0, len(square), 512):
            square[:, start : start + 512] = self.curvature.factors.solve(square[:, start : start + 512])
        return square


class Leverages:
    def __init__(self, influence: _Influence) -> None:
        self._influence = influence
        self._layout = layout = influence.curvature.factors.gram.layout
        self.meat = Meat(layout)
        self.extra = Gram(layout)
        """What HC2 adds to the meat."""
        self.sampled = Gram(layout)
        """The information with sampling weights counted twice: the meat that the model expects."""
        self.fourth_powers = np.zeros(layout.width)
        self.decided = np.zeros(layout.width, bool)
        self.greatest = 0.0

    def update(self, scores: Scores) -> None:
        self.meat.update(scores)
        x, counts, sampling = scores.x, scores.weights.frequency, scores.weights.sampling
        if sampling is not None:
            self.sampled.update((x, weighted(scores.information * sampling, counts)))
        leverage = scores.information * x.quadratic_forms(self._influence.curvature.factors.inverse)
        rows = np.flatnonzero(leverage > _NEGLIGIBLE)
        if not len(rows):
            return
        x, leverage = x if len(rows) == len(x) else x.take(rows), leverage[rows]
        self.greatest = max(self.greatest, leverage.max())
        decisive = leverage > _DECISIVE
        inflation = np.where(decisive, 0.0, leverage / (1 - leverage))
        self.extra.update((x, weighted(scores.score**2, counts)[rows] * inflation))
        information = scores.information[rows]
        repeats = product(counts, sampling, sampling)
        self._add_shares(x, information, information**2 * (1.0 if repeats is None else repeats[rows]), decisive)

    def _add_shares(self, x: Matrix, information: Floats, weights: Floats, decisive: Flags) -> None:
        """A row mostly informs its own columns. Only the others, such as a reference level's, cost a full row."""
        influence = self._influence
        own = x.own_products(influence.by_coefficient).squared()
        foreign = information * (x.quadratic_forms(influence.summed) - own.times(np.ones(self._layout.width)))
        spreads = decisive | (foreign > _NEGLIGIBLE)
        self.fourth_powers += own.squared().transposed_times(weights * ~spreads)
        rows, step = np.flatnonzero(spreads), max(1, _ENTRIES_AT_ONCE // self._layout.width)
        for batch in (rows[start : start + step] for start in range(0, len(rows), step)):
            squares = x.take(batch).times_matrix(influence.by_column) ** 2
            self.fourth_powers += weights[batch] @ squares**2
            self.decided |= (information[batch] * decisive[batch]) @ squares > 1e-7

    def release(self) -> None:
        """Free the large matrices that only `update` needs."""
        del self._influence

    def merge(self, other: Self) -> None:
        self.meat.merge(other.meat)
        self.extra.merge(other.extra)
        self.sampled.merge(other.sampled)
        self.fourth_powers += other.fourth_powers
        self.decided |= other.decided
        self.greatest = max(self.greatest, other.greatest)


class RobustWithThinTerms(Inference):
    def summary(self, curvature: Curvature) -> Callable[[], Summary[Scores]]:
        return partial(Leverages, _Influence(curvature))

    def accepts(self, gathered: Leverages, drift: float) -> bool:
        # An error in a leverage matters in proportion to its size, and most of all near one.
        return drift <= 1e-8 or drift * gathered.greatest <= 1e-5 * (1 - gathered.greatest)

    def _conclude(self, solution: Solution) -> Uncertainty:
        found: Leverages = solution.gathered
        found.release()
        factors, basis = solution.curvature.factors, solution.curvature.basis
        result = hc1(solution, found.meat)
        if not found.greatest:
            return result
        sampled = bool(found.sampled.diagonal.any())
        expected = sandwich(factors, found.sampled) if sampled else factors.inverse
        squares = user_variances(basis, expected) / solution.curvature.variances if sampled else 1.0
        df = np.maximum(squares**2 / found.fourth_powers - 1, 1.0)
        thin = (df < THIN_ROWS) & (solution.curvature.variances > 0)
        if not thin.any():
            return result
        hc2 = sandwich(factors, found.meat.gram.plus(found.extra))
        return replace(
            result,
            method="robust errors (HC1), widened for terms that rest on few rows",
            df=np.where(thin, np.minimum(df, result.df), result.df),
            thin=thin,
            cautious=(hc2, solution.cautious_dispersion * expected),
            withheld=dict.fromkeys(
                np.flatnonzero(found.decided).tolist(), "one row decides it, so its error is unknown"
            ),
        )
