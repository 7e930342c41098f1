"""Drawing a sample of a source, and the roles that make any plan allow for how it was drawn.

The source is divided evenly, and a stretch is taken at random from each division. Stretches count as clusters.
There is no finite-population correction: what it would take off is about the error that all the rows still have.
"""

import ast
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import polars as pl

from steelyard.contracts.excerpt import STRATUM, UNIT, WEIGHT, Excerpt, Extent, Stretch
from steelyard.contracts.plan import Plan
from steelyard.contracts.source import NO_INTENT, Glanced, Intent, Source, Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.expression import Expression
from steelyard.design.population import Population, survey_population
from steelyard.design.rows import Roles
from steelyard.design.structure import Structure
from steelyard.kernels.hashing import stream, uniforms
from steelyard.procedures.options import Options
from steelyard.procedures.stopping.screening import Suspect
from steelyard.sources.cutting import count, divide
from steelyard.sources.spool import frame_table

_LEAST_STRETCHES, _MOST_STRETCHES = 32, 1024
_LEAST_GRAIN = 2000
# Suspects are sampled this much more densely than the rest, and their rows are dealt into this many units.
_DENSER, _SUSPECT_UNITS = 4, 64
_FEW_REPLICATES = 60
_LEAST_HEADS = 20


class Sampled(Glanced):
    def __init__(self, source: Source, excerpt: Excerpt) -> None:
        super().__init__(source)
        self.excerpt = excerpt
        self.opening_seconds = 0.0

    def open(self, columns: Sequence[str], workspace: Workspace, intent: Intent = NO_INTENT) -> Table:
        stored = [name for name in columns if name not in (UNIT, WEIGHT, STRATUM)] or self.columns[:1]
        started = time.monotonic()
        table = self._source.open(stored, workspace, replace(intent, excerpt=self.excerpt))
        self.opening_seconds = time.monotonic() - started
        return table

    @staticmethod
    def weighted(given: Roles) -> Roles:
        weight: ast.expr = ast.Name(WEIGHT)
        if own := given.get("sampling_weights"):
            weight = ast.BinOp(own.tree, ast.Mult(), weight)
        return {**given, "sampling_weights": Expression(own.text if own else "sampling", weight)}

    def roles(self, given: Roles, strata: bool) -> list[Roles]:
        """Those under which the sampling's error is found; and with clusters, those under which theirs is."""
        weighted = self.weighted(given)
        unit: ast.expr = ast.Name(UNIT)
        for role in ("cluster", "strata"):
            if role in given:
                # Rows that lack it are still dropped.
                missing = ast.Call(ast.Name("is_null"), [given[role].tree], [])
                unit = ast.Call(ast.Name("where"), [missing, ast.Constant(None), unit], [])
        sampling = {role: one for role, one in weighted.items() if role != "strata"}
        sampling["cluster"] = Expression(
            next((given[r].text for r in ("cluster", "strata") if r in given), "stretch"), unit
        )
        if strata and any(stretch.stratum for stretch in self.excerpt.stretches):
            sampling["strata"] = Expression("suspects", ast.Name(STRATUM))
        return [sampling, *[weighted] * ("cluster" in given)]

    def options(self, given: Options, resampled: bool) -> Options:
        """The first rows of a few row groups say nothing of the error."""
        extent = self.excerpt.extent
        if given.inference == "none" or (self.excerpt.heads and extent.rows < _LEAST_HEADS * extent.grain):
            return Options("none", given.confidence, given.seed)
        return Options(
            "auto",
            given.confidence,
            given.seed,
            replicates=_FEW_REPLICATES if resampled else None,
            diagnostic=given.diagnostic,
        )

    def units(self) -> Table:
        """One row for each unit that was drawn, whether or not any of its rows turn out to count."""
        pairs = {
            (one.unit + at, one.stratum) for one in self.excerpt.stretches for at in range(min(one.units, count(one)))
        }
        return frame_table(pl.DataFrame(sorted(pairs), [UNIT, STRATUM], orient="row"))

    def method(self, given: Roles) -> str:
        own = f", and by {given['cluster'].text}" if "cluster" in given else ""
        units = len({stretch.unit for stretch in self.excerpt.stretches if not stretch.stratum})
        return f"clustered by the {units:,} stretches that were read{own}"


