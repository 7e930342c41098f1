"""Everything before the first full pass: levels and centres, size limits, and a sample."""

import os
from dataclasses import dataclass, replace

import polars as pl

from steelyard.contracts.errors import SteelyardError, listed, quoted
from steelyard.contracts.plan import Plan, View, peek, summarise, together
from steelyard.contracts.source import POSITION, Table
from steelyard.contracts.workspace import Workspace, format_bytes
from steelyard.design.columns import Columns
from steelyard.design.design import Design
from steelyard.design.formula import MOST_COEFFICIENTS, Formula
from steelyard.design.rows import Encoder, Rows
from steelyard.design.survey import Survey
from steelyard.design.variables import Levels, Variable, in_level_order, level_type
from steelyard.models.contract import Gatherer
from steelyard.models.glm.classes import ClassLoss
from steelyard.models.glm.families import Binomial, Family
from steelyard.models.glm.recipe import GLMRecipe
from steelyard.sources.spool import frame_table
from steelyard.summaries.sample import Sample

MOST_CLASSES = 1000
_SAMPLE_SHARE = 1 / 8
_LEAST_SAMPLE = 12_000
_WORTHWHILE = 4
_REMEDY = "If a term is an id, remove it or pass it as cluster=; otherwise merge rare levels"
_MOST_SAMPLE = 400_000
_MOST_SAMPLE_BYTES = 75 * 10**6


@dataclass(frozen=True, eq=False)
class Prepared:
    encoder: Encoder
    sample: Encoder | None
    """Rows from across the table, where a fit to them would save passes."""
    glimpse: Rows | None
    """A few usable rows, unshifted. None if there are none at all."""


def prepare(
    recipe: GLMRecipe,
    table: Table,
    gatherer: Gatherer | None,
    workspace: Workspace,
    pilot: bool | None = None,
    grams: bool = True,
) -> Plan[Prepared]:
    """`pilot` is whether a sample is wanted, as by default it is unless the family is linear. Without `grams`, no
    memory is set aside for X'WX."""
    rows, formula, family, roles = sum(table.part_rows), recipe.formula, recipe.family, recipe.roles
    survey = Survey(table, roles.get("frequency_weights"))
    outcome, sampled, _, *variables = yield from together(
        [
            learn_outcome(survey, table, formula, family),
            _sample(table, tuple(recipe.columns), wanted=not family.is_linear if pilot is None else pilot),
            gatherer.survey(table, roles) if gatherer else together([]),
            *map(survey.variable, formula.variables),
        ]
    )
    columns = Columns(tuple(variables), formula.terms)
    if grams:
        _check_size(columns, workspace)
    check_width(columns)

    encoder = recipe.encoder(table, Design.unshifted(columns), outcome)
    glimpse = None if sampled is None else encoder.prepare(sampled.gather_every(-(-sampled.height // 5000) or 1))
    if not glimpse:
        sampled, glimpse = None, (yield from peek(encoder.view))
    if sampled is not None and sampled.height * _WORTHWHILE > rows:
        sampled = None
    if glimpse:
        encoder = replace(encoder, design=encoder.design.centred_on(glimpse.x))
    workspace.charge(0 if sampled is None else int(sampled.estimated_size()))
    encoder = replace(encoder, device=workspace.device)
    sample = None if sampled is None else replace(encoder, table=frame_table(sampled), at_hand=True)
    return Prepared(
        replace(encoder, numbered=bool(gatherer and gatherer.numbers_rows) and "cluster" not in roles), sample, glimpse
    )


def learn_outcome(survey: Survey, table: Table, formula: Formula, family: Family) -> Plan[Variable]:
    expression = yield from survey.scalings(formula.outcome)
    outcome = Variable(expression.text.strip("`"), expression)
    value = expression.compile(table.schema)
    if isinstance(family, ClassLoss):
        found = yield from survey.distinct(expression, MOST_CLASSES)
        if found.overflowed or found.values.is_empty():
            many = f"over {MOST_CLASSES:,} values, which is the limit" if found.overflowed else "no usable values"
            raise SteelyardError(f"A classifier's outcome is a label, but {quoted(outcome.name)} has {many}.")
        return replace(outcome, levels=Levels(level_type(value), in_level_order(found.values.sort(), value)))
    if value.kind != "text" or not isinstance(family, Binomial):
        return outcome
    labels = (yield from survey.distinct(expression, 100)).values.sort()
    if len(labels) > 2:
        raise SteelyardError(
            f"A binomial outcome has two labels, but {quoted(outcome.name)} has {listed(map(quoted, labels))}. "
            f'Say which is the event, as in "{expression.text} == {labels[-1]!r} ~ ...", or use family="multinomial".'
        )
    return replace(outcome, levels=Levels("text", in_level_order(labels, value)))


def _sample(table: Table, columns: tuple[str, ...], wanted: bool) -> Plan[pl.DataFrame | None]:
    """Chosen by position, so that the search takes the same steps however the rows are split into files."""
    rows = sum(table.part_rows)
    size = min(
        max(rows * _SAMPLE_SHARE, _LEAST_SAMPLE, 40 * len(columns)),
        _MOST_SAMPLE,
        _MOST_SAMPLE_BYTES / (8 * len(columns)),
    )
    if not wanted or not rows:
        return None
    view = View(table, (*columns, POSITION), lambda frame: frame)
    sample = yield from summarise(view, lambda: Sample(size / rows), "Surveying the rows")
    return pl.concat(sample.frames)


def _size(columns: Columns) -> str:
    widths = columns.widths
    widest = max(widths, key=lambda name: widths[name])
    blame = f", {widths[widest]:,} of them for {quoted(widest)}" if widths[widest] > 1 else ""
    return f"The model has {sum(widths.values()):,} columns{blame}"


def check_width(columns: Columns) -> None:
    if sum(columns.widths.values()) > MOST_COEFFICIENTS:
        raise SteelyardError(f"{_size(columns)}. The limit is {MOST_COEFFICIENTS:,}. {_REMEDY}.")


def _check_size(columns: Columns, workspace: Workspace) -> None:
    check_width(columns)
    needed, allowed = columns.bytes_needed, workspace.stated_limit or _physical_memory()
    if needed > allowed:
        raise SteelyardError(
            f"{_size(columns)}, and needs about {format_bytes(needed)} where "
            f"{format_bytes(allowed)} may be used. {_REMEDY}, or raise memory_limit."
        )
    workspace.charge(needed)


def _physical_memory() -> float:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else float("inf")
