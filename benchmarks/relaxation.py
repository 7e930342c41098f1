"""Each convex set's cost in rows and in time, its measured risk, and its projection against CVXPY's."""

import json
import sys
import time

import numpy as np

from benchmarks.publishing import ROOT, in_own_process, publish, table, verdict

CASES = [("cut", 8), ("sparse-pca", 9), ("ordering", 6), ("matching", 8)]
LARGER = [
    ("cut", 16),
    ("cut", 64),
    ("sparse-pca", 16),
    ("sparse-pca", 64),
    ("ordering", 8),
    ("matching", 12),
    ("matching", 64),
]
REFERENCE = ROOT / "tests" / "reference" / "projections.json"
TARGET, POINTS, TRIALS = 10, 5, 200


def members(family, size):
    """All of them, by brute force from the definitions."""
    from itertools import combinations, permutations, product

    if family == "cut":
        found = [np.outer(signs, signs) for signs in product((1.0, -1.0), repeat=size)]
    elif family == "sparse-pca":
        marks = (np.isin(np.arange(size), own) * 1.0 for own in combinations(range(size), round(size**0.5)))
        found = [np.outer(own, own) for own in marks]
    else:
        gaps = np.abs(np.subtract.outer(np.arange(size), np.arange(size)))
        first = (gaps <= 1) * 1.0 if family == "ordering" else np.kron(np.eye(size // 2), [[0, 1.0], [1, 0]])
        found = [first[np.ix_(order, order)] for order in permutations(range(size))]
    found = np.unique(np.array(found) + 0.0, axis=0)
    return found * size / np.linalg.norm(found[0])


def points(family, size):
    rng, every = np.random.default_rng(0), members(family, size)
    return every, every[rng.integers(len(every), size=POINTS)] + rng.normal(size=(POINTS, size, size)) * 0.7


def quickest(project, given):
    """The mean over the points of the best of three runs; and the answers."""
    seconds = np.zeros((3, len(given)))
    for run in seconds:
        found = []
        for at, point in enumerate(given):
            start = time.perf_counter()
            found.append(project(point))
            run[at] = time.perf_counter() - start
    return seconds.min(0).mean(), np.array(found)


def contest(name, family, size, onto):
    """CVXPY compiles the problem once, off the clock, and gets the quickest of its solvers that is accurate."""
    import cvxpy as cp

    every, given = points(family, size := int(size))
    x, y, first = cp.Variable((size, size), symmetric=True), cp.Parameter((size, size)), every[0]
    weights = cp.Variable(len(every), nonneg=True)
    constraints = {
        "l1": lambda: [cp.sum(cp.abs(x)) <= np.abs(first).sum()],
        "hypersimplex": lambda: [x >= 0, x <= first.max(), cp.sum(x) == first.sum()],
        "nuclear": lambda: [cp.normNuc(x) <= np.linalg.norm(first, "nuc")],
        "elliptope": lambda: [x >> 0, cp.diag(x) == 1],
        "hull": lambda: [cp.vec(x, "C") == weights @ every.reshape(len(every), -1), cp.sum(weights) == 1],
    }
    problem = cp.Problem(cp.Minimize(cp.sum_squares(x - y)), constraints[onto]())

    def solver(**options):
        def project(point):
            y.value = point
            problem.solve(warm_start=False, **options)
            return x.value

        return project

    exact = np.array(list(map(solver(solver="SCS", eps=1e-10, max_iters=10**6), given)))
    runs = [quickest(solver(**options), given) for options in ({"solver": "SCS", "eps": 1e-5}, {"solver": "CLARABEL"})]
    seconds = min(seconds for seconds, found in runs if np.abs(found - exact).max() < 1e-3)
    print(json.dumps({"seconds": seconds, "exact": exact.tolist()}))


def speed():
    from steelyard.models.denoising.signals import FAMILIES, Signal

    rows, kept = [], []
    for family, size in CASES:
        for onto in FAMILIES[family]:
            theirs = in_own_process("benchmarks.relaxation", "cvxpy", family, size, onto)
            seconds, found = quickest(Signal(family, size).projection(onto), points(family, size)[1])
            ratio, gap = theirs["seconds"] / seconds, np.abs(found - theirs["exact"]).max()
            times = [f"{1000 * own:.2g} ms" for own in (seconds, theirs["seconds"])]
            rows.append(
                [
                    f"{family}, {size} x {size}",
                    onto,
                    *times,
                    f"**{ratio:.0f}x**",
                    verdict(ratio >= TARGET),
                    f"{gap:.0e}",
                ]
            )
            kept.append(
                {"family": family, "size": size, "onto": onto, "nearest": np.round(theirs["exact"][0], 7).tolist()}
            )
            print(*rows[-1], sep="  ", flush=True)
    REFERENCE.write_text("[\n" + ",\n".join(map(json.dumps, kept)) + "\n]\n")
    return table(["signal", "set", "steelyard", "CVXPY", "ratio", f"{TARGET}x", "difference"], rows)


def measured_risk(signal, onto, rows, trials=TRIALS):
    """With its standard error. The mean of so many rows is drawn directly."""
    rng, project = np.random.default_rng(1), signal.projection(onto)
    means = signal.member + rng.normal(size=(trials, signal.size, signal.size)) / rows**0.5
    losses = [np.square(project(mean) - signal.member).sum() for mean in means]
    return np.mean(losses), np.std(losses) / trials**0.5


def tradeoff():
    import steelyard as sy
    from steelyard.models.denoising.signals import Signal

    rows = []
    for family, size in sorted(CASES + LARGER):
        signal = Signal(family, size)
        copies = signal.member.ravel() + np.random.default_rng(0).normal(size=(size, size * size))
        found = sy.fit(sy.Denoiser("cells", signal=family, noise=1, risk=1), {"cells": copies}).tradeoff()
        for own in found.drop_nulls("seconds").iter_rows(named=True):
            risk, error = measured_risk(signal, own["set"], own["rows_needed"])
            cells = [
                f"{own['complexity']:.1f} ± {own['std_error']:.1f}",
                own["rows_needed"],
                f"{1000 * own['seconds']:.2g} ms",
            ]
            rows.append([f"{family}, {size} x {size}", own["set"], *cells, f"{risk:.2f} ± {error:.2f}"])
            print(*rows[-1], sep="  ", flush=True)
    return table(["signal", "set", "complexity", "rows needed", "projection", "measured risk"], rows)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("tradeoff", "speed"):
        publish("docs/denoising.md", name, globals()[name]())
