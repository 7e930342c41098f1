"""The device code, run on array-api-strict; and on a GPU too, where there is one."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import steelyard as sy
from benchmarks import gpu
from steelyard.kernels import device_matrix, devices
from steelyard.kernels.matrix import Dense, Layout, Matrix, Window
from tests.support import assert_same_table, make_frame


def has_gpu():
    try:
        return bool(devices.DEVICES["cuda"]())
    except sy.SteelyardError:
        return False


@pytest.fixture(params=["strict", pytest.param("gpu", marks=pytest.mark.skipif(not has_gpu(), reason="no GPU"))])
def device(request):
    if request.param == "strict":
        request.getfixturevalue("strict_device")
    return devices.DEVICES["cuda"]()


@given(st.integers(0, 60), st.integers(1, 5), st.lists(st.integers(1, 9), max_size=3), st.booleans())
def test_products_against_plain_numpy(device, monkeypatch, rows, dense, slots, valued):
    monkeypatch.setattr(device_matrix, "_INDICATORS_AT_ONCE", 50)
    rng, layout = np.random.default_rng(rows), Layout(dense, tuple(slots))
    codes = [rng.integers(start, start + size, rows) for start, size in zip(layout.starts, slots, strict=False)]
    codes, values = np.array(codes, np.uint32).reshape(len(slots), rows), rng.normal(size=(len(slots) * valued, rows))
    host = Matrix(layout, Dense(rng.normal(size=(dense, rows))), codes, values)
    x, plain = device_matrix.on_device(host, device), host.to_sparse().toarray()
    vector, weights, groups = rng.normal(size=layout.width), rng.random(rows), rng.integers(0, 7, rows, np.uint32)
    square = np.cov(rng.normal(size=(layout.width, 30))).reshape(layout.width, -1)
    window = Window.symmetric(square[:, : layout.corner], square.diagonal().copy())
    lower, diagonal, sums = np.zeros((layout.width, layout.corner)), np.zeros(layout.width), np.zeros((7, layout.width))
    x.add_gram(weights, lower, diagonal)
    x.add_group_sums(weights, groups, sums)
    gram = plain.T @ (plain * weights[:, None])
    pairs = [
        (x.times(vector), plain @ vector),
        (x.transposed_times(weights), weights @ plain),
        (np.tril(lower, -1), np.tril(gram, -1)[:, : layout.corner]),
        (diagonal, gram.diagonal()),
        (sums, (np.arange(7)[:, None] == groups) * weights @ plain),
        (x.quadratic_forms(window), (plain @ square * plain).sum(1)),
        (x.own_products(window).to_sparse().toarray(), plain @ square * (plain != 0)),
        (x.dense.reach(), np.abs(plain[:, :dense]).max(0, initial=0)),
        (x.take(np.arange(0, rows, 2)).to_sparse().toarray(), plain[::2]),
    ]
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, atol=1e-11)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("event ~ x + g", {"family": "binomial"}),
        ("event ~ x", {"family": "binomial", "link": "cloglog"}),
        ("event ~ x", {"family": "binomial", "link": "probit"}),
        ("count ~ x + g", {"family": "poisson", "sampling_weights": "w", "cluster": "site"}),
        ("cost ~ x", {"family": "tweedie"}),
        ("cost ~ z", {"family": "gamma", "link": "inverse"}),
        ("cost ~ x + I(x + 1e-5 * z)", {"link": "log"}),
    ],
)
def test_passes_and_replicates_of_every_family(device, frame, formula, options):
    for more, tolerance in (({}, 1e-9), ({"inference": "bootstrap", "replicates": 20}, 1e-3)):
        found, expected = (sy.fit(formula, frame, device=name, **options, **more) for name in ("cuda", "cpu"))
        assert_same_table(found, expected, tolerance)
        assert found.inference == expected.inference


def test_blocks_stay_on_the_device_where_they_fit(strict_device):
    frame, reads = make_frame(130_000), []
    for strict_device.room[0] in (10**9, 0):
        strict_device.placed.clear()
        sy.fit("y ~ x + z", frame, device="cuda")
        reads.append(sum(shape[1] for shape in strict_device.placed if shape[0] == 3 and shape[1:] > (3,)))
    assert 130_000 <= reads[0] < 140_000 and reads[1] == reads[0] + 130_000


def test_without_a_gpu_it_is_an_error(frame, monkeypatch):
    def no_driver():
        raise RuntimeError("cudaErrorInsufficientDriver")

    driverless = SimpleNamespace(cuda=SimpleNamespace(runtime=SimpleNamespace(getDevice=no_driver)))
    for cupy, message in (
        (None, r"needs an NVIDIA GPU and CuPy.*pip install"),
        (driverless, "no usable GPU: cudaError"),
    ):
        monkeypatch.setitem(sys.modules, "cupy", cupy)
        with pytest.raises(sy.SteelyardError, match=message):
            sy.fit("y ~ x", frame, device="cuda")
    with pytest.raises(sy.SteelyardError, match="estimate runs on cpu only"):
        sy.estimate("mean(y)", frame, device="cuda")
    with pytest.raises(sy.SteelyardError, match="Unknown device 'gpu'"):
        sy.fit("y ~ x", frame, device="gpu")


def test_the_gpu_benchmarks_run_in_miniature(device):
    assert gpu.dense_fit(3000, 70)[2] < 1e-9 and gpu.five_subsets(30_000, 5)[2] < 1e-3
