"""Parts, the race, the choice and the one test. How well time is kept is for the benchmarks."""

import json
import pickle
import threading

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics
from sklearn.dummy import DummyRegressor

import steelyard as sy
from benchmarks import tables
from simulations import choosing
from steelyard.procedures.racing import holding
from tests.support import SHARED, by_term, make_frame, needs_shared, row
from tests.test_cli import run

QUICK = ["linear", "tree", "stack"]
SPLITS = ["random", "stratified", "group:site", "time:w"]


@pytest.fixture(scope="module")
def race(frame):
    return sy.compare("y ~ x + z + g", frame)


def test_the_simplest_that_is_as_good_wins(race, frame):
    assert race.chosen == "linear" and 0 <= race.expected_loss < 0.01
    board = race.table()
    assert {"baseline", "lasso", "additive", "boosting", "stack"} < set(board["term"])
    assert (
        board.filter(term="baseline")["difference_lower"][0] > 0 >= board.filter(term="linear")["difference_lower"][0]
    )
    learning, test = (frame.filter(race.parts(frame)["part"] == part) for part in ("learning", "test"))
    assert by_term(race.best) == pytest.approx(by_term(sy.fit(race.model, learning)))
    assert by_term(race.test) == pytest.approx(by_term(sy.evaluate(race.best, test)))
    assert race.plot().axes and race.plot("learning").axes and "* Chosen: linear" in repr(race)


def test_a_more_complex_model_wins_where_it_is_needed(tmp_path):
    data = tables.tangled(np.random.default_rng(0), 45_000)["y", "x2", "x3", "x4", "x5"]
    race = sy.compare("y ~ .", data, models=["linear", "boosting", "y ~ x2"], score="auc")
    board, curves = race.table(), race.learning_curves()
    assert race.chosen.startswith("boosting") and "dropped" in board.filter(term="y ~ x2")["note"][0]
    assert curves.filter(model="y ~ x2")["rows"].max() < curves["rows"].max() < race.best.rows_used
    race.best.save(tmp_path / "best.sy")
    loaded = sy.load(tmp_path / "best.sy")
    assert (
        loaded.explain().table().equals(race.best.explain().table()) and sy.evaluate(loaded, data).drift().height == 4
    )
    assert loaded.explain().reasons(data[0])["effect"].sum() == pytest.approx(loaded.predict(data[0]).item())


def test_validation_scores_and_their_paired_errors(frame, monkeypatch):
    monkeypatch.setattr(holding, "SMALL", 0)
    data = make_frame(20_000).with_row_index("t")
    race = sy.compare("y ~ x", data, models=["y ~ x", "y ~ x + g"], split="time:t", score="deviance")
    y, board = data["y"][12_000:16_000], race.table()
    losses = [(sy.fit(f, data[:12_000]).predict(data[12_000:16_000])["prediction"] - y) ** 2 for f in board["term"][:2]]
    assert board["estimate"][:2].to_list() == pytest.approx([loss.mean() for loss in losses], rel=2e-3)
    assert board["difference_std_error"][1] == pytest.approx(stats.sem(losses[1] - losses[0]), rel=0.35)


@pytest.mark.parametrize("split", ["random", "group:site", "time:w"])
def test_the_test_rows_change_no_choice(frame, split):
    first = sy.compare("event ~ x + g", frame, models=QUICK, split=split)
    tested = first.parts(frame)["part"] == "test"
    flipped = frame.with_columns(event=pl.when(tested).then(1 - pl.col("event")).otherwise("event"))
    second = sy.compare("event ~ x + g", flipped, models=QUICK, split=split)
    assert second.table().drop("seconds").equals(first.table().drop("seconds")) and second.chosen == first.chosen
    assert second.best.predict(frame).equals(first.best.predict(frame))
    assert by_term(second.test)["auc"] == pytest.approx(1 - by_term(first.test)["auc"])


def test_what_each_split_keeps_apart(frame):
    def parts(split, data=frame, formula="event ~ x"):
        return data.hstack(sy.compare(formula, data, models="baseline", split=split).parts(data))

    assert parts("group:site").group_by("site").agg(pl.n_unique("part"))["part"].max() == 1
    timed = parts("time:w")
    assert timed.filter(part="test")["w"].min() > timed.filter(part="learning")["w"].max()
    rare = parts("stratified", formula="x > 2 ~ z").filter(pl.col("x") > 2)["part"]
    assert abs((rare == "test").sum() - len(rare) / 5) <= 1
    assert parts("random", frame[:900]).equals(parts("random")[:900])


