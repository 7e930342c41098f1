"""Additive models against mgcv, local regression against the rows, and Fourier features against their kernel."""

import numpy as np
import polars as pl
import pytest
from scipy import special
from sklearn.gaussian_process.kernels import RBF

import steelyard as sy
from steelyard.design.smooths import Fourier
from tests.support import R_MODELS, REFERENCE, counting_reads, make_frame

WAVY = pl.read_csv(REFERENCE).with_columns(wavy=pl.col("y") + (2 * pl.col("z")).sin())


@pytest.mark.parametrize(("family", "outcome"), [("gaussian", "wavy"), ("binomial", "wavy > 0")])
def test_additive_models_match_mgcv(family, outcome):
    fit = sy.fit(f"{outcome} ~ s(x, k=10) + s(z, k=10) + g", WAVY, family=family, inference="classical")
    expected, link = R_MODELS[family], special.logit if family == "binomial" else np.asarray
    found = link(fit.predict(WAVY[:12], interval="mean", confidence=special.erf(0.5**0.5)).to_numpy())
    np.testing.assert_allclose(found[:, 0], expected["fit"], atol=5e-4)
    np.testing.assert_allclose(found[:, 2] - found[:, 0], expected["se"], rtol=3e-3)
    np.testing.assert_allclose(fit.smooths()["edf"], expected["edf"], atol=5e-3)
    assert fit.deviance == pytest.approx(expected["deviance"][0], 1e-5)


def test_effects_add_up_to_the_prediction_and_have_mean_zero():
    fit = sy.fit("wavy ~ s(z) + x", WAVY)
    curve, (intercept, _) = fit.effects("z"), fit.table()["estimate"]
    predicted = fit.predict({"z": curve["x"], "x": np.zeros(curve.height)})["prediction"]
    np.testing.assert_allclose(predicted, intercept + curve["estimate"], atol=1e-10)
    assert fit.predict(WAVY.with_columns(x=0.0))["prediction"].mean() == pytest.approx(intercept)
    beyond = fit.predict({"z": [10.0, 20, 30], "x": [0.0] * 3})["prediction"]
    assert np.diff(beyond, 2)[0] == pytest.approx(0, abs=1e-8)


def test_a_curve_for_each_level(tmp_path):
    frame = make_frame(20_000).with_columns(y=pl.col("y") + (pl.col("h") == "v") * (3 * pl.col("z")).sin())
    with counting_reads() as reads:
        fit = sy.fit("y ~ x + g + h + s(z):h", frame)
    smooths = dict(fit.smooths().select("term", "edf").iter_rows())
    assert smooths["s(z):h[v]"] > 8 > 3 > max(smooths["s(z):h[u]"], smooths["s(z):h[w]"]) and len(reads) < 9
    differences = sy.fit("y ~ x + g + h + s(z) + s(z):h", frame)
    assert differences.test("s(z):h[T.v]").p_value < 1e-10 < 0.01 < differences.test("s(z):h[T.w]").p_value
    assert len(fit.plot(output=tmp_path / "a.png").axes) == 3


@pytest.mark.parametrize("x", ["z * 1e-9 + 1", "z * 1e12", "exp(6 * z)", "floor(z)"])
def test_awkward_inputs_still_give_a_close_fit(x):
    frame = make_frame(5000).with_columns(y=pl.col("z").floor().sin() + pl.col("x") / 10)
    assert sy.fit(f"y ~ s({x})", frame).r_squared > 0.9


def test_a_basis_that_is_too_small_is_pointed_out():
    frame = make_frame(20_000).with_columns(y=(5 * pl.col("z")).sin() + pl.col("x") / 10)
    assert "may need more" in sy.fit("y ~ s(z, k=8)", frame).notes[0]
    assert not sy.fit("y ~ s(z, k=80)", frame).notes


