"""Times one contestant on one case, in a process of its own, and prints the result as JSON."""

import json
import sys
import time
import warnings

import polars as pl

from benchmarks.cases import CASES
from benchmarks.contestants import CONTESTANTS, Unsupported
from benchmarks.publishing import peak_bytes

# Short jobs are repeated, and the best time kept, until this much time has gone.
BUDGET_SECONDS = 8
MOST_REPEATS = 7


def load(case, folder, copies=1):
    path = str(case.path(folder))
    return pl.read_parquet(path) if case.storage == "frame" else path if copies == 1 else [path] * copies


def main(case_name, contestant, folder, copies):
    case, fit = CASES[case_name], CONTESTANTS[contestant]
    warnings.simplefilter("ignore")
    try:
        fit(case.small(), load(case.small(), folder))
        data, times = load(case, folder, int(copies)), []
        while sum(times) < BUDGET_SECONDS and len(times) < MOST_REPEATS:
            print("timing", flush=True)
            start = time.perf_counter()
            slopes, errors = fit(case, data)
            times.append(time.perf_counter() - start)
            if len(times) == 1:
                peak = peak_bytes()
    except Unsupported as reason:
        return {"failure": str(reason)}
    return {"seconds": min(times), "peak": peak, "slopes": slopes.tolist(), "errors": errors.tolist()}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
