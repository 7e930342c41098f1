"""Scored rows with the columns that scores name: once for the model, and once for the baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.contracts.plan import Plan, summarise
from steelyard.contracts.source import POSITION
from steelyard.design.rows import Roles, weigher
from steelyard.procedures.findings import LEAST_UNITS
from steelyard.procedures.scoring.judging import TIME_BLOCKS
from steelyard.procedures.scoring.scored import Scored
from steelyard.procedures.scoring.scores import DERIVED, NAMED, Score
from steelyard.procedures.scoring.units import Places
from steelyard.sources.opened import Extended
from steelyard.sources.table import PieceTable
from steelyard.summaries.moments import Moments
from steelyard.summaries.quantiles import quantiles

BLOCK = "__steelyard_block__"


def prefixes(score: Score) -> tuple[str, str]:
    """They keep derived columns apart from the data's. Each cost matrix has its own."""
    own = "" if score.costs is None else f"{score.name} "
    return f"the model's {own}", f"the baseline's {own}"


@dataclass(frozen=True, eq=False)
class Derivation:
    scored: Scored
    threshold: float
    """The least prediction that is among the k highest."""
    k: int
    times: Places | None

    @classmethod
    def learned(cls, scored: Scored, roles: Roles, at_k: bool, k: int | None, seed: int) -> Plan[Derivation]:
        counts = weigher({role: roles[role] for role in ("frequency_weights",) if role in roles}, scored.table.schema)

        def predictions(frame: pl.DataFrame) -> tuple[Floats, Floats]:
            return scored.outcomes(frame).lines[0], counts(frame)

        threshold, times = -np.inf, None
        view = scored.view(predictions, scored.structure.columns)
        rows = (yield from summarise(view, Moments, "Counting rows")).weight if at_k else 0
        if (k := int(min(k or max(rows // 10, 1), rows))) < rows:
            # Midway to the next, so that rounding cannot move it past either.
            (threshold,) = yield from quantiles(view, [1 - (k - 0.5) / (rows - 1)])
        if "time" in roles:
            times = yield from Places.learned(scored.table, roles, seed)
            assert times.edges is not None
            ranks = sum(np.searchsorted(times.edges, times.edges, side) for side in ("left", "right"))
            times = times if len(np.unique(TIME_BLOCKS * ranks // (2 * len(times.edges) + 1))) >= LEAST_UNITS else None
        return cls(scored, threshold, k, times)

    @property
    def blocked(self) -> bool:
        return self.times is not None

    def chance(self, score: Score) -> float | None:
        """What the baseline scores, where it need not be estimated along with the model's score."""
        # Pairing an average precision would take two more sorts. Its interval is then a little wider than it need be.
        plain = score.statistic and score.statistic.text == NAMED["average_precision"][0]
        by_rate = score.at_k or (plain and not self.scored.structure.by)
        return float(self.scored.constant[0, 0]) if by_rate else score.chance

    def table(self, scores: Sequence[Score]) -> PieceTable:
        recipes = {
            prefix + name: (name, bool(side), score.costs)
            for score in scores
            for side, prefix in enumerate(prefixes(score))
            for name in (score.statistic.columns if score.statistic else ())
            if name in DERIVED
        }
        stored, extend = list(self.scored.table.schema), partial(self._extend, recipes)
        nothing = pl.DataFrame(schema=dict.fromkeys(self.scored.own_columns, pl.Float64))
        schema = {**self.scored.table.schema, **extend(nothing, list(recipes)).schema, BLOCK: pl.Float64()}
        return PieceTable(schema, [Extended(piece, stored, extend) for piece in self.scored.table.pieces])

    def _extend(
        self, recipes: dict[str, tuple[str, bool, Floats | None]], frame: pl.DataFrame, columns: Sequence[str]
    ) -> pl.DataFrame:
        rows, found = self.scored.outcomes(frame), []
        for column in columns:
            if column == BLOCK and self.times:
                places = self.times(frame.with_columns(pl.lit(0, pl.Int64).alias(POSITION)))
                found.append(pl.Series(column, np.floor(places * TIME_BLOCKS)))
            elif column not in recipes:
                found.append(frame.get_column(column))
            elif recipes[column][0] == "_hit":
                found.append(pl.Series(column, np.where(rows.lines[0] >= self.threshold, rows.y, np.nan)))
            else:
                name, constant, costs = recipes[column]
                found.append((rows.of_baseline() if constant else rows).column(name, costs).alias(column))
        return pl.DataFrame(found)
