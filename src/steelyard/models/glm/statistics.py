"""Measures of a GLM's fit, by R's conventions."""

import numpy as np

from steelyard.design.rows import Roles
from steelyard.models.glm.census import Census
from steelyard.models.glm.families import Binomial, NegativeBinomial
from steelyard.models.glm.steps import Iterate


def dispersions(final: Iterate, census: Census, rank: float, roles: Roles) -> tuple[float | None, float]:
    """The family's dispersion (None if fixed at one), and one that does not trust the family."""
    rows, population = (census.rows, census.population) - final.evaluation.set_aside
    family, spare = final.state.family, rows - rank
    squares = _deviance(final, census) if family.is_linear else final.evaluation.pearson
    pearson = squares / spare * rows / population if spare > 0 else np.nan
    if family.estimates_dispersion:
        return pearson, pearson
    if "precision_weights" in roles:
        return None, pearson
    return None, 1.0 if isinstance(family, Binomial) else float(np.fmax(pearson, 1.0))


def _deviance(final: Iterate, census: Census) -> float:
    """After the last step, which was not evaluated."""
    evaluation = final.evaluation
    return max(float(evaluation.deviance + census.deviance_constant - final.step @ evaluation.gradient), 0.0)


def fit_statistics(
    final: Iterate, census: Census, rank: float, null_deviance: float, roles: Roles
) -> dict[str, float | None]:
    family, with_theta = final.state.family, final.evaluation.probe.theta
    deviance, null = _deviance(final, census), max(null_deviance + census.deviance_constant, 0.0)
    constant = final.evaluation.theta_sums[0] if with_theta else census.likelihood_constant
    likelihood = family.log_likelihood(deviance, constant, census.rows, census.weight)
    # Sampling weights define an estimate, but no likelihood.
    if likelihood is None or "sampling_weights" in roles:
        likelihood = np.nan
    parameters = rank + family.estimates_dispersion + with_theta
    statistics = likelihood_statistics(deviance, null, likelihood, parameters, census.rows)
    statistics["df_resid"] = census.rows - rank
    if isinstance(family, NegativeBinomial):
        statistics["theta"] = family.theta
    return statistics


def likelihood_statistics(
    deviance: float, null: float, likelihood: float, parameters: float, rows: float
) -> dict[str, float | None]:
    return {
        "deviance": deviance,
        "null_deviance": null,
        "r_squared": 1 - deviance / null if null > 0 else np.nan,
        "log_likelihood": likelihood,
        "aic": 2 * parameters - 2 * likelihood,
        "bic": np.log(rows) * parameters - 2 * likelihood,
    }
