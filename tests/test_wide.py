"""Text, hashed labels, and more plain columns than X'WX could hold."""

import re
from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.linear_model import Lasso, LogisticRegression, SGDClassifier
from sklearn.naive_bayes import MultinomialNB
from sklearn.svm import LinearSVC

import steelyard as sy
from benchmarks import tables
from steelyard.design import formula, hashed
from steelyard.design.hashed import Hashed, Vocabulary
from steelyard.models.penalised import bulk, held, setting, streamed
from tests.support import SHARED, assert_same_table, by_term, needs_shared, numbers

PROSE = tables.prose(np.random.default_rng(0), 1500).with_columns(pl.col("text").str.replace_all(r"(w\d\d?)\d*", "$1"))
COUNTER = CountVectorizer().fit(PROSE["text"])
COUNTS = COUNTER.transform(PROSE["text"]).astype(float)


def learned(texts, **options):
    vocabulary = Vocabulary(Hashed("text", **options))
    for text in texts:
        part = Vocabulary(Hashed("text", **options))
        part.update(pl.Series([text], dtype=pl.String))
        vocabulary.merge(part)
    return vocabulary.result()


@given(st.lists(st.none() | st.text("ab_1 ,.-É€\n日", max_size=12), min_size=1, max_size=6), st.integers(1, 3))
def test_words_are_those_of_a_regular_expression(texts, ngrams):
    terms = learned(texts, ngrams=ngrams, features=2**24)
    for text, line in zip(texts, terms.matrix(pl.Series(texts, dtype=pl.String)).toarray(), strict=True):
        words = re.findall(r"\w+", (text or "").lower())
        runs = Counter(" ".join(words[at : at + n]) for n in range(1, ngrams + 1) for at in range(len(words) - n + 1))
        assert {name: count for name, count in zip(terms.names, line, strict=True) if count} == runs


def test_the_hash_is_fixed_and_a_bucket_is_named_for_its_commonest_word(monkeypatch):
    assert learned(["Steelyard weighs"], ngrams=2).buckets.tolist() == [244116, 328269, 877853]
    monkeypatch.setattr(hashed, "_LEAST_ROOM", 0)
    assert "often" in learned([f"often once{at}" for at in range(200)], features=2).names


@pytest.fixture(params=["in memory", "by passes"])
def route(request, monkeypatch):
    if request.param == "by passes":
        monkeypatch.setattr(setting, "entries_allowed", lambda workspace: 0)
    return {"memory_limit": "1MB"} if request.param == "by passes" else {}


def by_word(fit):
    table = by_term(fit)
    return np.array(
        [table[next(term for term in table if term.endswith(f"[{word}]"))] for word in COUNTER.get_feature_names_out()]
    )


def test_text_models_match_scikit_learn(route):
    y, options = PROSE["y"].to_numpy(), {"frequencies": False, "penalty": 0.003}
    fit = sy.fit(sy.Lasso("y ~ text(text)", **options), PROSE, **route)
    np.testing.assert_allclose(by_word(fit), Lasso(0.003, tol=1e-12).fit(COUNTS, y).coef_, atol=2e-4)
    fit = sy.fit(sy.Lasso("y ~ text(text)", family="binomial", mix=0, **options), PROSE, **route)
    np.testing.assert_allclose(
        by_word(fit), LogisticRegression(alpha=4.5, tol=1e-10).fit(COUNTS, y).coef_[0], atol=1e-3
    )
    theirs = LinearSVC(C=1 / 9, dual=False, tol=1e-10, intercept_scaling=100).fit(COUNTS, y)
    np.testing.assert_allclose(
        by_word(sy.fit(sy.SVM("y ~ text(text)", penalty=0.003), PROSE, **route)), theirs.coef_[0], atol=1e-3
    )


def test_both_routes_cross_validate_alike(monkeypatch):
    data = PROSE.with_columns(kind=pl.col("y") + pl.col("text").str.contains("w7 "), x=pl.col("text").str.len_chars())
    model = sy.Lasso("kind ~ x + text(text)", family="multinomial", penalty=[0.03, 0.004], folds=3, frequencies=False)
    expected = sy.fit(model, data).path()
    monkeypatch.setattr(setting, "entries_allowed", lambda workspace: 0)
    np.testing.assert_allclose(
        sy.fit(model, data).path()["cv_error", "deviance"], expected["cv_error", "deviance"], 2e-3
    )


