"""Online fits, least squares with new rows, and sampled negatives."""

import json
import subprocess
import sys
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import steelyard as sy
from benchmarks import tables
from steelyard.kernels import sgd
from tests.support import ROOT, assert_same_table, by_term, counting_reads, make_frame, numbers


def saved_again(fit, folder):
    fit.save(folder / "a.sy")
    return sy.load(folder / "a.sy")


@settings(max_examples=10)
@given(
    cuts=st.lists(st.integers(150, 1500), min_size=1, max_size=3),
    formula=st.sampled_from(
        [
            "y ~ x * g + g:h + C(site)",
            "y ~ 0 + z + I(x + 1e7)",
            "cost ~ g + x:h",
            "y ~ x + I(2 * x + 1) + I(g < 'c') + I(z + 3 * (g < 'b')) + z",
        ]
    ),
)
def test_least_squares_takes_new_rows_exactly(frame, tmp_path_factory, cuts, formula):
    """Later rows bring new levels, among them new reference levels."""
    frame, bounds = frame.sort("g", descending=True), [*sorted(cuts), 1500]
    options = {"inference": "classical", "precision_weights": "w", "frequency_weights": "k", "offset": "z / 9"}
    fit = sy.fit(formula, frame[: bounds[0]], **options)
    for start, stop in pairwise(bounds):
        fit = saved_again(fit, tmp_path_factory.mktemp("fit")).update(frame[start:stop])
    expected = sy.fit(formula, frame, **options)
    assert_same_table(fit, expected, 1e-7)
    assert fit.statistics == pytest.approx(expected.statistics) and fit.rows_used == 1500
    np.testing.assert_allclose(*(one.predict(frame, interval="prediction") for one in (fit, expected)), 1e-6, 1e-8)


def test_robust_errors_go_on_too():
    frame = make_frame(9000).with_columns(
        x=pl.when(pl.col("site") > 0).then("x"), g=pl.when(pl.col("w") > 1.99).then(pl.lit("rare")).otherwise("g")
    )
    first = sy.fit("y ~ x + g", frame[:5000])
    before, fit, expected = repr(first), first.update(frame[5000:]), sy.fit("y ~ x + g", frame)
    np.testing.assert_allclose(numbers(fit), numbers(expected), atol=1e-12)
    np.testing.assert_allclose(numbers(fit, "std_error")[:-1], numbers(expected, "std_error")[:-1], 2e-3)
    np.testing.assert_allclose(numbers(fit, "upper"), numbers(expected, "upper"), atol=0.01)
    assert fit.rows_dropped == expected.rows_dropped and repr(first) == before


def test_what_cannot_be_updated_says_so(frame):
    for fit, message in [
        (sy.fit("y ~ x", frame, cluster="site"), "earlier rows again"),
        (sy.fit("event ~ x", frame, family="binomial"), "cannot take new rows"),
        (sy.fit(sy.Online("h ~ x", family="binomial"), frame, where="h < 'w'"), "has 'w', but the fit knows"),
        (sy.fit("event ~ x", frame, negatives=0.5), "share of its negatives"),
        (sy.load(ROOT / "tests" / "saved" / "glm-1.sy"), "cannot take new rows"),
    ]:
        with pytest.raises(sy.SteelyardError, match=message):
            fit.update(frame)
    for other, message in [(frame.drop("x"), "no column 'x'"), (frame.with_columns(y="g"), "now holds a text")]:
        with pytest.raises(sy.SteelyardError, match=message):
            sy.fit("y ~ x", frame).update(other)


def test_the_kernel_is_plain_averaged_gradient_descent():
    rng = np.random.default_rng(0)
    x, y, codes = (
        np.column_stack([np.ones(300), rng.normal(size=300)]),
        rng.integers(0, 2, 300) * 1.0,
        rng.integers(0, 3, 300),
    )
    state, forecasts = (
        (np.zeros((5, 8)), np.zeros((5, 8)), np.zeros((2, 5)), np.array([0.0, 0, 1, 0])),
        np.empty((1, 300)),
    )
    entries = (x, np.arange(301, dtype=np.int32), codes.astype(np.int32), np.ones(300))
    rows = (y, np.zeros(300), np.ones(300), np.arange(300, dtype=np.uint64))
    sgd.learn(entries, rows, (sgd.LOGIT, np.inf, np.array([0.5]), np.ones(4), np.uint64(0)), state, forecasts)
    whole, point, points = np.column_stack([x, np.eye(3)[codes]]), np.zeros(5), []
    for time, (row, outcome) in enumerate(zip(whole, y, strict=True), 1):
        if points:
            assert forecasts[0, time - 1] == pytest.approx(
                row @ np.average(points, 0, np.sqrt(np.arange(1, time))), abs=1e-6
            )
        counts, mean = (whole[:time] != 0).sum(0), 1 / (1 + np.exp(-row @ point))
        eases = row * counts / (1 + counts) ** 0.75 / np.maximum((whole[:time] ** 2).sum(0), 1e-300)
        points.append(point := point + eases * 0.5 * (outcome - mean) / (1 + 0.5 * mean * (1 - mean) * (eases @ row)))


