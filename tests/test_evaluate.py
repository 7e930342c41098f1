"""Scores against scikit-learn's; drift, the reusable holdout, and explanations against what a line implies."""

import pickle
from functools import partial

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

import steelyard as sy
from simulations import choosing
from steelyard.models.target import Target
from steelyard.procedures.explaining.leaks import determinations
from tests.support import ROOT, by_term, make_frame, row

NEW = make_frame(1200, 1)


@pytest.fixture(scope="module")
def logistic(frame):
    return sy.fit("event ~ x + g", frame, family="binomial")


@pytest.mark.parametrize("weights", [None, "w"])
def test_an_event(logistic, weights):
    y, p = NEW["event"].to_numpy(), logistic.predict(NEW)["prediction"].to_numpy()
    found, w = sy.evaluate(logistic, NEW, sampling_weights=weights, k=50), weights and NEW[weights].to_numpy()
    functions = {"auc": metrics.roc_auc_score, "log_loss": metrics.log_loss, "brier": metrics.brier_score_loss}
    functions |= {"average_precision": metrics.average_precision_score}
    functions |= {"accuracy": lambda y, p, **w: metrics.accuracy_score(y, p > 0.5, **w)}
    functions |= {"f1": lambda y, p, **w: metrics.f1_score(y, p > 0.5, **w)}
    baselines, constant = dict(found.against_baseline()["term", "baseline"].rows()), 0 * p + np.average(y, weights=w)
    for name, function in functions.items():
        assert by_term(found)[name] == pytest.approx(function(y, p, sample_weight=w), rel=1e-9)
        assert baselines[name] == pytest.approx(function(y, constant, sample_weight=w), abs=1e-9)
    top = np.argsort(-p)[:50]
    assert by_term(found)["precision_at_k"] == pytest.approx(np.average(y[top], weights=None if w is None else w[top]))


@pytest.mark.parametrize(
    ("outcome", "family", "power"),
    [("y", "gaussian", 0), ("count", "poisson", 1), ("cost", "gamma", 2), ("count", "tweedie", 1.5)],
)
def test_a_number(frame, outcome, family, power):
    fit = sy.fit(f"{outcome} ~ x", frame, family=family, exposure="z" if power else None)
    y, p, result = NEW[outcome].to_numpy(), fit.predict(NEW)["prediction"].to_numpy(), sy.evaluate(fit, NEW)
    exposure = NEW["z"].to_numpy() if power else np.ones(len(y))
    assert by_term(result)["deviance"] == pytest.approx(metrics.mean_tweedie_deviance(y, p, power=power))
    assert by_term(result)["mae"] == pytest.approx(metrics.mean_absolute_error(y, p))
    constant = metrics.mean_tweedie_deviance(y, exposure * y.sum() / exposure.sum(), power=power)
    assert result.against_baseline()["baseline"][-1] == pytest.approx(constant)
    assert power or by_term(result)["r_squared"] == pytest.approx(metrics.r2_score(y, p))


def test_the_difference_is_paired(frame):
    fit = sy.fit("y ~ x", frame)
    y, p = NEW["y"].to_numpy(), fit.predict(NEW)["prediction"].to_numpy()
    gaps, found = (y - p) ** 2 - (y - y.mean()) ** 2, sy.evaluate(fit, NEW, score="deviance").against_baseline()
    assert found.select("estimate", "std_error").row(0) == pytest.approx((gaps.mean(), stats.sem(gaps)))


def test_classes_from_a_fit_from_columns_and_from_labels(frame):
    fit = sy.fit(sy.LDA("g ~ x + y"), frame)
    both = NEW.hstack(predicted := fit.predict(NEW))
    expected = {
        "log_loss": metrics.log_loss(NEW["g"], predicted[:, 1:]),
        "accuracy": (both["prediction"] == both["g"]).mean(),
    }
    columns = {label: f"probability[{label}]" for label in "dcba"}
    for found in (sy.evaluate(fit, NEW), sy.evaluate(columns, both, outcome="g")):
        assert by_term(found) == pytest.approx(expected | {"deviance": 2 * expected["log_loss"]})
    assert by_term(sy.evaluate("prediction", both, outcome="g")) == pytest.approx({"accuracy": expected["accuracy"]})


