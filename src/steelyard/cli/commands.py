"""One command a verb, with the same option names as in Python."""

import gc
import re
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import steelyard as sy
from steelyard.cli import STARTED
from steelyard.cli.models import MODEL_OPTIONS, model_options
from steelyard.contracts.errors import SteelyardError, printable, quoted

_EXIT_SECONDS = 0.1
_data = click.argument("data", nargs=-1, required=True)
_where = click.option(
    "--where",
    multiple=True,
    metavar="EXPR",
    help="Use only rows that meet this condition. May be repeated.",
    callback=lambda context, option, given: (
        " and ".join(f"({one})" for one in given) if given[1:] else next(iter(given), None)
    ),
)
_memory_limit = click.option("--memory-limit", metavar="SIZE", help="Such as 2GB. Default: 1GB.")
_confidence = click.option("--confidence", default=0.95, help="Of the intervals.")
_cluster = click.option("--cluster", metavar="COLUMN", help="Equal values mark rows that are not independent.")
_frequency_weights = click.option("--frequency-weights", metavar="COLUMN", help="Counts of identical rows.")
_sampling_weights = click.option("--sampling-weights", metavar="COLUMN", help="Inverse chances of selection.")
_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_test = click.option(
    "--test", multiple=True, metavar="HYPOTHESIS", help="Also test a term or an equation. May be repeated."
)
_exp = click.option("--exp", is_flag=True, help="Show odds ratios or rate ratios.")
_save = click.option("--save", metavar="FILE", help="Save the model, for predict or update.")
_plot = click.option("--plot", metavar="FILE", help="Draw a .png, .svg or .pdf.")
_plot_kind = click.option("--plot-kind", help="coefficients, path, error, effects or progress, as the model has them.")


def _inference(command: Callable[..., None]) -> Callable[..., None]:
    choices = "Or robust, classical, buckets, blb, bootstrap, subsampling, m-out-of-n or none."
    options = [
        click.option("--inference", default="auto", help=choices),
        click.option("--seed", default=0, help="Of whatever is random."),
        click.option("--gamma", type=float, help="A subset has n ** gamma units. Default: 0.7 or more."),
        click.option(
            "--subsets", type=int, metavar="N", help="For blb, or split-and-conquer. Default: as many as are needed."
        ),
        click.option("--replicates", type=int, metavar="N", help="In all; or for blb, of each subset."),
        click.option("--draws", help="multinomial or poisson."),
    ]
    return _with(options, command)


def _resources(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option("--time-limit", metavar="TIME", help="Such as 30s. Reads a sample if it must."),
        click.option("--margin", metavar="SIZE", help="Stop at this half-width, such as 1%."),
        click.option("--executor", metavar="ADDRESS", help="A Dask scheduler, such as tcp://host:8786."),
        click.option("--device", default="cpu", help="Or, for fit, cuda."),
        click.option("--checkpoint", metavar="FOLDER", help="Save progress here, and resume from it."),
        _memory_limit,
    ]
    return _with(options, command)


