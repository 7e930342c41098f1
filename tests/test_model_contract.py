"""Laws that every public model obeys. A new model is found here by itself, and needs only examples."""

import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from pyarrow import feather

import steelyard as sy
from steelyard.models.contract import RESAMPLING
from steelyard.sources import forking, table
from tests.support import (
    FLIGHTS,
    Killed,
    Twice,
    assert_same_table,
    assert_terms,
    by_term,
    counting_reads,
    long,
    make_frame,
)

EXAMPLES = {
    "GLM": [
        sy.GLM("y ~ x * g + bs(z, df=5) + poly(cost, 2)"),
        sy.GLM("event ~ scale(x) + g + C(k)", family="binomial", link="probit"),
        sy.GLM("count ~ x + h", family="negative_binomial", exposure="z"),
        sy.GLM("cost ~ x + g:h", family="gamma"),
        sy.GLM("event ~ s(x, k=8) + h", family="binomial"),
        sy.GLM("h ~ x + y + C(k)", family="multinomial"),
    ],
    "Lasso": [
        sy.Lasso("y ~ x * g + z", penalty=0.02),
        sy.Lasso("event ~ bs(z, df=4) + x + g", family="binomial", mix=0.5, steps=10, folds=4, split="group:site"),
        sy.Lasso("count ~ x + h", family="poisson", exposure="z", steps=8, rule="bic", unpenalised="x"),
        sy.Lasso("event ~ x + text(note)", family="binomial", penalty=0.004, frequencies=False),
        sy.Lasso("g ~ y + x", family="multinomial", penalty=0.003, frequencies=False),
    ],
    "Stepwise": [sy.Stepwise("y ~ x + z + g + w", split="group:site", folds=5)],
    "SplitAndConquer": [sy.SplitAndConquer("y ~ x + g + w", subsets=3, votes=1, penalty=1e-6)],
    "SVM": [sy.SVM("event ~ rff(x, z, features=10) + g", penalty=0.01)],
    "Huber": [sy.Huber("y ~ x + g")],
    "Quantile": [sy.Quantile("y ~ x + z + h", quantile=0.73)],
    "Loess": [sy.Loess("y ~ x")],
    "NaiveBayes": [sy.NaiveBayes("event ~ x + g + hash(site)")],
    "LDA": [sy.LDA("g ~ x + y + h")],
    "Online": [sy.Online("y ~ x + h", rates=1)],
    "Learner": [sy.Learner("y ~ x + g", options={"num_iterations": 4, "learning_rate": 0.6, "num_leaves": 6})],
    "Completion": [sy.Completion("y", row="site", column="I(10 * z // 1)", rank=2, penalty=3, divide="rp", blocks=2)],
    "Recommender": [sy.Recommender("cost", user="site", item="I(10 * z // 1)", rank=3)],
    "Denoiser": [sy.Denoiser(["x", "y", "z", "w"], onto="nuclear", radius=2)],
}
PUBLIC = [name for name in sy.__all__ if hasattr(getattr(sy, name), "capabilities")]
MODELS = [model for name in PUBLIC for model in EXAMPLES.get(name, [])]


def options_for(model):
    able = model.recipe(sy.scan(make_frame(5)), {}).capabilities
    by_row = (getattr(model, "split", "random"), getattr(model, "rule", "min")) == ("random", "min")
    for inference in able.inference if able.intervals else ["auto"]:
        yield {"inference": inference, **({"replicates": 30} if inference in RESAMPLING else {})}
        if able.clusters and by_row and inference in ("auto", "robust"):
            yield {"inference": inference, "cluster": "site"}


def forecasts(fit, frame, **options):
    """The numbers that it predicts: for a classifier, those of its last class."""
    return fit.predict(frame, **options).select(pl.col(pl.Float64)).to_series(-1).to_numpy()


CASES = [(model, options) for model in MODELS for options in options_for(model)]
# The first model meets every inference in each run. For the others, these differ little from one that stays.
_ALIKE = ("classical", "none", "subsampling", "m-out-of-n")
every_case = pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param(*case, marks=[pytest.mark.long] * (case[0] is not MODELS[0] and case[1]["inference"] in _ALIKE))
        for case in CASES
    ],
)
SAMPLING = [model for model in MODELS if "sampling_weights" in model.capabilities.weights]


def assert_same_but_for_chance(first, second, inference, rel=1e-9):
    """Draws go by a row's position, so the same rows in other places are drawn otherwise."""
    if inference not in ("buckets", *RESAMPLING):
        assert_same_table(first, second, rel)
        return
    assert_terms(first, "estimate", by_term(second), rel)
    assert (first.table()["std_error"] / second.table()["std_error"]).mean() == pytest.approx(1, abs=0.25)


def test_every_public_model_has_examples():
    assert set(PUBLIC) == set(EXAMPLES)


