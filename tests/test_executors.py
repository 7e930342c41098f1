"""Other processes and machines give the same answers as threads, whatever befalls them."""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest

import steelyard as sy
from steelyard.contracts.workspace import Workspace
from steelyard.engine.remote import dask_cluster, executors, parcels, worker
from steelyard.sources import files
from steelyard.summaries import partition
from tests.support import Twice, assert_same_table, make_frame

FORMULA = "event ~ x + z + g + name"
STATISTICS = ["mean(y)", "sum(cost) / sum(z)", "median(y)", "auc(event, x)", "sd(y)"]
pytestmark = pytest.mark.usefixtures("small_parts")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Forty parts, which make a tree. Long names are told apart by a hash that all processes must share."""
    path = tmp_path_factory.mktemp("stored") / "data.parquet"
    frame = make_frame(240_000).with_columns(name="a name that is too long to be its own key " + pl.col("h"))
    frame.with_columns(user=pl.int_range(pl.len()) % 30_000).write_parquet(path, row_group_size=6000)
    return path


@pytest.fixture(params=["twice", "processes", "dask"])
def executor(request):
    if request.param == "twice":
        return Twice()
    return (
        request.getfixturevalue("processes")
        if request.param == "processes"
        else request.getfixturevalue("cluster").client
    )


def weighted_mean(frame, weights):
    return np.average(frame["y"].to_numpy(), weights=weights)


CALLS = {
    "fit": lambda data, **how: sy.fit(FORMULA, data, family="binomial", where="z < 4.5", **how),
    "spilled clusters": lambda data, **how: sy.fit("y ~ x + g", data, cluster="user", memory_limit="2MB", **how),
    "statistics": lambda data, **how: sy.estimate(STATISTICS, data, **how),
    "small groups": lambda data, **how: sy.estimate("mean(y)", data, by="user // 10", cluster="site", **how),
    "function": lambda data, **how: sy.estimate(weighted_mean, data, columns="y", subsets=3, diagnostic=False, **how),
}


@pytest.mark.parametrize("call", CALLS)
def test_every_executor_agrees_with_threads(stored, executor, call, scratch):
    assert_same_table(CALLS[call](stored, executor=executor), CALLS[call](stored), 1e-10)
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("kind", ["frame", "csv", "simulated"])
def test_sources_that_are_not_shared_files(frame, tmp_path, processes, kind):
    frame.write_csv(tmp_path / "a.csv")
    data = {"frame": frame, "csv": tmp_path / "a.csv", "simulated": sy.simulate("linear", rows=130_000, columns=1)}[
        kind
    ]
    formula, how = "y ~ x1" if kind == "simulated" else "y ~ x + g", {"memory_limit": "1MB"}
    assert_same_table(sy.fit(formula, data, executor=processes, **how), sy.fit(formula, data), 1e-10)


def test_only_summaries_travel(stored):
    counting = Twice()
    sy.fit("y ~ x + z + g", stored, executor=counting)
    assert len(counting.sent) == 3 * 40
    # A part's rows are 200,000 bytes.
    assert max(counting.sent) < 20_000 and max(counting.returned) < 5000


@pytest.mark.parametrize("inference", ["blb", "bootstrap"])
def test_workers_load_rows_to_resample_and_then_let_them_go(stored, monkeypatch, inference):
    monkeypatch.setattr(partition, "_RUN_BYTES", 100_000)
    monkeypatch.setattr(worker, "_IDLE_SECONDS", 0.5)
    counting, options = Twice(), {"inference": inference, "replicates": 10, "columns": ["y", "x"], "interval": "t"}
    found = sy.estimate(weighted_mean, stored, executor=counting, **options)
    assert_same_table(found, sy.estimate(weighted_mean, stored, **options), 1e-10)
    # The rows are 6 MB.
    assert max(counting.sent) < 200_000
    worker._timers[0].join()
    assert not worker._parcels


def test_a_call_may_run_in_the_pool_that_it_is_given(frame):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(sy.estimate, "mean(x)", frame, executor=pool).result(60).rows_used == frame.height


def test_subsets_are_tasks_and_run_elsewhere(frame, processes):
    def on_a_worker(rows, weights):
        assert multiprocessing.parent_process() or weights.std() < 1e-9 or len(np.unique(weights)) == 2
        return weighted_mean(rows, weights)

    options = {"inference": "blb", "subsets": 5, "replicates": 20, "diagnostic": False}
    found = sy.estimate(on_a_worker, frame, executor=processes, **options)
    assert found.table()["std_error"].equals(sy.estimate(weighted_mean, frame, **options).table()["std_error"])


def test_dask_workers_merge_summaries_before_the_caller_sees_them(stored, cluster, monkeypatch):
    received, load = [], parcels.Contents.load
    monkeypatch.setattr(parcels.Contents, "load", lambda self, answer: received.append(1) or load(self, answer))
    sy.estimate("mean(y)", stored, executor=cluster.client)
    assert len(received) == 10


def test_large_requests_are_not_sent_with_every_task(stored, executor, monkeypatch):
    monkeypatch.setattr(executors, "LARGE_BYTES", 100)
    monkeypatch.setattr(dask_cluster, "LARGE_BYTES", 100)
    assert_same_table(sy.estimate("mean(y)", stored, executor=executor), sy.estimate("mean(y)", stored), 1e-10)


def test_a_worker_that_has_not_seen_a_large_request_is_sent_it(stored, monkeypatch):
    monkeypatch.setattr(executors, "LARGE_BYTES", 100)
    monkeypatch.setattr(worker, "_REMEMBERED", 0)
    forgetful = Twice()
    assert_same_table(sy.estimate("mean(y)", stored, executor=forgetful), sy.estimate("mean(y)", stored), 1e-10)
    assert 0 in forgetful.returned


def test_rows_set_aside_by_workers(stored, monkeypatch, scratch):
    monkeypatch.setattr(partition, "_RUN_BYTES", 20_000)
    assert_same_table(CALLS["small groups"](stored, executor=Twice()), CALLS["small groups"](stored), 1e-10)
    assert not list(scratch.iterdir())
    elsewhere = Workspace().__reduce__()[0], (10**9, scratch / "not shared")
    monkeypatch.setattr(Workspace, "__reduce__", lambda self: elsewhere)
    with pytest.raises(sy.SteelyardError, match="TMPDIR at a folder that every worker shares"):
        CALLS["small groups"](stored, executor=Twice())


def killing_mid_pass(monkeypatch, victim):
    """The victim dies when the caller takes the third answer of the second pass or later."""
    taken, load = [], parcels.Contents.load

    def loading(self, answer):
        taken.append(self)
        if taken.count(self) == 3 and len(set(map(id, taken))) == 2:
            os.kill(victim, signal.SIGKILL)
        return load(self, answer)

    monkeypatch.setattr(parcels.Contents, "load", loading)


def test_a_killed_dask_worker_changes_nothing(stored, cluster, monkeypatch):
    cluster.add_workers(1)
    victim = next(process for process in cluster.processes[1:] if process.poll() is None)
    killing_mid_pass(monkeypatch, victim.pid)
    assert_same_table(CALLS["fit"](stored, executor=cluster.address), CALLS["fit"](stored), 1e-10)
    assert victim.wait(5) == -signal.SIGKILL


def test_a_killed_process_changes_nothing(stored, monkeypatch):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        killing_mid_pass(monkeypatch, pool.submit(os.getpid).result())
        with pytest.warns(UserWarning, match="The executor broke"):
            assert_same_table(CALLS["fit"](stored, executor=pool), CALLS["fit"](stored), 1e-10)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_pool_of_forked_processes(stored):
    expected = CALLS["fit"](stored)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert_same_table(CALLS["fit"](stored, executor=pool), expected, 1e-10)
        with pytest.raises(sy.SteelyardError, match="poisson outcome"):
            sy.fit("y ~ x", stored, family="poisson", executor=pool)


def test_a_users_threads_are_used_and_left_open(frame):
    lock, names = threading.Lock(), set()

    def noting(rows, weights):
        with lock:
            names.add(threading.current_thread().name.partition("_")[0])
        return weighted_mean(rows, weights)

    with ThreadPoolExecutor(3, "theirs") as pool:
        sy.estimate(noting, frame, replicates=20, executor=pool)
        assert "theirs" in names and "steelyard" not in names and pool.submit(int).result() == 0
    with pytest.raises(sy.SteelyardError, match="may not hold locks"):
        sy.estimate(noting, frame, executor=Twice())


def test_a_workers_error_is_the_one_that_threads_give(stored, executor):
    with pytest.raises(sy.SteelyardError, match="function raised ZeroDivisionError"):
        sy.estimate(lambda rows, weights: 1 / 0, stored, columns="y", executor=executor)


def test_what_a_worker_lacks_is_named(stored, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(sy.SteelyardError, match=r"A worker has newer, but the caller"):
        patch.setattr(parcels, "versions", iter(["older", *["newer"] * 9]).__next__)
        sy.estimate("mean(y)", stored, executor=Twice())
    copy = stored.with_name("copy.parquet")
    copy.write_bytes(stored.read_bytes())
    data = sy.scan(copy)
    monkeypatch.setattr(files.platform, "node", lambda: "another")
    assert sy.estimate("mean(y)", data, executor=Twice()).rows_used == 240_000
    copy.unlink()
    with pytest.raises(sy.SteelyardError, match=r"worker on another does not see .*shared storage"):
        sy.estimate("mean(y)", data, executor=Twice())


def test_bad_executors(frame, monkeypatch):
    monkeypatch.setattr(dask_cluster, "_CONNECT_SECONDS", 0.2)
    pools = ThreadPoolExecutor(1), ProcessPoolExecutor(1)
    for pool in pools:
        pool.shutdown()
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        cases = [(4, "not a int"), ("", "scheduler's address"), ("threads", "such as tcp"), (address, "Cannot reach")]
        for executor, message in [*cases, *((pool, "takes no work") for pool in pools)]:
            with pytest.raises(sy.SteelyardError, match=message):
                sy.fit("y ~ x", frame, executor=executor)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(sy.SteelyardError, match=r"steelyard\[cluster\]"):
        sy.fit("y ~ x", frame, executor=address)


def test_from_the_command_line(stored, cluster):
    command = ["-m", "steelyard", "fit", "y ~ x + g", str(stored), "--executor", cluster.address, "--json"]
    printed = json.loads(subprocess.run([sys.executable, *command], capture_output=True, check=True).stdout)
    expected = sy.fit("y ~ x + g", stored).table()["std_error"]
    np.testing.assert_allclose([line["std_error"] for line in printed["table"]], expected, 1e-10)


def test_nothing_opens_a_port_unless_asked():
    code = (
        "import sys; sys.addaudithook(lambda event, _: event in ('socket.bind', 'socket.connect') and sys.exit(event));"
        "import steelyard as sy; sy.fit('y ~ x1', sy.simulate('linear', rows=5000), time_limit=60);"
        "assert 'distributed' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
