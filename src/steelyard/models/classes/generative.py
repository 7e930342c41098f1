"""`sy.NaiveBayes` and `sy.LDA`, which need nothing but sums by class."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, quoted, too_large
from steelyard.contracts.plan import Plan, summarise, together
from steelyard.contracts.source import Source, Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.columns import Coefficients
from steelyard.design.design import Design
from steelyard.design.rows import Encoder, Roles
from steelyard.design.survey import Survey
from steelyard.design.variables import Variable
from steelyard.models.classes.predictor import by_class
from steelyard.models.classes.survey import class_sums, labels_of, settle_columns, with_only
from steelyard.models.contract import Capabilities, Fitted, Gatherer
from steelyard.models.glm.census import Census
from steelyard.models.glm.classes import Softmax
from steelyard.models.glm.preparation import prepare
from steelyard.models.glm.recipe import GLMRecipe

_CAPABILITIES = Capabilities(("auto", "none"), ("frequency_weights", "sampling_weights"), False, intervals=False)
# The least variance within classes, of a column or a mix of them, as a share of that over all rows.
_LEAST_VARIANCE = 1e-9
_FLAT = 1e150
_FLOORED = (
    "Some number hardly varies within a class, and so outweighs every other term. Remove it, or write C() round it."
)
MOST_DISCRIMINATED = 4000


@dataclass(frozen=True)
class NaiveBayes:
    """A classifier that takes the terms to be independent within each class.

    A number is normal, a factor is categorical, and the words of `text()` or `hash()` are multinomial.

    Args:
        formula: With main effects only. The outcome is the class.
        smoothing: Added to the count of every level or word in every class.

    >>> import steelyard as sy
    >>> data = {"kind": ["ham", "spam"] * 2, "message": ["see you", "win cash", "see me", "cash prize"]}
    >>> sy.fit(sy.NaiveBayes("kind ~ text(message)"), data).predict({"message": ["Cash!"]})["prediction"][0]
    'spam'
    """

    formula: str
    _: KW_ONLY
    smoothing: float = 1.0

    capabilities: ClassVar[Capabilities] = replace(_CAPABILITIES, terms=("text", "hash"))

    def __post_init__(self) -> None:
        if not isinstance(self.smoothing, Real) or not 1e-10 <= self.smoothing <= 1e10:
            raise SteelyardError(f"smoothing must be a number above zero, not {quoted(self.smoothing)}.")

    def recipe(self, source: Source, roles: Roles) -> _Bayes:
        recipe = _Bayes.parse(self, Softmax(), source, roles, smoothing=float(self.smoothing))
        if max(map(len, recipe.formula.terms)) > 1 or any(variable.curve for variable in recipe.formula.variables):
            raise SteelyardError("NaiveBayes takes each term alone, so its formula has no interactions or curves.")
        return recipe


def _fitted(recipe: GLMRecipe, title: str, encoder: Encoder, census: Census, floored: bool, **more: Any) -> Fitted:
    return Fitted(
        title=f"{title}: {recipe.shown}",
        statistics={"classes": len(labels_of(encoder).values)},
        rows_used=census.stored_rows,
        dropped=dict(census.dropped),
        notes=recipe.notes(encoder, more["coefficients"]) + [_FLOORED] * floored,
        **more,
    )


@dataclass(frozen=True)
class _Bayes(GLMRecipe):
    smoothing: float

    def plan(self, table: Table, gatherer: Gatherer, workspace: Workspace, seed: int) -> Plan[Fitted]:
        variables = yield from together([_as_factor_if_binary(one, table) for one in self.formula.variables])
        recipe = replace(self, formula=replace(self.formula, variables=tuple(variables)))
        prepared = yield from prepare(recipe, table, gatherer, workspace, False, False)
        encoder, layout = prepared.encoder, prepared.encoder.design.columns.layout
        view = replace(encoder.view, row_bytes=None)
        counting = summarise(view, partial(Census, layout, self.family), "Adding up the classes")
        census, found = yield from together([counting, class_sums(encoder, True, view)])
        census.check(encoder.outcome.name, sum(table.part_rows))
        encoder = with_only(encoder, present := found.sums[:, 0] > 0)
        sums, dense = found.sums[present], slice(layout.dense)
        bells = _bells(sums[:, dense], found.squares[present, dense])
        chances = np.ones(sums.shape)
        chances[:, 0] = sums[:, 0] / sums[:, 0].sum()
        for own in encoder.design.columns.runs.values():
            counts = sums[:, own] * (census.rows / census.weight) + self.smoothing
            totals = counts @ census.occupied[own]
            chances[:, own] = np.where(census.occupied[own], counts / totals[:, None], 1.0)
        named, values = _parameters(encoder.design, census, chances, bells)
        places = np.arange(values.size).reshape(values.shape)
        return _fitted(
            self,
            "Naive Bayes",
            encoder,
            census,
            bool((bells[1].min(0) ** 2 < 1e3 * _LEAST_VARIANCE * (bells[1].max(0) ** 2 + bells[0].var(0))).any()),
            predictor=self.classifier(encoder, census.occupied, np.log(chances), bells=bells),
            coefficients=by_class(named, labels_of(encoder).values, places),
            estimates=values.ravel(),
            basis=sparse.eye_array(values.size, format="csr"),
            withheld={},
        )


def _as_factor_if_binary(variable: Variable, table: Table) -> Plan[Variable]:
    """A normal curve for a rare flag would be so narrow in a class that lacks it as to outweigh all else."""
    if not variable.is_plain or variable.expression.learned_calls:
        return variable
    if variable.expression.compile(table.schema).kind not in ("boolean", "integer"):
        return variable
    return replace(
        variable, categorical=not (yield from Survey(table, None).distinct(variable.expression, 2)).overflowed
    )


def _bells(sums: Floats, squares: Floats) -> Floats:
    """A column that never varies, as the constant does not, is given the same bell in every class."""
    weights = sums[:, :1]
    means, mean = sums / weights, sums.sum(0) / weights.sum()
    whole = squares.sum(0) / weights.sum() - mean * mean
    if not np.isfinite(whole).all():
        raise too_large()
    varies = whole > 1e-12 * mean * mean
    variances = np.maximum(squares / weights - means * means, _LEAST_VARIANCE * whole)
    return np.array([np.where(varies, means, mean), np.where(varies, np.sqrt(variances), _FLAT)])


def _parameters(design: Design, census: Census, chances: Floats, bells: Floats) -> tuple[Coefficients, Floats]:
    """What the table shows of each class."""
    columns, names, terms, values = design.columns, ["prior"], ["prior"], [chances[:, :1]]
    for place, one in enumerate(columns.dense[1:], 1):
        name = columns.variables[one.numbers[0][0]].name
        names, terms = [*names, f"mean of {name}", f"sd of {name}"], [*terms, name, name]
        values += [bells[0, :, [place]].T + design.shifts[place], np.where(bells[1] < _FLAT, bells[1], 0)[:, [place]]]
    for index, own in columns.runs.items():
        variable, seen = columns.variables[index], np.flatnonzero(census.occupied[own])
        names += [f"{variable.name}[{variable.labels[at]}]" for at in seen.tolist()]
        terms += [variable.name] * len(seen)
        values.append(chances[:, own][:, seen])
    return Coefficients(names, terms, np.arange(len(names)), {}, []), np.hstack(values)


@dataclass(frozen=True)
class LDA:
    """Linear discriminant analysis: the columns are normal, with a mean for each class and one covariance for all.

    Its table has the log odds of each class against the first.

    >>> import steelyard as sy
    >>> fit = sy.fit(sy.LDA("y ~ x1"), sy.simulate("logistic", rows=5000, columns=1))
    >>> fit.table()["term"].to_list()
    ['1: Intercept', '1: x1']
    """

    formula: str

    capabilities: ClassVar[Capabilities] = _CAPABILITIES

    def recipe(self, source: Source, roles: Roles) -> _Discriminant:
        return _Discriminant.parse(self, Softmax(), source, roles)


@dataclass(frozen=True)
class _Discriminant(GLMRecipe):
    def plan(self, table: Table, gatherer: Gatherer, workspace: Workspace, seed: int) -> Plan[Fitted]:
        prepared = yield from prepare(self, table, gatherer, workspace, False)
        if (width := prepared.encoder.design.columns.layout.width) > MOST_DISCRIMINATED:
            raise SteelyardError(f"LDA takes up to {MOST_DISCRIMINATED:,} columns, not {width:,}. Use sy.SVM.")
        search, gram, sums = yield from settle_columns(prepared, gatherer)
        census, own, weights = search.census, np.flatnonzero(search.active)[1:], sums[:, 0]
        if census.rows <= len(sums):
            raise SteelyardError("LDA needs more rows than classes.")
        means, middle = sums[:, own] / weights[:, None], sums[:, own].sum(0) / census.weight
        square = gram.among(own)
        scales = np.sqrt(square.diagonal() - census.weight * middle**2)
        sizes, directions = np.linalg.eigh((square - means.T * weights @ means) / scales / scales[:, None])
        directions /= scales[:, None]
        spare = census.weight * (1 - len(sums) / census.rows)
        slopes = (means - middle) @ directions * (spare / np.maximum(sizes, _LEAST_VARIANCE)) @ directions.T
        lines = np.zeros(sums.shape)
        lines[:, own], lines[:, 0] = slopes, np.log(weights) - np.vecdot(slopes, means + middle) / 2
        lines, labels = lines - lines[0], labels_of(search.encoder).values[1:]
        places = np.arange(lines[1:].size).reshape(len(labels), -1)
        return _fitted(
            self,
            "Linear discriminant analysis",
            search.encoder,
            census,
            bool(sizes.min(initial=1) < _LEAST_VARIANCE),
            predictor=self.classifier(search.encoder, census.occupied, lines),
            coefficients=by_class(search.coefficients, labels, places),
            estimates=lines[1:].ravel(),
            basis=sparse.block_diag([search.basis] * len(labels), "csr"),
            withheld={int(at): why for column, why in search.left_out.items() for at in places[:, column]},
        )
