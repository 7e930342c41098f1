"""Data and comparisons that the tests share."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

ROOT = Path(__file__).parents[1]
FLIGHTS = ROOT / "examples" / "flights.parquet"
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public reference data is not beside the checkout")


def shared_json(name):
    return json.loads((SHARED / name).read_text()) if SHARED.is_dir() else {}


def make_frame(rows=1500, seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=rows), rng.uniform(1, 5, rows)
    g, h = rng.integers(0, 4, rows), rng.integers(0, 3, rows)
    eta = 0.4 * x - 0.1 * z + 0.2 * g - 0.1 * h
    return pl.DataFrame(
        {
            "x": x,
            "z": z,
            "g": np.array(list("abcd"))[g],
            "h": np.array(list("uvw"))[h],
            "k": rng.integers(1, 4, rows),
            "site": rng.integers(0, 25, rows),
            "w": rng.uniform(0.5, 2, rows),
            "y": eta + rng.normal(size=rows) * (1 + 0.3 * np.abs(x)),
            "event": (rng.logistic(eta) > 0).astype(int),
            "count": rng.poisson(np.exp(eta) * rng.gamma(3, 1 / 3, rows)),
            "cost": rng.gamma(2, np.exp(eta) / 2),
        }
    )


def by_term(fit, column="estimate"):
    table = fit.table()
    return dict(zip(table["term"], table[column], strict=True))


def assert_terms(fit, column, expected, rel):
    actual, expected = by_term(fit, column), dict(expected)
    assert actual.keys() == expected.keys()
    np.testing.assert_allclose(*(np.array([one[term] for term in actual], float) for one in (actual, expected)), rel)


def row(result):
    return result.table().row(0, named=True)


def assert_same_table(first, second, rel=1e-9):
    one, two = first.table(), second.table()
    assert one["term"].to_list() == two["term"].to_list()
    assert one["note"].to_list() == two["note"].to_list()
    for name in ("estimate", "std_error", "lower", "upper"):
        np.testing.assert_allclose(one[name].to_numpy(), two[name].to_numpy(), rtol=rel, atol=rel * 1e-2)