@settings(max_examples=4)
@given(split=st.sampled_from(SPLITS), cuts=st.lists(st.integers(0, 600), min_size=1, max_size=3))
def test_any_split_into_files(frame, tmp_path_factory, split, cuts):
    folder, bounds = tmp_path_factory.mktemp("parts"), [0, *sorted(cuts), 600]
    for number in range(len(bounds) - 1):
        frame[bounds[number] : bounds[number + 1]].write_parquet(folder / f"{number}.parquet")
    one, two = (sy.compare("event ~ x", data, models="linear", split=split) for data in (frame[:600], folder))
    assert by_term(one) == pytest.approx(by_term(two)) and by_term(one.test) == pytest.approx(by_term(two.test))


def test_on_noise_only_the_validation_score_beats_chance():
    top, test = np.array([choosing.noise(seed, columns=36, candidates=12, rows=150) for seed in range(6)]).transpose(
        1, 2, 0
    )
    assert top[0].mean() > 0.55 and ((test[1] < 0.5) & (test[2] > 0.5)).sum() >= 5


def test_a_stack_of_unlike_models(tmp_path):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 2000))
    data = {"a": a, "b": b, "y": a + b + 3 * rng.normal(size=2000) / 10}
    race = sy.compare("y ~ a + b", data, models={"A": "y ~ a", "B": sy.Lasso("y ~ b", penalty=1e-3), "stack": "stack"})
    members = race.stacking()
    assert race.chosen == "stack" and members["weight"].to_list() == pytest.approx([0.5, 0.5], abs=0.06)
    assert members.filter(member="A")["correlation[B]"][0] == pytest.approx(0.09 / 1.09, abs=0.06)
    race.best.save(tmp_path / "stack.sy")
    assert sy.load(tmp_path / "stack.sy").predict({"a": [1.0], "b": [1.0]}).item() == pytest.approx(1, abs=0.1)


class Broken(DummyRegressor):
    def fit(self, x, y):
        raise RuntimeError("no luck")


class Stuck(DummyRegressor):
    freed = threading.Event()

    def fit(self, x, y):
        self.freed.wait(60)
        return super().fit(x, y)


def test_a_candidate_that_fails_or_hangs_is_reported(frame):
    try:
        race = sy.compare("y ~ x", frame[:200], models=["linear", Broken(), Stuck(), "naive-bayes"], time_limit=4)
    finally:
        Stuck.freed.set()
    notes = by_term(race, "note")
    assert "no luck" in notes["Broken"] and "time limit" in notes["Stuck"] and "not a label" in notes["naive-bayes"]


@pytest.mark.parametrize(
    "score",
    [
        "auc",
        "1 - auc(outcome, prediction)",
        "median(abs(outcome - prediction))",
        [[0, 1], [1, 0]],
        metrics.brier_score_loss,
    ],
)
def test_any_score_ranks_the_right_way(frame, score):
    race = sy.compare("x + y > 0 ~ x", frame, models=["linear"], score=score)
    assert race.chosen == "linear" == race.table()["term"][0] and row(race.test)["term"] == race.score


def test_a_table_as_it_comes(frame, tmp_path):
    rng, rows = np.random.default_rng(0), frame.height
    data = frame.select(
        pl.when(pl.col("site") > 3).then("x").alias("x value"),
        pl.when(pl.col("site") != 7).then("g").alias("class"),
        label=pl.when(pl.col("site") != 9).then(
            pl.when(pl.col("event") == 1).then(pl.lit("yes")).otherwise(pl.lit("no"))
        ),
        id=pl.Series([f"u{n}" for n in range(rows)]),
        nothing=None,
        same=1,
        day=pl.date(2024, 1, 1) + pl.duration(days=pl.Series(rng.integers(0, 300, rows))),
        refund=pl.col("event") * pl.col("z"),
    )
    data.write_csv(tmp_path / "data.csv", separator=";")
    race = sy.compare("label ~ .", tmp_path / "data.csv", models=["naive-bayes", "lasso", "additive", "tree"])
    assert "predict the outcome perfectly" in by_term(race, "note")["additive"]
    assert race.table()["estimate"].null_count() == 1 and race.best.explain().leaks == ["refund"]
    assert "refund alone nearly determines" in race.notes[0] and "id, nothing, same" in race.notes[1]
    assert race.best.predict(data).columns == ["prediction"] and race.best.predict(data).null_count().item() == 0


