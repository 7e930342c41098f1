"""Times `estimate` against bootstraps in memory, and rewrites the figures in the docs."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from benchmarks.publishing import ENVIRONMENT, ROOT, cell, data_folder, peak_bytes, publish, python_for, table, verdict

ROWS, SMALL, REPLICATES = 10_000_000, 1000, 1000
# A peer's time for 1,000 replicates is drawn as a straight line through its times for these.
FEW = (2, 8)


def weighted_mean(frame, weights):
    return frame["amount"].to_numpy() @ weights / weights.sum()


def auc(event, score):
    from sklearn.metrics import roc_auc_score

    return roc_auc_score(event, score)


# Each has a target, its columns, and the same statistic for SciPy and for rapidstats.
CASES = {
    "mean(amount)": (50, ["amount"], np.mean, lambda run, d: run.mean(d["amount"])),
    "sum(amount) / sum(miles)": (
        50,
        ["amount", "miles"],
        lambda a, b: a.sum() / b.sum(),
        lambda run, d: run.run(d, lambda f: f["amount"].sum() / f["miles"].sum(), quiet=True),
    ),
    "median(amount)": (
        100,
        ["amount"],
        np.median,
        lambda run, d: run.run(d, lambda f: f["amount"].median(), quiet=True),
    ),
    "quantile(amount, 0.99)": (
        100,
        ["amount"],
        lambda x: np.quantile(x, 0.99),
        lambda run, d: run.run(d, lambda f: f["amount"].quantile(0.99), quiet=True),
    ),
    "auc(event, score)": (100, ["event", "score"], auc, lambda run, d: run.roc_auc(d["event"], d["score"])),
    "function": (2, ["amount"], np.mean, lambda run, d: run.run(d, lambda f: f["amount"].mean(), quiet=True)),
}
PEERS = {"SciPy": None, "rapidstats": "multinomial", "rapidstats, Poisson": "poisson"}
GROUPED = {"mean(amount)": ["few", "many"], "median(amount)": ["few", "many"]}


def write(folder):
    paths = {codec: Path(folder) / f"intervals-{codec}.parquet" for codec in ("snappy", "zstd")}
    if not paths["zstd"].exists():
        rng = np.random.default_rng(1)
        score = rng.normal(size=ROWS)
        columns = {"amount": rng.lognormal(size=ROWS), "miles": rng.gamma(2, 100, ROWS), "score": score}
        columns |= {
            "event": rng.logistic(score) > 1,
            "few": rng.integers(0, 100, ROWS),
            "many": rng.integers(0, 10**6, ROWS),
        }
        pq.write_table(pl.DataFrame(columns).to_arrow(), paths["snappy"])
        pl.DataFrame(columns).write_parquet(paths["zstd"])
    return paths


def best(job, budget=4.0):
    times = []
    while sum(times) < budget and len(times) < 25:
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return min(times)


def estimate(statistic, data, by=None):
    import steelyard as sy

    options = {"columns": ["amount"]} if statistic == "function" else {}
    return sy.estimate(weighted_mean if options else statistic, data, by=by or None, **options).table()


def worker(statistic, path, copies, by):
    """In a process of its own, for its peak memory."""
    data = [path] * int(copies)
    estimate(statistic, data, by)
    peak = peak_bytes()
    return {"seconds": best(lambda: estimate(statistic, data, by), 2), "peak": peak}


def peer_worker(statistic, path, rows, name):
    """Seconds for 1,000 replicates."""
    import rapidstats
    from scipy import stats

    _, columns, plain, rapid = CASES[statistic]
    frame, small = pl.read_parquet(path, columns=columns, n_rows=int(rows)).rechunk(), int(rows) == SMALL
    arrays = [series.to_numpy() for series in frame]

    def job(count):
        if name != "SciPy":
            return rapid(rapidstats.Bootstrap(count, seed=1, sampling_method=PEERS[name]), frame)
        batch = None if small else 1
        return stats.bootstrap(arrays, plain, paired=True, n_resamples=count, batch=batch, method="percentile")

    if small:
        return best(lambda: job(REPLICATES), 1)
    return np.polyval(np.polyfit(FEW, [best(lambda count=count: job(count), 1) for count in FEW], 1), REPLICATES)


def in_process(*arguments):
    command = [
        python_for("steelyard" if arguments[0] == "ours" else "peer"),
        "-m",
        "benchmarks.intervals",
        *map(str, arguments),
    ]
    return json.loads(subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, check=True, stdout=subprocess.PIPE).stdout)


def ours(statistic, path, copies=1, by=""):
    return in_process("ours", statistic, path, copies, by)


def peers(statistic, path, rows):
    """The fastest, and its time."""
    found = {}
    for name in PEERS:
        # scikit-learn's AUC takes seconds a call, and rapidstats is far ahead.
        if name != "SciPy" or CASES[statistic][2] is not auc or rows == SMALL:
            try:
                found[name] = in_process("peer", statistic, path, rows, name)
            except subprocess.CalledProcessError:
                print(f"{name} failed on {statistic} of {rows:,} rows", flush=True)
    return min(found.items(), key=lambda pair: pair[1])


def sections(folder):
    paths = write(folder)
    path, small = paths["snappy"], pl.read_parquet(paths["snappy"], n_rows=SMALL)
    ratios, growth = [], []
    for statistic, (target, *_) in CASES.items():
        title = "A mean as a function, by BLB" if statistic == "function" else f"`{statistic}`"
        (peer, seconds), one, ten = peers(statistic, path, ROWS), ours(statistic, path), ours(statistic, path, 10)
        small_ratio = peers(statistic, path, SMALL)[1] / best(lambda s=statistic, d=small: estimate(s, d), 1)
        ratio = seconds / one["seconds"]
        ratios.append(
            [
                title,
                cell(one),
                f"{peer}: {seconds:.0f} s",
                f"**{ratio:,.0f}x**",
                f"{target}x, {verdict(ratio >= target)}",
                f"{small_ratio:.1f}x",
            ]
        )
        growth.append([title, cell(one), cell(ten)])
        print(*ratios[-1], cell(ten), sep="  ", flush=True)
    for statistic, groupings in GROUPED.items():
        for by in groupings:
            title = f"`{statistic}` by {'100' if by == 'few' else 'a million'} groups"
            growth.append([title, *(cell(ours(statistic, path, copies, by)) for copies in (1, 10))])
    plain = []
    for codec, file in paths.items():
        mean = pl.scan_parquet(file).select(pl.col("amount").mean())
        pairs = [(best(mean.collect, 0.3), best(lambda f=file: estimate("mean(amount)", f), 0.6)) for _ in range(5)]
        theirs, mine = np.median(pairs, axis=0)
        plain.append(
            [
                codec,
                f"{1000 * mine:.0f} ms",
                f"{1000 * theirs:.0f} ms",
                f"{mine / theirs:.1f}x",
                f"3x, {verdict(mine <= 3 * theirs)}",
            ]
        )
    commands = []
    for statistic in ("mean(amount)", "median(amount)", "auc(event, score)"):
        command = [sys.executable, "-m", "steelyard", "estimate", statistic, str(path)]
        commands.append(
            f"`{statistic}` {best(lambda c=command: subprocess.run(c, check=True, capture_output=True)):.2f} s"
        )
    return {
        "intervals": table(
            ["statistic", "steelyard", "fastest peer", "ratio", "target", "ratio at 1,000 rows"], ratios
        ),
        "interval headline": table(
            ["statistic", "steelyard", "fastest peer", "ratio"], [row[:4] for row in ratios[:5:2]]
        ),
        "plain mean": table(["compression", "steelyard", "Polars", "cost", "target"], plain),
        "interval growth": table(["job", "10M rows", "100M rows"], growth),
        "interval commands": f"As whole commands: {', '.join(commands)}.",
    }


def main(folder):
    for name, text in sections(folder).items():
        publish("README.md" if name == "interval headline" else "docs/benchmarks.md", name, text)


if __name__ == "__main__":
    if work := {"ours": worker, "peer": peer_worker}.get(next(iter(sys.argv[1:]), None)):
        print(json.dumps(work(*sys.argv[2:])))
    else:
        main(data_folder(__doc__)[0])