def test_naive_bayes_and_top_words():
    fit, theirs = sy.fit(sy.NaiveBayes("y ~ text(text)"), PROSE), MultinomialNB().fit(COUNTS, PROSE["y"])
    np.testing.assert_allclose(fit.predict(PROSE)[:, 1:], theirs.predict_proba(COUNTS), atol=1e-12)
    ratios, top = np.diff(theirs.feature_log_prob_, axis=0)[0], fit.top_words(3).filter(favours="1")
    assert top["word"].to_list() == COUNTER.get_feature_names_out()[np.argsort(-ratios)[:3]].tolist()
    np.testing.assert_allclose(top["weight"], np.sort(ratios)[:-4:-1])
    assert fit.plot().axes and top["word"][0] in repr(fit)


def test_hashed_labels_lists_and_ids(tmp_path):
    data = pl.DataFrame({"id": [7, 8, 7, 9] * 9, "tags": [["a b", "C"], [], ["C"], None] * 9, "y": [3.0, 1, 2, 5] * 9})
    data.write_parquet(tmp_path / "a.parquet")
    fit = sy.fit(sy.Lasso("y ~ hash(id) + hash(tags)", penalty=1e-4, mix=0), tmp_path / "a.parquet")
    assert set(by_term(fit)) == {"Intercept", "hash(id)[7]", "hash(id)[8]", "hash(tags)[a b]", "hash(tags)[C]"}
    assert fit.rows_dropped == {"lack tags": 9}
    for ids in ([7, 8], [7.0, 8.0], ["7", "8"]):
        np.testing.assert_allclose(
            fit.predict({"id": ids, "tags": [["C", "new"], []]})["prediction"], [2, 1], atol=0.01
        )


@needs_shared
def test_sms_spam_is_no_worse_than_scikit_learn():
    data = pl.read_parquet(SHARED / "sms_spam.parquet").with_row_index()
    right = Counter()
    for fold in range(3):
        train, test = (data.filter((pl.col("index") % 3 == fold) == side) for side in (False, True))
        x, new = (HashingVectorizer().transform(part["text"]) for part in (train, test))
        for peer in (LinearSVC(), SGDClassifier(random_state=0)):
            right[type(peer)] += (peer.fit(x, train["label"]).predict(new) == test["label"].to_numpy()).sum()
        for model in (sy.SVM, sy.NaiveBayes):
            right[model] += (
                sy.fit(model("label ~ text(text)"), train).predict(test)["prediction"] == test["label"]
            ).sum()
    print({kind.__name__: count / data.height for kind, count in right.items()})
    assert min(right[sy.SVM], right[sy.NaiveBayes]) >= max(right[LinearSVC], right[SGDClassifier])


@pytest.mark.parametrize("family", ["gaussian", "binomial", "multinomial"])
@pytest.mark.parametrize("by_passes", [False, True])
def test_bulk_columns_give_what_ordinary_ones_do(family, by_passes, monkeypatch, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 90)) + 100
    eta = x[:3].sum(0) - 300 + rng.normal(size=90)
    y = {"gaussian": eta, "binomial": eta > 0, "multinomial": np.digitize(eta, [-1, 1])}[family]
    x[7, 5] = np.nan
    data = pl.DataFrame(
        {"y": y, "id": np.arange(90), "g": list("abc") * 30, **{f"x{j}": line for j, line in enumerate(x)}}
    )
    data = data.with_columns(n=1 + pl.col("id") % 2, x9=pl.col("x9").round().cast(pl.Int32))
    model = sy.Lasso(
        "y ~ . - id + I(x0**2)", family=family, penalty=np.geomspace(0.3, 0.03, 14), folds=3, unpenalised="I(x0**2)"
    )
    monkeypatch.setattr(setting, "NARROW", 0)
    expected = sy.fit(model, data, frequency_weights="n", where="id > 0")
    monkeypatch.setattr(formula, "_LEAST_BULK", 10)
    monkeypatch.setattr(bulk, "_MOST_COLUMNS", 70)
    if by_passes:
        monkeypatch.setattr(setting, "entries_allowed", lambda workspace: 0)
        monkeypatch.setattr(bulk, "_VALUES_A_TILE", 40 * 500)
    for name in ("_LEAST_CANDIDATES", "_CANDIDATE_VALUES"):
        monkeypatch.setattr(held, name, 3)
    fit = sy.fit(model, data, frequency_weights="n", where="id > 0", memory_limit="1MB")
    assert (
        by_term(fit) == pytest.approx(by_term(expected), abs=1e-4, rel=1e-4)
        and fit.rows_dropped == expected.rows_dropped
    )
    np.testing.assert_allclose(fit.path()["cv_error"], expected.path()["cv_error"], 2e-3)
    fit.save(tmp_path / "a.sy")
    assert_same_table(loaded := sy.load(tmp_path / "a.sy"), fit)
    used = {term.split(": ")[-1] for term, estimate in by_term(fit).items() if estimate} | {"g", "x0"}
    np.testing.assert_allclose(
        loaded.predict(data.select(sorted(used & set(data.columns)))[:5])[:, -1],
        expected.predict(data[:5])[:, -1],
        atol=1e-4,
    )


