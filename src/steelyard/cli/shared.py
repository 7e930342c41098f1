"""The options and behaviour that commands share."""

import gc
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

import click

from steelyard.cli import STARTED
lazy from steelyard.procedures.stopping.goals import parse_seconds

_EXIT_SECONDS = 0.1
data = click.argument("data", nargs=-1, required=True)
where = click.option(
    "--where",
    multiple=True,
    metavar="EXPR",
    help="Use only rows that meet this condition. May be repeated.",
    callback=lambda context, option, given: (
        " and ".join(f"({one})" for one in given) if given[1:] else next(iter(given), None)
    ),
)
memory_limit = click.option("--memory-limit", metavar="SIZE", help="Such as 2GB. Default: 1GB.")
confidence = click.option("--confidence", default=0.95, help="Of the intervals.")
cluster = click.option("--cluster", metavar="COLUMN", help="Equal values mark rows that are not independent.")
frequency_weights = click.option("--frequency-weights", metavar="COLUMN", help="Counts of identical rows.")
sampling_weights = click.option("--sampling-weights", metavar="COLUMN", help="Inverse chances of selection.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
test = click.option(
    "--test", multiple=True, metavar="HYPOTHESIS", help="Also test a term or an equation. May be repeated."
)
exp = click.option("--exp", is_flag=True, help="Show odds ratios or rate ratios.")
save = click.option("--save", metavar="FILE", help="Save the model, for predict or update.")
plot = click.option("--plot", metavar="FILE", help="Draw a .png, .svg or .pdf.")
plot_kind = click.option("--plot-kind", help="Such as coefficients, path, error or tuning, as the model has them.")


def inference(command: Callable[..., None]) -> Callable[..., None]:
    choices = "Or robust, classical, buckets, blb, bootstrap, subsampling, m-out-of-n or none."
    each = [
        click.option("--inference", default="auto", help=choices),
        click.option("--seed", default=0, help="Of whatever is random."),
        click.option("--gamma", type=float, help="A subset has n ** gamma units. Default: 0.7 or more."),
        click.option(
            "--subsets", type=int, metavar="N", help="For blb, or split-and-conquer. Default: as many as are needed."
        ),
        click.option("--replicates", type=int, metavar="N", help="In all; or for blb, of each subset."),
        click.option("--draws", help="multinomial or poisson."),
    ]
    return _with(each, command)


def resources(command: Callable[..., None]) -> Callable[..., None]:
    each = [
        click.option("--time-limit", metavar="TIME", help="Such as 30s. Reads a sample if it must."),
        click.option("--margin", metavar="SIZE", help="Stop at this half-width, such as 1%."),
        click.option("--executor", metavar="ADDRESS", help="A Dask scheduler, such as tcp://host:8786."),
        click.option("--device", default="cpu", help="Or, for fit, cuda."),
        click.option("--checkpoint", metavar="FOLDER", help="Save progress here, and resume from it."),
        memory_limit,
    ]
    return _with(each, command)


def _with(options: list[Callable[..., Any]], command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(options):
        command = option(command)
    return command


def on_the_clock(options: dict[str, Any]) -> dict[str, Any]:
    """A time limit counts from the start of the command."""
    if options["time_limit"] is None:
        return options
    left = parse_seconds(options["time_limit"]) - (time.monotonic() - STARTED) - _EXIT_SECONDS
    return options | {"time_limit": max(left, 1e-3)}


class Command(click.Command):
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


def end(interrupted: bool) -> None:
    """The estimate so far has been printed, but a script must still learn of the Ctrl-C."""
    if interrupted:
        raise KeyboardInterrupt


def imports_done() -> None:
    """Collect garbage from here on, but never again search what has been imported, not even at exit."""
    gc.freeze()
    gc.enable()
