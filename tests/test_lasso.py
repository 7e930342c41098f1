"""Penalised fits against glmnet, scikit-learn, and cross-validation done the long way."""

import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Lasso

import steelyard as sy
from steelyard.contracts.source import POSITION
from steelyard.design.folds import Folds
from steelyard.design.rows import parse_roles
from steelyard.engine.driver import driving
from steelyard.kernels.descent import descend
from steelyard.models.penalised import setting, wave
from tests.support import ROOT, SHARED, by_term, counting_reads, make_frame, needs_shared, shared_json

REFERENCE = pl.read_csv(ROOT / "tests" / "reference" / "data.csv")
GLMNET = json.loads((ROOT / "tests" / "reference" / "lasso.json").read_text())
CASES = {
    "lasso": ("y", {}),
    "elastic net": ("y", {"mix": 0.4}),
    "ridge": ("y", {"mix": 0}),
    "raw": ("y", {"standardize": False}),
    "free": ("y", {"unpenalised": "g"}),
    "weighted": ("y", {}),
    "logistic": ("event", {"family": "binomial"}),
    "logistic net": ("event", {"family": "binomial", "mix": 0.4}),
    "poisson": ("count", {"family": "poisson", "exposure": "years"}),
    "probit": ("event", {"family": "binomial", "link": "probit"}),
    "gamma": ("cost", {"family": "gamma"}),
}


@pytest.fixture(params=["as it comes", "by passes", "shared Hessians", "columns in memory"])
def route(request, monkeypatch):
    if request.param != "as it comes":
        monkeypatch.setattr(setting, "fits_in_sums", lambda layout, cells: False)
    if request.param == "columns in memory":
        monkeypatch.setattr(setting, "NARROW", 0)
    if request.param == "shared Hessians":
        monkeypatch.setattr(wave, "hessians_allowed", lambda fitter, dense: 2)


def at(fit, penalty):
    found = fit.path_coefficients().filter(penalty=penalty)
    return dict.fromkeys(fit.table()["term"], 0.0) | dict(zip(found["term"], found["estimate"], strict=True))


@pytest.mark.parametrize("case", CASES)
def test_paths_match_glmnet(case, route):
    (outcome, options), expected = CASES[case], GLMNET[case]
    weights = {"precision_weights": "years"} if case == "weighted" else {}
    model = sy.Lasso(f"{outcome} ~ x * g + z", penalty=GLMNET["penalties"], rule="aic", **options)
    fit = sy.fit(model, REFERENCE, **weights)
    for place, penalty in enumerate(GLMNET["penalties"]):
        wanted = {term: line[place] for term, line in expected["path"].items()}
        assert at(fit, penalty) == pytest.approx(wanted, abs=1e-5)
        assert [term for term in wanted if not wanted[term]] == [t for t, b in at(fit, penalty).items() if not b]
    np.testing.assert_allclose(fit.path()["deviance"], expected["deviance"], 1e-6)
    default = sy.fit(sy.Lasso(model.formula, steps=2, rule="aic", **options), REFERENCE, **weights).path()
    assert default["penalty"][0] == pytest.approx(expected["largest"], rel=1e-5)


@needs_shared
@pytest.mark.parametrize("answer", shared_json("answers.json").get("lasso", []), ids=lambda answer: answer["name"])
def test_published_paths(answer):
    penalties = [step["lambda"] for step in answer["path"]]
    model = sy.Lasso(answer["formula"] or f"{answer['response']} ~ .", penalty=penalties, folds=3, frequencies=False)
    fit = sy.fit(model, SHARED / answer["file"])
    assert fit.rows_used == answer["rows_used"]
    for step in answer["path"]:
        found = {term: value for term, value in at(fit, step["lambda"]).items() if value}
        assert found == pytest.approx(step["coef"], rel=1e-5, abs=1e-7)