@pytest.mark.parametrize(("outcome", "family"), [("y", "gaussian"), ("event", "binomial"), ("count", "poisson")])
def test_online_is_near_the_exact_fit(outcome, family):
    frame, formula = make_frame(100_000), f"{outcome} ~ I(1000 * x + 1e6) + z + I(z + x / 3 + w / 3) + g * h"
    fit, exact = sy.fit(sy.Online(formula, family=family), frame), sy.fit(formula, frame, family=family)
    assert np.abs((numbers(fit) - numbers(exact)) / numbers(exact, "std_error")).max() < 1.5
    assert 0.8 < np.median(numbers(fit, "std_error") / numbers(exact, "std_error")) < 1.4
    assert fit.statistics["progressive_error"] == pytest.approx(exact.deviance / 100_000, rel=0.02)


@pytest.mark.parametrize("formula", ["event ~ x + g", "event ~ x + text(note) + hash(site)"])
def test_updates_are_one_long_pass(formula, tmp_path):
    frame, model = make_frame(20_000), sy.Online(formula, family="binomial", half_life=3000)
    frame = frame.with_columns(
        note=pl.when(pl.int_range(pl.len()) > 15_000).then(pl.col("note") + " later").otherwise("note")
    )
    fit = saved_again(sy.fit(model, frame[:7000]), tmp_path).update(frame[7000:9001]).update(frame[9001:])
    assert_same_table(fit, expected := sy.fit(model, frame))
    np.testing.assert_allclose(fit.progress()["error"], expected.progress()["error"])
    assert fit.plot().axes and repr(fit) == repr(expected)


def test_forgetting_follows_a_drift():
    frame = make_frame(60_000).with_columns(y=pl.col("y") + 2 * pl.col("x") * (pl.int_range(pl.len()) > 45_000))
    forgetful, plain = (sy.fit(sy.Online("y ~ x", half_life=life), frame) for life in (100, None))
    assert by_term(forgetful)["x"] == pytest.approx(2.4, abs=0.3) and by_term(plain)["x"] < 1.5
    assert forgetful.statistics["progressive_error"] < 0.7 * plain.statistics["progressive_error"]


def test_rows_in_order_are_noticed():
    frame = make_frame(20_000)
    with pytest.raises(sy.SteelyardError, match="in order of 'y'"):
        sy.fit(sy.Online("y ~ x"), frame.sort("y"))
    for column in ("x", "g"):
        fit = sy.fit(sy.Online("y ~ x + g"), frame.sort(column))
        assert fit.table()["std_error"].null_count() == 5 and "not in random order" in fit.notes[-1]


@pytest.mark.parametrize("labels", [pl.col("y"), pl.col("y").replace_strict({0: "fine", 1: "fraud"})])
def test_sampled_negatives_give_the_full_fit(labels, tmp_path):
    frame = tables.binary(np.random.default_rng(0), 200_000, intercept=-5, count=3)
    frame.with_columns(labels).write_parquet(tmp_path / "a.parquet")
    with counting_reads() as reads:
        fit = sy.fit("y ~ .", tmp_path / "a.parquet", family="binomial", link="probit", negatives=0.1)
    full = sy.fit("y ~ .", frame, family="binomial", link="probit")
    assert fit.rows_used == pytest.approx(20_000 + 0.9 * frame["y"].sum(), rel=0.03) and len(reads) < 9
    assert fit.rows_used + fit.rows_dropped["are negatives that were not drawn"] == 200_000
    assert np.abs((numbers(fit) - numbers(full)) / numbers(full, "std_error")).max() < 1
    assert fit.predict(frame)["prediction"].mean() == pytest.approx(frame["y"].mean(), rel=0.03)
    assert fit.deviance == pytest.approx(full.deviance, rel=0.01)
    model = sy.Lasso("y ~ .", family="binomial", steps=5, folds=3, frequencies=False)
    assert sy.fit(model, frame, negatives=0.1).statistics["cv_error"] == pytest.approx(
        full.deviance / 200_000, rel=0.01
    )


def test_from_the_command_line(frame, tmp_path):
    def run(*arguments):
        return json.loads(
            subprocess.check_output([sys.executable, "-m", "steelyard", *arguments, "--json"], cwd=tmp_path)
        )

    frame.write_csv(tmp_path / "a.csv")
    run("fit", "y ~ x + h", "a.csv", "--model=online", "--rates=1", "--rates=2", "--half-life=500", "--save=a.sy")
    found = run("update", "a.sy", "a.csv", "--where=x > 0", "--save=a.sy", "--plot=a.png")
    expected = sy.fit(sy.Online("y ~ x + h", rates=[1, 2], half_life=500), frame).update(frame, where="x > 0")
    assert [row["estimate"] for row in found["table"]] == pytest.approx(numbers(expected)) and found["progress"]
    assert sy.load(tmp_path / "a.sy").rows_used == expected.rows_used
