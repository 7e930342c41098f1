"""The plan of a lasso: learn the design, fit the path, cross-validate it, choose, and see how stable the choice is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Flags, Floats
from steelyard.contracts.errors import SteelyardError, counted, quoted, suggestion
from steelyard.contracts.plan import Plan, peek, together
from steelyard.contracts.source import Table
from steelyard.design.basis import undo_shifts
from steelyard.design.columns import Coefficients, Columns, find_term
from steelyard.design.design import Design
from steelyard.design.folds import Folds
from steelyard.design.rows import Encoder
from steelyard.design.survey import Survey
from steelyard.design.variables import Variable
from steelyard.models.contract import Fitted
from steelyard.models.glm.evaluation import State
from steelyard.models.glm.null import null_intercept
from steelyard.models.glm.preparation import check_width, learn_outcome
from steelyard.models.glm.recipe import GLMRecipe
from steelyard.models.penalised.cells import Dealt, Shrinkage, Trained
from steelyard.models.penalised.fitter import Fitter
from steelyard.models.penalised.path import Path
from steelyard.models.penalised.streamed import Streamed
from steelyard.models.penalised.sums import FromSums, fits_in_sums
from steelyard.models.penalised.validation import LEAST_FOLDS, Scorer, Split, choose

if TYPE_CHECKING:
    from steelyard.models.penalised.lasso import Lasso

# glmnet's: how far down a default path goes, with more rows than columns and with fewer.
_LEAST_SHARE, _LEAST_SHARE_IF_WIDE = 1e-4, 1e-2
_LEAST_MIX = 1e-3
_PAIRS_OF_HALVES = 10
# A log odds or log rate this large is on its way to infinity. A standard error this near its mean is one fold's doing.
_RUNAWAY, _DOMINANT = 13.0, 0.9
_RULES = {"min": "the least error", "1se": "the largest within a standard error of the least error"}


@dataclass(eq=False)
class Selection:
    model: "Lasso"
    recipe: GLMRecipe
    table: Table
    folds: Folds

    def plan(self) -> Plan[Fitted]:
        formula, survey = self.recipe.formula, Survey(self.table, self.recipe.roles.get("frequency_weights"))
        self._outcome, self.folds, *variables = yield from together(
            [
                learn_outcome(survey, self.table, formula, self.recipe.family),
                self.folds.learn(self.table),
                *map(survey.variable, formula.variables),
            ]
        )
        self._whole, self._coefficients = yield from self._fitter(variables, self.table)
        whole = self._whole
        self._everything = np.ones(self.folds.cells, bool)
        null, downhill = yield from self._null()
        penalties = self._penalties(downhill)
        found = yield from whole.whole_path(penalties, null, cut=self.model.penalty is None)
        if not len(found.df):
            raise SteelyardError("The fit did not converge at any penalty. Look for extreme values.")
        measures = {"penalty": penalties[: len(found.df)], **self._criteria(found, null)}
        statistics: dict[str, float | None] = {}
        if self.model.cross_validates:
            scorer, splits, inner = yield from self._validate(measures["penalty"], found.coefficients)
            measures["cv_error"], measures["cv_std_error"] = scorer.curve(splits)
            chosen = choose(measures["cv_error"], measures["cv_std_error"], self.model.rule)
            if self.model.nested:
                statistics["nested_error"], statistics["nested_std_error"] = scorer.nested(
                    splits, inner, self.model.rule
                )
        else:
            chosen = choose(measures[self.model.rule], None, self.model.rule) if self.model.chooses else 0
        frequencies = yield from self._frequencies(penalties[chosen : chosen + 1], found.coefficients[chosen])
        statistics |= {name: float(line[chosen]) for name, line in measures.items() if np.isfinite(line[chosen])}
        statistics["null_deviance"] = float(null.deviance[0] + whole.cells.constants.sum())
        return self._fitted(found, measures, chosen, frequencies, statistics)

    def _null(self) -> Plan[tuple[Trained, Floats]]:
        """The fit of the constant alone; and the gradient once the terms that are not penalised are fitted too."""
        whole, net = self._whole, self._whole.net(self._everything)
        free, downhill = yield from whole.null(self._everything, net)
        if not self.model.free_terms:
            return free, downhill
        only_constant = replace(net, l1=np.where(np.arange(len(net.l1)), np.inf, 0.0))
        null = (yield from whole.null(self._everything, only_constant))[0]
        levels = np.abs(free.coefficients[0] * whole.dealt.encoder.design.columns.indicators).max() > _RUNAWAY
        if whole.cells.census.has_edge_rows and (levels or whole.explained(free.deviance, null)[0] > 1 - 1e-6):
            raise SteelyardError(
                "The unpenalised terms predict some outcomes perfectly, so they have no finite estimate. Penalise "
                "them, or merge rare levels; sy.GLM names the ones at fault."
            )
        return null, downhill

    def _fitter(self, variables: Sequence[Variable], training: Table) -> Plan[tuple[Fitter, Coefficients]]:
        columns, family, outcome = (
            Columns(tuple(variables), self.recipe.formula.terms),
            self.recipe.family,
            self._outcome,
        )
        check_width(columns)
        check = partial(family.check, name=outcome.name)
        encoder = Encoder(self.table, Design.unshifted(columns), outcome, self.recipe.roles, check, numbered=True)
        intercept = 0.0
        if glimpse := (yield from peek(replace(encoder.view, table=training))):
            # Only the intercept may absorb a shift, since it alone is not penalised.
            shifts = encoder.design.centred_on(glimpse.x).shifts * (
                np.arange(len(encoder.design.shifts)) < len(columns.dense)
            )
            encoder, intercept = replace(encoder, design=Design(columns, shifts)), null_intercept(glimpse, family)
        in_sums = family.is_linear and fits_in_sums(columns.layout, self.folds.cells)
        fitter = (FromSums if in_sums else Streamed)(Dealt(encoder, self.folds), family, intercept)
        yield from fitter.survey()
        census = fitter.cells.census
        census.check(outcome.name, sum(self.table.part_rows))
        if not np.isfinite(fitter.spread.squares.sum() + fitter.cells.squares.sum()):
            raise SteelyardError("Some values are too large to square. Rescale any column beyond 1e150.")
        coefficients = columns.coefficients(census.occupied)
        factors = self._factors(coefficients, columns.layout.width)
        fitter.shrinkage = Shrinkage(fitter.spread, factors, self.model.mix, self.model.standardize)
        return fitter, coefficients

    def _factors(self, coefficients: Coefficients, width: int) -> Floats:
        """glmnet makes them add up to the number of columns."""
        terms = list(dict.fromkeys(coefficients.terms))
        free = [find_term(text, terms) for text in self.model.free_terms]
        if None in free:
            text = self.model.free_terms[free.index(None)]
            raise SteelyardError(
                f"The formula has no term {quoted(text)} to leave unpenalised. {suggestion(text, terms)}"
            )
        penalised = np.array([term not in free for term in coefficients.terms[1:]], float)
        if not penalised.any():
            raise SteelyardError("There is no term to penalise. Use sy.GLM for a fit without a penalty.")
        factors = np.full(width, np.inf)
        factors[coefficients.columns[1:]] = penalised / penalised.mean()
        return factors

    def _penalties(self, downhill: Floats) -> Floats:
        if self.model.penalty is not None:
            return np.unique(np.array(self.model.penalty, float))[::-1]
        whole = self._whole
        l1 = replace(whole.shrinkage, mix=max(self.model.mix, _LEAST_MIX)).net(self._everything).l1
        steepest = np.abs(downhill[l1 > 0] / l1[l1 > 0]).max(initial=0.0)
        if not steepest > 0:
            raise SteelyardError(f"Nothing is left to fit: {quoted(self._outcome.name)} or every term is constant.")
        wide = whole.cells.census.rows < len(self._coefficients.names) - 1
        # A hair above, so that rounding lets no coefficient into the first fit.
        return steepest * (1 + 1e-9) * np.geomspace(1, _LEAST_SHARE_IF_WIDE if wide else _LEAST_SHARE, self.model.steps)

    def _criteria(self, found: Trained, null: Trained) -> dict[str, Floats]:
        family, census = self.recipe.family, self._whole.cells.census
        deviance = np.maximum(found.deviance + census.deviance_constant, 0)
        likelihood = np.array(
            [family.log_likelihood(one, census.likelihood_constant, census.rows, census.weight) for one in deviance],
            float,
        )
        plentiful = census.rows > len(self._coefficients.names)
        # With an unknown dispersion and too few rows, every criterion would take the fit that leaves no residual.
        if "sampling_weights" in self.recipe.roles or (family.estimates_dispersion and not plentiful):
            likelihood[:] = np.nan
        parameters, dispersion = found.df + family.estimates_dispersion, 1.0
        if family.estimates_dispersion:
            # From the least penalised fit, which must be near enough to one with no penalty.
            dispersion = deviance[-1] / (census.rows - found.df[-1]) if plentiful and self.model.chooses else np.nan
        return {
            "nonzero": np.count_nonzero(found.coefficients[:, 1:], axis=1).astype(float),
            "df": found.df,
            "deviance": deviance,
            "r_squared": self._whole.explained(found.deviance, null),
            "aic": 2 * parameters - 2 * likelihood,
            "bic": np.log(census.rows) * parameters - 2 * likelihood,
            "cp": np.where(np.isnan(likelihood), np.nan, deviance / dispersion - census.rows + 2 * found.df),
        }

    def _splits(self, among: Flags) -> list[Split]:
        return self.folds.training(among & (self._whole.spread.weights > 0))

    def _validate(self, penalties: Floats, guide: Floats) -> Plan[tuple[Scorer, list[Split], list[list[Split]]]]:
        splits = self._splits(self._everything)
        if len(splits) < LEAST_FOLDS or self._whole.cells.census.rows < 3:
            raise SteelyardError(
                f"There are too few rows, clusters or times for {counted(self.folds.count, 'fold')}. Give fewer "
                "folds, or one penalty."
            )
        inner = [self._splits(cells) for cells, _ in splits] if self.model.nested else []
        sets = list({cells.tobytes(): cells for own in (splits, *inner) for cells, _ in own}.values())
        if any(map(_is_learned, self.recipe.formula.variables)):
            paths = []
            for first in range(0, len(sets), self.folds.cells):
                some = sets[first : first + self.folds.cells]
                paths += yield from together([self._relearned(cells, penalties) for cells in some])
        else:
            paths = yield from self._whole.paths(sets, penalties, guide)
        constants = self._whole.cells.constants
        losses = {cells.tobytes(): path.by_cell + constants for cells, path in zip(sets, paths, strict=True)}
        return Scorer(losses, self._whole.spread.weights, len(penalties)), splits, inner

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
        fitter, _ = yield from self._fitter(variables, training)
        return (yield from fitter.paths([cells], penalties, None))[0]

    def _frequencies(self, penalty: Floats, point: Floats) -> Plan[Floats | None]:
        filled = self._whole.spread.weights > 0
        if not self.model.frequencies or filled.sum() < 2 or not self.model.mix:
            return None
        paths = yield from self._whole.paths(self.folds.halves(filled, _PAIRS_OF_HALVES), penalty, point[None])
        used = [path.coefficients[0, self._coefficients.columns] != 0 for path in paths if len(path.df)]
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
        encoder, census, basis = whole.dealt.encoder, whole.cells.census, undo_shifts(whole.dealt.encoder.design)
        lines = sparse.csr_array((basis @ found.coefficients.T)[columns].T)
        scales = whole.spread.deviations(self._everything)[columns]
        criterion = self.model.rule if self.model.rule in measures else "cv_error"
        notes = recipe.notes(encoder, self._coefficients)
        notes += _cautions(measures, criterion, chosen) if self.model.chooses else []
        return Fitted(
            title=f"{recipe.family.title}, {self.model.kind}: {recipe.shown}",
            predictor=recipe.predictor(encoder, State(recipe.family, found.coefficients[chosen]), census.occupied, 1.0),
            coefficients=self._coefficients,
            estimates=found.coefficients[chosen],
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


def _cautions(measures: dict[str, Floats], criterion: str, chosen: int) -> list[str]:
    scores, notes = measures[criterion], []
    known = int(np.isfinite(scores).sum())
    if known < len(scores):
        notes.append(
            f"A fold did not converge below a penalty of {measures['penalty'][known - 1]:.3g}. None less was chosen."
        )
    material = 1e-3 * scores[chosen] if criterion == "cv_error" else 1.0
    if 0 < chosen == known - 1 and scores[chosen - 1] - scores[chosen] > material:
        notes.append("The least penalty on the path was chosen, and a smaller one would be better still.")
    if criterion == "cv_error" and (measures["cv_std_error"] > _DOMINANT * scores).any():
        notes.append(
            "At some penalties one fold has nearly all the error, which sways the choice. Look for extreme values."
        )
    return notes


def _is_learned(variable: Variable) -> bool:
    return variable.curve is not None or bool(variable.expression.learned_calls)