@given(st.integers(0, 10**6), st.integers(1, 25), st.integers(2, 40), st.floats(0, 0.9999), st.floats(1e-4, 1))
def test_descent_ends_where_nothing_can_improve(seed, columns, rows, correlation, penalty):
    rng = np.random.default_rng(seed)
    x = (1 - correlation) ** 0.5 * rng.normal(size=(rows, columns)) + correlation**0.5 * rng.normal(size=(rows, 1))
    square, pull, point = x.T @ x / rows, x.T @ rng.normal(size=rows) / rows, np.zeros(columns)
    l1, l2 = penalty * rng.random(columns), penalty * rng.random(columns) * (seed % 2)
    assert descend(square, pull.copy(), l1, l2, point, 1e-22)
    slope = pull - square @ point - l2 * point
    assert np.where(point != 0, np.abs(slope - l1 * np.sign(point)), np.abs(slope) - l1).max() < 1e-8


def test_more_columns_than_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 900)) * rng.lognormal(size=900) + 1e4
    y = x[:, :4] / x[:, :4].std(0) @ [2, -2, 1.5, 1] + rng.normal(size=60)
    fit = sy.fit(sy.Lasso("y ~ .", steps=20, folds=5), pl.DataFrame(x).with_columns(y=y))
    expected = Lasso(fit.penalty, tol=1e-14, max_iter=10**6).fit((x - x.mean(0)) / x.std(0), y).coef_ / x.std(0)
    np.testing.assert_allclose(fit.table()["estimate"][1:], expected, rtol=1e-5, atol=1e-7)
    assert fit.frequencies()["frequency"][:2].min() > 0.7 > fit.frequencies()["frequency"][10:].max()
    assert fit.path()["cp"].is_null().all()


def cells_of(frame, count, roles):
    folds = Folds(count, parse_roles(roles, sy.scan(frame)), frame.schema, 0)
    with driving() as driver:
        folds = driver.run(folds.learn(sy.scan(frame).open(frame.columns, driver.workspace)))
    return folds.cell_of(frame.with_columns(pl.int_range(pl.len()).alias(POSITION)))


def held_out(model, frame, train, test):
    """The mean deviance on `test` at each penalty, from a fit to `train` alone."""
    errors = []
    for penalty in model.penalty:
        alone = sy.Lasso(model.formula, penalty=penalty, family=model.family, frequencies=False)
        found = sy.fit(alone, frame.filter(train)).predict(frame.filter(test))["prediction"].to_numpy()
        y = frame.filter(test)[model.formula.split()[0]].to_numpy()
        errors.append(np.mean((y - found) ** 2 if model.family == "gaussian" else -2 * np.log(abs(1 - y - found))))
    return errors


@pytest.mark.parametrize("split", ["random", "group:site", "time:z"])
@pytest.mark.parametrize(
    ("formula", "family"),
    [("y ~ x * g", "gaussian"), ("event ~ x * g", "binomial"), ("y ~ bs(cost, df=5) + impute(gap):g", "gaussian")],
)
def test_cross_validation_is_that_of_separate_fits(route, formula, family, split):
    frame = make_frame(600).with_columns(gap=pl.when(pl.col("w") > 1).then(pl.col("x") + 5))
    model = sy.Lasso(formula, family=family, penalty=[0.1, 0.01], folds=3, split=split)
    if split == "time:z":
        cells = np.searchsorted(np.quantile(frame["z"], [0.25, 0.5, 0.75]), frame["z"])
        pairs = [(cells < cell, cells == cell) for cell in (1, 2, 3)]
    else:
        cells = cells_of(frame, 3, {"cluster": "site"} if "site" in split else {})
        pairs = [(cells != cell, cells == cell) for cell in range(3)]
    errors, sizes = np.array([held_out(model, frame, *pair) for pair in pairs]), [test.sum() for _, test in pairs]
    mean, path = np.average(errors, 0, sizes), sy.fit(model, frame).path()
    np.testing.assert_allclose(path["cv_error"], mean, 1e-4)
    np.testing.assert_allclose(path["cv_std_error"], np.sqrt(np.average((errors - mean) ** 2, 0, sizes) / 2), 5e-3)


