"""Time limits and margins. How well the time is kept is for benchmarks; how well intervals cover, for simulations."""

import gzip
import json
import math
import os
import select
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st

import steelyard as sy
from steelyard.contracts.excerpt import LABELS, UNIT, WEIGHT, Excerpt, Extent, Stretch
from steelyard.contracts.workspace import Workspace
from steelyard.procedures.stopping import rounds, sampling
from steelyard.procedures.stopping.goals import parse_seconds
from steelyard.procedures.stopping.screening import Suspect
from steelyard.sources import file_set
from tests.support import Twice, assert_same_table, make_frame, row

ROWS = 400_000
NO_TIME = 1e-3
SPEAK_ONLY = "speak only for the parts that were read"


@pytest.fixture(scope="module")
def large():
    return make_frame(ROWS).with_row_index("place").with_columns(y=pl.col("y") + 10)


def stored(frame, folder):
    frame.write_parquet(folder / "a.parquet", row_group_size=2000, compression="uncompressed")
    return folder / "a.parquet"


def rows_of(data, excerpt, columns):
    with Workspace() as workspace:
        table = sampling.Sampled(sy.scan(data), excerpt).open([*columns, *LABELS], workspace)
        frames = [one for part in range(len(table.part_rows)) for one in table.read(part, [*columns, *LABELS])]
    return pl.concat(frames)


