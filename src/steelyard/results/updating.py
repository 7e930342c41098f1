"""`Fit.update`: the earlier rows, as the fit remembers them, and some more."""

from typing import Any

from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.source import Intent
from steelyard.design.filtered import Filtered
from steelyard.engine.driver import driving
from steelyard.engine.resources import Resources
from steelyard.models.contract import Solution
from steelyard.models.glm.predictor import GLMPredictor
from steelyard.models.updating.resumable import Resumable
from steelyard.models.updating.squares import Squares
from steelyard.procedures.continuing import carried_on, inference_after
from steelyard.procedures.inference import Inference
from steelyard.results.fit import Account
from steelyard.results.kinds import result_of
from steelyard.sources.opening import as_source
lazy from steelyard.results.fit import Fit


def update(fit: Fit, data: Any, where: str | None, memory_limit: str | int | None) -> Fit:
    detail, predictor, earlier = fit._detail, fit._predictor, fit._uncertainty
    if not isinstance(detail, Resumable) or not isinstance(predictor, GLMPredictor):
        raise SteelyardError(
            "This fit cannot take new rows. sy.Online can; and so can plain least squares of up to about 2,000 "
            "columns, if it has its sums. A file that lacks them must be fitted again."
        )
    source = as_source(data) if where is None else Filtered(as_source(data), where)
    recipe = detail.origin.recipe(predictor, source)
    procedure = inference_after(earlier) if isinstance(detail, Squares) else Inference(silent=earlier is None)
    intent = Intent(recipe.intent.text | predictor.trained_on.intent.text, recipe.intent.labels)
    with driving(Resources(memory_limit)) as driver:
        table = source.open(recipe.columns, driver.workspace, intent)
        fitted, places = driver.run(detail.resumed(recipe, predictor, table, procedure, driver.workspace))
        uncertainty = driver.run(procedure.assess(fitted))
        if earlier and uncertainty and isinstance(fitted, Solution):
            uncertainty = carried_on(earlier, fit._basis, places, fitted, uncertainty)
    rows_read = fit._account.rows_read + sum(table.part_rows)
    account = Account.of(fitted, recipe.roles, rows_read, fit._account.confidence)
    return result_of(account, fitted, uncertainty, (*fit._inputs, *source.paths))
