"""Classifiers against statsmodels, glmnet and scikit-learn."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.naive_bayes import CategoricalNB, GaussianNB
from sklearn.svm import LinearSVC

import steelyard as sy
from steelyard.models.penalised import setting
from tests.support import R_MODELS, REFERENCE, by_term, make_frame, numbers


def design(frame):
    return np.column_stack([frame["x"], frame["y"], frame["h"] == "v", frame["h"] == "w"]).astype(float)


def scores(fit, frame):
    return fit.predict(frame)[:, 1:].to_numpy()


@pytest.mark.parametrize("rows", [1500, 110_000])
@pytest.mark.parametrize(
    "options", [{"inference": "classical"}, {"inference": "robust"}, {"inference": "robust", "cluster": "site"}]
)
def test_multinomial_matches_statsmodels(rows, options):
    frame = make_frame(rows)
    fit = sy.fit("g ~ x + y + h", frame, family="multinomial", **options)
    model = sm.MNLogit(frame["g"].rank("dense").to_numpy(), sm.add_constant(design(frame)))
    theirs = model.fit(disp=0)
    covariance, pulls = np.linalg.inv(-model.hessian(theirs.params)), model.score_obs(theirs.params)
    if "cluster" in options:
        pulls = np.array([pulls[frame["site"] == site].sum(0) for site in range(25)]) * np.sqrt(
            25 / 24 * (rows - 1) / rows
        )
    if options["inference"] == "robust":
        covariance = covariance @ pulls.T @ pulls @ covariance * rows / (rows - 5)
    np.testing.assert_allclose(numbers(fit), theirs.params.T.ravel(), atol=1e-7)
    np.testing.assert_allclose(numbers(fit, "std_error"), np.sqrt(covariance.diagonal()), rtol=1e-4)
    np.testing.assert_allclose(scores(fit, frame[:9]), theirs.predict()[:9], atol=1e-7)
    assert (fit.aic, fit.test("h").df) == (pytest.approx(theirs.aic), 6)


@pytest.mark.parametrize("clustering", [{}, {"cluster": "site"}])
def test_two_classes_are_logistic_regression(clustering):
    frame = make_frame(600)
    two, one = (sy.fit("event ~ x + g", frame, family=name, **clustering) for name in ("multinomial", "binomial"))
    np.testing.assert_allclose(numbers(two), numbers(one), atol=1e-8)
    np.testing.assert_allclose(numbers(two, "upper"), numbers(one, "upper"), atol=0.01)


def test_separation_is_withheld_and_an_empty_class_is_left_out(frame):
    lacking = frame.filter((pl.col("g") != "b") | (pl.col("h") != "w")).with_columns(
        x=pl.when(pl.col("g") != "d").then("x")
    )
    fit = sy.fit("g ~ x + h", lacking, family="multinomial")
    assert [term for term, estimate in by_term(fit).items() if estimate is None] == ["b: h[T.w]"]
    assert fit.predict({"x": [0.0], "h": ["w"]}).row(0)[2] == 0 and not any(
        term.startswith("d") for term in by_term(fit)
    )
    iris = load_iris()
    flowers = pl.DataFrame(iris.data, list("abcd")).with_columns(kind=2 - iris.target)
    separated = sy.fit("kind ~ .", flowers, family="multinomial")
    pair = sy.fit("kind ~ .", flowers, family="binomial", where="kind < 2")
    np.testing.assert_allclose(numbers(separated), [*numbers(pair), *[np.nan] * 5], rtol=1e-5)


@pytest.mark.parametrize("narrow", [600, 0])
@pytest.mark.parametrize(("case", "mix"), [("multinomial lasso", 1), ("multinomial net", 0.5)])
def test_multinomial_lasso_matches_glmnet(case, mix, narrow, monkeypatch):
    monkeypatch.setattr(setting, "NARROW", narrow)
    model = sy.Lasso("g ~ x + z + y + cost", family="multinomial", penalty=[0.05, 0.01, 0.001], mix=mix, rule="aic")
    expected, data = R_MODELS[case], pl.read_csv(REFERENCE)
    np.testing.assert_allclose(sy.fit(model, data).path()["deviance"], expected["deviance"], rtol=1e-7)
    fit = sy.fit(sy.Lasso(model.formula, family="multinomial", penalty=0.001, mix=mix), data)
    np.testing.assert_allclose(scores(fit, data[:5]).ravel(), expected["chances"], atol=1e-5)
    # With an even number of classes, a lasso's coefficients are not unique.
    if mix < 1:
        np.testing.assert_allclose(numbers(fit), expected["coefficients"], atol=1e-5)


@pytest.mark.parametrize("narrow", [600, 0])
@pytest.mark.parametrize("outcome", ["event", "g"])
def test_svm_matches_scikit_learn(frame, outcome, narrow, monkeypatch):
    monkeypatch.setattr(setting, "NARROW", narrow)
    x = (design(frame) - design(frame).mean(0)) / design(frame).std(0)
    theirs = LinearSVC(C=1 / (2 * 1500 * 0.05), dual=False, tol=1e-12, intercept_scaling=1e3).fit(x, frame[outcome])
    fit = sy.fit(sy.SVM(f"{outcome} ~ x + y + h", penalty=0.05), frame)
    expected = theirs.decision_function(x).reshape(1500, -1)
    np.testing.assert_allclose(scores(fit, frame)[:, -expected.shape[1] :], expected, atol=1e-5)
    assert fit.predict(frame)["prediction"].to_list() == theirs.predict(x).tolist()


def test_naive_bayes_matches_scikit_learn(frame):
    fit, x = sy.fit(sy.NaiveBayes("g ~ x + y + h + C(k)", smoothing=0.5), frame), frame["x", "y"].to_numpy()
    codes = frame.select(pl.col("h", "k").rank("dense") - 1).to_numpy()
    bells, counts = GaussianNB(var_smoothing=0).fit(x, frame["g"]), CategoricalNB(alpha=0.5).fit(codes, frame["g"])
    expected = bells.predict_proba(x) * counts.predict_proba(codes) / bells.class_prior_
    np.testing.assert_allclose(scores(fit, frame), expected / expected.sum(1, keepdims=True), atol=1e-12)
    table = by_term(fit)
    assert (table["b: mean of y"], table["b: sd of y"]) == pytest.approx((bells.theta_[1, 1], bells.var_[1, 1] ** 0.5))
    assert table["c: h[w]"] == pytest.approx(np.exp(counts.feature_log_prob_[0][2, 2]))
    constant = sy.fit(sy.NaiveBayes("g ~ x + y + h + C(k) + I(0 * x + 3)", smoothing=0.5), frame)
    np.testing.assert_allclose(scores(constant, frame), scores(fit, frame), atol=1e-10)


def test_lda_matches_scikit_learn():
    frame = make_frame(40_000)
    fit = sy.fit(sy.LDA("g ~ I(x + 1e9) + y + h + I(2 * y)"), frame)
    theirs = LinearDiscriminantAnalysis().fit(design(frame), frame["g"])
    # Its covariance divides by the rows, and ours, like R's, by the rows less the classes.
    np.testing.assert_allclose(scores(fit, frame), theirs.predict_proba(design(frame)), atol=1e-4)
    assert by_term(fit)["d: y"] == pytest.approx(theirs.coef_[3, 1] - theirs.coef_[0, 1], rel=2e-4)
    assert by_term(fit)["d: I(2 * y)"] is None


@pytest.mark.parametrize("model", [sy.NaiveBayes, sy.LDA, sy.SVM])
def test_labels_keep_their_type_and_bad_rows_get_null(frame, model):
    for outcome, dtype in (("k", pl.Int64), ("y > 0", pl.Boolean)):
        found = sy.fit(model(f"{outcome} ~ x + h"), frame).predict(
            {"x": [0.0, None, 0], "h": ["u", "u", "?"]}, unseen="null"
        )
        assert found["prediction"].dtype == dtype and found["prediction"].is_null().to_list() == [False, True, True]
    with pytest.raises(sy.SteelyardError, match="is a label"):
        sy.fit(model("y ~ x"), frame)
    with pytest.raises(sy.SteelyardError, match="same in every usable row"):
        sy.fit(model("g ~ x"), frame, where="g == 'a'")


def test_naive_bayes_with_a_rare_flag_and_small_weights():
    rng, second = np.random.default_rng(0), np.arange(1000) >= 500
    data = pl.DataFrame({"y": second, "x": rng.normal(size=1000) + 4 * second, "f": np.arange(1000) > 994, "w": 1e-4})
    for flag in ("f", "I(where(f, 1, 0))"):
        fit = sy.fit(sy.NaiveBayes(f"y ~ x + {flag}"), data, sampling_weights="w")
        np.testing.assert_allclose(
            scores(fit, data), scores(sy.fit(sy.NaiveBayes("y ~ x + C(f)"), data), data), atol=1e-12
        )
    assert "hardly varies" in sy.fit(sy.NaiveBayes("y ~ I(x * f)"), data).notes[0]
    assert "hardly varies" in sy.fit(sy.LDA("y ~ x + I(y / 2)"), data).notes[0]
