"""Huber and quantile regression against R, statsmodels and linear programming."""

from functools import partial

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, sparse

import steelyard as sy
from steelyard.models.robust import fitting
from tests.support import R_MODELS, REFERENCE, assert_terms, make_frame, numbers


def least_loss(x, y, share, weights=None):
    """By the dual programme, whose multipliers are the coefficients."""
    weights = np.ones(len(y)) if weights is None else weights
    bounds = np.array([(share - 1) * weights, share * weights]).T
    found = optimize.linprog(-y, A_eq=sparse.csr_array(x.T), b_eq=np.zeros(x.shape[1]), bounds=bounds)
    return -found.fun, -found.eqlin.marginals


@pytest.mark.parametrize("share", [0.03, 0.5, 0.8])
@pytest.mark.parametrize("held", ["all", "a few"])
def test_quantile_regression_is_exact(share, held, monkeypatch):
    if held == "a few":
        monkeypatch.setattr(fitting, "_LEAST_ROWS", 0)
    frame = make_frame(8001).with_columns(g=pl.when(pl.int_range(pl.len()) < 7).then(pl.lit("rare")).otherwise("g"))
    fit = sy.fit(sy.Quantile("cost ~ x + z + g", quantile=share), frame, sampling_weights="w")
    x = np.column_stack([np.ones(8001), frame["x"], frame["z"], *(frame["g"] == g for g in ("b", "c", "d", "rare"))])
    loss, coefficients = least_loss(x, frame["cost"].to_numpy(), share, frame["w"].to_numpy())
    assert fit.statistics["loss"] == pytest.approx(loss, rel=1e-10)
    np.testing.assert_allclose(numbers(fit), coefficients, atol=1e-6)


@settings(max_examples=15)
@given(
    seed=st.integers(0, 10**6),
    share=st.floats(0.02, 0.98),
    rows=st.integers(5, 60),
    scale=st.sampled_from([1e-9, 1, 1e9]),
)
def test_small_tied_data_reaches_the_least_loss(seed, share, rows, scale):
    x, y = np.random.default_rng(seed).integers(0, 4, (2, rows)).astype(float)
    x[:2] = 0, 1
    fit = sy.fit(sy.Quantile("y ~ x", quantile=share), {"x": x, "y": scale * y})
    expected = least_loss(np.column_stack([np.ones(rows), x]), y, share)[0]
    assert fit.statistics["loss"] / scale == pytest.approx(expected, abs=1e-7)


def test_quantile_errors_are_near_statsmodels():
    """It takes the density to be the same in every row, so here it is."""
    frame = make_frame(30_000).with_columns(y=pl.col("x") + np.random.default_rng(1).normal(size=30_000))
    theirs = smf.quantreg("y ~ x + z + h", frame.to_pandas()).fit(0.7)
    fit = sy.fit(sy.Quantile("y ~ x + z + h", quantile=0.7), frame, inference="robust")
    assert_terms(fit, "std_error", theirs.bse, 0.08)


def test_huber_matches_r_and_statsmodels():
    fit, expected = sy.fit(sy.Huber("cost ~ x + z + g"), REFERENCE), R_MODELS["huber"]
    np.testing.assert_allclose(numbers(fit), expected["coefficients"], 1e-7)
    assert fit.statistics["scale"] == pytest.approx(expected["scale"][0], 1e-7)
    frame = make_frame(30_000).with_columns(y=pl.col("x") + np.random.default_rng(1).standard_t(3, 30_000))
    theirs = smf.rlm("y ~ x + h", frame.to_pandas()).fit()
    assert_terms(sy.fit(sy.Huber("y ~ x + h"), frame), "std_error", theirs.bse, 0.03)


@pytest.mark.parametrize("model", [sy.Huber, partial(sy.Quantile, quantile=0.4731)])
@pytest.mark.parametrize("rows", [2000, 40_000])
def test_the_size_of_an_outlier_or_a_shift_does_not_matter(model, rows):
    frame, odd = make_frame(rows), pl.col("site") == 3
    near, far = (sy.fit(model("y ~ x + g"), frame.with_columns(pl.col("y") + odd * size)) for size in (100, 1e13))
    shifted = sy.fit(model("y ~ x + g", offset="z"), frame.with_columns(pl.col("y") + pl.col("z") + odd * 100 + 1e8))
    np.testing.assert_allclose(numbers(far), numbers(near), atol=1e-4)
    np.testing.assert_allclose(numbers(shifted) - [1e8, 0, 0, 0, 0], numbers(near), atol=1e-4)
    np.testing.assert_allclose(numbers(far, "std_error"), numbers(near, "std_error"), rtol=1e-2)


def test_what_cannot_be_known_is_withheld(frame):
    tied = sy.fit(sy.Quantile("count ~ g"), make_frame(30_000))
    assert tied.table()["std_error"].null_count() == 4 and "tie" in tied.notes[0]
    np.testing.assert_allclose(numbers(tied), numbers(tied).round(), atol=1e-8)
    assert "too few rows" in sy.fit(sy.Quantile("y ~ x", quantile=0.999), frame).notes[0]
    assert "dropped" in sy.fit(sy.Huber("y ~ x + I(2 * x)"), frame).notes[0]
    with pytest.raises(sy.SteelyardError, match="scale of the errors is zero"):
        sy.fit(sy.Huber("I(y * (site < 3)) ~ g"), frame)
    with pytest.raises(sy.SteelyardError, match="no prediction interval"):
        sy.fit(sy.Huber("y ~ x"), frame).predict(frame, interval="prediction")
    with pytest.raises(sy.SteelyardError, match="between 0 and 1"):
        sy.Quantile("y ~ x", quantile=90)
