"""How often a completion's 95% prediction intervals cover new entries, overall and where ids have few others."""

import numpy as np
import polars as pl

import steelyard as sy
from benchmarks import tables
from benchmarks.matrices import MOVIELENS
from benchmarks.publishing import publish, table

REPETITIONS, _LEAST = 10, 300


def skewed(rng, noise=0.5):
    return tables.ratings(rng, 60_000, 4, True, noise)


def heavy(rng):
    frame = skewed(rng, 0.0)
    return frame.with_columns(
        pl.col("rating") + rng.standard_t(3, frame.height) * 0.3 * rng.lognormal(0, 0.3, 2000)[frame["user"]]
    )


SCENARIOS = {
    "Even counts": (lambda rng: tables.ratings(rng, 60_000, 4, False), {}),
    "Power-law counts": (skewed, {}),
    "The same, with little noise": (lambda rng: skewed(rng, 0.05), {}),
    "Heavy tails, and noisier users": (heavy, {}),
    "The same, robust": (heavy, {"robust": True}),
    "Even counts, proj-ens of 2": (
        lambda rng: tables.ratings(rng, 150_000, 4, False),
        {"divide": "proj-ens", "blocks": 2},
    ),
    "MovieLens": (lambda rng: pl.read_parquet(MOVIELENS).select(user="userId", item="movieId", rating="rating"), {}),
}


def covered(make, options, seed):
    """For a fifth of the entries and all those of some users: whether each is covered, and its ids' fewer entries."""
    frame = make(rng := np.random.default_rng([2, seed]))
    new = (rng.random(frame.height) < 0.2) | (frame["user"].to_numpy() % 50 == seed)
    train, test = frame.filter(~new), frame.filter(new)
    fit = sy.fit(sy.Recommender("rating", user="user", item="item", **options), train, seed=seed)
    found = fit.predict(test, interval="prediction")
    counts = [
        test.join(train.group_by(name).len(), name, "left", maintain_order="left")["len"].fill_null(0)
        for name in ("user", "item")
    ]
    return np.array(
        [test["rating"].is_between(found["lower"], found["upper"]), np.min(counts, 0), counts[0] == 0], float
    )


def main():
    rows = []
    for title, scenario in SCENARIOS.items():
        hits, counts, new = np.hstack([covered(*scenario, seed) for seed in range(REPETITIONS)])
        groups = (new == 0, counts > 30, (counts > 0) & (counts <= 10), (counts == 0) & (new == 0), new == 1)
        rows.append([title, *(f"{100 * hits[own].mean():.1f}" if own.sum() >= _LEAST else "" for own in groups)])
        print(*rows[-1], sep="  ", flush=True)
    header = ["data", "known users", "both ids have over 30 entries", "one has 1 to 10", "new item", "new user"]
    publish("docs/matrices.md", "calibration", table(header, rows))


if __name__ == "__main__":
    main()
