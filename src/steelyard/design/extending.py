"""A fitted design that takes in the levels and words of new rows. Knots, centres and shifts stay as they were."""

from dataclasses import replace

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Indices
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.plan import Plan, together
from steelyard.contracts.source import Table
from steelyard.design.columns import Columns
from steelyard.design.design import Design
from steelyard.design.formula import MOST_COEFFICIENTS
from steelyard.design.survey import Survey
from steelyard.design.variables import LEVEL_TYPES, Variable, in_level_order, level_type, recast


def extended(design: Design, table: Table) -> Plan[tuple[Design, Indices]]:
    """Also returns the new place of each stored column."""
    old = design.columns
    grown = yield from together([_grown(variable, table) for variable in old.variables])
    new = Columns(tuple(variable for variable, _ in grown), old.terms)
    if sum(new.widths.values()) > MOST_COEFFICIENTS:
        raise SteelyardError(f"With the new levels the model would have over {MOST_COEFFICIENTS:,} columns.")
    places = [np.arange(old.layout.dense)]
    for slot in old.slots:
        cells = np.ravel_multi_index(np.ix_(*(grown[index][1] for index in slot.factors)), new.shape(slot))
        places.append(new.starts[slot] + cells.ravel())
    places += [new.hashed[index].start + grown[index][1] for index in old.hashed]
    shifts = dict(zip(old.dense + old.slots, design.shifts, strict=True))
    moved = np.array([shifts[one] for one in new.dense + new.slots])
    return replace(design, columns=new, shifts=moved), np.concatenate(places)


def _grown(variable: Variable, table: Table) -> Plan[tuple[Variable, Indices]]:
    """With the new place of each of its levels or words."""
    survey = Survey(table, None)
    if variable.hashed:
        joined = variable.hashed.joined((yield from survey.words(variable, variable.hashed)))
        return replace(variable, hashed=joined), np.searchsorted(joined.buckets, variable.hashed.buckets)
    if not variable.levels:
        return variable, np.empty(0, np.int64)
    levels, value = variable.levels, variable.expression.compile(table.schema)
    found = (yield from survey.distinct(variable.expression, MOST_COEFFICIENTS)).values
    known = pl.Series(levels.values, dtype=LEVEL_TYPES[levels.type])
    labels = found if level_type(value) == levels.type else recast(found, known.dtype)
    if labels.has_nulls():
        odd = found.filter(labels.is_null())[0]
        raise SteelyardError(f"{quoted(variable.name)} has {quoted(odd)}, which is of another type than its levels.")
    labels = pl.concat(
        [
            known,
            labels.alias(""),
        ]
    ).unique(maintain_order=True)
    # A declared order stays, with any new levels after it.
    values = in_level_order(labels.sort(), value) if known.equals(known.sort()) else tuple(labels)
    levels = replace(levels, values=values)
    return replace(variable, levels=levels), levels.find(known).astype(np.int64)
