"""Named statistics: their values, and their errors, against independent implementations."""

import json
from fractions import Fraction

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

import steelyard as sy
from steelyard.procedures.estimating import layout
from steelyard.sources import table
from steelyard.summaries import partition, quantiles, scores
from tests.support import ROOT, SHARED, assert_same_table, make_frame, needs_shared, row, shared_json

REFERENCES = {
    "mean(y)": lambda d: d["y"].mean(),
    "sum(cost)": lambda d: d["cost"].sum(),
    "count()": lambda d: len(d["y"]),
    "count(y > 0)": lambda d: (d["y"] > 0).sum(),
    "proportion(y > 1)": lambda d: (d["y"] > 1).mean(),
    "variance(y)": lambda d: d["y"].var(ddof=1),
    "sd(log(cost))": lambda d: np.log(d["cost"]).std(ddof=1),
    "skewness(z ** 2)": lambda d: stats.skew(d["z"] ** 2),
    "kurtosis(z)": lambda d: stats.kurtosis(d["z"]),
    "covariance(x, y)": lambda d: np.cov(d["x"], d["y"])[0, 1],
    "correlation(x, y)": lambda d: np.corrcoef(d["x"], d["y"])[0, 1],
    "median(y)": lambda d: np.median(d["y"]),
    "quantile(count, 0.9)": lambda d: np.quantile(d["count"], 0.9),
    "quantile(y, 0.75) - quantile(y, 0.25)": lambda d: stats.iqr(d["y"]),
    "max(y) - min(y)": lambda d: np.ptp(d["y"]),
    "trimmed_mean(cost, 0.13)": lambda d: stats.trim_mean(d["cost"], 0.13),
    "trimmed_mean(count, 0.2)": lambda d: stats.trim_mean(d["count"], 0.2),
    "auc(event, x)": lambda d: metrics.roc_auc_score(d["event"], d["x"]),
    "auc(event, count)": lambda d: metrics.roc_auc_score(d["event"], d["count"]),
    "average_precision(event, x)": lambda d: metrics.average_precision_score(d["event"], d["x"]),
    "average_precision(event, count)": lambda d: metrics.average_precision_score(d["event"], d["count"]),
    "log_loss(event, z / 6)": lambda d: metrics.log_loss(d["event"], d["z"] / 6),
    "rmse(y, x)": lambda d: metrics.root_mean_squared_error(d["y"], d["x"]),
    "f1(event, x > 0)": lambda d: metrics.f1_score(d["event"], d["x"] > 0),
    "sum(cost) / sum(z)": lambda d: d["cost"].sum() / d["z"].sum(),
    "log(sd(cost) / mean(cost))": lambda d: np.log(stats.variation(d["cost"], ddof=1)),
}
ALL = list(REFERENCES)
SURVEY = json.loads((ROOT / "tests" / "reference" / "survey.json").read_text())
DESIGNS = [
    {},
    {"cluster": "site"},
    {"strata": "h", "sampling_weights": "w"},
    {"frequency_weights": "k"},
    {"strata": "h", "cluster": "site", "frequency_weights": "k", "sampling_weights": "w"},
]


def arrays(frame):
    return {name: frame[name].to_numpy() for name in frame.columns}


def shrink(patch, shard_rows=400, small_group=1):
    """Small data then takes the paths of large data: buckets, shards, scratch files and many passes."""
    patch.setattr(layout, "_SHARD_ROWS", shard_rows)
    patch.setattr(layout, "_SMALL_GROUP", small_group)
    patch.setattr(quantiles, "_MOST_KEPT", 300)
    patch.setattr(quantiles, "_LEAST_KEPT", 20)
    patch.setattr(scores, "_SHARD_ROWS", 150)
    patch.setattr(partition, "_RUN_BYTES", 5000)


@pytest.mark.parametrize("path", ["held", "streamed", "shards", "both"])
@pytest.mark.parametrize("by", [None, "g"])
def test_values_are_exact(frame, monkeypatch, path, by):
    if path != "held":
        shrink(monkeypatch, small_group={"streamed": 1, "shards": 10**6, "both": 375}[path])
    found = sy.estimate(ALL, frame, by=by, memory_limit="1MB").table()
    groups = [frame] if by is None else frame.sort(by).partition_by(by)
    expected = [reference(arrays(group)) for group in groups for reference in REFERENCES.values()]
    np.testing.assert_allclose(found["estimate"], expected, rtol=1e-11, atol=1e-14)
    assert found["term"].to_list() == ALL * len(groups)


