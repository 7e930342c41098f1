"""Data on which a statistic's textbook interval fails, and large well-behaved data on which it must stay narrow."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import signal, stats

import steelyard as sy


@dataclass(frozen=True)
class Scenario:
    title: str
    make: Callable[[np.random.Generator], dict]
    statistic: Any
    truth: float
    options: dict = field(default_factory=dict)
    floor: float = 0.93
    """The coverage that it must reach. Known limits have a lower one, and are stated in the docs."""
    narrow: bool = False
    """Whether it must be at most 10% wider than the truth."""
    quick: bool = True
    """Whether the tests run some of it."""
    contrast: tuple = ()

    def interval(self, data, seed, **overrides):
        verb, line = (sy.fit, 1) if "~" in str(self.statistic) else (sy.estimate, 0)
        result = verb(self.statistic, data, seed=seed, **self.options | overrides)
        result = result.contrast(*self.contrast) if self.contrast else result
        return result.table().select("estimate", "lower", "upper").row(line)


def normal(rows):
    return lambda rng: {"x": rng.normal(size=rows)}


def lognormal(rows):
    return lambda rng: {"x": rng.lognormal(0, 2, rows)}


def revenue(rng):
    return {"x": (rng.random(10_000) < 0.002) * rng.lognormal(size=10_000)}


def in_clusters(rng, sizes):
    """Standard normal values, half of whose variance is shared within a cluster."""
    ids = np.repeat(np.arange(len(sizes)), sizes)
    return ids, (rng.normal(size=len(sizes))[ids] + rng.normal(size=len(ids))) / np.sqrt(2)


def whales(rng):
    ids, z = in_clusters(rng, np.minimum(rng.pareto(1.1, 500) + 1, 10**5).astype(int))
    return {"id": ids, "x": np.exp(z), "one": np.ones(len(z))}


def clustered(convert, clusters=200, size=25):
    def make(rng):
        ids, z = in_clusters(rng, rng.poisson(size, clusters))
        return {"id": ids, "x": convert(z), "side": rng.integers(0, 2, len(z))}

    return make


def scored(rows, share):
    def make(rng):
        event = rng.random(rows) < share
        return {"y": event, "x": rng.normal(size=rows) + 1.5 * event}

    return make


def surveyed(rng):
    stratum = np.repeat(np.arange(4), [100, 200, 400, 800])
    return {
        "stratum": stratum,
        "x": stratum + rng.exponential(size=len(stratum)),
        "w": 1 / np.bincount(stratum)[stratum],
    }


def autoregressive(rng):
    return {"x": signal.lfilter([1], [1, -0.7], rng.normal(size=20_100))[100:], "t": np.arange(20_000)}


def logistic(columns):
    def make(rng):
        x = rng.standard_normal((columns, 100_000), np.float32)
        return {"y": rng.logistic(x.sum(0) / np.sqrt(columns)) > 0, **{f"x{j}": line for j, line in enumerate(x)}}

    return make


def mean(frame, weights):
    return frame["x"].to_numpy() @ weights / weights.sum()


def log_mean_square(frame, weights):
    return np.log(frame["x"].to_numpy() ** 2 @ weights / weights.sum())


def percentile(frame, weights):
    x = frame["x"].to_numpy()
    top = np.argpartition(x, -len(x) // 100)[-len(x) // 100 :]
    top = top[np.argsort(-x[top])]
    return x[top[min(np.searchsorted(np.cumsum(weights[top]), 0.001 * weights.sum()), len(top) - 1)]]


def whole_steps(z):
    return np.floor(8 * np.exp(z))


def _tied(share):
    truth = whole_steps(stats.norm.ppf(share))
    title = f"{100 * share:g}th percentile, tied and clustered"
    return Scenario(title, clustered(whole_steps, 400), f"quantile(x, {share})", truth, {"cluster": "id"})


def _logistic(columns):
    options = {"family": "binomial", "inference": "blb"}
    return Scenario(
        f"BLB of a logistic fit, {columns} columns, n = 100,000",
        logistic(columns),
        "y ~ .",
        columns**-0.5,
        options,
        narrow=True,
        quick=False,
    )


E2, AUC, CLUSTERED = np.exp(2), stats.norm.cdf(1.5 / np.sqrt(2)), {"cluster": "id"}
SCENARIOS = [
    Scenario("Mean of normal, n = 300,000", normal(300_000), "mean(x)", 0, narrow=True),
    Scenario("Median of normal, n = 300,000", normal(300_000), "median(x)", 0, narrow=True),
    Scenario("Standard deviation of normal, n = 5,000", normal(5000), "sd(x)", 1, narrow=True),
    Scenario(
        "Interquartile range, n = 5,000",
        normal(5000),
        "quantile(x, 0.75) - quantile(x, 0.25)",
        2 * stats.norm.ppf(0.75),
        narrow=True,
    ),
    Scenario(
        "Trimmed mean of Cauchy, n = 5,000",
        lambda rng: {"x": rng.standard_cauchy(5000)},
        "trimmed_mean(x, 0.2)",
        0,
        narrow=True,
    ),
    Scenario(
        "Correlation of normals, n = 30",
        lambda rng: dict(zip("xy", np.cumsum(rng.normal(size=(2, 30)), 0), strict=True)),
        "correlation(x, y)",
        0.5**0.5,
    ),
    Scenario("AUC, n = 20,000", scored(20_000, 0.3), "auc(y, x)", AUC, narrow=True),
    Scenario("AUC, 20 events", scored(1000, 0.02), "auc(y, x)", AUC),
    Scenario("Mean of lognormal (sigma 2), n = 200,000", lognormal(200_000), "mean(x)", E2),
    Scenario("The same, n = 2,000", lognormal(2000), "mean(x)", E2),
    Scenario("The same, n = 2,000, by `buckets`", lognormal(2000), "mean(x)", E2, {"inference": "buckets"}, 0.9),
    Scenario("The same, n = 200", lognormal(200), "mean(x)", E2, floor=0.88),
    Scenario("The same, n = 30", lognormal(30), "mean(x)", E2, floor=0.8),
    Scenario("Revenue with 20 paying rows", revenue, "mean(x)", 0.002 * np.exp(0.5)),
    Scenario("Ratio, cluster sizes Pareto(1.1)", whales, "sum(x) / sum(one)", np.exp(0.5), CLUSTERED),
    Scenario(
        "Mean in strata, with sampling weights",
        surveyed,
        "mean(x)",
        2.5,
        {"strata": "stratum", "sampling_weights": "w"},
        narrow=True,
    ),
    Scenario(
        "Contrast of groups that share clusters",
        clustered(np.exp),
        "mean(x)",
        0,
        {"by": "side", **CLUSTERED},
        contrast=(0, 1),
    ),
    Scenario("Proportion with one expected success", lambda rng: {"x": rng.random(1000) < 0.001}, "mean(x)", 0.001),
    Scenario(
        "Proportion of 0.2%, clustered", clustered(lambda z: z > stats.norm.isf(0.002)), "mean(x)", 0.002, CLUSTERED
    ),
    _tied(0.95),
    _tied(0.99),
    Scenario(
        "95th percentile, continuous and clustered",
        clustered(lambda z: z),
        "quantile(x, 0.95)",
        stats.norm.ppf(0.95),
        CLUSTERED,
    ),
    Scenario(
        "Mean of an autoregression (0.7), n = 20,000",
        autoregressive,
        mean,
        0,
        {"time": "t", "columns": "x"},
        quick=False,
    ),
    Scenario("A function, n = 40", normal(40), log_mean_square, 0, quick=False),
    Scenario("A function, n = 200,000", normal(200_000), log_mean_square, 0, narrow=True, quick=False),
    Scenario(
        "The same, pieced together from 9 parts",
        normal(200_000),
        log_mean_square,
        0,
        {"memory_limit": "6MB"},
        narrow=True,
        quick=False,
    ),
    Scenario(
        "Mean of lognormal (sigma 2) as a function, n = 200,000", lognormal(200_000), mean, E2, floor=0.88, quick=False
    ),
    Scenario(
        "99.9th percentile as a function, n = 200,000",
        normal(200_000),
        percentile,
        stats.norm.ppf(0.999),
        floor=0.88,
        quick=False,
    ),
    _logistic(20),
    _logistic(100),
]
