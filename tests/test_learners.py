"""The adapter, against the libraries used by hand."""

import io
import json
import sys
import zipfile

import lightgbm
import numpy as np
import polars as pl
import pytest
import skops.io
from sklearn.decomposition import PCA
from sklearn.ensemble import ExtraTreesRegressor, StackingClassifier, VotingClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import steelyard as sy
from benchmarks import tables
from steelyard.cli.models import LEARNERS
from steelyard.models.learners import boosting, learner
from tests.support import make_frame


def test_boosting_is_lightgbm(frame):
    ours = sy.fit(sy.Learner("y ~ x + z", options={"n_estimators": 20, "feature_fraction": 1}), frame)
    x, settings = (
        frame["x", "z"].to_numpy().astype(np.float32),
        boosting.DEFAULTS | {"feature_fraction": 1, "verbose": -1},
    )
    theirs = lightgbm.train(settings, lightgbm.Dataset(x, frame["y"].to_numpy()), 20)
    np.testing.assert_allclose(ours.predict(frame)["prediction"], theirs.predict(x), atol=1e-9)
    same = sy.Learner("y ~ x + z", lightgbm.LGBMRegressor(n_estimators=20, reg_lambda=1.0))
    assert sy.fit(same, frame).predict(frame).equals(ours.predict(frame))


@pytest.mark.parametrize(
    ("formula", "estimator", "family"),
    [
        ("y ~ x + g", LinearRegression(), "gaussian"),
        ("event ~ x + g", LogisticRegression(alpha=0, tol=1e-9), "binomial"),
        ("g ~ x + y", LogisticRegression(alpha=0, tol=1e-9), "multinomial"),
    ],
)
def test_a_linear_estimator_is_the_glm(frame, formula, estimator, family):
    found, expected = (
        sy.fit(model, frame, sampling_weights="w").predict(frame)
        for model in (sy.Learner(formula, estimator), sy.GLM(formula, family=family))
    )
    assert found.schema == expected.schema
    np.testing.assert_allclose(found.select(pl.col(pl.Float64)), expected.select(pl.col(pl.Float64)), atol=2e-3)


@pytest.mark.parametrize("name", LEARNERS)
def test_each_learns_a_curve_and_survives_saving(name, tmp_path):
    rng = np.random.default_rng(0)
    old, new = (
        tables.curved(rng, rows).with_columns(k=pl.Series(rng.choice(list("ab"), rows))) for rows in (1500, 900)
    )
    for formula, score, least in (("y ~ .", "r_squared", 0.3), ("y > 0.5 ~ .", "auc", 0.75)):
        fit = sy.fit(sy.Learner(formula, name, options={"n_estimators": 15} if name == "forest" else {}), old)
        assert sy.evaluate(fit, new, score=score).table()["estimate"][0] > least
    fit.save(tmp_path / "fit.sy")
    odd = new[:3].with_columns(x1=pl.Series([None, np.inf, 1e300]), k=pl.Series(["new", None, "a"]))
    loaded = sy.load(tmp_path / "fit.sy")
    assert (
        loaded.predict(odd).equals(fit.predict(odd)) and loaded.predict(odd)["prediction"].is_between(0, 1).sum() == 3
    )
    assert repr(loaded) == repr(fit) and loaded.explain(new[:200]).table()["term"][0] in ("x1", "x2", "x3")


def test_the_command_line_knows_every_name():
    assert LEARNERS == learner.NAMES


def test_the_rules_of_leaves_add_up_to_its_predictions(frame):
    fit = sy.fit(sy.Learner("y ~ x + g", "leaves"), frame)
    (_, total), *rules = fit.table()["term", "estimate"].rows()
    for rule, value in rules:
        met = sy.scan(frame.with_row_index(), where=rule).collect()["index"]
        total = total + value * np.isin(np.arange(frame.height), met)
    assert len(rules) > 3 and np.mean(np.abs(total - fit.predict(frame)["prediction"].to_numpy()) < 1e-9) > 0.99


def test_exposure_multiplies_a_rate(frame):
    data = frame.with_columns(n=np.random.default_rng(0).poisson(frame["z"] * np.exp(frame["x"] / 2)))
    for name in ("boosting", "tree"):
        fit = sy.fit(sy.Learner("n ~ x", name, family="poisson", exposure="z"), data)
        one, three = fit.predict({"x": [0.0, 0.0], "z": [1, 3]})["prediction"]
        assert three == pytest.approx(3 * one) and one == pytest.approx(1, abs=0.25)


