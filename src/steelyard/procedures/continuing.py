"""Error bars for least squares that has taken new rows, when only the sums of the earlier ones are left."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Indices
from steelyard.contracts.errors import SteelyardError
from steelyard.models.contract import Solution
from steelyard.models.updating.resumable import spread_over
from steelyard.procedures.inference import Classical, Inference
from steelyard.procedures.thin import THIN_ROWS, RobustWithThinTerms
from steelyard.procedures.uncertainty import Uncertainty
from steelyard.solvers.inverse import Sandwich, Square


def inference_after(earlier: Uncertainty | None) -> Inference:
    if earlier is None:
        return Inference(silent=True)
    if earlier.clusters:
        raise SteelyardError(
            "Clustered and resampled errors need the earlier rows again, since a cluster may go on in the new ones. "
            "Fit all the rows together."
        )
    return Classical() if earlier.covariance.meat is None else RobustWithThinTerms()


def carried_on(
    earlier: Uncertainty, basis: sparse.csr_array, places: Indices, solution: Solution, new: Uncertainty
) -> Uncertainty:
    """`new` has the meat of the new rows alone. The earlier rows' is added, as it stood."""
    if earlier.covariance.meat is None:
        return new
    width, inverse = len(new.df), new.covariance.bread
    move = sparse.eye_array(width, format="csr")[places]

    def both(old: Square | None, own: Square | None) -> Square:
        return move.T @ old @ move + own

    # Degrees of freedom combine as Satterthwaite's do, by the earlier rows' share of each variance.
    before = spread_over(earlier.covariance.bread.variances(basis), places, width)
    shares = np.where(before > 0, np.minimum(solution.curvature.variances / before, 1), 0.0)
    noise = shares**2 * spread_over(earlier.thin / earlier.df, places, width) + new.thin / new.df
    df = np.minimum(np.maximum(1 / noise, 1), max(new.residual_df, 1))
    thin = (noise * THIN_ROWS > 1) | new.thin
    old, own = ((one.cautious or (one.covariance,))[0].meat for one in (earlier, new))
    cautious = (Sandwich(inverse, both(old, own)), Sandwich(inverse, None, solution.cautious_dispersion))
    still = {int(places[column]): why for column, why in earlier.withheld.items() if shares[places[column]] > 0.9}
    return replace(
        new,
        method=f"robust errors (HC1){', widened for terms that rest on few rows' * bool(thin.any())}, updated",
        covariance=replace(new.covariance, meat=both(earlier.covariance.meat, new.covariance.meat)),
        df=df,
        thin=thin,
        cautious=cautious * bool(thin.any()),
        withheld={**still, **new.withheld},
    )
