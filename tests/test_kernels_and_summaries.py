"""The primitives against plain NumPy, and the summaries against one pass over all rows."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steelyard.contracts.plan import View, summarise, together
from steelyard.engine.driver import driving
from steelyard.kernels.keys import ABSENT, KeyIndex, keys_of
from steelyard.kernels.matrix import Dense, Layout, Matrix, Window
from steelyard.solvers.factorisation import Factorisation
from steelyard.solvers.inverse import Sandwich
from steelyard.sources.spool import frame_table
from steelyard.summaries import quantiles
from steelyard.summaries.distinct import Distinct
from steelyard.summaries.gram import Gram
from steelyard.summaries.moments import Moments
from steelyard.summaries.triangle import Triangle


@st.composite
def matrices(draw, rows=(0, 1, 7, 513, 2500)):
    layout = Layout(draw(st.sampled_from([1, 2, 3, 4, 5, 9, 61])), tuple(draw(st.lists(st.integers(1, 9), max_size=3))))
    count, rng = draw(st.sampled_from(rows)), np.random.default_rng(draw(st.integers(0, 99)))
    lines, shifts = rng.normal(size=(layout.dense, count)), rng.normal(size=layout.dense)
    codes = np.array(
        [rng.integers(a, b, count) for a, b in zip(layout.starts, layout.starts[1:], strict=False)], np.uint32
    )
    codes = codes.reshape(len(layout.slots), count)
    values = rng.normal(size=codes.shape) if draw(st.booleans()) else np.empty((0, count))
    plain = np.zeros((count, layout.width))
    plain[:, : layout.dense] = lines.T - shifts
    for slot, line in enumerate(codes):
        plain[np.arange(count), line] = values[slot] if len(values) else 1
    return Matrix(layout, Dense(list(lines), shifts), codes, values), plain, rng


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)


def whole(gram):
    square = gram.whole()
    return square if isinstance(square, np.ndarray) else square.toarray()


@given(matrices())
def test_products(drawn):
    x, plain, rng = drawn
    width, corner = x.layout.width, x.layout.corner
    vector, weights, square = rng.normal(size=width), rng.random(len(x)), rng.normal(size=(width, width))
    close(x.to_sparse().toarray(), plain)
    close(x.times(vector), plain @ vector)
    close(x.transposed_times(weights), weights @ plain)
    close(x.dense.reach(), np.abs(plain[:, : x.layout.dense]).max(0, initial=0))
    window = Window(square[:, :corner].copy(), square[:corner].copy(), square.diagonal().copy())
    close(x.own_products(window).to_sparse().toarray(), plain @ square.T * (plain != 0))
    square += square.T
    close(
        x.quadratic_forms(Window.symmetric(square[:, :corner], square.diagonal().copy())),
        (plain @ square * plain).sum(1),
    )
    groups, sums = rng.integers(0, 3, len(x)).astype(np.uint32), np.zeros((3, width))
    x.add_group_sums(weights, groups, sums)
    close(sums, np.eye(3)[groups].T * weights @ plain)


def test_shifts_are_subtracted_before_anything_is_multiplied():
    small = np.arange(1000.0) % 10
    x = Matrix(Layout(1), Dense([small + 1e15], np.array([1e15])), np.empty((0, 1000), np.uint32), np.empty((0, 1000)))
    assert np.array_equal(x.times(np.array([0.1])), small * 0.1)
    assert x.transposed_times(np.full(1000, 0.1))[0] == pytest.approx(450, rel=1e-12)


def merged(new, blocks):
    """Each block in a summary of its own, with empty ones between."""
    total = new()
    for block in blocks:
        one = new()
        one.update(block)
        total.merge(one)
        total.merge(new())
    return total


cuts = st.lists(st.integers(0, 2500), max_size=4).map(sorted)


@given(matrices(), cuts)
def test_gram_and_triangle_merge(drawn, places):
    x, plain, rng = drawn
    weights, parts = rng.random(len(x)), np.split(np.arange(len(x)), places)
    expected = plain.T * weights @ plain
    gram = merged(lambda: Gram(x.layout), [(x.take(rows), weights[rows]) for rows in parts])
    close(whole(gram), expected)
    close(gram.times(plain[:2].T), expected @ plain[:2].T)
    r = merged(lambda: Triangle(x.layout.width), [(plain[rows].T, weights[rows]) for rows in parts]).r
    close(r.T @ r, expected)


@given(matrices([513]))
def test_factorisation_is_a_generalised_inverse(drawn):
    from scipy import sparse

    x, plain, rng = drawn
    gram, meat = (merged(lambda: Gram(x.layout), [(x, rng.random(len(x)))]) for _ in range(2))
    factors, square = Factorisation(gram, np.ones(x.layout.width, bool)), whole(gram)
    inverse = factors.solve(np.eye(len(square)))
    assert factors.rank == np.linalg.matrix_rank(plain)
    close(square @ inverse @ square, square)
    close(plain @ factors.null_space().toarray(), 0)
    basis = rng.normal(size=square.shape)
    expected = 2 * inverse @ whole(meat) @ inverse
    sandwich = Sandwich(factors.inverse, meat.whole(), 2.0)
    close(sandwich.variances(sparse.csr_array(basis)), (basis @ expected @ basis.T).diagonal())
    close(x.quadratic_forms(sandwich.window), (plain @ expected * plain).sum(1))


numbers = st.lists(st.floats(-1e6, 1e6) | st.sampled_from([0.0, -0.0, 1.0]), min_size=1, max_size=60).map(np.array)


@given(numbers, cuts)
def test_moments_merge(values, places):
    weights = np.arange(len(values)) % 3 + 1.0
    parts = np.split(np.arange(len(values)), [place // 50 for place in places])
    found, repeated = (
        merged(Moments, [(values[rows], weights[rows]) for rows in parts]),
        values.repeat(weights.astype(int)),
    )
    assert (found.mean, found.squares / found.weight) == pytest.approx((repeated.mean(), repeated.var()), 1e-9, 1e-9)
    assert (found.least, found.greatest) == (values.min(), values.max())


@given(numbers, st.sampled_from([0, 10, 1000]))
def test_quantiles_are_exact(values, kept):
    weights, shares = np.arange(len(values)) % 3 + 1.0, [0, 0.1, 0.5, 0.77, 1]
    view = View(
        frame_table(pl.DataFrame({"v": values, "w": weights})), ("v", "w"), lambda f: tuple(s.to_numpy() for s in f)
    )
    with pytest.MonkeyPatch.context() as patch, driving() as driver:
        patch.setattr(quantiles, "_MOST_KEPT", kept)
        patch.setattr(quantiles, "_LEAST_KEPT", 2)
        found = driver.run(quantiles.quantiles(view, shares))
    close(found, np.quantile(values.repeat(weights.astype(int)), shares))


@given(st.lists(st.lists(st.none() | st.text("ab\0é", max_size=15), max_size=30), max_size=4))
def test_distinct_text(parts):
    found = merged(lambda: Distinct(pl.String(), 1000), [pl.Series(part, dtype=pl.String) for part in parts])
    assert sorted(found.values) == sorted({value for part in parts for value in part} - {None})


def test_keys_of_similar_ids_differ_and_ignore_storage():
    ids = pl.select(pl.format("user{}", pl.int_range(1_000_000) * 997)).to_series()
    keys = keys_of(ids)
    assert len(KeyIndex(keys)) == len(ids)
    assert np.array_equal(
        keys_of(pl.concat([ids[5:9], ids[-3:].str.reverse().str.reverse()])), [*keys[5:9], *keys[-3:]]
    )
    assert KeyIndex(keys[:2]).find(keys[1:3]).tolist() == [1, ABSENT]


def test_plans_run_together_share_their_reads():
    table, reads = frame_table(pl.DataFrame({"a": [1.0, 3.0], "b": [10.0, 30.0]})), []

    def mean(name, passes):
        view = View(table, (name,), lambda frame: (frame[name].to_numpy(), np.ones(frame.height)))
        for _ in range(passes):
            found = yield from summarise(view, Moments, "")
        return found.mean

    with driving() as driver:
        driver.workspace.progress = lambda label, share: reads.append(share)
        assert driver.run(together([mean("a", 1), mean("b", 3), mean("a", 2)])) == [2, 20, 2]
    assert sum(reads) == 3


def test_a_slow_consumer_is_not_outrun():
    prepared = []
    view = View(frame_table(pl.DataFrame({"a": np.zeros(3_000_000)})), ("a",), lambda frame: prepared.append(1))
    with driving() as driver:
        for consumed, _ in enumerate(driver.stream(view, "")):
            assert len(prepared) <= consumed + pl.thread_pool_size() + 1
    assert len(prepared) == 50
