"""`sy.fit`."""

import os
from dataclasses import fields, replace
from functools import partial, reduce
from typing import Any

from steelyard.contracts.errors import SteelyardError, listed, quoted, require_choice, suggestion
from steelyard.contracts.excerpt import THINNED
from steelyard.contracts.plan import Plan
from steelyard.contracts.source import Schema, Source, Table, at_a_glance
from steelyard.contracts.workspace import Workspace
from steelyard.design.rows import WEIGHT_ROLES, parse_roles
from steelyard.engine.checkpoint import Checkpoint
from steelyard.engine.driver import driving
from steelyard.engine.resources import Resources
from steelyard.kernels.devices import open_device
from steelyard.models.contract import INFERENCES, RESAMPLING, Fitted, Model, Recipe, Timed
from steelyard.models.glm.model import GLM
from steelyard.procedures.choosing import choose_inference
from steelyard.procedures.inference import Inference
from steelyard.procedures.options import Options
from steelyard.procedures.stopping.goals import Goals, parse_seconds
from steelyard.procedures.stopping.pooling import pooled_uncertainty
from steelyard.procedures.stopping.rounds import Work, stop_early
from steelyard.procedures.stopping.sampling import Sampled
from steelyard.procedures.stopping.screening import Watch
from steelyard.procedures.thinning import CAUSE, Thinning
from steelyard.procedures.uncertainty import Uncertainty
from steelyard.results.fit import Account, Fit
from steelyard.results.kinds import result_of
from steelyard.verbs.scan import scan

_FIRST_ROWS = 20_000
# Row for row, as measured: a sample's clusters and weights cost more than a plain fit, and resampling more still.
_SAVING, _RESAMPLING_COST = 2.5, 2


def fit(
    model: str | Model,
    data: Any,
    *,
    where: str | None = None,
    inference: str = "auto",
    confidence: float = 0.95,
    cluster: str | None = None,
    frequency_weights: str | None = None,
    precision_weights: str | None = None,
    sampling_weights: str | None = None,
    negatives: float | None = None,
    seed: int = 0,
    gamma: float | None = None,
    subsets: int | None = None,
    replicates: int | None = None,
    draws: str | None = None,
    time_limit: str | float | None = None,
    margin: str | float | None = None,
    executor: Any = None,
    device: str = "cpu",
    checkpoint: str | os.PathLike[str] | None = None,
    memory_limit: str | int | None = None,
    **glm_options: Any,
) -> Fit:
    """Fit a model to data of any size.

    Args:
        model: A formula, or a model such as `sy.GLM` or `sy.Lasso`. A formula also takes `sy.GLM`'s options here:
            `family`, `link`, `offset`, `exposure`, `power` and `theta`.
        data: Anything that `sy.scan` takes or returns.
        where: Use only the rows that meet this condition.
        inference: "auto" (robust, and widened where few rows or clusters decide a term), "robust"
            (HC1, or CR1 with clusters), "classical", "buckets", "blb", "bootstrap", "subsampling",
            "m-out-of-n" or "none".
        cluster: A column whose equal values mark rows that are not independent.
        frequency_weights: How many identical rows each row stands for.
        precision_weights: The inverse of each row's relative variance.
        sampling_weights: The inverse of each row's chance of being sampled.
        negatives: For a rare outcome: keep this share of the rows in which it is zero, or has its commonest label.
        seed: For whatever is random.
        gamma, subsets, replicates, draws: For resampling, as in `sy.estimate`.
        time_limit: Such as "30s". If all the rows cannot be read by then, the result is from a random sample.
        margin: Stop once every interval's half-width is this small: "1%" of its estimate, or a number in its units.
        executor: A Dask client, a scheduler's address or a `concurrent.futures.Executor`. By default, threads.
        device: "cpu", or "cuda" for an NVIDIA GPU.
        checkpoint: A folder in which to save progress. The same call resumes from it, and removes it when done.
        memory_limit: Such as "2GB". The default is 1 GB.

    >>> import steelyard as sy
    >>> data = sy.simulate("logistic", rows=50_000, columns=2)
    >>> sy.fit("y ~ x1 + x2", data, family="binomial").rows_used
    50000
    """
    if time_limit is not None and isinstance(model, Timed):
        model, time_limit = model.within(parse_seconds(time_limit)), None
    goals = Goals.checked(time_limit, margin, inference, checkpoint)
    model = _as_model(model, glm_options)
    given = dict(
        zip(("cluster", *WEIGHT_ROLES), (cluster, frequency_weights, precision_weights, sampling_weights), strict=True)
    )
    named = [role for role, text in given.items() if text is not None]
    _check_capabilities(model, inference, named)
    if "sampling_weights" not in model.capabilities.weights and (goals or negatives is not None):
        raise SteelyardError(f"{type(model).__name__} needs all the rows: it takes no time_limit= or negatives=.")
    if margin is not None and not model.capabilities.intervals:
        raise SteelyardError(f"margin= is the half-width of an interval, and {type(model).__name__} gives none.")
    if inference == "buckets" and replicates is not None:
        raise SteelyardError("A fit's buckets are left out in turn, not resampled, so it takes no replicates=.")
    options = Options.checked(
        inference, confidence, seed, gamma=gamma, subsets=subsets, replicates=replicates, draws=draws
    )
    thinning = Thinning.checked(negatives, options.seed, named, inference)
    resources = Resources(memory_limit, executor, open_device(device, model.capabilities.devices, type(model).__name__))
    source = scan(data, where=where)
    call = {"model": repr((model, given)), "options": repr((options, thinning))}
    attempt = partial(
        _attempt, model, given, options, thinning, None if checkpoint is None else Checkpoint(checkpoint, call)
    )
    if goals is None:
        return attempt(source, resources)
    recipe = at_a_glance(source, lambda seen: model.recipe(seen, parse_roles(given, seen)))
    saving = _SAVING / (_RESAMPLING_COST if inference in RESAMPLING else 1)
    work = Work(attempt, recipe.columns, partial(_watch, recipe), _FIRST_ROWS, saving, options.seed)
    return stop_early(work, source, goals, resources)


