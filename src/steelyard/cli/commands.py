"""One command a verb, with the same option names as in Python."""

from typing import Annotated, Any

import typer

import steelyard as sy
from steelyard.contracts.errors import SteelyardError, printable

app = typer.Typer(
    help="Statistical models with honest error bars, from data of any size.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


Files = Annotated[list[str], typer.Argument(metavar="DATA...", help="Files, folders or quoted globs.")]
Where = Annotated[str | None, _option("Use only rows that meet this condition.", metavar="EXPR")]
MemoryLimit = Annotated[str | None, _option("Such as 2GB. Default: 1GB.", metavar="SIZE")]
Json = Annotated[bool, _option("Print one JSON object.", "--json")]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"steelyard {sy.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    pass


@app.command()
def fit(
    formula: Annotated[str, typer.Argument(metavar="FORMULA", help="Such as 'y ~ log(x) + C(group)'.")],
    data: Files,
    family: Annotated[
        str, _option("gaussian (default), binomial, poisson, gamma, tweedie or negative_binomial.")
    ] = "gaussian",
    link: Annotated[str | None, _option("If not the family's usual one: probit, cloglog, log or inverse.")] = None,
    offset: Annotated[str | None, _option("Added to the linear predictor.", metavar="EXPR")] = None,
    exposure: Annotated[str | None, _option("Its logarithm is added to the linear predictor.", metavar="EXPR")] = None,
    power: Annotated[float | None, _option("Tweedie variance power. Default: 1.5.")] = None,
    theta: Annotated[float | None, _option("Negative binomial shape. Default: estimated.")] = None,
    where: Where = None,
    inference: Annotated[str, _option("auto (default), robust, classical or none.")] = "auto",
    confidence: Annotated[float, _option("Default: 0.95.")] = 0.95,
    cluster: Annotated[str | None, _option("Marks rows that are not independent.", metavar="COLUMN")] = None,
    frequency_weights: Annotated[str | None, _option("Counts of identical rows.", metavar="COLUMN")] = None,
    precision_weights: Annotated[str | None, _option("Inverse relative variances.", metavar="COLUMN")] = None,
    sampling_weights: Annotated[str | None, _option("Inverse chances of selection.", metavar="COLUMN")] = None,
    test: Annotated[
        list[str] | None, _option("Also test a term or an equation. May be repeated.", metavar="HYPOTHESIS")
    ] = None,
    exp: Annotated[bool, _option("Show odds ratios or rate ratios.", "--exp")] = False,
    save: Annotated[str | None, _option("Save the model, for predict.", metavar="FILE")] = None,
    memory_limit: MemoryLimit = None,
    json: Json = False,
) -> None:
    """Fit a regression."""
    from steelyard.cli.printing import print_json
    from steelyard.contracts.output import check_destination

    model = sy.GLM(formula, family=family, link=link, offset=offset, exposure=exposure, power=power, theta=theta)
    source = sy.scan(data, where=where)
    if save is not None:
        check_destination(save, source.paths)
    result = sy.fit(
        model,
        source,
        inference=inference,
        confidence=confidence,
        cluster=cluster,
        frequency_weights=frequency_weights,
        precision_weights=precision_weights,
        sampling_weights=sampling_weights,
        memory_limit=memory_limit,
    )
    tests = [result.test(hypothesis) for hypothesis in test or ()]
    if save is not None:
        result.save(save)
    if not json:
        print(result.summary(exp), *tests, sep="\n\n")
        return
    print_json(
        {
            "rows_used": result.rows_used,
            "notes": result.notes,
            "table": result.table(exp).to_dicts(),
            "rows_dropped": result.rows_dropped,
            "inference": result.inference,
            "confidence": confidence,
            "references": result.references,
            "statistics": result.statistics,
            "tests": [one.table().row(0, named=True) for one in tests],
        }
    )


@app.command()
def predict(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A file from `fit --save`.")],
    data: Files,
    output: Annotated[
        str | None, _option("Write to this file. Default: CSV on stdout.", "--output", "-o", metavar="FILE")
    ] = None,
    interval: Annotated[str | None, _option("mean or prediction.")] = None,
    confidence: Annotated[float | None, _option("Default: the fit's.")] = None,
    unseen: Annotated[str, _option("For a level that the fit never saw: error (default) or null.")] = "error",
    keep: Annotated[
        list[str] | None, _option("Copy this column to the result. May be repeated.", metavar="COLUMN")
    ] = None,
    where: Where = None,
    memory_limit: MemoryLimit = None,
    json: Json = False,
) -> None:
    """Predict new rows from a saved model."""
    from pathlib import Path

    from steelyard.cli.printing import deliver_predictions

    predictions = sy.load(model)._predictions(interval, confidence, unseen, keep or (), memory_limit)
    source = sy.scan(data, where=where)
    deliver_predictions(predictions, source, output, [Path(model), *source.paths], json)


@app.command()
def simulate(
    kind: Annotated[str, typer.Argument(metavar="KIND", help="linear, logistic, poisson or gamma.")],
    file: Annotated[
        str | None, typer.Argument(metavar="FILE", help="Ending in .parquet, .csv, .arrow or .jsonl.")
    ] = None,
    output: Annotated[str | None, _option("The same as FILE.", "--output", "-o", metavar="FILE")] = None,
    rows: Annotated[float, _option("Default: 100000. May be written like 1e7.", metavar="N")] = 100_000,
    columns: Annotated[int, _option("Numeric predictors. Default: 10.", metavar="N")] = 10,
    factors: Annotated[str, _option("Levels of each text column, such as 50,200.", metavar="N,N")] = "",
    correlation: Annotated[float, _option("Between predictors. Default: 0.3.")] = 0.3,
    clusters: Annotated[int | None, _option("Add a column of this many ids.", metavar="N")] = None,
    seed: Annotated[int, _option("Default: 0.")] = 0,
    json: Json = False,
) -> None:
    """Write synthetic regression data."""
    from steelyard.cli.printing import print_json

    target = file or output
    if target is None or (file and output):
        raise SteelyardError("Name one file to write, as in: steelyard simulate logistic data.parquet --rows 1e6")
    counts = [count.strip() for count in factors.split(",") if count.strip()]
    if not all(count.isdecimal() for count in counts):
        raise SteelyardError("--factors takes numbers of levels, such as 50,200.")
    options: dict[str, Any] = {"rows": rows, "columns": columns, "correlation": correlation, "clusters": clusters}
    data = sy.simulate(kind, factors=[int(count) for count in counts], seed=seed, **options)
    data.write(target)
    if json:
        truth = [{"term": term, "estimate": value} for term, value in data.coefficients.items()]
        print_json({"rows_used": int(rows), "notes": [], "table": truth, "output": target})
    else:
        print(printable(f"Wrote {rows:,.0f} rows to {target}"))
