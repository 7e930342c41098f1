"""`sy.estimate`."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Indices
from steelyard.contracts.errors import SteelyardError, listed, quoted, suggestion
from steelyard.contracts.plan import Plan
from steelyard.contracts.source import Schema, Source, Table, at_a_glance
from steelyard.contracts.workspace import DEFAULT_MEMORY, Workspace, parse_memory
from steelyard.design.population import Population, survey_population
from steelyard.design.rows import parse_roles
from steelyard.design.structure import Structure
from steelyard.design.syntax import require_columns
from steelyard.engine.checkpoint import Checkpoint
from steelyard.engine.driver import driving
from steelyard.engine.resources import Resources
from steelyard.kernels.devices import open_device
from steelyard.models.contract import RESAMPLING
from steelyard.models.statistics.estimators import Refitting, is_estimator
from steelyard.models.statistics.functions import Function
from steelyard.models.statistics.statistic import Statistics
from steelyard.procedures.choosing import refuse_classical
from steelyard.procedures.estimating.estimation import Estimation
from steelyard.procedures.findings import Findings
from steelyard.procedures.options import Options
from steelyard.procedures.resampling.estimation import Resampling
from steelyard.procedures.stopping.goals import Goals
from steelyard.procedures.stopping.pooling import pooled_findings
from steelyard.procedures.stopping.rounds import Work, stop_early
from steelyard.procedures.stopping.sampling import Sampled, with_every_unit
from steelyard.procedures.stopping.screening import Watch
from steelyard.results.estimates import Estimates, Heading
from steelyard.results.tables import COLUMNS
from steelyard.verbs.scan import scan

# The rows of a first sample; and row for row, how many times faster than on a sample the work is on all the rows.
_PACE_OF_STATISTICS, _PACE_OF_RESAMPLING = (32_000, 10.0), (1000, 0.3)
# Of memory for each value in a stretch, so that a chunk holds some hundreds of stretches.
_STRETCH_BYTES = 100_000
_RESAMPLING_OPTIONS = ("gamma", "subsets", "replicates", "draws", "interval", "block_length", "diagnostic")


def estimate(
    statistic: str | Sequence[str] | Mapping[str, str] | Callable[..., Any] | Any,
    data: Any,
    *,
    where: str | None = None,
    by: str | Sequence[str] | None = None,
    cluster: str | None = None,
    strata: str | None = None,
    time: str | None = None,
    frequency_weights: str | None = None,
    sampling_weights: str | None = None,
    inference: str = "auto",
    confidence: float = 0.95,
    seed: int = 0,
    columns: str | Sequence[str] | None = None,
    outcome: str | None = None,
    time_limit: str | float | None = None,
    margin: str | float | None = None,
    executor: Any = None,
    device: str = "cpu",
    checkpoint: str | os.PathLike[str] | None = None,
    memory_limit: str | int | None = None,
    **resampling: Any,
) -> Estimates:
    """Estimate any statistic, with an interval, from data of any size.

    Named statistics are exact, and their intervals come from the same one to four passes. A function is resampled:
    by the bootstrap on small data, and by the Bag of Little Bootstraps (Kleiner et al. 2014) on large.

    Args:
        statistic: Such as ``"sum(delay) / sum(miles)"``, or a list or dict of those. Or a function of
            (frame, weights) that returns a number, array or dict. Or a scikit-learn estimator.
        data: Anything that `sy.scan` takes or returns.
        where: Use only the rows that meet this condition.
        by: One result for each value of this column, or of these.
        cluster: A column whose equal values mark rows that are not independent.
        strata: A column that names groups that were sampled apart.
        time: A column that orders rows that depend on their neighbours.
        frequency_weights: How many identical rows each row stands for.
        sampling_weights: The inverse of each row's chance of being sampled.
        inference: "auto", "robust", "buckets", "blb", "bootstrap", "subsampling", "m-out-of-n" or "none".
        columns: What a function is given, or an estimator's features. Rows that lack any of them are dropped.
        outcome: What an estimator is to predict.
        time_limit: Such as "30s". If all the rows cannot be read by then, the result is from a random sample.
        margin: Stop once every interval's half-width is this small: "1%" of its estimate, or a number in its units.
        executor: A Dask client, a scheduler's address or a `concurrent.futures.Executor`. By default, threads.
        device: Only "cpu": a statistic costs little more than reading its columns.
        checkpoint: A folder in which to save progress. The same call resumes from it, and removes it when done.
        memory_limit: Such as "2GB". The default is 1 GB.
        resampling: `gamma` (a subset has n ** gamma units), `subsets`, `replicates`, `draws` ("multinomial" or
            "poisson"), `interval` ("t", "percentile", "basic" or "bca"), `block_length` and `diagnostic`.

    >>> import steelyard as sy
    >>> data = {"group": list("ab") * 50, "x": range(100)}
    >>> sy.estimate("median(x)", data, by="group").table().select("group", "estimate", "lower", "upper").rows()
    [('a', 49.0, 34.0, 64.0), ('b', 50.0, 35.0, 65.0)]
    """
    goals = Goals.checked(time_limit, margin, inference, checkpoint)
    _check_names(resampling)
    is_function = callable(statistic) or is_estimator(statistic)
    options = Options.checked(inference, confidence, seed, is_function or time is not None, **resampling)
    texts = {} if is_function else _named(statistic)
    resources = Resources(memory_limit, executor, open_device(device, ["cpu"], "estimate"))
    source = scan(data, where=where)
    given = {"cluster": cluster, "strata": strata, "time": time}
    given |= {"frequency_weights": frequency_weights, "sampling_weights": sampling_weights}

    def parse(source: Source) -> tuple[Function | Statistics, Structure]:
        structure = Structure(_parse_by(by, source), parse_roles(given, source))
        _check_fit(structure, options, is_function)
        if is_function:
            return _as_function(statistic, source, structure, columns, outcome, options.seed), structure
        if columns is not None or outcome is not None:
            raise SteelyardError("columns= and outcome= go with a function or an estimator. A statistic names its own.")
        return Statistics.parse(texts, source), structure

    call = {"statistic": repr((texts, columns, outcome, by, given)), "options": repr(options)}
    saved = None if checkpoint is None else Checkpoint(checkpoint, call)

    def attempt(source: Source, resources: Resources) -> Estimates:
        return _attempt(*parse(source), options, saved, source, resources)

    if goals is None:
        return attempt(source, resources)
    if time is not None:
        raise SteelyardError("A series in time must be read without gaps. Leave out time_limit= and margin=.")
    subject, structure = at_a_glance(source, parse)
    named = isinstance(subject, Statistics) and options.inference not in RESAMPLING
    first_rows, saving = _PACE_OF_STATISTICS if named else _PACE_OF_RESAMPLING
    needed = [*subject.columns, *structure.columns]
    only_reads = isinstance(subject, Statistics) and named and subject.one_pass
    totals = isinstance(subject, Function) or any(one.is_total for one in subject.statistics)
    watch = Watch(subject.watched, [structure.by] * bool(structure.by), totals)
    work = Work(attempt, needed, lambda schema: watch, first_rows, saving, options.seed, only_reads)
    if isinstance(subject, Function):
        work = replace(
            work, longest_stretch=parse_memory(memory_limit or DEFAULT_MEMORY) / _STRETCH_BYTES / len(needed)
        )
    return stop_early(work, source, goals, resources)


def _attempt(
    subject: Function | Statistics,
    structure: Structure,
    options: Options,
    checkpoint: Checkpoint | None,
    source: Source,
    resources: Resources,
) -> Estimates:
    structures, units = [structure], None
    if isinstance(source, Sampled):
        structures = [replace(structure, roles=own) for own in source.roles(structure.roles, strata=True)]
        options, units = source.options(options, resampled=isinstance(subject, Function)), source.units()
    with driving(resources) as driver:
        needed = list(dict.fromkeys([*subject.columns, *(name for own in structures for name in own.columns)]))
        table = source.open(needed or source.columns[:1], driver.workspace, structure.intent)
        with driver.resuming(checkpoint, table):
            (population, findings), *others = [
                driver.run(_plan(subject, table, own, options, driver.workspace, drawn))
                for own, drawn in zip(structures, [units, None], strict=False)
            ]
    method = findings.method + _clustering(population)
    if isinstance(source, Sampled):
        with np.errstate(all="ignore"):
            findings = pooled_findings(findings, others[0][1] if others else None)
        method = f"{findings.method}, {source.method(structure.roles)}"
    heading = _heading(subject, structure, findings, options, method, sum(table.part_rows))
    return Estimates(heading, findings, _shown_order(findings.labels, structure, table.schema), tuple(source.paths))


def _check_names(options: Mapping[str, object]) -> None:
    for name in options:
        if name == "weights":
            raise SteelyardError("Say which kind of weights these are: frequency_weights, sampling_weights.")
        if name == "precision_weights":
            raise SteelyardError(
                "precision_weights go with a model of the outcome, which a statistic lacks. For a precision-weighted "
                "mean, write sum(w * x) / sum(w), or fit 'x ~ 1'."
            )
        if name not in _RESAMPLING_OPTIONS:
            known = [*(estimate.__kwdefaults__ or ()), *_RESAMPLING_OPTIONS]
            raise SteelyardError(f"estimate has no option {quoted(name)}. {suggestion(name, known)}")


def _names(option: str, given: object) -> list[str]:
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise SteelyardError(f"{option}= takes a column name, or a list of them.")
    return list(dict.fromkeys(names))


def _parse_by(by: object, source: Source) -> tuple[Any, ...]:
    expressions = [parse_roles({"by": text}, source)["by"] for text in _names("by", () if by is None else by)]
    for expression in expressions:
        if (name := expression.bare_column) in (*COLUMNS, "rows", "clusters"):
            raise SteelyardError(f"The result has a column {quoted(name)} of its own. Write by='I({name})'.")
    return tuple({expression.bare_column or expression.text: expression for expression in expressions}.values())


def _check_fit(structure: Structure, options: Options, is_function: bool) -> None:
    """Of the options with each other."""
    roles, inference = structure.roles, options.inference
    if inference == "classical":
        refuse_classical(roles)
    if inference in ("classical", "robust", "buckets") and (is_function or "time" in roles):
        what = "A function" if is_function else "A series in time"
        raise SteelyardError(f"{what} must be resampled. Use inference={listed(map(repr, ('auto', *RESAMPLING)))}.")
    if "time" not in roles:
        if options.block_length is not None:
            raise SteelyardError("block_length= needs time=, the column that orders the rows.")
    elif clash := [role for role in ("cluster", "strata") if role in roles]:
        raise SteelyardError(f"Give time= or {clash[0]}=, not both. Rows of one time already stay together.")
    elif inference == "m-out-of-n" or options.draws is not None:
        raise SteelyardError("With time=, blocks of rows are drawn: use neither inference='m-out-of-n' nor draws=.")


def _named(statistic: object) -> dict[str, str]:
    texts = [statistic] if isinstance(statistic, str) else statistic
    if isinstance(texts, Sequence) and all(isinstance(text, str) for text in texts):
        texts = {text: text for text in texts}
    if not isinstance(texts, Mapping) or not texts or not all(isinstance(text, str) for text in texts.values()):
        raise SteelyardError(
            "estimate takes a statistic first, such as 'mean(x)', a list or dict of them, or a function; then data."
        )
    return {str(name): text for name, text in texts.items()}


def _as_function(
    subject: Any, source: Source, structure: Structure, columns: object, outcome: object, seed: int
) -> Function:
    names = None if columns is None else _names("columns", columns)
    require_columns(
        [*(names or ()), *(() if outcome is None else _names("outcome", [outcome]))], source.columns, source.label
    )
    if not is_estimator(subject):
        if outcome is not None:
            raise SteelyardError("outcome= goes with a scikit-learn estimator. A function picks its own from columns=.")
        if names == []:
            raise SteelyardError("columns= is empty.")
        name = getattr(subject, "__name__", "function").replace("<lambda>", "function")
        return Function(subject, name, tuple(names or source.columns), complete=names is not None)
    if not isinstance(outcome, str):
        raise SteelyardError("An estimator needs outcome=, the column that it is to predict.")
    features = [
        name for name in names or source.columns if name != outcome and (names or name not in structure.columns)
    ]
    refitting = Refitting(subject, features, outcome, seed)
    return Function(refitting, refitting.name, (*features, outcome), complete=True)


def _plan(
    subject: Function | Statistics,
    table: Table,
    structure: Structure,
    options: Options,
    workspace: Workspace,
    units: Table | None,
) -> Plan[tuple[Population, Findings]]:
    population = yield from survey_population(table, structure)
    if units is not None:
        met, population = len(population.clusters or ()), (yield from with_every_unit(population, units))
        # Resampling sees only the units that have rows, so their number must be left to chance.
        options = replace(options, draws="poisson") if met < len(population.clusters or ()) else options
    if isinstance(subject, Function):
        plan = Resampling(table, population, options, workspace).of_function(subject)
    elif options.inference in RESAMPLING or ("time" in structure.roles and options.inference == "auto"):
        plan = Resampling(table, population, options, workspace).of_statistics(subject)
    else:
        plan = Estimation(subject, table, population, options, workspace).plan()
    return population, (yield from plan)


def _clustering(population: Population) -> str:
    if not (cluster := population.structure.roles.get("cluster")):
        return ""
    count = "" if population.clusters is None else f" ({len(population.clusters):,} clusters)"
    return f", clustered by {cluster.text}{count}"


def _heading(
    subject: Function | Statistics, structure: Structure, findings: Findings, options: Options, method: str, rows: int
) -> Heading:
    if isinstance(subject, Function):
        title = f"{subject.name} of {listed(subject.columns)}"
    else:
        named = ((statistic.name, statistic.arithmetic.text) for statistic in subject.statistics)
        title = listed(text if name == text else f"{name} = {text}" for name, text in named)
    title += f" by {', '.join(findings.labels.columns)}" * bool(structure.by)
    inference = f"{options.confidence * 100:g}% intervals{method}"
    roles = {role: expression.text for role, expression in structure.roles.items() if role != "cluster"}
    return Heading(
        title, roles, rows, options.confidence, "No error bars" if options.inference == "none" else inference
    )


def _shown_order(labels: pl.DataFrame, structure: Structure, schema: Schema) -> Indices:
    """By label; or as declared, where a column declares an order."""
    if not labels.width:
        return np.zeros(1, np.int64)
    declared = (schema.get(expression.bare_column or "") for expression in structure.by)
    keys = {
        str(place): series.alias("").cast(dtype, strict=False) if isinstance(dtype, pl.Enum) else series
        for place, (series, dtype) in enumerate(zip(labels, declared, strict=True))
    }
    return pl.DataFrame(keys).select(pl.arg_sort_by(list(keys))).to_series().to_numpy().astype(np.int64)