def test_nested_error_is_that_of_the_whole_procedure():
    frame = make_frame(120)
    model = sy.Lasso("y ~ x * z + w * cost + k", penalty=[0.3, 0.1, 0.03, 0.001], folds=4, nested=True)
    cells, errors = cells_of(frame, 4, {}), []
    for outer in range(4):
        others = [cell for cell in range(4) if cell != outer]
        inner = [held_out(model, frame, (cells != outer) & (cells != cell), cells == cell) for cell in others]
        errors.append(held_out(model, frame, cells != outer, cells == outer)[np.mean(inner, 0).argmin()])
    fit = sy.fit(model, frame)
    assert np.bincount(cells).tolist() == [30] * 4
    assert fit.statistics["nested_error"] == pytest.approx(np.mean(errors), rel=1e-8) and "choice tested" in repr(fit)


def test_rules_and_criteria(frame):
    formula = "y ~ x + z + g + h + w + C(site)"
    fits = {rule: sy.fit(sy.Lasso(formula, rule=rule), frame) for rule in ("min", "1se", "aic", "bic", "cp")}
    path = fits["min"].path()
    best = path.row(path["cv_error"].arg_min(), named=True)
    assert fits["min"].penalty == best["penalty"] and best["chosen"]
    assert (
        fits["1se"].penalty == path.filter(pl.col("cv_error") <= best["cv_error"] + best["cv_std_error"])["penalty"][0]
    )
    for rule in ("aic", "bic", "cp"):
        assert fits[rule].penalty == path["penalty"][path[rule].arg_min()]
    # The end of the path is all but the plain fit.
    plain, last = sy.fit(formula, frame), path.row(-1, named=True)
    assert last["nonzero"] == plain.table().height - 1 and last["cp"] == pytest.approx(last["df"])
    assert (last["aic"], last["bic"]) == pytest.approx((plain.aic, plain.bic), abs=0.01)
    residuals = frame["y"] - fits["bic"].predict(frame)["prediction"]
    assert fits["bic"].deviance == pytest.approx((residuals**2).sum())


def test_a_ridge_has_the_degrees_of_freedom_of_its_hat_matrix(frame):
    x = frame.select("x", "z", "w", "cost").to_numpy()
    squares = np.linalg.svd((x - x.mean(0)) / x.std(0), compute_uv=False) ** 2 / len(x)
    fit = sy.fit(sy.Lasso("y ~ x + z + w + cost", mix=0, penalty=2.0), frame)
    assert fit.statistics["df"] == pytest.approx(1 + (squares / (squares + 2 / frame["y"].std(0))).sum())


def test_folds_and_penalties_share_their_reads():
    frame = make_frame(50_000)
    with counting_reads() as reads:
        sy.fit(sy.Lasso("y ~ x + z + w", nested=True), frame, memory_limit="1MB")
    assert len(reads) == 2
    with counting_reads() as reads:
        sy.fit(sy.Lasso("event ~ x + z + w", family="binomial"), frame, memory_limit="1MB")
    assert len(reads) < 25


def test_units_repeats_and_constants_change_no_prediction(frame, route):
    odd = frame.with_columns(x=pl.col("x") * 1e-6, z=pl.col("z") + 1e9, same=pl.col("x"), flat=7.3)
    plain = sy.fit(sy.Lasso("y ~ x + z + g", steps=12), frame)
    found = sy.fit(sy.Lasso("y ~ x + z + g + same + flat", steps=12), odd)
    np.testing.assert_allclose(found.predict(odd), plain.predict(frame), atol=1e-5)
    assert by_term(found)["flat"] == 0 and found.penalty == pytest.approx(plain.penalty)


