"""What a result can say of how much it read."""

from abc import ABC, abstractmethod

import polars as pl

from steelyard.contracts.errors import SteelyardError
from steelyard.procedures.stopping.goals import Margin
from steelyard.procedures.stopping.reading import INTERRUPTED, Reading
from steelyard.report.printout import estimate_rows


class MaybePartial(ABC):
    @property
    @abstractmethod
    def _reading(self) -> Reading | None:
        """None unless it was made with a time limit or a margin."""

    @abstractmethod
    def table(self) -> pl.DataFrame: ...

    @property
    def share_read(self) -> float:
        """Of the rows, from 0 to 1. It is below 1 only if `time_limit=` or `margin=` stopped the call early."""
        return self._reading.share if self._reading else 1.0

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C stopped the call early."""
        return bool(self._reading and self._reading.cause == INTERRUPTED)

    def forecast(self, margin: str | float) -> float:
        """Roughly the seconds that a call with this margin would take; at most, those for all the rows.

        It is infinite if all the rows have been read and do not give it.
        """
        if self._reading is None:
            raise SteelyardError("A forecast needs a result that was made with time_limit= or margin=.")
        return self._reading.forecast(Margin.parse(margin), self.table())

    def _reading_lines(self, rows_read: int) -> list[str]:
        return (
            [self._reading.line(rows_read, self.table().get_column("lower").is_not_null().any())]
            if self._reading
            else []
        )

    @property
    def _reading_notes(self) -> list[str]:
        return list(self._reading.notes) if self._reading else []

    @staticmethod
    def _in_brief(name: str, line: pl.DataFrame) -> str:
        cells = dict(zip(*estimate_rows(line), strict=True))
        return f"{name}: {cells.get('estimate', '?')} {cells.get('interval', '')}"
