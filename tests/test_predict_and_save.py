import json
import zipfile

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import steelyard as sy
from steelyard.report import numbers
from tests.brute import Dense
from tests.support import ROOT, make_frame


@pytest.fixture(scope="module")
def fit(frame):
    return sy.fit("count ~ x + g + C(k)", frame, family="poisson", exposure="z")


def test_exposure_is_applied_without_being_passed_again(fit, frame):
    predicted = fit.predict(frame)["prediction"]
    assert predicted.sum() == pytest.approx(frame["count"].sum())
    np.testing.assert_allclose(fit.predict(frame.with_columns(pl.col("z") * 3))["prediction"], predicted * 3)
    assert fit.predict(frame.head(1).with_columns(z=0), interval="prediction").row(0) == (0, 0, 0)
    with pytest.raises(sy.SteelyardError, match="no column 'z'"):
        fit.predict(frame.drop("z"))


def test_one_row_for_each_row_with_null_for_gaps(fit):
    new = pl.DataFrame(
        {"x": [0, None, np.inf, 0, 0], "g": ["a", "a", "a", None, "b"], "k": 1, "z": 1, "id": range(5)}, strict=False
    )
    result = fit.predict(new, interval="mean", keep="id")
    assert result.columns == ["id", "prediction", "lower", "upper"]
    assert result["upper"].is_null().to_list() == [False, True, True, True, False]
    assert fit.predict(new.head(0), interval="prediction").shape == (0, 3)


def test_an_unseen_level_is_never_the_reference(fit, frame):
    new = frame.head(3).with_columns(g=pl.Series(["a", "Zed", "b"]))
    with pytest.raises(sy.SteelyardError, match="'g' has 'Zed'"):
        fit.predict(new)
    assert fit.predict(new, unseen="null")["prediction"].is_null().to_list() == [False, True, False]
    with pytest.raises(sy.SteelyardError, match=r"'C\(k\)' has '1\.5'"):
        fit.predict(frame.with_columns(k=1.5))


def test_levels_and_cells_without_training_rows_are_unseen(frame):
    gaps = frame.with_columns(y=pl.when((pl.col("g") != "d") & ((pl.col("g") != "b") | (pl.col("h") != "v"))).then("y"))
    fit = sy.fit("y ~ g * h", gaps)
    assert "No rows, and so no coefficient, for g[T.b]:h[T.v]." in fit.notes
    assert fit.predict(frame, unseen="null")["prediction"].is_null().equals(gaps["y"].is_null())
    with pytest.raises(sy.SteelyardError, match="'g:h' has 'b:v'"):
        fit.predict(frame.filter(g="b"))


@pytest.mark.parametrize("trained", [pl.Int8, pl.UInt64, pl.Float64, pl.String])
@pytest.mark.parametrize("given_as", [pl.Int32, pl.UInt64, pl.Float32, pl.String])
def test_levels_match_across_types(frame, trained, given_as):
    fit = sy.fit("y ~ C(k)", frame.cast({"k": trained}))
    np.testing.assert_allclose(fit.predict(frame.cast({"k": given_as}))["prediction"], Dense("y ~ C(k)", frame).fit.mu)


def test_streaming_to_a_file_keeps_the_order(fit, tmp_path):
    new = make_frame(200_000, seed=1)
    new.write_parquet(tmp_path / "new.parquet", row_group_size=7000)
    written = fit.predict(tmp_path / "new.parquet", output=tmp_path / "out.parquet", interval="mean", keep=["x"])
    assert pl.read_parquet(written)["x"].equals(new["x"])
    np.testing.assert_allclose(pl.read_parquet(written).drop("x"), fit.predict(new, interval="mean"), rtol=1e-8)


