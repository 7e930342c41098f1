"""The `recommend` command."""

import sys
import warnings
from typing import Any

import click

import steelyard as sy
from steelyard.cli import shared
from steelyard.contracts.errors import SteelyardError, printable, quoted
lazy from steelyard.cli.printing import print_json, print_table
lazy from steelyard.sources.writing import check_output, write_frames


def _history(given: tuple[str, ...], file: str | None, implicit: bool) -> Any:
    if not given:
        return file
    if file is not None:
        raise SteelyardError("Give --history or --history-file, but not both.")
    pairs = [text.rpartition("=") for text in given]
    if implicit and not all(equals for _, equals, _ in pairs):
        return list(given)
    if strays := [value for _, equals, value in pairs if not equals]:
        raise SteelyardError(f"--history takes ITEM=RATING, such as 318=4.5, not {quoted(strays[0])}.")
    if len(found := {item: value for item, _, value in pairs}) < len(pairs):
        raise SteelyardError("--history names an item more than once.")
    return found


def _found(
    fit: sy.RecommenderFit, similar: str | None, output: str | None, inputs: list[str], options: dict[str, Any]
) -> Any:
    if similar is None:
        history = _history(options.pop("history", ()), options.pop("history_file", None), fit._predictor.implicit)
        return fit.recommend(history=history, output=output, **options)
    if strays := options.keys() - {"n", "among", "least"}:
        raise SteelyardError(f"--similar takes no --{min(strays).replace('_', '-')}.")
    found = fit.similar(similar, **options)
    if output is not None:
        write_frames(iter([found]), output, inputs)
    return found


@click.command(cls=shared.Command)
@click.argument("model")
@click.option("--user", multiple=True, metavar="ID", help="May be repeated. Default: every user.")
@click.option(
    "--history", multiple=True, metavar="ITEM=RATING", help="Of a new user; if implicit, just ITEM. May be repeated."
)
@click.option("--history-file", metavar="FILE", help="The same, as a table with the model's columns.")
@click.option("--similar", metavar="ITEM", help="List the items that are most like this one.")
@click.option("--n", "-n", default=10, metavar="N", help="Items for each.")
@click.option("--among", multiple=True, metavar="ITEM", help="Choose only from these. May be repeated.")
@click.option("--least", type=int, metavar="N", help="Choose only items with so many entries. Default: 5 for ratings.")
@click.option("--interval", help="prediction.")
@click.option("--confidence", type=float, help="Default: the fit's.")
@click.option("--output", "-o", metavar="FILE", help="Write to this file. Default: CSV on stdout.")
@shared.as_json
def recommend(model: str, similar: str | None, output: str | None, as_json: bool, **options: Any) -> None:
    """List the best items that users have not seen.

    MODEL is a file from `fit --model recommender --save`.
    """
    fit, options = sy.load(model), {name: value for name, value in options.items() if value not in (None, ())}
    shared.imports_done()
    if not isinstance(fit, sy.RecommenderFit):
        raise SteelyardError(f"{model} is not a recommender. Make one with: fit --model recommender.")
    inputs = [model, *(sy.scan(file).paths if (file := options.get("history_file")) else ())]
    if output is not None:
        check_output(output, inputs)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        found = _found(fit, similar, output, inputs, options)
    notes = [str(one.message) for one in caught or ()]
    if as_json:
        table = [] if output else found.to_dicts()
        print_json({"rows_used": fit.rows_used, "notes": notes, "table": table, "output": output})
        return
    sys.stderr.writelines(f"! {printable(note)}\n" for note in notes)
    if output:
        print(printable(f"Wrote {output}"))
    else:
        print_table(found)
