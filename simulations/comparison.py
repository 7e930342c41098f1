"""The comparisons of Kleiner et al., redrawn. `python -m simulations.comparison` rewrites them in the docs."""

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from scipy import special

import steelyard as sy
from benchmarks.publishing import ROOT, publish, table
from simulations.support import unfitted
from steelyard.contracts.plan import run_here
from steelyard.engine.driver import driving
from steelyard.procedures.limits import tail_points
from steelyard.procedures.options import Options
from steelyard.procedures.resampling.coefficients import draw_for, replicate

ROWS, DATA_SETS, TRUTH_SETS, SERIES = 20_000, 5, 2000, 40
GAMMAS = (0.5, 0.6, 0.7, 0.8, 0.9)
TASKS = {"Regression": ("gaussian", 100), "Classification": ("binomial", 10)}
SCHEMES = {"blb": "BLB", "m-out-of-n": "m-out-of-n", "subsampling": "Subsampling"}


def make(family, columns, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROWS, columns))
    return x, rng.normal(x.sum(1), np.sqrt(10)) if family == "gaussian" else (rng.logistic(x.sum(1)) > 0) * 1.0


def true_widths(family, columns):
    """By plain NumPy, independently of the library."""
    found = []
    for seed in range(TRUTH_SETS):
        x, y = make(family, columns, [2, seed])
        x, beta = np.column_stack([np.ones(ROWS), x]), np.append(0.0, np.ones(columns))
        for _ in range(1 if family == "gaussian" else 3):
            mean = x @ beta if family == "gaussian" else special.expit(x @ beta)
            scaled = x if family == "gaussian" else x * np.sqrt(mean * (1 - mean))[:, None]
            beta += np.linalg.solve(scaled.T @ scaled, x.T @ (y - mean))
        found.append(beta[1:])
    # The slopes are exchangeable, so they share one width.
    return float(np.diff(np.quantile(found, [0.025, 0.975]))[0])


def course(family, columns, seed, options, truth):
    """Seconds, and the mean relative error in width, after each batch of replicates."""
    x, y = make(family, columns, [1, seed])
    with driving() as driver:
        refit = unfitted(pl.DataFrame(x).with_columns(y=y), family, driver.workspace)
        drawn = driver.run(draw_for(refit, {}, 1.0, options, driver.workspace))
        found = run_here(replicate(refit, drawn, options, 0))
    roots = [batch.roots[:, 1:] for batch in found.batches]
    if options.inference == "blb":
        widths = np.cumsum([np.diff(tail_points(one, 0.95), axis=0)[0] for one in roots], 0)
        widths /= np.arange(1, len(roots) + 1)[:, None]
    else:
        widths = np.array(
            [np.diff(tail_points(np.concatenate(roots[: k + 1]), 0.95), axis=0)[0] for k in range(len(roots))]
        )
    return [batch.finished - found.started for batch in found.batches], np.abs(widths / truth - 1).mean(1)


def compare():
    figure, rows = Figure(figsize=(12, 6.5), layout="constrained"), []
    for axes, (task, (family, columns)) in zip(
        figure.subplots(2, 3, sharex="row", sharey=True), TASKS.items(), strict=True
    ):
        truth = true_widths(family, columns)

        def average(scheme, gamma=None, family=family, columns=columns, truth=truth):
            sizes = {"subsets": 12, "replicates": 100} if scheme == "blb" else {"replicates": 500}
            runs = [
                course(family, columns, seed, Options(scheme, seed=seed, gamma=gamma, **sizes), truth)
                for seed in range(DATA_SETS)
            ]
            return np.nanmean(runs, axis=0)

        def reached(seconds, errors):
            return f"{errors[-1]:.1%} in {seconds[-1]:.2g} s"

        bootstrap = average("bootstrap")
        for panel, (scheme, name) in zip(axes, SCHEMES.items(), strict=True):
            courses = [average(scheme, gamma) for gamma in GAMMAS]
            for gamma, line in zip(GAMMAS, courses, strict=True):
                panel.plot(*line, label=f"gamma {gamma}")
            panel.plot(*bootstrap, "k--", label="bootstrap")
            panel.set(title=f"{task}: {name}", xscale="log", yscale="log", xlabel="seconds")
            rows.append([task, name, *(reached(*line) for line in courses)])
            print(*rows[-1], sep="  ", flush=True)
        rows.append([task, "Bootstrap", reached(*bootstrap), *[""] * (len(GAMMAS) - 1)])
        axes[0].set_ylabel("relative error in width")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.savefig(ROOT / "docs" / "comparison.png", dpi=80)
    return table(["task", "scheme", *(f"gamma {gamma}" for gamma in GAMMAS)], rows)


def series():
    rows = []
    for name, options in {
        **{f"BLB, gamma {g}": {"inference": "blb", "gamma": g} for g in GAMMAS[1:]},
        "Bootstrap": {"inference": "bootstrap", "interval": "t"},
    }.items():
        found = []
        for seed in range(SERIES):
            data = {
                "x": np.convolve(np.random.default_rng([3, seed]).normal(size=5004), np.ones(5), "valid"),
                "t": np.arange(5000),
            }
            both = (
                sy.estimate("mean(x)", data, seed=seed, diagnostic=False, **options, **blocks)
                for blocks in ({}, {"time": "t", "block_length": 10})
            )
            found.append([result.table()["std_error"][0] * np.sqrt(5000) for result in both])
        rows.append(
            [name, *(f"{mean:.2f} ± {sd:.2f}" for mean, sd in zip(np.mean(found, 0), np.std(found, 0), strict=True))]
        )
    return table(["scheme", "single rows", "stationary blocks"], rows)


if __name__ == "__main__":
    publish("docs/resampling.md", "series", series())
    publish("docs/resampling.md", "comparison", compare())
