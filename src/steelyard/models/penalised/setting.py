"""From a recipe to a fitter that has surveyed its rows; and from that fitter's coefficients to the user's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from scipy import sparse

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, quoted, suggestion, too_large
from steelyard.contracts.plan import Plan, peek
from steelyard.contracts.source import Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.basis import undo_shifts
from steelyard.design.columns import Coefficients, Columns, find_term
from steelyard.design.design import Design
from steelyard.design.folds import Folds
from steelyard.design.formula import MOST_COEFFICIENTS, Formula
from steelyard.design.rows import Encoder
from steelyard.design.variables import Variable
from steelyard.models.classes.predictor import by_class
from steelyard.models.classes.survey import labels_of, with_only
from steelyard.models.contract import Predictor
from steelyard.models.glm.classes import ClassLoss
from steelyard.models.glm.evaluation import State
from steelyard.models.glm.families import Family
from steelyard.models.glm.null import null_intercept
from steelyard.models.glm.preparation import check_width
from steelyard.models.glm.recipe import GLMRecipe
from steelyard.models.penalised.bulk import Bulk
from steelyard.models.penalised.cells import Dealt, Shrinkage
from steelyard.models.penalised.choosing import Choosing
from steelyard.models.penalised.descending import Descending
from steelyard.models.penalised.fitter import Fitter, entries_allowed
from steelyard.models.penalised.held import Held
from steelyard.models.penalised.streamed import NARROW, Streamed
from steelyard.models.penalised.sums import FromSums, fits_in_sums

_MOST_COEFFICIENTS = 30_000_000
_LEAST_HELD_COLUMNS, _FEW_CLASSES = 2000, 10


def with_bulk(
    recipe: GLMRecipe, named: Sequence[str], table: Table, workspace: Workspace
) -> Plan[tuple[GLMRecipe, Bulk | None]]:
    """Only plain numbers stay in the bulk, and only where the rows are too few to be worth X'WX."""
    names, rows, schema = recipe.formula.bulk, sum(table.part_rows), table.schema
    plain = {
        dtype: dtype.is_float() or (dtype.is_integer() and dtype not in (pl.Int128, pl.UInt128))
        for dtype in {schema[name] for name in names}
    }
    odd = [name for name in names if not plain[schema[name]] or name in named]
    tall = rows > len(names) and len(names) + len(recipe.formula.terms) <= MOST_COEFFICIENTS
    formula = recipe.formula.expanded(names if tall else odd)
    bulk = (yield from Bulk.read(table, formula.bulk, workspace)) if formula.bulk else None
    return replace(recipe, formula=formula), bulk


def usual_fitter(encoder: Encoder, family: Family, cells: int, room: int, bulk: bool) -> type[Fitter]:
    layout, rows = encoder.design.columns.layout, sum(encoder.table.part_rows)
    fits = rows * max(encoder.design.row_bytes / 12, 4 * family.outputs, bulk * _LEAST_HELD_COLUMNS) <= room
    if bulk or layout.sparse:
        return Held if fits else Descending if layout.sparse else Streamed
    if family.is_linear and fits_in_sums(layout, cells):
        return FromSums
    return Held if fits and layout.width * family.outputs > NARROW else Streamed


