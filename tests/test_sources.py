import gzip
import json
import os
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather

import steelyard as sy
from steelyard.models.glm import search
from steelyard.sources import delimited, file_set, parquet
from tests.support import assert_same_table, by_term, make_frame

FORMULA = "y ~ x + g + C(k)"


def write_hive(frame, path):
    frame.write_parquet(path, partition_by=["g", "k"])
    for file in path.rglob("*.parquet"):
        pl.read_parquet(file, hive_partitioning=False).drop("g", "k", strict=False).write_parquet(file)
    (path / "_SUCCESS").touch()


WRITERS = {
    "a.parquet": pl.DataFrame.write_parquet,
    "small groups.PARQUET": lambda frame, path: pq.write_table(frame.to_arrow(), path, row_group_size=37),
    "a[1].csv": pl.DataFrame.write_csv,
    "a.tsv": lambda frame, path: frame.write_csv(path, separator="\t"),
    "semicolons.csv": lambda frame, path: frame.write_csv(
        path, separator=";", include_bom=True, line_terminator="\r\n"
    ),
    "padded.csv": lambda frame, path: frame.rename(lambda name: f" {name} ").write_csv(path),
    "quoted.csv": lambda frame, path: frame.write_csv(path, quote_style="always"),
    "a.csv.gz": lambda frame, path: path.write_bytes(gzip.compress(frame.write_csv().encode())),
    "a.arrow": pl.DataFrame.write_ipc,
    "a.feather": lambda frame, path: frame.to_pandas().to_feather(path),
    "a.jsonl": pl.DataFrame.write_ndjson,
    "a.jsonl.gz": lambda frame, path: path.write_bytes(gzip.compress(frame.write_ndjson().encode())),
    "hive": write_hive,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_fit(frame, tmp_path, name):
    frame = frame.with_columns(g=pl.when(pl.col("x") < 2).then("g"), y=pl.when(pl.col("x") > -2).then("y"))
    WRITERS[name](frame, tmp_path / name)
    fit, expected = sy.fit(FORMULA, tmp_path / name), sy.fit(FORMULA, frame)
    assert_same_table(fit, expected)
    assert fit.rows_dropped == expected.rows_dropped != {}


@pytest.mark.parametrize(
    "convert",
    [
        pl.DataFrame.to_pandas,
        lambda frame: frame.to_pandas().convert_dtypes().astype({"g": "category", "k": "category"}),
        pl.DataFrame.to_arrow,
        pl.DataFrame.lazy,
        lambda frame: frame.to_dict(as_series=False),
        lambda frame: frame.cast({"g": pl.Categorical}),
        lambda frame: pl.concat(frame.iter_slices(7)),
    ],
)
def test_every_frame_gives_the_same_fit(frame, convert):
    assert_same_table(sy.fit(FORMULA, convert(frame)), sy.fit(FORMULA, frame))


@pytest.mark.parametrize("ending", ["parquet", "csv", "tsv.gz", "arrow", "jsonl"])
def test_what_is_written_reads_back(tmp_path, ending):
    data = sy.simulate("poisson", rows=70_000, columns=2, factors=[3], clusters=9)
    assert sy.scan(data.write(tmp_path / f"data.{ending}")).collect().equals(data.collect())


def test_simulation_has_the_coefficients_that_it_states():
    data = sy.simulate("logistic", rows=300_000, columns=3, factors=[4], seed=5)
    table = sy.fit("y ~ .", data, family="binomial", confidence=0.999).table()
    truth = table["term"].replace_strict(data.coefficients)
    assert table.height == len(data.coefficients) and truth.is_between(table["lower"], table["upper"]).all()
    assert not data.collect().equals(sy.simulate("logistic", rows=300_000, columns=3, factors=[4], seed=6).collect())


def test_files_are_matched_by_name_and_widened(frame, tmp_path):
    frame = frame.with_columns(z=pl.col("z").round()).select("y", "x", "z", "g")
    a, b, c, d = frame.iter_slices(400)
    a.cast({"z": pl.Int8}).write_parquet(tmp_path / "1.parquet")
    b.select("g", "z", "x", "y", extra=1).cast({"g": pl.Categorical, "z": pl.Float32}).write_parquet(
        tmp_path / "2.parquet"
    )
    c.write_csv(tmp_path / "3.csv")
    d.drop("x").write_parquet(tmp_path / "4.parquet")
    d.head(0).cast(pl.String).write_parquet(tmp_path / "5.parquet")
    d.with_columns(g=pl.lit(None, pl.Float64)).write_parquet(tmp_path / "6.parquet")
    fit = sy.fit("y ~ x + z + g", str(tmp_path / "*"))
    assert_same_table(fit, sy.fit("y ~ x + z + g", frame.head(1200)))
    assert fit.rows_dropped == {"lack x": 300, "lack g": 300}


def test_a_real_conflict_names_the_file(frame, tmp_path):
    frame.write_parquet(tmp_path / "1.parquet")
    frame.with_columns(x="g").write_parquet(tmp_path / "2.parquet")
    with pytest.raises(sy.SteelyardError, match=r"'x' is String in .*2\.parquet but Float64 in .*1\.parquet"):
        sy.fit("y ~ x", tmp_path)
    frame.with_columns(x=2**60 + 1).write_parquet(tmp_path / "2.parquet")
    with pytest.raises(sy.SteelyardError, match=r"2\.parquet and fractions"):
        sy.fit("y ~ x", tmp_path)


def read_column(tmp_path, values, ending="csv"):
    path = tmp_path / f"column.{ending}"
    lines = [f'{{"v": {value}}}' for value in values] if ending == "jsonl" else ["v,w", *(f"{v},1" for v in values)]
    path.write_text("\n".join(lines) + "\n")
    return sy.scan(path).collect()["v"]


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
@pytest.mark.parametrize("rows", [30_000, 130_000])
def test_a_late_fraction_is_not_rounded(tmp_path, ending, rows):
    assert read_column(tmp_path, [*range(rows), 2.6], ending).to_list() == [*range(rows), 2.6]


@pytest.mark.parametrize(
    "ids",
    [
        [*map(str, range(130_000)), "12a"],
        ["1.50", "1.5"] * 70_000 + ["v2"],
        ["12345678901234567890", "12345678901234567891"],
        ["7"] * 70_000 + ["007"],
        ["NA", "US", "DE"],
        ["NA"] * 70_000 + ["US"],
        ["1e5", "100000", "x"],
    ],
)
def test_ids_stay_as_written(tmp_path, ids):
    assert read_column(tmp_path, ids).to_list() == ids


def test_gaps_among_numbers_are_missing(tmp_path):
    assert read_column(tmp_path, ["1", "NA", "", " 3 ", "null"]).to_list() == [1, None, None, 3, None]
    assert read_column(tmp_path, ["1.5"] * 70_000 + ["NA", "2"]).to_list() == [1.5] * 70_000 + [None, 2]
    assert read_column(tmp_path, ["TRUE", "NA", "false"]).to_list() == [True, None, False]
    assert read_column(tmp_path, ["2024-03-31", "NA"]).to_list() == [date(2024, 3, 31), None]
    assert read_column(tmp_path, ["2024-03-31 10:30:00"]).to_list() == [datetime(2024, 3, 31, 10, 30)]


@given(st.lists(st.from_regex(r"0{0,2}[1-9]\d{0,21}|[a-c]\d", fullmatch=True).filter(str.isascii), min_size=1))
def test_no_two_ids_merge(tmp_path, ids):
    assert read_column(tmp_path, ids).n_unique() == len(set(ids))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([f'"{n},5"' for n in range(20)], "'0,5' is not a plain number"),
        ([f"{n}.5" for n in range(20)] + ["unknown"], "'unknown' is not a plain number"),
        ([f"{n:02}/03/2024" for n in range(1, 21)], "holds dates as text"),
    ],
)
def test_measurements_as_text_do_not_become_factors(tmp_path, values, message):
    read_column(tmp_path, values)
    with pytest.raises(sy.SteelyardError, match=message):
        sy.fit("w ~ v", tmp_path / "column.csv")