@given(st.integers(1000, 10**6), st.floats(1e-4, 0.5), st.sets(st.integers(0, 99), max_size=20), st.integers(0, 99))
def test_stretches_lie_apart_and_stand_for_all_the_rows(length, share, blocks, seed):
    suspects = [Suspect(length * at // 100, length * (at + 1) // 100, True) for at in sorted(blocks)]
    stretches = sampling.draw(Extent(length, length), share, 32, suspects, seed).stretches
    ends = [end for stretch in stretches for end in (stretch.start, stretch.stop)]
    assert ends == sorted(ends) and ends[0] >= 0 and ends[-1] <= length
    assert sum(one.weight * (one.stop - one.start) for one in stretches) == pytest.approx(length)


def test_every_row_has_the_chance_that_its_weight_says():
    weights, suspects = np.zeros(2000), [Suspect(500, 1000, False)]
    for seed in range(1500):
        for one in sampling.draw(Extent(2000, 2000), 0.1, 32, suspects, seed).stretches:
            weights[one.start : one.stop : one.step] += one.weight / 1500
    assert weights == pytest.approx(1, abs=0.35) and weights.reshape(20, -1).mean(1) == pytest.approx(1, abs=0.05)


def in_files(frame, folder):
    for number, part in enumerate(frame.iter_slices(77)):
        part.write_parquet(folder / f"{number}.parquet", row_group_size=30)
    return folder


LAYOUTS = {
    "frame": lambda frame, folder: frame,
    "pandas": lambda frame, folder: frame.to_pandas(),
    "files": in_files,
    "arrow": lambda frame, folder: frame.write_ipc(folder / "a.arrow") or folder,
    "csv": lambda frame, folder: frame.write_csv(folder / "a.csv", include_bom=True, line_terminator="\r\n") or folder,
    "jsonl": lambda frame, folder: frame.write_ndjson(folder / "a.jsonl") or folder,
    "mixed": lambda frame, folder: frame[900:].write_csv(folder / "z.csv") or in_files(frame[:900], folder),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_stretches_that_tile_a_source_give_each_row_once(frame, tmp_path, layout):
    frame = frame.select("x", "g").with_row_index("place")
    data = LAYOUTS[layout](frame, tmp_path)
    extent = sy.scan(data).extent(lambda: True)
    cuts = np.unique([0, 1, extent.length, *np.random.default_rng(0).integers(0, extent.length, 12)]).tolist()
    stretches = [Stretch(start, stop, 2.0, unit) for unit, (start, stop) in enumerate(pairwise(cuts))]
    parts = [rows_of(data, Excerpt(extent, stretches[first::2]), frame.columns) for first in (0, 1)]
    whole = pl.concat(parts).sort("place")
    assert whole.drop(LABELS).rows() == frame.rows() and whole[UNIT].is_sorted() and set(whole[WEIGHT]) == {2.0}


def test_errors_are_those_of_the_stretches_as_clusters(large, monkeypatch):
    drawn, draw = [], sampling.draw
    monkeypatch.setattr(sampling, "draw", lambda *arguments: drawn.append(draw(*arguments)) or drawn[-1])
    fit = sy.fit("y ~ x", large, time_limit=NO_TIME)
    rows = rows_of(large, drawn[0], ["x", "y"]).to_pandas()
    design, root = sm.add_constant(rows["x"]), np.sqrt(rows[WEIGHT])
    whole = sm.WLS(rows["y"], design, root**2).fit().params
    without = [sm.WLS(rows["y"], design, root**2 * (rows[UNIT] != unit)).fit().params for unit in set(rows[UNIT])]
    np.testing.assert_allclose(fit.table()["estimate"], whole, 1e-9)
    np.testing.assert_allclose(
        fit.table()["std_error"], np.sqrt(((np.array(without) - whole.values) ** 2).sum(0)), 1e-6
    )
    assert fit.rows_used == len(rows) and fit.share_read == len(rows) / ROWS


def test_a_margin_is_met_and_the_same_seed_gives_the_same_answer(large, tmp_path):
    path = stored(large, tmp_path)
    loose, tight = (sy.estimate("mean(y)", path, margin=margin) for margin in ("1%", 0.0085))
    assert loose.share_read < tight.share_read and (row(tight)["upper"] - row(tight)["lower"]) / 2 <= 0.0085
    assert "the margin of 1% was reached" in repr(loose) and "of about 400,000 rows" in loose.notes[0]
    assert sy.estimate("mean(y)", path, margin="1%").table().equals(loose.table())
    assert not sy.estimate("mean(y)", path, margin="1%", seed=1).table().equals(loose.table())
    assert 0 < loose.forecast("1%") <= loose.forecast("0.07%") <= loose.forecast("0.001%") < math.inf
    assert sy.estimate("mean(y)", path, margin="0.001%").forecast("0.001%") == math.inf


@pytest.mark.parametrize("goal", [{"time_limit": "1h"}, {"margin": "0.0001%"}])
def test_with_enough_time_it_is_the_exact_answer(large, goal):
    statistics, options = ["median(y)", "sum(cost)"], {"by": "g", "cluster": "site", "where": "z > 2"}
    found = sy.estimate(statistics, large, **options, **goal)
    assert found.share_read == 1 and found.table().equals(sy.estimate(statistics, large, **options).table())
    assert any("Even all the rows" in note for note in found.notes) == ("margin" in goal)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"by": "g", "where": "z > 2"},
        {"cluster": "site", "by": "h"},
        {"strata": "k", "sampling_weights": "w"},
        {"frequency_weights": "k", "inference": "blb"},
    ],
)
def test_a_sample_speaks_for_all_the_rows(large, tmp_path, options):
    data = stored(large.with_columns(site=pl.when(pl.col("x") < 1).then("site")).sort("cost"), tmp_path)
    statistics = ["sum(y)", "count(y)", "mean(y)", "median(y)", "sd(y)"]
    early = sy.estimate(statistics, data, margin="60%", confidence=0.999, **options)
    exact = sy.estimate(statistics, data, **options | {"inference": "none"}).table()["estimate"]
    assert (
        early.share_read < 0.5 and exact.is_between(early.table()["lower"] - 1e-6, early.table()["upper"] + 1e-6).all()
    )
    assert ("lack site" in early.rows_dropped) == ("cluster" in options)


def test_clusters_keep_their_error_in_a_sample(large):
    data = large.with_columns(y=pl.col("y") + pl.col("site"))
    for call in (lambda **goal: sy.estimate("mean(y)", data, **goal), lambda **goal: sy.fit("y ~ 1", data, **goal)):
        early, exact = call(cluster="site", time_limit=NO_TIME), call(cluster="site")
        assert early.share_read < 1 and row(early)["std_error"] == pytest.approx(row(exact)["std_error"], rel=0.05)


def test_a_function_stops_early(large):
    def mean(rows, weights):
        assert rows.columns == large.columns
        return np.average(rows["y"], weights=weights)

    found = sy.estimate(mean, large, time_limit=NO_TIME)
    assert found.share_read < 0.01 and row(found)["lower"] - 0.1 < large["y"].mean() < row(found)["upper"] + 0.1


@pytest.mark.parametrize("in_memory", [False, True])
def test_one_extreme_row_is_found(large, tmp_path, in_memory):
    data = large.select("x", y=large["y"].clone().scatter(123_456, 1e6))
    found = sy.fit("y ~ 1", data if in_memory else stored(data, tmp_path), margin=100)
    assert found.share_read < 0.5 and row(found)["estimate"] == pytest.approx(data["y"].mean(), abs=0.05)


