"""A GLM's resampling without its fit to all the rows, for experiments that measure only the widths."""

from functools import partial

import numpy as np

import steelyard as sy
from steelyard.contracts.devices import HOST
from steelyard.design.columns import Columns
from steelyard.design.design import Design
from steelyard.design.rows import Encoder
from steelyard.design.variables import Variable
from steelyard.models.glm.evaluation import State
from steelyard.models.glm.refit import Refit
from steelyard.solvers.inverse import Inverse


def unfitted(data, family, workspace, device=HOST):
    """Of y on every other column, all numeric, starting from zero."""
    source = sy.scan(data)
    recipe = sy.GLM("y ~ .", family=family).recipe(source, {})
    columns = Columns(recipe.formula.variables, recipe.formula.terms)
    outcome, check = Variable("y", recipe.formula.outcome), partial(recipe.family.check, name="y")
    encoder = Encoder(
        source.open(recipe.columns, workspace), Design.unshifted(columns), outcome, {}, check, device=device
    )
    width, rows = columns.layout.width, sum(encoder.table.part_rows)
    # With no fit to go by, wide models are steered by a multiple of the identity.
    guide = Inverse(columns.layout, np.zeros((width, 0)), np.full(width, 4 / rows))
    return Refit(encoder, State(recipe.family, np.zeros(width)), np.ones(width, bool), guide)
