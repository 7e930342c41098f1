"""Times cross-validated lasso paths against peers, each in a process of its own."""

import json
import time
import warnings

import numpy as np
import polars as pl

from benchmarks.cases import Case
from benchmarks.publishing import (
    cell,
    data_folder,
    in_own_process,
    peak_bytes,
    publish,
    table,
    verdict,
)

# Each has its folds, its penalties and its peers.
JOBS = {
    "linear": (Case("Lasso", "linear", 20, 1_000_000, 200, ()), 10, 100, ["LassoCV"]),
    "logistic": (Case("Logistic lasso", "logistic", 3, 200_000, 200, ()), 5, 50, ["adelie", "glum", "skglm"]),
}
LEAST_SHARE = 1e-4


def ours(frame, case, folds, steps):
    import steelyard as sy

    fit = sy.fit(sy.Lasso("y ~ .", family=case.family, folds=folds, steps=steps), frame)
    return fit.penalty, fit.table()["estimate"].to_numpy()


def theirs(name, frame, case, folds, steps):
    """Standardised, as glmnet does it."""
    x, y = frame.drop("y").to_numpy(order="fortran", writable=True), frame["y"].to_numpy().astype(float)
    centres, scales = x.mean(0), x.std(0)
    x -= centres
    x /= scales
    penalties = np.abs(x.T @ y).max() / len(y) * np.geomspace(1, LEAST_SHARE, steps)
    penalty, intercept, slopes = PEERS[name](x, y, folds, penalties)
    return penalty, np.append(intercept - slopes / scales @ centres, slopes / scales)


def lasso_cv(x, y, folds, penalties):
    from sklearn.linear_model import LassoCV

    model = LassoCV(alphas=penalties, cv=folds, precompute=True, copy_X=False).fit(x, y)
    return model.alpha_, model.intercept_, model.coef_


def adelie(x, y, folds, penalties):
    import adelie as ad

    options = {"progress_bar": False, "early_exit": False, "n_threads": 2}
    glm = ad.glm.binomial(y)
    found = ad.cv_grpnet(x, glm, n_folds=folds, lmda_path_size=len(penalties), min_ratio=LEAST_SHARE, seed=0, **options)
    state = ad.grpnet(x, glm, lmda_path=found.lmdas[: found.best_idx + 1], **options)
    return state.lmdas[-1], state.intercepts[-1], state.betas[-1].toarray()[0]


def glum(x, y, folds, penalties):
    from glum import GeneralizedLinearRegressorCV

    model = GeneralizedLinearRegressorCV(family="binomial", l1_ratio=1.0, alphas=penalties, cv=folds).fit(x, y)
    return model.alpha_, model.intercept_, model.coef_


def skglm(x, y, folds, penalties):
    from skglm import SparseLogisticRegression

    def path(rows, penalties):
        model, some = SparseLogisticRegression(warm_start=True, tol=1e-5), np.asfortranarray(x[rows])
        return [model.set_params(alpha=one).fit(some, y[rows]).coef_[0].copy() for one in penalties], model

    fold, losses = np.arange(len(y)) % folds, np.zeros(len(penalties))
    for number in range(folds):
        slopes, model = path(fold != number, penalties)
        eta = x[fold == number] @ np.array(slopes).T + model.intercept_
        losses += (np.logaddexp(0, eta) - y[fold == number, None] * eta).sum(0)
    slopes, model = path(slice(None), penalties[: losses.argmin() + 1])
    return penalties[losses.argmin()], model.intercept_, slopes[-1]


PEERS = {"LassoCV": lasso_cv, "adelie": adelie, "glum": glum, "skglm": skglm}


def contest(name, job, folder, copies):
    """A peer reads the file into memory first, on the clock."""
    case, folds, steps, _ = JOBS[job]
    warnings.simplefilter("ignore")
    for path in (case.small().path(folder), case.path(folder)):
        start = time.perf_counter()
        if name == "steelyard":
            penalty, coefficients = ours([path] * int(copies), case, folds, steps)
        else:
            penalty, coefficients = theirs(name, pl.read_parquet(path), case, folds, steps)
    found = {"seconds": time.perf_counter() - start, "peak": peak_bytes(), "penalty": float(penalty)}
    print(json.dumps(found | {"coefficients": np.ravel(coefficients).tolist()}))


def run(name, job, folder, copies=1):
    return in_own_process("benchmarks.lasso", name, job, folder, copies)


def excess(case, folder, result):
    """Of a peer's objective over ours, at the penalty that the peer chose."""
    import steelyard as sy

    frame, penalty = pl.read_parquet(case.path(folder)), result["penalty"]
    x, y = frame.drop("y").to_numpy(), frame["y"].to_numpy()
    own = sy.fit(sy.Lasso("y ~ .", family=case.family, penalty=penalty, frequencies=False), frame).table()["estimate"]

    def objective(point):
        eta = point[0] + x @ point[1:]
        loss = (y - eta) ** 2 / 2 if case.kind == "linear" else np.logaddexp(0, eta) - y * eta
        return loss.mean() + penalty * np.abs(point[1:]) @ x.std(0)

    return objective(np.array(result["coefficients"])) - objective(own.to_numpy())


def main():
    folder, jobs = data_folder(__doc__, JOBS)
    rows = []
    for job in jobs or JOBS:
        case, folds, steps, peers = JOBS[job]
        case.write(folder)
        case.small().write(folder)
        results = {name: run(name, job, folder) for name in ["steelyard", *peers]}
        fastest = min(peers, key=lambda name: results[name]["seconds"])
        ratio = results[fastest]["seconds"] / results["steelyard"]["seconds"]
        rows.append(
            [
                f"{case.title}, {case.rows:,} x {case.columns}, {folds} folds x {steps}",
                cell(results["steelyard"]),
                "; ".join(f"{name}: {cell(results[name])}" for name in peers),
                f"**{ratio:.1f}x**",
                f"{case.target}x, {verdict(ratio >= case.target)}",
                f"{excess(case, folder, results[fastest]):.0e}",
                cell(run("steelyard", job, folder, 10)),
            ]
        )
        print(*rows[-1], sep="  ", flush=True)
    if not jobs:
        header = ["job", "steelyard", "peers", "ratio", "target", "peer's objective less ours", "ten times the rows"]
        publish("docs/benchmarks.md", "lasso", table(header, rows))


if __name__ == "__main__":
    main()
