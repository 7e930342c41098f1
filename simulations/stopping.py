"""Scenarios for calls that stop early, on files of 600,000 rows in 200 row groups."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import special

import steelyard as sy

ROWS, GROUP_ROWS = 600_000, 3000
BURST = 0.01
# A limit that leaves time for the first sample only, on any machine.
NO_TIME = 1e-3


@dataclass(frozen=True)
class Scenario:
    title: str
    make: Callable
    spec: str
    truth: float
    options: dict

    def stopped(self, seed):
        """The last line's estimate and limits, and the share that was read."""
        with tempfile.TemporaryDirectory() as folder:
            path, columns = Path(folder, "data.parquet"), self.make(np.random.default_rng([1, seed]))
            pq.write_table(pa.table(columns), path, GROUP_ROWS, compression="none", use_dictionary=False)
            result = (sy.fit if "~" in self.spec else sy.estimate)(self.spec, path, seed=seed, **self.options)
        return result.table().select("estimate", "lower", "upper").row(-1), result.share_read


def in_burst(rng):
    start = rng.integers(0, ROWS * (1 - BURST))
    return (np.arange(ROWS) >= start) & (np.arange(ROWS) < start + ROWS * BURST)


def sorted_lognormal(sigma):
    return lambda rng: {"y": np.sort(rng.lognormal(0, sigma, ROWS))}


def burst(rng):
    return {"y": rng.normal(10, 1, ROWS) + 5 * in_burst(rng)}


def skewed_burst(rng):
    return {"y": rng.exponential(1, ROWS) * (1 + 9 * in_burst(rng))}


def event_burst(rng):
    return {"y": (rng.random(ROWS) < 0.05 + 0.5 * in_burst(rng)).astype(np.int8)}


def numbered(rng):
    return {"y": rng.exponential(1, ROWS), "place": np.arange(ROWS)}


def drifting(rng):
    return {"y": rng.normal(10, 1, ROWS) + np.repeat(rng.normal(0, 0.3, ROWS // GROUP_ROWS), GROUP_ROWS)}


def scattered_clusters(rng):
    cluster = rng.integers(0, 60, ROWS)
    return {"y": rng.normal(10, 1, ROWS) + rng.normal(0, 0.3, 60)[cluster], "cluster": cluster}


def sorted_regression(rng):
    x = rng.normal(size=ROWS)
    y = x + rng.lognormal(0, 1, ROWS)
    order = np.argsort(y)
    return {"x": x[order], "y": y[order]}


def margin(size, **options):
    return {"margin": size, **options}


SCENARIOS = [
    Scenario(
        "Mean, normal; margin 0.075%", lambda rng: {"y": rng.normal(10, 1, ROWS)}, "mean(y)", 10, margin("0.075%")
    ),
    Scenario("Mean, row groups with means of their own; margin 1%", drifting, "mean(y)", 10, margin("1%")),
    Scenario(
        "Mean, sorted lognormal (sigma 1); margin 30%", sorted_lognormal(1), "mean(y)", np.exp(0.5), margin("30%")
    ),
    Scenario("Mean, sorted lognormal (sigma 2); margin 30%", sorted_lognormal(2), "mean(y)", np.exp(2), margin("30%")),
    Scenario("The same; time limit", sorted_lognormal(2), "mean(y)", np.exp(2), {"time_limit": NO_TIME}),
    Scenario("Median, sorted lognormal; margin 50%", sorted_lognormal(1), "median(y)", 1, margin("50%")),
    Scenario("Mean, 1% of rows in a burst; margin 1%", burst, "mean(y)", 10 + 5 * BURST, margin("1%")),
    Scenario("The same; time limit", burst, "mean(y)", 10 + 5 * BURST, {"time_limit": NO_TIME}),
    Scenario("Total, skewed, with a burst; margin 5%", skewed_burst, "sum(y)", ROWS * (1 + 9 * BURST), margin("5%")),
    Scenario(
        "Total of the first 30% of rows; time limit",
        numbered,
        "sum(y)",
        0.3 * ROWS,
        {"time_limit": NO_TIME, "where": f"place < {0.3 * ROWS}"},
    ),
    Scenario("Mean of 0/1, with a burst; margin 10%", event_burst, "mean(y)", 0.05 + BURST / 2, margin("10%")),
    Scenario("Mean, 60 clusters; margin 2%", scattered_clusters, "mean(y)", 10, margin("2%", cluster="cluster")),
    Scenario("Slope, sorted by the outcome; margin 0.5", sorted_regression, "y ~ x", 1, margin(0.5)),
    Scenario(
        "Log odds, with a burst; margin 0.2",
        event_burst,
        "y ~ 1",
        special.logit(0.05 + BURST / 2),
        margin(0.2, family="binomial"),
    ),
]
