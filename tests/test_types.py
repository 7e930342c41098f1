"""Categories, times and ids mean the same whichever way they arrive."""

from datetime import date, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

import steelyard as sy
from tests.support import FLIGHTS, assert_same_table

GRADES = ["low", "mid", "high"]


@pytest.fixture
def graded(frame):
    return frame.with_columns(grade=pl.col("k").replace_strict([1, 2, 3], GRADES, return_dtype=pl.Enum(GRADES)))


def test_a_pandas_category_of_numbers_is_a_factor(frame):
    data = frame.to_pandas().assign(v=lambda d: pd.Categorical(d["k"], categories=[3, 2, 1]))
    fit = sy.fit("y ~ v", data)
    assert fit.table()["term"].to_list() == ["Intercept", "v[T.2]", "v[T.1]"] and not fit.notes
    assert fit.predict({"v": [1.0, 3.0]}).equals(fit.predict({"v": ["1", "3"]}))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.parquet", pl.DataFrame.write_parquet),
        ("a.arrow", pl.DataFrame.write_ipc),
        ("b.parquet", lambda frame, path: frame.to_pandas().to_parquet(path)),
        (
            "c.parquet",
            lambda frame, path: frame.to_pandas().astype({"grade": pd.CategoricalDtype(GRADES)}).to_parquet(path),
        ),
    ],
)
def test_declared_order_survives_a_file(graded, tmp_path, name, write):
    write(graded, tmp_path / name)
    assert_same_table(sy.fit("y ~ grade", tmp_path / name), sy.fit("y ~ grade", graded))
    assert sy.fit("y ~ x", tmp_path / name, where="grade >= 'mid'").rows_used == (graded["k"] >= 2).sum()


def test_declared_order_is_saved_with_the_model(graded, tmp_path):
    sy.fit("y ~ (grade > 'low')", graded).save(tmp_path / "fit.sy")
    low, middle, high = sy.load(tmp_path / "fit.sy").predict({"grade": GRADES})["prediction"]
    assert low != middle == high
    with pytest.raises(sy.SteelyardError, match="declared categories"):
        sy.fit("y ~ x", graded, where="grade > 'top'")


def test_prediction_uses_the_training_time_zone(tmp_path):
    utc = pl.read_parquet(FLIGHTS).select("dep_delay", "time_hour").gather_every(50)
    local = utc.with_columns(pl.col("time_hour").dt.convert_time_zone("America/New_York"))
    fit = sy.fit("dep_delay ~ hour(time_hour)", local)
    for same in (
        utc,
        sy.scan(local).write(tmp_path / "a.csv"),
        local.with_columns(pl.col("time_hour").dt.replace_time_zone(None)),
    ):
        assert fit.predict(same).equals(fit.predict(local))


def test_dates_stay_dates_in_prediction(frame):
    dated = frame.with_columns(d=pl.datetime(2024, 3, pl.col("k")))
    for formula in ("y ~ d", "y ~ C(d)"):
        fit = sy.fit(formula, dated)
        assert (
            len({fit.predict({"d": [d]}).item() for d in ("2024-03-02", date(2024, 3, 2), datetime(2024, 3, 2))}) == 1
        )
        with pytest.raises(sy.SteelyardError, match="held a time"):
            fit.predict({"d": [20240302]})
    with pytest.raises(sy.SteelyardError, match="held a number"):
        sy.fit("y ~ x", frame).predict({"x": [date(2024, 3, 2)]})


@pytest.mark.parametrize(
    "labels", [["1.1", "1.10", "x"], ["None", "1", "3+"], ["NA", "NA", "US"], ["TRUE", "FALSE", "?"]]
)
def test_a_prediction_does_not_depend_on_the_other_rows_of_a_csv(frame, tmp_path, labels):
    data = frame.with_columns(v=pl.col("k").replace_strict([1, 2, 3], labels))
    new = pl.DataFrame({"v": labels[:2], "other": 0})
    new.write_csv(tmp_path / "new.csv")
    fit = sy.fit("y ~ C(v)", data)
    assert fit.predict(tmp_path / "new.csv").equals(fit.predict(new))


@pytest.mark.parametrize(
    "labels",
    [["3.1", "3.10", "3.9"], ["1E3", "1000", "5"], [f"10000000000000000{n}.0" for n in "123"], ["0.5", "1", "2.5"]],
)
def test_labels_in_a_csv_never_merge(frame, tmp_path, labels):
    frame.with_columns(v=pl.col("k").replace_strict([1, 2, 3], labels)).write_csv(tmp_path / "a.csv")
    assert sy.fit("y ~ C(v)", tmp_path / "a.csv").deviance == pytest.approx(sy.fit("y ~ C(k)", frame).deviance)
    assert "3 clusters" in sy.fit("y ~ x", tmp_path / "a.csv", cluster="v").inference


@pytest.mark.parametrize("condition", ["id == {}", "id in [{}]", "not id != {}", "{} <= id <= {}"])
def test_where_tells_long_ids_apart(condition):
    ids = [str(10**19 + n) for n in range(5)]
    assert sy.scan({"id": ids}, where=condition.replace("{}", ids[1])).collect()["id"].to_list() == [ids[1]]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_a_saved_pandas_index_is_not_a_predictor(frame, tmp_path, name):
    data = frame.select("y", "x").to_pandas().sample(200, random_state=0)
    (data.to_csv if name == "a.csv" else data.to_parquet)(tmp_path / name)
    assert_same_table(sy.fit("y ~ .", tmp_path / name), sy.fit("y ~ x", data))
    assert sy.scan(tmp_path / name).collect().shape == (200, 3)


def test_dicts_of_columns():
    x = pd.Series(np.arange(9.0))
    assert sy.fit("y ~ x", {"x": x, "y": (2 * x)[::-1]}).table()["estimate"][1] == pytest.approx(2)
    assert sy.scan({"x": [0, 0.5], "g": ["a", np.nan]}).collect().rows() == [(0, "a"), (0.5, None)]


def test_a_spreadsheet_error_does_not_make_a_factor(frame):
    data = frame.with_columns(v=pl.when(pl.col("x") > 2).then(pl.lit("#DIV/0!")).otherwise(pl.col("site").cast(str)))
    with pytest.raises(sy.SteelyardError, match=r"'#DIV/0!' is not a plain number.*number\(v\)"):
        sy.fit("y ~ v", data)
    assert sy.fit("y ~ number(v)", data).deviance == pytest.approx(sy.fit("y ~ site", frame, where="x <= 2").deviance)


def test_a_date_error_is_one_plain_message():
    with pytest.raises(sy.SteelyardError, match=r"'03/10/2024' as a date.*day and month\.$"):
        sy.scan(FLIGHTS, where="time_hour > '03/10/2024'").collect()