@pytest.mark.parametrize("convert", [lambda frame: frame, pl.DataFrame.to_pandas, pl.DataFrame.to_arrow])
def test_unusable_values_are_counted_by_cause(frame, convert):
    bad = pl.DataFrame({"y": [1.0] * 5 + [None], "x": [None, np.nan, np.inf, 1, 1, None], "z": [1.0, 1, 1, 0, -1, 1]})
    fit = sy.fit("y ~ x + log(z)", convert(pl.concat([bad, frame.select("y", "x", "z")])))
    assert_same_table(fit, sy.fit("y ~ x + log(z)", frame))
    assert fit.rows_dropped == {
        "lack y": 1,
        "lack x": 2,
        "have an infinite or undefined x": 1,
        "have an infinite or undefined log(z)": 2,
    }


@pytest.mark.parametrize("dtype", [pl.Int8, pl.UInt8, pl.Float32, pl.Decimal(5, 2), pl.Decimal(5, 0), pl.Date])
def test_numbers_become_float64_before_arithmetic(frame, tmp_path, dtype):
    frame = frame.with_columns(u=pl.col("site") * 5, flag=pl.col("x") > 0)
    frame.cast({"u": dtype}).write_parquet(tmp_path / "narrow.parquet")
    formula = "y ~ u + I(u * u * u - 1000) + I(flag + flag)"
    assert_same_table(
        sy.fit(formula, tmp_path / "narrow.parquet"), sy.fit(formula, frame.cast({"u": float, "flag": float}))
    )


