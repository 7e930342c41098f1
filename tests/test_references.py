"""Agreement with R and with NIST's certified values."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.linalg import solve_triangular

import steelyard as sy
from steelyard.models.glm.links import LINKS
from tests.support import SHARED, assert_terms, needs_shared, shared_json

HERE = Path(__file__).parent / "reference"
DATA = HERE / "data.csv"
R = json.loads((HERE / "answers.json").read_text())


def close(actual, expected, rel=1e-7):
    np.testing.assert_allclose(np.asarray(actual, float), expected, rtol=rel)


@needs_shared
@pytest.mark.parametrize("model", shared_json("answers.json").get("models", []), ids=lambda model: model["name"])
def test_public_data_agrees_with_r(model):
    def fit(**options):
        return sy.fit(
            model["formula"],
            SHARED / model["file"],
            family=model["family"],
            link=model["link"],
            offset=model["offset"],
            precision_weights=model["weights"],
            **options,
        )

    classical = fit(inference="classical")
    assert_terms(classical, "estimate", model["coef"], 1e-6)
    assert_terms(classical, "std_error", model["se"], 1e-6)
    assert_terms(fit(inference="robust"), "std_error", model["se_hc1"], 1e-6)
    if cluster := model["cluster"]:
        assert_terms(fit(inference="robust", cluster=cluster["column"]), "std_error", cluster["se_cr1"], 1e-6)
    for name in ("rows_used", "df_resid", "dispersion", "deviance", "null_deviance", "aic"):
        assert getattr(classical, name) == pytest.approx(model[name], rel=1e-6), name


@pytest.mark.parametrize("name", R["models"])
def test_families_agree_with_r(name):
    model = R["models"][name]

    def fit(**options):
        return sy.fit(model["formula"], DATA, **(model["options"] or {}), **options)

    classical = fit(inference="classical")
    close(classical.table()["estimate"], model["coef"])
    close(classical.table()["std_error"], model["se"])
    close(fit(inference="robust").table()["std_error"], model["hc1"])
    close(fit(inference="robust", cluster="site").table()["std_error"], model["cr1"])
    for statistic in ("deviance", "null_deviance", "aic", "bic", "theta"):
        expected = model[statistic]
        assert classical.statistics.get(statistic) == (expected and pytest.approx(expected, rel=1e-7)), statistic

    link = LINKS[classical._predictor.state.family.link_name].forward
    predicted = classical.predict(pl.read_csv(DATA).head(5), interval="mean")
    close(link(predicted["prediction"].to_numpy()), model["link"])
    point = stats.norm.ppf(0.975) if classical.dispersion == 1 else stats.t.ppf(0.975, classical.df_resid)
    close(abs(link(predicted["upper"].to_numpy()) - model["link"]) / point, model["link_se"], 1e-6)


def test_thin_terms_take_the_wider_of_classical_and_hc2():
    classical = sy.fit("y ~ x + z + g", DATA, inference="classical").table()["std_error"]
    close(sy.fit("y ~ x + z + g", DATA).table()["std_error"], np.maximum(classical.to_numpy(), R["hc2"]))


def test_jackknife_agrees_with_clubsandwich():
    fit = sy.fit("y ~ x + z + g", DATA, cluster="site")
    close(fit.table()["std_error"], R["cr3"])
    # Ours treat each coefficient as a mean, so they are near the exact ones and not equal to them.
    close([fit.test(term).denominator_df for term in fit.table()["term"]], R["cr3_df"], 0.1)


def test_term_test_and_prediction_interval_agree_with_r():
    fit = sy.fit("y ~ x + z + g", DATA, inference="classical")
    test = fit.test("g")
    close([test.statistic, test.p_value, test.df], [R["anova_f"], R["anova_p"], 3])
    close(fit.predict(pl.read_csv(DATA).head(5), interval="prediction").to_numpy(), R["prediction"])


def digits(actual, certified):
    """NIST's log relative error, of the worst value."""
    actual, certified = np.asarray(actual, float), np.asarray(certified, float)
    errors = np.abs(actual - certified) / np.where(certified == 0, 1, np.abs(certified))
    return -np.log10(max(errors.max(), 1e-15))


NIST = shared_json("nist/certified.json").get("regression", {})


@needs_shared
@pytest.mark.parametrize("name", NIST)
def test_nist_is_within_a_digit_of_householder(name):
    from formulaic import model_matrix

    case, path = NIST[name], SHARED / "nist" / NIST[name]["file"]
    y, x = model_matrix(case["formula"], pl.read_csv(path, infer_schema=False).cast(pl.Float64).to_pandas())
    q, r = np.linalg.qr(x.to_numpy())
    coefficients = solve_triangular(r, q.T @ y.to_numpy()[:, 0])
    variance = ((y.to_numpy()[:, 0] - x.to_numpy() @ coefficients) ** 2).sum() / case["df_resid"]
    errors = np.sqrt(variance * (solve_triangular(r, np.eye(len(r))) ** 2).sum(1))

    fit = sy.fit(case["formula"], path, inference="classical")
    table = fit.table()
    assert table["term"].to_list() == list(case["coef"])
    for column, theirs, certified in (("estimate", coefficients, case["coef"]), ("std_error", errors, case["se"])):
        certified = list(certified.values())
        assert digits(table[column], certified) >= digits(theirs, certified) - 1, column
    assert fit.r_squared == pytest.approx(case["r_squared"], rel=1e-8)
