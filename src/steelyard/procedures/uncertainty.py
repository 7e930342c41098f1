"""What an inference leaves behind: enough for any interval or test, and nothing about single rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Flags, Floats
from steelyard.kernels.matrix import Matrix
from steelyard.models.contract import Fitted, Solution
from steelyard.solvers.inverse import Inverse, Sandwich, Square


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """Covariances are in the working basis. Arrays of one dimension are by stored column."""

    method: str
    covariance: Sandwich
    df: Floats
    residual_df: float
    thin: Flags
    """Coefficients that rest on so few rows that the widest of the `cautious` covariances applies."""
    cautious: tuple[Sandwich, ...] = ()
    withheld: Mapping[int, str] = field(default_factory=dict)
    clusters: int | None = None
    """Or replicates: given where the covariance is made of few enough parts to be noisy in every direction."""

    def plus(self, meat: Square) -> Uncertainty:
        """With more in every sandwich that has a filling."""

        def filled(one: Sandwich) -> Sandwich:
            return one if one.meat is None else replace(one, meat=one.meat + meat / one.scale)

        return replace(self, covariance=filled(self.covariance), cautious=tuple(map(filled, self.cautious)))

    def standard_errors(self, basis: sparse.csr_array) -> Floats:
        variances = self.covariance.variances(basis)
        if self.cautious:
            widest = np.max([covariance.variances(basis) for covariance in self.cautious], axis=0)
            variances = np.where(self.thin, widest, variances)
        return np.sqrt(variances)

    def of_rows(self, x: Matrix) -> tuple[Floats, Floats]:
        variances = x.quadratic_forms(self.covariance.window)
        df = np.full(len(x), self.df.max())
        unreliable = np.zeros(len(self.df))
        unreliable[list(self.withheld)] = 1.0
        if self.df.min() < self.df.max() or self.withheld:
            # Each coefficient lends a row its degrees of freedom in proportion to the variance it brings.
            squares, own = x.squared(), (self.cautious or (self.covariance,))[-1].window.diagonal
            whole = squares.times(own)
            df = np.where(whole > 0, whole / squares.times(own / self.df), df)
            if self.cautious:
                widest = np.max([x.quadratic_forms(covariance.window) for covariance in self.cautious], axis=0)
                variances = np.where(squares.times(own * self.thin) > 0.01 * whole, widest, variances)
            variances[squares.times(unreliable) > 0] = np.nan
        return np.sqrt(np.maximum(variances, 0)), df


def plain(solution: Solution, method: str, covariance: Sandwich, df: float | None = None) -> Uncertainty:
    """With the same degrees of freedom for all: by default the residual ones, if a dispersion was estimated."""
    residual = solution.rows - solution.rank
    if df is None:
        df = np.inf if solution.dispersion is None else residual
    width = len(solution.estimates)
    return Uncertainty(method, covariance, np.full(width, max(df, 1.0)), residual, np.zeros(width, bool))


def from_replicas(fitted: Fitted) -> Uncertainty | None:
    if fitted.replicas is None:
        return None
    width, count = fitted.replicas.shape
    covariance = Sandwich(Inverse(fitted.predictor.layout, fitted.replicas / np.sqrt(count), np.zeros(width)), None)
    df, thin = np.full(width, float(count)), np.zeros(width, bool)
    return Uncertainty(f"{count} Poisson-weighted replicas", covariance, df, count, thin, clusters=count)