def test_decimals_from_arrow():
    table = pa.table({"x": [Decimal("0.10"), Decimal("0.20"), Decimal("0.35")], "y": [1.0, 2.0, 3.5]})
    assert by_term(sy.fit("y ~ x", table))["x"] == pytest.approx(10)


def test_a_lazy_query_runs_once(frame):
    calls = []
    shuffled = frame.lazy().map_batches(lambda rows: calls.append(1) or rows.sample(fraction=1, shuffle=True))
    assert_same_table(
        sy.fit("event ~ x", shuffled, family="binomial", memory_limit="1MB"),
        sy.fit("event ~ x", frame, family="binomial"),
    )
    assert len(calls) == 1


def test_csv_is_parsed_once_even_when_nothing_can_be_kept(tmp_path, monkeypatch, scratch):
    frame = make_frame(130_000)
    frame.write_csv(tmp_path / "a.csv")
    calls, rows = [], delimited.CsvReader._rows
    monkeypatch.setattr(delimited.CsvReader, "_rows", lambda *given: calls.append(given[1]) or rows(*given))
    fit = sy.fit("event ~ x + g", tmp_path / "a.csv", family="binomial", memory_limit="1MB")
    assert_same_table(fit, sy.fit("event ~ x + g", frame, family="binomial"))
    assert calls == [["event", "x", "g"]] and not list(scratch.iterdir())


def test_only_needed_columns_are_read_and_blocks_are_kept(frame, tmp_path, monkeypatch):
    frame.write_parquet(tmp_path / "a.parquet")
    seen, convert = [], parquet.frame_from_arrow
    monkeypatch.setattr(
        parquet, "frame_from_arrow", lambda batch: seen.append(set(batch.schema.names)) or convert(batch)
    )
    sy.fit("event ~ x", tmp_path / "a.parquet", family="binomial")
    # The sample and one pass; all later passes use the kept blocks.
    assert seen == [{"event", "x"}] * 2


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_file_rewritten_between_passes_is_noticed(tmp_path, monkeypatch, name):
    frame, settle = make_frame(5000), search.Search._settle_columns
    WRITERS[name](frame, tmp_path / name)
    monkeypatch.setattr(
        search.Search,
        "_settle_columns",
        lambda *given: WRITERS[name](frame.reverse(), tmp_path / name) or settle(*given),
    )
    with pytest.raises(sy.SteelyardError, match="changed while it was being read"):
        sy.fit("y ~ x + z", tmp_path / name, memory_limit="1MB")


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.csv.gz", "a.jsonl", "a[1].csv"])
def test_a_truncated_file_is_named(frame, tmp_path, name):
    WRITERS[name](frame, tmp_path / name)
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size - 45)
    with pytest.raises(sy.SteelyardError, match="cut short") as error:
        sy.fit("y ~ x", tmp_path / name)
    assert name in str(error.value)