@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.integers(-3, 3) | st.floats(-1e6, 1e6), st.integers(1, 3)),
        min_size=1,
        max_size=200,
    ),
    st.floats(0, 1),
)
def test_grouped_quantiles_of_counted_rows(rows, share):
    frame = pl.DataFrame(rows, schema={"g": pl.Int64, "x": pl.Float64, "n": pl.Int64}, orient="row")
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, shard_rows=0.5)
        patch.setattr(quantiles, "_MOST_KEPT", 4)
        patch.setattr(quantiles, "_LEAST_KEPT", 2)
        found = sy.estimate(f"quantile(x, {share!r})", frame, by="g", frequency_weights="n").table()
    expected = [np.quantile(np.repeat(part["x"], part["n"]), share) for part in frame.sort("g").partition_by("g")]
    np.testing.assert_allclose(found["estimate"], expected, rtol=1e-9, atol=1e-6)


def test_weighted_scores_agree_with_scikit_learn(frame, monkeypatch):
    d = arrays(frame)
    references = (metrics.roc_auc_score, metrics.average_precision_score)
    expected = [score(d["event"], d["count"], sample_weight=d["w"] * d["k"]) for score in references]
    for _ in range(2):
        found = sy.estimate(
            ["auc(event, count)", "average_precision(event, count)"], frame, sampling_weights="w", frequency_weights="k"
        )
        np.testing.assert_allclose(found.table()["estimate"], expected, rtol=1e-12)
        shrink(monkeypatch)


SMOOTH = [name for name in ALL if not name.startswith(("count", "sum(cost)", "max", "median", "quantile"))] + [
    "sum(cost) / sum(z)"
]


@pytest.mark.parametrize("cluster", [None, "site"])
@pytest.mark.parametrize("statistic", SMOOTH)
def test_errors_are_those_of_a_jackknife_by_brute_force(statistic, cluster):
    frame = make_frame(252)
    data, units = arrays(frame), frame["site"].to_numpy() if cluster else np.arange(frame.height)
    reference, distinct = REFERENCES[statistic], np.unique(units)
    without = np.array([reference({name: values[units != unit] for name, values in data.items()}) for unit in distinct])
    expected = np.sqrt((len(distinct) - 1) * np.mean((without - reference(data)) ** 2))
    # Rank statistics are linearised, and a variance's n / (n - 1) is held fixed.
    tolerance = (
        0.06
        if statistic.startswith(("trimmed", "auc", "average"))
        else 0.01
        if "sd" in statistic or "variance" in statistic
        else 1e-9
    )
    assert row(sy.estimate(statistic, frame, cluster=cluster))["std_error"] == pytest.approx(expected, tolerance)