def test_scores_that_only_rank(frame):
    svm = sy.fit(sy.SVM("event ~ x", penalty=0.01), frame)
    for found in (sy.evaluate(svm, NEW), sy.evaluate("x", NEW, outcome="event")):
        assert by_term(found).keys() == {"auc", "average_precision", "precision_at_k"}
        assert by_term(found)["auc"] == pytest.approx(metrics.roc_auc_score(NEW["event"], NEW["x"]))


@settings(max_examples=8)
@given(seed=st.integers(0, 99), k=st.integers(1, 8))
def test_ndcg_with_ties(seed, k):
    rng = np.random.default_rng(seed)
    y, p = rng.integers(0, 4, (15, 6)), rng.integers(0, 3, (15, 6))
    data = pl.DataFrame({"y": y.ravel(), "p": p.ravel(), "q": np.repeat(range(15), 6)}).sample(
        fraction=1, shuffle=True, seed=seed
    )
    found = sy.evaluate("p", data, outcome="y", query="q", k=k, score="ndcg")
    assert row(found)["estimate"] == pytest.approx(metrics.ndcg_score(y, p, k=k))
    assert found.against_baseline()["baseline"][0] == pytest.approx(metrics.ndcg_score(y, 0 * p, k=k))


def test_ones_own_scores(logistic):
    y, p = NEW["event"].to_numpy(), logistic.predict(NEW)["prediction"].to_numpy()
    scores = {
        "named": "brier",
        "function": metrics.brier_score_loss,
        "framed": lambda frame, weights: np.average((frame["outcome"] - frame["prediction"]) ** 2, weights=weights),
        "matrix": [[0, 1], [3, 0]],
        "dict": {(0, 1): 1, (True, False): 3},
        "worth": "mean(cost * (prediction > 0.5))",
    }
    result = sy.evaluate(logistic, NEW, score=scores)
    found, errors, cost = by_term(result), by_term(result, "std_error"), np.where(p > 0.25, 1 - y, 3 * y).mean()
    assert [found[name] for name in ("function", "framed")] == pytest.approx([found["named"]] * 2)
    assert errors["function"] == pytest.approx(errors["named"], rel=0.3)
    assert (found["matrix"], found["dict"], found["worth"]) == pytest.approx(
        (cost, cost, (NEW["cost"] * (p > 0.5)).mean())
    )


def test_groups_gaps_and_files(logistic, tmp_path):
    data = NEW.with_columns(g=pl.when(pl.col("site") == 0).then(pl.lit("new")).otherwise("g"))
    data.with_columns(event=pl.when(pl.col("site") != 1).then("event")).write_csv(tmp_path / "new.csv")
    found = sy.evaluate(logistic, tmp_path / "new.csv", by="h", score="auc")
    assert sorted(found.rows_dropped.values()) == sorted((NEW["site"] == site).sum() for site in (0, 1))
    alone = sy.evaluate(logistic, NEW, where="site > 1 and h == 'v'", score="auc")
    assert found.table().filter(h="v")["estimate"][0] == pytest.approx(row(alone)["estimate"]) and "v: auc" in repr(
        found
    )


def test_time_widens_the_interval_of_a_wandering_error():
    walk = np.repeat(np.random.default_rng(0).normal(size=40), 100)
    data = {"t": np.arange(4000), "y": walk, "p": 0.0 * walk}
    plain, timed = (row(sy.evaluate("p", data, outcome="y", score="mae", time=t))["std_error"] for t in (None, "t"))
    assert timed > 6 * plain


def test_drift_and_plots(logistic, frame, tmp_path):
    assert not sy.evaluate(logistic, NEW, training=frame).drift().filter(pl.col("p_value") < 0.01).height
    moved = sy.evaluate(logistic, NEW.with_columns(pl.col("x") + 1), training=frame)
    name, distance, *_ = moved.drift().row(0)
    assert (name, distance) == ("x", pytest.approx(2 * stats.norm.cdf(0.5) - 1, abs=0.05)) and "in x." in moved.notes[
        -1
    ]
    x, y = moved.plot("roc").axes[0].lines[1].get_data()
    assert np.trapezoid(y, x) == pytest.approx(by_term(moved)["auc"], abs=2e-3)
    assert len(moved.plot(output=tmp_path / "all.png").axes) == 4 and moved.plot("drift").axes


