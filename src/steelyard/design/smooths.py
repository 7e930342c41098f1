"""Bases that are meant to be penalised. Each column has a cost for its coefficient's square, and has mean zero."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import iadd
from typing import Any, ClassVar, Self

import numpy as np
from scipy import special

from steelyard.contracts.arrays import Flags, Floats
from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.plan import Plan, summarise
from steelyard.design.curves import Spline, Weighted, floats
from steelyard.kernels.hashing import stream, uniforms
from steelyard.kernels.loops import evaluate_cubics
from steelyard.summaries.moments import Moments
from steelyard.summaries.quantiles import quantiles

MOST_FEATURES = 4000
_SAME_KNOT = 1e-9
# The whole range, over that of the inner knots.
_LONG_TAILS = 6
_NODES = np.array([0, 1 / 3, 2 / 3, 1])


class _Powers:
    """For each interval, the sums of the first four powers of the distance into it."""

    def __init__(self, knots: Floats) -> None:
        self._knots, self.sums = knots, np.zeros((len(knots) - 1, 4))

    def update(self, block: tuple[Floats, Floats]) -> None:
        (x, weights), knots = block, self._knots
        places = np.searchsorted(knots[1:-1], x, "right")
        into = (x - knots[places]) / np.diff(knots)[places]
        for power in range(4):
            self.sums[:, power] += np.bincount(places, weights, len(self.sums))
            weights = weights * into

    def merge(self, other: Self) -> None:
        self.sums += other.sums


@dataclass(frozen=True)
class Smooth:
    """Cubic splines with knots at quantiles, and straight beyond the data. The cost is the integral of f''(x)^2."""

    size: int
    knots: tuple[float, ...] = ()
    """With both bounds."""
    cubics: tuple[float, ...] = ()
    """Flat, by interval, column and power."""
    costs: tuple[float, ...] = ()
    """The first column is a straight line, and is free."""

    function: ClassVar[str] = "s"

    @property
    def width(self) -> int:
        return len(self.costs) or self.size - 1

    @cached_property
    def _table(self) -> Floats:
        return np.array(self.cubics).reshape(len(self.knots) - 1, self.width, 4)

    def columns(self, x: Floats) -> list[Floats]:
        out = np.empty((self.width, len(x)))
        evaluate_cubics(np.array(x), np.array(self.knots), self._table, out)
        return list(out)

    def slices(self, points: int) -> list[tuple[Floats, Floats]]:
        """Values of x, most where the rows are, and the input for each."""
        x = np.interp(np.linspace(0, 1, points), np.linspace(0, 1, len(self.knots)), self.knots)
        return [(x, x)]

    def learn(self, name: str, view: Weighted, moments: Moments) -> Plan[Smooth]:
        if moments.least == moments.greatest:
            raise SteelyardError(f"Cannot fit {quoted(name)}: the value never varies.")
        knots, uneven = yield from _knots(view, moments, self.size - 2)
        mixes, costs = _by_roughness((knots - knots[0]) / (knots[-1] - knots[0]), uneven)
        pieces = []
        for start, length in zip(knots, np.diff(knots), strict=False):
            # About the interval's start, so that a short one far from zero keeps its digits.
            near = tuple((knots - start) / length)
            splines = Spline(3, len(mixes), True, near[1:-1], near[0], near[-1]).columns(_NODES)
            pieces.append(np.linalg.solve(np.vander(_NODES, increasing=True), np.array(splines).T @ mixes).T)
        table = np.array(pieces)
        powers = yield from summarise(view, partial(_Powers, knots), f"Learning {name}")
        table[:, :, 0] -= np.einsum("icp,ip->c", table, powers.sums) / moments.weight
        return replace(self, knots=floats(knots), cubics=floats(table.ravel()), costs=floats(costs))

    def restored(self, saved: dict[str, Any]) -> Smooth:
        smooth = Smooth(self.size, *(floats(saved[name]) for name in ("knots", "cubics", "costs")))
        if not len(smooth._table):
            raise ValueError("a smooth has no knots")
        return smooth


def _are_gaps(lengths: Floats) -> Flags:
    """Those that dwarf all the shorter ones together, as the one before an outlier does."""
    return (lengths > _LONG_TAILS * ((lengths < lengths[:, None]) @ lengths)) & (lengths > np.median(lengths))


def _knots(view: Weighted, moments: Moments, count: int) -> Plan[tuple[Floats, bool]]:
    """At even quantiles. Where ties or long tails spoil those, some go to where the rows are sparse but far apart.

    Also says whether that was so.
    """

    def at(shares: Floats) -> Plan[Floats]:
        return np.array([moments.least, *(yield from quantiles(view, shares[1:-1].tolist())), moments.greatest])

    knots = yield from at(np.linspace(0, 1, count))
    if np.diff(knots).min() > _SAME_KNOT * (bulk := knots[-2] - knots[1]) and np.ptp(knots) < _LONG_TAILS * bulk:
        return knots, False
    tail = np.append(0, np.geomspace(1, max(moments.weight / 100, 1), 12)) / max(moments.weight - 1, 2)
    shares = np.unique(np.concatenate([tail, np.linspace(0, 1, 10 * count), 1 - tail]))
    found = yield from at(shares)
    weights = np.diff(shares) ** 0.6 * np.diff(found) ** 0.4
    for _ in range(count):
        weights = np.minimum(weights, weights.sum() / min(count - 1, int(np.count_nonzero(weights))))
    untied = np.diff(shares) * (weights > 0)
    weights = weights / weights.sum() + untied / untied.sum()
    through = np.append(0, np.cumsum(weights)) / weights.sum()
    places = np.abs(through - np.linspace(0, 1, count)[:, None] + 1e-7).argmin(1)
    gaps = np.flatnonzero(_are_gaps(np.diff(found)))
    knots = np.unique(found[np.concatenate([places, gaps, gaps + 1])])
    return knots[np.append(np.diff(knots) > _SAME_KNOT * np.median(np.diff(knots)), True)], True


def _by_roughness(knots: Floats, uneven: bool) -> tuple[Floats, Floats]:
    """Mixes of B-splines, one a column, whose second derivatives are orthogonal; and the cost of each."""
    padded, lengths = np.concatenate([[0] * 3, knots, [1] * 3]), np.diff(knots)
    slopes = np.diff(np.eye(len(knots) + 2), axis=0) * 3 / (padded[4:-1] - padded[1:-4])[:, None]
    bends = np.diff(slopes, axis=0) * 2 / (padded[4:-2] - padded[2:-4])[:, None]
    if uneven:
        # One price for bending cannot suit both a crowded end and a long tail, so it goes by the knots' spacing.
        lengths = lengths * np.where(_are_gaps(lengths), 1, lengths / np.median(lengths)) ** 2
    overlaps = np.diag(np.append(lengths, 0) + np.append(0, lengths)) / 3 + np.diag(lengths, -1) / 6
    _, sizes, mixes = np.linalg.svd(np.linalg.cholesky(overlaps).T @ bends, full_matrices=False)
    line = (padded[1:-3] + padded[2:-2] + padded[3:-1]) / 3
    return np.vstack([line, mixes[::-1]]).T, np.append(0.0, np.maximum(sizes[::-1], 1e-16 * sizes[0]) ** 2)


@dataclass(frozen=True)
class Fourier:
    """Random features whose products approach a Gaussian kernel (Rahimi and Recht, 2007), of standardised inputs."""

    width: int
    bandwidth: float
    """In standard deviations."""
    seed: int
    centres: tuple[float, ...] = ()
    spreads: tuple[float, ...] = ()
    lower: tuple[float, ...] = ()
    upper: tuple[float, ...] = ()
    means: tuple[float, ...] = ()

    function: ClassVar[str] = "rff"

    @property
    def costs(self) -> tuple[float, ...]:
        return (1.0,) * self.width

    @cached_property
    def _frequencies(self) -> Floats:
        draws = uniforms(stream(self.seed, "frequencies"), self.width // 2 * len(self.centres))
        return special.ndtri(draws + 2.0**-54).reshape(-1, len(self.centres)) / self.bandwidth

    def waves(self, x: Floats) -> Iterator[np.ndarray]:
        """In 32 bits: processors take those sines ten times as fast, and random features need no more."""
        standard = ((x.reshape(len(x), len(self.centres)) - self.centres) / self.spreads).T.astype(np.float32, "C")
        for frequency in self._frequencies.astype(np.float32):
            # Not by BLAS, whose rounding would depend on a row's place in its block.
            angles = reduce(iadd, (line * own for line, own in zip(standard, frequency, strict=True)))
            yield from (np.cos(angles), np.sin(angles))

    def columns(self, x: Floats) -> list[Floats]:
        return [np.subtract(wave, mean, dtype=float) for wave, mean in zip(self.waves(x), self.means, strict=True)]

    def slices(self, points: int) -> list[tuple[Floats, Floats]]:
        """Along each input, with the others at their means."""
        lines = np.linspace(self.lower, self.upper, points).T
        return [(x, np.where(np.arange(len(lines)) == at, x[:, None], self.centres)) for at, x in enumerate(lines)]

    def scaled(self, name: str, inputs: Sequence[Moments]) -> Fourier:
        if any(one.least == one.greatest for one in inputs):
            raise SteelyardError(f"Cannot fit {quoted(name)}: one of its inputs never varies.")
        lines = zip(*((m.mean, (m.squares / m.weight) ** 0.5, m.least, m.greatest) for m in inputs), strict=True)
        return self.restored(dict(zip(_FOURIER_STATE, [*lines, np.zeros(self.width)], strict=True)))

    def centred(self, view: Weighted) -> Plan[Fourier]:
        found = yield from summarise(view, partial(_Totals, self), "Centring the features")
        return replace(self, means=floats(found.sums / (found.weight or 1)))

    def restored(self, saved: dict[str, Any]) -> Fourier:
        state: dict[str, Any] = {name: floats(saved[name]) for name in _FOURIER_STATE}
        return replace(self, **state)


_FOURIER_STATE = ("centres", "spreads", "lower", "upper", "means")


class _Totals:
    def __init__(self, curve: Fourier) -> None:
        self._curve, self.sums, self.weight = curve, np.zeros(curve.width), 0.0

    def update(self, block: tuple[Floats, Floats]) -> None:
        self.sums += [block[1] @ wave for wave in self._curve.waves(block[0])]
        self.weight += float(block[1].sum())

    def merge(self, other: Self) -> None:
        self.sums += other.sums
        self.weight += other.weight
