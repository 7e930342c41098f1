"""Times steelyard against its peers, and rewrites the figures in the docs.

Needs the `bench` extra, 24 GB of memory, 20 GB of disk, and an otherwise idle machine.
Naming cases runs only those, and leaves the docs alone.
"""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.cases import CASES
from benchmarks.contestants import PEERS
from benchmarks.publishing import ENVIRONMENT, ROOT, cell, data_folder, publish, python_for, table, verdict

# A peer that is clearly not the fastest is stopped, except in the two main cases.
PATIENCE = 1.5
MAIN = ("logistic", "linear")
EXAMPLE = ["arr_delay ~ dep_delay + distance + carrier", "examples/flights.parquet", "--cluster", "dest"]
STATSMODELS_EXAMPLE = """
import pandas as pd, statsmodels.formula.api as smf
columns = ["arr_delay", "dep_delay", "distance", "carrier", "dest"]
data = pd.read_parquet("examples/flights.parquet", columns=columns).dropna()
groups = {"groups": pd.factorize(data["dest"])[0]}
print(smf.ols("arr_delay ~ dep_delay + distance + carrier", data).fit(cov_type="cluster", cov_kwds=groups).summary())
"""


def contest(name, contestant, folder, limit=None, copies=1):
    command = [python_for(contestant), "-m", "benchmarks.worker", name, contestant, str(folder), str(copies)]
    with tempfile.NamedTemporaryFile("r") as log, Path(log.name).open("w") as out:
        process = subprocess.Popen(command, cwd=ROOT, env=ENVIRONMENT, stdout=out, stderr=subprocess.STDOUT)
        lines, started, failure = [], None, None
        while process.poll() is None and not failure:
            time.sleep(0.25)
            lines += log.readlines()
            runs = lines.count("timing\n")
            started = started or (runs and time.monotonic())
            if limit and runs == 1 and time.monotonic() - started > limit:
                failure = f"stopped at {limit:.0f} s"
            if psutil.virtual_memory().available < 1e9:
                failure = "out of memory"
        process.kill()
        process.wait()
        lines += log.readlines()
    if failure or process.returncode:
        return {"failure": failure or f"failed: {lines[-1].split(':')[0].strip()}"}
    return json.loads(lines[-1])


def run_case(name, folder):
    case = CASES[name]
    case.write(folder)
    case.small().write(folder)
    results = {ours: contest(name, ours, folder) for ours in ("steelyard", "steelyard auto")}
    for peer in PEERS:
        best = min((results[other].get("seconds", np.inf) for other in PEERS if other in results), default=np.inf)
        results[peer] = contest(name, peer, folder, 300 if name in MAIN else min(300, PATIENCE * best + 2))
    for contestant, result in results.items():
        print(f"{name:14} {contestant:15} {cell(result)}", flush=True)
    return results


def fastest(results):
    peer = min(PEERS, key=lambda peer: results[peer].get("seconds", np.inf))
    return peer, results[peer]["seconds"] / results["steelyard"]["seconds"]


def ratio_table(everything):
    rows = []
    for name, results in everything.items():
        case, ours, (peer, ratio) = CASES[name], results["steelyard"], fastest(results)
        slopes = np.abs(np.subtract(ours["slopes"], results[peer]["slopes"]) / ours["errors"]).max()
        errors = np.abs(np.divide(ours["errors"], results[peer]["errors"]) - 1).max()
        rows.append(
            [
                case.title,
                f"{case.rows:,}",
                cell(ours),
                f"{peer}: {cell(results[peer])}",
                f"**{ratio:.1f}x**",
                f"{case.target}x, {verdict(ratio >= case.target)}",
                f"{results['steelyard auto']['seconds'] / ours['seconds']:.2f}",
                f"{slopes:.0e}, {errors:.0e}",
            ]
        )
    return table(["job", "rows", "steelyard", "fastest peer", "ratio", "target", "`auto` cost", "differences"], rows)


