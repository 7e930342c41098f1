"""What choosing does to a score. `python -m simulations.choosing` rewrites its table."""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
from scipy import special

import steelyard as sy
from benchmarks.publishing import publish, table

COLUMNS, CANDIDATES = 1000, 200


def noise(seed, columns=COLUMNS, candidates=CANDIDATES, rows=240):
    """Lines of the accuracy and its limits: the top candidate's in validation, and the chosen one's in the test."""
    rng = np.random.default_rng([2, seed])
    data = pl.DataFrame(rng.normal(size=(rows, columns)), [f"x{j}" for j in range(columns)])
    groups = np.array_split(data.columns, candidates)
    models = [sy.LDA(f"y ~ {' + '.join(group)}") for group in groups]
    race = sy.compare("y ~ .", data.with_columns(y=rng.random(rows) < 0.5), models=models, score="accuracy", seed=seed)
    return np.array([one.table().select("estimate", "lower", "upper").row(0) for one in (race, race.test)])


def attack(seed, submissions=300, rows=4000):
    """Blum and Hardt's: submit random labels, and then the vote of those that were told they did well."""
    rng, found = np.random.default_rng([3, seed]), []
    y, guesses = rng.random(rows) < 0.5, rng.random((submissions, rows)) < 0.5
    with tempfile.TemporaryDirectory() as folder:
        for ledger in (None, Path(folder) / "ledger.sy"):

            def told(labels, ledger=ledger):
                result = sy.evaluate("p", {"y": y, "p": labels}, outcome="y", score="accuracy", ledger=ledger)
                return result.table().select("estimate", "lower", "upper").row(0)

            scores = np.array([told(labels)[0] for labels in guesses])
            # Against a ledger it pays to heed only the submissions that moved the score.
            good = (scores > 0.5) & ((np.diff(scores, prepend=0) > 0) if ledger else True)
            found.append(told(guesses[good].mean(0) > 0.5 if good.any() else guesses[0]))
    return np.array(found)


def scores(seed, rows=1500, clusters=None):
    """Whether each interval of `evaluate` covers, for the true chances of a logistic model."""

    def made(rng, rows):
        ids = np.arange(rows) // (30 if clusters else 1)
        chance = special.expit(rng.normal(size=rows) - 1 + rng.normal(size=rows)[ids] * bool(clusters))
        luck = special.ndtr((rng.normal(size=rows) + rng.normal(size=rows)[ids]) / 2**0.5)
        return {"p": chance, "y": luck < chance, "id": ids}

    if clusters not in _TRUTHS:
        _TRUTHS[clusters] = sy.evaluate("p", made(np.random.default_rng(0), 3_000_000), outcome="y")
    found = sy.evaluate("p", made(np.random.default_rng([4, seed]), rows), outcome="y", cluster=clusters)
    pairs = [
        (found.table(), _TRUTHS[clusters].table()),
        (found.against_baseline(), _TRUTHS[clusters].against_baseline()),
    ]
    return np.array([truth["estimate"].is_between(own["lower"], own["upper"]).fill_null(False) for own, truth in pairs])


_TRUTHS = {}


def clustered_scores(seed):
    return scores(seed, clusters="id")


def importance(seed, rows=600):
    """Of y = x + noise, predicted by x: shuffling x adds twice its variance to the mean square."""
    rng, line = np.random.default_rng([5, seed]), sy.fit("y ~ x", {"x": [0, 1, 2], "y": [0, 1, 2]}, inference="none")
    x = rng.normal(size=rows)
    found = line.explain({"x": x, "y": x + rng.normal(size=rows)}, score="deviance").table()
    return found["lower"][0] <= 2 <= found["upper"][0]


def of_chance(titles, lines):
    covered, means = ((lines[..., 1] <= 0.5) & (lines[..., 2] >= 0.5)).mean(0), lines[..., 0].mean(0)
    return [
        [title, len(lines), f"{100 * own:.1f}", f"{mean:.3f}"]
        for title, own, mean in zip(titles, covered, means, strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--races", type=int, default=100)
    os.environ |= {"POLARS_MAX_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:

        def repeated(function, count):
            return np.array(list(pool.map(function, range(count), chunksize=max(count // 20, 1))))

        title = f"Noise, {COLUMNS:,} columns, {CANDIDATES} candidates"
        rows = of_chance(
            [f"{title}: the top validation score", "The same: the test"], repeated(noise, parser.parse_args().races)
        )
        rows += of_chance(
            ["300 random submissions and their vote: a plain holdout", "The same: a ledger"], repeated(attack, 20)
        )
        for name, function in (("1,500 rows", scores), ("50 clusters", clustered_scores)):
            for kind, own in zip(
                ("nine scores", "their differences from the baseline"), repeated(function, 1000).mean(0), strict=True
            ):
                rows.append(
                    [f"`evaluate`, {name}: {kind}", 1000, f"{100 * own.min():.1f} to {100 * own.max():.1f}", ""]
                )
                print(name, kind, own)
        rows.append(["Permutation importance, 600 rows", 1000, f"{100 * repeated(importance, 1000).mean():.1f}", ""])
    print(text := table(["scenario", "repetitions", "covers, %", "mean accuracy"], rows))
    publish("docs/compare.md", "choosing", text)


if __name__ == "__main__":
    main()