@dataclass(frozen=True, eq=False)
class Setting:
    recipe: GLMRecipe
    fitter: Fitter
    coefficients: Coefficients
    """Of one linear predictor."""

    @classmethod
    def surveyed(
        cls,
        model: Choosing,
        recipe: GLMRecipe,
        variables: Sequence[Variable],
        folds: Folds,
        tables: tuple[Table, Table],
        workspace: Workspace,
        bulk: Bulk | None,
    ) -> Plan[Setting]:
        """The first variable is the outcome. The first table is all the rows, and the second those to train on."""
        (outcome, *others), (table, training), family = variables, tables, recipe.family
        columns = Columns(tuple(others), recipe.formula.terms)
        check_width(columns)
        encoder, intercept = replace(recipe.encoder(table, Design.unshifted(columns), outcome), numbered=True), 0.0
        if isinstance(family, ClassLoss):
            family = replace(family, classes=len(labels_of(encoder).values))
        if family.outputs * (columns.layout.width + len(recipe.formula.bulk)) > _MOST_COEFFICIENTS:
            raise SteelyardError(f"Classes times columns may be {_MOST_COEFFICIENTS:,}. Use fewer of either.")
        if glimpse := (yield from peek(replace(encoder.view, table=training))):
            encoder = replace(encoder, design=encoder.design.centred_on(glimpse.x, slots=False))
            bulk = bulk.centred_on(glimpse.positions) if bulk and glimpse.positions is not None else bulk
            intercept = 0.0 if isinstance(family, ClassLoss) else null_intercept(glimpse, family)
        kind = usual_fitter(encoder, family, folds.cells, entries_allowed(workspace), bool(bulk))
        # A ridge uses every column, and a bulk has too many for X'WX.
        kind = Descending if bulk and kind is Streamed and not model.shrinking[0] else kind
        fitter = model.fitter(kind)(Dealt(encoder, folds), family, intercept, workspace, bulk)
        fitter.exacting = model.given is not None
        yield from fitter.survey()
        census = fitter.cells.census
        census.dropped.update(bulk.dropped if bulk else {})
        census.check(outcome.name, sum(table.part_rows))
        if isinstance(family, ClassLoss) and (fewer := with_only(encoder, fitter.cells.classes > 0)) is not encoder:
            fitter.close()
            return (yield from cls.surveyed(model, recipe, [fewer.outcome, *others], folds, tables, workspace, bulk))
        if family.outputs > max(census.rows / 3, _FEW_CLASSES):
            raise SteelyardError(
                f"{quoted(outcome.name)} has {family.outputs:,} classes in {census.rows:,.0f} rows. Merge them."
            )
        if not np.isfinite(fitter.spread.squares.sum() + fitter.cells.squares.sum()):
            raise too_large()
        own, names = columns.coefficients(census.occupied), list(recipe.formula.bulk)
        places = np.append(own.columns, np.arange(columns.layout.width, fitter.columns))
        setting = cls(recipe, fitter, replace(own, names=own.names + names, terms=own.terms + names, columns=places))
        setting._set_shrinkage(model)
        return setting

    def _set_shrinkage(self, model: Choosing) -> None:
        """glmnet makes the columns' factors add up to their number. Words and random features have no units."""
        fitter, coefficients, columns = self.fitter, self.coefficients, self.fitter.dealt.encoder.design.columns
        terms = {term: number for number, term in enumerate(dict.fromkeys(coefficients.terms))}
        fitter.terms[coefficients.columns] = [terms[term] for term in coefficients.terms]
        free = []
        for text in model.free_terms:
            if (term := find_term(text, list(terms))) is None:
                raise SteelyardError(
                    f"The formula has no term {quoted(text)} to leave unpenalised. {suggestion(text, terms)}"
                )
            free.append(terms[term])
        penalised = ~np.isin(fitter.terms[coefficients.columns[1:]], free)
        if not penalised.any() and columns.hashed:
            raise SteelyardError("There is no term to penalise: no usable row has a word.")
        if not penalised.any():
            raise SteelyardError("There is no term to penalise. Use sy.GLM for a fit without a penalty.")
        factors = np.full(fitter.columns, np.inf)
        factors[coefficients.columns[1:]] = penalised / penalised.mean()
        raw = [terms.get(variable.name, -1) for variable in columns.variables if variable.hashed or variable.costs]
        mix, standardize = model.shrinking
        scaled = ~np.isin(fitter.terms, raw) & standardize
        fitter.shrinkage = Shrinkage(fitter.spread, factors, mix, scaled, fitter.family.outputs)

    def every_coefficient(self) -> Coefficients:
        fitter = self.fitter
        if not isinstance(fitter.family, ClassLoss):
            return self.coefficients
        labels = labels_of(fitter.dealt.encoder).values[-fitter.family.outputs :]
        return by_class(self.coefficients, labels, np.arange(len(fitter.start)).reshape(len(labels), -1))

    def basis(self) -> sparse.csr_array:
        fitter, outputs = self.fitter, self.fitter.family.outputs
        one = undo_shifts(fitter.dealt.encoder.design)
        if bulk := fitter.bulk:
            lift = sparse.csr_array(-bulk.shifts[None])
            lift.resize((one.shape[0], len(bulk.shifts)))
            one = sparse.block_array([[one, lift], [None, sparse.eye_array(len(bulk.shifts))]], format="csr")
        whole = sparse.block_diag([one] * outputs, "csr")
        if not fitter.family.coupled:
            return whole
        # Only the intercepts' differences matter, and glmnet makes their sum zero.
        firsts = sparse.csr_array((np.arange(len(fitter.start)) % fitter.columns == 0)[None] * 1.0)
        return sparse.csr_array(whole - firsts.T @ (firsts @ whole) / outputs)

    def predictor(self, point: Floats) -> Predictor:
        """Of the bulk, it needs only the columns in use."""
        fitter, family, encoder = self.fitter, self.fitter.family, self.fitter.dealt.encoder
        lines, occupied, design = point.reshape(family.outputs, -1), fitter.cells.census.occupied, encoder.design
        if bulk := fitter.bulk:
            dense, width = fitter.layout.dense, fitter.layout.width
            used = np.flatnonzero(lines[:, width:].any(0))
            if len(used) + sum(design.columns.widths.values()) > MOST_COEFFICIENTS:
                raise SteelyardError(f"The fit keeps over {MOST_COEFFICIENTS:,} plain columns. Give a larger mix.")
            formula = Formula(encoder.outcome.expression, design.columns.variables, design.columns.terms)
            formula = formula.expanded([bulk.names[at] for at in used.tolist()])
            design = Design(
                Columns(formula.variables, formula.terms), np.insert(design.shifts, dense, bulk.shifts[used])
            )
            lines = lines[:, np.insert(np.arange(width), dense, width + used)]
            encoder, occupied = replace(encoder, design=design), np.insert(occupied, dense, np.ones(len(used), bool))
        if not isinstance(family, ClassLoss):
            return self.recipe.predictor(encoder, State(family, lines[0].copy()), occupied, 1.0)
        lines = np.vstack([-lines, lines]) if family.outputs == 1 else np.ascontiguousarray(lines)
        return self.recipe.classifier(encoder, occupied, lines, calibrated=family.coupled)