def growth_table(folder):
    rows = []
    for name in MAIN:
        one, ten = (contest(name, "steelyard auto", folder, copies=copies) for copies in (1, 10))
        memory, seconds = ten["peak"] / one["peak"], ten["seconds"] / one["seconds"]
        met = one["peak"] <= 1e9 and memory <= 1.25 and seconds <= 11
        rows.append([CASES[name].title, cell(one), cell(ten), f"{seconds:.1f}x", f"{memory:.2f}x", verdict(met)])
    return table(["job", "10M rows", "100M rows", "time", "memory", "target"], rows)


def process_seconds(arguments, **environment):
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=ENVIRONMENT | environment, check=True, capture_output=True
    )
    return time.perf_counter() - start


def process_table(folder):
    example, logistic = ["-m", "steelyard", "fit", *EXAMPLE], CASES["logistic"]
    with tempfile.TemporaryDirectory() as empty:
        first = process_seconds(example, NUMBA_CACHE_DIR=empty)
    pairs = [(process_seconds(example), process_seconds(["-c", STATSMODELS_EXAMPLE])) for _ in range(7)]
    ours, theirs = np.median(pairs, axis=0)
    large = ["-m", "steelyard", "fit", "y ~ .", str(logistic.path(folder)), "--family", "binomial"]
    rows = [
        [
            "The README's example",
            f"{ours:.2f} s",
            f"half of statsmodels' {theirs:.2f} s, {verdict(2 * ours <= theirs)}",
        ],
        ["The same, on first use, compiling", f"{first:.1f} s", f"20 s, {verdict(first < 20)}"],
        ["The logistic job, with `auto` errors", f"{min(process_seconds(large) for _ in range(3)):.2f} s", ""],
        ["`steelyard --help`", f"{min(process_seconds(['-m', 'steelyard', '--help']) for _ in range(5)):.2f} s", ""],
    ]
    return table(["command", "whole process", "target"], rows)


def versions(contestant, *names):
    report = (
        "import sys, platform; from importlib.metadata import version; "
        "print('Python', platform.python_version(), *(f', {name} {version(name)}' for name in sys.argv[1:]))"
    )
    printed = subprocess.check_output([python_for(contestant), "-c", report, *names], text=True)
    return printed.strip().replace(" ,", ",")


def setting():
    own = versions("steelyard", "steelyard", "numpy", "numba", "polars", "pyarrow")
    peers = versions("peers", *PEERS, "rapidstats", "scipy", "scikit-learn")
    described = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    processor = described.partition("model name")[2].partition("\n")[0].strip(": \t") or platform.machine()
    memory = psutil.virtual_memory().total / 2**30
    machine = f"{os.cpu_count()} cores ({processor}) and {memory:.0f} GB"
    return f"Measured on {machine}, with {own}. Peers had {peers}."


def main():
    folder, cases = data_folder(__doc__, CASES)
    everything = {name: run_case(name, folder) for name in cases or CASES}
    print(ratios := ratio_table(everything))
    if cases:
        return
    peers = [[CASES[name].title, *(cell(results[peer]) for peer in PEERS)] for name, results in everything.items()]
    sections = {
        "setting": setting(),
        "ratios": ratios,
        "growth": growth_table(folder),
        "processes": process_table(folder),
        "peers": table(["job", *PEERS], peers),
    }
    for name, text in sections.items():
        publish("docs/benchmarks.md", name, text)
    headline = []
    for name in MAIN:
        results, (peer, ratio) = everything[name], fastest(everything[name])
        headline.append(
            [CASES[name].title, cell(results["steelyard"]), f"{peer}: {cell(results[peer])}", f"{ratio:.0f}x"]
        )
    publish("README.md", "headline", table(["job", "steelyard", "fastest peer", "ratio"], headline))
    for module in (["benchmarks.intervals", "--data", str(folder)], ["benchmarks.large_blb"]):
        subprocess.run([sys.executable, "-m", *module], cwd=ROOT, env=ENVIRONMENT, check=True)


if __name__ == "__main__":
    main()
