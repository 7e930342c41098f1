"""The commands that judge models: compare, evaluate and explain."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import click

import steelyard as sy
from steelyard.cli import shared
from steelyard.contracts.errors import SteelyardError, quoted, require_choice
from steelyard.contracts.output import check_destination
lazy from steelyard.cli.printing import print_json
lazy from steelyard.report import numbers
lazy from steelyard.report.plots import check_image
lazy from steelyard.report.printout import Printout
lazy from steelyard.results import evaluation, explanation, race

_SCORE = "A name such as auc, a statistic of outcome and prediction, or a cost matrix such as [[0,1],[5,0]]."
_time = click.option("--time", metavar="COLUMN", help="Orders rows that depend on their neighbours.")
_seed = click.option("--seed", default=0, help="Of whatever is random.")
_ledger = click.option("--ledger", metavar="FILE", help="Makes a reusable holdout: only the best score so far is told.")


def _score(text: str | None) -> Any:
    if text is None or not text.lstrip().startswith("["):
        return text
    try:
        return json.loads(text)
    except ValueError:
        raise SteelyardError(f"A cost matrix is written as [[0,1],[5,0]], not {quoted(text)}.") from None


def _check_plot(plot: str | None, kind: str | None, kinds: Collection[str], inputs: Sequence[str | Path]) -> None:
    if kind is not None:
        require_choice("kind of plot", kind, kinds)
        if plot is None:
            raise SteelyardError("--plot-kind goes with --plot FILE.")
    if plot is not None:
        check_image(plot, inputs)


def _as_json(result: Any, **tables: Any) -> dict[str, Any]:
    rows = {name: table.to_dicts() for name, table in {"table": result.table(), **tables}.items() if table is not None}
    return {"rows_used": result.rows_used, "notes": result.notes, **rows}


def _evaluation_json(result: sy.Evaluation) -> dict[str, Any]:
    more = {"rows_dropped": result.rows_dropped, "inference": result.inference, "ledger": result._entries}
    return _as_json(result, against_baseline=result._differences, drift=result._drift) | more


@click.command(cls=shared.Command)
@click.argument("formula")
@shared.data
@click.option(
    "--models", multiple=True, metavar="NAME", help="Names such as linear,forest; or a formula. May be repeated."
)
@click.option("--split", default="random", help="Or stratified, group:COLUMN or time:COLUMN.")
@click.option("--score", help=_SCORE)
@click.option("--time-limit", metavar="TIME", help="Such as 5min, for everything.")
@shared.where
@click.option("--family", help="Default: gaussian, binomial or multinomial, as the outcome is.")
@click.option("--exposure", metavar="EXPR", help="For poisson or tweedie.")
@click.option("--power", type=float, help="Tweedie variance power. Default: 1.5.")
@shared.sampling_weights
@_ledger
@shared.confidence
@_seed
@click.option("--explain", is_flag=True, help="Also show what the chosen model relies on.")
@click.option("--save", metavar="FILE", help="Save the chosen model, for predict, evaluate or explain.")
@shared.memory_limit
@shared.as_json
@shared.plot
@click.option("--plot-kind", help="leaderboard (default) or learning.")
def compare(formula: str, data: list[str], as_json: bool, explain: bool, **options: Any) -> None:
    """Race models, choose one, and test it once.

    FORMULA is such as 'churned ~ . - id'. DATA is files, folders or quoted globs.
    """
    source, (save, plot, kind, models) = sy.scan(data), map(options.pop, ("save", "plot", "plot_kind", "models"))
    _check_plot(plot, kind, race.PLOTS, source.paths)
    if save is not None:
        check_destination(save, [*source.paths, *filter(None, [options["ledger"]])])
    models = [name.strip() for text in models for name in ([text] if "~" in text else text.split(","))] or None
    call, options["score"] = sy.compare, _score(options["score"])
    shared.imports_done()
    result = call(formula, source, models=models, **shared.on_the_clock(options))
    if save is not None:
        result.best.save(save)
    if plot is not None:
        result.plot(kind or race.PLOTS[0], output=plot)
    if not as_json:
        print(result.summary(), result.test.summary(), *[result.best.explain().summary()] * explain, sep="\n\n")
        return
    tables = {"learning_curves": result.learning_curves(), "stacking": result._stack}
    more = {name: getattr(result, name) for name in ("chosen", "score", "expected_loss")}
    more |= {"test": _evaluation_json(result.test), "importance": result.best.explain().table().to_dicts()}
    print_json(_as_json(result, **tables) | more)


@click.command(cls=shared.Command)
@click.argument("model")
@shared.data
@click.option("--outcome", metavar="EXPR", help="What is predicted. A saved model knows its own.")
@click.option("--family", help="For a column of predictions: whose deviance to use.")
@click.option("--score", multiple=True, help=f"{_SCORE} May be repeated.")
@shared.where
@click.option("--by", metavar="COLUMN", help="One result for each value.")
@shared.cluster
@_time
@shared.frequency_weights
@shared.sampling_weights
@click.option("--k", type=int, metavar="N", help="For precision_at_k and ndcg. Default: a tenth of the rows, or 10.")
@click.option("--query", metavar="COLUMN", help="Equal values mark rows that are ranked against each other.")
@click.option("--training", metavar="DATA", help="The rows that it was fitted to, for drift.")
@_ledger
@shared.confidence
@_seed
@shared.memory_limit
@shared.as_json
@shared.plot
@click.option("--plot-kind", help="calibration, lift, roc, residuals or drift. Default: all that apply but drift.")
def evaluate(
    model: str, data: list[str], as_json: bool, plot: str | None, plot_kind: str | None, **options: Any
) -> None:
    """Score a model or a column of predictions, with intervals.

    MODEL is a saved model; or with --outcome, a column of DATA. DATA is files, folders or quoted globs.
    """
    source, call = sy.scan(data), sy.evaluate
    saved = options["outcome"] is None or (Path(model).is_file() and model not in source.columns)
    _check_plot(plot, plot_kind, evaluation.PLOTS, [*source.paths, *[model] * saved])
    if plot is not None and options["ledger"] is not None:
        raise SteelyardError("A ledger tells one score and nothing else. Leave out --plot.")
    options["score"] = list(map(_score, options["score"])) or None
    shared.imports_done()
    result = call(sy.load(model) if saved else model, source, **options)
    if plot is not None:
        result.plot(plot_kind, output=plot)
    if as_json:
        print_json(_evaluation_json(result))
    else:
        print(result.summary())


@click.command(cls=shared.Command)
@click.argument("model")
@click.argument("data", nargs=-1)
@click.option("--score", help=_SCORE)
@shared.where
@shared.cluster
@_time
@shared.sampling_weights
@click.option("--row", metavar="FILE", help="Also give the reasons for the prediction of this file's one row.")
@shared.as_json
@shared.plot
@click.option("--plot-kind", help="importance (default) or dependence.")
def explain(model: str, data: list[str], row: str | None, as_json: bool, **options: Any) -> None:
    """Show what a saved model relies on.

    DATA is rows with their outcomes. A model from `compare --save` needs none.
    """
    fit, source, (plot, kind) = sy.load(model), sy.scan(data) if data else None, map(options.pop, ("plot", "plot_kind"))
    _check_plot(plot, kind, explanation.PLOTS, [model, *(source.paths if source else ())])
    shared.imports_done()
    result = fit.explain(source, **options | {"score": _score(options["score"])})
    reasons = None if row is None else result.reasons(row)
    if plot is not None:
        result.plot(kind or explanation.PLOTS[0], output=plot)
    if as_json:
        curves = {name: result.dependence(name).to_dicts() for name in result._insight.curves}
        print_json(_as_json(result, reasons=reasons) | {"leaks": result.leaks, "dependence": curves})
        return
    print(result.summary())
    if reasons is not None:
        lines = [[term, (value or "")[:40], numbers.significant(effect)] for term, value, effect, _ in reasons.rows()]
        heading = f"Reasons for the prediction of {numbers.significant(reasons['effect'].to_numpy().sum())}"
        print(f"\n{Printout([heading], [['', 'value', 'effect'], *lines]).text()}")


COMMANDS = [compare, evaluate, explain]
