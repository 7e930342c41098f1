"""Alternating least squares: each row's line is fitted to the columns' lines, and then the other way round.

A few conjugate-gradient steps stand in for each solve (Takács, Pilászy and Tikk, 2011). Balancing the factors after
every sweep makes the Hessians nearly diagonal, so that those steps go far.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from steelyard.contracts.arrays import Singles
from steelyard.contracts.plan import Plan
from steelyard.kernels.factors import improve_lines
from steelyard.kernels.hashing import stream
from steelyard.kernels.vectors import sized
from steelyard.models.matrices.entries import Band
from steelyard.models.matrices.factors import BIASES, Factors, blank_lines, random_lines
from steelyard.models.matrices.solver import Aim, Effort, Solver

_STEPS, _IMPLICIT_STEPS, _EASING = 2, 3, 0.35
_NURSED, _LEAST_NOISE = 2, 1e-8


def line_terms(side: int, others: Singles, aim: Aim, noise: float, bends: Singles) -> tuple[Singles, Singles]:
    """What `improve_lines` takes. `bends` is the mean square of the other side's lines, over entries."""
    terms, own = np.zeros((5, others.shape[1]), np.float32), slice(BIASES, BIASES + aim.rank)
    terms[0, own], terms[3, own], shared = aim.penalty, 1, others[:0]
    if aim.variances[side]:
        terms[0, side], terms[3, side] = max(noise, aim.noise, _LEAST_NOISE) / aim.variances[side], 1
    terms[1], terms[2], terms[4, :4] = bends, terms[0] + 1 - terms[3], (1, 0, -aim.centre, 1)
    if aim.emphasis:
        shared = others.T @ others
        terms[1], terms[2] = aim.emphasis * bends, terms[2] + shared.diagonal()
        terms[4, :4] = 0, aim.emphasis, 1, aim.emphasis
    return terms, shared


def _improved(
    lines: Singles, others: Singles, counts: Singles, used: int, terms: tuple[Singles, Singles], steps: int, band: Band
) -> tuple[Singles, Singles, float, float]:
    own = lines[band.ids].copy()
    loss, gain = improve_lines(band.ordered, used, own, others, *terms, steps, sized(own.shape[1]))
    return own, counts[band.ids] @ np.square(own), loss, gain


class Alternating(Solver):
    def solve(self, start: Factors, aim: Aim, effort: Effort) -> Plan[Factors]:
        factors, self.converged = self._seeded(start, aim), False
        if start.living < aim.rank and effort.start * _EASING <= aim.penalty:
            # Under the full penalty a new component would fade before it had found its direction.
            for _ in range(_NURSED):
                eased = replace(aim, penalty=aim.penalty * _EASING)
                factors = (yield from self.sweep(factors, eased, effort.used, rough=True))[0].balanced()
        for sweep in range(1, effort.steps + 1):
            penalty = max(aim.penalty, effort.start * _EASING**sweep)
            factors, gained = yield from self.sweep(
                factors, replace(aim, penalty=penalty), effort.used, penalty > aim.penalty
            )
            factors = factors.balanced()
            if penalty == aim.penalty and gained <= effort.tolerance:
                self.converged = True
                break
        return factors

    def _seeded(self, start: Factors, aim: Aim) -> Factors:
        """A component that is zero would stay so. One side of it is enough to begin from."""
        if (living := min(start.living, aim.rank)) == aim.rank:
            return start.first(aim.rank)
        (rows, columns), count = (own[:, :living] for own in start.factors), aim.rank - living
        noise = random_lines(stream(self.key, "seeds", living), len(columns), count)
        size = np.sqrt(aim.penalty * len(rows) / self.entries.count())
        return start.with_factors([np.pad(rows, ((0, 0), (0, count))), np.hstack([columns, size * noise])])

    def sweep(self, factors: Factors, aim: Aim, used: int, rough: bool = False) -> Plan[tuple[Factors, float]]:
        """Only the aim's rank of the factors moves. Also returns the gain, as a share of the loss."""
        lines, noise, count, gained = list(factors.lines), factors.noise, max(self.entries.count(used), 1), 0.0
        squares: Any = self.entries.sides[1].counts(used) @ np.square(lines[1])
        steps = 1 if rough or not aim.rank else _IMPLICIT_STEPS if aim.emphasis else _STEPS
        for side, own in enumerate(self.entries.sides):
            terms = line_terms(side, lines[1 - side], aim, noise, squares / count)
            task = partial(_improved, lines[side], lines[1 - side], own.counts(used), used, terms, steps)
            parts, each, losses, gains = zip(*(yield from self.entries.on_bands(side, task, "Fitting")), strict=True)
            lines[side] = np.concatenate(parts, out=blank_lines(len(lines[side]), factors.rank))
            noise, squares, gained = sum(losses) / count, sum(each), gained + sum(gains)
        return Factors((lines[0], lines[1]), factors.rank, noise), gained / count / max(noise, _LEAST_NOISE)