@pytest.mark.parametrize("subject", ["sum(y)", "count(y)", lambda rows, weights: rows["y"].to_numpy() @ weights])
@pytest.mark.parametrize("cut", [241_000, 396_000])
def test_a_total_under_a_condition_that_follows_the_order_of_the_file(large, tmp_path, subject, cut):
    path, where = stored(large.select("y", "place"), tmp_path), f"place < {cut}"
    truth = row(sy.estimate(subject, path, where=where, inference="none"))["estimate"]
    for seed in range(3):
        found = sy.estimate(subject, path, where=where, seed=seed, margin="90%", confidence=0.999)
        assert row(found)["lower"] - 1e-6 <= truth <= row(found)["upper"] + 1e-6
    early = sy.estimate(subject, path, where=where, time_limit=NO_TIME)
    assert any(SPEAK_ONLY in note for note in early.notes)
    assert cut > 300_000 or row(early)["lower"] < truth < row(early)["upper"]


@pytest.mark.parametrize("statistic", ["sum(gapped)", "mean(abs(y - other))"])
def test_bursts_that_no_least_or_greatest_value_shows(large, tmp_path, statistic):
    burst = pl.col("place").is_between(100_000, 103_999)
    other = pl.when(burst).then(pl.col("y").reverse()).otherwise(pl.col("y") + pl.col("w") / 100)
    data = large.select("y", "g", gapped=pl.when(~burst).then("y"), other=other)
    truth = row(sy.estimate(statistic, data))["estimate"]
    for seed in range(5):
        found = sy.estimate([statistic, "median(y)"], stored(data, tmp_path), margin="30%", seed=seed, confidence=0.999)
        assert found.share_read < 0.5 and row(found)["lower"] < truth < row(found)["upper"]


def test_a_margin_misses_no_group_or_level(large, tmp_path):
    rare = pl.when(pl.col("place").is_between(70_000, 70_400)).then(pl.lit("rare")).otherwise("g")
    path = stored(large.select("y", "x", g=rare), tmp_path)
    for seed in range(3):
        assert "rare" in sy.estimate("mean(y)", path, by="g", margin=1, seed=seed).table().drop_nulls("lower")["g"]
        assert "g[T.rare]" in sy.fit("y ~ x + g", path, margin=1, seed=seed).table().drop_nulls("lower")["term"]


def test_the_first_rows_of_one_row_group_get_no_interval(large, tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "_NEGLIGIBLE_SECONDS", 0)
    large.select("x", "y").sort("y").write_parquet(tmp_path / "a.parquet", row_group_size=ROWS)
    for verb, spec in ((sy.estimate, "median(y)"), (sy.fit, "y ~ x")):
        found = verb(spec, tmp_path, time_limit=1e-6)
        assert row(found)["lower"] is None and "no fair sample" in repr(found) and "Half" not in repr(found)


@pytest.mark.parametrize("statistic", ["mean(event)", "mean(y > 11)", "mean(g == 'a')"])
def test_footers_cannot_vouch_for_zeros_and_ones(large, tmp_path, statistic):
    path = stored(large, tmp_path)
    assert sy.estimate(statistic, path, margin="50%").share_read == 1
    assert any(SPEAK_ONLY in note for note in sy.estimate(statistic, path, time_limit=NO_TIME).notes)
    assert not any(SPEAK_ONLY in note for note in sy.estimate("mean(y)", path, time_limit=NO_TIME).notes)


def test_with_no_time_few_footers_are_read(large, tmp_path, monkeypatch):
    for number, part in enumerate(large.select("y", "g").iter_slices(1000)):
        (tmp_path / f"batch={number}").mkdir()
        part.write_parquet(tmp_path / f"batch={number}" / "a.parquet", compression="uncompressed")
    opened, reader = [], file_set._READERS["parquet"]
    monkeypatch.setitem(file_set._READERS, "parquet", lambda file: opened.append(file) or reader(file))
    found = sy.estimate("sum(y)", tmp_path, where="batch < 300", by="g", time_limit=NO_TIME)
    assert len(opened) < 100 and found.table()["estimate"].sum() == pytest.approx(large["y"][:300_000].sum(), rel=0.1)
    assert any(SPEAK_ONLY in note for note in found.notes)


