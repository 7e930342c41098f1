"""`sy.Quantile`: its options, the rounds that find the exact solution, and the density that its errors need."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy import special

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.plan import Plan, summarise
from steelyard.contracts.source import Source, Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.rows import Roles, Rows, parse_roles
from steelyard.design.weights import total, weighted
from steelyard.kernels.matrix import Layout, Window
from steelyard.models.contract import Capabilities, Gatherer, Scores, Solution
from steelyard.models.glm.families import Gaussian
from steelyard.models.glm.recipe import GLMRecipe
from steelyard.models.robust.fitting import CAPABILITIES, Fitting, unconverged
from steelyard.models.robust.nearby import Held, residuals, rise, slope
from steelyard.solvers.factorisation import Factorisation
from steelyard.solvers.interior import least_check_loss
from steelyard.summaries.gram import Gram

_MOST_ROUNDS = 100
# Of one typical row's loss. A step of one standard error gains about a third of that.
_TOLERANCE = 1e-7
# A row's bandwidth is that of a sample of this many times the rows behind its fit.
_POOLED = 4
# A parabola must be this much wider to smooth as much as a flat window.
_AS_UNIFORM = 1.27
_LEAST_EXPECTED, _LEAST_IN_A_LEVEL = 3.7, 2.0
_TIED = (
    "many outcomes tie at their fitted quantile, so its error is unknown; "
    "for groups, sy.estimate('quantile(...)', by=...) allows for ties"
)
_TOO_FEW = "too few rows lie beyond the quantile to show its error"


@dataclass(frozen=True)
class Quantile:
    """Quantile regression: that quantile of y is X b + offset. The solution is exact, and is found in a few passes.

    See Koenker (2005), *Quantile Regression*.

    Args:
        formula: As for `sy.GLM`.
        quantile: Between 0 and 1.
        offset: An expression that is added to the fitted quantile.

    >>> import steelyard as sy
    >>> fit = sy.fit(sy.Quantile("y ~ x1", quantile=0.9), sy.simulate("linear", rows=5000, columns=1))
    >>> fit.table()["term"].to_list()
    ['Intercept', 'x1']
    """

    formula: str
    _: KW_ONLY
    quantile: float = 0.5
    offset: str | None = None

    capabilities: ClassVar[Capabilities] = CAPABILITIES

    def __post_init__(self) -> None:
        if not isinstance(self.quantile, Real) or not 1e-6 <= self.quantile <= 1 - 1e-6:
            raise SteelyardError(f"quantile must be one number between 0 and 1, not {quoted(self.quantile)}.")

    def recipe(self, source: Source, roles: Roles) -> _Recipe:
        roles = {**parse_roles({"offset": self.offset}, source), **roles}
        return _Recipe.parse(self, Gaussian("identity"), source, roles, share=float(self.quantile))


@dataclass(frozen=True)
class _Recipe(GLMRecipe):
    share: float

    def plan(self, table: Table, gatherer: Gatherer, workspace: Workspace, seed: int) -> Plan[Solution]:
        fitting, share = (yield from Fitting.begun(self, table, gatherer, workspace, seed)), self.share
        held, scale = yield from self._solve(fitting)
        census, rank, layout = fitting.search.census, fitting.squares.rank, fitting.squares.gram.layout
        sizes = np.sqrt(fitting.squares.gram.diagonal / census.weight)
        fitting.coefficients[np.abs(fitting.coefficients) * sizes < fitting.tie(scale) / 100] = 0.0
        kernel = _Kernel.of(held, share, fitting, scale)
        found = yield from summarise(
            fitting.search.encoder.view, partial(_Density, layout, kernel), "Finding the density"
        )
        expected = census.rows * share * (1 - share)
        tied = found.tied - rank > np.sqrt(rank * expected) or not scale
        search, few = fitting.search, expected < _LEAST_EXPECTED + rank / 2
        # The variance of a level's coefficient in least squares is the inverse of the weight behind it.
        behind = census.rows / census.weight / fitting.squares.inverse.variances(search.basis)
        thin = search.encoder.design.columns.indicators & (behind * min(share, 1 - share) < _LEAST_IN_A_LEVEL)
        doubted = search.coefficients.columns if tied or few else np.flatnonzero(thin)
        solution: Any = yield from fitting.solution(
            f"Quantile regression ({share:g})",
            Factorisation(found.gram, fitting.search.active),
            kernel.scores,
            share * (1 - share) * census.weight / found.gram.diagonal[0] * census.rows / census.population,
            statistics={"loss": found.loss, "df_resid": census.rows - rank},
            doubts=dict.fromkeys(doubted.tolist(), _TIED if tied else _TOO_FEW),
        )
        return replace(solution, predictor=replace(solution.predictor, quantile=share))

    def _solve(self, fitting: Fitting) -> Plan[tuple[Held, float]]:
        """Each round solves the held rows exactly, with the gradient that they miss added."""
        share, active, census = self.share, fitting.search.active, fitting.search.census
        held, chances, scale = yield from fitting.start(share)
        if np.isinf(chances.by_leverage):
            return held, scale
        rows, step = fitting.rows_held(share), np.zeros(len(active))
        scale = scale or float(np.sqrt(fitting.search.null.deviance or 1.0) / np.sqrt(census.weight))
        negligible = _TOLERANCE * scale * census.weight / census.stored_rows
        for _ in range(_MOST_ROUNDS):
            chances = held.chances_for(rows, chances, fitting.tie(scale))
            found = yield from fitting.nearby(share, chances, step)
            held = found.held()
            if found.rise > negligible:
                # The sample misled. Go half the way back, and hold more.
                step, rows = step / 2, min(rows + rows // 2, 4 * fitting.rows_held(share))
                fitting.coefficients, held = fitting.coefficients - step, held.moved(-step)
                continue
            solve = partial(least_check_loss, held.x, held.gaps, held.inflated, share, active, scale)
            goal = solve(found.missed)
            if goal is not None:
                gain = found.missed @ goal - held.inflated @ rise(held.gaps, held.x.times(goal), share)
                if gain <= negligible * len(held.gaps) ** 0.5:
                    return held, scale
            elif (goal := solve()) is None:
                break
            step = goal
            fitting.coefficients, held = fitting.coefficients + step, held.moved(step)
        raise unconverged()


@dataclass(frozen=True, eq=False)
class _Kernel:
    """Powell's estimate of each row's density at its quantile, with Hall and Sheather's bandwidth.

    The window lies between two quantiles of the residuals, so that it never reaches far into a crowd on one side.
    A row of high leverage, such as one of a rare level, gets the wider bandwidth of the few rows behind its fit.
    """

    coefficients: Floats
    share: float
    tie: float
    inverse: Window
    sizes: Floats
    """Logarithms of numbers of rows."""
    ends: Floats
    """For each, how far the window reaches below the fit and above it."""

    @classmethod
    def of(cls, held: Held, share: float, fitting: Fitting, scale: float) -> _Kernel:
        census, z = fitting.search.census, special.ndtri(share)
        sizes = np.linspace(0, np.log(census.rows), 30)
        reach = (1.96**2 * 1.5 * np.exp(-z * z) / (2 * np.pi) / (2 * z * z + 1) / np.exp(sizes)) ** (1 / 3)
        reach = np.minimum(_AS_UNIFORM * reach, 0.8 * min(share, 1 - share))
        ends = np.abs(held.quantiles(held.gaps, np.array([share - reach, share + reach])))
        # By the mean weight: a row's own may depend on its outcome.
        sizes += np.log(census.weight / census.rows / _POOLED)
        inverse = fitting.squares.inverse.window
        return cls(
            fitting.coefficients, share, fitting.tie(scale), inverse, sizes, np.maximum(ends, 1e-4 * scale or 1.0)
        )

    def weigh(self, rows: Rows) -> tuple[Floats, Floats]:
        """The gaps, and the densities."""
        gaps, sizes = residuals(rows, self.coefficients), -np.log(rows.x.quadratic_forms(self.inverse))
        gaps[np.abs(gaps) <= self.tie] = 0.0
        below, above = (np.interp(sizes, self.sizes, end) for end in self.ends)
        return gaps, 1.5 * np.maximum(1 - (gaps / np.where(gaps < 0, below, above)) ** 2, 1e-13) / (below + above)

    def scores(self, rows: Rows) -> Scores:
        (gaps, densities), each = self.weigh(rows), rows.weights.each
        pulls = weighted(slope(gaps, self.share) * (gaps != 0), each)
        return Scores(rows.x, pulls, weighted(densities, each), rows.weights, rows.units)


class _Density:
    def __init__(self, layout: Layout, kernel: _Kernel) -> None:
        self._kernel = kernel
        self.gram, self.loss, self.tied = Gram(layout), 0.0, 0.0

    def update(self, rows: Rows) -> None:
        gaps, densities = self._kernel.weigh(rows)
        self.gram.update((rows.x, weighted(densities, rows.weights.all)))
        self.loss += total(gaps * slope(gaps, self._kernel.share), rows.weights.all)
        self.tied += total((gaps == 0) * 1.0, rows.weights.frequency)

    def merge(self, other: Self) -> None:
        self.gram.merge(other.gram)
        self.loss += other.loss
        self.tied += other.tied
