"""Divide-Factor-Combine on the simulations of Mackey, Talwalkar and Jordan (2015)."""

import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from unittest.mock import patch

import numpy as np
import polars as pl

import steelyard as sy
from benchmarks.publishing import publish, table, verdict
from steelyard.models.matrices import dividing, tuning

WAYS = (None, "proj-ens", "rp", "rp-ens", "partition", "proj", "nys-ens", "nys")
# Size, the share that is seen, the share of outliers, and the errors that were read off the paper's plots, to 0.01.
SETTINGS = {
    "Completion, 2.4% seen": (10_000, 0.024, 0, (0.03, 0.05, 0.04, 0.04, 0.11, 0.11, 0.11, 0.15)),
    "Completion, 4% seen": (10_000, 0.04, 0, (0.02, 0.03, 0.03, 0.03, 0.06, 0.06, 0.06, 0.09)),
    "Robust, 10% outliers": (1000, 1, 0.1, (0.06, 0.05, 0.06, 0.06, 0.07, 0.07, 0.08, 0.11)),
    "Robust, 40% outliers": (1000, 1, 0.4, (0.11, 0.11, 0.12, 0.12, 0.13, 0.13, 0.14, 0.20)),
}
ALLOWED, TARGET, TRIALS = 0.015, 5, 2


def simulate(size, seen, outliers, seed=0, rank=10, noise=0.1):
    """The entries, and the two factors of the truth."""
    rng = np.random.default_rng(seed)
    left, right = rng.normal(size=(2, size, rank)) * rank**-0.25
    rows, columns = np.divmod(rng.choice(size * size, int(seen * size * size), replace=False), size)
    values = np.einsum("ij,ij->i", left[rows], right[columns]) + rng.normal(0, noise, len(rows))
    values += (rng.random(len(rows)) < outliers) * rng.random(len(rows))
    return pl.DataFrame({"i": rows, "j": columns, "value": values}), (left, right)


def error(fit, truth):
    """The RMSE over the whole matrix, from factors alone."""
    found = [fit.factors(side)[:, 3:].to_numpy().reshape(len(truth[0]), -1) for side in ("row", "column")]
    left, right = np.hstack([found[0], -truth[0]]), np.hstack([found[1], truth[1]])
    return float(np.sqrt(np.sum((left.T @ left) * (right.T @ right)) / len(left) / len(right)))


def model(outliers, divide, solver="nuclear", **options):
    return sy.Completion(
        "value", row="i", column="j", biases=False, robust=bool(outliers), solver=solver, divide=divide, **options
    )


def errors():
    rows = []
    for title, (size, seen, outliers, published) in SETTINGS.items():
        found = np.zeros(len(WAYS))
        for seed in range(TRIALS):
            entries, truth = simulate(size, seen, outliers, seed)
            found += [error(sy.fit(model(outliers, way), entries), truth) / TRIALS for way in WAYS]
        cells = [f"{ours:.3f} ({theirs:.2f})" for ours, theirs in zip(found, published, strict=True)]
        rows.append([title, *cells, verdict((found <= np.add(published, ALLOWED)).all())])
        print(*rows[-1], sep="  ", flush=True)
    return table(["setting", *(way or "undivided" for way in WAYS), f"within {ALLOWED}"], rows)


def clocked(seconds, function):
    def call(*arguments):
        start = time.perf_counter()
        found = function(*arguments)
        seconds.append(time.perf_counter() - start)
        return found

    return call


def clocked_plan(seconds, function):
    def plan(*arguments):
        start = time.perf_counter()
        found = yield from function(*arguments)
        seconds.append(time.perf_counter() - start)
        return found

    return plan


def by_the_papers_measure(entries, solver, **options):
    """On one thread and after the reading: the undivided solve; and dividing, the slowest block and combining."""
    whole, divided, blocks = [], [], []
    with ThreadPoolExecutor(1) as one:
        with patch.object(tuning.Tuner, "solve", clocked_plan(whole, tuning.Tuner.solve)):
            sy.fit(model(0, None, solver, **options), entries, executor=one)
        with (
            patch.object(dividing, "solve_block", clocked(blocks, dividing.solve_block)),
            patch.object(dividing.Divider, "solve", clocked_plan(divided, dividing.Divider.solve)),
            # Otherwise the blocks would be timed while the caller's thread works too.
            patch.object(dividing, "map_tasks", lambda work, label: (yield from ()) or [task() for task in work]),
        ):
            sy.fit(model(0, "proj-ens", solver, **options), entries, executor=one)
    return whole[0], divided[0] - sum(blocks) + max(blocks)


def times():
    (entries, truth), rows = simulate(*SETTINGS["Completion, 4% seen"][:3]), []
    with ProcessPoolExecutor(2, get_context("spawn")) as processes:
        for solver in ("nuclear", "als"):
            cells, walls = [], []
            for executor in (None, processes):
                for way in (None, "proj-ens"):
                    sy.fit(model(0, way, solver), entries[:400_000], executor=executor)
                    fit = clocked(walls, lambda: sy.fit(model(0, way, solver), entries, executor=executor))()  # noqa: B023
                    cells.append(f"{walls[-1]:.1f} s" + f", {error(fit, truth):.3f}" * (executor is None))
            whole, divided = np.min([by_the_papers_measure(entries, solver) for _ in range(3)], 0)
            target = f", target {TARGET}x {verdict(whole >= TARGET * divided)}" * (solver == "nuclear")
            measure = f"{whole:.2f} s against {divided:.2f} s: **{whole / divided:.1f}x**{target}"
            rows.append([solver, *cells[:2], f"{walls[0] / walls[1]:.2f}x", " and ".join(cells[2:]), measure])
            print(*rows[-1], sep="  ", flush=True)
    return table(
        ["solver", "undivided", "proj-ens", "wall-clock ratio", "both, on two processes", "the paper's measure"], rows
    )


if __name__ == "__main__":
    publish("docs/matrices.md", "dividing times", times())
    publish("docs/matrices.md", "dividing errors", errors())
