import io
import json

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score

import steelyard as sy
from simulations.dividing import simulate
from steelyard.cli.commands import app
from steelyard.models.matrices.entries import Lists
from steelyard.models.matrices.ranking import best_columns
from tests.support import ROOT, SHARED, needs_shared

IDS = {"user": "i", "item": "j"}
RATINGS = simulate(60, 0.5, 0, rank=2, noise=0.3)[0].with_columns(pl.col("value") + 10)
TRAIN, TEST = RATINGS[300:], RATINGS[:300]
EVERY = pl.DataFrame(dict(zip("ij", np.divmod(np.arange(3600), 60), strict=True)))
SETTLED = {"rank": 3, "penalty": 1.5, "tolerance": 1e-9}


@pytest.fixture(scope="module")
def fit():
    return sy.fit(sy.Recommender("value", **IDS, **SETTLED), TRAIN)


@pytest.fixture(scope="module")
def implicit():
    return sy.fit(sy.Recommender("value", **IDS, implicit=True, emphasis=3, **SETTLED), TRAIN)


@given(st.integers(0, 99), st.integers(1, 12))
def test_the_best_are_those_of_a_sort(seed, count):
    rng = np.random.default_rng(seed)
    scores, barred = rng.integers(0, 5, (4, 9)).astype(np.float32), rng.random((4, 9)) < 0.4
    lists = Lists(np.append(0, barred.sum(1).cumsum()), np.nonzero(barred)[1].astype(np.uint32))
    for found, line, own in zip(
        best_columns(scores, np.eye(9, dtype=np.float32), lists, count), scores, barred, strict=True
    ):
        assert found[found >= 0].tolist() == [at for at in np.argsort(-line, kind="stable") if not own[at]][:count]


def test_recommendations_are_the_best_predictions_of_what_is_unseen(fit, tmp_path):
    unseen = EVERY.hstack(fit.predict(EVERY)).join(TRAIN, ["i", "j"], "anti").sort("i", -pl.col("prediction"))
    found, expected = fit.recommend(n=4), unseen.group_by("i", maintain_order=True).head(4)
    np.testing.assert_allclose(found["prediction"], expected["prediction"], 1e-6)
    assert found.join(TRAIN, ["i", "j"], "semi").is_empty() and found["rank"].to_list() == [1, 2, 3, 4] * 60
    assert pl.read_parquet(fit.recommend(n=4, output=tmp_path / "a.parquet")).equals(found)
    assert fit.recommend([7, 3], 4).equals(pl.concat([found.filter(i=7), found.filter(i=3)]))
    assert fit.recommend("7", 1000).height == unseen.filter(i=7).height
    assert set(fit.recommend(among=[1, 2])["j"]) == {1, 2}
    stranger = fit.recommend(999, 3, interval="prediction")
    assert stranger["j"].equals(fit.factors("item").sort("bias", descending=True)["j"][:3]) and set(
        stranger["cold"]
    ) == {"user"}


@pytest.mark.parametrize("options", [{}, {"implicit": True, "emphasis": 3}, {"robust": True, "threshold": 0.3}])
def test_a_known_users_history_gives_their_recommendations(options):
    fit, own = sy.fit(sy.Recommender("value", **IDS, **SETTLED, **options), TRAIN), TRAIN.filter(i=5)
    expected = fit.recommend(5)
    for history in (own, own.drop("i"), dict(own["j", "value"].rows())):
        found = fit.recommend(history=history)
        np.testing.assert_allclose(found["prediction"], expected["prediction"], atol=0.01)
    with pytest.warns(UserWarning, match="never seen j '999'"):
        assert fit.recommend(history=history | {999: 1}).equals(found)


def test_an_item_with_one_lucky_rating_is_not_recommended():
    lucky = pl.concat([TRAIN, pl.DataFrame({"i": [0], "j": [777], "value": 30.0})])
    fit = sy.fit(sy.Recommender("value", **IDS, rank=0), lucky.with_columns(pl.col("value") + pl.col("j") % 3))
    assert 777 not in fit.recommend()["j"] and 777 in fit.recommend(999, least=1)["j"]


def test_implicit_factors_solve_the_weighted_problem(implicit):
    users, items = (implicit.factors(side)[:, 3:].to_numpy() for side in ("user", "item"))
    weights, liked = np.ones((60, 60)), np.zeros((60, 60))
    weights[TRAIN["i"], TRAIN["j"]] += 3 * np.log2(1 + TRAIN["value"].to_numpy() / np.exp(TRAIN["value"].log().mean()))
    liked[TRAIN["i"], TRAIN["j"]] = 1
    for own, other, w, p in ((users, items, weights, liked), (items, users, weights.T, liked.T)):
        expected = [
            np.linalg.solve(other.T * a @ other + 1.5 * np.eye(3), other.T @ (a * b)) for a, b in zip(w, p, strict=True)
        ]
        np.testing.assert_allclose(own, expected, atol=5e-3)


