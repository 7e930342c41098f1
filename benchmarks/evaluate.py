"""`sy.evaluate`, with its intervals, against scikit-learn's scores without any."""

import json
import time

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from benchmarks.publishing import cell, data_folder, in_own_process, peak_bytes, publish, table, verdict

SIZES = (10_000, 10_000_000)


def ours(paths):
    import steelyard as sy

    return sy.evaluate("p", paths, outcome="y").table()["estimate"][0]


def scikit_learn(paths):
    from sklearn import metrics

    y, p = (series.to_numpy() for series in pl.read_parquet(paths))
    of_chances = (metrics.roc_auc_score, metrics.log_loss, metrics.brier_score_loss, metrics.average_precision_score)
    return [*(score(y, p) for score in of_chances), metrics.accuracy_score(y, p > 0.5), metrics.f1_score(y, p > 0.5)][0]


def contest(name, folder, rows, copies):
    for paths in ([f"{folder}/scored-{SIZES[0]}.parquet"], [f"{folder}/scored-{rows}.parquet"] * int(copies)):
        start = time.perf_counter()
        auc = (ours if name == "steelyard" else scikit_learn)(paths)
    print(json.dumps({"seconds": time.perf_counter() - start, "peak": peak_bytes(), "auc": auc}))


def main():
    (folder, _), rng, found = data_folder(__doc__), np.random.default_rng(0), []
    for rows in SIZES:
        p = rng.beta(1, 3, rows)
        frame = pl.DataFrame({"y": (rng.random(rows) < p).astype(np.int64), "p": p})
        pq.write_table(frame.to_arrow(), folder / f"scored-{rows}.parquet", row_group_size=125_000)
        own, peer = (in_own_process("benchmarks.evaluate", name, folder, rows, 1) for name in ("steelyard", "sklearn"))
        assert abs(own["auc"] - peer["auc"]) < 1e-9
        ratio, large = peer["seconds"] / own["seconds"], rows == SIZES[-1]
        grown = cell(in_own_process("benchmarks.evaluate", "steelyard", folder, rows, 10, seconds=400)) if large else ""
        found.append([f"{rows:,}", cell(own), cell(peer), f"**{ratio:.1f}x**", f"2x, {verdict(ratio >= 2)}", grown])
        print(*found[-1], sep="  ", flush=True)
    header = ["rows", "steelyard", "scikit-learn", "ratio", "target", "ten times the rows"]
    publish("docs/benchmarks.md", "evaluate", table(header, found))


if __name__ == "__main__":
    main()
