"""The family of an outcome, where the user has named none."""

from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.plan import Plan
from steelyard.contracts.source import Table
from steelyard.design.expression import Expression
from steelyard.design.formula import Formula
from steelyard.design.rows import Roles
from steelyard.design.survey import Survey, check_meant_as_factor
from steelyard.models.glm.classes import Softmax
from steelyard.models.glm.families import Binomial, Family, Gaussian
from steelyard.models.glm.preparation import MOST_CLASSES, learn_outcome
from steelyard.models.target import Target


def learn_target(table: Table, outcome: Expression, family: Family | None, roles: Roles) -> Plan[Target]:
    """Text is classes, and a condition or zeros and ones an event. Any other number is Gaussian."""
    survey = Survey(table, None)
    if family is None and outcome.learned_calls:
        family = Gaussian("identity")
    if family is None:
        text = outcome.compile(table.schema).kind == "text"
        values = (yield from survey.distinct(outcome, MOST_CLASSES if text else 2)).values
        if text:
            check_meant_as_factor(outcome.text, values)
        binary = len(values) == 2 if text else set(values[:3]) <= {0, 1}
        family = Binomial("logit") if binary else Softmax() if text else Gaussian("identity")
    variable = yield from learn_outcome(survey, table, Formula(outcome, (), ()), family)
    if variable.levels and variable.width < 2:
        raise SteelyardError(f"The outcome {quoted(variable.name)} is the same in every usable row.")
    return Target.of(variable, family, roles)
