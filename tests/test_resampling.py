"""The bootstrap and its kin, for functions, named statistics and fits."""

import traceback

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, stats
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor

import steelyard as sy
from steelyard.kernels import hashing
from steelyard.models.contract import RESAMPLING, Units
from steelyard.models.glm.refit import Refit
from steelyard.procedures.resampling.samples import Sample, replicate_keys
from steelyard.sources import table
from tests.support import assert_same_table, assert_terms, by_term, make_frame, row


def mean(frame, weights):
    return frame["y"].to_numpy() @ weights / weights.sum()


@pytest.fixture(scope="module")
def large():
    return make_frame(60_000).sort("y")


def test_the_hash_never_changes():
    key, units = hashing.stream(0, "buckets"), np.array([0, 1, 2**40], np.uint64)
    texts = pl.Series(["a", "a much longer identifier"])
    found = [int(key), hashing.buckets_of(key, units, 4096).tolist(), hashing.stable_keys(texts).tolist()]
    assert found == [16725725342743290590, [581, 3037, 308], [9185621689112119093, 18003723245915273810]]
    # SplitMix64's first output from a seed of zero.
    assert hashing.mix(np.uint64(0), np.uint64(1)) == 0xE220A8397B1DCDAF


@pytest.mark.parametrize("step", [1, 4096, 2**32])
def test_buckets_of_regular_ids_are_as_if_random(step):
    buckets = hashing.buckets_of(hashing.stream(5), np.arange(400_000, dtype=np.uint64) * np.uint64(step), 64)
    for lag in (1, 2, 64, 4096):
        assert 1e-4 < stats.chisquare(np.bincount(buckets[lag:] * 64 + buckets[:-lag])).pvalue < 1 - 1e-4


@pytest.mark.parametrize("total", [20, 200, 10**7])
@pytest.mark.parametrize("poisson", [False, True])
def test_weights_have_their_distribution(total, poisson):
    sample = Sample.of(Units(20), hashing.stream(1))
    weights = sample.resample(np.array([float(total)]), replicate_keys(hashing.stream(2), 0, 4000), poisson, None)
    law = stats.poisson(total / 20) if poisson else stats.binom(total, 1 / 20)
    edges = np.unique(law.ppf(np.linspace(0.02, 0.98, 12)))
    for unit in (0, 19):
        seen = np.bincount(np.searchsorted(edges, weights[:, unit]), minlength=len(edges) + 1)
        assert stats.chisquare(seen, 4000 * np.diff([0, *law.cdf(edges), 1])).pvalue > 1e-3
    assert (weights.sum(1) == total).all() != poisson and len(np.unique(weights, axis=0)) == 4000