def _with(options: list[Callable[..., Any]], command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(options):
        command = option(command)
    return command


def _on_the_clock(options: dict[str, Any]) -> dict[str, Any]:
    """A time limit counts from the start of the command."""
    from steelyard.procedures.stopping.goals import parse_seconds

    if options["time_limit"] is None:
        return options
    left = parse_seconds(options["time_limit"]) - (time.monotonic() - STARTED) - _EXIT_SECONDS
    return options | {"time_limit": max(left, 1e-3)}


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Click would silently keep only the last of `--cluster a --cluster b`."""
        given = [argument.split("=")[0] for argument in args]
        for option in self.params:
            if not option.multiple and sum(given.count(name) for name in option.opts if name.startswith("-")) > 1:
                raise click.UsageError(f"{option.opts[0]} may be given only once.", ctx)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            # Click would print "Aborted!" and exit with 1.
            sys.exit(128 + signal.SIGINT)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110})
@click.version_option(sy.__version__, message="steelyard %(version)s")
def app() -> None:
    """Statistical models with honest error bars, from data of any size."""


def _end(interrupted: bool) -> None:
    """The estimate so far has been printed, but a script must still learn of the Ctrl-C."""
    if interrupted:
        raise KeyboardInterrupt


def _imports_done() -> None:
    """Collect garbage from here on, but never again search what has been imported, not even at exit."""
    gc.freeze()
    gc.enable()


@app.command(cls=_Command)
@click.argument("formula")
@_data
@model_options
@_where
@_inference
@_confidence
@_cluster
@_frequency_weights
@click.option("--precision-weights", metavar="COLUMN", help="Inverse relative variances.")
@_sampling_weights
@click.option("--negatives", type=float, metavar="SHARE", help="For a rare outcome: the share of the others to keep.")
@_test
@_exp
@_save
@_resources
@_json
@_plot
@_plot_kind
def fit(formula: str, data: list[str], **options: Any) -> None:
    """Fit a regression.

    FORMULA is such as 'y ~ log(x) + C(group)'. DATA is files, folders or quoted globs.
    """
    from steelyard.cli import fitting
    from steelyard.verbs.fit import fit

    _imports_done()
    delivery = fitting.Delivery.taken_from(options)
    model, source = fitting.take_model(formula, options, MODEL_OPTIONS), sy.scan(data)
    delivery.check(source.paths, model)
    result = fit(model, source, **_on_the_clock(options))
    delivery(result)
    _end(result.interrupted)


@app.command(cls=_Command)
@click.argument("model")
@_data
@_where
@_test
@_exp
@_save
@_plot
@_plot_kind
@_memory_limit
@_json
def update(model: str, data: list[str], **options: Any) -> None:
    """Give new rows to a saved least-squares or online fit.

    MODEL is a file from `fit --save`, which may be named to --save again. DATA is files, folders or quoted globs.
    """
    from steelyard.cli.fitting import Delivery

    _imports_done()
    delivery, source = Delivery.taken_from(options), sy.scan(data)
    delivery.check(source.paths)
    delivery(sy.load(model).update(source, **options))


@app.command(cls=_Command)
@click.argument("statistic")
@_data
@click.option("--also", multiple=True, metavar="STATISTIC", help="Another, from the same passes. May be repeated.")
@click.option("--by", multiple=True, metavar="COLUMN", help="One result for each value. May be repeated.")
@_where
@_cluster
@click.option("--strata", metavar="COLUMN", help="Groups that were sampled apart.")
@click.option("--time", metavar="COLUMN", help="Orders rows that depend on their neighbours.")
@_frequency_weights
@_sampling_weights
@_confidence
@_inference
@click.option("--interval", help="From replicates: t, percentile, basic or bca.")
@click.option("--block-length", type=float, metavar="N", help="With --time. Default: chosen from the data.")
@click.option("--diagnostic/--no-diagnostic", default=None, help="Withhold intervals that cannot be trusted.")
@click.option("--contrast", nargs=2, multiple=True, metavar="A B", help="Also group A less group B. May be repeated.")
@click.option("--ratio", is_flag=True, help="Contrasts divide.")
@click.option("--output", "-o", metavar="FILE", help="Write the whole table to this file.")
@_plot
@click.option("--plot-kind", default="intervals", help="Or replicates or convergence.")
@_resources
@_json
def estimate(statistic: str, data: list[str], also: list[str], as_json: bool, **options: Any) -> None:
    """Estimate statistics, with intervals.

    STATISTIC is such as 'median(x)' or 'rate = sum(a) / sum(b)'. DATA is files, folders or quoted globs.
    """
    from steelyard.cli.estimating import Delivery
    from steelyard.verbs.estimate import estimate

    _imports_done()
    source = sy.scan(data)
    delivery = Delivery(as_json, *map(options.pop, ("contrast", "ratio", "output", "plot", "plot_kind")))
    delivery.check(source.paths)
    named: dict[str, str] = {}
    for text in (statistic, *also):
        match = re.fullmatch(r"\s*([\w .%-]+?)\s*=(?!=)\s*(.*)", text, re.DOTALL)
        name, text = match.groups() if match else (text, text)
        if named.setdefault(name, text) != text:
            raise SteelyardError(f"Two statistics are named {quoted(name)}.")
    result = estimate(named, source, **_on_the_clock(options))
    delivery(result, options["confidence"], source.paths)
    _end(result.interrupted)


@app.command(cls=_Command)
@click.argument("model")
@_data
@click.option("--output", "-o", metavar="FILE", help="Write to this file. Default: CSV on stdout.")
@click.option("--interval", help="mean or prediction.")
@click.option("--confidence", type=float, help="Default: the fit's.")
@click.option("--unseen", default="error", help="For a level that the fit never saw: error or null.")
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy this column to the result. May be repeated.")
@_where
@_memory_limit
@_json
def predict(model: str, data: list[str], output: str | None, where: str | None, as_json: bool, **options: Any) -> None:
    """Predict new rows from a saved model.

    MODEL is a file from `fit --save`. DATA is files, folders or quoted globs.
    """
    from steelyard.cli.printing import deliver_predictions

    _imports_done()
    predictions = sy.load(model)._predictions(**options)
    source = sy.scan(data, where=where)
    deliver_predictions(predictions, source, output, [Path(model), *source.paths], as_json)


@app.command(cls=_Command)
@click.argument("kind")
@click.argument("file", required=False)
@click.option("--output", "-o", metavar="FILE", help="The same as FILE.")
@click.option("--rows", default=100_000, type=float, metavar="N", help="May be written like 1e7.")
@click.option("--columns", default=10, metavar="N", help="Numeric predictors.")
@click.option("--factors", default="", metavar="N,N", help="Levels of each text column, such as 50,200.")
@click.option("--correlation", default=0.3, help="Between predictors.")
@click.option("--clusters", type=int, metavar="N", help="Add a column of this many ids.")
@click.option("--seed", default=0)
@_json
def simulate(kind: str, file: str | None, output: str | None, factors: str, as_json: bool, **options: Any) -> None:
    """Write synthetic regression data.

    KIND is linear, logistic, poisson or gamma. FILE ends in .parquet, .csv, .tsv, .arrow or .jsonl.
    """
    from steelyard.cli.printing import print_json

    _imports_done()
    target = file or output
    if target is None or (file and output):
        raise SteelyardError("Name one file to write, as in: steelyard simulate logistic data.parquet --rows 1e6")
    counts = [count.strip() for count in factors.split(",") if count.strip()]
    if not all(count.isdecimal() for count in counts):
        raise SteelyardError("--factors takes numbers of levels, such as 50,200.")
    data = sy.simulate(kind, factors=[int(count) for count in counts], **options)
    data.write(target)
    rows = int(options["rows"])
    if as_json:
        truth = [{"term": term, "estimate": value} for term, value in data.coefficients.items()]
        print_json({"rows_used": rows, "notes": [], "table": truth, "output": target})
    else:
        print(printable(f"Wrote {rows:,} rows to {target}"))
