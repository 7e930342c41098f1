"""Split and conquer against the lasso on all the rows. `python -m simulations.conquer` rewrites its table."""

import numpy as np
import polars as pl
from scipy.special import expit

import steelyard as sy
from benchmarks.publishing import publish, table

ROWS, COLUMNS, REPETITIONS = 40_000, 100, 20
TRUTH = np.append(np.geomspace(0.1, 1, 10) * (-1.0) ** np.arange(10), np.zeros(COLUMNS - 10))


def sample(rng, family):
    x = 0.7**0.5 * rng.normal(size=(COLUMNS, ROWS)) + 0.3**0.5 * rng.normal(size=ROWS)
    y = rng.random(ROWS) < expit(TRUTH @ x) if family == "binomial" else TRUTH @ x + rng.normal(size=ROWS)
    return pl.DataFrame({"y": y, **{f"x{j}": line for j, line in enumerate(x)}})


def main():
    rows = []
    for family in ("gaussian", "binomial"):
        models = {
            "lasso on all the rows, by BIC": sy.Lasso("y ~ .", family=family, rule="bic", steps=30, frequencies=False),
            "the true columns alone": sy.GLM(f"y ~ {' + '.join(f'x{j}' for j in range(10))}", family=family),
            **{f"{count} subsets": sy.SplitAndConquer("y ~ .", family=family, subsets=count) for count in (4, 20)},
        }
        found = {name: np.zeros((REPETITIONS, COLUMNS)) for name in models}
        for seed in range(REPETITIONS):
            data = sample(np.random.default_rng(seed), family)
            for name, model in models.items():
                slopes = sy.fit(model, data, inference="none").table()["estimate"][1:]
                found[name][seed, : len(slopes)] = slopes
        for name, lines in found.items():
            kept, error = (lines != 0).mean(0), np.linalg.norm(lines - TRUTH, axis=1).mean()
            rows.append([family, name, f"{kept[:10].sum():.1f}", f"{kept[10:].sum():.1f}", f"{error:.3f}"])
            print(*rows[-1], sep="  ", flush=True)
    setting = f"Means of {REPETITIONS} data sets of {ROWS:,} rows, in which 10 of {COLUMNS} correlated columns matter."
    header = ["family", "fit", "true columns kept", "others kept", "distance from the truth"]
    publish("docs/lasso.md", "conquer", f"{table(header, rows)}\n\n{setting}")


if __name__ == "__main__":
    main()
