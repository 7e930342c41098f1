"""`sy.Online`: its options, how it starts, and what it makes of its learner's state."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Floats, Indices
from steelyard.contracts.errors import SteelyardError, quoted, require_whole, too_large
from steelyard.contracts.plan import Plan, View, summarise_in_turn
from steelyard.contracts.source import Source, Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.basis import user_basis
from steelyard.design.columns import Coefficients
from steelyard.design.population import survey_population
from steelyard.design.rows import Encoder, Roles, Rows
from steelyard.design.structure import Structure
from steelyard.kernels.sgd import MOST_RATES
from steelyard.models.contract import Capabilities, Fitted, Gatherer
from steelyard.models.glm.evaluation import State
from steelyard.models.glm.model import GLM, glm_options
from steelyard.models.glm.null import null_intercept
from steelyard.models.glm.predictor import GLMPredictor
from steelyard.models.glm.preparation import prepare
from steelyard.models.glm.recipe import GLMRecipe
from steelyard.models.glm.search import DEPENDENT
from steelyard.models.updating.learner import Learner, Lesson, Pace
from steelyard.models.updating.resumable import Origin, Resumable
from steelyard.solvers.factorisation import independent_in_order

_FAMILIES = ("gaussian", "binomial", "poisson")
_REPLICAS, _MOST_REPLICAS = 15, 200
_LEAST_HALF_LIFE = 20
_LEAST_CLUSTERS, _LEAST_ROWS_A_COLUMN = 30, 50
# Correlations between neighbouring rows: too much for intervals, and too much for a fit.
_ORDERED, _SORTED = 0.1, 0.9
_LEAST_SPREAD = 1e-3


@dataclass(frozen=True)
class Online:
    """A generalised linear model learned in one pass, in the order of the rows, by averaged stochastic gradient.

    Several step sizes race. Each row is scored before it is learned, and the best on the later half of the rows wins.
    The result has `update(new_rows)`. See Polyak and Juditsky (1992), and for the replicas Fang, Xu and Yang (2018).

    Args:
        formula, offset, exposure: As for `sy.GLM`. The formula may have `text()` and `hash()`.
        family: gaussian, binomial or poisson.
        half_life: Forget: a row counts half as much after this many more. By default nothing is forgotten.
        rates: The step sizes, as multiples of a safe one.
        replicas: Copies that count each row a Poisson number of times, for error bars. By default 15; and none
            with `text()` or `hash()`.

    >>> import steelyard as sy
    >>> fit = sy.fit(sy.Online("y ~ x1", family="binomial"), sy.simulate("logistic", rows=5000, columns=1))
    >>> fit.update(sy.simulate("logistic", rows=3000, columns=1)).rows_used
    8000
    """

    formula: str
    _: KW_ONLY
    family: str = "gaussian"
    offset: str | None = None
    exposure: str | None = None
    half_life: float | None = None
    rates: float | Sequence[float] = (0.25, 1.0, 4.0, 16.0)
    replicas: int | None = None

    capabilities: ClassVar[Capabilities] = Capabilities(
        ("auto", "none"), ("sampling_weights",), True, terms=("text", "hash"), plots=("progress", "coefficients")
    )

    def __post_init__(self) -> None:
        if self._glm()._family().name not in _FAMILIES:
            raise SteelyardError(f"Online takes the families {', '.join(_FAMILIES)}.")
        rates: Any = self.rates if isinstance(self.rates, list | tuple | np.ndarray) else [self.rates]
        if not 0 < len(rates) <= MOST_RATES or not all(isinstance(r, Real) and 1e-6 <= float(r) <= 1e6 for r in rates):
            raise SteelyardError(f"rates must be up to {MOST_RATES} numbers from 1e-6 to 1e6.")
        object.__setattr__(self, "rates", tuple(sorted(set(map(float, rates)))))
        if self.half_life is not None and not (isinstance(self.half_life, Real) and self.half_life >= _LEAST_HALF_LIFE):
            raise SteelyardError(
                f"half_life is a number of rows, at least {_LEAST_HALF_LIFE}, not {quoted(self.half_life)}."
            )
        if self.replicas:
            object.__setattr__(self, "replicas", require_whole("replicas, unless 0,", self.replicas, 5, _MOST_REPLICAS))

    def _glm(self) -> GLM:
        return GLM(self.formula, **glm_options(self))

    def recipe(self, source: Source, roles: Roles) -> _Recipe:
        parsed = self._glm().parsed(source, roles, self)
        if () not in parsed.formula.terms:
            raise SteelyardError("Online needs its intercept. Remove the - 1 or + 0.")
        hashed = any(variable.hashed for variable in parsed.formula.variables)
        if hashed and self.replicas:
            raise SteelyardError("Most words are too rare for error bars, so text() and hash() take no replicas.")
        return _Recipe(
            **vars(parsed), model=self, replicas=_REPLICAS * (not hashed) if self.replicas is None else self.replicas
        )


@dataclass(frozen=True)
class _Recipe(GLMRecipe):
    model: Online
    replicas: int

    def plan(self, table: Table, gatherer: Gatherer, workspace: Workspace, seed: int) -> Plan[Fitted]:
        prepared = yield from prepare(self, table, None, workspace, False, False)
        encoder, glimpse, family = prepared.encoder, prepared.glimpse, self.family
        intercept, information, doubt = 0.0, 1.0, 0.5
        whitening = np.eye(encoder.design.columns.layout.dense)
        if glimpse:
            intercept, weights = null_intercept(glimpse, family), glimpse.weight
            terms = family.terms(
                glimpse.y, np.full(len(glimpse), intercept) + (0 if glimpse.offset is None else glimpse.offset)
            )
            information = float(np.mean(weights * terms.information))
            doubt = float(np.sqrt(np.average(terms.deviance, weights=weights))) if family.is_linear else doubt
            whitening = _whitening(glimpse, encoder)
        half_life = np.inf if self.model.half_life is None else float(self.model.half_life)
        pace = Pace(family, np.array(self.model.rates), self.replicas, half_life, seed, information, doubt, whitening)
        new = partial(Learner, pace, encoder.design.columns.layout, intercept)
        return (yield from _learn(self, encoder, pace, new, None))


def _whitening(glimpse: Rows, encoder: Encoder) -> Floats:
    lines = glimpse.x.dense.array() - encoder.design.shifts[: glimpse.x.layout.dense, None]
    square = lines @ lines.T / len(glimpse)
    if not np.isfinite(square).all():
        raise too_large()
    scales = np.sqrt(np.where(square.diagonal() > 0, square.diagonal(), 1.0))
    extra = np.where(square.diagonal() > 0, _LEAST_SPREAD, 1.0) * (np.arange(len(square)) > 0)
    return np.linalg.inv(np.linalg.cholesky(square / scales / scales[:, None] + np.diag(extra)).T) / scales[:, None]


def _learn(
    recipe: GLMRecipe, encoder: Encoder, pace: Pace, new: Callable[[], Learner], clusters: int | None
) -> Plan[Fitted]:
    if "cluster" in recipe.roles:
        listed = (
            yield from survey_population(encoder.table, Structure((), {"cluster": recipe.roles["cluster"]}))
        ).clusters
        clusters = max(clusters or 0, _LEAST_CLUSTERS if listed is None else len(listed))
    view = View(encoder.table, encoder.view.columns, lambda frame: Lesson(pace, encoder.prepare(frame)))
    learner: Learner = yield from summarise_in_turn(view, new, "Learning")
    census = learner.census
    census.check(encoder.outcome.name, sum(encoder.table.part_rows))
    correlations, chance = learner.correlations(), 4 / np.sqrt(learner.rows)
    if correlations[0] > _SORTED and np.isinf(pace.half_life):
        raise SteelyardError(
            f"The rows are in order of {quoted(encoder.outcome.name)}, or it drifts, and an online fit would follow "
            "the last of them. Shuffle them or use sy.GLM; or, to follow a drift, give half_life=."
        )
    progress = Progress(Origin.of(recipe, encoder), learner, clusters)
    losses, best = progress.late_losses(), progress.best
    averages = learner.averages(best)
    if not np.isfinite(averages).all():
        raise too_large()
    coefficients = encoder.design.columns.coefficients(census.occupied)
    basis, withheld = _basis(encoder, learner, coefficients)
    forgetting = {"half_life": pace.half_life} if np.isfinite(pace.half_life) else {}
    notes, doubt = recipe.notes(encoder, coefficients), None
    if clusters is not None and clusters < _LEAST_CLUSTERS:
        doubt = f"replicas need at least {_LEAST_CLUSTERS} clusters"
    if np.abs(correlations).max() > _ORDERED + chance:
        doubt = "neighbouring rows are alike, so its error is unknown"
        notes.append("The rows are not in random order, and later ones count for more. sy.GLM weighs all alike.")
    telling = (learner.rows - census.cells[0, 1:].max()) * min(pace.half_life / learner.rows, 1)
    if telling < _LEAST_ROWS_A_COLUMN * len(coefficients.names):
        doubt = (
            f"replicas need {_LEAST_ROWS_A_COLUMN} rows, or of a rare outcome that many events, for each coefficient"
        )
    return Fitted(
        title=f"{recipe.family.title}, online: {recipe.shown}",
        predictor=recipe.predictor(encoder, State(recipe.family, averages[:, 0].copy()), census.occupied, np.nan),
        coefficients=coefficients,
        estimates=averages[:, 0].copy(),
        basis=basis,
        withheld=withheld,
        statistics={"rate": pace.rates[best], "progressive_error": losses[best]} | forgetting,
        rows_used=census.stored_rows,
        dropped=dict(census.dropped),
        notes=notes,
        detail=progress,
        doubts=dict.fromkeys(coefficients.columns.tolist(), doubt) if doubt else {},
        replicas=averages[:, 1:] - averages[:, :1] if pace.replicas else None,
    )


def _basis(encoder: Encoder, learner: Learner, coefficients: Coefficients) -> tuple[sparse.csr_array, dict[int, str]]:
    """Every level has learned a coefficient. A reference level's is moved to the columns that determine it."""
    occupied, width, own = learner.census.occupied, learner.layout.width, learner.gram.layout.width
    factors = independent_in_order(learner.gram, coefficients.columns[coefficients.columns < own])
    active = np.append(factors.active, occupied[own:])

    def dependence(columns: Indices) -> sparse.csr_array:
        found = factors.dependence(columns)
        found.resize((width, len(columns)))
        return found

    others, identity = np.flatnonzero(occupied & ~active), sparse.eye_array(width, format="csr")
    basis = user_basis(encoder.design, active, occupied, dependence) @ (
        identity - dependence(others) @ identity[others]
    )
    return sparse.csr_array(basis), dict.fromkeys(
        coefficients.columns[~active[coefficients.columns]].tolist(), DEPENDENT
    )