def test_what_cannot_be_sampled_is_read_whole_or_refused(large, tmp_path, monkeypatch):
    def never_ending(self):
        while True:
            self._resources.stop.check()
            time.sleep(0.001)

    frame = large.select("y", text=pl.lit("two\nlines"))
    frame.write_csv(tmp_path / "quoted.csv")
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(frame.select("y").write_csv().encode(), 1))
    expected = sy.estimate("mean(y)", frame)
    for data in (tmp_path / "quoted.csv", tmp_path / "a.csv.gz", frame.lazy()):
        assert_same_table(sy.estimate("mean(y)", data, time_limit="1h"), expected)
        assert_same_table(sy.estimate("mean(y)", data, margin="5%"), expected)
        with monkeypatch.context() as patch, pytest.raises(sy.SteelyardError, match=r"too short.*[Nn]o fair sample"):
            patch.setattr(rounds._Rounds, "_read_all", never_ending)
            sy.estimate("mean(y)", data, time_limit=1e-6)


def test_a_sample_too_small_to_fit_is_passed_over(large):
    data = large.with_columns(rare=pl.col("place").is_in([5, 200_001, 399_000]))
    assert_same_table(*(sy.fit("rare ~ x", data, family="binomial", **goal) for goal in ({}, {"time_limit": 3600})))
    with pytest.raises(sy.SteelyardError, match=r"^The outcome 'x' includes -"):
        sy.fit("x ~ y", large, family="poisson", time_limit=3600)


def test_with_an_executor_or_a_device(large, strict_device, monkeypatch):
    expected = sy.fit("y ~ x + g", large, margin=0.5)
    monkeypatch.setattr(rounds, "_WORTH_SENDING_SECONDS", 0)
    assert_same_table(sy.fit("y ~ x + g", large, margin=0.5, device="cuda"), expected)
    executor, tight = Twice(), sy.fit("y ~ x", large, margin=0.01)
    assert_same_table(sy.fit("y ~ x", large, margin=0.01, executor=executor), tight)
    assert executor.sent and tight.share_read < 1


def test_bad_goals(frame):
    assert [parse_seconds(limit) for limit in ("30s", "5 min", "2Hours", "250ms", 1.5, timedelta(days=1))] == [
        *(30, 300, 7200, 0.25, 1.5, 86_400)
    ]
    for limit in ("soon", 0, -1, math.nan, True, "1e99s", "5 miles"):
        with pytest.raises(sy.SteelyardError, match="time_limit must be"):
            sy.fit("y ~ x", frame, time_limit=limit)
    for margin in ("0%", -1, "tight", math.inf):
        with pytest.raises(sy.SteelyardError, match="margin must be"):
            sy.estimate("mean(y)", frame, margin=margin)
    for options, message in (({"inference": "none"}, "gives none"), ({"time": "z"}, "without gaps")):
        with pytest.raises(sy.SteelyardError, match=message):
            sy.estimate("mean(y)", frame, margin=1, **options)
    with pytest.raises(sy.SteelyardError, match="A forecast needs"):
        sy.fit("y ~ x", frame).forecast("1%")


def test_work_ends_with_the_call(scratch):
    found = sy.fit("y ~ .", sy.simulate("linear", rows=10**14, columns=2), time_limit=0.3)
    for thread in threading.enumerate():
        if thread.name == "steelyard-rounds":
            thread.join(20)
            assert not thread.is_alive()
    assert 0 < found.share_read < 1e-5 and "days" in repr(found) and not list(scratch.iterdir())


@pytest.mark.skipif(os.name != "posix", reason="it needs a pseudo-terminal")
def test_the_terminal_shows_it_narrowing_and_ctrl_c_prints_it(large, tmp_path):
    large.select("y").write_parquet(tmp_path / "a.parquet", row_group_size=ROWS)
    paths, (screen, terminal) = [str(tmp_path / "a.parquet")] * 400, os.openpty()
    command = [sys.executable, "-m", "steelyard", "estimate", "median(y)", *paths, "--time-limit", "1h", "--json"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=terminal,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        shown = b""
        while shown.count(b"read   median(y): ") < 2 and select.select([screen], [], [], 60)[0]:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        printed = json.loads(process.communicate(timeout=60)[0])
    os.close(screen)
    os.close(terminal)
    assert process.returncode == 128 + signal.SIGINT and shown.count(b"read   median(y): ") >= 2
    assert 0 < printed["share_read"] < 1 and "interrupted" in printed["notes"][0]
    assert printed["table"][0]["estimate"] == pytest.approx(large["y"].median(), abs=0.05)
