import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import steelyard as sy
from benchmarks import relaxation
from steelyard.models.denoising.complexity import complexity
from steelyard.models.denoising.signals import FAMILIES, Signal
from steelyard.solvers import projections

EVERY_SET = [(family, size, onto) for family, size in relaxation.CASES for onto in FAMILIES[family]]


def copies(rows, signal=None, seed=0):
    signal = Signal("cut", 8).member if signal is None else signal
    return pl.DataFrame(signal.ravel() + np.random.default_rng(seed).normal(size=(rows, signal.size)), orient="row")


@pytest.mark.parametrize(
    "case", json.loads(relaxation.REFERENCE.read_text()), ids=lambda case: f"{case['family']}-{case['onto']}"
)
def test_projections_are_cvxpys(case):
    signal, (every, points) = Signal(case["family"], case["size"]), relaxation.points(case["family"], case["size"])
    np.testing.assert_allclose(signal.projection(case["onto"])(points[0]), case["nearest"], atol=1e-6)
    assert len(every) == len(signal.listed()) == signal.vertices


@given(st.sampled_from(EVERY_SET), st.integers(0, 99), st.sampled_from([1e-3, 1, 30, 1000]))
def test_a_projection_is_idempotent_and_faces_away_from_every_member(case, seed, noise):
    signal = Signal(*case[:2])
    point, project = (
        signal.member + noise * np.random.default_rng(seed).normal(size=signal.member.shape),
        signal.projection(case[2]),
    )
    found = project(point)
    np.testing.assert_allclose(project(found), found, atol=1e-6 * max(noise, 1))
    assert np.sum((point - found) * (signal.member - found)) < 1e-5 * max(noise, 1) ** 2


def test_the_cut_complexities_are_those_computed_independently():
    signal = Signal("cut", 8)
    sets = [*map(signal.projection, FAMILIES["cut"]), lambda point: projections.onto_nuclear_ball(point, 8)]
    for project, (expected, error) in zip(sets, [(13.8, 0.4), (6.7, 0.3), (4.6, 0.2), (25.9, 0.5)], strict=True):
        found = complexity(project, signal.member, 0)
        assert abs(found.value - expected) < 2 * np.hypot(error, found.error)


@pytest.mark.parametrize(("family", "size", "onto"), EVERY_SET)
def test_the_risk_stays_under_its_bound(family, size, onto):
    signal = Signal(family, size)
    known = sy.fit(sy.Denoiser(signal=family, onto=onto, noise=1), copies(3, signal.member)).statistics
    risk, error = relaxation.measured_risk(signal, onto, 3)
    assert risk - 2 * error < known["risk"] < known["risk_of_mean"]


def test_more_rows_buy_a_cheaper_set():
    fits = [sy.fit(sy.Denoiser(signal="cut", risk=1, noise=1), copies(rows)) for rows in (3, 6, 10, 20)]
    assert [fit.onto for fit in fits] == ["hull", "hull", "elliptope", "nuclear"]
    assert ["out of reach" in repr(fit) for fit in fits] == [True, False, False, False]
    assert (
        fits[2].tradeoff()["rows_needed"].to_list() == [15, 8, 5]
        and fits[2].plot("tradeoff").axes
        and fits[2].plot().axes
    )
    assert sy.fit(sy.Denoiser(signal="cut"), copies(20)).onto == "hull"
    hurried = sy.fit(sy.Denoiser(signal="cut"), copies(20, Signal("cut", 17).member), time_limit="1ms")
    assert hurried.onto != "hull" and "hull was not tried" in repr(hurried)


def test_columns_lists_and_arrays_give_one_mean(tmp_path, small_parts):
    wide = copies(50).with_columns(pl.col("column_3").shift(1))
    wide.with_row_index("id").write_parquet(tmp_path / "a.parquet", row_group_size=7)
    whole = wide[1:].to_numpy().reshape(-1, 8, 8)
    noise = np.sqrt((whole + whole.mT).var(0, ddof=1)[np.triu_indices(8, 1)].mean() / 2)
    lists = wide.select(cells=pl.concat_list(pl.all()))
    for columns, data in (
        (".-id", tmp_path / "a.parquet"),
        ("cells", lists),
        (".", {"square": wide.to_numpy().reshape(-1, 8, 8)}),
        (".", wide.select(pl.concat_arr(pl.all()))),
    ):
        fit = sy.fit(sy.Denoiser(columns, signal="cut", onto="elliptope"), data)
        np.testing.assert_allclose(fit.matrix(), Signal("cut", 8).projection("elliptope")(whole.mean(0)), atol=1e-9)
        assert fit.statistics["noise"] == pytest.approx(noise) and fit.rows_dropped == {"lack a value": 1}


@pytest.mark.parametrize(
    ("truth", "message"),
    [(np.full((8, 8), 0.5), "times as large"), (np.kron(np.eye(4), np.full((2, 2), 2)), "further from")],
)
def test_the_risk_is_withheld_for_another_signal(truth, message):
    fit = sy.fit(sy.Denoiser(signal="cut"), copies(30, truth))
    assert message in repr(fit) and "risk" not in fit.statistics


def test_a_large_hull_is_refused_before_any_row_is_read(monkeypatch):
    data = {"cells": np.zeros((2, 1600))}
    monkeypatch.setattr("steelyard.models.denoising.model.summarise", None)
    with pytest.raises(sy.SteelyardError, match=r"1e12 vertices.*nuclear or elliptope"):
        sy.fit(sy.Denoiser("cells", signal="cut", onto="hull"), data)


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({}, copies(5), "needs signal="),
        ({"onto": "l1"}, copies(5), "needs radius="),
        ({"signal": "cut", "onto": "l1"}, copies(5), "sets for a cut are"),
        ({"signal": "cut"}, copies(5)[:, 1:], "63 cells do not make a square"),
        ({"signal": "cut"}, copies(1), "Give noise="),
        ({"signal": "cut", "block": 2}, copies(5), "block= does not go"),
        ({"signal": "matching"}, copies(5)[:, :9], "cannot be 3 x 3"),
        ({"signal": "cut"}, copies(5).with_columns(column_0=pl.lit("a")), "not numbers"),
    ],
)
def test_mistakes(options, data, message):
    with pytest.raises(sy.SteelyardError, match=message):
        sy.fit(sy.Denoiser(**options), data)
