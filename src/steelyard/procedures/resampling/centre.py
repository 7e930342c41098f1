"""A function's value on all the rows: directly, or else pieced together from chunks."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from steelyard.contracts.arrays import Floats
from steelyard.contracts.plan import Plan, map_tasks
from steelyard.models.statistics.functions import FunctionProblem, Outputs, Terms
from steelyard.procedures.resampling.schemes import Resampler


@dataclass(frozen=True, eq=False)
class Centre:
    terms: Terms
    estimates: Floats
    bias: Floats | None = None


def find_centre(resampler: Resampler) -> Plan[Centre]:
    """An average over chunks keeps the bias of one. That halves as the rows double, so the halves show its size."""
    pool = resampler.pool
    if not pool.chunks:
        return Centre(Terms(()), np.empty(0))

    def outputs(number: int) -> list[Outputs]:
        chunk = resampler.first() if pool.whole else resampler.chunk(number)
        assert isinstance(chunk.problem, FunctionProblem)
        samples = [chunk.sample] + ([] if pool.whole else [half for half in chunk.sample.halves() if half.count])
        return [chunk.problem.outputs(sample.rows, sample.weights(chunk.population)) for sample in samples]

    work = [partial(outputs, number) for number in range(len(pool.chunks))]
    found = yield from map_tasks(work, "Estimating", pool.chunk_bytes)
    terms = Terms.of([own[0] for own in found])
    if pool.whole:
        return Centre(terms, terms.values(found[0][0]))
    whole = np.array([terms.values(own[0]) for own in found])
    halves = np.array([np.mean([terms.values(half) for half in own[1:]], axis=0) for own in found])
    bias = np.average(halves - whole, 0, 1 / pool.scales)
    return Centre(terms, np.average(whole, 0, 1 / pool.scales) - bias, bias)
