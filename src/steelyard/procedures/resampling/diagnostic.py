"""Whether resampling can be trusted for these terms on these rows.

After Kleiner, Talwalkar, Agarwal, Stoica and Jordan (2013): on many small disjoint subsets, the truth is at hand,
as the spread of their estimates. The bootstrap of each subset must come near it, or come nearer as they grow.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from steelyard.contracts.arrays import Flags, Floats
from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.plan import Plan, map_tasks
from steelyard.kernels.hashing import stream, uniforms
from steelyard.procedures.resampling.schemes import Resampler

_SUBSETS, _FIRST_SUBSETS, _LEAST_SUBSETS = 100, 25, 10
_REPLICATES = 20
_SMALLEST, _AMPLE, _LARGEST = 50, 500, 10_000
_UNITS_A_TERM, _BLOCKS = 50, 20
_CLEAR, _SCATTER, _DEVIATION = 0.27, 0.5, 0.25
_PROBES, _PROBED_UNITS = 12, 2000


def _attempt(compute: Callable[[], Floats]) -> Floats | None:
    """A function that cannot cope with these few rows, or these odd weights, may still be sound."""
    try:
        return compute()
    except SteelyardError:
        return None


def ignores_weights(resampler: Resampler, terms: int) -> Flags:
    """Terms that change with the rows but not with their weights. No resample can show how those vary."""
    chunk = resampler.first()

    def probe(number: int) -> Floats:
        part = chunk.sample.part(number, int(min(max(_PROBED_UNITS, _UNITS_A_TERM * terms), chunk.sample.size // 2)))
        solved = chunk.problem.at(part.rows, part.weights(part.sizes))
        favoured = uniforms(stream(part.key, "probe"), _PROBES * part.count).reshape(_PROBES, -1) < 0.2
        weights = part.by_row(part.unit_weights(part.sizes) * (1 + 19 * favoured))
        return np.array([solved.values, (solved.again(weights) == solved.values).all(0)])

    first, second = (_attempt(partial(probe, number)) for number in range(2))
    if first is None or second is None:
        return np.zeros(terms, bool)
    return (first[1] == 1) & (second[1] == 1) & (first[0] != second[0])


@dataclass(frozen=True, eq=False)
class Diagnosis:
    failed: Flags
    uneven: bool = False
    """Whether subsets differ so much that many are needed."""


def diagnose(resampler: Resampler, wanted: Flags) -> Plan[Diagnosis]:
    """Of the `wanted` terms. Data too small to cut into subsets is not judged."""
    held, terms = resampler.first().sample.size, len(wanted)
    size = max(
        np.clip(held / _SUBSETS, min(_AMPLE, held / 20), _LARGEST), _SMALLEST, terms * min(10 * terms, _UNITS_A_TERM)
    )
    size = int(
        max(size, _BLOCKS * (resampler.block or 0), 5 * (len(resampler.first().population) > 1) * _thinnest(resampler))
    )
    count = min(_SUBSETS, int(held // size))
    if count < _LEAST_SUBSETS or not wanted.any():
        return Diagnosis(np.zeros(terms, bool))

    def measure(size: int, numbers: range) -> Plan[list[Floats]]:
        work = [partial(_attempt, partial(_own_bootstrap, resampler, size, number)) for number in numbers]
        return [one for one in (yield from map_tasks(work, "Checking the bootstrap")) if one is not None]

    found = yield from measure(size, range(min(count, _FIRST_SUBSETS)))
    if len(found) < _LEAST_SUBSETS:
        return Diagnosis(np.zeros(terms, bool))
    scatter, astray = _judge(found)
    if not (wanted & (astray | ~(scatter <= _CLEAR))).any():
        return Diagnosis(np.zeros(terms, bool))
    found += yield from measure(size, range(_FIRST_SUBSETS, count))
    scatter, astray = _judge(found)
    # Even a median's bootstrap scatters widely on very few rows.
    limit = _SCATTER * max(1000 / size, 1) ** 0.2
    failed = wanted & (astray | ~(scatter <= limit))
    if (near := failed & ~astray & (scatter < 1.5 * limit)).any():
        smaller = []
        for divisor in (2, 4):
            found = yield from measure(size // divisor, range(count))
            smaller.append(_judge(found)[0] if len(found) >= _LEAST_SUBSETS else scatter)
        half, quarter = smaller
        failed &= ~(near & (scatter < half) & (half < quarter) & (scatter < 0.75 * quarter))
    return Diagnosis(failed, bool((scatter[wanted & ~failed] > _CLEAR).any()))


def _thinnest(resampler: Resampler) -> float:
    """One over the share of the smallest stratum."""
    sizes = resampler.first().sample.sizes
    return float(sizes.sum() / sizes[sizes > 0].min())


def _own_bootstrap(resampler: Resampler, size: int, number: int) -> Floats:
    """A subset's estimates, and their errors from resamples of its own size."""
    chunk = resampler.first()
    part = chunk.sample.part(number, size)
    population = chunk.sample.sizes * size / chunk.sample.size
    solved = chunk.problem.at(part.rows, part.weights(population))
    roots = resampler.roots(part, solved, population, part.key, range(_REPLICATES))
    return np.array([solved.values, roots.std(0, ddof=1)])


def _judge(found: list[Floats]) -> tuple[Floats, Flags]:
    """How much the subsets' errors scatter, as a share of their mean; and whether they miss the truth on average."""
    estimates, errors = np.moveaxis(np.array(found), 1, 0)
    truth, typical = estimates.std(0, ddof=1), np.sqrt((errors * errors).mean(0))
    constant = np.maximum(truth, typical) <= 1e-12 * np.abs(estimates).max(0)
    # So few replicates make even equal errors scatter.
    scatter = np.sqrt(np.maximum(errors.var(0, ddof=1) / errors.mean(0) ** 2 - 1 / (2 * _REPLICATES - 2), 0))
    chance = (3 + np.log10(len(truth))) / np.sqrt(2 * len(found))
    return np.where(constant, 0.0, scatter), ~constant & (np.abs(np.log(typical / truth)) > _DEVIATION + chance)
