"""How often nominal 95% intervals cover the truth. `python -m simulations.coverage` rewrites the table in the docs."""

import argparse
import sys
from dataclasses import dataclass

import numpy as np

import steelyard as sy
from benchmarks.publishing import publish, table
from simulations.scenarios import SCENARIOS


@dataclass(frozen=True)
class Coverage:
    covered: float
    """Of the intervals that were given."""
    withheld: float
    width: float


def measure(scenario, inference, repetitions):
    rows = []
    for seed in range(repetitions):
        data = scenario.make(np.random.default_rng([1, seed]))
        results = sy.fit(scenario.formula, data, inference=inference, **scenario.options).table()
        rows.append(results.filter(term=scenario.term).select("lower", "upper").row(0))
    lower, upper = np.array([row for row in rows if row[0] is not None]).T
    covered = np.mean((lower <= scenario.truth) & (scenario.truth <= upper))
    return Coverage(float(covered), 1 - len(lower) / repetitions, float(np.median(upper - lower)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repetitions", type=int, default=1000)
    repetitions = parser.parse_args().repetitions
    rows, missed = [], []
    for scenario in SCENARIOS:
        robust, auto = (measure(scenario, inference, repetitions) for inference in ("robust", "auto"))
        shares = (f"{100 * share:.1f}" for share in (robust.covered, auto.covered, auto.withheld))
        rows.append([scenario.title, *shares, f"{auto.width / robust.width:.2f}"])
        print(*rows[-1], sep="  ", flush=True)
        missed += [scenario.title] * (auto.covered < scenario.floor)
    header = ["scenario", "`robust` covers, %", "`auto` covers, %", "withheld, %", "`auto` width over `robust`"]
    error = 100 * (0.95 * 0.05 / repetitions) ** 0.5
    footing = f"{repetitions:,} seeded repetitions each, so a figure near 95 has a standard error of {error:.1f}."
    publish("docs/error-bars.md", "coverage", f"{table(header, rows)}\n\n{footing}")
    if missed:
        sys.exit(f"Below the floor: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
