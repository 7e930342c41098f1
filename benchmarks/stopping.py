"""Times how well `time_limit=` is kept, and what `margin=` saves."""

import json
import subprocess
import sys
import time

import numpy as np
import polars as pl
import pyarrow.parquet as pq

import steelyard as sy
from benchmarks.cases import CASES
from benchmarks.publishing import ENVIRONMENT, data_folder, publish, table, verdict
from steelyard.procedures.stopping.reading import percent

ROWS, FILES = 100_000_000, 20_000
LIMITS, COMMAND_LIMIT = (0.5, 1, 2, 5), 3
LAYOUTS = {"PyArrow's: Snappy, 1M rows a group": "pyarrow", "Polars': Zstandard, 123,000 rows a group": "polars"}


def write(folder):
    if (folder / "many files").exists():
        return
    rng = np.random.default_rng(1)
    frame = pl.DataFrame({"x": rng.normal(10, 2, ROWS)})
    pq.write_table(frame.to_arrow(), folder / "benign-pyarrow.parquet")
    pq.write_table(frame.to_arrow(), folder / "benign-one.parquet", row_group_size=ROWS)
    frame.write_parquet(folder / "benign-polars.parquet")
    (partial := folder / "many files.partial").mkdir(exist_ok=True)
    for number in range(FILES):
        frame.slice(1000 * number, 1000).with_columns(g=rng.integers(0, 5, 1000)).write_parquet(
            partial / f"{number}.pq"
        )
    partial.rename(folder / "many files")


def timed(call):
    # Whatever the last call left running has ended by then.
    time.sleep(0.5)
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def jobs(folder):
    logistic = {"family": "binomial"}
    for name in ("logistic", "zstd", "csv"):
        CASES[name].write(folder)
    return {
        "Logistic, 10M rows": ("fit", "y ~ .", CASES["logistic"].path(folder), logistic),
        "The same file 100 times: 1 billion rows": ("fit", "y ~ .", [CASES["logistic"].path(folder)] * 100, logistic),
        "Logistic, 5M rows, Zstandard": ("fit", "y ~ .", CASES["zstd"].path(folder), logistic),
        "Logistic, 2M rows, CSV": ("fit", "y ~ .", CASES["csv"].path(folder), logistic),
        "Median, 100M rows in two row groups": ("estimate", "median(x)", folder / "benign-one.parquet", {}),
        "Means by group, 20,000 files": ("estimate", "mean(x)", folder / "many files", {"by": "g"}),
        "A function, 100M rows": ("estimate", weighted_mean, folder / "benign-polars.parquet", {}),
        "Logistic, 10^12 simulated rows": ("fit", "y ~ .", sy.simulate("logistic", rows=10**12), logistic),
    }


def weighted_mean(frame, weights):
    return frame["x"].to_numpy() @ weights / weights.sum()


def by_command(verb, spec, data, options):
    if not isinstance(spec, str) or hasattr(data, "columns"):
        return None
    arguments = [verb, spec, *(data if isinstance(data, list) else [data]), f"--time-limit={COMMAND_LIMIT}", "--json"]
    command = [sys.executable, "-m", "steelyard", *arguments, *(f"--{name}={value}" for name, value in options.items())]
    printed, seconds = timed(lambda: subprocess.check_output(command, env=ENVIRONMENT))
    return json.loads(printed)["share_read"], seconds


def kept(limit, share, seconds):
    late = seconds - limit > max(0.1 * limit, 0.3)
    return f"{seconds:.2f} s{' **late**' * late}; {percent(share) if share > 1e-5 else f'{100 * share:.0e}%'}"


def time_limits(folder):
    rows = []
    for title, (verb, spec, data, options) in jobs(folder).items():
        runs = [timed(lambda: getattr(sy, verb)(spec, data, time_limit=limit, **options)) for limit in (2, *LIMITS)]  # noqa: B023
        cells = [
            kept(limit, found.share_read, seconds) for limit, (found, seconds) in zip(LIMITS, runs[1:], strict=True)
        ]
        command = by_command(verb, spec, data, options)
        rows.append([title, *cells, kept(COMMAND_LIMIT, *command) if command else ""])
        print(*rows[-1], sep="  ", flush=True)
    return table(["time taken; share read", *(f"{limit} s" for limit in LIMITS), f"command, {COMMAND_LIMIT} s"], rows)


def margins(folder):
    rows = []
    for title, name in LAYOUTS.items():
        path = folder / f"benign-{name}.parquet"
        whole, early = (
            np.median([timed(lambda: sy.estimate("mean(x)", path, seed=seed, **goal))[1] for seed in range(9)])  # noqa: B023
            for goal in ({}, {"margin": "1%"})
        )
        rows.append(
            [title, f"{whole:.3f} s", f"{early:.3f} s", f"**{whole / early:.1f}x**", verdict(whole >= 5 * early)]
        )
    return table(["layout", "all the rows", '`margin="1%"`', "ratio", "target of 5x"], rows)


def main():
    folder, _ = data_folder(__doc__)
    write(folder)
    publish("docs/benchmarks.md", "margins", margins(folder))
    publish("docs/benchmarks.md", "time limits", time_limits(folder))


if __name__ == "__main__":
    main()
