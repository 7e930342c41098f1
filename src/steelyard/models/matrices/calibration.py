"""Prediction intervals from entries that the fit did not see: split conformal, with a scale for each entry.

The scale grows as a row or column has fewer entries, as a ridge fit's error does (Tse and Hanly, 1999).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from steelyard.contracts.arrays import Floats, Singles
from steelyard.contracts.errors import SteelyardError
from steelyard.design.records import array
from steelyard.kernels.entries import TUNING
from steelyard.models.matrices.entries import Cells, Entries
from steelyard.models.matrices.factors import Factors

_KEPT, _ROUNDS = 2001, 60
_COUNTS: Floats = np.append(np.arange(32.0), np.geomspace(32, 2**31, 105))
_NORMAL_SPREAD = 1.4826


@dataclass(frozen=True, eq=False)
class Calibration:
    noise: float
    """The variance of a residual."""
    energies: Floats
    """The mean square of what each place of the lines adds to an entry."""
    count: int
    quantiles: Floats
    """Evenly spaced ones, of so many residuals over their scales."""

    @classmethod
    def of(cls, entries: Entries, factors: Factors, cells: Cells, residuals: Floats, robust: bool) -> Calibration:
        counts = [side.counts(TUNING) for side in entries.sides]
        squares = [
            own @ np.square(lines) / max(float(own.sum()), 1) for own, lines in zip(counts, factors.lines, strict=True)
        ]
        size = (
            0.0
            if not len(residuals)
            else _NORMAL_SPREAD * np.median(np.abs(residuals))
            if robust
            else np.sqrt(np.mean(residuals**2))
        )
        begun = cls(max(float(size) ** 2, 1e-14), np.prod(squares, 0, float), len(residuals), residuals[:0])
        scaled = residuals / begun.scales(counts[0][cells.rows], counts[1][cells.columns])
        kept = np.quantile(scaled, np.linspace(0, 1, min(len(scaled), _KEPT))) if len(scaled) else scaled
        return cls(begun.noise, begun.energies, len(scaled), kept)

    def _variances(self, side: int, counts: Singles) -> Floats:
        """Of a residual, if only this side's line were in doubt."""
        energies = np.delete(self.energies, 1 - side)
        variances = np.full(len(_COUNTS), self.noise + energies.sum())
        for _ in range(_ROUNDS):
            variances = self.noise + (energies / (1 + np.outer(_COUNTS / variances, energies))).sum(1)
        return np.interp(counts, _COUNTS, variances)

    def scales(self, rows: Singles, columns: Singles) -> Floats:
        """For entries whose rows and columns have so many others."""
        both = self._variances(0, rows) + self._variances(1, columns) - self.noise
        return np.sqrt(np.minimum(both, self.noise + self.energies.sum()))

    @property
    def typical(self) -> float:
        """The standard deviation of a scaled residual, were it not for outliers."""
        return _NORMAL_SPREAD * float(np.median(np.abs(self.quantiles))) if self.count else np.inf

    def limits(self, confidence: float) -> Floats:
        """Of a scaled residual."""
        beyond = int((self.count + 1) * (1 - confidence) / 2 + 1e-9)
        if not beyond:
            raise SteelyardError(
                f"{self.count:,} held-out entries are too few for a {confidence * 100:g}% interval. Lower confidence=."
            )
        shares = np.array([beyond - 1, self.count - beyond]) / max(self.count - 1, 1)
        return np.interp(shares, np.linspace(0, 1, len(self.quantiles)), self.quantiles)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Calibration:
        energies, quantiles = (array(record[name], (len(record[name]),)) for name in ("energies", "quantiles"))
        return cls(float(record["noise"]), energies, int(record["count"]), quantiles)