def test_separated_classes_and_rare_levels(route):
    frame = make_frame(400).with_columns(
        sure=pl.col("x") > 0, g=pl.when(pl.int_range(400) == 9).then(pl.lit("z")).otherwise("g")
    )
    fit = sy.fit(sy.Lasso("sure ~ x + z + g", family="binomial", steps=30), frame)
    assert fit.path()["cv_error"].is_not_null().all() and by_term(fit)["x"] > 10
    assert ((fit.predict(frame)["prediction"] > 0.5) == frame["sure"]).mean() > 0.99


def test_a_table_of_counts_is_cross_validated_as_its_rows_are():
    rows = make_frame(30_000).select("event", "g", "h")
    counts, model = rows.group_by(pl.all()).len().sort(pl.all()), sy.Lasso("event ~ g + h", family="binomial", steps=15)
    counted, plain = sy.fit(model, counts, frequency_weights="len"), sy.fit(model, rows)
    np.testing.assert_allclose(counted.path()["cv_error"], plain.path()["cv_error"], 1e-3)
    np.testing.assert_allclose(counted.path()["deviance"], plain.path()["deviance"], 1e-8)
    assert counted.rows_used == counts.height and counted.statistics["nonzero"] == 5


def test_a_small_term_beside_a_large_one(frame):
    data = frame.with_columns(y=100 * pl.col("x") + 2 * pl.col("z") + pl.col("y") / 10)
    assert by_term(sy.fit(sy.Lasso("y ~ x + z"), data))["z"] == pytest.approx(2, abs=0.05)
    assert "a smaller penalty might be better" in repr(sy.fit(sy.Lasso("y ~ x + z", penalty=[1, 0.8]), data))


def test_free_terms_count_as_explained(frame, route):
    fit = sy.fit(sy.Lasso("y ~ x + z + g", penalty=0.05, unpenalised="x"), frame)
    assert fit.null_deviance == pytest.approx(frame["y"].var(0) * frame.height)
    assert fit.r_squared == pytest.approx(1 - fit.deviance / fit.null_deviance)


def test_few_groups_each_get_a_fold(frame):
    assert all(
        "3 folds by h" in repr(sy.fit(sy.Lasso("y ~ x", split="group:h"), frame, seed=seed)) for seed in range(6)
    )


@pytest.mark.parametrize(
    ("formula", "family"), [("count ~ poly(t, 3) + x", "poisson"), ("event ~ bs(t, df=5) + x", "binomial")]
)
def test_folds_in_time_converge_though_their_curves_run_away(formula, family):
    fit = sy.fit(sy.Lasso(formula, family=family, split="time:t", steps=20), make_frame(1000).with_row_index("t"))
    assert fit.path()["cv_error"].is_not_null().all()


def test_a_repeated_column_adds_no_term(frame):
    fit = sy.fit(sy.Lasso("y ~ x + I(2.54 * x) + z", penalty=0.01), frame)
    assert fit.statistics["nonzero"] == 2


def test_plots_and_a_saved_path(frame, tmp_path):
    fit = sy.fit(sy.Lasso("y ~ `$x$` + z + g", steps=15), frame.rename({"x": "$x$"}))
    fit.save(tmp_path / "fit.sy")
    loaded = sy.load(tmp_path / "fit.sy")
    for name in ("path", "path_coefficients", "frequencies"):
        assert getattr(loaded, name)().equals(getattr(fit, name)())
    curves = {
        line.get_label().strip(): line.get_ydata() for line in loaded.plot(output=tmp_path / "a.png").axes[0].lines
    }
    assert curves[r"\$x\$"][-1] == pytest.approx(at(fit, fit.path()["penalty"][-1])["$x$"] * frame["x"].std(0))
    np.testing.assert_allclose(fit.plot("error").axes[0].lines[1].get_ydata(), fit.path()["cv_error"])


