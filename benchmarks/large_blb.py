"""The large experiment of Kleiner et al.: interval widths of a logistic regression with 3,000 columns and 6M rows.

Needs 7 GB of scratch space.
"""

import time

import numpy as np
from scipy import special

import steelyard as sy
from benchmarks.publishing import peak_bytes, publish, table, verdict
from simulations.support import unfitted
from steelyard.contracts.source import POSITION
from steelyard.engine.driver import driving
from steelyard.engine.resources import Resources
from steelyard.procedures.options import Options
from steelyard.procedures.resampling.coefficients import draw_for, replicate

ROWS, COLUMNS = 6_000_000, 3000
OPTIONS = Options("blb", gamma=0.7, subsets=5, replicates=50)
WIDTH = 2 * special.ndtri(0.975)
# With scikit-learn's default of 1e-4, replicates stop too near their start.
TOLERANCE = 1e-5


def asymptotic_widths(data):
    """The columns are independent standard normals, so the information varies only along the true coefficients."""
    intercept, *slopes = data.coefficients.values()
    length = np.linalg.norm(slopes)
    points, masses = np.polynomial.hermite_e.hermegauss(80)
    chance = special.expit(intercept + length * points)
    zero, one, two = (masses * chance * (1 - chance)) @ points[:, None] ** [0, 1, 2] / masses.sum()
    along = (np.array(slopes) / length) ** 2
    return WIDTH * np.sqrt(((1 - along) / zero + along / (two - one * one / zero)) / ROWS)


def load(frames):
    parts = [(frame.drop("y", POSITION).to_numpy(order="c").astype(np.float32), frame["y"]) for frame in frames]
    return [np.concatenate(lines) for lines in zip(*parts, strict=True)]


def scikit_learn(x, y):
    """Seconds and widths for one subset, each replicate started from the subset's own fit."""
    from sklearn.linear_model import LogisticRegression

    start = time.perf_counter()
    model, rng = LogisticRegression(alpha=0, tol=TOLERANCE, warm_start=True, max_iter=500), np.random.default_rng(0)
    coefficients, intercept, found = model.fit(x, y).coef_.copy(), model.intercept_.copy(), []
    for _ in range(OPTIONS.replicates):
        model.coef_, model.intercept_ = coefficients.copy(), intercept.copy()
        found.append(model.fit(x, y, rng.multinomial(ROWS, np.full(len(y), 1 / len(y)))).coef_[0].copy())
    return time.perf_counter() - start, WIDTH * np.std(found, axis=0, ddof=1)


def main():
    data = sy.simulate("logistic", rows=ROWS, columns=COLUMNS, correlation=0, seed=1)
    truth = asymptotic_widths(data)
    with driving(Resources("3GB")) as driver:
        refit, start = unfitted(data, "binomial", driver.workspace), time.perf_counter()
        drawn = driver.run(draw_for(refit, {}, ROWS ** (OPTIONS.gamma - 1), OPTIONS, driver.workspace))
        drawing, start = time.perf_counter() - start, time.perf_counter()
        widths = WIDTH * driver.run(replicate(refit, drawn, OPTIONS, 0)).errors[1:]
        seconds, peak = time.perf_counter() - start, peak_bytes()
        print(f"drawing {drawing:.0f} s, widths {seconds:.1f} s, {peak / 1e9:.1f} GB", flush=True)
        start = time.perf_counter()
        subset = load(drawn.pools[0].frames(0))
        loading = time.perf_counter() - start
    # Outside the driver, so that BLAS has every core.
    fitting, theirs = scikit_learn(*subset)
    one_subset = loading + fitting
    ratio = OPTIONS.subsets * one_subset / seconds

    def errors(found):
        return [f"{np.mean(found / truth) - 1:+.1%}", f"{np.mean(np.abs(found / truth - 1)):.1%}"]

    rows = [
        ["steelyard", f"{seconds:.0f} s, {peak / 1e9:.1f} GB", *errors(widths)],
        [
            "scikit-learn",
            f"{OPTIONS.subsets * one_subset:.0f} s, from one subset's {loading:.1f} + {fitting:.1f} s",
            *errors(theirs),
        ],
    ]
    footing = (
        f"That is **{ratio:.1f}x**, for a target of 4x in under 4 GB: {verdict(ratio >= 4 and peak < 4e9)}. "
        f"Without scikit-learn's loading, but with ours, it is {OPTIONS.subsets * fitting / seconds:.1f}x. "
        f"Making all the rows and drawing the subsets from them took {drawing:.0f} s before that."
    )
    text = f"{table(['', 'five subsets', 'mean error in width', 'mean absolute error'], rows)}\n\n{footing}"
    print(text)
    publish("docs/benchmarks.md", "large blb", text)


if __name__ == "__main__":
    main()
