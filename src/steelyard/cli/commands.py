"""One command a verb, with the same option names as in Python."""

import re
from pathlib import Path
from typing import Any

import click

import steelyard as sy
from steelyard.cli import judging, recommending, shared
from steelyard.cli.models import MODEL_OPTIONS, model_options
from steelyard.contracts.errors import SteelyardError, printable, quoted


@click.group(
    commands=[*judging.COMMANDS, recommending.recommend],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110},
)
@click.version_option(sy.__version__, message="steelyard %(version)s")
def app() -> None:
    """Statistical models with honest error bars, from data of any size."""


@app.command(cls=shared.Command)
@click.argument("formula")
@shared.data
@model_options
@shared.where
@shared.inference
@shared.confidence
@shared.cluster
@shared.frequency_weights
@click.option("--precision-weights", metavar="COLUMN", help="Inverse relative variances.")
@shared.sampling_weights
@click.option("--negatives", type=float, metavar="SHARE", help="For a rare outcome: the share of the others to keep.")
@shared.test
@shared.exp
@shared.save
@shared.resources
@shared.as_json
@shared.plot
@shared.plot_kind
def fit(formula: str, data: list[str], **options: Any) -> None:
    """Fit a regression, or another model.

    FORMULA is such as 'y ~ log(x) + C(group)'; or for a matrix, its column of values.
    DATA is files, folders or quoted globs.
    """
    from steelyard.cli import fitting
    from steelyard.verbs.fit import fit

    shared.imports_done()
    delivery = fitting.Delivery.taken_from(options)
    model, source = fitting.take_model(formula, options, MODEL_OPTIONS), sy.scan(data)
    delivery.check(source.paths, model)
    result = fit(model, source, **shared.on_the_clock(options))
    delivery(result)
    shared.end(result.interrupted)


@app.command(cls=shared.Command)
@click.argument("model")
@shared.data
@shared.where
@shared.test
@shared.exp
@shared.save
@shared.plot
@shared.plot_kind
@shared.memory_limit
@shared.as_json
def update(model: str, data: list[str], **options: Any) -> None:
    """Give new rows to a saved least-squares or online fit.

    MODEL is a file from `fit --save`, which may be named to --save again. DATA is files, folders or quoted globs.
    """
    from steelyard.cli.fitting import Delivery

    shared.imports_done()
    delivery, source = Delivery.taken_from(options), sy.scan(data)
    delivery.check(source.paths)
    delivery(sy.load(model).update(source, **options))


@app.command(cls=shared.Command)
@click.argument("statistic")
@shared.data
@click.option("--also", multiple=True, metavar="STATISTIC", help="Another, from the same passes. May be repeated.")
@click.option("--by", multiple=True, metavar="COLUMN", help="One result for each value. May be repeated.")
@shared.where
@shared.cluster
@click.option("--strata", metavar="COLUMN", help="Groups that were sampled apart.")
@click.option("--time", metavar="COLUMN", help="Orders rows that depend on their neighbours.")
@shared.frequency_weights
@shared.sampling_weights
@shared.confidence
@shared.inference
@click.option("--interval", help="From replicates: t, percentile, basic or bca.")
@click.option("--block-length", type=float, metavar="N", help="With --time. Default: chosen from the data.")
@click.option("--diagnostic/--no-diagnostic", default=None, help="Withhold intervals that cannot be trusted.")
@click.option("--contrast", nargs=2, multiple=True, metavar="A B", help="Also group A less group B. May be repeated.")
@click.option("--ratio", is_flag=True, help="Contrasts divide.")
@click.option("--output", "-o", metavar="FILE", help="Write the whole table to this file.")
@shared.plot
@click.option("--plot-kind", default="intervals", help="Or replicates or convergence.")
@shared.resources
@shared.as_json
def estimate(statistic: str, data: list[str], also: list[str], as_json: bool, **options: Any) -> None:
    """Estimate statistics, with intervals.

    STATISTIC is such as 'median(x)' or 'rate = sum(a) / sum(b)'. DATA is files, folders or quoted globs.
    """
    from steelyard.cli.estimating import Delivery
    from steelyard.verbs.estimate import estimate

    shared.imports_done()
    source = sy.scan(data)
    delivery = Delivery(as_json, *map(options.pop, ("contrast", "ratio", "output", "plot", "plot_kind")))
    delivery.check(source.paths)
    named: dict[str, str] = {}
    for text in (statistic, *also):
        match = re.fullmatch(r"\s*([\w .%-]+?)\s*=(?!=)\s*(.*)", text, re.DOTALL)
        name, text = match.groups() if match else (text, text)
        if named.setdefault(name, text) != text:
            raise SteelyardError(f"Two statistics are named {quoted(name)}.")
    result = estimate(named, source, **shared.on_the_clock(options))
    delivery(result, options["confidence"], source.paths)
    shared.end(result.interrupted)


@app.command(cls=shared.Command)
@click.argument("model")
@shared.data
@click.option("--output", "-o", metavar="FILE", help="Write to this file. Default: CSV on stdout.")
@click.option("--interval", help="mean or prediction.")
@click.option("--confidence", type=float, help="Default: the fit's.")
@click.option("--unseen", default="error", help="For a level that the fit never saw: error or null.")
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy this column to the result. May be repeated.")
@shared.where
@shared.memory_limit
@shared.as_json
def predict(model: str, data: list[str], output: str | None, where: str | None, as_json: bool, **options: Any) -> None:
    """Predict new rows from a saved model.

    MODEL is a file from `fit --save`. DATA is files, folders or quoted globs.
    """
    from steelyard.cli.printing import deliver_predictions

    shared.imports_done()
    predictions = sy.load(model)._predictions(**options)
    source = sy.scan(data, where=where)
    deliver_predictions(predictions, source, output, [Path(model), *source.paths], as_json)


@app.command(cls=shared.Command)
@click.argument("kind")
@click.argument("file", required=False)
@click.option("--output", "-o", metavar="FILE", help="The same as FILE.")
@click.option("--rows", default=100_000, type=float, metavar="N", help="May be written like 1e7.")
@click.option("--columns", default=10, metavar="N", help="Numeric predictors.")
@click.option("--factors", default="", metavar="N,N", help="Levels of each text column, such as 50,200.")
@click.option("--correlation", default=0.3, help="Between predictors.")
@click.option("--clusters", type=int, metavar="N", help="Add a column of this many ids.")
@click.option("--seed", default=0)
@shared.as_json
def simulate(kind: str, file: str | None, output: str | None, factors: str, as_json: bool, **options: Any) -> None:
    """Write synthetic regression data.

    KIND is linear, logistic, poisson or gamma. FILE ends in .parquet, .csv, .tsv, .arrow or .jsonl.
    """
    from steelyard.cli.printing import print_json

    shared.imports_done()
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
