"""Completion, robust factorisation and Divide-Factor-Combine."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import steelyard as sy
from simulations import calibration
from simulations.dividing import error, model, simulate
from steelyard.contracts.plan import run_here
from steelyard.contracts.workspace import Workspace
from steelyard.models.matrices import dividing, entries
from steelyard.models.matrices.reading import Reader
from tests.support import Twice

IDS = {"row": "i", "column": "j"}
SMALL, TRUTH = simulate(30, 0.6, 0, rank=2, noise=0.3)
EVERY = pl.DataFrame(dict(zip("ij", np.divmod(np.arange(900), 30), strict=True)))


def whole(fit):
    return fit.predict(EVERY)["prediction"].to_numpy().reshape(30, 30)


def soft_impute(frame, penalty, threshold=np.inf):
    """Plain proximal steps on the dense matrix."""
    rows, columns, values = (one.to_numpy() for one in frame)
    found = np.zeros((30, 30))
    for _ in range(1500):
        found[rows, columns] += np.clip(values - found[rows, columns], -threshold, threshold)
        left, sizes, right = np.linalg.svd(found)
        found = left * np.maximum(sizes - penalty, 0) @ right
    return found


@pytest.mark.parametrize("options", [{"solver": "als"}, {"solver": "nuclear"}, {"robust": True, "threshold": 0.4}])
def test_it_reaches_the_convex_optimum(options):
    fit = sy.fit(sy.Completion("value", **IDS, rank=14, penalty=2, biases=False, tolerance=1e-9, **options), SMALL)
    np.testing.assert_allclose(whole(fit), soft_impute(SMALL, 2, options.get("threshold", np.inf)), atol=4e-3)


@pytest.mark.parametrize("solver", ["als", "nuclear"])
def test_biases_are_shrunk_and_the_factors_give_the_predictions(solver):
    data = SMALL.with_columns(pl.col("value") + 1e9 + pl.col("i") % 3 - pl.col("j") % 2)
    fit = sy.fit(sy.Completion("value", **IDS, rank=2, penalty=1, solver=solver, tolerance=1e-8), data)
    (rows, columns), known = (fit.factors(side).to_numpy() for side in ("i", "column")), fit.statistics
    expected = known["mean"] + rows[:, 2:3] + columns[:, 2] + rows[:, 3:] @ columns[:, 3:].T
    np.testing.assert_allclose(whole(fit), expected, 0, 1e-5)
    residuals = data["value"].to_numpy() - expected[data["i"], data["j"]]
    shrinkage = np.mean(residuals**2) / known["row_bias_sd"] ** 2
    np.testing.assert_allclose(np.bincount(data["i"], residuals), shrinkage * rows[:, 2], atol=0.02)
    assert known["mean"] == pytest.approx(data["value"].mean(), abs=1e-5) and rows[:, 1].sum() == data.height


@pytest.mark.parametrize(("solver", "rank"), [("als", 3), ("nuclear", 3), ("als", 17)])
def test_the_rank_is_found_and_the_error_is_near_the_least(solver, rank):
    data, truth = simulate(300, 0.4, 0, rank=rank)
    fit = sy.fit(model(0, None, solver), data)
    assert fit.rank == rank and error(fit, truth) < 1.2 * 0.1 * np.sqrt(2 * 300 * rank / data.height)
    assert fit.tuning().filter("chosen")["rank"].to_list() == [rank] and fit.plot().axes and fit.plot("spectrum").axes


def test_noise_gets_no_factors():
    data = simulate(200, 0.3, 0)[0].with_columns(value=np.random.default_rng(1).normal(size=12_000))
    fit = sy.fit(sy.Completion("value", **IDS), data)
    assert fit.predict(data)["prediction"].std() < 0.1 and fit.statistics["held_out_rmse"] > 0.95


def test_outliers_of_any_size_are_set_aside_and_listed():
    data, truth = simulate(120, 0.9, 0, rank=3)
    rng = np.random.default_rng(1)
    wild = rng.random(data.height) < 0.1
    data = data.with_columns(pl.col("value") + wild * rng.choice([-3, 5, 1e3], data.height))
    for divide in ({}, {"divide": "proj-ens", "blocks": 2}):
        fit = sy.fit(sy.Completion("value", **IDS, robust=True, **divide), data)
        assert error(fit, truth) < 0.05 and fit.rank == 3
        found, expected = set(fit.outliers(data)["i", "j"].rows()), set(data.filter(wild)["i", "j"].rows())
        assert expected <= found and len(found - expected) < 10


@pytest.mark.parametrize(("outlier", "offset"), [(99, 0), (1e6, 0), (-1e200, 1e4)])
def test_one_outlier_or_a_large_offset_hides_nothing(outlier, offset):
    clean = simulate(120, 0.5, 0, rank=3)[0].with_columns(pl.col("value") + offset)
    data = clean.with_columns(clean["value"].clone().scatter(777, outlier))
    for fit in (
        sy.fit(sy.Completion("value", **IDS, robust=True), data[500:]),
        sy.fit(model(0, None, "als"), clean[500:]),
    ):
        assert sy.evaluate(fit, clean[:500], score="rmse").table()["estimate"][0] < 0.125
    if outlier == 1e6:
        assert "give robust=True" in repr(sy.fit(sy.Completion("value", **IDS), data))


def test_combining_is_the_papers_formulas():
    rng = np.random.default_rng(0)
    places, common = np.array_split(rng.permutation(21), 3), rng.normal(size=(12, 2))
    pairs = [(common + 0.1 * rng.normal(size=(12, 2)), rng.normal(size=(7, 2))) for _ in places]
    each, c = [left @ right.T for left, right in pairs], np.zeros((12, 21))
    c[:, np.concatenate(places)] = np.hstack(each)
    rows, sample = np.arange(5), (rng.normal(size=(5, 2)), rng.normal(size=(21, 2)))

    def top(matrix):
        left, sizes, right = np.linalg.svd(matrix, full_matrices=False)
        return left[:, :2] * sizes[:2] @ right[:2]

    projected = [own @ np.linalg.pinv(own, 1e-10) @ c for own in each]
    nystroem = [own @ np.linalg.pinv(own[rows], 1e-10) @ sample[0] @ sample[1].T for own in each]
    expected = {"partition": c, "proj": projected[0], "proj-ens": top(np.mean(projected, 0)), "rp": top(c)}
    expected |= {"rp-ens": top(c), "nys": nystroem[0], "nys-ens": np.mean(nystroem, 0)}
    for method in dividing.METHODS:
        left, right = dividing.Blocks(pairs, places).combined(
            method, np.uint64(0), (rows, sample) if "nys" in method else None
        )
        np.testing.assert_allclose(left @ right.T, expected[method], atol=1e-6)


@pytest.mark.parametrize("method", dividing.METHODS)
@pytest.mark.parametrize("shorter", ["i < 150", "j < 150"])
def test_every_way_to_divide_either_side(method, shorter):
    data = simulate(240, 0.6, 0, rank=2)[0].with_columns(pl.col("value") + pl.col("i") % 2)
    options = {"divide": method, "blocks": 3, "rank": 4, "penalty": 0.5}
    fit = sy.fit(sy.Completion("value", **IDS, **options), data[3000:], where=shorter)
    assert sy.evaluate(fit, data[:3000], where=shorter, score="rmse").table()["estimate"][0] < 0.135


def test_bands_on_disk_and_on_workers_change_nothing(monkeypatch, scratch):
    data, plain = simulate(150, 0.5, 0, rank=2)[0], sy.Completion("value", **IDS, rank=2, penalty=0.1)
    expected = sy.fit(plain, data).predict(data)["prediction"]
    monkeypatch.setattr(entries, "_LEAST_BAND", 2000)
    monkeypatch.setattr(entries, "_WORTH_SENDING", 0)
    for options in ({"memory_limit": "1MB"}, {"executor": Twice()}):
        np.testing.assert_allclose(
            sy.fit(plain, data.reverse(), **options).predict(data)["prediction"], expected, atol=1e-3
        )
    assert not list(scratch.iterdir())


@given(
    st.lists(st.tuples(st.sampled_from("abcdefg"), st.integers(-2, 3), st.integers(1, 9)), min_size=1, max_size=60),
    st.sampled_from(["mean", "sum", "last"]),
)
def test_both_sides_hold_the_merged_entries(monkeypatch, rows, rule):
    monkeypatch.setattr(entries, "_LEAST_BAND", 20)
    frame = pl.DataFrame(rows, ["i", "j", "value"], orient="row")
    recipe, workspace = sy.Completion("value", **IDS).recipe(source := sy.scan(frame), {}), Workspace()
    reader = Reader(source.open(frame.columns, workspace), recipe.outcome, recipe.ids, False, True, rule)
    read = run_here(reader.read(workspace, np.uint64(1)))
    expected = {(i, j): value for i, j, value in getattr(frame.group_by("i", "j"), rule)().rows()}
    for side, own in enumerate(read.entries.sides):
        slots, ids, bits = np.hstack([band.transposed() for band in own.bands])
        pairs = zip(
            *[
                np.array(one.labels, object)[at]
                for one, at in zip(read.ids, (ids, slots // 3)[:: 1 - 2 * side], strict=True)
            ],
            strict=True,
        )
        values = read.shift + read.scale * bits.view(np.float32)
        assert dict(zip(pairs, values, strict=True)) == pytest.approx(expected, 1e-5) and len(values) == len(expected)


def test_repeats_are_noted_or_refused_and_gaps_are_counted():
    data = pl.concat(
        [SMALL, SMALL[:3], SMALL[:2].with_columns(value=np.nan), SMALL[:1].with_columns(i=pl.lit(None, pl.Int64))]
    )
    fit = sy.fit(sy.Completion("value", **IDS), data)
    assert "3 rows repeated" in repr(fit) and fit.rows_dropped == {"lack value": 2, "lack i": 1}
    with pytest.raises(sy.SteelyardError, match=f"several rows for i '{SMALL[0, 0]}' and j '{SMALL[0, 1]}'"):
        sy.fit(sy.Completion("value", **IDS, duplicates="error"), pl.concat([SMALL, SMALL[:1]]))


def test_cold_rows_fall_back_to_the_biases_and_are_scored_apart():
    data = SMALL.with_columns(pl.col("value") + pl.col("j") % 3 + pl.col("i") % 2)
    fit = sy.fit(sy.Completion("value", **IDS), data, where="i > 2")
    found = fit.predict({"i": [0, 5, 99, 5, None], "j": [4, 99, 99, 4, 4]})
    biases = [fit.factors("j")["bias"][4], fit.factors("i")["bias"][2], 0]
    np.testing.assert_allclose(found["prediction"][:3], np.add(biases, fit.statistics["mean"]), atol=1e-6)
    assert found["cold"][:4].to_list() == ["row", "column", "both", None] and found["prediction"][4] is None
    scores, errors = (
        dict(sy.evaluate(fit, data).table()["term", "estimate"].rows()),
        data["value"] - fit.predict(data)["prediction"],
    )
    for term, own in (
        ("rmse", errors),
        ("rmse, warm", errors.filter(data["i"] > 2)),
        ("rmse, cold", errors.filter(data["i"] <= 2)),
    ):
        assert scores[term] == pytest.approx(np.sqrt((own**2).mean()))


def test_ids_of_any_type_are_matched_or_refused(tmp_path):
    def fitted(ids):
        return sy.fit(sy.Completion("value", **IDS, rank=2, penalty=1, tolerance=1e-9), SMALL.with_columns(i=ids))

    padded, text = pl.col("i").cast(pl.String).str.zfill(3), pl.col("i").cast(pl.String)
    days, expected = pl.lit(date(2020, 1, 1)) + pl.duration(days="i"), whole(fitted(padded))
    SMALL.with_columns(i=padded).write_csv(tmp_path / "a.csv")
    for trained, given_ in (
        (pl.col("i"), padded),
        (padded, pl.col("i") * 1.0),
        (days, days.cast(pl.String)),
        (pl.col("i"), pl.col("i").cast(pl.UInt8)),
    ):
        found = fitted(trained).predict(EVERY.with_columns(i=given_))
        np.testing.assert_allclose(found["prediction"], expected.ravel(), atol=1e-5)
        assert found["cold"].is_null().all()
    assert sy.fit(sy.Completion("value", **IDS), tmp_path / "a.csv").factors("i")["i"][1] == "001"
    EVERY.write_csv(tmp_path / "stripped.csv")
    np.testing.assert_array_equal(fitted(padded).predict(tmp_path / "stripped.csv")["prediction"], expected.ravel())
    for ids in (text.cast(pl.Binary), days, (pl.col("i") + 10**18).cast(pl.Datetime("ns", "Asia/Tokyo"))):
        fit, new = fitted(ids), EVERY.with_columns(i=ids)
        assert fit.predict(new)["cold"].is_null().all()
        assert new["i"].dtype == pl.Binary or fit.factors("row")["i"].equals(new["i"].unique().sort())
    for trained, given_, message in (
        ("u" + text, pl.col("i"), "held text.*'u0'.*now holds numbers"),
        (pl.col("i") + 2**60, pl.col("i") + 2.0**60, "cannot keep ids this long apart"),
        (pl.col("i"), "u" + text, "now holds text such as 'u0'"),
        (text.replace("1", "07"), pl.col("i"), "several of its ids are the number 7"),
    ):
        with pytest.raises(sy.SteelyardError, match=message):
            fitted(trained).predict(EVERY.with_columns(i=given_))


@pytest.mark.parametrize("options", [{}, {"robust": True}, {"solver": "nuclear"}])
@pytest.mark.parametrize(
    "data", [SMALL[:1], SMALL.with_columns(value=4.0), SMALL.with_columns(value=0.0), SMALL.with_columns(j=0)]
)
def test_degenerate_matrices(data, options):
    found = sy.fit(sy.Completion("value", **IDS, **options), data).predict(data)["prediction"]
    assert found.is_finite().all() and (data["value"].std() != 0 or np.allclose(found, data["value"], atol=0.01))


def test_intervals_cover_where_entries_are_few_and_where_they_are_many():
    hits, counts, new = calibration.covered(calibration.skewed, {"rank": 4}, 0)
    for own in (counts > 30, (counts <= 10) & (new == 0), new == 1):
        assert 0.91 < hits[own].mean() < 0.99
    with pytest.raises(sy.SteelyardError, match="too few for a 99% interval"):
        sy.fit(sy.Completion("value", **IDS), SMALL).predict(SMALL, interval="prediction", confidence=0.99)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"row": None}, "needs row= and column="),
        ({"row": "j"}, "different columns"),
        ({"rank": 1000}, "rank must be"),
        ({"penalty": 0}, "above zero"),
        ({"robust": True, "solver": "als"}, "needs solver='nuclear'"),
        ({"divide": "proj_ens"}, "Did you mean 'proj-ens'"),
        ({"divide": "proj", "blocks": 50}, "too small for 50 blocks"),
        ({"blocks": 3}, "goes with divide="),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(sy.SteelyardError, match=message):
        sy.fit(sy.Completion("value", **IDS | options), SMALL)
