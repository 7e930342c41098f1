"""Times completion against cmfrec, and scores the recommender against cmfrec and implicit on MovieLens."""

import itertools
import json
import os
import time
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
from scipy import sparse

from benchmarks import tables
from benchmarks.publishing import ROOT, cell, data_folder, in_own_process, peak_bytes, publish, table, verdict

ENTRIES, SMALL, HUGE = 10**7, 10**5, 10**8
TARGET, EQUAL, SPLITS, RUNS = 3, 1.002, 5, 3
SWEEPS = (3, 4, 5, 6, 8, 10, 14)
JOBS = {f"{kind}-{rank}": (rank, kind == "skewed") for rank in (10, 50) for kind in ("even", "skewed")}
MOVIELENS = Path(os.environ.get("MOVIELENS", ROOT.parent / "shared" / "data" / "movielens.parquet"))


def path(folder, job, entries, part="train"):
    return Path(folder) / f"ratings-{job}-{entries}-{part}.parquet"


def write(folder, job, entries):
    if not path(folder, job, entries, "test").exists():
        frame = tables.ratings(np.random.default_rng(0), entries, *JOBS[job])
        for part, own in (("train", frame[:entries]), ("test", frame[entries:][:200_000])):
            pq.write_table(
                own.to_arrow(), path(folder, job, entries, part), row_group_size=250_000, use_dictionary=False
            )


def coo(frame, shape=None):
    users, items, values = (frame[name].to_numpy() for name in ("user", "item", "rating"))
    return sparse.coo_matrix((values.astype(np.float32), (users.astype(np.int32), items.astype(np.int32))), shape)


def cmfrec(frame, rank, penalty, sweeps, numbered=True, **options):
    """In 32 bits, and with threads of its own rather than BLAS's. Only if it numbers the ids does it know new ones."""
    from cmfrec import CMF
    from threadpoolctl import threadpool_limits

    threadpool_limits(1, "blas")

    quick = {"finalize_chol": False, "precompute_for_predictions": False, "use_float": True, "nthreads": -1}
    model = CMF(k=rank, lambda_=penalty, niter=sweeps, verbose=False, **quick | options)
    model.fit(coo(frame) if numbered else frame.to_pandas().set_axis(["UserId", "ItemId", "Rating"], axis=1))
    return lambda new: model.predict(new["user"].to_numpy(), new["item"].to_numpy())


def rmse(frame, predictions):
    return float(np.sqrt(np.mean((frame["rating"].to_numpy() - predictions) ** 2)))


def timed(name, job, folder, entries, setting):
    """Both are given the true rank, and the penalty that the simulation's variances imply."""
    rank, file = JOBS[job][0], path(folder, job, entries)
    start, penalty = time.perf_counter(), 0.25 * rank**0.5
    if name == "steelyard":
        import steelyard as sy

        given = {} if setting == "tuned" else {"rank": rank, "penalty": penalty}
        fit = sy.fit(sy.Completion("rating", row="user", column="item", **given), file)
        found = {"seconds": time.perf_counter() - start, "peak": peak_bytes(), "rank": fit.rank}
        predictions = fit.predict(new := pl.read_parquet(path(folder, job, entries, "test")))["prediction"].to_numpy()
    else:
        # Its penalties are for the user biases, the item biases, and then four sets of factors.
        predict = cmfrec(
            pl.read_parquet(file), rank, np.array([1, 1, *[penalty] * 4], float), setting[0], use_cg=setting[1]
        )
        found = {"seconds": time.perf_counter() - start, "peak": peak_bytes()}
        predictions = predict(new := pl.read_parquet(path(folder, job, entries, "test")))
    return found | {"rmse": rmse(new, np.nan_to_num(predictions, nan=3))}


def quickest(name, job, folder, entries, setting, runs):
    """With the peak of the first, before any prediction has added to it."""
    found = [timed(name, job, folder, entries, setting) for _ in range(runs)]
    return found[0] | {"seconds": min(one["seconds"] for one in found)}


def race(name, job, folder, setting):
    """On the small input and the large. The first run, to import and compile, is not counted."""
    if name == "steelyard":
        runs = RUNS if setting == "given" else 1
        return [
            quickest(name, job, folder, entries, setting, runs + (entries == SMALL)) for entries in (SMALL, ENTRIES)
        ]
    timed(name, job, folder, SMALL, (1, True))
    return [matched(job, folder, *own) for own in zip((SMALL, ENTRIES), json.loads(setting), strict=True)]


def matched(job, folder, entries, error):
    """The quicker of cmfrec's solvers, with the fewest sweeps that match our error; or else its nearest."""
    tried = []
    for gradients in (True, False):
        for sweeps in SWEEPS:
            tried.append(timed("cmfrec", job, folder, entries, (sweeps, gradients)) | {"setting": (sweeps, gradients)})
            good = [one for one in tried if one["rmse"] <= EQUAL * error]
            if good and tried[-1]["seconds"] >= min(one["seconds"] for one in good):
                break
    best = min(good, key=lambda one: one["seconds"]) if good else min(tried, key=lambda one: one["rmse"])
    again = quickest("cmfrec", job, folder, entries, best["setting"], RUNS - 1)
    return best | {"seconds": min(best["seconds"], again["seconds"])}


