"""Resuming a killed call, and running out of disk."""

import ctypes
import json
import os
import platform
import signal
import subprocess
import sys
import time
import zipfile
from collections import Counter
from functools import partial

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import steelyard as sy
from steelyard.contracts.archive import read_archive, write_archive
from steelyard.engine import checkpoint, states
from tests.support import Killed, Twice, assert_same_table, counting_reads, make_frame
from tests.test_model_contract import MODELS

FORMULA, OPTIONS = "event ~ x + z + g", {"family": "binomial", "memory_limit": "1MB"}


@pytest.fixture
def stored(tmp_path, small_parts):
    make_frame(20_000).write_parquet(tmp_path / "data.parquet", row_group_size=1000)
    return tmp_path / "data.parquet"


def kill(call, at):
    with counting_reads(kill_at=at), pytest.raises(Killed):
        call()


@pytest.mark.parametrize("at", [10, 30, 55])
def test_it_resumes_within_a_pass(stored, tmp_path, monkeypatch, at):
    monkeypatch.setattr(checkpoint, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "_SHARE", np.inf)
    with counting_reads() as reads:
        expected = sy.fit(FORMULA, stored, **OPTIONS)
    kill(lambda: sy.fit(FORMULA, stored, checkpoint=tmp_path / "saved", **OPTIONS), at)
    with counting_reads() as again:
        assert sy.fit(FORMULA, stored, checkpoint=tmp_path / "saved", **OPTIONS).table().equals(expected.table())
    # Only the parts that were in flight are read twice.
    assert at + len(again) <= len(reads) + pl.thread_pool_size() + 2


def test_it_resumes_on_other_resources(stored, tmp_path):
    def call(**how):
        return sy.fit(
            FORMULA, stored, family="binomial", cluster="round(x * 300)", checkpoint=tmp_path / "saved", **how
        )

    expected = call()
    kill(lambda: call(executor=Twice()), 170)
    assert_same_table(call(memory_limit="1MB"), expected, 1e-10)


def test_an_estimate_resumes(stored, tmp_path):
    big = make_frame(250_000)

    def call(**how):
        return sy.estimate(["median(y)", "sd(y)"], big, by="h", memory_limit="1MB", **how)

    with counting_reads() as reads:
        expected = call()
    kill(lambda: call(checkpoint=tmp_path), len(reads) - 1)
    with counting_reads() as again:
        assert call(checkpoint=tmp_path).table().equals(expected.table())
    assert len(again) < len(reads) and list(tmp_path.iterdir()) == [stored]


def test_it_refuses_whatever_changed(stored, tmp_path):
    def call(formula=FORMULA, data=stored, **changes):
        return sy.fit(formula, data, checkpoint=tmp_path / "saved", **OPTIONS | changes)

    kill(call, 45)
    saved = {path: path.read_bytes() for path in (tmp_path / "saved").iterdir()}
    assert all(path.stat().st_mode & 0o077 == 0 for path in [tmp_path / "saved", *saved] if path.suffix)
    changes = [("model", {"formula": "event ~ x"}), ("model", {"link": "probit"}), ("model", {"cluster": "site"})]
    for topic, change in [*changes, ("options", {"inference": "robust"}), ("data", {"where": "x > 0"})]:
        with pytest.raises(sy.SteelyardError, match=f"the {topic} changed"):
            call(**change)
    make_frame(20_000, seed=1).write_parquet(stored, row_group_size=1000)
    with pytest.raises(sy.SteelyardError, match="the data changed"):
        call()
    assert saved == {path: path.read_bytes() for path in (tmp_path / "saved").iterdir()}


@pytest.mark.parametrize("convert", [pl.DataFrame.lazy, pl.DataFrame.to_pandas, pl.DataFrame.clone])
def test_rows_in_memory_are_compared_by_value(frame, tmp_path, convert):
    def call(data):
        return sy.fit(FORMULA, convert(data), checkpoint=tmp_path, **OPTIONS)

    kill(lambda: call(frame), 2)
    for changed in (frame.reverse(), frame.with_columns(frame["x"].clone().scatter(700, 0.0))):
        with pytest.raises(sy.SteelyardError, match="the data changed"):
            call(changed)
    assert call(frame).table().equals(sy.fit(FORMULA, frame, **OPTIONS).table())


def test_a_mistake_does_not_block_the_corrected_call(stored, tmp_path):
    with pytest.raises(sy.SteelyardError, match="binomial outcome"):
        sy.fit("cost ~ g", stored, checkpoint=tmp_path / "saved", **OPTIONS)
    assert sy.fit("cost > 1 ~ g", stored, checkpoint=tmp_path / "saved", **OPTIONS).rows_used == 20_000


