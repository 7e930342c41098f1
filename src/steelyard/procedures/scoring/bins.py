"""Sums of outcomes by bins of their predictions, from which an evaluation's plots are drawn."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.contracts.plan import Plan, summarise
from steelyard.procedures.scoring.scored import EXPOSURE, WEIGHT, Scored
from steelyard.summaries.sample import sample_rows

_BINS, _SAMPLE_ROWS, _LEAST_ROWS = 500, 50_000, 5


class _Sums:
    def __init__(self, edges: Floats) -> None:
        self._edges, self.sums = edges, np.zeros((5, len(edges) + 1))

    def update(self, block: tuple[Floats, Floats, Floats]) -> None:
        y, predictions, weights = block
        bins = np.searchsorted(self._edges, predictions)
        for line, values in zip(self.sums, (np.ones(1), predictions, y, (y - predictions) ** 2, weights), strict=True):
            line += np.bincount(bins, weights * values, len(line))

    def merge(self, other: Self) -> None:
        self.sums += other.sums


@dataclass(frozen=True, eq=False)
class Bins:
    """Of rates, weighted by any exposure. With classes, of the likeliest one's chance and whether it was right."""

    sums: Floats
    """By rising prediction: the weight; and the weighted prediction, outcome, squared residual and weight."""

    @classmethod
    def of(cls, scored: Scored) -> Plan[Bins]:
        def lines(frame: pl.DataFrame) -> tuple[Floats, Floats, Floats]:
            rows, weights = scored.outcomes(frame), frame.get_column(WEIGHT).to_numpy()
            if scored.target.kind == "classes":
                return (rows.lines.argmax(0) == rows.y) * 1.0, rows.lines.max(0), weights
            exposure = frame.get_column(EXPOSURE).to_numpy()
            return rows.y / exposure, rows.lines[0] / exposure, weights * exposure

        sample, _ = yield from sample_rows(scored.table, scored.own_columns, _SAMPLE_ROWS)
        count = max(min(_BINS, sample.height // _LEAST_ROWS), 1)
        edges = np.unique(np.quantile(lines(sample)[1], np.arange(1, count) / count, method="lower"))
        sums = (yield from summarise(scored.view(lines), lambda: _Sums(edges), "Binning the predictions")).sums
        return cls(sums[:, sums[0] > 0])

    def means(self, count: int) -> tuple[Floats, Floats, Floats, Floats]:
        """In about so many even bins: the mean prediction and outcome, the residuals' spread, and the rows' worth."""
        middles = (np.cumsum(self.sums[0]) - self.sums[0] / 2) / self.sums[0].sum()
        firsts = np.unique((middles * count).astype(np.int64), return_index=True)[1]
        weight, *sums, squared_weights = np.add.reduceat(self.sums, firsts, axis=1)
        predicted, observed, squares = np.array(sums) / weight
        spread = np.sqrt(np.maximum(squares - (observed - predicted) ** 2, 0))
        return predicted, observed, spread, weight**2 / squared_weights

    def from_the_top(self) -> tuple[Floats, Floats, Floats]:
        """From zero: the shares of the rows, of the outcome, and of the rows without an event that have been met."""
        weight, outcome = (np.append(0, np.cumsum(line[::-1])) for line in self.sums[[0, 2]])
        with np.errstate(all="ignore"):
            return weight / weight[-1], outcome / outcome[-1], (weight - outcome) / (weight - outcome)[-1]
