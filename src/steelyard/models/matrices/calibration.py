"""Prediction intervals from entries that the fit did not see: split conformal, with a scale for each entry.

The scale grows as a row or column has fewer entries, as a ridge fit's error does (Tse and Hanly, 1999).
"""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from steelyard.contracts.arrays import Codes, Floats, Indices, Singles
from steelyard.contracts.errors import SteelyardError
from steelyard.design.records import array
from steelyard.kernels.entries import TUNING
from steelyard.models.matrices.entries import Cells, Entries
from steelyard.models.matrices.factors import Factors

_KEPT, _ROUNDS, _REFINEMENTS, _LEAST_NOISE = 2001, 25, 2, 1e-14
_COUNTS: Floats = np.append(np.arange(32.0), np.geomspace(32, 2**31, 50))
_NORMAL_SPREAD = 1.4826


def coldness(rows: np.ndarray, columns: np.ndarray) -> Indices:
    """From ids' numbers of entries: 0 if both have some, 1 for a new row, 2 for a new column and 3 for both."""
    return (rows == 0) + 2 * (columns == 0)


@dataclass(frozen=True, eq=False)
class Calibration:
    noise: float
    """The variance of a residual, were both its lines known."""
    energies: Floats
    """The mean square of what each place of the lines adds to an entry."""
    count: int
    quantiles: Floats
    """Evenly spaced ones, of so many residuals over their scales. There is a line for each coldness, which is from
    the same entries with those ids taken for new."""

    @classmethod
    def of(cls, entries: Entries, factors: Factors, cells: Cells, centre: float, robust: bool) -> Calibration:
        """The factors have not seen the cells, and end with lines for new ids."""
        counts = [np.append(side.counts(TUNING), np.float32(0)) for side in entries.sides]
        squares = [
            own @ np.square(lines) / max(float(own.sum()), 1) for own, lines in zip(counts, factors.lines, strict=True)
        ]
        found = cls(1.0, np.prod(squares, 0, float), len(cells.rows), np.empty((4, 0)))
        if not found.count:
            return found

        def scaled(rows: Codes, columns: Codes) -> Floats:
            residuals = cells.values - centre - factors.at(Cells(rows, columns))
            return residuals / found.scales(counts[0][rows], counts[1][columns])

        def size(values: Floats) -> float:
            return float(_NORMAL_SPREAD * np.median(np.abs(values))) ** 2 if robust else float(np.mean(values**2))

        found = replace(found, noise=max(size(cells.values - centre - factors.at(cells)), _LEAST_NOISE))
        for _ in range(_REFINEMENTS):
            found = replace(found, noise=max(found.noise * size(scaled(cells.rows, cells.columns)), _LEAST_NOISE))
        rows, columns = (
            (own, np.full_like(own, new)) for own, new in zip((cells.rows, cells.columns), entries.shape, strict=True)
        )
        kept = np.linspace(0, found.count - 1, min(found.count, _KEPT))
        lines = [np.interp(kept, np.arange(found.count), np.sort(scaled(i, j))) for j in columns for i in rows]
        return replace(found, quantiles=np.array(lines))

    @cached_property
    def _variances(self) -> Floats:
        """Of a residual, if only one side's line were in doubt: by side and number of entries."""
        energies = np.array([np.delete(self.energies, 1 - side) for side in range(2)])[:, None]
        variances = self.noise + energies.sum(2) + 0 * _COUNTS
        for _ in range(_ROUNDS):
            variances = self.noise + (energies / (1 + (_COUNTS / variances)[..., None] * energies)).sum(2)
        return variances

    def scales(self, rows: Singles, columns: Singles) -> Floats:
        """For entries whose rows and columns have so many others."""
        both = np.interp(rows, _COUNTS, self._variances[0]) + np.interp(columns, _COUNTS, self._variances[1])
        return np.sqrt(np.minimum(both - self.noise, self.noise + self.energies.sum()))

    @property
    def typical(self) -> float:
        """The standard deviation of a scaled residual, were it not for outliers."""
        return _NORMAL_SPREAD * float(np.median(np.abs(self.quantiles[0])))

    def limits(self, rows: Singles, columns: Singles, confidence: float) -> Floats:
        """Of residuals: a line of lower ones, and one of upper."""
        beyond = int((self.count + 1) * (1 - confidence) / 2 + 1e-9)
        if not beyond:
            raise SteelyardError(
                f"{self.count:,} held-out entries are too few for a {confidence * 100:g}% interval. Lower confidence=."
            )
        places = np.array([beyond - 1, self.count - beyond])
        ends = np.array([np.interp(places, np.linspace(0, self.count - 1, len(own)), own) for own in self.quantiles])
        return ends[coldness(rows, columns)].T * self.scales(rows, columns)

    def to_record(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Calibration:
        energies, count = array(record["energies"], (len(record["energies"]),)), int(record["count"])
        return cls(float(record["noise"]), energies, count, array(record["quantiles"], (4, min(count, _KEPT))))