@given(st.integers(20, 300), st.integers(1, 4), st.booleans(), st.integers(0, 99))
def test_parts_are_disjoint_and_keep_clusters_whole(rows, strata, clustered, seed):
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, 40, rows) if clustered else np.arange(rows)
    units = Units(rows, ids.astype(np.uint64) if clustered else None, strata=(ids % strata).astype(np.uint32))
    sample = Sample.of(units, hashing.stream(seed))
    parts = [sample.part(number, sample.count // 3) for number in range(3)]
    taken = np.concatenate([part.rows for part in parts])
    assert len(set(taken)) == len(taken) and sorted(np.concatenate([h.rows for h in sample.halves()])) == [*range(rows)]
    for part in parts:
        assert np.isin(ids, ids[part.rows]).sum() == len(part.rows)
        assert np.abs(part.sizes - sample.sizes * part.count / sample.count).max() <= 2


@pytest.mark.parametrize("inference", ["auto", *RESAMPLING])
def test_a_function_gets_the_error_of_a_mean_from_a_sorted_file(large, inference):
    found = row(sy.estimate(mean, large, columns=["y"], inference=inference))
    error = stats.sem(large["y"])
    assert (found["term"], found["estimate"]) == ("mean", pytest.approx(large["y"].mean(), 1e-12))
    assert found["std_error"] == pytest.approx(error, 0.08)
    assert [found["lower"], found["upper"]] == pytest.approx(
        found["estimate"] + np.array([-1.96, 1.96]) * error, abs=0.3 * error
    )


@pytest.mark.parametrize("draws", ["multinomial", "poisson"])
def test_blb_makes_no_resample_of_all_the_rows(large, draws):
    calls = []

    def spy(frame, weights):
        calls.append((frame.height, weights.sum(), weights @ frame["y"].to_numpy()))
        return mean(frame, weights)

    sy.estimate(
        spy, large, columns="y", inference="blb", gamma=0.6, subsets=5, replicates=30, draws=draws, diagnostic=False
    )
    heights, totals, sums = np.array(calls[-155:]).T
    assert [height for height, _, _ in calls].count(60_000) == 1 and set(heights) == {round(60_000**0.6)}
    assert np.allclose(totals, 60_000) == (draws == "multinomial") and len(set(sums)) == 155


def test_more_subsets_are_drawn_where_they_differ():
    rng = np.random.default_rng(0)
    results = [sy.estimate(mean, {"y": y}) for y in (rng.normal(size=200_000), rng.lognormal(0, 1.4, 200_000))]
    few, many = (int(result.inference.split("(")[1].split()[0]) for result in results)
    assert few <= 12 < many


@pytest.mark.parametrize("interval", ["percentile", "basic", "bca"])
def test_bootstrap_intervals_agree_with_scipy(interval):
    y = np.random.default_rng(1).lognormal(size=60)
    expected = stats.bootstrap([y], np.mean, method=interval, n_resamples=40_000, rng=0)
    found = row(sy.estimate(mean, {"y": y}, inference="bootstrap", interval=interval, replicates=20_000))
    error = expected.standard_error
    assert found["std_error"] == pytest.approx(error, 0.02)
    assert (found["lower"], found["upper"]) == pytest.approx(tuple(expected.confidence_interval), abs=0.07 * error)


DESIGNS = [
    {"cluster": "id"},
    {"strata": "tier"},
    {"strata": "tier", "cluster": "id", "sampling_weights": "w"},
    {"frequency_weights": "count"},
    {"by": "event"},
]


@pytest.mark.parametrize("design", DESIGNS, ids=str)
@pytest.mark.parametrize(("inference", "memory"), [*((name, None) for name in RESAMPLING), ("blb", "2MB")])
def test_every_scheme_respects_the_design(large, design, inference, memory):
    # Sorted by y, neighbours are alike: as clusters they raise the error, and as strata they lower it.
    frame = large[::2].with_columns(id=pl.int_range(pl.len()) // 3, tier=pl.int_range(pl.len()) // 6000)
    expected = sy.estimate("mean(y)", frame, **design).table()
    found = sy.estimate(mean, frame, columns="y", inference=inference, memory_limit=memory, **design).table()
    np.testing.assert_allclose(found["std_error"].to_numpy(), expected["std_error"], 0.12)
    assert ((found["estimate"] - expected["estimate"]).abs() < (0.3 if memory else 1e-9) * expected["std_error"]).all()


def test_strata_of_two_clusters_keep_their_variance(frame):
    frame = frame.with_columns(tier=pl.int_range(pl.len()) // 30, id=pl.int_range(pl.len()) % 2)
    exact, drawn = (
        row(sy.estimate("sum(y)", frame, strata="tier", cluster="id", inference=i)) for i in ("auto", "bootstrap")
    )
    assert drawn["std_error"] == pytest.approx(exact["std_error"], 0.07)


def test_a_cluster_drawn_twice_counts_twice():
    seen = []

    def spy(frame, weights):
        seen.append(
            frame.with_columns(weight=weights).group_by("id").agg(pl.col("weight").n_unique(), top=pl.max("weight"))
        )
        return mean(frame, weights)

    sy.estimate(
        spy,
        {"y": np.arange(60.0), "id": np.arange(60) % 12},
        cluster="id",
        inference="bootstrap",
        interval="basic",
        replicates=40,
    )
    assert all(one["weight"].max() == 1 and one["top"].sum() == 12 for one in seen[-40:])
    assert max(one["top"].max() for one in seen[-40:]) >= 3


@pytest.mark.parametrize("inference", RESAMPLING)
def test_named_statistics_by_resampling(large, inference):
    statistics = ["sd(y)", "quantile(y, 0.8)", "auc(event, x)", "sum(cost) / sum(z)", "trimmed_mean(y, 0.1)"]
    frame = large[::6].with_columns(pl.when(pl.col("k") > 1).then("cost"))
    exact, drawn = (sy.estimate(statistics, frame, inference=name).table() for name in ("auto", inference))
    assert drawn["estimate"].equals(exact["estimate"])
    np.testing.assert_allclose(drawn["std_error"].to_numpy(), exact["std_error"], 0.25)


@pytest.mark.parametrize("memory", [None, "2MB"])
@pytest.mark.parametrize("design", [{}, {"cluster": "id"}, {"time": "t"}], ids=str)
def test_any_split_or_thread_count_gives_the_same_answer(large, tmp_path, monkeypatch, design, memory):
    frame = large.select("y", id=pl.int_range(pl.len()) % 9000, t=pl.int_range(pl.len()).shuffle(0))
    options = {"columns": "y", "memory_limit": memory, "diagnostic": False, **design}
    expected = sy.estimate(mean, frame, **options)
    for number, part in enumerate(frame.iter_slices(7001)):
        part.write_parquet(tmp_path / f"{number}.parquet")
    monkeypatch.setattr(table, "part_target", lambda rows: 1)
    monkeypatch.setattr(pl, "thread_pool_size", lambda: 5)
    assert_same_table(sy.estimate(mean, tmp_path, **options), expected)
    assert row(sy.estimate(mean, frame, seed=1, **options))["std_error"] != row(expected)["std_error"]


def test_rows_beyond_memory_are_pieced_together_without_the_bias_of_a_part(scratch):
    def biased(power):
        return lambda frame, weights: mean(frame, weights) + 30 / frame.height**power

    data = {"y": np.random.default_rng(5).normal(size=400_000)}
    result = sy.estimate(biased(1), data, memory_limit="8MB", diagnostic=False)
    assert row(result)["estimate"] == pytest.approx(data["y"].mean(), abs=2e-5) and "pieced" in result.notes[-1]
    assert "too biased" in row(sy.estimate(biased(0.7), data, memory_limit="8MB", diagnostic=False))["note"]
    with pytest.raises(sy.SteelyardError, match="memory_limit of about"):
        sy.estimate(mean, data, memory_limit="8MB", inference="bootstrap")
    assert not list(scratch.iterdir())


def test_numbers_arrays_and_dicts(frame):
    def several(frame, weights):
        means = weights @ frame.to_numpy() / weights.sum()
        return {"x": means[0], "both": means, "grid": np.outer(means, [1, 2])}

    result = sy.estimate(several, frame, columns=["x", "z"], replicates=50)
    assert list(by_term(result)) == ["x", "both[0]", "both[1]", "grid[0, 0]", "grid[0, 1]", "grid[1, 0]", "grid[1, 1]"]
    assert by_term(result)["grid[1, 1]"] == pytest.approx(2 * frame["z"].mean())
    for wrong in ("text", None, {"a": "text"}, [[1], [1, 2]]):
        with pytest.raises(sy.SteelyardError, match="must return a number"):
            sy.estimate(lambda frame, weights, wrong=wrong: wrong, frame)


def test_an_error_in_the_function_comes_back_with_its_traceback(large):
    def fragile(frame, weights):
        return mean(frame, weights) + 1 // (frame.height == 60_000)

    with pytest.raises(
        sy.SteelyardError, match=r"fragile raised ZeroDivisionError.*test_resampling.py, line"
    ) as caught:
        sy.estimate(fragile, large)
    assert "1 // (frame.height" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("rows", [2000, 100_000])
def test_the_diagnostic_withholds_what_the_bootstrap_gets_wrong(rows):
    def several(frame, weights):
        y = frame["y"].to_numpy()
        return {"mean": mean(frame, weights), "max": y.max(), "fair": np.tanh(y) @ weights / weights.sum()}

    notes = by_term(sy.estimate(several, {"y": np.random.default_rng(0).standard_cauchy(rows)}), "note")
    assert "diagnostic failed" in notes["mean"] and "maximum" in notes["max"] and notes["fair"] is None


@pytest.mark.parametrize("inference", ["auto", *RESAMPLING])
def test_a_function_that_ignores_its_weights_gets_no_interval(frame, inference):
    found = row(sy.estimate(lambda frame, weights: frame["y"].mean(), frame, inference=inference))
    assert found["lower"] is None and "ignores them" in found["note"]


@pytest.mark.parametrize("memory", [None, "20MB"])
@pytest.mark.parametrize("diagnostic", [True, False])
def test_a_level_that_most_subsets_lack_is_never_a_zero_or_a_shorter_table(diagnostic, memory):
    rng = np.random.default_rng(6)
    frame = pl.DataFrame({"g": np.where(np.arange(300_000) % 60_000 == 7, 1, 0), "y": rng.normal(size=300_000)})
    frame = frame.with_columns(pl.col("y") + 3 * pl.col("g"))

    def by_level(frame, weights):
        g, y = frame["g"].to_numpy(), frame["y"].to_numpy()
        sums, counts = np.bincount(g, y * weights), np.bincount(g, weights)
        zero_if_absent = sums[1] / counts[1] if len(sums) > 1 else 0.0
        return {**{f"level {level}": sums[level] / counts[level] for level in range(len(sums))}, "zero": zero_if_absent}

    result = sy.estimate(by_level, frame, diagnostic=diagnostic, memory_limit=memory)
    lower, notes = by_term(result, "lower"), by_term(result, "note")
    assert lower["level 0"] is not None and lower["level 1"] is None and lower["zero"] is None
    assert notes["level 1"] and notes["zero"]
    fit = sy.fit("y ~ C(g)", frame, inference="blb", memory_limit=memory)
    assert_same_table(fit, sy.fit("y ~ C(g)", frame), 0.05)


def test_scikit_learn_estimators(large):
    pairs = [(LinearRegression(), "y", "gaussian"), (LogisticRegression(alpha=0, tol=1e-8), "event", "binomial")]
    for estimator, outcome, family in pairs:
        found = sy.estimate(estimator, large, columns=["x", "z"], outcome=outcome, diagnostic=False)
        expected = sy.fit(f"{outcome} ~ x + z", large, family=family)
        assert_terms(found, "estimate", by_term(expected), 1e-4)
        assert_terms(found, "std_error", by_term(expected, "std_error"), 0.12)
        assert not hasattr(estimator, "coef_")
    forest = sy.estimate(
        RandomForestRegressor(3, max_depth=2), large[::100].select("x", "z", "y"), outcome="y", inference="none"
    )
    assert sum(by_term(forest).values()) == pytest.approx(1)
    for estimator, options, message in [
        (KNeighborsRegressor(), {"outcome": "y"}, "sample_weight"),
        (LinearRegression(), {}, "needs outcome="),
        (LinearRegression(), {"outcome": "y"}, "'g' holds String"),
    ]:
        with pytest.raises(sy.SteelyardError, match=message):
            sy.estimate(estimator, large, **options)


@pytest.mark.parametrize("inference", ["blb", "bootstrap"])
def test_the_stationary_form_meets_theory_for_a_moving_sum(inference):
    rng, found = np.random.default_rng(7), []
    for _ in range(6):
        frame = pl.DataFrame({"y": np.convolve(rng.normal(size=5004), np.ones(5), "valid"), "t": np.arange(5000)})
        frame = frame.sample(fraction=1, shuffle=True, seed=0)
        both = [{}, {"time": "t", "block_length": 10}]
        found.append(
            [
                row(sy.estimate("mean(y)", frame, inference=inference, diagnostic=False, **one))["std_error"]
                for one in both
            ]
        )
    assert np.mean(found, 0) * np.sqrt(5000) == pytest.approx([2.24, 4.61], 0.04)


@pytest.mark.parametrize("memory", [None, "4MB"])
def test_the_block_length_follows_the_dependence(memory):
    noise = np.random.default_rng(8).normal(size=100_000)
    frame = pl.DataFrame({"y": signal.lfilter([1], [1, -0.9], noise), "t": np.arange(len(noise))})
    found = row(sy.estimate("mean(y)", frame.with_columns(pl.col("t").cast(pl.Date)), time="t", memory_limit=memory))
    assert found["std_error"] == pytest.approx(10 / np.sqrt(len(noise)), 0.15)
    walk = {"y": noise[:3000].cumsum(), "t": np.arange(3000)}
    assert "too short" in row(sy.estimate("mean(y)", walk, time="t"))["note"]


MODELS = [
    sy.GLM("y ~ x * g + z"),
    sy.GLM("event ~ x + g", family="binomial", link="probit"),
    sy.GLM("count ~ x + h", family="negative_binomial", exposure="z"),
    sy.GLM("cost ~ x + z", family="gamma"),
    sy.GLM("cost ~ x + z", family="tweedie"),
]


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.family)
def test_replicates_solved_together_equal_separate_fits(frame, monkeypatch, model):
    refits, problem = [], Refit.problem
    monkeypatch.setattr(Refit, "problem", lambda self, frames: refits.append(problem(self, frames)) or refits[-1])
    fit = sy.fit(model, frame, inference="bootstrap", replicates=10)
    if model.family == "negative_binomial":
        model = sy.GLM(model.formula, family=model.family, exposure="z", theta=fit.statistics["theta"])
    counts = np.random.default_rng(0).poisson(1.0, (3, frame.height)).astype(float)
    with np.errstate(all="ignore"):
        changes = refits[0].at(None, np.ones(frame.height)).again(counts)
    for line, change in zip(counts, changes, strict=True):
        expected = sy.fit(model, frame.with_columns(n=line), frequency_weights="n").table()
        found = (fit._basis @ (fit._working + change))[fit._coefficients.columns]
        assert (np.abs(found - expected["estimate"].to_numpy()) < 0.02 * expected["std_error"].to_numpy()).all()


@pytest.mark.parametrize(
    "options",
    [{}, {"cluster": "id"}, {"frequency_weights": "count"}, {"sampling_weights": "w"}, {"memory_limit": "5MB"}],
    ids=str,
)
@pytest.mark.parametrize("inference", ["blb", "buckets"])
def test_a_fits_errors_are_near_the_sandwichs(large, inference, options):
    frame, model = large.with_columns(id=pl.int_range(pl.len()) // 2), "event ~ x + z + g"
    found, robust = (
        sy.fit(model, frame, family="binomial", inference=name, **options) for name in (inference, "robust")
    )
    assert ("Little" if inference == "blb" else "random buckets") in found.inference
    assert_terms(found, "estimate", by_term(robust), 1e-8)
    assert_terms(found, "std_error", by_term(robust, "std_error"), 0.12)
    assert found.test("g").statistic == pytest.approx(robust.test("g").statistic, 0.25)


@pytest.mark.parametrize("inference", ["bootstrap", "subsampling", "m-out-of-n"])
def test_other_schemes_for_a_fit(large, inference):
    found, robust = (sy.fit("y ~ x + h", large[::10], inference=name) for name in (inference, "robust"))
    assert "in place of" not in found.inference
    assert_terms(found, "std_error", by_term(robust, "std_error"), 0.1)


def test_the_default_subset_grows_with_the_coefficients():
    data = sy.simulate("logistic", rows=50_000, columns=210)
    found, robust = (sy.fit("y ~ .", data, family="binomial", inference=name) for name in ("blb", "robust"))
    assert "of 21,100 rows" in found.inference
    assert (found.table()["std_error"] / robust.table()["std_error"]).mean() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("inference", RESAMPLING)
@pytest.mark.parametrize("design", [{}, {"by": "event"}, {"by": "h == 'u'", "strata": "h"}], ids=str)
def test_a_total_varies_with_the_rows_that_it_happens_to_have(large, inference, design):
    frame = large[::20].with_columns(z=10 + pl.col("z") + 9 * (pl.col("h") == "v"))
    frame = frame if design else frame.with_columns(pl.when(pl.col("k") > 1).then("z"))
    exact, drawn = (sy.estimate("sum(z)", frame, inference=name, **design).table() for name in ("auto", inference))
    ratios = drawn["std_error"] / exact["std_error"]
    # Poisson draws leave out that the groups' sizes add up to a fixed number.
    assert ((ratios > 0.9) & (ratios < (1.6 if design == {"by": "event"} else 1.1))).all()


@pytest.mark.parametrize("seed", range(4))
def test_a_few_clusters_too_large_for_memory_give_no_false_confidence(large, seed):
    options = {"cluster": "site", "memory_limit": "2MB", "inference": "blb", "seed": seed}
    named, own = (row(sy.estimate(statistic, large, **options)) for statistic in ("mean(y)", mean))
    assert (named["estimate"], named["lower"], own["estimate"]) == (pytest.approx(large["y"].mean()), None, None)
    assert "Raise memory_limit" in named["note"] and "Raise memory_limit" in own["note"]
    assert "in place of blb" in sy.fit("y ~ x", large, **options).inference


@pytest.mark.parametrize("inference", ["blb", "bootstrap"])
def test_a_few_rows_of_a_large_table_are_held_whole(large, inference):
    for verb, subject in ((sy.estimate, "mean(y)"), (sy.fit, "y ~ x")):
        found = verb(subject, large, where="z < 1.03", memory_limit="1MB", inference=inference)
        assert_same_table(found, verb(subject, large.filter(pl.col("z") < 1.03), inference=inference), 0.1)


def test_a_row_with_half_the_count_cannot_be_pieced_together():
    def spread(frame, weights):
        return np.cov(frame["y"], aweights=weights, ddof=0)

    data = {"y": np.append(1.0, np.random.default_rng(0).normal(size=99_999)), "n": np.append(10**5, np.ones(99_999))}
    found = row(sy.estimate(spread, data, frequency_weights="n", memory_limit="4MB", diagnostic=False))
    assert found["estimate"] is None and "Raise memory_limit" in found["note"]


def test_series_that_move_together_keep_their_covariance():
    rng = np.random.default_rng(0)
    shared = np.tile(np.convolve(rng.normal(size=5004), np.ones(5), "valid"), 2)
    data = {"t": np.tile(np.arange(5000), 2), "g": np.repeat(["a", "b"], 5000), "y": shared + rng.normal(size=10_000)}
    found = row(sy.estimate("mean(y)", data, time="t", by="g").contrast("a", "b"))
    assert found["std_error"] == pytest.approx(np.sqrt(2 / 5000), 0.3)


def test_what_cannot_be_pieced_together_is_not_shown(large):
    found = row(sy.estimate(lambda frame, weights: frame["y"].n_unique(), large, columns="y", memory_limit="2MB"))
    assert found["estimate"] is None and "Raise memory_limit" in found["note"]


def test_no_events_is_not_certainty_for_the_bootstrap_either():
    assert row(sy.estimate("proportion(y > 0)", {"y": [0] * 200}, inference="bootstrap"))["upper"] is None
