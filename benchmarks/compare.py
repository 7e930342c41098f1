"""`sy.compare` against FLAML, on the same test rows. The two public sets besides flights are in ../shared/data."""

import json
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from benchmarks import tables
from benchmarks.publishing import ROOT, cell, data_folder, in_own_process, peak_bytes, publish, table, verdict

SHARED = ROOT.parent / "shared" / "data"
LARGE, FLAML_SECONDS = 10_000_000, 120


@dataclass(frozen=True)
class Job:
    title: str
    columns: tuple[str, ...]
    split: str = "random"


JOBS = {
    "flights": Job(
        "Flights: late, split by time",
        ("month", "day", "hour", "carrier", "origin", "dest", "distance", "dep_delay"),
        "time:time_hour",
    ),
    "car": Job("Car policies: a claim", ("veh_value", "exposure", "veh_body", "veh_age", "gender", "area", "agecat")),
    "sms": Job("SMS: spam", ("text",)),
    "large": Job("10M simulated rows", (*(f"x{j}" for j in range(1, 21)), "group")),
}


def write(key, folder):
    if (path := folder / f"compare-{key}.parquet").exists():
        return path
    if key == "large":
        blocks = (tables.tangled(np.random.default_rng(seed), 125_000).to_arrow() for seed in range(LARGE // 125_000))
        with pq.ParquetWriter(path, (first := next(blocks)).schema, use_dictionary=["group"]) as writer:
            for block in (first, *blocks):
                writer.write_table(block)
        return path
    source, outcome = {
        "flights": (ROOT / "examples" / "flights.parquet", pl.col("arr_delay") > 15),
        "car": (SHARED / "car_policies.parquet", pl.col("clm")),
        "sms": (SHARED / "sms_spam.parquet", pl.col("label") == "spam"),
    }[key]
    pl.read_parquet(source).with_columns(y=outcome.cast(pl.Int64)).drop_nulls("y").write_parquet(path)
    return path


def ours(job, path, seconds, copies):
    import steelyard as sy

    formula = f"y ~ {' + '.join(job.columns)}"
    sy.compare(formula, pl.read_parquet(path, n_rows=3000), split=job.split)
    start = time.perf_counter()
    race = sy.compare(formula, [path] * copies, split=job.split, time_limit=seconds)
    found = {"seconds": time.perf_counter() - start, "peak": peak_bytes(), "model": race.chosen}
    if copies == 1:
        race.parts(path).write_parquet(path.with_suffix(".parts"))
    # A row without a prediction gets the mean of the others'.
    return found, lambda rows: race.best.predict(rows, unseen="null")["prediction"].fill_null(strategy="mean")


def flaml(job, path, seconds, copies):
    """It gets words as TF-IDF, and time-ordered validation where the split is by time."""
    from flaml import AutoML
    from sklearn.feature_extraction.text import TfidfVectorizer

    learning, words = pl.read_parquet(path.with_suffix(".parts"))["part"] == "learning", TfidfVectorizer()

    def features(rows, learn=False):
        if "text" in job.columns:
            return (words.fit_transform if learn else words.transform)(rows["text"].to_list())
        return rows.select(job.columns).cast({pl.String: pl.Categorical}).to_pandas()

    start, automl, column = time.perf_counter(), AutoML(), job.split.partition(":")[2]
    rows = pl.read_parquet(path).filter(learning)
    rows = rows.sort(column) if column else rows
    settings = {"task": "classification", "metric": "log_loss", "split_type": "time" if column else "auto"}
    if rows.height > 1_000_000:
        # By default it would spend the whole limit on preparing so many rows.
        rows, settings = rows.cast({pl.Float64: pl.Float32}), settings | {"skip_transform": True, "split_ratio": 0.01}
    automl.fit(features(rows, True), rows["y"].to_numpy(), time_budget=seconds, verbose=0, seed=0, **settings)
    found = {"seconds": time.perf_counter() - start, "peak": peak_bytes(), "model": automl.best_estimator}
    return found, lambda new: automl.predict_proba(features(new))[:, 1]


def contest(name, key, path, seconds, copies):
    warnings.simplefilter("ignore")
    path = Path(path)
    found, predict = (ours if name == "steelyard" else flaml)(JOBS[key], path, float(seconds), int(copies))
    rows = pl.read_parquet(path).filter(pl.read_parquet(path.with_suffix(".parts"))["part"] == "test").tail(300_000)
    if copies == "1":
        pl.DataFrame(
            {
                "p": predict(rows),
                "y": rows["y"],
                "stretch": rows["time_hour"].dt.ordinal_day() // 5 if key == "flights" else None,
            }
        ).write_parquet(path.with_suffix(f".{name}"))
    print(json.dumps(found))


def measure(key, path, seconds, theirs):
    import steelyard as sy

    runs = {"steelyard": seconds, "FLAML": theirs}
    own, peer = (in_own_process("benchmarks.compare", name, key, path, t, 1, seconds=600) for name, t in runs.items())
    mine, other = (pl.read_parquet(path.with_suffix(f".{name}")) for name in runs)
    losses = {"ours": "log_loss(y, p)", "theirs": "log_loss(y, q)", "gap": "log_loss(y, p) - log_loss(y, q)"}
    found = sy.estimate(
        losses, mine.with_columns(q=other["p"]), cluster="stretch" if key == "flights" else None, diagnostic=False
    ).table()
    (first, second, gap), lower, upper = found["estimate"], found["lower"][2], found["upper"][2]
    met = lower <= 0 and own["seconds"] <= min(1.1 * seconds, peer["seconds"] / 2 if theirs > seconds else np.inf)
    return [
        JOBS[key].title,
        f"{seconds} s" + f"; FLAML {theirs} s" * (theirs != seconds),
        f"{first:.5f}, {own['model']}: {cell(own)}",
        f"{second:.5f}, {peer['model']}: {cell(peer)}",
        f"{gap:.5f} [{lower:.5f}, {upper:.5f}]",
        verdict(met),
    ]


def main():
    """Rows are kept beside the data, so that some jobs can be run again alone."""
    folder, keys = data_folder(__doc__, JOBS)
    kept = folder / "compare.json"
    rows = json.loads(kept.read_text()) if keys and kept.exists() else {}
    for key in keys or JOBS:
        path, rows[key] = write(key, folder), []
        for limits in [(FLAML_SECONDS // 2 - 5, FLAML_SECONDS)] if key == "large" else [(10, 10), (60, 60)]:
            rows[key].append(measure(key, path, *limits))
            print(*rows[key][-1], sep="  ", flush=True)
        if key == "large":
            grown = in_own_process("benchmarks.compare", "steelyard", key, path, 60, 10, seconds=600)
            rows["grown"] = f"On ten times those rows, with 60 s and the default 1 GB: {cell(grown)}."
        kept.write_text(json.dumps(rows))
    if rows.keys() >= JOBS.keys():
        header = ["job", "limit", "steelyard", "FLAML", "ours less theirs", "target"]
        publish(
            "docs/benchmarks.md",
            "compare",
            f"{table(header, [row for key in JOBS for row in rows[key]])}\n\n{rows['grown']}",
        )


if __name__ == "__main__":
    main()
