"""The one read of an evaluation: each row's outcome and predictions, set aside for the passes that follow."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.plan import Plan, View, summarise
from steelyard.contracts.source import POSITION, Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.dropping import no_usable_rows
from steelyard.design.rows import Roles, columns_of, weigher
from steelyard.models.target import Target
from steelyard.procedures.scoring.predicting import Forecaster
from steelyard.procedures.scoring.scores import Outcomes
from steelyard.sources.spool import Spool
from steelyard.sources.table import PieceTable

Y, EXPOSURE, WEIGHT, LINE = (f"__steelyard_{name}__" for name in ("y", "exposure", "row_weight", "line"))
UNPREDICTED = "have no prediction, for a missing input or a level that the model never saw"


def constant_lines(target: Target, y: Floats, exposure: Floats, weights: Floats) -> Floats:
    """The best prediction that ignores the row, for an exposure of one."""
    return target.perfect(y) @ weights / (exposure @ weights)


class _Totals:
    def __init__(self, target: Target, workspace: Workspace) -> None:
        self._target, self.spool = target, Spool(workspace)
        self.dropped: Counter[str] = Counter()
        self.sums, self.exposure = np.zeros(target.family.outputs), 0.0
        self.counts = np.zeros(3, np.int64)
        """Of fractional outcomes, predictions that cannot be chances, and rows given the fallback."""

    def update(self, block: tuple[pl.DataFrame, Counter[str], Sequence[int]]) -> None:
        frame, dropped, counts = block
        y, exposure, weights = (frame.get_column(name).to_numpy() for name in (Y, EXPOSURE, WEIGHT))
        self.sums += self._target.perfect(y) @ weights
        self.exposure, self.dropped = self.exposure + exposure @ weights, self.dropped + dropped
        self.counts += counts
        self.spool.add(frame, "the predictions")

    def merge(self, other: Self) -> None:
        self.spool.pieces += other.spool.pieces
        self.sums, self.counts = self.sums + other.sums, self.counts + other.counts
        self.exposure, self.dropped = self.exposure + other.exposure, self.dropped + other.dropped


@dataclass(frozen=True, eq=False)
class Scored:
    table: PieceTable
    target: Target
    constant: Floats
    fractions: bool
    dropped: dict[str, int]
    filled: int

    @classmethod
    def read(
        cls,
        table: Table,
        target: Target,
        forecaster: Forecaster,
        kept: Sequence[str],
        roles: Roles,
        fallback: Floats | None,
        workspace: Workspace,
    ) -> Plan[Scored]:
        """`fallback` is the constant for a row without a prediction, which is otherwise dropped."""
        read, predict = target.reader(table.schema), forecaster.prepare(table.schema, target)
        weigh, kept = weigher(roles, table.schema), list(dict.fromkeys([*kept, *columns_of(roles.values())]))
        names = [f"{LINE}{place}" for place in range(target.family.outputs)]

        def prepare(frame: pl.DataFrame) -> tuple[pl.DataFrame, Counter[str], Sequence[int]]:
            (y, exposure), lines, weights = read(frame), predict(frame), weigh(frame)
            known, predicted = y == y, np.isfinite(lines).all(0)
            filled = 0 if fallback is None else int((known & ~predicted).sum())
            if fallback is not None and not predicted.all():
                lines, predicted = np.where(predicted, lines, fallback[:, None] * exposure), known
            usable = known & predicted & (weights > 0)
            dropped = Counter({target.lacking: int((~known).sum()), UNPREDICTED: int((known & ~predicted).sum())})
            dropped["have a weight that is zero or missing"] = int((known & predicted & ~usable).sum())
            own = {Y: y, EXPOSURE: exposure, WEIGHT: weights, **dict(zip(names, lines, strict=True))}
            found = pl.DataFrame([*map(frame.get_column, kept), *(pl.Series(*pair) for pair in own.items())])
            odd = int((usable & ((lines < 0) | (lines > 1)).any(0)).sum())
            counts = (int((y[usable] % 1 > 0).sum()), odd, filled) if target.kind != "number" else (0, 0, filled)
            return found if usable.all() else found.filter(usable), +dropped, counts

        columns = tuple(dict.fromkeys([*target.columns, *forecaster.columns, *kept]))
        found = yield from summarise(View(table, columns, prepare), lambda: _Totals(target, workspace), "Predicting")
        if not found.exposure:
            raise no_usable_rows(found.dropped, sum(table.part_rows))
        fractions, odd, filled = found.counts.tolist()
        if odd and target.kind == "classes":
            raise SteelyardError("The chances of labels must lie between 0 and 1.")
        schema = {name: table.schema[name] for name in kept} | dict.fromkeys(
            [Y, EXPOSURE, WEIGHT, *names], pl.Float64()
        )
        target = replace(target, calibrated=target.calibrated and not odd)
        constant = found.sums / found.exposure
        return cls(PieceTable(schema, found.spool.pieces), target, constant, fractions > 0, dict(found.dropped), filled)

    @property
    def rows(self) -> int:
        return sum(self.table.part_rows)

    @property
    def own_columns(self) -> tuple[str, ...]:
        return tuple(name for name in self.table.schema if name.startswith("__steelyard") and name != POSITION)

    def outcomes(self, frame: pl.DataFrame) -> Outcomes:
        y, exposure = (frame.get_column(name).to_numpy() for name in (Y, EXPOSURE))
        lines = np.array([frame.get_column(f"{LINE}{place}").to_numpy() for place in range(len(self.constant))])
        return Outcomes(self.target, y, lines, self.constant[:, None] * exposure)

    def view[B](self, prepare: Callable[[pl.DataFrame], B], more: Sequence[str] = ()) -> View[B]:
        return View(self.table, tuple(dict.fromkeys([*self.own_columns, *more])), prepare)