def test_counts_with_exposure_and_weights(frame):
    race = sy.compare("count ~ x + g", frame, family="poisson", exposure="z", sampling_weights="w", models=QUICK)
    expected = sy.fit(
        "count ~ x + g",
        frame.filter(race.parts(frame)["part"] != "test"),
        family="poisson",
        exposure="z",
        sampling_weights="w",
    )
    assert race.score == "deviance" and by_term(race.best) == pytest.approx(by_term(expected))


def test_more_rows_than_memory_holds():
    data = sy.simulate("linear", rows=400_000, columns=3)
    race = sy.compare("y ~ .", data, models="linear", memory_limit="30MB")
    assert race.table()["rows"][0] < 20_000 and race.best.rows_used + race.test.rows_used == 400_000
    assert len(pickle.dumps(race)) < 100_000


def test_more_rows_than_time_allows():
    race = sy.compare("y ~ .", sy.simulate("linear", rows=10**10, columns=3), models="linear", time_limit=2)
    assert "Time allowed reading only" in race.notes[0] and race.chosen == "linear"


def test_a_ledger_hides_a_test_that_is_no_better(frame, tmp_path):
    first, second = (sy.compare(f, frame, models="linear", ledger=tmp_path / "l.sy") for f in ("y ~ x + g", "y ~ x"))
    assert row(second.test)["estimate"] == row(first.test)["estimate"] and second.test.ledger().height == 2


@needs_shared
def test_prose_is_read_as_words():
    race = sy.compare("label ~ text", SHARED / "sms_spam.parquet", models="naive-bayes")
    assert by_term(race.test)["accuracy"] > 0.97 and race.best.top_words().height


def test_the_commands(frame, tmp_path):
    data, model = tmp_path / "data.parquet", tmp_path / "best.sy"
    frame.write_parquet(data)
    frame[0].write_csv(tmp_path / "row.csv")
    printed = json.loads(
        run("compare", "y ~ x + g", data, "--models", "linear,lasso", "--save", model, "--json").stdout
    )
    race = sy.compare("y ~ x + g", frame, models=["linear", "lasso"])
    assert printed["chosen"] == race.chosen and printed["test"]["table"][0] == pytest.approx(row(race.test))
    assert (
        run("evaluate", model, data, "--score", "mae").stdout.strip()
        == sy.evaluate(race.best, data, score="mae").summary()
    )
    assert "Reasons for the prediction of" in run("explain", model, "--row", tmp_path / "row.csv").stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "later"}, "split must be 'random', 'stratified'"),
        ({"split": "stratified"}, "needs labels"),
        ({"split": "time:I(0 * x)"}, "distinct times"),
        ({"models": ["boost"]}, "Did you mean 'boosting'"),
        ({"models": ["z ~ x"]}, "predicts 'z', not 'y'"),
        ({"models": [3]}, "A candidate is a name"),
        ({"score": "mean(0 * prediction)"}, "cannot rank models"),
        ({"exposure": "z"}, "needs a family"),
        ({"where": "x > 2.8"}, "usable rows to learn from"),
    ],
)
def test_mistakes(frame, options, message):
    with pytest.raises(sy.SteelyardError, match=message):
        sy.compare("y ~ x", frame, **options)


def test_in_time_the_baseline_does_not_see_the_future(frame):
    data = frame.with_row_index("t").with_columns(y=pl.col("t") / 100 + pl.col("y"))
    found = by_term(sy.compare("y ~ x", data, split="time:t", models=["y ~ 1"]))
    assert found["baseline"] == pytest.approx(found["y ~ 1"])


def test_the_model_is_the_one_that_raced(frame):
    race = sy.compare(
        "y ~ .", data := frame["y", "x", "site", "w"], split="group:site", sampling_weights="w", models="linear"
    )
    assert list(by_term(sy.fit(race.model, data))) == ["Intercept", "x"]


def test_what_is_amiss_in_the_test_is_told(frame):
    data = frame.with_row_index("t").with_columns(x=pl.when(pl.col("t") < 1400).then("x"))
    race = sy.compare("event ~ x", data, split="time:t", models=["linear", sy.GLM("event ~ x")])
    assert (
        "In the test: 100 rows had no prediction" in repr(race)
        and "does not suit" in by_term(race, "note")["event ~ x"]
    )


def test_of_equally_simple_models_the_better_is_chosen():
    for seed in range(8):
        a, z, noise, other = np.random.default_rng(seed).normal(size=(4, 150))
        data = {"a": a, "near": a + other / 2, "z": z, "y": a + z / 3 + noise}
        race = sy.compare("y ~ a", data, models=["y ~ a", "y ~ near", "y ~ a + z"])
        assert race.chosen in ("y ~ a + z", min(("y ~ a", "y ~ near"), key=by_term(race).get))