def test_damage_and_bad_places(stored, tmp_path):
    def call(folder=tmp_path / "saved", **more):
        return sy.fit(FORMULA, stored, checkpoint=folder, **OPTIONS, **more)

    kill(call, 45)
    second = tmp_path / "saved" / "steelyard-checkpoint.2"
    assert all(name == "model.json" or name.endswith(".npy") for name in zipfile.ZipFile(second).namelist())
    second.write_bytes(second.read_bytes()[:-100])
    cases = [
        (tmp_path / "saved", "is damaged"),
        (stored, "is a file"),
        (True, "name of a folder"),
        ("s3://a/b", "local"),
    ]
    for folder, message in cases:
        with pytest.raises(sy.SteelyardError, match=message):
            call(folder)
    with pytest.raises(sy.SteelyardError, match="reads all the rows"):
        call(time_limit=5)


@pytest.mark.skipif(os.name != "posix", reason="it needs SIGKILL")
def test_a_command_that_is_killed(tmp_path):
    make_frame(50_000).write_parquet(tmp_path / "a.parquet")
    paths, saved = [str(tmp_path / "a.parquet")] * 150, tmp_path / "saved"
    command = [sys.executable, "-m", "steelyard", "fit", FORMULA, *paths, "--family=binomial", f"--checkpoint={saved}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (saved / "steelyard-checkpoint.1").exists():
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    table = json.loads(subprocess.run([*command, "--json"], capture_output=True, check=True).stdout)["table"]
    assert table == sy.fit(FORMULA, paths, family="binomial").table().to_dicts() and not saved.exists()


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
values = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=10,
) | st.dictionaries(st.text(), st.integers()).map(Counter)


@given(values)
def test_plain_values_come_back(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "value"
    write_archive({"value": states.describe(value)}, path)
    assert repr(states.restore(read_archive(path)["value"])) == repr(value)


def test_a_description_can_make_no_object():
    with pytest.raises(states.Mismatch):
        states.restore({"object": ["Popen", {"dict": []}]}, Counter())


FULL_DISK = """
import resource, signal, sys, steelyard as sy
data = sy.simulate("logistic", rows=400_000, columns=3, clusters=300_000)
data.write("a.csv")
sy.fit("y ~ x1", data, cluster="cluster", family="binomial")
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
calls = [
    lambda: sy.fit("y ~ .", "a.csv", memory_limit="1MB"),
    lambda: sy.fit("y ~ x1", data, cluster="cluster", memory_limit="1MB"),
    lambda: sy.fit("y ~ x1 + x2", data, family="binomial", checkpoint="saved"),
    lambda: data.write("b.parquet"),
]
for call in calls:
    try:
        call()
    except sy.SteelyardError as error:
        print(error)
"""


@pytest.mark.skipif(os.name != "posix", reason="it needs a limit on file size")
def test_a_disk_that_takes_no_more(tmp_path, scratch):
    result = subprocess.run([sys.executable, "-c", FULL_DISK], cwd=tmp_path, capture_output=True, text=True)
    messages = result.stdout.splitlines()
    assert len(messages) == 4 and all("Cannot write" in one and "too large" in one for one in messages), result.stderr
    assert "TMPDIR" in messages[0] and "TMPDIR" in messages[1] and "steelyard-checkpoint" in messages[2]
    left = sorted(path.name for path in tmp_path.rglob("*") if path.is_file())
    assert left == ["a.csv"]


@pytest.fixture
def marked_memory():
    """Whatever is allocated and not written reads as these bytes."""
    if platform.libc_ver()[0] != "glibc":
        pytest.skip("it needs glibc's M_PERTURB")
    ctypes.CDLL(None).mallopt(-6, 0x5A)
    yield b"\xa5" * 24
    ctypes.CDLL(None).mallopt(-6, 0)


@pytest.mark.parametrize(
    "call",
    [
        *(partial(sy.fit, model) for model in MODELS),
        partial(sy.fit, "y ~ x + g", cluster="site"),
        partial(sy.estimate, ["median(y)", "auc(event, x)", "sd(y)"], by="g", cluster="site", strata="h"),
    ],
)
def test_no_file_holds_stale_memory(frame, tmp_path, marked_memory, call):
    """It could be anything that the process has seen, credentials included."""
    with counting_reads() as reads:
        result = call(frame)
    if isinstance(result, sy.Fit):
        result.save(tmp_path / "fit.sy")
    with counting_reads(kill_at=len(reads) - 1), pytest.raises(Killed):
        call(frame, checkpoint=tmp_path)
    assert not [path.name for path in tmp_path.iterdir() if marked_memory in path.read_bytes()]
