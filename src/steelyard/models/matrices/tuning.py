"""Choosing the rank and the penalty on entries that are held out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from steelyard.contracts.arrays import Singles
from steelyard.contracts.plan import Plan
from steelyard.kernels.entries import CALIBRATION, PURPOSES, TRAINING, TUNING
from steelyard.kernels.hashing import stream, uniforms
from steelyard.models.matrices.alternating import Alternating
from steelyard.models.matrices.entries import Entries
from steelyard.models.matrices.factors import Factors
from steelyard.models.matrices.ranking import best_columns, ranking_scores
from steelyard.models.matrices.solver import Aim, Effort, Solver

# Each fills its lines.
RANKS = (14, 30, 62, 126)
LEAST_HELD = 20
_EMPHASES = (1.0, 4.0, 16.0, 64.0)
_RANKED_ROWS, _RANKED = 2000, 50
_SLOW_FALL, _FALL, _FAST_FALL, _LEAST_SHARE = 0.8, 0.7, 0.4, 1e-5
# Shares of the score: a gain that counts, a loss that dropping components may cost, and a gain that settles the rank.
_GAIN, _NEAR, _CLEAR = 5e-4, 0.02, 0.01
_THRESHOLD_ROUNDS = _VARIANCE_ROUNDS = 30
# The fit that is calibrated is then carried on with more entries, and so can end this many times sooner.
_REHEARSAL = 10
_GAP, _GAPS_TRIED = 4, 2
_RANKING_TRIAL, _RANKING_GAIN, _SURE = Effort(TUNING, 2e-4, 6), 5e-3, 1.5
_TRIAL, _MOST_SWEEPS, _BIAS_SWEEPS = Effort(TUNING, 2e-3, 4), 100, 2


@dataclass(frozen=True)
class Wishes:
    """What the user has fixed, in the units in which values are kept."""

    solver: type[Solver]
    rank: int | None
    penalties: Sequence[float]
    implicit: bool
    emphasis: float | None
    robust: bool
    threshold: float | None
    tolerance: float


@dataclass(frozen=True, eq=False)
class Trial:
    factors: Factors
    aim: Aim
    score: float


@dataclass(frozen=True, eq=False)
class Solved:
    factors: Factors
    rehearsal: Factors
    """The same, but blind to the entries that are for calibration."""
    aim: Aim
    converged: bool
    tried: list[tuple[Aim, float]] = field(default_factory=list)


def _variance(counts: Singles, biases: Singles, noise: float, variance: float) -> float:
    """Of the true biases, by MacKay's updates, from those that were shrunk as if they had this one."""
    sizes, places = np.unique(counts[counts > 0], return_inverse=True)
    ids, noises = np.bincount(places), noise / sizes.astype(float)
    squares = np.bincount(places, np.square(biases[counts > 0])) * (1 + noises / variance) ** 2
    for _ in range(_VARIANCE_ROUNDS if len(ids) else 0):
        kept = variance / (variance + noises)
        variance = max(squares @ kept**2 / (ids @ kept), 1e-30)
    return float(variance)


def fit_biases(entries: Entries, centre: float, spread: float) -> Plan[tuple[Factors, Aim]]:
    """With the variance of each side's, by which an id with few entries is shrunk the most."""
    factors, solver = replace(Factors.empty(entries.shape), noise=spread), Alternating(entries, np.uint64(0))
    aim = Aim(centre=centre, variances=(spread / 5 + 1e-9,) * 2)
    for _ in range(_BIAS_SWEEPS):
        factors, _ = yield from solver.sweep(factors, aim, TUNING)
        sides = zip(entries.sides, factors.biases, aim.variances, strict=True)
        noise = max(factors.noise, 1e-8)
        rows, columns = (_variance(side.counts(TUNING), biases, noise, old) for side, biases, old in sides)
        aim = replace(aim, variances=(max(rows, 1e-6 * spread, 1e-9), max(columns, 1e-6 * spread, 1e-9)))
    return factors, aim