def test_the_attack_fools_a_plain_holdout_and_not_a_ledger():
    (_, plain_lower, _), (told, lower, _) = choosing.attack(0, submissions=100, rows=1000)
    assert lower < 0.5 < plain_lower and told < plain_lower


def test_a_ledger(logistic, frame, tmp_path):
    ledger, worse = tmp_path / "ledger.sy", sy.fit("event ~ z", frame, family="binomial")
    told = [row(sy.evaluate(fit, NEW, ledger=ledger))["estimate"] for fit in (worse, logistic, worse)]
    assert told[0] > told[1] == told[2] == pytest.approx(by_term(sy.evaluate(logistic, NEW))["log_loss"])
    assert sy.evaluate(worse, NEW, ledger=ledger).ledger()["improved"].to_list() == [True, True, False, False]
    logistic.save(tmp_path / "model.sy")
    for data, options, message in (
        (frame, {"ledger": ledger}, "for other rows"),
        (NEW, {"ledger": ledger, "score": "auc"}, "is for another score"),
        (NEW, {"ledger": tmp_path / "model.sy"}, "not a saved steelyard ledger"),
    ):
        before = options["ledger"].read_bytes()
        with pytest.raises(sy.SteelyardError, match=message):
            sy.evaluate(logistic, data, **options)
        assert options["ledger"].read_bytes() == before


def test_a_line_is_explained_by_its_coefficients(frame, tmp_path):
    fit = sy.fit("y ~ x + w + g", frame)
    why, slope = fit.explain(NEW, score="deviance"), by_term(fit)["x"]
    first = row(why)
    assert first["term"] == "x" and first["lower"] < 2 * slope * 0.4 < first["upper"] and not why.leaks
    curve = why.dependence("x")
    np.testing.assert_allclose(np.diff(curve["prediction"]) / np.diff(curve["x"]), slope)
    reasons = why.reasons({"x": 2, "w": 1.0, "g": "a"})
    assert reasons["effect"].sum() == pytest.approx(fit.predict({"x": [2], "w": [1], "g": ["a"]})["prediction"][0])
    assert reasons.filter(term="x")["effect"][0] == pytest.approx(slope * (2 - NEW["x"].mean()), abs=0.01)
    assert len(why.plot("dependence", output=tmp_path / "a.png").axes) == 3 and why.plot().axes


def test_a_leak_is_flagged_even_for_a_rare_event():
    rng = np.random.default_rng(0)
    x, other = rng.normal(size=(2, 20_000))
    data = pl.DataFrame({"y": x > 2.6, "x": x, "other": other, "c": other > 0}).sort("y")
    data = data.with_columns(gap=pl.when("y").then(pl.col("other")))
    fit = sy.fit(sy.Learner("y ~ .", "tree"), data)
    assert fit.explain(data).leaks == ["x", "gap"]
    target = Target(fit._predictor.target.outcome, sy.GLM("")._family())
    found = determinations(pl.DataFrame({"x": x}), np.sin(x) + other / 3, target)["x"]
    assert found == pytest.approx(stats.chatterjeexi(x, np.sin(x) + other / 3).statistic, abs=1e-3)


def test_results_hold_no_rows(logistic):
    sizes = [
        len(pickle.dumps((sy.evaluate(logistic, new), logistic.explain(new))))
        for new in map(make_frame, (4000, 40_000))
    ]
    assert sizes[1] < sizes[0] + 200


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": "aucc"}, "Did you mean 'auc'"),
        ({"score": "mae"}, "cannot score"),
        ({"score": "mean(x)"}, "must use `prediction`"),
        ({"score": [[0, 1]]}, "a row for each actual label"),
        ({"score": lambda a, b: 1 / 0}, "raised ZeroDivisionError"),
        ({"score": "ndcg"}, "needs query="),
        ({"outcome": "y"}, "between 0 and 1"),
        ({"time": "x", "cluster": "site"}, "not both"),
        ({"where": "x > 99"}, "No usable rows"),
    ],
)
def test_mistakes(logistic, options, message):
    with pytest.raises(sy.SteelyardError, match=message):
        sy.evaluate(logistic, NEW, **options)