def test_from_the_command_line(frame, tmp_path):
    frame.write_csv(tmp_path / "a.csv")
    command = [sys.executable, "-m", "steelyard", "fit", "event ~ x + z + g", tmp_path / "a.csv", "--family=binomial"]
    options = ["--model=lasso", "--mix=0.5", "--rule=1se", "--steps=9", "--unpenalised=z", "--split=group:site"]
    printed = json.loads(subprocess.check_output([*command, *options, "--json", "--plot", tmp_path / "a.svg"]))
    model = sy.Lasso(command[4], family="binomial", mix=0.5, rule="1se", steps=9, unpenalised="z", split="group:site")
    fit = sy.fit(model, frame)
    assert (printed["table"], printed["path"]) == (fit.table().to_dicts(), fit.path().to_dicts())
    assert (tmp_path / "a.svg").exists() and printed["frequencies"] == fit.frequencies().to_dicts()
    assert (
        "--mix goes with --model lasso" in subprocess.run([*command, "--mix=0"], capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize(
    ("options", "more", "message"),
    [
        ({"penalty": 0}, {}, "above zero"),
        ({"penalty": "big"}, {}, "above zero"),
        ({"mix": 2}, {}, "mix must"),
        ({"rule": "best"}, {}, "Unknown rule"),
        ({"folds": 1}, {}, "folds must"),
        ({"split": "site"}, {}, "split must"),
        ({"split": "time:when"}, {}, "no column 'when'"),
        ({"split": "group:site"}, {"cluster": "site"}, "not both"),
        ({"penalty": 1, "rule": "bic"}, {}, "just one is given"),
        ({"rule": "bic", "nested": True}, {}, "nested="),
        ({"unpenalised": "zz"}, {}, "no term 'zz'"),
        ({"unpenalised": ["x", "z"]}, {}, "no term to penalise"),
        ({"family": "negative_binomial"}, {}, "needs theta"),
        ({"formula": "cost ~ x - 1"}, {}, "needs its intercept"),
        ({"formula": "I(0 * y) ~ x"}, {}, "is constant"),
        ({"rule": "aic"}, {"sampling_weights": "w"}, "another rule"),
        ({}, {"cluster": "I(0 * site)"}, "too few rows, clusters"),
        ({"rule": "bic"}, {"cluster": "site"}, "independent"),
        ({"rule": "bic", "formula": "cost ~ C(site) * x"}, {"where": "x > 2.3"}, "more rows than columns"),
        ({"split": "time:z"}, {"cluster": "site"}, "by time or by cluster"),
        ({"formula": "y ~ x + poly(k, 2)", "split": "time:k"}, {}, "training rows of one fold"),
        ({"formula": "count * (g != 'b') ~ x + g", "family": "poisson", "unpenalised": "g"}, {}, "no finite estimate"),
        ({}, {"where": "x > 99"}, "No usable rows"),
        ({}, {"inference": "robust"}, "takes inference='auto', 'none' only"),
        ({}, {"margin": 1}, "gives none"),
    ],
)
def test_mistakes(frame, options, more, message):
    with pytest.raises(sy.SteelyardError, match=message):
        sy.fit(sy.Lasso(**{"formula": "cost ~ x + z"} | options), frame, **more)


def test_it_offers_no_intervals(frame):
    fit = sy.fit(sy.Lasso("y ~ x + z", penalty=0.01), frame)
    assert fit.table()["lower"].is_null().all()
    for ask in (lambda: fit.test("x"), lambda: fit.predict(frame, interval="mean")):
        with pytest.raises(sy.SteelyardError, match="this fit has none"):
            ask()


def test_a_file_of_format_one_opens():
    fit = sy.load(ROOT / "tests" / "saved" / "lasso-1.sy")
    for place, penalty in enumerate(GLMNET["penalties"]):
        wanted = {term: line[place] for term, line in GLMNET["logistic"]["path"].items()}
        assert at(fit, penalty) == pytest.approx(wanted, abs=1e-5)
    assert fit.predict(REFERENCE)["prediction"].mean() == pytest.approx(REFERENCE["event"].mean())