def test_fourier_features_approach_their_kernel():
    x = np.random.default_rng(0).normal(size=(30, 3))
    curve = Fourier(4000, 1.5, 0, (0.0,) * 3, (1.0,) * 3, means=(0.0,) * 4000)
    features = np.array(curve.columns(x))
    np.testing.assert_allclose(features.T @ features / 2000, RBF(1.5)(x), atol=0.06)


def test_fourier_features_find_a_surface():
    frame = make_frame(4000).with_columns(y=(pl.col("x") * (pl.col("z") - 3)).sin() + pl.col("w") / 5)
    frame = frame.with_columns(z=pl.when(pl.col("site") > 0).then("z"))
    fit = sy.fit("y ~ rff(x, z, bandwidth=0.7)", frame)
    assert fit.r_squared > 0.95 > 0.2 > sy.fit("y ~ s(x) + s(z)", frame).r_squared
    assert list(fit.rows_dropped) == ["lack z"] and fit.effects()["input"].n_unique() == 2
    machine = sy.fit(sy.SVM("y > 0.25 ~ rff(x, z)", steps=4, folds=3), frame)
    assert (machine.predict(frame)["prediction"] == (frame["y"] > 0.25)).mean() > 0.9


def test_local_regression_is_that_of_the_rows(tmp_path):
    frame = make_frame(60_000).with_columns(y=(2 * pl.col("x")).sin() + pl.col("y") / 3)
    fit, (x, y) = sy.fit(sy.Loess("y ~ x", span=0.3), frame, inference="robust"), frame["x", "y"].to_numpy().T
    for point, estimate, error in fit.effects()["x", "estimate", "std_error"][20:-20:25].iter_rows():
        weights = np.maximum(1 - np.abs((x - point) / np.quantile(np.abs(x - point), 0.3)) ** 3, 0) ** 3
        powers = np.vander(x - point, 3, increasing=True)
        smoother = np.linalg.solve(powers.T * weights @ powers, powers.T * weights)
        assert estimate == pytest.approx(smoother[0] @ y, abs=0.3 * error)
        assert error == pytest.approx(np.linalg.norm(smoother[0] * (y - powers @ (smoother @ y))), rel=0.05)
    chosen = sy.fit(sy.Loess("y ~ x"), frame)
    assert (
        chosen.statistics["span"] < 0.2 < sy.fit(sy.Loess("x ~ z"), frame).statistics["span"]
        and chosen.plot(output=tmp_path / "a.svg").axes
    )
    assert chosen.predict({"x": [0.0, 99.0, None]})["prediction"].is_null().to_list() == [False, True, True]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("y ~ s(x, z)", {}, "rff"),
        ("y ~ s(x, by=g)", {}, "in each group"),
        ("y ~ s(x):s(z)", {}, "crossed with another curve"),
        ("y ~ s(x * 0)", {}, "never varies"),
        ("y ~ log(s(z))", {}, "whole term"),
        ("y ~ s(x)", {"inference": "bootstrap"}, "This kind of GLM takes"),
        (sy.Lasso("y ~ s(x)"), {}, "Use sy.GLM"),
        (sy.Loess("y ~ x + z"), {}, "one number"),
        (sy.Loess("y ~ g"), {}, "one number"),
        (sy.Loess("y ~ k"), {}, "too few rows or distinct values"),
    ],
)
def test_mistakes(frame, model, options, message):
    with pytest.raises(sy.SteelyardError, match=message):
        sy.fit(model, frame, **options)


@pytest.mark.parametrize("far", [9999, 999_999, 1e12])
def test_one_far_value_leaves_the_curve_alone(far):
    rng = np.random.default_rng(0)
    x = np.append(rng.random(2000), far)
    fit = sy.fit("y ~ s(x)", {"x": x, "y": np.sin(6 * x) + 0.3 * rng.normal(size=2001)})
    np.testing.assert_allclose(fit.predict({"x": x[:-1]})["prediction"], np.sin(6 * x[:-1]), atol=0.15)


def test_fewer_rows_than_columns():
    assert 1.5 < sy.fit("wavy ~ rff(z)", WAVY[:150]).smooths()["edf"][0] < 10