def test_a_file_without_its_outcome_says_so():
    with pytest.raises(sy.SteelyardError, match="does not say what its model predicts"):
        sy.evaluate(sy.load(ROOT / "tests" / "saved" / "glm-1.sy"), NEW)


def test_each_group_has_its_own_baseline():
    y = np.random.default_rng(0).normal(size=400) + np.repeat([0, 10], 200)
    data = pl.DataFrame({"y": y, "p": np.repeat([0, 10], 200), "g": ["a"] * 200 + ["b"] * 195 + [None] * 5})
    found = sy.evaluate("p", data, outcome="y", by="g", score="r_squared")
    expected = [metrics.r2_score(*data.filter(g=g)["y", "p"]) for g in "ab"]
    assert found.table()["estimate"].to_list() == pytest.approx(expected) and found.rows_dropped == {"lack g": 5}


def test_a_quantile_is_scored_as_one(frame, tmp_path):
    sy.fit(sy.Quantile("y ~ x", quantile=0.9), frame).save(tmp_path / "fit.sy")
    fit, y = sy.load(tmp_path / "fit.sy"), NEW["y"].to_numpy()
    found, pinball = sy.evaluate(fit, NEW), partial(metrics.mean_pinball_loss, y, alpha=0.9)
    assert by_term(found) == pytest.approx({"pinball": pinball(fit.predict(NEW)), "share_below": 0.9}, rel=0.02)
    assert found.against_baseline()["baseline"][0] == pytest.approx(pinball(0 * y + np.quantile(y, 0.9)), rel=1e-6)


def test_counts_equal_repeated_rows(logistic):
    counted = NEW.with_columns(n=pl.col("site") % 4)
    repeated = counted.select(pl.all().gather(pl.int_range(pl.len()).repeat_by("n").explode().drop_nulls()))
    assert by_term(sy.evaluate(logistic, counted, frequency_weights="n")) == pytest.approx(
        by_term(sy.evaluate(logistic, repeated))
    )


def test_decisions_and_chances_that_are_not(logistic):
    found = sy.evaluate("x > 0", NEW, outcome="event")
    assert by_term(found) == pytest.approx(
        {name: getattr(metrics, f"{name}_score")(NEW["event"], NEW["x"] > 0) for name in ("accuracy", "f1")}
    )
    with pytest.raises(sy.SteelyardError, match="add up to one"):
        sy.evaluate(dict.fromkeys("abcd", "I(0 * x + 1)"), NEW, outcome="g")


def test_rows_without_a_prediction_do_not_flatten_a_curve(frame):
    fit = sy.fit("y ~ x + z", frame)
    why = fit.explain(NEW.with_columns(z=pl.when(pl.col("k") % 2 == 0).then("z")))
    curve = why.dependence("x")
    np.testing.assert_allclose(np.diff(curve["prediction"]) / np.diff(curve["x"]), by_term(fit)["x"])
    assert "are left out" in why.notes[0]


def test_few_values_are_each_a_bin(frame):
    old, new = (data.with_columns(flag=(pl.col("x") > 2.1).cast(int)) for data in (frame, NEW))
    fit = sy.fit("y ~ k + flag", old)
    assert fit.explain(new).dependence("flag")["flag"].to_list() == [0, 1]
    moved = sy.evaluate(fit, new.with_columns(pl.col("k").replace(old["k"].min(), -999)), training=old).drift()
    assert moved["column"][0] == "k" and moved["distance"][0] == pytest.approx(
        (new["k"] == old["k"].min()).mean(), abs=0.05
    )


def test_exposure_alone_gives_no_lift(frame):
    fit = sy.fit("count ~ 1", frame, family="poisson", exposure="z")
    lifts = sy.evaluate(fit, NEW.with_columns(count=pl.col("z").round())).plot("lift").axes[0].lines[1].get_ydata()
    np.testing.assert_allclose(lifts, 1, atol=0.1)


def test_a_ledger_tells_functions_apart(logistic, tmp_path):
    sy.evaluate(logistic, NEW, score=lambda y, p: metrics.roc_auc_score(y, p), ledger=tmp_path / "l.sy")
    with pytest.raises(sy.SteelyardError, match="for another score"):
        sy.evaluate(logistic, NEW, score=lambda y, p: np.mean((y - p) ** 2), ledger=tmp_path / "l.sy")
