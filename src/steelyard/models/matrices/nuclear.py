"""Nuclear-norm minimisation by accelerated proximal gradient (Toh and Yun, 2010).

Each step shrinks the singular values of a matrix that is low rank plus sparse, and is never formed. One round of
subspace iteration from the last step's vectors finds them. With a finite threshold the loss is Huber's, which is what
is left of principal component pursuit's once its sparse part is minimised out.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from steelyard.contracts.arrays import Floats, Singles
from steelyard.contracts.plan import Plan
from steelyard.kernels.factors import add_pulls
from steelyard.kernels.hashing import stream
from steelyard.kernels.vectors import sized
from steelyard.models.matrices.alternating import Alternating
from steelyard.models.matrices.entries import Band, Entries
from steelyard.models.matrices.factors import BIASES, Factors, blank_lines, random_lines
from steelyard.models.matrices.solver import Aim, Effort, Solver

_STEPS_A_SWEEP, _EASING, _BIAS_ROUNDS = 5, 0.7, 10
# What the guess at the loss's curvature is multiplied by: after a good step, and a bad one with and without momentum.
_BOLDER, _WARIER, _MUCH_WARIER = 0.93, 1.25, 2.0


@dataclass(frozen=True, eq=False)
class _Point:
    """The columns' factors are orthonormal, and go on beyond the rank. The rows' carry the singular values."""

    lines: tuple[Singles, Singles]
    sizes: Floats


def _whitening(lines: Singles) -> Floats:
    """What makes these columns orthonormal, or zero where they are dependent."""
    square = (lines.T @ lines).astype(float)
    eased = np.where(square.diagonal() > 1e-30, square.diagonal(), np.inf) ** -0.5
    sizes, vectors = np.linalg.eigh(square * eased * eased[:, None])
    return eased[:, None] * vectors * np.where(sizes > 1e-5, sizes, np.inf) ** -0.5


def _pulls(
    lines: tuple[Singles, Singles],
    others: tuple[Singles, Singles, Singles],
    used: int,
    terms: tuple[float, float, float],
    band: Band,
) -> tuple[Singles, float, float]:
    now, before = lines[0][band.ids], lines[1][band.ids]
    sums = np.zeros_like(now)
    return sums, *add_pulls(band.ordered, used, (now, before, sums), others, terms, sized(now.shape[1]))


def _turned(lines: Singles, turn: Floats, biases: Singles) -> Singles:
    whole = np.zeros((lines.shape[1],) * 2, np.float32)
    whole[:, BIASES:] = turn
    found = np.matmul(lines, whole, out=blank_lines(len(lines), len(whole) - BIASES))
    found[:, :BIASES] = biases[:, :BIASES]
    return found


class Nuclear(Solver):
    def __init__(self, entries: Entries, key: np.uint64) -> None:
        super().__init__(entries, key)
        fullest = (own.counts().max() / length for own, length in zip(entries.sides, entries.shape[::-1], strict=True))
        self._curvature = float(np.clip(max(fullest), 1e-9, 1))

    def solve(self, start: Factors, aim: Aim, effort: Effort) -> Plan[Factors]:
        for _ in range(min(effort.steps // 3, _BIAS_ROUNDS) or 1):
            start, effort = (yield from self._descend(start, aim, effort)), replace(effort, start=0.0)
            if not any(aim.variances):
                break
            start, gained = yield from Alternating(self.entries, self.key).sweep(
                start, replace(aim, rank=0), effort.used
            )
            if gained <= effort.tolerance:
                break
        return start

    def _begun(self, start: Factors, rank: int) -> _Point:
        start = start.first(min(start.living, rank))
        (rows, columns), spare = start.factors, blank_lines(0, rank).shape[1] - BIASES - start.rank
        columns = np.hstack([columns, random_lines(stream(self.key, "basis", start.rank), len(columns), spare)])
        basis, triangle = np.linalg.qr(columns)
        factors = [rows @ triangle[:, : start.rank].T, basis]
        padded = [np.pad(own, ((0, 0), (0, columns.shape[1] - own.shape[1]))) for own in factors]
        return _Point(start.with_factors(padded).lines, start.sizes)

    def _descend(self, start: Factors, aim: Aim, effort: Effort) -> Plan[Factors]:
        now = before = self._begun(start, aim.rank)
        loss, squares, run, quiet, self.converged = np.inf, 0.0, 0, 0, False
        for step in range(effort.steps * _STEPS_A_SWEEP):
            penalty, momentum = max(aim.penalty, effort.start * _EASING**step), max(run - 1, 0) / (run + 2)
            points, terms = (now, before), (aim.centre, momentum, aim.threshold)
            # A step is judged by the next one's pass, which finds its loss at no cost.
            left, found, clipped = yield from self._product(0, points, now.lines[1], effort.used, terms)
            gain = loss - found + 2 * penalty * (before.sizes.sum() - now.sizes.sum())
            enough = effort.tolerance * clipped + 1e-12 * self.entries.count()
            quiet = quiet + 1 if abs(gain) <= enough and penalty == aim.penalty else 0
            if not gain >= -min(enough, 1e-5 * clipped) and run:
                self._curvature = min(self._curvature * (_WARIER if run > 2 else _MUCH_WARIER), 1)
                now, run, loss = before, 0, np.inf
                continue
            loss, squares = found, clipped
            if quiet > 1:
                before, self.converged = now, True
                break
            right, _, _ = yield from self._product(1, points, left, effort.used, terms)
            now, before, run = self._shrunk(left, right, now, penalty / self._curvature, aim.rank), now, run + 1
            self._curvature *= _BOLDER
        noise = squares / max(self.entries.count(effort.used), 1)
        return Factors(before.lines, before.lines[0].shape[1] - BIASES, noise).first(aim.rank).balanced()

    def _product(
        self, side: int, points: tuple[_Point, _Point], basis: Singles, used: int, terms: tuple[float, float, float]
    ) -> Plan[tuple[Singles, float, float]]:
        """A gradient step from beyond the present point, times a basis whose first two columns are ignored."""
        lines, others = ((points[0].lines[at], points[1].lines[at]) for at in (side, 1 - side))
        task = partial(_pulls, lines, (*others, basis), used, terms)
        parts, losses, squares = zip(*(yield from self.entries.on_bands(side, task, "Fitting")), strict=True)
        found = np.concatenate(parts, out=blank_lines(len(lines[0]), basis.shape[1] - BIASES))
        found /= self._curvature
        for own, other, share in zip(lines, others, (1 + terms[1], -terms[1]), strict=True):
            if share:
                turn = share * (other.T @ basis)
                turn[:BIASES] = 0
                found += own @ turn
        found[:, :BIASES] = 0
        return found, sum(losses), sum(squares)

    @staticmethod
    def _shrunk(left: Singles, right: Singles, like: _Point, by: float, rank: int) -> _Point:
        whitening, wide = _whitening(left), right.astype(float)
        squares, vectors = np.linalg.eigh(whitening.T @ (wide.T @ wide) @ whitening)
        sizes, turn = np.sqrt(np.maximum(squares[: BIASES - 1 : -1], 0)), whitening @ vectors[:, : BIASES - 1 : -1]
        shrunk = np.maximum(sizes - by, 0) * (np.arange(len(sizes)) < rank)
        columns = _turned(right, turn / np.where(sizes > 1e-6 * sizes[0], sizes, np.inf), like.lines[1])
        return _Point((_turned(left, turn * shrunk, like.lines[0]), columns), shrunk)