@every_case
def test_any_split_into_files_and_blocks(frame, tmp_path, model, options):
    """Each case has a split of its own, with an empty file and one of a single row."""
    cuts = np.random.default_rng(CASES.index((model, options))).integers(0, 1500, 3).tolist()
    bounds = sorted([0, *cuts, cuts[0], cuts[1] + 1, 1500])
    for number in range(len(bounds) - 1):
        frame[bounds[number] : bounds[number + 1]].write_parquet(tmp_path / f"{number}.parquet")
    whole = sy.fit(model, frame, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "part_target", lambda rows: 1)
        assert_same_table(sy.fit(model, tmp_path, **options), whole)


@every_case
def test_blocks_with_no_usable_rows(frame, tmp_path, monkeypatch, model, options):
    monkeypatch.setattr(table, "part_target", lambda rows: 1)
    frame.with_columns(w=-1.0).write_parquet(tmp_path / "1.parquet")
    frame.write_parquet(tmp_path / "2.parquet")
    filtered = sy.fit(model, tmp_path, where="w > 0", **options)
    assert_same_but_for_chance(filtered, sy.fit(model, frame, **options), options["inference"])


@every_case
def test_counts_equal_repeated_rows(model, options):
    frame = make_frame(300).with_columns(n=pl.col("site") % 4)
    repeated = frame.select(pl.all().gather(pl.int_range(pl.len()).repeat_by("n").explode().drop_nulls()))
    if "frequency_weights" not in model.capabilities.weights:
        with pytest.raises(sy.SteelyardError, match="does not take frequency_weights"):
            sy.fit(model, frame, frequency_weights="n", **options)
        return
    counted, expected = sy.fit(model, frame, frequency_weights="n", **options), sy.fit(model, repeated, **options)
    assert_same_but_for_chance(counted, expected, options["inference"], 1e-6)
    assert counted.statistics == pytest.approx(expected.statistics)


@pytest.mark.parametrize("model", [model for model in MODELS if model.capabilities.predicts])
def test_it_can_be_evaluated_and_explained(frame, model):
    fit = sy.fit(model, frame[:1000])
    scores, why = sy.evaluate(fit, frame[1000:]), fit.explain(frame[1000:1100])
    assert scores.rows_used > 490 and scores.table()["estimate"].is_finite().all() and why.table().height


@every_case
def test_save_load_and_pickle(frame, tmp_path, model, options):
    fit = sy.fit(model, frame, **options)
    fit.save(tmp_path / "fit.sy")
    interval = None if fit.inference == "no error bars" else (None, *fit._predictor.intervals)[-1]
    expected = fit.predict(frame, interval=interval) if model.capabilities.predicts else None
    for copy in (sy.load(tmp_path / "fit.sy"), pickle.loads(pickle.dumps(fit))):  # noqa: S301
        assert copy.table().equals(fit.table()) and repr(copy) == repr(fit) and copy.notes == fit.notes
        assert expected is None or copy.predict(frame, interval=interval).equals(expected)


@pytest.fixture(scope="module")
def stored(frame, tmp_path_factory):
    path = tmp_path_factory.mktemp("stored") / "data.parquet"
    frame.write_parquet(path, row_group_size=500)
    return path


@every_case
def test_any_executor(stored, small_parts, request, model, options):
    """Each case takes its turn with one of them. Every model meets each, and so does every inference."""
    turn = (CASES.index((model, options)) + MODELS.index(model) * 2) % 3
    executor = [Twice, lambda: request.getfixturevalue("processes"), lambda: request.getfixturevalue("cluster").client]
    found, expected = sy.fit(model, stored, executor=executor[turn](), **options), sy.fit(model, stored, **options)
    assert_same_table(found, expected, 1e-10)
    assert (found.notes, found.statistics) == (expected.notes, pytest.approx(expected.statistics, rel=1e-10))


@every_case
def test_any_device(frame, strict_device, model, options):
    if "cuda" not in model.recipe(sy.scan(frame), {}).capabilities.devices:
        with pytest.raises(sy.SteelyardError, match="runs on cpu only"):
            sy.fit(model, frame, device="cuda", **options)
        return
    # Replicates are found with 32-bit products, and only to a share of their spread.
    tolerance = 1e-3 if options["inference"] in RESAMPLING else 1e-9
    assert_same_table(sy.fit(model, frame, device="cuda", **options), sy.fit(model, frame, **options), tolerance)
    assert strict_device.placed


@every_case
def test_a_killed_fit_resumes(stored, small_parts, tmp_path, model, options):
    options = options | {"memory_limit": "200MB"}
    with counting_reads() as reads:
        expected = sy.fit(model, stored, **options)
    with counting_reads(kill_at=len(reads) - 1), pytest.raises(Killed):
        sy.fit(model, stored, checkpoint=tmp_path / "saved", **options)
    with counting_reads() as again:
        resumed = sy.fit(model, stored, checkpoint=tmp_path / "saved", **options)
    assert resumed.table().equals(expected.table()) and repr(resumed) == repr(expected)
    # A model that reads just once is killed before it has a whole pass to save.
    assert (len(again) < len(reads) or len(reads) == len(set(reads))) and not (tmp_path / "saved").exists()