def test_rows_beyond_memory_are_sampled_or_averaged(monkeypatch):
    monkeypatch.setattr(learner, "_LEAST_BYTES", 500_000)
    frame = make_frame(20_000).sort("y")
    one, four = (sy.fit(sy.Learner("y ~ x + g", "tree", subsets=n), frame, memory_limit="1MB") for n in (1, 4))
    assert 1000 < one.rows_used < 3000 and "as many as memory_limit allows" in " ".join(one.notes)
    assert four.rows_used == pytest.approx(4 * one.rows_used, rel=0.1) and "mean of 4 fits" in " ".join(four.notes)
    shares = [sy.evaluate(fit, make_frame(9000, 1), score="r_squared").table()["estimate"][0] for fit in (one, four)]
    assert shares[1] > shares[0] > 0


def test_no_code_is_saved_or_loaded(frame, tmp_path):
    pipeline = make_pipeline(FunctionTransformer(print), LinearRegression()).set_params(functiontransformer__func=abs)
    with pytest.raises(sy.SteelyardError, match="could run code"):
        sy.fit(sy.Learner("y ~ x", pipeline), frame).save(tmp_path / "fit.sy")
    assert not list(tmp_path.iterdir())
    sy.fit(sy.Learner("y ~ x", ExtraTreesRegressor(2)), frame).save(tmp_path / "fit.sy")
    with zipfile.ZipFile(tmp_path / "fit.sy") as saved, zipfile.ZipFile(tmp_path / "bad.sy", "w") as changed:
        member = json.loads(saved.read("model.json"))["predictor"]["engine"]["estimator"]["$array"]
        np.save(content := io.BytesIO(), np.frombuffer(skops.io.dumps(pipeline), np.uint8))
        for name in saved.namelist():
            changed.writestr(name, content.getvalue() if name == member else saved.read(name))
    with pytest.raises(sy.SteelyardError, match=r"damaged.*Untrusted"):
        sy.load(tmp_path / "bad.sy")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sy.Learner("y ~ x", "forrest"), "Did you mean 'forest'"),
        (lambda: sy.Learner("y ~ x", LinearRegression), "A learner is a name"),
        (lambda: sy.Learner("y ~ x", options={"machines": "a"}), "no option 'machines'"),
        (lambda: sy.Learner("y ~ x", "tree", options={"depth": 2}), "tree raised ValueError"),
        (lambda: sy.Learner("y ~ bs(x, df=4)"), "finds its own curves"),
        (lambda: sy.Learner("y ~ x", LogisticRegression()), "predicts labels"),
        (lambda: sy.Learner("g ~ x", LinearRegression()), "predicts numbers"),
        (lambda: sy.Learner("y ~ x", PCA()), "PCA raised AttributeError"),
        (lambda: sy.Learner("y ~ x", exposure="z"), "exposure= goes with"),
    ],
)
def test_mistakes(frame, make, message):
    with pytest.raises(sy.SteelyardError, match=message):
        sy.fit(make(), frame)


def test_a_missing_extra_is_named(frame, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    with pytest.raises(sy.SteelyardError, match=r"needs lightgbm.*steelyard\[learners\]"):
        sy.fit(sy.Learner("y ~ x"), frame)
    race = sy.compare("y ~ x", frame, models=["linear", "boosting"])
    assert race.chosen == "linear" and "steelyard[learners]" in race.table().filter(term="boosting")["note"][0]


def test_weights_reach_a_pipeline_and_are_drawn_for_others(frame):
    piped = sy.Learner("y ~ x + g", GridSearchCV(make_pipeline(StandardScaler(), LinearRegression()), {}))
    direct = sy.Learner("y ~ x + g", make_pipeline(StandardScaler(), LinearRegression()))
    found, expected = (sy.fit(m, frame, precision_weights="cost").predict(frame) for m in (direct, "y ~ x + g"))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    near = sy.fit(sy.Learner("y ~ x", "neighbours"), frame, precision_weights="cost")
    assert near._predictor.engine.rows == frame.height and "drawn by them" in " ".join(near.notes)
    assert sy.fit(piped, frame)._predictor.to_record()


@pytest.mark.parametrize("kind", [StackingClassifier, VotingClassifier])
def test_estimators_made_of_others(frame, kind, tmp_path):
    sy.fit(sy.Learner("x > 0 ~ x + z", kind([("a", LogisticRegression())])), frame).save(tmp_path / "fit.sy")
    assert sy.load(tmp_path / "fit.sy").predict({"x": [-2, 2], "z": [1, 1]})["prediction"].round().to_list() == [0, 1]