def parts(split):
    """A fifth of the ratings to test on; and of the rest, a tenth on which peers are tuned."""
    frame = pl.read_parquet(MOVIELENS).select(
        user=pl.col("userId").rank("dense") - 1, item=pl.col("movieId").rank("dense") - 1, rating="rating"
    )
    place, shape = np.random.default_rng(split).random(frame.height), (frame["user"].max() + 1, frame["item"].max() + 1)
    return [
        frame.filter(own) for own in (place >= 0.2, place < 0.2, place >= 0.28, (place >= 0.2) & (place < 0.28))
    ], shape


def hit_rate(lists, test):
    return float(
        np.mean([not set(lists[user]).isdisjoint(items) for user, items in test.group_by("user").agg("item").rows()])
    )


def implicit_lists(frame, shape, rank, penalty, alpha):
    from implicit.als import AlternatingLeastSquares

    matrix = coo(frame, shape).tocsr()
    matrix.data[:] = 1
    model = AlternatingLeastSquares(rank, penalty, alpha, random_state=0)
    model.fit(matrix, show_progress=False)
    return model.recommend(np.arange(shape[0]), matrix, 10)[0]


def movielens(name, split):
    (train, test, inner, held), shape = parts(split)
    if name == "steelyard":
        import steelyard as sy

        rated, liked = (
            sy.fit(sy.Recommender(value, user="user", item="item", implicit=value == "1"), train)
            for value in ("rating", "1")
        )
        biases = sy.fit(sy.Recommender("rating", user="user", item="item", rank=0), train)
        lists = dict(liked.recommend().group_by("user").agg("item").rows())
        errors = [rmse(test, fit.predict(test)["prediction"].to_numpy()) for fit in (rated, biases)]
        return [*errors, hit_rate(lists, test), sy.evaluate(liked, test).against_baseline()["baseline"][0]]

    def error(frame, new, rank, penalty, biases):
        predict = cmfrec(frame, rank, np.array([biases, biases, *[penalty] * 4], float), 15, False, finalize_chol=True)
        return rmse(new, np.clip(predict(new), 0.5, 5))

    rated = min(itertools.product((10, 30, 60), (7, 10, 13, 17), (2, 5, 10)), key=lambda own: error(inner, held, *own))
    grid = itertools.product((16, 32, 64), (0.1, 10, 30, 60), (1, 4, 10))
    liked = max(grid, key=lambda own: hit_rate(implicit_lists(inner, shape, *own), held))
    return [error(train, test, *rated), hit_rate(implicit_lists(train, shape, *liked), test)]


def contest(name, job, folder, setting):
    if job == "movielens":
        print(json.dumps(movielens(name, int(setting))))
    elif setting == "huge":
        print(json.dumps(timed(name, job, folder, HUGE, "given")))
    else:
        print(json.dumps(race(name, job, folder, setting)))


def run(*arguments):
    return in_own_process("benchmarks.matrices", *arguments, seconds=900)


def speed(folder):
    rows = []
    for job, (rank, skewed) in JOBS.items():
        for entries in (SMALL, ENTRIES):
            write(folder, job, entries)
        (small, ours), (_, tuned) = (run("steelyard", job, folder, setting) for setting in ("given", "tuned"))
        little, theirs = run("cmfrec", job, folder, json.dumps([small["rmse"], ours["rmse"]]))
        ratio = theirs["seconds"] / ours["seconds"]
        rows.append(
            [
                f"Rank {rank}, {'power-law' if skewed else 'even'} counts",
                cell(ours),
                f"{cell(theirs)}, {theirs['setting'][0]} sweeps",
                f"**{ratio:.1f}x**",
                f"{TARGET}x, {verdict(ratio >= TARGET)}",
                f"{ours['rmse']:.4f}, {theirs['rmse']:.4f}",
                f"{little['seconds'] / small['seconds']:.1f}x",
                f"{tuned['seconds']:.3g} s, rank {tuned['rank']}, {tuned['rmse']:.4f}",
            ]
        )
        print(*rows[-1], sep="  ", flush=True)
    return table(["job", "steelyard", "cmfrec", "ratio", "target", "RMSE", "small", "choosing rank and penalty"], rows)


def huge(folder):
    write(folder, "skewed-10", HUGE)
    found = run("steelyard", "skewed-10", folder, "huge")
    target = f"The target of 4 GB is {verdict(found['peak'] <= 4e9)}."
    return f"100M entries at rank 10, with power-law counts: {cell(found)}, RMSE {found['rmse']:.4f}. {target}"


def accuracy(folder):
    ours, theirs = (
        np.array([run(name, "movielens", folder, split) for split in range(SPLITS)]) for name in ("steelyard", "peers")
    )
    print(ours, theirs)
    (error, biases, hits, popular), (their_error, their_hits) = ours.mean(0), theirs.mean(0)
    rows = [
        [
            "RMSE",
            f"{error:.4f}",
            f"cmfrec: {their_error:.4f}",
            f"biases alone: {biases:.4f}",
            verdict(error <= min(their_error, biases)),
        ],
        [
            "Hit rate at 10",
            f"{hits:.4f}",
            f"implicit: {their_hits:.4f}",
            f"popularity: {popular:.4f}",
            verdict(hits >= max(their_hits, popular)),
        ],
    ]
    return table(["score", "steelyard, defaults", "tuned peer", "baseline", "no worse"], rows)


SECTIONS = {"completion": speed, "huge": huge, "movielens": accuracy}


def main():
    folder, chosen = data_folder(__doc__, SECTIONS)
    for name in chosen or SECTIONS:
        print(text := SECTIONS[name](folder))
        publish("docs/benchmarks.md", name, text)


if __name__ == "__main__":
    main()