def _watch(recipe: Recipe, schema: Schema) -> Watch:
    return Watch(recipe.watched, [(factor,) for factor in recipe.factors(schema)] if schema else ())


def _attempt(
    model: Model,
    given: dict[str, str | None],
    options: Options,
    thinning: Thinning | None,
    checkpoint: Checkpoint | None,
    source: Source,
    resources: Resources,
) -> Fit:
    roles = parse_roles(given, source)
    recipe, role_sets = model.recipe(source, roles), [roles]
    recipes = [recipe]
    if resources.device.name not in recipe.capabilities.devices:
        raise SteelyardError(f"This kind of {type(model).__name__} runs on cpu only.")
    if options.inference not in (able := recipe.capabilities.inference):
        raise SteelyardError(f"This kind of {type(model).__name__} takes inference={listed(map(repr, able))} only.")
    if not model.capabilities.intervals:
        options = replace(options, inference="none")
    if isinstance(source, Sampled):
        options = source.options(options, resampled=False)
        role_sets = [source.weighted(roles)] if options.inference == "none" else source.roles(roles, strata=False)
        recipes = [model.recipe(source, own) for own in role_sets]
    if thinning:
        role_sets = list(map(thinning.weighted, role_sets))
        recipes = [model.recipe(source, own) for own in role_sets]
    columns = list(dict.fromkeys(name for one in recipes for name in one.columns if name != THINNED))
    with driving(resources) as driver:
        workspace, left_out = driver.workspace, 0
        procedures = [choose_inference(options, own, workspace) for own in role_sets]
        table = used = source.open(columns or source.columns[:1], workspace, recipe.intent)
        with driver.resuming(checkpoint, table):
            if thinning:
                labelled = recipe.outcome in recipe.factors(table.schema)
                used, left_out = driver.run(thinning.draw(table, columns, recipe.outcome, labelled, workspace))
            (fitted, uncertainty), *others = [
                driver.run(_plan(one, used, procedure, workspace, options.seed))
                for one, procedure in zip(recipes, procedures, strict=True)
            ]
    if uncertainty and isinstance(source, Sampled):
        uncertainty = reduce(pooled_uncertainty, [other for _, other in others if other], uncertainty)
        uncertainty = replace(uncertainty, method=f"errors {source.method(roles)}")
    fitted = replace(fitted, dropped={CAUSE: left_out, **fitted.dropped}) if left_out else fitted
    shown = thinning.weighted(recipe.roles) if thinning else recipe.roles
    account = Account.of(fitted, shown, sum(table.part_rows), options.confidence)
    return result_of(account, fitted, uncertainty, tuple(source.paths))


def _as_model(model: object, options: dict[str, Any]) -> Model:
    known = [field.name for field in fields(GLM)][1:]
    for name in options:
        if name == "weights":
            raise SteelyardError(f"Say which kind of weights these are: {listed(WEIGHT_ROLES)}.")
        if name not in known:
            raise SteelyardError(
                f"fit has no option {quoted(name)}. {suggestion(name, [*known, *(fit.__kwdefaults__ or ())])}"
            )
    if isinstance(model, str):
        return GLM(model, **options)
    if not isinstance(model, Model):
        raise SteelyardError(f"fit takes a formula or a model first, then the data; not a {type(model).__name__}.")
    if options:
        raise SteelyardError(f"Give {listed(options)} to {type(model).__name__}(...), not to fit.")
    return model


def _check_capabilities(model: Model, inference: str, roles: list[str]) -> None:
    able = model.capabilities
    require_choice("inference", inference, INFERENCES)
    if inference not in able.inference:
        raise SteelyardError(f"{type(model).__name__} takes inference={listed(map(repr, able.inference))} only.")
    for role in roles:
        if not (able.clusters if role == "cluster" else role in able.weights):
            raise SteelyardError(f"{type(model).__name__} does not take {role}=.")


def _plan(
    recipe: Recipe, table: Table, procedure: Inference, workspace: Workspace, seed: int
) -> Plan[tuple[Fitted, Uncertainty | None]]:
    solution = yield from recipe.plan(table, procedure, workspace, seed)
    return solution, (yield from procedure.assess(solution))
