"""`inference="auto"` for independent rows: HC1, widened for coefficients that rest on few rows.

Row i moves coefficient j by a[i, j] times its residual, where a = sqrt(W) X inverse(H). The effective
number of rows behind a coefficient is (sum a^2)^2 / sum a^4. No row's share of any coefficient exceeds
its leverage, so rows of low leverage can be skipped, and in well-populated data that is all of them.

Where events are rare, a variance is noisier than its rows suggest, by the factor 1 + kurtosis / 2. That
brings the degrees of freedom down to about twice the number of events.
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
from steelyard.kernels.matrix import Matrix, Window
from steelyard.models.contract import Curvature, Scores, Solution
from steelyard.procedures.inference import Inference, Meat, hc1
from steelyard.procedures.uncertainty import Uncertainty
from steelyard.solvers.inverse import Sandwich
from steelyard.summaries.gram import Gram

THIN_ROWS = 500
_THIN_EVENTS = 50
# Shares below this change 1 / df by less than it, and HC2 by less than that fraction.
_NEGLIGIBLE = 1e-3
# A row of this leverage is fitted whatever its outcome, so its residual says nothing of its error.
_DECISIVE = 0.999
_DECIDED_SHARE = 0.01
_ENTRIES_AT_ONCE = 1_000_000


class _Influence:
    """What turns a row into its shares of the coefficients' variances. Made only if needed."""

    def __init__(self, curvature: Curvature) -> None:
        self.inverse = curvature.factors.inverse
        variances = curvature.variances
        self._unit_basis = sparse.diags_array(np.where(variances > 0, variances**-0.5, 0.0)) @ curvature.basis

    @cached_property
    def own(self) -> Window:
        return self.inverse.window_after(self._unit_basis)

    @cached_property
    def summed(self) -> Window:
        """Its quadratic form is a row's shares added over all coefficients."""
        return Sandwich(self.inverse, sparse.csr_array(self._unit_basis.T @ self._unit_basis)).window

    def on_all(self, x: Matrix) -> Floats:
        """One line a coefficient, and one column a row."""
        return self._unit_basis @ self.inverse.times(x.to_sparse().T.toarray())