@dataclass(frozen=True, eq=False)
class Progress(Resumable):
    learner: Learner
    clusters: int | None
    """At least this many were in one batch."""

    kind: ClassVar[str] = "online"

    def curve(self) -> tuple[Indices, Floats]:
        """The rows up to the end of each period, and each rate's mean deviance in it, but for a constant."""
        learner, census = self.learner, self.learner.census
        losses = learner.losses[:, : -(-learner.rows // learner.period)]
        ends = np.minimum(learner.period * np.arange(1, losses.shape[1] + 1), learner.rows)
        return ends, losses[1:] / losses[0] + census.deviance_constant / census.weight

    def late_losses(self) -> Floats:
        means = self.curve()[1]
        late = slice(means.shape[1] // 2, means.shape[1])
        return np.average(means[:, late], 1, self.learner.losses[0, late])

    @property
    def best(self) -> int:
        return int(np.argmin(np.nan_to_num(self.late_losses(), nan=np.inf)))

    def resumed(
        self, recipe: GLMRecipe, predictor: GLMPredictor, table: Table, gatherer: Gatherer, workspace: Workspace
    ) -> Plan[tuple[Fitted, Indices]]:
        encoder, places = yield from self.origin.encoder(recipe, predictor, table)
        new = partial(self.learner.moved, encoder.design.columns.layout, places)
        return (yield from _learn(recipe, encoder, self.learner.pace, new, self.clusters)), places

    def to_record(self) -> dict[str, Any]:
        return {"origin": self.origin.to_record(), "learner": self.learner.to_record(), "clusters": self.clusters}

    @classmethod
    def from_record(cls, record: dict[str, Any], predictor: GLMPredictor, coefficients: Coefficients) -> Progress:
        learner = Learner.from_record(record["learner"], predictor.state.family, predictor.layout)
        return cls(Origin.from_record(record["origin"]), learner, record["clusters"])
