"""Times a fit on a Dask cluster of this machine's cores, and projects from that to a terabyte."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import Executor, Future
from unittest.mock import patch

import numpy as np
import polars as pl

import steelyard as sy
from benchmarks.cases import CASES, Case
from benchmarks.local_cluster import local_cluster
from benchmarks.publishing import ENVIRONMENT, ROOT, data_folder, peak_bytes, publish, table, verdict

MAIN, COPIES = CASES["logistic"], 5
AGAINST_DASK_ML = {
    "20 columns": Case("", "logistic", 10, factors=()),
    "20 columns, and factors of 50 and 200 levels": Case("", "logistic", 10, rows=2_000_000),
}
# Newton's method stops on the change in a coefficient, and L-BFGS on the gradient of the total loss.
SOLVERS = {"lbfgs": 1.0, "newton": 1e-3}
TERABYTE, WORKERS, FILE_BYTES = 1e12, 100, 1e9


def fit(data, **how):
    return sy.fit("y ~ .", data, family="binomial", **how)


def best(call, times=2):
    runs = []
    for _ in range(times):
        start = time.perf_counter()
        runs.append((call(), time.perf_counter() - start))
    return runs[0][0], min(seconds for _, seconds in runs)


def add_pinned_worker(cluster, core, warming):
    cluster.add_workers(1)
    for thread in os.listdir(f"/proc/{cluster.processes[-1].pid}/task"):  # noqa: PTH208
        os.sched_setaffinity(int(thread), {core})
    fit([warming] * 100, executor=cluster.client)


def gap(first, second):
    columns = ["estimate", "std_error"]
    return np.abs(first.table()[columns].to_numpy() / second.table()[columns].to_numpy() - 1).max()


def dask_ml(client, path, case, solver):
    """From the file, which the workers read into memory and keep there. It gives no standard errors."""
    import dask.dataframe as dd
    from dask_ml.linear_model import LogisticRegression

    levels = {name: pl.scan_parquet(path).select(pl.col(name).unique().sort()).collect()[name] for name in case.labels}

    def encode(frame):
        x = np.zeros((len(frame), 1 + case.columns + sum(case.factors) - len(case.factors)))
        x[:, 0], x[:, 1 : 1 + case.columns], start = 1, frame[case.numbers], case.columns
        for name, own in levels.items():
            codes = frame[name].astype("category").cat.set_categories(own.to_list()).cat.codes.to_numpy(int)
            x[np.flatnonzero(codes), start + codes[codes > 0]], start = 1, start + len(own) - 1
        return x

    with client.as_current():
        import dask

        with dask.config.set(scheduler=client.get):
            frame = dd.read_parquet(path, split_row_groups=True)
            x, y = client.persist([frame.map_partitions(encode, meta=np.empty((0, 0))), frame["y"].values])
            x, y = x.compute_chunk_sizes(), y.compute_chunk_sizes()
            model = LogisticRegression(solver=solver, C=1e12, tol=SOLVERS[solver], max_iter=1000, fit_intercept=False)
            return model.fit(x, y).coef_


def against_dask_ml(client, folder):
    rows = []
    for title, case in AGAINST_DASK_ML.items():
        case.write(folder)
        case.small().write(folder)
        ours, seconds = best(lambda: fit(case.path(folder), executor=client))  # noqa: B023
        slopes, theirs = ours.table().filter(pl.col("term").is_in(case.numbers)), {}
        for solver in SOLVERS:
            dask_ml(client, case.small().path(folder), case.small(), solver)
            found, taken = best(lambda: dask_ml(client, case.path(folder), case, solver), 1)  # noqa: B023
            off = np.abs((found[1 : 1 + case.columns] - slopes["estimate"]) / slopes["std_error"]).max()
            theirs[taken] = f"{solver}: {taken:.1f} s, off by {off:.0e} errors"
            print(title, theirs[taken], flush=True)
        ratio = min(theirs) / seconds
        peers = "; ".join(theirs[taken] for taken in sorted(theirs))
        rows.append([title, f"{case.rows:,}", f"{seconds:.2f} s", peers, f"**{ratio:.1f}x**", verdict(ratio >= 10)])
    return table(["logistic fit", "rows", "steelyard", "dask-ml", "ratio", "target of 10x"], rows)


class Weighing(Executor):
    """Runs tasks here, and notes what they return."""

    def __init__(self):
        self.passes = {}

    def submit(self, function, job, parcel, part):
        future = Future()
        future.set_result(function(job, parcel, part))
        self.passes.setdefault(parcel.key, []).append((len(parcel.payload or b""), len(future.result())))
        return future


def seconds_a_task(client):
    """Of the caller, the scheduler and a worker together, on parts of one row. A third as many tasks again merge."""
    parts, frame = 2048, pl.DataFrame({"y": np.zeros(2048)})
    with patch("steelyard.sources.spool.MOST_FRAME_ROWS", 1), patch("steelyard.sources.table.part_target", lambda _: 1):
        return best(lambda: sy.estimate("count()", frame, inference="none", executor=client))[1] / (parts * 4 / 3)


def projection(path, one_worker, task_seconds):
    weighing = Weighing()
    fit(path, executor=weighing)
    row_bytes, passes = path.stat().st_size / MAIN.rows, len(weighing.passes)
    request, summary = np.max([np.max(sizes, 0) for sizes in list(weighing.passes.values())[1:]], 0)
    rows, rate = TERABYTE / row_bytes, COPIES * MAIN.rows / one_worker
    footer = best(lambda: sy.scan([path] * 200).columns)[1] / 200 * FILE_BYTES / path.stat().st_size
    tasks = passes * rows / 1e6 * 4 / 3
    computing = rows / rate / WORKERS
    measured = [
        ["A worker's core, for the whole fit", f"{rate / 1e6:.1f}M rows a second"],
        ["A row in the file", f"{row_bytes:.0f} bytes"],
        ["Reads of the file", passes],
        ["The largest request; summary", f"{request / 1e3:.0f} kB; {summary / 1e3:.0f} kB"],
        ["Scheduling a task, at most", f"{1e3 * task_seconds:.1f} ms"],
        ["Reading the footer of a 1 GB file", f"{1e3 * footer:.1f} ms"],
    ]
    projected = [
        ["Storage at 10 GB/s in all", f"{passes * TERABYTE / 1e9:,.0f} GB", f"{passes * TERABYTE / 1e10:.0f} s"],
        ["Scheduler and caller", f"{tasks:,.0f} tasks", f"{tasks * task_seconds:.0f} s"],
        [f"Computing on {WORKERS} cores", f"{rows / 1e9:.1f} billion rows", f"{computing:.0f} s"],
        [
            "Requests, through the scheduler at 1 GB/s",
            f"{tasks * request / 1e9:.0f} GB",
            f"{tasks * request / 1e9:.0f} s",
        ],
        ["Footers, on the caller", f"{TERABYTE / FILE_BYTES:,.0f} files", f"{TERABYTE / FILE_BYTES * footer:.0f} s"],
        ["Summaries that reach the caller", f"{passes * rows / 64e6 * summary / 1e9:.1f} GB", "under 1 s"],
    ]
    needed = f"To keep the cores busy, storage would have to deliver {passes * TERABYTE / computing / 1e9:.0f} GB/s."
    tables = table(["measured", ""], measured), table(["projected", "amount", "time by itself"], projected)
    return "\n\n".join([*tables, needed])


def billion():
    data, start = sy.simulate("logistic", rows=10**9, columns=10, factors=[50]), time.perf_counter()
    found = fit(data).table()
    truth = np.array([data.coefficients[term] for term in found["term"]])
    covered = int(((found["lower"].to_numpy() <= truth) & (truth <= found["upper"].to_numpy())).sum())
    print(json.dumps([time.perf_counter() - start, peak_bytes(), covered, len(truth)]))


def main():
    folder, parts = data_folder(__doc__, ["scaling", "dask-ml", "billion"])
    path, small, cores = MAIN.path(folder), MAIN.small().path(folder), sorted(os.sched_getaffinity(0))
    for case in (MAIN, MAIN.small()):
        case.write(folder)
    if "billion" in parts or not parts:
        command = [sys.executable, "-c", "from benchmarks.cluster import billion; billion()"]
        seconds, peak, covered, terms = json.loads(subprocess.check_output(command, cwd=ROOT, env=ENVIRONMENT))
        text = (
            f"A logistic fit to 1,000,000,000 simulated rows, of 10 columns and a factor of 50 levels, took "
            f"{seconds:.0f} s and **{peak / 1e9:.2f} GB**, for a target of 1 GB: {verdict(peak <= 1e9)}. "
            f"Of its {terms} intervals, {covered} hold the true coefficient."
        )
        publish("docs/benchmarks.md", "billion", text)
    with local_cluster(0) as cluster:
        add_pinned_worker(cluster, cores[0], small)
        if scaling := "scaling" in parts or not parts:
            one = best(lambda: fit([path] * COPIES, executor=cluster.client))[1]
        add_pinned_worker(cluster, cores[1], small)
        if scaling:
            found, two = best(lambda: fit([path] * COPIES, executor=cluster.client))
            expected, threads = best(lambda: fit([path] * COPIES))
            rows = [
                ["One worker", f"{one:.1f} s", ""],
                ["Two workers", f"{two:.1f} s", f"{one / two:.2f}x one; 1.7x, {verdict(one / two >= 1.7)}"],
                [
                    "Threads",
                    f"{threads:.1f} s",
                    f"workers take {two / threads:.2f}x; 1.5x, {verdict(two <= 1.5 * threads)}",
                ],
            ]
            agreement = (
                f"Estimates and errors differ between the last two by a relative {gap(found, expected):.0e} at most."
            )
            publish("docs/benchmarks.md", "scaling", f"{table(['', 'time', 'target'], rows)}\n\n{agreement}")
            publish("docs/terabyte.md", "projection", projection(path, one, seconds_a_task(cluster.client)))
        if "dask-ml" in parts or not parts:
            publish("docs/benchmarks.md", "dask-ml", against_dask_ml(cluster.client, folder))


if __name__ == "__main__":
    main()