class Leverages:
    def __init__(self, influence: _Influence, by_outcome: bool) -> None:
        self._influence, self._by_outcome = influence, by_outcome
        self._layout = layout = influence.inverse.layout
        self.meat = Meat(layout)
        self.extra = Gram(layout)
        """What HC2 adds to the meat."""
        self.sampled = Gram(layout)
        """The information with sampling weights counted twice: the meat that the model expects."""
        self.fourth_powers = np.zeros((2, layout.width))
        """Plain, and with the factor for rare events."""
        self.decided = np.zeros(layout.width, bool)
        self.greatest = 0.0

    def update(self, scores: Scores) -> None:
        self.meat.update(scores)
        x, counts, sampling = scores.x, scores.weights.frequency, scores.weights.sampling
        noise = np.ones(len(x)) if scores.kurtosis is None else np.maximum(1 + scores.kurtosis / 2, 1)
        if self._by_outcome and sampling is not None:
            # With another outcome the row would not have had this weight.
            noise, sampling = np.maximum(noise / np.maximum(sampling, 1), 1), None
        if sampling is not None:
            self.sampled.update((x, weighted(scores.information * sampling, counts)))
        leverage = scores.information * x.quadratic_forms(self._influence.inverse.window)
        rows = np.flatnonzero((leverage > _NEGLIGIBLE) | (leverage * noise > 0.5 / _THIN_EVENTS))
        if not len(rows):
            return
        x, leverage = x if len(rows) == len(x) else x.take(rows), leverage[rows]
        self.greatest = max(self.greatest, leverage.max())
        decisive = leverage > _DECISIVE
        inflation = np.where(decisive, 0.0, leverage / (1 - leverage))
        self.extra.update((x, weighted(scores.score**2, counts)[rows] * inflation))
        information = scores.information[rows]
        weights = information**2 * weighted(np.ones(len(noise)), product(counts, sampling, sampling))[rows]
        self._add_shares(x, information, np.array([weights, weights * noise[rows]]), decisive)

    def _add_shares(self, x: Matrix, information: Floats, weights: Floats, decisive: Flags) -> None:
        """A row mostly informs its own columns. Only the others, such as a reference level's, cost a full row."""
        influence, width = self._influence, self._layout.width
        own = x.own_products(influence.own).squared()
        spreads = decisive.copy()
        if self._layout.slots:
            foreign = information * (x.quadratic_forms(influence.summed) - own.times(np.ones(width)))
            spreads |= (foreign > _NEGLIGIBLE) | (foreign * weights[1] > weights[0] * 0.5 / _THIN_EVENTS)
        self.fourth_powers += list(map(own.squared().transposed_times, weights * ~spreads))
        rows, step = np.flatnonzero(spreads), max(1, _ENTRIES_AT_ONCE // width)
        weights = np.vstack([weights, information * decisive])
        if (self._layout.dense, len(x.codes), len(x.values)) == (1, 1, 0):
            # With nothing but a factor, all the rows of a level have the same shares.
            _, firsts, levels = np.unique(x.codes[0, rows], return_index=True, return_inverse=True)
            among, rows = rows, rows[firsts]
            weights[:, rows] = [np.bincount(levels, line, len(rows)) for line in weights[:, among]]
        for batch in (rows[start : start + step] for start in range(0, len(rows), step)):
            squares = influence.on_all(x.take(batch)) ** 2
            self.fourth_powers += weights[:2, batch] @ (squares**2).T
            self.decided |= squares @ weights[2, batch] > _DECIDED_SHARE

    def merge(self, other: Self) -> None:
        self.meat.merge(other.meat)
        self.extra.merge(other.extra)
        self.sampled.merge(other.sampled)
        self.fourth_powers += other.fourth_powers
        self.decided |= other.decided
        self.greatest = max(self.greatest, other.greatest)


class RobustWithThinTerms(Inference):
    negligible_leverage = _NEGLIGIBLE

    def __init__(self, by_outcome: bool = False) -> None:
        """`by_outcome` says that rows were sampled by their outcome."""
        self._by_outcome = by_outcome

    def summary(self, curvature: Curvature) -> Callable[[], Summary[Scores]]:
        return partial(Leverages, _Influence(curvature), self._by_outcome)

    def allowed_drift(self, leverage: float, gathered: Leverages | None = None) -> float:
        # A leverage is out by its own size times the drift, and negligible ones are not used at all.
        greatest = leverage if gathered is None else gathered.greatest
        return 1e-4 / greatest if greatest > _NEGLIGIBLE else np.inf

    def _conclude(self, solution: Solution) -> Uncertainty:
        found: Leverages = solution.gathered
        inverse, basis = solution.curvature.factors.inverse, solution.curvature.basis
        result = hc1(solution, found.meat)
        if not found.greatest:
            return result
        sampled = bool(found.sampled.diagonal.any())
        expected = Sandwich(inverse, found.sampled.whole() if sampled else None)
        squares = expected.variances(basis) / solution.curvature.variances if sampled else 1.0
        by_rows, df = np.maximum(squares**2 / found.fourth_powers - 1, 1.0)
        thin = ((by_rows < THIN_ROWS) | (df < _THIN_EVENTS)) & (solution.curvature.variances > 0)
        if not thin.any():
            return result
        hc2 = Sandwich(inverse, found.meat.gram.plus(found.extra).whole())
        return replace(
            result,
            method="robust errors (HC1), widened for terms that rest on few rows",
            df=np.where(thin, np.minimum(df, result.df), result.df),
            thin=thin,
            cautious=(hc2, replace(expected, scale=solution.cautious_dispersion)),
            withheld=dict.fromkeys(
                np.flatnonzero(found.decided).tolist(), "one row decides it, so its error is unknown"
            ),
        )
