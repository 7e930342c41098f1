"""Times every other model against its peers, each in a process of its own, and scores all on the same new rows."""

import json
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from benchmarks import rivals, tables
from benchmarks.publishing import cell, data_folder, in_own_process, peak_bytes, publish, table, verdict
from benchmarks.rivals import sklearn

SMALL, LARGE, NEW = 10_000, 1_000_000, 100_000
PATIENCE = 80


def squared(y, found):
    return np.nanmean((y - found) ** 2)


def absolute(y, found):
    return np.mean(np.abs(y - found))


def check(y, found):
    return np.mean((y - found) * (0.9 - (y < found)))


def wrong(y, found):
    return np.mean(y != found)


def log_loss(y, found):
    chances = found if found.ndim == 2 else np.array([1 - found, found]).T
    return -np.mean(np.log(chances[np.arange(len(y)), y]))


@dataclass(frozen=True)
class Job:
    title: str
    data: Callable
    model: Callable
    """Of the steelyard module."""
    loss: Callable
    peers: dict
    options: dict = field(default_factory=dict)
    target: float = 2
    grows: bool = True
    """Whether it is also run on ten times the rows."""
    updates: bool = False
    """Whether steelyard first fits the small input, and then takes the rows as new ones. Peers fit only the new."""
    scaled: bool = False
    """Whether the peers are too slow for more than the small input, and have their time scaled up from that."""

    def path(self, folder, rows):
        return Path(folder) / f"{self.data.__name__}-{rows}.parquet"

    def write(self, folder):
        for seed, rows in enumerate((SMALL, LARGE, NEW)):
            if not (path := self.path(folder, rows)).exists():
                frame = self.data(
                    np.random.default_rng(seed), LARGE if rows == NEW and self.data is tables.wide else rows
                )
                pq.write_table(frame.to_arrow(), path, row_group_size=125_000, use_dictionary=False)


def whole_path(sy, formula, rule, **options):
    """Down to the end of the peers' path, where all are scored."""

    class Path(sy.Lasso):
        rules = (rule,)

        def ladder(self, fitter, downhill):
            return super().ladder(fitter, downhill)[0] * rivals.path_shares(fitter.layout.sparse)

    return Path(formula, rule=rule, frequencies=False, **options)


PLAIN = {"inference": "none"}
SOFTMAX = partial(sklearn, "linear_model.LogisticRegression", "predict_proba", C=np.inf)
PATHS = {"adelie": rivals.adelie_path, "skglm": rivals.skglm_path, "glum": rivals.glum_path}
JOBS = {
    "huber": Job(
        "Huber",
        tables.heavy_tailed,
        lambda sy: sy.Huber("y ~ ."),
        absolute,
        {"scikit-learn": sklearn("linear_model.HuberRegressor"), "statsmodels": rivals.rlm},
    ),
    "quantile": Job(
        "Quantile, 0.9",
        tables.heavy_tailed,
        lambda sy: sy.Quantile("y ~ .", quantile=0.9),
        check,
        {"quantes, smoothed": rivals.conquer, "pyfixest": rivals.pyfixest_quantile, "statsmodels": rivals.quantreg},
    ),
    "additive": Job(
        "Additive, 4 smooths",
        tables.curved,
        lambda sy: "y ~ s(x1) + s(x2) + s(x3) + s(x4)",
        squared,
        {"scikit-learn": rivals.spline_ridge, "pyGAM": rivals.pygam},
    ),
    "loess": Job(
        "Local regression", tables.curved, lambda sy: sy.Loess("y ~ x1"), squared, {"statsmodels": rivals.lowess}
    ),
    "fourier": Job(
        "200 Fourier features",
        tables.curved,
        lambda sy: "y ~ rff(x1, x2, x3, x4)",
        squared,
        {"scikit-learn": rivals.fourier_ridge},
        PLAIN,
    ),
    "multinomial": Job(
        "Multinomial, 5 classes, no errors",
        tables.classes,
        lambda sy: sy.GLM("y ~ .", family="multinomial"),
        log_loss,
        {"scikit-learn": SOFTMAX()},
        PLAIN,
    ),
    "multinomial-errors": Job(
        "The same with robust errors",
        tables.classes,
        lambda sy: sy.GLM("y ~ .", family="multinomial"),
        log_loss,
        {"statsmodels": rivals.mnlogit},
    ),
    "multinomial-lasso": Job(
        "Multinomial lasso, one penalty",
        tables.classes,
        lambda sy: sy.Lasso("y ~ .", family="multinomial", penalty=1e-3, frequencies=False),
        log_loss,
        {"adelie": rivals.adelie_multinomial},
    ),
    "svm": Job(
        "SVM, one penalty",
        tables.binary,
        lambda sy: sy.SVM("y ~ .", penalty=1e-4),
        wrong,
        {"scikit-learn": partial(rivals.svc, dual=False)},
    ),
    "bayes": Job(
        "Naive Bayes, 5 classes",
        tables.classes,
        lambda sy: sy.NaiveBayes("y ~ ."),
        log_loss,
        {"scikit-learn": sklearn("naive_bayes.GaussianNB", "predict_proba")},
    ),
    "lda": Job(
        "LDA, 5 classes",
        tables.classes,
        lambda sy: sy.LDA("y ~ ."),
        log_loss,
        {"scikit-learn": sklearn("discriminant_analysis.LinearDiscriminantAnalysis", "predict_proba", solver="lsqr")},
    ),
    "text-bayes": Job(
        "Naive Bayes on text",
        tables.prose,
        lambda sy: sy.NaiveBayes("y ~ text(text)"),
        wrong,
        {"scikit-learn": rivals.text_bayes},
    ),
    "text-svm": Job(
        "SVM on text, one penalty",
        tables.prose,
        lambda sy: sy.SVM("y ~ text(text)", penalty=1e-4),
        wrong,
        {"scikit-learn": partial(rivals.svc, prepare=rivals.hashed, dual=False)},
    ),
    "stepwise": Job(
        "Stepwise, 50 columns, 5 folds",
        tables.few_matter,
        lambda sy: sy.Stepwise("y ~ .", folds=5, steps=20),
        squared,
        {"scikit-learn's OMP": sklearn("linear_model.OrthogonalMatchingPursuitCV", max_iter=20)},
    ),
    "conquer": Job(
        "Split and conquer, logistic, 50 columns",
        tables.few_matter_binary,
        lambda sy: sy.SplitAndConquer("y ~ .", family="binomial"),
        log_loss,
        {"adelie": rivals.adelie_bic},
    ),
    "rare": Job(
        "5% of negatives, 5M rows",
        tables.rare,
        lambda sy: sy.GLM("y ~ .", family="binomial"),
        log_loss,
        {"Polars and glum": rivals.subsampled},
        {"negatives": 0.05},
    ),
    "online": Job(
        "Online: 4 rates, 15 replicas of each",
        tables.binary,
        lambda sy: sy.Online("y ~ .", family="binomial"),
        log_loss,
        {"river, scaled up from 10,000 rows": rivals.river_race},
        scaled=True,
        target=50,
    ),
    "online-one": Job(
        "Online: one model",
        tables.binary,
        lambda sy: sy.Online("y ~ .", family="binomial", rates=1, replicas=0),
        log_loss,
        {"river": rivals.river},
        target=50,
    ),
    "update": Job(
        "Least squares takes new rows",
        tables.few_matter,
        lambda sy: "y ~ .",
        squared,
        {"scikit-learn, no errors": sklearn("linear_model.LinearRegression"), "statsmodels": rivals.robust_ols},
        updates=True,
    ),
    "sparse-path": Job(
        "Logistic lasso path, 20,000 texts",
        tables.short_prose,
        lambda sy: whole_path(sy, "y ~ text(text)", "deviance", family="binomial"),
        log_loss,
        PATHS,
        target=1,
        grows=False,
    ),
    "wide-path": Job(
        "Lasso path, 500 x 100,000",
        tables.wide,
        lambda sy: whole_path(sy, "y ~ .", "deviance"),
        squared,
        PATHS,
        target=1,
    ),
}

