import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import array_api_strict as strict
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from benchmarks.local_cluster import local_cluster
from steelyard.contracts.devices import Device
from steelyard.kernels import devices
from steelyard.sources import parquet, table
from tests.support import make_frame

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def frame():
    return make_frame()


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The folder in which the library, in this process or a child, puts its scratch files."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture(scope="session")
def processes():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.fixture(scope="session")
def cluster():
    with local_cluster(2) as running:
        yield running


@pytest.fixture
def small_parts(monkeypatch):
    """Every row group is a task of its own."""
    for module in (table, parquet):
        monkeypatch.setattr(module, "part_target", lambda rows: 1)


@pytest.fixture
def strict_device(monkeypatch):
    """device="cuda" becomes a device of array-api-strict, which allows only the standard, and no mixing with NumPy."""
    placed = []

    def put(array):
        placed.append(array.shape)
        return strict.asarray(array, device=strict.Device("device1"), copy=True)

    def get(array):
        return np.from_dlpack(array.to_device(strict.Device("CPU_DEVICE")), copy=True)

    room = [10**9]
    monkeypatch.setitem(devices.DEVICES, "cuda", lambda: Device("cuda", put, get, lambda: room[0]))
    return SimpleNamespace(placed=placed, room=room)
