"""The error bars of one group's terms by resampling, or the reasons that they have none."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from steelyard.contracts.arrays import Flags, Floats
from steelyard.contracts.plan import Plan, map_tasks
from steelyard.kernels.hashing import permutation, stream, uniforms
from steelyard.procedures import limits
from steelyard.procedures.findings import LEAST_UNITS, Measures, too_few
from steelyard.procedures.resampling.blocks import BLOCKS_IN_SUBSET, block_length, left_out_in_turn
from steelyard.procedures.resampling.diagnostic import diagnose, ignores_weights
from steelyard.procedures.resampling.pools import LEAST_HELD
from steelyard.procedures.resampling.schemes import Chunk, Replicates, Resampler

SHARED_REPLICATES = 200
_SMALL_DATA = 20_000
_LEAST_SUBSET, _UNITS_A_TERM = 1000, 50
_JACKKNIFE_SETS = 200
_UNEVEN_SUBSETS = 48
_STRAY = 8
_NOTABLE_BIAS = 0.01
_TOO_BIASED = "on the rows that fit in memory it is too biased"
_USUAL_INTERVAL = {"bootstrap": "bca", "subsampling": "basic", "m-out-of-n": "basic"}


@dataclass(frozen=True, eq=False)
class Judgement:
    measures: Measures
    """By term."""
    replicates: Replicates | None = None
    block: float | None = None
    span: float = 0.0
    """The time that a block takes."""


def judge(resampler: Resampler, estimates: Floats, bias: Floats | None, unit: str) -> Plan[Judgement]:
    """`bias` is what had to be taken off an estimate that was pieced together from chunks."""
    judgement = yield from _judge(resampler, estimates, bias, unit)
    if bias is not None:
        measures = judgement.measures
        doubtful = np.isnan(measures.error) & (np.abs(bias) > _NOTABLE_BIAS * np.abs(estimates))
        measures.note[doubtful] = None
        _refuse_for_memory(measures, doubtful, _TOO_BIASED, pieced=True)
    return judgement


def _judge(resampler: Resampler, estimates: Floats, bias: Floats | None, unit: str) -> Plan[Judgement]:
    options, terms = resampler.options, len(estimates)
    measures, every = Measures.of(estimates, np.full(terms, resampler.pool.rows)), np.ones(terms, bool)
    if np.isnan(measures.estimate).all() and resampler.pool.whole:
        return Judgement(measures)
    if not resampler.pool.whole and not (resampler.pool.chunks and resampler.first().sample.count >= LEAST_HELD):
        measures.note[:] = None
        _refuse_for_memory(measures, every, f"too few {unit}s fit in memory at once", pieced=bias is not None)
        return Judgement(measures)
    if options.inference == "none":
        return Judgement(measures)
    chunk = resampler.first()
    units = chunk.population.sum()
    if unit == "cluster" and resampler.pool.whole:
        measures.clusters[:] = units
    if units < LEAST_UNITS:
        measures.withhold(every, too_few(unit)(units))
        return Judgement(measures)

    least: float = max(_LEAST_SUBSET, _UNITS_A_TERM * terms)
    even = chunk.sample.even_size * units / chunk.sample.size
    if chunk.sample.timed and options.inference != "subsampling":
        block = options.block_length or (yield from block_length(chunk))
        if block > (1 if options.block_length else 1 / 4) * chunk.sample.count:
            measures.withhold(every, "the series is too short for how long its dependence lasts")
            return Judgement(measures)
        least, even = max(least, BLOCKS_IN_SUBSET * block), even / block
        resampler = replace(resampler, block=block)
    resampler = replace(resampler, least=least if options.inference in ("auto", "blb") else 0)

    unmoved = "weights do not move it, as with a maximum or a function that ignores them, so it cannot be resampled"
    measures.withhold(ignores_weights(resampler, terms), unmoved)
    uneven = False
    if options.diagnostic:
        diagnosis = yield from diagnose(resampler, ~measures.note.astype(bool))
        measures.withhold(
            diagnosis.failed, "the bootstrap diagnostic failed: a few rows decide it, or it moves in jumps"
        )
        uneven = diagnosis.uneven
    if (refused := measures.note.astype(bool)).all():
        return Judgement(measures)

    replicates = yield from resampler.run(_scheme(resampler), _UNEVEN_SUBSETS * uneven)
    measures.error, measures.df = replicates.errors, np.clip(replicates.df, 1, max(even - 1, 1))
    if options.inference == "auto" and replicates.scheme == "bootstrap" and len(chunk.population) == 1:
        measures.error = measures.error * np.sqrt(even / max(even - 1, 1))
    measures.lower, measures.upper = yield from _limits(resampler, replicates, measures)
    _check(measures, replicates, bias)
    measures.withhold(refused, "")
    times, span = chunk.problem.units.times, 0.0
    if times is not None:
        span = float(np.ptp(times)) * (resampler.block or replicates.size / BLOCKS_IN_SUBSET) / chunk.sample.count
    return Judgement(measures, replicates, resampler.block, span)


def _scheme(resampler: Resampler) -> str:
    options, chunk = resampler.options, resampler.first()
    if options.inference != "auto":
        return options.inference
    small = chunk.sample.count <= _SMALL_DATA or 2 * resampler.subset_size(chunk) > chunk.sample.size
    return "bootstrap" if small and resampler.pool.whole and not (options.gamma or options.subsets) else "blb"


def _limits(resampler: Resampler, replicates: Replicates, measures: Measures) -> Plan[Floats]:
    options, roots, estimates = resampler.options, replicates.roots, measures.estimate
    interval = options.interval or _USUAL_INTERVAL.get(options.inference, "t")
    if interval == "bca":
        acceleration = yield from _acceleration(resampler.first())
        return estimates + limits.accelerated_points(roots, acceleration, options.confidence)
    apart = replicates.batches if replicates.scheme == "blb" else [replicates]
    points = np.mean([limits.tail_points(some.roots, options.confidence) for some in apart], axis=0)
    if interval != "t":
        return estimates + (points if interval == "percentile" else -points[::-1])
    # Skewness that the replicates' own noise could explain is no reason to stretch.
    skew = limits.skew_of((roots - roots.mean(0)).T) * np.sqrt(len(roots))
    skew = np.sign(skew) * np.clip(np.abs(skew) - np.sqrt(6 / len(roots)), 0, 1)
    ends = limits.skewed_limits(estimates, measures.error, measures.df, skew, options.confidence)
    if replicates.scheme != "bootstrap":
        return ends
    return np.array([np.minimum(ends[0], estimates + points[0]), np.maximum(ends[1], estimates + points[1])])


def _acceleration(chunk: Chunk) -> Plan[Floats]:
    """From the jackknife, of sets of units if they are many. Counted rows have too little skewness to find so."""
    sample = chunk.sample
    count = min(sample.count, _JACKKNIFE_SETS)
    if sample.copies is not None or count < 3:
        return np.zeros(1)
    places = np.arange(sample.count)
    sets = places * count // sample.count if sample.timed else permutation(sample.key, sample.count) % count
    values = yield from left_out_in_turn(chunk, sample, sets, count)
    return limits.skew_of((values.mean(0) - values).T) / 6


def _refuse_for_memory(measures: Measures, terms: Flags, reason: str, pieced: bool) -> None:
    """An estimate that was pieced together from such chunks is no better than its interval."""
    measures.withhold(terms, f"{reason}. Raise memory_limit")
    measures.estimate[terms & pieced] = np.nan


def _check(measures: Measures, replicates: Replicates, bias: Floats | None) -> None:
    undefined = (~np.isfinite(replicates.roots)).mean(0)
    note = "it is undefined in {:.1%} of the resamples: it rests on too few rows"
    measures.withhold(undefined > 0, note.format, undefined)
    rounding = 1e-11 * np.abs(measures.estimate)
    if bias is not None:
        biased = np.abs(bias) > 2 * measures.error + rounding
        _refuse_for_memory(measures, biased, _TOO_BIASED, pieced=True)
    if replicates.scheme == "blb":
        gaps = np.abs([batch.centre - measures.estimate for batch in replicates.batches]).max(0)
        stray = gaps > _STRAY * measures.error * np.sqrt(replicates.population / replicates.size) + rounding
        measures.withhold(stray, "subsets are too small to show how it varies. Raise gamma, or use the bootstrap")
    flat = measures.error <= rounding / 1000
    measures.withhold(
        flat & np.isin(measures.estimate, (0, 1)), "no resample differs from the rest, so its error is unknown"
    )
    measures.remark(flat, "no resample differs from the rest, so the interval has no width")


def shared_replicates(resampler: Resampler, terms: int, span: float) -> Plan[Floats]:
    """Each term on random halves of the clusters, which are the same halves for every group.

    In time, the clusters are stretches of length `span`.
    """
    if not resampler.pool.whole or not resampler.pool.chunks:
        return np.full((terms, SHARED_REPLICATES), np.nan)
    chunk = resampler.first()
    solved, units = chunk.solve(chunk.sample), chunk.problem.units
    clusters = units.clusters if units.times is None else np.floor(units.times / span).view(np.uint64)
    assert clusters is not None

    def on_half(number: int) -> Floats:
        # Weights of a half and one and a half cannot leave a small group without rows.
        chosen = uniforms(stream(resampler.options.seed, "halves", number), clusters) < 0.5
        return solved.again(np.where(chosen, 1.5, 0.5)[None])[0]

    values = np.array((yield from map_tasks([partial(on_half, n) for n in range(SHARED_REPLICATES)], "Pairing groups")))
    return np.nan_to_num(values - values.mean(0)).T