JOBS["wide-cv"] = replace(
    JOBS["wide-path"],
    title="The same, chosen by 5 folds",
    model=lambda sy: whole_path(sy, "y ~ .", "min", folds=5),
    peers={"adelie": rivals.adelie_cv},
    grows=False,
)


def ours(job, paths):
    import steelyard as sy

    fit = sy.fit(job.model(sy), job.path(paths[0].parent, SMALL) if job.updates else paths, **job.options)
    fit = fit.update(paths) if job.updates else fit

    def predict(new):
        found = fit.predict(new)
        return found[:, 1:].to_numpy() if job.loss is log_loss and found.width > 1 else found["prediction"].to_numpy()

    return predict


def contest(name, key, folder, copies):
    """A peer reads the file into memory first, on the clock. A first run, to import and compile, is not timed."""
    job, seconds = JOBS[key], []
    scaled = job.scaled and name != "steelyard"
    warnings.simplefilter("ignore")
    for path in (job.path(folder, rows) for rows in (SMALL, SMALL, LARGE)[: 3 - scaled]):
        start = time.perf_counter()
        predict = ours(job, [path] * int(copies)) if name == "steelyard" else job.peers[name](pl.read_parquet(path))
        seconds.append(time.perf_counter() - start)
    found, new = (
        {"small": seconds[1], "seconds": seconds[1] * LARGE / SMALL if scaled else seconds[2], "peak": peak_bytes()},
        pl.read_parquet(job.path(folder, NEW)),
    )
    print(json.dumps(found | {"loss": float(job.loss(new["y"].to_numpy(), predict(new)))}))


def measure(key, folder):
    job, run = JOBS[key], partial(in_own_process, "benchmarks.models", seconds=PATIENCE)
    job.write(folder)
    own, results = run("steelyard", key, folder, 1), {name: run(name, key, folder, 1) for name in job.peers}
    best = min(results.values(), key=lambda result: result["seconds"])
    ratio, ended = min(best["seconds"], np.inf if job.scaled else PATIENCE) / own["seconds"], "loss" in best
    return [
        job.title,
        cell(own),
        "; ".join(f"{name}: {cell(result)}" for name, result in results.items()),
        f"**{'' if ended else 'over '}{ratio:,.1f}x**",
        f"{job.target}x, {verdict(ratio >= job.target)}",
        f"{own['loss']:.5g}" + (f", {best['loss']:.5g}" if ended and not job.scaled else ""),
        f"{min(result.get('small', np.inf) for result in results.values()) / own['small']:,.1f}x" * ended,
        cell(run("steelyard", key, folder, 10, seconds=400)) if job.grows else "",
    ]


def main():
    """Rows are kept beside the data, so that some jobs can be run again alone."""
    folder, keys = data_folder(__doc__, JOBS)
    kept = folder / "models.json"
    rows = json.loads(kept.read_text()) if keys and kept.exists() else {}
    for key in keys or JOBS:
        rows[key] = measure(key, folder)
        print(*rows[key], sep="  ", flush=True)
        kept.write_text(json.dumps(rows))
    if rows.keys() >= JOBS.keys():
        header = ["job", "steelyard", "peers", "ratio", "target", "loss", "small", "ten times the rows"]
        publish("docs/benchmarks.md", "models", table(header, [rows[key] for key in JOBS]))


if __name__ == "__main__":
    main()
