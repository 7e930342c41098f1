"""Data and comparisons that the tests share."""

import json
import pickle
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from steelyard.sources.table import PieceTable

ROOT = Path(__file__).parents[1]
FLIGHTS = ROOT / "examples" / "flights.parquet"
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public reference data is not beside the checkout")


def long(*cases):
    return [pytest.param(case, marks=pytest.mark.long) for case in cases]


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
            "note": np.array(["Dear sir", "hi there, hi", "dear me!", "so-so"])[(g + (rng.random(rows) < 0.3)) % 4],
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


class Twice(Executor):
    """Runs every task twice, in this thread, from a copy of its arguments. It notes the bytes that travel."""

    def __init__(self):
        self.sent, self.returned = [], []

    def submit(self, function, *arguments):
        future, sent = Future(), pickle.dumps(arguments)
        try:
            answers = [function(*pickle.loads(sent)) for _ in range(2)]  # noqa: S301
        except Exception as error:
            future.set_exception(error)
            return future
        self.sent.append(len(sent))
        self.returned.append(len(answers[1] or b""))
        future.set_result(answers[1])
        return future


class Killed(BaseException):
    pass


@contextmanager
def counting_reads(kill_at=None):
    """Yields the list of parts that are read. The read with this number is the end of the call."""
    reads, read = [], PieceTable.read

    def counted(table, part, *arguments, **options):
        if len(reads) == kill_at:
            raise Killed
        reads.append(part)
        return read(table, part, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PieceTable, "read", counted)
        yield reads


REFERENCE = ROOT / "tests" / "reference" / "data.csv"
R_MODELS = json.loads((ROOT / "tests" / "reference" / "models.json").read_text())


def numbers(fit, column="estimate"):
    return fit.table()[column].to_numpy()