def test_a_late_error_leaves_the_old_output_alone(fit, tmp_path):
    (tmp_path / "out.csv").write_text("precious")
    new = pl.concat([make_frame(200_000), make_frame(1).with_columns(g=pl.lit("new"))])
    with pytest.raises(sy.SteelyardError, match="never saw"):
        fit.predict(new, output=tmp_path / "out.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_inputs_are_never_overwritten(frame, tmp_path):
    path = tmp_path / "data.parquet"
    frame.write_parquet(path)
    (tmp_path / "link.parquet").symlink_to(path)
    fit = sy.fit("y ~ x", path)
    for action in (
        lambda: fit.save(path),
        lambda: fit.predict(frame, output=path),
        lambda: sy.fit("y ~ x", frame).predict(path, output=tmp_path / "link.parquet"),
        lambda: sy.scan(path, where="x > 0").write(path),
    ):
        with pytest.raises(sy.SteelyardError, match="one of the inputs"):
            action()
    assert pl.read_parquet(path).equals(frame)


def test_text_is_not_a_spreadsheet_formula(frame, tmp_path):
    new = pl.DataFrame({"x": 0, "=id": ["=1+1", "-5", "@a", "plain"]})
    written = pl.read_csv(sy.fit("y ~ x", frame).predict(new, keep="=id", output=tmp_path / "out.csv"))
    assert written["'=id"].to_list() == ["'=1+1", "-5", "'@a", "plain"]


def test_text_stays_text_in_a_terminal_and_a_notebook(frame):
    fit = sy.fit("y ~ g", frame.with_columns(pl.col("g").replace({"b": "b<script>", "c": "c\x1b[2J"})))
    assert "\x1b" not in repr(fit) and "g[T.b<script>]" in repr(fit)
    assert "<script>" not in fit._repr_html_() and "&lt;script&gt;" in fit._repr_html_()


def test_a_huge_bound_is_printed_to_few_digits():
    assert numbers.to_match(2.69362167e46, 2.71) == "2.694e+46"
    assert numbers.to_match(1.018923, 0.00241) == "1.01892"


def tweedie(rng, mean):
    return rng.gamma(rng.poisson(np.sqrt(mean)), np.sqrt(mean))


@pytest.mark.parametrize(
    ("family", "scale", "draw"),
    [
        ("gaussian", 1, lambda rng, mean: rng.normal(np.log(mean), 2)),
        ("gamma", 1, lambda rng, mean: rng.gamma(3, mean / 3)),
        ("poisson", 3000, lambda rng, mean: rng.poisson(mean)),
        ("poisson", 3000, lambda rng, mean: rng.poisson(rng.gamma(mean / 4, 4))),
        ("negative_binomial", 3000, lambda rng, mean: rng.poisson(rng.gamma(3, mean / 3))),
        ("tweedie", 300, tweedie),
    ],
)
def test_prediction_intervals_cover(family, scale, draw):
    rng = np.random.default_rng(0)
    x = rng.normal(size=40_000)
    data = pl.DataFrame({"x": x, "y": draw(rng, scale * np.exp(0.4 * x))})
    bounds = sy.fit("y ~ x", data.head(20_000), family=family).predict(data.tail(20_000), interval="prediction")
    y = data["y"].tail(20_000)
    assert [(y < bounds["lower"]).mean(), (y > bounds["upper"]).mean()] == pytest.approx([0.025, 0.025], abs=0.005)


def test_a_thin_level_gets_a_wide_interval():
    frame = make_frame(20_000).with_columns(g=pl.when(pl.int_range(pl.len()) < 3).then(pl.lit("rare")).otherwise("g"))
    auto, robust = (sy.fit("y ~ x + g", frame, inference=kind) for kind in ("auto", "robust"))
    bounds, row = auto.predict(frame.head(5), interval="mean"), auto.table().row(-1, named=True)
    assert bounds["upper"][0] - bounds["lower"][0] == pytest.approx(row["upper"] - row["lower"], rel=0.01)
    np.testing.assert_allclose(bounds[3:], robust.predict(frame[3:5], interval="mean"))


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    record = json.loads(members["model.json"])
    change(record)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"model.json": json.dumps(record)}).items():
            archive.writestr(name, content)
    return path


def test_a_file_from_the_first_release_opens():
    fit = sy.load(ROOT / "tests" / "saved" / "glm-1.sy")
    data = ROOT / "tests" / "reference" / "data.csv"
    fresh = sy.fit(
        "count ~ bs(x, df=4) + poly(z, 2) + scale(y) * g", data, family="negative_binomial", exposure="years"
    )
    assert fit.table()["term"].equals(fresh.table()["term"]) and fit.statistics == pytest.approx(fresh.statistics)
    np.testing.assert_allclose(fit.table()[:, 1:6], fresh.table()[:, 1:6], rtol=1e-6)
    np.testing.assert_allclose(fit.predict(data, interval="mean"), fresh.predict(data, interval="mean"), rtol=1e-6)


def test_files_that_are_not_models(fit, tmp_path):
    path = tmp_path / "fit.sy"
    with pytest.raises(sy.SteelyardError, match="no file"):
        sy.load(path)
    fit.save(path)
    with pytest.raises(sy.SteelyardError, match="newer steelyard"):
        sy.load(rewritten(path, lambda record: record.update(version=99)))
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(sy.SteelyardError, match="damaged"):
        sy.load(path)


def test_loading_runs_no_code(fit, frame, tmp_path):
    fit.save(tmp_path / "fit.sy")
    code = f"open({str(tmp_path / 'made')!r}, 'w')"
    with pytest.raises(sy.SteelyardError):
        sy.load(
            rewritten(tmp_path / "fit.sy", lambda r: r["predictor"]["roles"]["exposure"].update(text=code))
        ).predict(frame)
    assert not (tmp_path / "made").exists()


@settings(max_examples=300)
@given(st.data(), st.sampled_from([None, -1, 99, "x", [], {}, [99], 1.5]))
def test_an_edited_record_loads_or_is_refused(fit, frame, tmp_path, data, junk):
    def spoil(node):
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 5)):
            spoil(node[key])
        else:
            node[key] = junk

    fit.save(tmp_path / "fit.sy")
    try:
        assert sy.load(rewritten(tmp_path / "fit.sy", spoil)).predict(frame.head(9), interval="mean").height == 9
    except sy.SteelyardError as error:
        assert str(error)


@pytest.mark.parametrize(
    ("name", "prediction"),
    [
        ("smooth", -0.9702075238892679),
        ("loess", -0.23914527993167306),
        ("multinomial", 0.3351526321893152),
        ("bayes", 0.2043256799730489),
        ("online", -0.7830359736620296),
        ("squares", -0.8409660157565791),
        ("boosting", -0.146914000689077),
        ("leaves", -0.023115541953159763),
        ("tree", 0.3520408132322604),
        ("chosen", -0.9020793547096928),
    ],
)
def test_other_kinds_of_file_predict_what_they_did_when_saved(name, prediction):
    fit, data = (
        sy.load(ROOT / "tests" / "saved" / f"{name}-1.sy"),
        pl.read_csv(ROOT / "tests" / "reference" / "data.csv"),
    )
    data = data.with_columns(note=pl.format("site {} is {}", "site", "g"))
    assert fit.predict(data[:1]).row(0)[-1] == pytest.approx(prediction, abs=1e-5) and fit.plot().axes
    assert name not in ("online", "squares") or fit.update(data).rows_used == 800
    assert name != "chosen" or fit.explain().reasons(data[0])["effect"].sum() == pytest.approx(prediction)