def test_a_streamed_path_ends_where_its_columns_would_not_fit(monkeypatch):
    data, model = tables.wide(np.random.default_rng(0), 0), sy.Lasso("y ~ .", steps=12, folds=3, frequencies=False)
    expected = sy.fit(model, data).path()
    monkeypatch.setattr(setting, "entries_allowed", lambda workspace: 0)
    monkeypatch.setattr(streamed, "entries_allowed", lambda workspace: 4 * 100**2)
    fit = sy.fit(model, data)
    assert 3 < fit.path().height < expected.height and "would not fit in memory" in repr(fit)
    np.testing.assert_allclose(fit.path()["deviance"], expected["deviance"][: fit.path().height], 1e-3)


@pytest.mark.parametrize("kind", [pl.Int8, pl.Float32])
def test_narrow_bulk_columns_beside_words(kind, route, monkeypatch):
    x = np.random.default_rng(0).integers(0, 3, (60, 50))
    data = pl.DataFrame(x, schema=[f"x{j}" for j in range(60)], orient="col").cast(kind).hstack(PROSE[:50])
    data = data.with_columns(pl.col("y") + pl.col("x1") - pl.col("x7"), pl.col("x3").shift(1))
    model = sy.Lasso("y ~ . - text + text(text)", penalty=0.1, frequencies=False)
    expected = by_term(sy.fit(model, data))
    monkeypatch.setattr(formula, "_LEAST_BULK", 10)
    assert by_term(sy.fit(model, data, **route)) == pytest.approx(expected, abs=1e-3) and expected["x1"] > 0.5


def test_more_columns_than_any_other_model_takes():
    data = tables.wide(np.random.default_rng(0), 130_000)[:100]
    fit, x = sy.fit(sy.Lasso("y ~ .", penalty=0.5, frequencies=False), data), data.drop("y").to_numpy()
    theirs = Lasso(0.5, tol=1e-10, max_iter=10**5).fit(x / x.std(0), data["y"])
    np.testing.assert_allclose(numbers(fit)[1:], theirs.coef_ / x.std(0), atol=2e-3)
    with pytest.raises(sy.SteelyardError, match="Lasso"):
        sy.fit("y ~ .", data)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("y ~ text(g)", "need sy.Lasso"),
        (sy.Lasso("y ~ x:text(g)"), "interaction"),
        (sy.Lasso("y ~ hash(g, h)"), "one column"),
    ],
)
def test_mistakes(frame, model, message):
    with pytest.raises(sy.SteelyardError, match=message):
        sy.fit(model, frame)


def test_a_path_that_has_turned_is_left_without_changing_the_choice():
    staged = sy.fit(sy.Lasso("y ~ text(text)", family="binomial", folds=4, frequencies=False), PROSE)
    penalties = staged.path()["penalty"]
    longer = penalties[0] * (penalties[1] / penalties[0]) ** np.arange(len(penalties) + 8)
    whole = sy.fit(sy.Lasso("y ~ text(text)", family="binomial", folds=4, frequencies=False, penalty=longer), PROSE)
    np.testing.assert_allclose(staged.path()["cv_error"], whole.path()["cv_error"][: len(penalties)], 1e-3)
    assert len(penalties) < 100 and staged.penalty == pytest.approx(whole.penalty)


@pytest.mark.parametrize("mix", [0, 1])
def test_what_a_dropped_row_holds_does_not_matter(route, mix):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 3, (100, 1100))
    y = np.where(np.arange(100) < 60, np.nan, 2 * x[:, 0] + rng.normal(size=100))
    x[:60, 0] = 99_999_999
    data, model = (
        pl.DataFrame(x).with_columns(y=y),
        sy.Lasso("y ~ .", penalty=0.3 if mix else 300, mix=mix, frequencies=False),
    )
    found, expected = (numbers(sy.fit(model, own, **route)) for own in (data, data[60:]))
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert found[1:].argmax() == 0
