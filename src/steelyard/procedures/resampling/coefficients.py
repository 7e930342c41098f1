"""A fit's error bars by resampling. Where resamples cannot show them, the sandwich of `auto` stays."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from steelyard.contracts.plan import Plan, Summary
from steelyard.contracts.source import Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.population import Population
from steelyard.design.rows import Roles
from steelyard.design.structure import Marker, Structure
from steelyard.kernels.hashing import stream
from steelyard.models.contract import Curvature, Refit, Scores, Solution
from steelyard.procedures.inference import Inference
from steelyard.procedures.options import Options
from steelyard.procedures.resampling.pools import LEAST_HELD, Drawn, Sizes, draw_pools
from steelyard.procedures.resampling.schemes import GAMMA, Replicates, Resampler, describe
from steelyard.procedures.uncertainty import Uncertainty
from steelyard.solvers.inverse import Sandwich

# A subset's errors run wide by about its coefficients over its rows.
_UNITS_A_COEFFICIENT = 100
_ROWS_A_THIN_TERM = 10
_GROWTH = 4
_CHUNKS = 8
_AGREEMENT = 1.4


def draw_for(refit: Refit, roles: Roles, share: float, options: Options, workspace: Workspace) -> Plan[Drawn]:
    """Every row if they fit in memory; otherwise, for BLB, a few subsets of this share of the units."""
    table, rows = refit.table, float(sum(refit.table.part_rows))
    structure = Structure((), {role: roles[role] for role in ("cluster", "frequency_weights") if role in roles})
    sizes = replace(Sizes.fitting(table, refit.columns, workspace), most_chunks=1)
    if options.inference == "blb":
        # A fit holds its rows in half the bytes that they are read in.
        sizes = replace(sizes, chunk=2 * sizes.whole, share=share, most_chunks=options.subsets or _CHUNKS)
    marker = Marker(structure, table.schema)
    return draw_pools(table, refit.columns, marker, Population.whole(structure, rows), sizes, options.seed, workspace)


def replicate(refit: Refit, drawn: Drawn, options: Options, least: float) -> Plan[Replicates]:
    resampler = Resampler(
        drawn.pools[0], refit.problem, options, stream(options.seed, "fit"), least, options.draws == "poisson"
    )
    return resampler.run(options.inference)


class Resampled(Inference):
    def __init__(self, sandwich: Inference, roles: Roles, options: Options, workspace: Workspace) -> None:
        self._sandwich, self._roles, self._options, self._workspace = sandwich, roles, options, workspace

    def survey(self, table: Table, roles: Roles) -> Plan[None]:
        return self._sandwich.survey(table, roles)

    def tolerance(self, rows: float) -> float:
        return self._sandwich.tolerance(rows)

    def summary(self, curvature: Curvature) -> Callable[[], Summary[Scores]] | None:
        return self._sandwich.summary(curvature)

    def allowed_drift(self, leverage: float, gathered: Any = None) -> float:
        return self._sandwich.allowed_drift(leverage, gathered)

    def finish(self, solution: Solution) -> Plan[Uncertainty | None]:
        fallback, options = (yield from self._sandwich.finish(solution)), self._options
        assert fallback
        units = fallback.clusters or solution.rows
        size = units**options.gamma if options.gamma else max(units**GAMMA, _UNITS_A_COEFFICIENT * solution.rank)
        # A thin term's degrees of freedom are about the rows behind it, and every subset needs some.
        needed = _ROWS_A_THIN_TERM * units / fallback.df[fallback.thin].min(initial=np.inf)
        if options.inference != "bootstrap" and size < min(needed, units):
            size = np.inf if options.gamma or 2 * needed > units else needed
        while solution.refit and size < np.inf:
            drawn = yield from draw_for(solution.refit, self._roles, min(size / units, 1), options, self._workspace)
            pool = drawn.pools[0]
            held = units / pool.scales.max() if pool.chunks else 0
            enough = pool.whole or options.inference == "bootstrap" or held >= max(min(size, units) / 5, LEAST_HELD)
            found = (yield from replicate(solution.refit, drawn, options, size)) if enough else None
            drawn.store.discard()
            if found and (uncertainty := self._uncertainty(solution, fallback, found)):
                return uncertainty
            size *= _GROWTH
            if options.gamma or options.inference == "bootstrap" or 2 * size > units or not enough:
                break
        reason = f"in place of {options.inference}, whose resamples have too few rows for some term"
        return replace(fallback, method=f"{fallback.method}, {reason}")

    def _uncertainty(self, solution: Solution, fallback: Uncertainty, found: Replicates) -> Uncertainty | None:
        """Thin terms keep their cautious errors. None if any other is far from its sandwich error."""
        if not np.isfinite(found.roots).all():
            return None
        factors, basis, count = solution.curvature.factors, solution.curvature.basis, len(found.roots)
        scores = factors.gram.times((found.roots - found.roots.mean(0)).T)
        covariance = Sandwich(factors.inverse, scores @ scores.T, 1 / (count - 1))
        ratios = covariance.variances(basis) / fallback.covariance.variances(basis)
        ratios[[*fallback.withheld, *np.flatnonzero(fallback.thin)]] = np.nan
        if (np.abs(np.log(ratios)) / 2 > np.log(_AGREEMENT) + 3 / np.sqrt(count)).any():
            return None
        clustered = "cluster" in self._roles
        method = describe(found, "cluster" if clustered else "row")
        return replace(
            fallback,
            method=method + (f", clustered by {self._roles['cluster'].text}" if clustered else ""),
            covariance=covariance,
            df=np.minimum(fallback.df, count - 1),
            clusters=fallback.clusters or count,
        )
