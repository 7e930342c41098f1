"""Seeded data for the model benchmarks. Each function makes so many rows; the truth does not depend on the seed."""

import numpy as np
import polars as pl
import pyarrow as pa
from scipy.special import expit

_WORDS = 1_000_000


def _columns(rng, rows, count):
    """Correlated by 0.3."""
    return 0.7**0.5 * rng.standard_normal((count, rows)) + 0.3**0.5 * rng.standard_normal(rows)


def _frame(x, y):
    return pl.DataFrame({"y": y, **{f"x{j + 1}": line for j, line in enumerate(x)}})


def _slopes(count, used=None, size=0.3):
    slopes = size * np.random.default_rng(0).standard_normal(count)
    return slopes * (np.arange(count) < (used or count))


def heavy_tailed(rng, rows):
    x = _columns(rng, rows, 20)
    return _frame(x, _slopes(20) @ x + rng.standard_t(3, rows))


def few_matter(rng, rows):
    x = _columns(rng, rows, 50)
    return _frame(x, _slopes(50, 10) @ x + rng.standard_normal(rows))


def binary(rng, rows, intercept=0.0, count=20, used=None):
    x = _columns(rng, rows, count)
    return _frame(x, (rng.random(rows) < expit(intercept + _slopes(count, used) @ x)).astype(np.int64))


def few_matter_binary(rng, rows):
    return binary(rng, rows, count=50, used=10)


def rare(rng, rows):
    return binary(rng, 5 * rows, intercept=-6.5)


def classes(rng, rows):
    x = _columns(rng, rows, 20)
    return _frame(x, (_slopes(100).reshape(5, 20) @ x + rng.gumbel(size=(5, rows))).argmax(0))


def curved(rng, rows):
    x = _columns(rng, rows, 4)
    return _frame(x, np.sin(2 * x[0]) + x[1] ** 2 / 2 + np.tanh(3 * x[2]) + rng.standard_normal(rows))


def prose(rng, rows):
    """Twenty words a row on average, from a million by Zipf's law. One word in fifty bears on the outcome."""
    lengths = 1 + rng.poisson(19, rows)
    words = np.exp(rng.random(lengths.sum()) * np.log(_WORDS)).astype(np.int64)
    effects = _slopes(_WORDS, size=2.0) * (np.arange(_WORDS) % 50 == 7)
    starts = np.append(0, np.cumsum(lengths))
    spelled = pl.Series(pa.LargeListArray.from_arrays(starts, ("w" + pl.Series(words).cast(pl.String)).to_arrow()))
    y = rng.random(rows) < expit(np.add.reduceat(effects[words], starts[:-1]))
    return pl.DataFrame({"y": y.astype(np.int64), "text": spelled.list.join(" ")})


def short_prose(rng, rows):
    return prose(rng, max(rows // 50, 2000))


def wide(rng, rows):
    """500 rows of a tenth as many columns as it is asked for rows."""
    x = _columns(rng, 500, max(rows // 10, 1500))
    return _frame(x, _slopes(20, size=1.0) @ x[:20] + rng.standard_normal(500))


def tangled(rng, rows):
    """An event that rests on curves, interactions and a factor of 50 levels, among 20 numbers."""
    x, group = _columns(rng, rows, 20), rng.integers(0, 50, rows)
    eta = np.sin(2 * x[0]) + x[1] * x[2] / 2 + np.abs(x[3]) * (x[4] > 0) + _slopes(50)[group] * (1 + x[5]) - 1
    y = rng.random(rows) < expit(eta + _slopes(14) @ x[6:] / 2)
    return _frame(x, y.astype(np.int64)).with_columns(group="g" + pl.Series(group).cast(pl.String))


def ratings(rng, entries, rank, skewed, noise=0.5):
    """Distinct cells of a low-rank matrix with biases, in random order: five users to an item.

    If `skewed`, the k-th busiest id has entries in proportion to (k + 50) ** -0.8, less those that repeated.
    """
    each = max(100, 5 * rank)
    counts, lines, drawn = (max(entries // each, 2000), max(entries // (5 * each), 1000)), [], []
    for count in counts:
        lines.append(rng.normal(size=(count, rank + 1)).astype(np.float32) * rank**-0.25)
        through = np.cumsum((rng.permutation(count) + 50.0) ** (-0.8 * skewed))
        drawn.append(np.searchsorted(through, rng.random(int(entries * (1.1 + 0.5 * skewed))) * through[-1]))
    cells = pl.DataFrame({"user": drawn[0], "item": drawn[1]}).unique(maintain_order=True)[: int(1.02 * entries)]
    values = []
    for some in cells.iter_slices(200_000):
        left, right = (own[ids.to_numpy()] for own, ids in zip(lines, some, strict=True))
        biases = (left[:, 0] + right[:, 0]) * rank**0.25 / 2
        values.append(3 + biases + np.einsum("ij,ij->i", left[:, 1:], right[:, 1:]) + rng.normal(0, noise, len(left)))
    return cells.with_columns(rating=np.concatenate(values))