def test_damage_inside_a_parquet_file_is_named(frame, tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(frame.to_arrow(), path, write_page_checksum=True)
    content = bytearray(path.read_bytes())
    content[2000:2050] = bytes(50)
    path.write_bytes(content)
    with pytest.raises(sy.SteelyardError, match=r"Cannot read .*a\.parquet"):
        sy.fit("y ~ x", path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "nothing in"),
        (b"y,x\n", "No usable rows"),
        (b"y,x,x\n1,2,3\n", "two columns named 'x'"),
        (b"y,x,note\n1,2,a\n2,1,000,b\n3,4,c\n", "more fields"),
        (b"y,x\n1,\xe9\n", "UTF-8"),
        (b"y,x,note\n1,2,a\n2,1,000,\n3,4,c\n", "more fields"),
        (b'y,x,note\n1,2,5" pipe\n2,1,b\n', "quote is unmatched"),
        (b"y,x\r1,2\r", "line endings"),
        (b"Sales,,\ny,x,z\n1,2,3\n", "begins with 'Sales'"),
        (b"sep=;\ny;x;z\n1;2;3\n", "begins with 'sep='"),
    ],
)
def test_bad_csv(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(sy.SteelyardError, match=message):
        sy.fit("y ~ x", tmp_path / "a.csv")


def test_missing_files(frame, tmp_path):
    frame.write_parquet(tmp_path / "trips.parquet")
    with pytest.raises(sy.SteelyardError, match=r"Did you mean 'trips\.parquet'"):
        sy.scan(tmp_path / "trip.parquet")
    with pytest.raises(sy.SteelyardError, match="No file matches"):
        sy.scan(tmp_path / "*.csv")


def test_files_keep_their_natural_order(tmp_path):
    for number in range(12):
        pl.DataFrame({"n": [number]}).write_parquet(tmp_path / f"part-{number}.parquet")
    assert sy.scan(tmp_path).collect()["n"].to_list() == list(range(12))


@pytest.mark.parametrize("compression", ["uncompressed", "lz4"])
def test_long_arrow_batches_keep_every_row_and_type(tmp_path, compression):
    rows = pl.int_range(700_001, eager=True)
    frame = pl.DataFrame({"x": rows / 7, "text": (rows % 1001).cast(pl.String).replace("5", None)})
    frame = frame.with_columns(level=pl.col("text").str.head(1).cast(pl.Enum(list("9876543210"))), odd=rows % 2 == 1)
    feather.write_feather(frame.to_arrow(), tmp_path / "a.arrow", compression, chunksize=500_000)
    assert sy.scan(tmp_path / "a.arrow").collect().equals(frame.with_columns(pl.col("level").cast(pl.String)))
    assert sy.fit("x ~ level", tmp_path / "a.arrow").references == {"level": "9"}


def test_json_keys_and_text_that_come_late(tmp_path):
    lines = [json.dumps({"x": row + 0.5, "note": 'a "y": 1, ' * 8}) for row in range(200_000)]
    (tmp_path / "a.jsonl").write_text("\n".join([*lines, "", '{"x": "NA", "inner": {"z": 1}, "y": 2}']))
    found = sy.scan(tmp_path / "a.jsonl").collect()
    assert found.columns == ["x", "note", "inner", "y"]
    assert found["x"].to_list() == [row + 0.5 for row in range(200_000)] + [None] and found["y"].sum() == 2


def test_footers_that_were_let_go_are_read_again(frame, tmp_path, small_parts, monkeypatch):
    for number, part in enumerate(frame.iter_slices(500)):
        part.select(part.columns[:: 1 if number < 2 else -1]).write_parquet(
            tmp_path / f"{number}.parquet", row_group_size=200
        )
    monkeypatch.setattr(file_set, "_KEPT_CHUNKS", 0)
    assert_same_table(sy.fit("y ~ x + g", tmp_path), sy.fit("y ~ x + g", frame))