def with_every_unit(population: Population, units: Table) -> Plan[Population]:
    """A stretch in which no row meets the condition is a zero, on which the error of a total rests."""
    roles = {"cluster": UNIT} | ({"strata": STRATUM} if "strata" in population.structure.roles else {})
    drawn = yield from survey_population(
        units, Structure((), {r: Expression(n, ast.Name(n)) for r, n in roles.items()})
    )
    return replace(
        drawn,
        structure=population.structure,
        groups=population.groups,
        labels=population.labels,
        group_rows=population.group_rows,
    )


def share_of(excerpt: Excerpt) -> float:
    return sum(map(count, excerpt.stretches)) / excerpt.extent.length


def decoded_share(excerpt: Excerpt) -> float:
    """Of all the rows, counting those that lie before a stretch in its row group."""
    extent, stretches = excerpt.extent, excerpt.stretches
    before = (
        sum(not stretch.stratum for stretch in stretches) * extent.grain / extent.rows / (10 if excerpt.heads else 2)
    )
    return min(before + sum(stretch.stop - stretch.start for stretch in stretches) / extent.length, 1.0)


def stretch_count(extent: Extent, share: float, longest: float) -> int:
    """Few enough that reaching them costs no more than using them, unless they would then be too long."""
    rows = share * extent.rows
    # Where every row group is reached anyway, further stretches cost nothing.
    grain = extent.grain if extent.rows > _LEAST_STRETCHES * extent.grain / 2 else 0
    cheap = np.clip(rows // max(grain, _LEAST_GRAIN), _LEAST_STRETCHES, _MOST_STRETCHES)
    return int(max(cheap, min(rows // longest, 100 * _MOST_STRETCHES)))


def draw(extent: Extent, share: float, units: int, suspects: Sequence[Suspect], seed: int) -> Excerpt:
    """This share of the rows outside the suspects, which are in order and apart; and more of theirs."""
    key = stream(seed, "stretches", int(1 / share))
    chances = uniforms(key, units + len(suspects)).tolist()
    starts, stops = [0, *(one.stop for one in suspects)], [*(one.start for one in suspects), extent.length]
    lengths = [stop - start for start, stop in zip(starts, stops, strict=True)]
    rest, drawn = sum(lengths), []
    for unit, (start, stop) in enumerate(pairwise(rest * division // units for division in range(units + 1))):
        length = max(round(share * (stop - start)), 1)
        first, weight = start + int(chances[unit] * (stop - start)), (stop - start) / length
        # It wraps round its division, so that every row has the same chance.
        drawn += [Stretch(start, first + length - (stop - start), weight, unit)] * (first + length > stop)
        drawn.append(Stretch(first, min(first + length, stop), weight, unit))
    stretches = [
        replace(one, start=one.start + starts[gap], stop=one.stop + starts[gap])
        for gap, own in divide(lengths, drawn).items()
        for one in own
    ]
    for suspect, chance in zip(suspects, chances[units:], strict=True):
        size = suspect.stop - suspect.start
        step = 1 if suspect.whole else max(min(int(1 / (_DENSER * share)), size // _SUSPECT_UNITS), 1)
        stratum, first = 1 + suspect.whole, suspect.start + int(chance * step)
        # Single rows would otherwise all fall into one unit.
        dealt = min(size, _SUSPECT_UNITS)
        unit = units + _SUSPECT_UNITS * stratum + len(stretches) % (_SUSPECT_UNITS - dealt + 1)
        stretches.append(Stretch(first, suspect.stop, step, unit, int(stratum), dealt, step))
    return Excerpt(extent, sorted(stretches, key=lambda stretch: stretch.start))
