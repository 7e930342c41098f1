"""The plan of a lasso and its kin: fit the path, cross-validate it, choose, and see how stable the choice is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Flags, Floats
from steelyard.contracts.errors import SteelyardError, counted
from steelyard.contracts.plan import Plan, together
from steelyard.contracts.source import Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.folds import Folds
from steelyard.design.rows import WEIGHT_ROLES
from steelyard.design.survey import Survey
from steelyard.design.variables import Variable
from steelyard.models.contract import Capabilities, Fitted, Gatherer
from steelyard.models.glm.preparation import learn_outcome
from steelyard.models.glm.recipe import GLMRecipe
from steelyard.models.penalised.bulk import Bulk
from steelyard.models.penalised.cells import Trained
from steelyard.models.penalised.choosing import Choosing
from steelyard.models.penalised.kept import Kept
from steelyard.models.penalised.path import Path
from steelyard.models.penalised.setting import Setting, with_bulk
from steelyard.models.penalised.validation import LEAST_FOLDS, Scorer, Split, choose

CAPABILITIES = Capabilities(
    ("auto", "none"),
    WEIGHT_ROLES,
    clusters=True,
    intervals=False,
    terms=("rff", "text", "hash"),
    wide=True,
    plots=("path", "error", "coefficients"),
)
_PAIRS_OF_HALVES = 10
_STAGES, _SHORT_STAGE, _LEVEL = 12, 3, 1e-3
# A log odds or log rate this large is on its way to infinity. A standard error this near its mean is one fold's doing.
_RUNAWAY, _DOMINANT = 13.0, 0.9
_RULES = {"min": "the least error", "1se": "the largest within a standard error of the least error"}


@dataclass(frozen=True)
class PathRecipe(GLMRecipe):
    choosing: Choosing

    def __post_init__(self) -> None:
        if () not in self.formula.terms:
            raise SteelyardError(f"{type(self.choosing).__name__} needs its intercept. Remove the - 1 or + 0.")

    def plan(self, table: Table, gatherer: Gatherer, workspace: Workspace, seed: int) -> Plan[Fitted]:
        recipe, bulk = yield from with_bulk(self, self.choosing.free_terms, table, workspace)
        table = bulk.without_gaps(table) if bulk else table
        folds = Folds(self.choosing.folds, self.roles, table.schema, seed)
        folds, variables = yield from together([folds.learn(table), learn_variables(recipe, table)])
        return (yield from Selection(self.choosing, recipe, table, folds, workspace, bulk).plan(variables))


def learn_variables(recipe: GLMRecipe, table: Table) -> Plan[list[Variable]]:
    """The outcome first."""
    survey = Survey(table, recipe.roles.get("frequency_weights"))
    outcome = learn_outcome(survey, table, recipe.formula, recipe.family)
    return together([outcome, *map(survey.variable, recipe.formula.variables)])


@dataclass(eq=False)
class Selection:
    model: Choosing
    recipe: GLMRecipe
    table: Table
    folds: Folds
    workspace: Workspace
    bulk: Bulk | None = None

    def _setting(self, variables: Sequence[Variable], training: Table) -> Plan[Setting]:
        tables = (self.table, training)
        return Setting.surveyed(self.model, self.recipe, variables, self.folds, tables, self.workspace, self.bulk)

    def plan(self, variables: Sequence[Variable]) -> Plan[Fitted]:
        self.setting = yield from self._setting(variables, self.table)
        self._whole = whole = self.setting.fitter
        self._coefficients = self.setting.every_coefficient()
        self._everything, given = np.ones(self.folds.cells, bool), self.model.given
        null, downhill = yield from self._null()
        penalties = self.model.ladder(whole, downhill) if given is None else np.unique(given)[::-1]
        found, losses = yield from self._descend(penalties, null)
        if not len(found.df):
            raise SteelyardError(whole.shortfall or "The fit did not converge at any penalty. Look for extreme values.")
        measures = {self.model.axis: penalties[: len(found.df)], **self._criteria(found, null)}
        statistics: dict[str, float | None] = {}
        if self.model.cross_validates:
            scorer, (splits, inner) = Scorer(losses, whole.spread.weights, len(found.df)), self._validation()
            measures["cv_error"], measures["cv_std_error"] = scorer.curve(splits)
            chosen = choose(measures["cv_error"], measures["cv_std_error"], self.model.rule)
            if self.model.nested:
                statistics["nested_error"], statistics["nested_std_error"] = scorer.nested(
                    splits, inner, self.model.rule
                )
        else:
            chosen = choose(measures[self.model.rule], None, self.model.rule) if self.model.chooses else 0
        frequencies = yield from self._frequencies(penalties[chosen : chosen + 1], found.coefficients[[chosen]])
        statistics |= {name: float(line[chosen]) for name, line in measures.items() if np.isfinite(line[chosen])}
        statistics["null_deviance"] = float(null.deviance[0] + whole.cells.constants.sum())
        return self._fitted(found, measures, chosen, frequencies, statistics)

    def _null(self) -> Plan[tuple[Trained, Floats]]:
        """The fit of the constant alone; and the gradient once the terms that are not penalised are fitted too."""
        whole, net = self._whole, self._whole.net(self._everything)
        free, downhill = yield from whole.null(self._everything, net)
        if not self.model.free_terms:
            return free, downhill
        only_constant = replace(net, l1=np.where(np.arange(len(net.l1)) % whole.columns, np.inf, 0.0))
        null = (yield from whole.null(self._everything, only_constant))[0]
        lines = free.line(0).reshape(-1, whole.columns)[:, : whole.layout.width]
        levels = np.abs(lines * whole.dealt.encoder.design.columns.indicators).max() > _RUNAWAY
        if (whole.cells.census.has_edge_rows or whole.family.coupled) and (
            levels or whole.explained(free.deviance, null)[0] > 1 - 1e-6
        ):
            raise SteelyardError(
                "The unpenalised terms predict some outcomes perfectly, so they have no finite estimate. Penalise "
                "them, or merge rare levels; sy.GLM names the ones at fault."
            )
        return null, downhill

    def _criteria(self, found: Trained, null: Trained) -> dict[str, Floats]:
        family, census, own = self._whole.family, self._whole.cells.census, found.coefficients
        deviance = np.maximum(found.deviance + census.deviance_constant, 0)
        likelihood = np.array(
            [family.log_likelihood(one, census.likelihood_constant, census.rows, census.weight) for one in deviance],
            float,
        )
        plentiful = census.rows > len(self._coefficients.names)
        # With an unknown dispersion and too few rows, every criterion would take the fit that leaves no residual.
        if "sampling_weights" in self.recipe.roles or (family.estimates_dispersion and not plentiful):
            likelihood[:] = np.nan
        slopes = sparse.csr_array(((own.indices % self._whole.columns > 0) * 1.0, own.indices, own.indptr), own.shape)
        found = replace(found, df=found.df - family.coupled)
        parameters, dispersion = found.df + family.estimates_dispersion, 1.0
        if family.estimates_dispersion:
            # From the least penalised fit, which must be near enough to one with no penalty.
            dispersion = deviance[-1] / (census.rows - found.df[-1]) if plentiful and self.model.chooses else np.nan
        return {
            "nonzero": slopes.sum(axis=1),
            "df": found.df,
            "deviance": deviance,
            "r_squared": self._whole.explained(found.deviance, null),
            "aic": 2 * parameters - 2 * likelihood,
            "bic": np.log(census.rows) * parameters - 2 * likelihood,
            "cp": np.where(np.isnan(likelihood), np.nan, deviance / dispersion - census.rows + 2 * found.df),
        }

    def _splits(self, among: Flags) -> list[Split]:
        return self.folds.training(among & (self._whole.spread.weights > 0))

    def _validation(self) -> tuple[list[Split], list[list[Split]]]:
        """The splits; and if they are nested, each one's own."""
        splits = self._splits(self._everything)
        if len(splits) < LEAST_FOLDS or self._whole.cells.census.rows < 3:
            raise SteelyardError(
                f"There are too few rows, clusters or times for {counted(self.folds.count, 'fold')}. Give fewer "
                "folds, or one penalty."
            )
        return splits, [self._splits(cells) for cells, _ in splits] if self.model.nested else []

    def _descend(self, penalties: Floats, null: Trained) -> Plan[tuple[Trained, dict[bytes, Floats]]]:
        """The path on all the rows, and each training set's deviances along it. A default one may go in stages."""
        whole, cut, losses = self._whole, self.model.given is None, dict[bytes, Floats]()
        if not self.model.cross_validates:
            return (yield from whole.whole_path(penalties, null, cut, null)), losses
        splits, inner = self._validation()
        sets = list({cells.tobytes(): cells for own in (splits, *inner) for cells, _ in own}.values())
        staged = cut and whole.staged and not inner and not any(map(_is_learned, self.recipe.formula.variables))
        size, found = max(len(penalties) // _STAGES, 2) if staged else len(penalties), null.first(0)
        while (first := len(found.df)) < len(penalties):
            if staged and first and whole.is_dear(found.df[-1]):
                size = min(size, _SHORT_STAGE)
            part = yield from whole.whole_path(penalties[first : first + size], null, cut, found if first else null)
            if not len(part.df):
                break
            paths = yield from self._paths(sets, penalties[first : first + len(part.df)], part.coefficients)
            found = Trained.joined([found, part])
            for cells, path in zip(sets, paths, strict=True):
                earlier = losses.get(cells.tobytes(), path.by_cell[:0])
                losses[cells.tobytes()] = np.vstack([earlier, path.by_cell + whole.cells.constants])
            errors = Scorer(losses, whole.spread.weights, len(found.df)).curve(splits)[0]
            if len(part.df) < size or np.isnan(errors[-1]) or _has_turned(errors, size):
                break
        return found, losses

    def _paths(self, sets: list[Flags], penalties: Floats, guide: sparse.csr_array) -> Plan[list[Trained]]:
        if any(map(_is_learned, self.recipe.formula.variables)):
            # Fits that keep their rows would each hold a copy.
            paths, step = [], 1 if isinstance(self._whole, Kept) else self.folds.cells
            for some in (sets[first : first + step] for first in range(0, len(sets), step)):
                paths += yield from together([self._relearned(cells, penalties) for cells in some])
            return paths
        return (yield from self._whole.paths(sets, penalties, guide))

    def _relearned(self, cells: Flags, penalties: Floats) -> Plan[Trained]:
        """With knots, centres and imputed means from the training rows alone. Levels are only names."""
        training = self.folds.only(self.table, cells)
        survey = Survey(training, self.recipe.roles.get("frequency_weights"))
        variables = list(self._whole.dealt.encoder.design.columns.variables)
        places = [at for at, variable in enumerate(self.recipe.formula.variables) if _is_learned(variable)]
        try:
            learned = yield from together([survey.variable(self.recipe.formula.variables[at]) for at in places])
        except SteelyardError as error:
            raise SteelyardError(
                f"In the training rows of one fold: {error} Or use fewer folds, or another split."
            ) from None
        for at, variable in zip(places, learned, strict=True):
            variables[at] = replace(variable, levels=variables[at].levels)
        fitter = (yield from self._setting([self._whole.dealt.encoder.outcome, *variables], training)).fitter
        (path,) = yield from fitter.paths([cells], penalties, None)
        fitter.close()
        return path

    def _frequencies(self, penalty: Floats, point: sparse.csr_array) -> Plan[Floats | None]:
        filled = self._whole.spread.weights > 0
        if not self.model.wants_frequencies or filled.sum() < 2:
            return None
        paths = yield from self._whole.paths(self.folds.halves(filled, _PAIRS_OF_HALVES), penalty, point)
        used = [path.line(0)[self._coefficients.columns] != 0 for path in paths if len(path.df)]
        return np.mean(used, axis=0) if used else None

    def _fitted(
        self,
        found: Trained,
        measures: dict[str, Floats],
        chosen: int,
        frequencies: Floats | None,
        statistics: dict[str, float | None],
    ) -> Fitted:
        whole, recipe, columns = self._whole, self.recipe, self._coefficients.columns
        encoder, census, basis = whole.dealt.encoder, whole.cells.census, self.setting.basis()
        lines = sparse.csr_array((basis @ found.coefficients.T)[columns].T)
        scales = whole.spread.deviations(self._everything)[columns % whole.columns]
        criterion = self.model.rule if self.model.rule in measures else "cv_error"
        notes = recipe.notes(encoder, self._coefficients) + ([whole.shortfall] if whole.shortfall else [])
        notes += _cautions(measures, criterion, chosen) if self.model.chooses else []
        return Fitted(
            title=f"{recipe.family.title}, {self.model.kind}: {recipe.shown}",
            predictor=self.setting.predictor(found.line(chosen)),
            coefficients=self._coefficients,
            estimates=found.line(chosen),
            basis=basis,
            withheld={},
            statistics=statistics,
            rows_used=whole.cells.rows_used,
            dropped=dict(census.dropped),
            notes=notes,
            detail=Path(measures, lines, scales, chosen, criterion, self._how(), frequencies),
        )

    def _how(self) -> str:
        model, roles = self.model, self.recipe.roles
        if not model.cross_validates:
            return f"chosen by {model.rule.upper().replace('CP', 'Cp')}" if model.chooses else "as given"
        by = (
            f"time ({roles['time'].text})"
            if "time" in roles
            else roles["cluster"].text
            if "cluster" in roles
            else "row"
        )
        return f"{_RULES[model.rule]} in {len(self._splits(self._everything))} folds by {by}"


def _has_turned(errors: Floats, stage: int) -> bool:
    """Whether the error, having fallen, has for a whole stage risen or as good as stood still."""
    gained = errors[0] - errors.min()
    return len(errors) > stage and errors[:-stage].min() - errors.min() < _LEVEL * gained


def _cautions(measures: dict[str, Floats], criterion: str, chosen: int) -> list[str]:
    scores, notes = measures[criterion], []
    known = int(np.isfinite(scores).sum())
    if known < len(scores):
        notes.append(
            f"A fold has no fit below a penalty of {measures['penalty'][known - 1]:.3g}. None less was chosen."
        )
    material = 1e-3 * scores[chosen] if criterion == "cv_error" else 1.0
    if 0 < chosen == known - 1 and scores[chosen - 1] - scores[chosen] > material:
        further = "a smaller penalty" if "penalty" in measures else "more steps"
        notes.append(f"The last model on the path was chosen, and {further} might be better still.")
    if criterion == "cv_error" and (measures["cv_std_error"] > _DOMINANT * scores).any():
        notes.append(
            "At some penalties one fold has nearly all the error, which sways the choice. Look for extreme values."
        )
    return notes


def _is_learned(variable: Variable) -> bool:
    return variable.curve is not None or bool(variable.expression.learned_calls)
