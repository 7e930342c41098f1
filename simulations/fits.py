"""Data on which textbook error bars fail. Each scenario makes one data set and names a true coefficient."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import polars as pl
from scipy.special import expit


@dataclass(frozen=True)
class Scenario:
    title: str
    make: Callable[[np.random.Generator], pl.DataFrame]
    term: str
    truth: float
    formula: str = "y ~ x + g"
    options: dict = field(default_factory=dict)
    floor: float = 0.93
    """The coverage that `auto` must reach. Known limits have a lower one, and are stated in the docs."""


def thin_level(rows, outcome, others=2000):
    """A level `rare` of so many rows, whose true effect is zero."""

    def make(rng):
        rare, x = np.arange(others + rows) < rows, rng.normal(size=others + rows)
        return pl.DataFrame({"x": x, "g": np.where(rare, "rare", "common"), "y": outcome(rng, x, rare)})

    return make


def normal(rng, x, rare):
    return x + rng.normal(size=len(x))


def noisier(rng, x, rare):
    return x + rng.normal(size=len(x)) * (1 + 2 * rare)


def skewed_and_noisier(rng, x, rare):
    return x + (rng.exponential(size=len(x)) - 1) * (1 + 2 * rare)


def rare_events(rng, x, rare):
    return rng.random(len(x)) < expit(-4 + 0.5 * x)


def very_rare_events(rng, x, rare):
    return rng.random(len(x)) < expit(-7 + 0.5 * x)


def overdispersed(rng, x, rare):
    return rng.poisson(rng.gamma(2, np.exp(1 + 0.3 * x) / 2))


def clustered(sizes, treated=None, binary=False):
    """Half of the variance of x and of the noise is shared within a cluster. Treatment has no effect."""
    ids = np.repeat(np.arange(len(sizes)), sizes)

    def make(rng):
        def mixed():
            return (rng.normal(size=len(sizes))[ids] + rng.normal(size=len(ids))) / np.sqrt(2)

        x, noise = mixed() if treated is None else (ids < treated).astype(float), mixed()
        return pl.DataFrame({"id": ids, "x": x, "y": noise > 0 if binary else noise})

    return make


def level_in_few_clusters(rng):
    frame = clustered([5] * 2000)(rng)
    return frame.with_columns(g=pl.when(pl.col("id") < 4).then(pl.lit("rare")).otherwise(pl.lit("common")))


def sampled_unequally(rng):
    x = rng.normal(size=20_000)
    y = x + rng.normal(size=len(x))
    chance = 0.01 + 0.15 * expit(y)
    return pl.DataFrame({"x": x, "y": y, "w": 1 / chance}).filter(rng.random(len(x)) < chance)


def _thin(title, rows, outcome, others=2000, floor=0.93, **options):
    return Scenario(title, thin_level(rows, outcome, others), "g[T.rare]", 0.0, options=options, floor=floor)


def _clusters(title, make, **options):
    return Scenario(title, make, "x", 0.0, "y ~ x", {"cluster": "id", **options})


SCENARIOS = [
    Scenario("Least squares, well populated", thin_level(1000, noisier), "x", 1.0),
    *(_thin(f"Least squares, a level with {rows} rows", rows, normal) for rows in (2, 5, 20)),
    _thin("The same with 20 rows, three times as noisy", 20, noisier),
    _thin("The same with 20 rows, noisier and skewed", 20, skewed_and_noisier, floor=0.88),
    _thin("Logistic, 2% events, a level with 20 rows", 20, rare_events, 10_000, family="binomial"),
    _thin("Logistic, 2% events, a level with 200 rows", 200, rare_events, 10_000, family="binomial"),
    _thin("Logistic, 0.1% events, a level with 1,000 rows", 1000, very_rare_events, 20_000, family="binomial"),
    _thin("Poisson on overdispersed counts, a level with 5 rows", 5, overdispersed, family="poisson"),
    Scenario("Unequal sampling weights", sampled_unequally, "x", 1.0, "y ~ x", {"sampling_weights": "w"}),
    _clusters("500 even clusters", clustered([10] * 500)),
    _clusters("10 unequal clusters", clustered(np.geomspace(10, 600, 10).astype(int))),
    _clusters(
        "Logistic, 10 unequal clusters",
        clustered(np.geomspace(10, 600, 10).astype(int), binary=True),
        family="binomial",
    ),
    _clusters("3 of 50 clusters treated", clustered([30] * 50, treated=3)),
    _clusters("One of 50 clusters holds half the rows", clustered([1470] + [30] * 49)),
    _clusters("One of 1,000 clusters holds half the rows", clustered([2997] + [3] * 999)),
    Scenario("A level in 4 of 2,000 clusters", level_in_few_clusters, "g[T.rare]", 0.0, options={"cluster": "id"}),
]
