"""One pass of a GLM: everything that is gathered at one set of coefficients."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from steelyard.contracts.arrays import Floats
from steelyard.contracts.plan import Summary
from steelyard.design.rows import Rows
from steelyard.design.weights import product, total, weighted
from steelyard.kernels.matrix import Layout
from steelyard.models.contract import Scores
from steelyard.models.glm.census import Census
from steelyard.models.glm.families import Family, NegativeBinomial, Terms
from steelyard.models.glm.separation import Boundary, Recession
from steelyard.summaries.gram import Gram


@dataclass(frozen=True, eq=False)
class State:
    """Enough to compute any row's fit."""

    family: Family
    coefficients: Floats
    boundary: Boundary = field(default_factory=Boundary)

    def set_aside(self, direction: Floats) -> State:
        return replace(self, boundary=self.boundary.extended(direction))

    def predictor(self, rows: Rows) -> Floats:
        eta = rows.x.times(self.coefficients)
        return eta if rows.offset is None else eta + rows.offset

    def terms(self, rows: Rows) -> tuple[Floats, Terms, Floats | None]:
        """The linear predictor, its terms, and ones that mark the rows not set aside."""
        eta = self.predictor(rows)
        if not self.boundary:
            return eta, self.family.terms(rows.y, eta), None
        inside = (self.boundary.sides(rows.x) == 0).astype(float)
        eta *= inside
        full = self.family.terms(rows.y, eta)
        masked = (values * inside for values in (full.deviance, full.score, full.information, full.curvature))
        return eta, Terms(*masked), inside


def scores_of(rows: Rows, terms: Terms, family: Family) -> Scores:
    weights = rows.weights
    # Precision weights have no scale of their own, so they say nothing of how rare an event is.
    kurtosis = family.kurtosis(terms.information) if weights.precision is None else None
    score, information = weighted(terms.score, weights.each), weighted(terms.information, weights.each)
    return Scores(rows.x, score, information, weights, rows.units, kurtosis)


class NullSums:
    """The deviance of the model with one constant, and its first two derivatives."""

    def __init__(self, family: Family, intercept: float) -> None:
        self.family, self.intercept = family, intercept
        self.sums = np.zeros(3)

    def update(self, rows: Rows) -> None:
        eta = np.array([self.intercept]) if rows.offset is None else rows.offset + self.intercept
        terms = self.family.terms(rows.y, eta)
        parts = (terms.deviance, terms.score, np.broadcast_to(terms.curvature, rows.y.shape))
        self.sums += [total(values, rows.weights.all) for values in parts]

    def merge(self, other: Self) -> None:
        self.sums += other.sums


@dataclass(frozen=True, eq=False)
class Probe:
    """What one pass is to gather, beyond the deviance and its gradient."""

    state: State
    layout: Layout
    gram: bool = True
    last: bool = False
    """Gather the expected information in place of the observed, and Pearson's statistic."""
    census: bool = False
    theta: bool = False
    null_intercept: float | None = None
    direction: Floats | None = None
    """To be tested for recession."""
    rider: Callable[[], Summary[Scores]] | None = None


class Evaluation:
    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        family, layout = probe.state.family, probe.layout
        self.deviance = 0.0
        self.pearson = 0.0
        self.set_aside = np.zeros(2)
        """Separated rows: their number, and the population that they stand for."""
        self.least_curvature = np.inf
        self.gradient = np.zeros(layout.width)
        self.theta_sums = np.zeros(3)
        """The likelihood constant at this theta, and the slope and bend in log(theta)."""
        self.theta_cross = np.zeros(layout.width)
        self.gram = Gram(layout) if probe.gram else None
        self.census = Census(layout, family) if probe.census else None
        self.null = None if probe.null_intercept is None else NullSums(family, probe.null_intercept)
        self.recession = None if probe.direction is None else Recession()
        self.rider: Any = probe.rider() if probe.rider else None

    def update(self, rows: Rows) -> None:
        probe, x, weights = self.probe, rows.x, rows.weights.all
        family = probe.state.family
        eta, terms, inside = probe.state.terms(rows)
        self.deviance += total(terms.deviance, weights)
        self.gradient += x.transposed_times(weighted(terms.score, weights))
        if self.gram:
            self.gram.update((x, weighted(terms.information if probe.last else terms.curvature, weights)))
        if probe.last and not family.is_linear:
            self.pearson += total(terms.score**2 / np.maximum(terms.information, 1e-300), weights)
        if inside is not None:
            counts = weighted(1 - inside, rows.weights.frequency)
            self.set_aside += [counts.sum(), total(counts, rows.weights.sampling)]
        if self.census:
            self.census.update(rows)
            self.least_curvature = min(self.least_curvature, terms.curvature.min(initial=np.inf))
        if self.null:
            self.null.update(rows)
        if self.rider:
            self.rider.update(scores_of(rows, terms, family))
        if probe.theta and isinstance(family, NegativeBinomial):
            slope, bend, cross = family.theta_terms(rows.y, eta, terms.score)
            kept = product(weights, inside)
            self.theta_sums += [family.likelihood_constant(rows.y, rows.weights), total(slope, kept), total(bend, kept)]
            self.theta_cross += x.transposed_times(weighted(cross, weights))
        if self.recession and probe.direction is not None and (edges := family.edges(rows.y)):
            rest = slice(None) if inside is None else inside > 0
            self.recession.update((x.times(probe.direction)[rest], edges[0][rest], edges[1][rest]))

    def penalise(self, ridge: Floats) -> None:
        coefficients = self.probe.state.coefficients
        self.deviance += float(ridge @ coefficients**2)
        self.gradient -= ridge * coefficients
        if self.gram:
            self.gram.diagonal += ridge

    def merge(self, other: Self) -> None:
        self.deviance += other.deviance
        self.set_aside += other.set_aside
        self.pearson += other.pearson
        self.least_curvature = min(self.least_curvature, other.least_curvature)
        self.gradient += other.gradient
        self.theta_sums += other.theta_sums
        self.theta_cross += other.theta_cross
        for name in ("gram", "census", "null", "recession", "rider"):
            if mine := getattr(self, name):
                mine.merge(getattr(other, name))