def test_similar_items_are_by_cosine(fit):
    factors = fit.factors("item")[:, 3:].to_numpy()
    cosines = factors @ factors[8] / np.linalg.norm(factors, axis=1) / np.linalg.norm(factors[8])
    found = fit.similar(8, 5)
    assert found["j"].to_list() == np.argsort(-cosines)[1:6].tolist()
    np.testing.assert_allclose(found["similarity"], np.sort(cosines)[-2:-7:-1], 1e-5)


@pytest.mark.parametrize("name", ["fit", "implicit"])
def test_ranking_scores_against_brute_force(name, request):
    fit, strangers = request.getfixturevalue(name), pl.DataFrame({"i": [3, 3, 999], "j": [777, 778, 1], "value": 12.0})
    test = pl.concat([TEST, strangers, TRAIN[:5]])
    wanted = test.filter(pl.col("i") < 60, pl.col("value") >= TRAIN["value"].mean() * (name == "fit")).join(
        TRAIN, ["i", "j"], "anti"
    )
    popular = np.argsort(-np.bincount(TRAIN["j"]), kind="stable")
    lines = []
    for user, items in wanted.group_by("i").agg("j").rows():
        seen = set(TRAIN.filter(i=user)["j"])
        for best in (fit.recommend(user, 5)["j"].to_list(), [item for item in popular if item not in seen][:5]):
            order = best + [item for item in items if item not in best]
            hits, ndcg = len(set(best) & set(items)), ndcg_score([np.isin(order, items)], [-np.arange(len(order))], k=5)
            lines.append([hits > 0, hits / 5, hits / len(items), ndcg])
    found = sy.evaluate(fit, test, k=5)
    np.testing.assert_allclose(found.table()["estimate"][-4:], np.mean(lines[::2], 0))
    np.testing.assert_allclose(found.against_baseline()["baseline"][-4:], np.mean(lines[1::2], 0))


@needs_shared
def test_movielens_beats_its_baselines():
    data = pl.read_parquet(SHARED / "movielens.parquet")
    new, ids = np.random.default_rng(0).random(data.height) < 0.2, {"user": "userId", "item": "movieId"}
    rated, biases, liked = (
        sy.evaluate(sy.fit(sy.Recommender("rating", **ids, **options), data.filter(~new)), data.filter(new))
        for options in ({}, {"rank": 0}, {"implicit": True})
    )
    assert rated.table()["estimate"][0] < biases.table()["estimate"][0] - 0.01
    assert (liked.against_baseline()["lower"] > 0).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.recommend(1, history={2: 3}), "or history="),
        (lambda fit: fit.recommend(history=[1, 2]), "needs the ratings"),
        (lambda fit: fit.recommend(history={1: "good"}), "must be a number"),
        (lambda fit: fit.recommend(history=TRAIN), "of one user"),
        (lambda fit: fit.recommend(1, 0), "n must be"),
        (lambda fit: fit.recommend("ann"), "now holds text"),
        (lambda fit: sy.fit(sy.Recommender("1", **IDS), TRAIN), "give implicit=True"),
        (lambda fit: fit.similar(999), "never seen j '999'"),
        (lambda fit: fit.predict(TEST, interval="mean"), "no mean interval"),
        (lambda fit: sy.fit(sy.Recommender("-value", **IDS, implicit=True), TRAIN), "cannot be negative"),
    ],
)
def test_mistakes(fit, call, message):
    with pytest.raises(sy.SteelyardError, match=message):
        call(fit)


def test_the_command_line_matches_python(fit, tmp_path, monkeypatch):
    def run(line):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("steelyard.cli.shared.imports_done", lambda: None)
    TRAIN.write_csv("a.csv")
    run("fit value a.csv --model recommender --user i --item j --rank 3 --penalty 1.5 --tolerance 1e-9 --save a.sy")
    for options, expected in (
        ("--user 7 --user 3 -n 2", fit.recommend([7, 3], 2)),
        ("--history 1=12 --history 4=8.5", fit.recommend(history={1: 12, 4: 8.5})),
        ("--similar 8", fit.similar(8)),
    ):
        assert pl.read_csv(io.StringIO(run(f"recommend a.sy {options}")))["j"].equals(expected["j"])
    assert json.loads(run("recommend a.sy --user 7 --json"))["table"][0]["j"] == fit.recommend(7)["j"][0]


def test_files_from_the_first_release_open(fit):
    saved = sy.load(ROOT / "tests" / "saved" / "recommender-1.sy")
    assert saved.recommend(7)["j"].equals(fit.recommend(7)["j"])
    assert sy.load(ROOT / "tests" / "saved" / "completion-1.sy").predict(TEST)["prediction"].is_between(5, 15).all()
    assert sy.load(ROOT / "tests" / "saved" / "denoiser-1.sy").tradeoff()["used"].to_list() == [False, False, True]