@pytest.mark.parametrize("model", [model for model in SAMPLING if getattr(model, "rule", "min") == "min"])
def test_a_time_limit_with_no_time(model):
    frame = make_frame(100_000)
    early, exact = sy.fit(model, frame, time_limit=1e-3), sy.fit(model, frame)
    predictions = [forecasts(fit, frame[:200]) for fit in (early, exact)]
    assert early.share_read < 0.5 and np.corrcoef(predictions)[0, 1] > 0.97


@pytest.mark.parametrize("clustering", [{}, {"cluster": "I(4 * site + k)"}])
@pytest.mark.parametrize("model", [model for model in MODELS if model.capabilities.intervals])
def test_stopping_early(model, clustering, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules[sy.fit.__module__], "_FIRST_ROWS", 500)
    frame = make_frame(40_000)
    exact, early = sy.fit(model, frame, **clustering), sy.fit(model, frame, margin=1e6, **clustering)
    assert 0.01 < early.share_read < 0.5 and early.rows_used == pytest.approx(40_000 * early.share_read)
    # Knots and centres are learned from the rows that are read, so the fits are compared by what they predict.
    predicted, truth = early.table(confidence=0.9999), exact.table()["estimate"]
    if early._predictor.intervals:
        predicted = early.predict(frame[:200], interval="mean", confidence=0.9999)
        truth = exact.predict(frame[:200])["prediction"]
    assert truth.is_between(predicted["lower"], predicted["upper"]).all()
    early.save(tmp_path / "fit.sy")
    assert repr(sy.load(tmp_path / "fit.sy")) == repr(early)
    assert sy.fit(model, frame, time_limit="1h", **clustering).table().equals(exact.table())


@pytest.mark.parametrize("model", [*MODELS[::2], *long(*MODELS[1::2])])
def test_threads_and_memory_change_no_bit(model, monkeypatch):
    frame = make_frame(200_000)
    expected = sy.fit(model, frame).table()
    assert sy.fit(model, frame, memory_limit="1MB").table().equals(expected)
    for threads in (1, 5):
        monkeypatch.setattr(pl, "thread_pool_size", lambda threads=threads: threads)
        assert sy.fit(model, frame).table().equals(expected)


@pytest.mark.parametrize("model", MODELS)
def test_a_result_holds_no_rows(model):
    inference = "robust" if "robust" in model.capabilities.inference else "auto"
    small, large = (len(pickle.dumps(sy.fit(model, make_frame(rows), inference=inference))) for rows in (10**4, 10**5))
    assert large < small + 200


def test_two_callers_at_once():
    frame = make_frame(100_000)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda model: sy.fit(model, frame).table(), MODELS))
    assert all(one.equals(sy.fit(model, frame).table()) for one, model in zip(together, MODELS, strict=True))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
@pytest.mark.filterwarnings("ignore")
def test_a_forked_child_is_told_instead_of_hanging(frame, monkeypatch):
    sy.fit("y ~ g", frame)
    monkeypatch.setattr(forking, "_PATIENCE_SECONDS", 0.3)
    if not (child := os.fork()):
        signal.alarm(20)
        try:
            sy.fit("y ~ g", frame)
        except sy.SteelyardError as error:
            os._exit(7 if "spawn" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_it_works_where_kernels_cannot_be_cached():
    result = run_python(
        "from numba.core import caching; caching.CacheImpl._locator_classes = []; import steelyard as sy;"
        f"print(sy.fit('arr_delay ~ dep_delay', {str(FLIGHTS)!r}, inference='classical').rows_used)"
    )
    assert result.stdout.strip() == "327346" and "NUMBA_CACHE_DIR" in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
@pytest.mark.parametrize("layout", ["one row group", *long("tiny files", "800 columns", "csv", "one batch", "jsonl")])
def test_memory_does_not_grow_with_rows(tmp_path, layout):
    def peak(scale):
        folder = tmp_path / str(scale)
        folder.mkdir()
        # The smaller CSV must already be long enough to fill Polars' read-ahead, which is a few hundred MB.
        columns, rows = {"800 columns": (800, 20_000), "csv": (10, 3_600_000)}.get(layout, (10, 1_200_000))
        frame = sy.simulate("linear", rows=rows * scale, columns=columns).collect()
        if layout == "csv":
            frame.write_csv(folder / "a.csv", float_precision=4)
        elif layout == "jsonl":
            frame.with_columns(pl.all().round(3)).write_ndjson(folder / "a.jsonl")
        elif layout == "one batch":
            feather.write_feather(frame.rechunk().to_arrow(), folder / "a.arrow", "uncompressed", chunksize=10**9)
        else:
            for number, part in enumerate(frame.iter_slices(2000) if layout == "tiny files" else [frame]):
                size = 5000 if layout == "800 columns" else part.height
                part.write_parquet(folder / f"{number}.parquet", compression="uncompressed", row_group_size=size)
        code = (
            f"import steelyard as sy; sy.fit('y ~ .', {str(folder)!r}, memory_limit='100MB', inference='classical');"
            "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        )
        return 1024 * int(run_python(code).stdout), frame.estimated_size()

    (small, small_data), (large, large_data) = peak(1), peak(4)
    assert large - small < 0.3 * (large_data - small_data)