class Tuner:
    def __init__(self, entries: Entries, wishes: Wishes, key: np.uint64) -> None:
        self._entries, self._wishes, self._solver = entries, wishes, wishes.solver(entries, key)
        self._held, self._tried = entries.cells(TUNING), list[tuple[Aim, float]]()
        self._gain = _RANKING_GAIN if wishes.implicit else _GAIN
        self._score = self._ranking_loss(key) if wishes.implicit else self._error

    def _sizes(self, factors: Factors, aim: Aim) -> np.ndarray:
        return np.abs(self._held.values - aim.centre - factors.at(self._held))

    def _error(self, factors: Factors, aim: Aim) -> float:
        """The mean square; or if there may be outliers, that of the smaller half."""
        sizes = self._sizes(factors, aim)
        sizes = np.partition(sizes, len(sizes) // 2)[: len(sizes) // 2 + 1] if self._wishes.robust else sizes
        return float(sizes @ sizes / len(sizes)) + 1e-14

    def _ranking_loss(self, key: np.uint64) -> Callable[[Factors, Aim], float]:
        rows, chosen = np.unique(self._held.rows), np.zeros(self._entries.shape[0], bool)
        chosen[rows[np.argsort(uniforms(stream(key, "ranked"), len(rows)))[:_RANKED_ROWS]]] = True
        # With no intervals to calibrate, every held-out entry can help to choose.
        seen, wanted = self._entries.lists(TRAINING, TUNING, chosen), self._entries.lists(TUNING, PURPOSES, chosen)

        def loss(factors: Factors, aim: Aim) -> float:
            best = best_columns(factors.lines[0][chosen], factors.lines[1], seen, _RANKED)
            return 1 / (ranking_scores(best, wanted, _RANKED)[-1].mean() + 1e-9)

        return loss

    def _with_threshold(self, factors: Factors, aim: Aim) -> Aim:
        """The median size of a residual, which keeps the bias small even where outliers all lie on one side."""
        if not self._wishes.robust:
            return aim
        sizes = self._sizes(factors, aim) if len(self._held.rows) else np.ones(1)
        found = max(float(np.median(sizes)), 1e-3 * float(np.minimum(sizes, np.quantile(sizes, 0.9)).mean()), 1e-12)
        return replace(aim, threshold=self._wishes.threshold or found)

    def _edge(self, factors: Factors, aim: Aim) -> float:
        """About the largest singular value that the residuals would have, if they were all noise."""
        size = (1 + aim.emphasis) / 2 if aim.emphasis else min(np.sqrt(factors.noise), aim.threshold)
        return float(max(size, 1e-9) * sum(np.sqrt(self._entries.count() / count) for count in self._entries.shape))

    def solve(self, start: Factors, aim: Aim) -> Plan[Solved]:
        wishes, most = self._wishes, min(self._entries.shape)
        emphases = [wishes.emphasis] if wishes.emphasis else _EMPHASES if wishes.implicit else [0.0]
        ranks = sorted(
            {min(rank, most) for rank in (RANKS[wishes.implicit :] if wishes.rank is None else [wishes.rank])}
        )
        aim = self._with_threshold(start, replace(aim, rank=ranks[0], emphasis=emphases[0]))
        settled = wishes.rank == 0 or (wishes.rank is not None and len(wishes.penalties) == len(emphases) == 1)
        if settled or len(self._held.rows) < LEAST_HELD:
            aim = replace(aim, penalty=max(wishes.penalties, default=self._edge(start, aim) / 4))
            effort = Effort(CALIBRATION, _REHEARSAL * wishes.tolerance, _MOST_SWEEPS, self._edge(start, aim))
            factors = yield from self._solver.solve(start, aim, effort)
            for _ in range(_THRESHOLD_ROUNDS * wishes.robust):
                if 0.9 < (change := self._with_threshold(factors, aim).threshold / aim.threshold) < 1.1:
                    break
                # Halfway, since too small a threshold would let the penalty shrink the whole fit.
                penalty = aim.penalty * (1 if wishes.penalties else change**0.5)
                aim = replace(aim, threshold=aim.threshold * change**0.5, penalty=penalty)
                factors = yield from self._solver.solve(factors, aim, replace(effort, start=0.0))
        else:
            best = yield from self._search(Trial(start, aim, self._score(start, aim)), ranks, emphases)
            factors, aim = best.factors, best.aim
        final = yield from self._solver.solve(factors, aim, Effort(PURPOSES, wishes.tolerance, _MOST_SWEEPS))
        return Solved(final.first(final.living), factors, aim, self._solver.converged, self._tried)

    def _search(self, empty: Trial, ranks: Sequence[int], emphases: Sequence[float]) -> Plan[Trial]:
        best = None
        for emphasis in emphases:
            aim = replace(empty.aim, emphasis=emphasis)
            top = 1.5 * self._edge(empty.factors, aim)
            found = yield from self._descend(empty.factors, aim, self._ladder(top, _FALL), 4, top)
            if best and found.score > best.score:
                break
            best = found
        assert best
        if self._wishes.rank is not None:
            return best
        overall, idle = best, 0
        for rank in [*ranks[1:], None]:
            pruned = best if self._wishes.implicit else (yield from self._pruned(best))
            overall = min(overall, best, pruned, key=lambda trial: trial.score)
            if rank is None or pruned.score < (1 - _CLEAR) * best.score or best.factors.living < best.aim.rank:
                break
            # More components may want a larger penalty, and for implicit feedback a much larger one.
            top = max(best.aim.penalty / _SLOW_FALL, self._edge(empty.factors, best.aim) * self._wishes.implicit)
            ladder = self._ladder(top, _SLOW_FALL)
            wider = yield from self._descend(best.factors, replace(best.aim, rank=rank), ladder, 2)
            idle = idle + 1 if wider.score > (1 - _GAIN) * overall.score else 0
            if idle > 1 or wider.score > (1 + _CLEAR) * overall.score:
                break
            best = wider
        return overall if self._beats(overall, empty) else replace(empty, aim=replace(overall.aim, rank=0))

    def _beats(self, trial: Trial, empty: Trial) -> bool:
        """By more than chance would, as the best of many. Without biases there would be nothing else to predict by."""
        if not any(empty.aim.variances):
            return self._wishes.implicit or trial.score < empty.score
        gains = self._sizes(empty.factors, empty.aim) ** 2 - self._sizes(trial.factors, trial.aim) ** 2
        return bool(gains.mean() > _SURE * gains.std() / len(gains) ** 0.5)

    def _ladder(self, top: float, fall: float) -> Iterator[float]:
        usual = top * fall ** np.arange(int(np.log(_LEAST_SHARE) / np.log(fall)))
        return iter(sorted(self._wishes.penalties, reverse=True) or usual.tolist())

    def _descend(self, factors: Factors, aim: Aim, ladder: Iterable[float], least: int, top: float = 0) -> Plan[Trial]:
        """Down the penalties, each from the last one's fit, until they have stopped helping."""
        usual = _RANKING_TRIAL if self._wishes.implicit else _TRIAL
        best, idle, first, floor = None, 0, aim.threshold, 0.0
        for count, penalty in enumerate(ladder, 1):
            aim = self._with_threshold(factors, aim)
            if not self._wishes.penalties:
                # A residual pulls no harder than the threshold, so the penalty falls with that.
                penalty = max(penalty * (aim.threshold / first if self._wishes.robust else 1), floor)
            aim = replace(
                aim, penalty=penalty, noise=min((score for _, score in self._tried), default=0) * any(aim.variances)
            )
            # The user's penalties may be far apart.
            effort = replace(_TRIAL, steps=_MOST_SWEEPS, start=top) if self._wishes.penalties else usual
            factors, top = (yield from self._solver.solve(factors, aim, effort)), penalty
            trial = Trial(factors, aim, self._score(factors, aim))
            # A normal prior implies the noise's variance over a component's size, which is at most about one.
            floor = 0.0 if self._wishes.implicit else min(trial.score, penalty)
            self._tried.append((aim, trial.score))
            idle = 0 if not best or trial.score < (1 - self._gain) * best.score else idle + 1
            best = best if best and best.score <= trial.score else trial
            if count >= least and not self._wishes.penalties and (idle > 1 or trial.score > (1 + _NEAR) * best.score):
                break
        assert best
        return best

    def _pruned(self, trial: Trial) -> Plan[Trial]:
        """With only the components that matter, and so with less need to shrink them."""
        low, high = 0, trial.factors.living
        score = cache(lambda rank: self._score(trial.factors.first(rank), trial.aim))
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if score(middle) <= (1 + _NEAR) * trial.score else (middle, high)
        # Among many components of one size, each may matter little. They stay or go together.
        while (
            0 < high < trial.factors.living and score(high) - score(high + 1) > abs(score(high - 1) - score(high)) / 3
        ):
            high += 1
        # A gap in the spectrum shows the rank where the held-out entries are too few to.
        sizes = trial.factors.sizes[: trial.factors.living]
        gaps, found = np.flatnonzero(sizes[:-1] > _GAP * sizes[1:])[:_GAPS_TRIED] + 1, [trial]
        for rank in sorted({high, *gaps[gaps < high][-1:].tolist()} - {0, trial.aim.rank}):
            ladder, aim = self._ladder(trial.aim.penalty * _FALL, _FAST_FALL), replace(trial.aim, rank=rank)
            found.append((yield from self._descend(trial.factors.first(rank), aim, ladder, 1)))
        return min(found, key=lambda one: one.score)
