"""How often nominal 95% intervals cover the truth. `python -m simulations.coverage` rewrites the tables in the docs."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

import steelyard as sy
from benchmarks.publishing import publish, table
from simulations import estimates, fits, models, stopping


@dataclass(frozen=True)
class Coverage:
    covered: float
    """Of the intervals that were given. One that is open on a side counts as given."""
    withheld: float
    width: float
    true_width: float

    @classmethod
    def of(cls, rows, truth):
        values, lower, upper = np.array(rows, float).T
        given = np.isfinite(lower) | np.isfinite(upper)
        covered = np.mean(~(lower[given] > truth) & ~(upper[given] < truth)) if given.any() else np.nan
        widths = (upper - lower)[np.isfinite(upper - lower)]
        true_width = np.diff(np.nanquantile(values, [0.025, 0.975]))[0]
        return cls(float(covered), 1 - given.mean(), np.median(widths) if len(widths) else np.nan, true_width)


def measure_fit(scenario, inference, repetitions):
    rows = []
    for seed in range(repetitions):
        data = scenario.make(np.random.default_rng([1, seed]))
        results = sy.fit(scenario.formula, data, inference=inference, **scenario.options).table()
        rows.append(results.filter(term=scenario.term).select("estimate", "lower", "upper").row(0))
    return Coverage.of(rows, scenario.truth)


def measure_estimate(scenario, repetitions, **options):
    data_sets = (scenario.make(np.random.default_rng([1, seed])) for seed in range(repetitions))
    return Coverage.of(
        [scenario.interval(data, seed, **options) for seed, data in enumerate(data_sets)], scenario.truth
    )


def percent(share):
    return "" if np.isnan(share) else f"{100 * share:.1f}"


def fit_row(repetitions, number):
    scenario = fits.SCENARIOS[number]
    robust, auto = (measure_fit(scenario, inference, repetitions) for inference in ("robust", "auto"))
    shares = map(percent, (robust.covered, auto.covered, auto.withheld))
    return [scenario.title, *shares, f"{auto.width / robust.width:.2f}"], auto.covered < scenario.floor


def estimate_row(repetitions, number):
    scenario = estimates.SCENARIOS[number]
    found = measure_estimate(scenario, repetitions)
    plain = measure_estimate(scenario, repetitions, inference="robust").covered if scenario.quick else np.nan
    width = found.width / found.true_width
    cells = [
        scenario.title,
        *map(percent, (plain, found.covered, found.withheld)),
        "" if np.isnan(width) else f"{width:.2f}",
    ]
    return cells, found.covered < scenario.floor or (scenario.narrow and width > 1.1)


def stopping_row(repetitions, number):
    scenario = stopping.SCENARIOS[number]
    found = [scenario.stopped(seed) for seed in range(repetitions)]
    coverage = Coverage.of([row for row, _ in found], scenario.truth)
    shares = (coverage.covered, coverage.withheld, np.median([share for _, share in found]))
    return [
        scenario.title,
        *map(percent, shares),
        f"{coverage.width / coverage.true_width:.2f}",
    ], coverage.covered < 0.93


def model_row(repetitions, number):
    """A band's coverage is the mean over its points."""
    scenario = models.SCENARIOS[number]
    lines = [scenario.errors(np.random.default_rng([1, seed]), seed) for seed in range(repetitions)]
    found = Coverage.of(np.vstack(lines), 0.0)
    width = f"{found.width / found.true_width:.2f}" * (len(lines[0]) == 1)
    return [scenario.title, percent(found.covered), percent(found.withheld), width], found.covered < scenario.floor


SUITES = {
    "models": (models, model_row, ["covers, %", "withheld, %", "width"]),
    "stopping": (stopping, stopping_row, ["covers, %", "withheld, %", "rows read, %", "width"]),
    "coverage": (
        fits,
        fit_row,
        ["`robust` covers, %", "`auto` covers, %", "withheld, %", "`auto` width over `robust`"],
    ),
    "estimates": (estimates, estimate_row, ["`robust` covers, %", "covers, %", "withheld, %", "width"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repetitions", type=int, default=1000)
    parser.add_argument("--only", choices=SUITES, help="one of the tables")
    arguments, missed = parser.parse_args(), []
    repetitions = arguments.repetitions
    # These jobs are too small for threads to help, so each core takes a scenario of its own.
    os.environ |= {"POLARS_MAX_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for name in [arguments.only] if arguments.only else SUITES:
            (module, measure, header), rows = SUITES[name], []
            # The slowest come last in their lists, and are started first.
            for cells, failed in pool.map(partial(measure, repetitions), reversed(range(len(module.SCENARIOS)))):
                print(*cells, sep="  ", flush=True)
                rows.insert(0, cells)
                missed += cells[:1] * bool(failed)
            error = 100 * (0.95 * 0.05 / repetitions) ** 0.5
            footing = (
                f"{repetitions:,} seeded repetitions each, so a figure near 95 has a standard error of {error:.1f}."
            )
            page = "docs/stopping.md" if name == "stopping" else "docs/error-bars.md"
            publish(page, name, f"{table(['scenario', *header], rows)}\n\n{footing}")
    if missed:
        sys.exit(f"Below the floor, or too wide: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