@pytest.mark.parametrize("design", DESIGNS, ids=str)
def test_buckets_give_nearly_the_errors_of_single_units(monkeypatch, design):
    frame = make_frame(30_000).with_columns(site=pl.int_range(pl.len()) // 4, y=pl.col("y") + 3 * (pl.col("h") == "u"))
    exact = sy.estimate(ALL, frame, by="event", diagnostic=False, **design).table()
    monkeypatch.setattr(layout, "_SHARD_ROWS", 1000)
    hashed = sy.estimate(ALL, frame, by="event", diagnostic=False, **design).table()
    np.testing.assert_allclose(hashed["std_error"].to_numpy(), exact["std_error"].to_numpy(), rtol=0.1, atol=1e-9)


@pytest.mark.parametrize(("name", "cluster"), [("strata", None), ("both", "psu")])
def test_survey_designs_agree_with_r(name, cluster):
    answers, path = SURVEY[name], ROOT / "tests" / "reference" / "survey.csv"
    design = {"strata": "stratum", "cluster": cluster, "sampling_weights": "w"}

    def check(result, expected, rel=1e-9):
        for column, values in expected.items():
            np.testing.assert_allclose(result.table()[column], values, rel)

    for statistic in ("mean(x)", "sum(x)", "sum(x) / sum(z)"):
        check(sy.estimate(statistic, path, **design), answers[statistic])
    for statistic in ("mean(x)", "sum(x)"):
        grouped = sy.estimate(statistic, path, by="part", **design)
        check(grouped, answers["by"][statistic])
        # Rows, unlike these few clusters, are hashed to find the covariance.
        check(grouped.contrast("a", "b"), answers["contrast"][statistic], 1e-3 if cluster else 0.03)
    assert row(sy.estimate("quantile(x, 0.8)", path, **design))["estimate"] == answers["quantile"]


def test_auc_has_delongs_error():
    found = row(sy.estimate("auc(event, x)", ROOT / "tests" / "reference" / "survey.csv"))
    assert found["estimate"] == pytest.approx(SURVEY["auc"]["estimate"], 1e-12)
    assert found["std_error"] == pytest.approx(SURVEY["auc"]["delong"], 0.005)


def test_a_mean_is_students_when_asked_for_robust(frame):
    found, expected = (
        row(sy.estimate("mean(y)", frame, inference="robust", confidence=0.9)),
        stats.ttest_1samp(frame["y"], 0),
    )
    assert (found["lower"], found["upper"]) == pytest.approx(tuple(expected.confidence_interval(0.9)), 1e-10)
    assert found["p_value"] == pytest.approx(expected.pvalue, 1e-8)


def test_a_total_has_the_error_of_a_bootstrap_of_all_rows(frame):
    found = sy.estimate("sum(z)", frame, by="g").table()
    padded = [np.where(frame["g"] == level, frame["z"], 0) for level in "abcd"]
    np.testing.assert_allclose(found["std_error"], np.std(padded, axis=1, ddof=1) * np.sqrt(frame.height), 1e-10)
    alone = row(sy.estimate("count()", frame))
    assert (alone["estimate"], alone["std_error"]) == (frame.height, pytest.approx(0, abs=1e-9))


@pytest.mark.parametrize("statistic", ["proportion(y > 0)", "mean(y > 0)", "mean(y)"])
@pytest.mark.parametrize(("events", "rows"), [(1, 7), (3, 1000), (500, 501), (2, 300_000)])
def test_proportions_are_clopper_pearsons(statistic, events, rows):
    found = row(sy.estimate(statistic, {"y": (np.arange(rows) < events) * 1}))
    assert (found["lower"], found["upper"]) == pytest.approx(tuple(stats.binomtest(events, rows).proportion_ci()), 1e-6)


def test_a_proportion_without_events_still_has_a_bound():
    data = {"y": [0] * 1000 + [1], "id": [*range(50)] * 20 + [0], "g": ["a"] * 1000 + ["b"]}
    assert sy.estimate("100 * mean(y)", data, by="g").table()["upper"][0] == pytest.approx(
        100 * (1 - 0.025 ** (1 / 1000))
    )
    assert sy.estimate("mean(y)", data, by="g", cluster="id").table()["upper"][0] == pytest.approx(
        1 - 0.025 ** (1 / 50)
    )


@pytest.mark.parametrize(
    ("share", "rows"), [(0.5, 6), (0.5, 1001), (0.95, 300), (0.01, 250_000), (0.95, 29), (0.1, 20)]
)
def test_quantile_limits_are_scipys_order_statistics(share, rows):
    x = np.random.default_rng(1).normal(size=rows)
    found, expected = (
        row(sy.estimate(f"quantile(x, {share})", {"x": x})),
        stats.quantile_test(x, p=share).confidence_interval(),
    )
    assert [found["lower"], found["upper"]] == [None if np.isnan(end) else end for end in expected]
    assert (found["note"] is not None) == np.isnan(expected).any()


@pytest.mark.parametrize("design", DESIGNS, ids=str)
@settings(max_examples=3)
@given(cuts=st.lists(st.integers(0, 1500), max_size=6), streamed=st.booleans())
def test_any_split_into_files_or_threads(frame, tmp_path_factory, design, cuts, streamed):
    folder, bounds = tmp_path_factory.mktemp("parts"), [0, *sorted(cuts), 1500]
    for number in range(len(bounds) - 1):
        frame[bounds[number] : bounds[number + 1]].write_parquet(folder / f"{number}.parquet")
    with pytest.MonkeyPatch.context() as patch:
        if streamed:
            shrink(patch, small_group=375)
        whole = sy.estimate(ALL, frame, by="g", **design)
        patch.setattr(table, "part_target", lambda rows: 1)
        patch.setattr(pl, "thread_pool_size", lambda: 5)
        assert_same_table(sy.estimate(ALL, folder, by="g", **design), whole, 1e-7)


@pytest.mark.parametrize("design", [{}, {"cluster": "site"}, {"strata": "h", "sampling_weights": "w"}], ids=str)
def test_counts_equal_repeated_rows(design):
    frame = make_frame(400).with_columns(n=pl.col("site") % 4)
    repeated = frame.select(pl.all().gather(pl.int_range(pl.len()).repeat_by("n").explode().drop_nulls()))
    counted = sy.estimate(ALL, frame, by="event", frequency_weights="n", **design)
    assert_same_table(counted, sy.estimate(ALL, repeated, by="event", **design), 1e-7)


def test_the_scale_of_sampling_weights_changes_only_totals(frame):
    free = [name for name in ALL if not name.startswith("count") and name != "sum(cost)"]
    assert_same_table(*(sy.estimate(free, frame, sampling_weights=w) for w in ("w", "w * 1e6")), 1e-7)


def test_an_id_lands_in_one_bucket_whatever_its_type():
    frame = make_frame(210_000).with_columns(id=pl.int_range(pl.len()) // 7)
    results = [
        sy.estimate("mean(y)", frame.cast({"id": kind}), cluster="id") for kind in (pl.Int32, pl.UInt64, pl.Float64)
    ]
    assert results[0].table().equals(results[1].table()) and results[0].table().equals(results[2].table())
    assert row(sy.estimate("mean(y)", frame, cluster="id", seed=1))["std_error"] != row(results[0])["std_error"]


@needs_shared
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", ["Lew", "Michelso", "NumAcc1", "NumAcc2", "NumAcc3", "NumAcc4"])
def test_nist_univariate_values_to_the_precision_of_float64(name, streamed, monkeypatch):
    if streamed:
        shrink(monkeypatch, shard_rows=1)
    certified, path = shared_json("nist/certified.json")["univariate"][name], SHARED / "nist" / f"{name}.csv"
    values = [Fraction(value) for value in pl.read_csv(path, infer_schema_length=None).to_series()]
    exact_mean = sum(values) / len(values)
    exact = [float(exact_mean), float(sum((value - exact_mean) ** 2 for value in values) / (len(values) - 1)) ** 0.5]
    column = sy.scan(path).columns[0]
    found = sy.estimate([f"mean({column})", f"sd({column})"], path).table()["estimate"]
    # Exact arithmetic on the rounded inputs is the best that float64 allows.
    np.testing.assert_allclose(found, exact, rtol=3e-15)
    for ours, best, key in zip(found, exact, ("mean", "sd"), strict=True):
        assert abs(ours - certified[key]) <= abs(best - certified[key]) + 3e-15 * abs(best)


@pytest.mark.parametrize("rows", [1000, 250_000])
def test_a_large_offset_costs_no_digits(rows):
    frame = pl.DataFrame({"x": np.arange(rows) % 10.0, "g": np.arange(rows) % 3})
    statistics = ["sd(x)", "skewness(x)", "mean(x) - median(x)"]
    far = frame.with_columns(pl.col("x") + 1e9 * pl.col("g"))
    near, far = (sy.estimate(statistics, data, by="g").table() for data in (frame, far))
    for column in ("estimate", "std_error"):
        np.testing.assert_allclose(far[column], near[column], rtol=0.01, atol=1e-6)


def test_groups_of_very_different_sizes_keep_their_own_digits():
    g = np.arange(300_000) % 3
    x = np.choose(g, [1e12, 1e-3, 0]) * np.random.default_rng(0).uniform(1, 2, len(g))
    table = sy.estimate("mean(x)", {"x": x, "g": g}, by="g").table()
    np.testing.assert_allclose(table["estimate"], [x[g == k].mean() for k in range(3)], 1e-13)
    assert table["lower"][2] is None


@pytest.mark.parametrize(
    ("size", "options"), [(3, {}), (3, {"frequency_weights": "f"}), (30, {"frequency_weights": "f"})]
)
@pytest.mark.parametrize("strata", ["h", None])
def test_buckets_are_fair_to_small_strata_and_uneven_counts(monkeypatch, size, options, strata):
    rows = 210_000 if strata else 1500
    place, h = np.arange(rows) % size, np.arange(rows) // size
    data = {"x": place + 30 * np.sin(h) * bool(strata), "h": h, "f": np.maximum(1000 // (1 + place) ** 2, 1)}
    errors = []
    for held in (10**6, 1000):
        monkeypatch.setattr(layout, "_SHARD_ROWS", held)
        errors.append(sy.estimate(["mean(x)", "sum(x)"], data, strata=strata, **options).table()["std_error"])
    np.testing.assert_allclose(*errors, rtol=0.04)


def test_counts_too_large_to_add_one_to():
    assert row(sy.estimate("median(x)", {"x": range(15), "n": [3e15] * 15}, frequency_weights="n"))["estimate"] == 7
