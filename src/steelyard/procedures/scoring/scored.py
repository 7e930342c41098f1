"""The one read of an evaluation: each row's outcome and predictions, set aside for the passes that follow."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Codes, Floats
from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.plan import Plan, View, summarise
from steelyard.contracts.source import Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.dropping import no_usable_rows
from steelyard.design.population import Population, survey_population
from steelyard.design.rows import Roles, columns_of, weigher
from steelyard.design.structure import Marker, Structure
from steelyard.kernels import loops
from steelyard.kernels.keys import zero_codes
from steelyard.models.target import Target
from steelyard.procedures.scoring.predicting import Forecaster
from steelyard.procedures.scoring.scores import Outcomes
from steelyard.sources.spool import Spool
from steelyard.sources.table import PieceTable
from steelyard.summaries.sample import sample_rows

Y, EXPOSURE, WEIGHT, LINE = (f"__steelyard_{name}__" for name in ("y", "exposure", "row_weight", "line"))
_QUANTILE_ROWS = 1_000_000
UNPREDICTED = "have no prediction, for a missing input or a level that the model never saw"


def structure_of(roles: Roles) -> Structure:
    """A query's rows are a cluster."""
    own = {"cluster" if role == "query" else role: one for role, one in roles.items() if role != "by"}
    return Structure((roles["by"],) if "by" in roles else (), own)


class _GroupSums:
    def __init__(self, lines: int, groups: int) -> None:
        self.sums = np.zeros((lines, groups))

    def update(self, block: tuple[Codes, Floats]) -> None:
        for own, line in zip(self.sums, block[1], strict=True):
            loops.add_by_code(block[0], line, own)

    def merge(self, other: Self) -> None:
        self.sums += other.sums


class _Totals:
    def __init__(self, workspace: Workspace) -> None:
        self.spool = Spool(workspace)
        self.dropped: Counter[str] = Counter()
        self.counts = np.zeros(3, np.int64)
        """Of fractional outcomes, predictions that cannot be chances, and rows given the fallback."""

    def update(self, block: tuple[pl.DataFrame, Counter[str], Sequence[int]]) -> None:
        frame, dropped, counts = block
        self.dropped += dropped
        self.counts += counts
        self.spool.add(frame, "the predictions")

    def merge(self, other: Self) -> None:
        self.spool.pieces += other.spool.pieces
        self.counts, self.dropped = self.counts + other.counts, self.dropped + other.dropped


@dataclass(frozen=True, eq=False)
class Scored:
    table: PieceTable
    target: Target
    fractions: bool
    dropped: dict[str, int]
    filled: int
    structure: Structure
    groups: Population | None = None
    constant: Floats = field(default_factory=lambda: np.empty((0, 0)))
    """The baseline's lines, by group."""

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
        marker = Marker(structure := structure_of(roles), table.schema)
        names = [f"{LINE}{place}" for place in range(target.family.outputs)]

        def prepare(frame: pl.DataFrame) -> tuple[pl.DataFrame, Counter[str], Sequence[int]]:
            (y, exposure), lines, weights = read(frame), predict(frame), weigh(frame)
            known, predicted = y == y, np.isfinite(lines).all(0)
            filled = 0 if fallback is None else int((known & ~predicted).sum())
            if fallback is not None and not predicted.all():
                lines, predicted = np.where(predicted, lines, fallback[:, None] * exposure), known
            usable = known & predicted
            dropped = Counter({target.lacking: int((~known).sum()), UNPREDICTED: int((known & ~predicted).sum())})
            if structure.inputs and (marked := marker(frame[list(marker.columns)].filter(usable))).kept is not None:
                usable[usable], dropped = marked.kept, dropped + marked.dropped[0]
            own = {Y: y, EXPOSURE: exposure, WEIGHT: weights, **dict(zip(names, lines, strict=True))}
            found = pl.DataFrame([*map(frame.get_column, kept), *(pl.Series(*pair) for pair in own.items())])
            odd = int((usable & ((lines < 0) | (lines > 1)).any(0)).sum())
            counts = (int((y[usable] % 1 > 0).sum()), odd, filled) if target.kind != "number" else (0, 0, filled)
            return found if usable.all() else found.filter(usable), +dropped, counts

        columns = tuple(dict.fromkeys([*target.columns, *forecaster.columns, *kept]))
        found = yield from summarise(View(table, columns, prepare), lambda: _Totals(workspace), "Predicting")
        if not any(piece.rows for piece in found.spool.pieces):
            raise no_usable_rows(found.dropped, sum(table.part_rows))
        fractions, odd, filled = found.counts.tolist()
        if odd and target.kind == "classes":
            raise SteelyardError("The chances of labels must lie between 0 and 1.")
        schema = {name: table.schema[name] for name in kept} | dict.fromkeys(
            [Y, EXPOSURE, WEIGHT, *names], pl.Float64()
        )
        target = replace(target, calibrated=target.calibrated and not odd)
        spooled = PieceTable(schema, found.spool.pieces)
        return (yield from cls(spooled, target, fractions > 0, dict(found.dropped), filled, structure)._with_constant())

    def _with_constant(self) -> Plan[Scored]:
        groups = yield from survey_population(self.table, Structure(self.structure.by, {}))
        scored, target, count = replace(self, groups=groups), self.target, len(groups.group_rows)

        def parts(frame: pl.DataFrame) -> list[Floats]:
            return [frame.get_column(name).to_numpy() for name in (Y, EXPOSURE, WEIGHT)]

        def summed(frame: pl.DataFrame) -> tuple[Codes, Floats]:
            y, exposure, weights = parts(frame)
            return scored._group_of(frame), np.vstack([exposure, target.perfect(y)]) * weights

        if target.quantile is None:
            lines = 1 + target.family.outputs
            sums = (yield from summarise(self.view(summed), lambda: _GroupSums(lines, count), "Adding up")).sums
            return replace(scored, constant=sums[1:] / sums[0])
        sample, _ = yield from sample_rows(self.table, self.own_columns, _QUANTILE_ROWS)
        constant, numbers = np.full((1, count), target.constant(*parts(sample))), scored._group_of(sample)
        for own in np.split(np.argsort(numbers), np.cumsum(np.unique(numbers, return_counts=True)[1])[:-1]):
            constant[:, numbers[own[0]]] = target.constant(*(line[own] for line in parts(sample)))
        return replace(scored, constant=constant)

    @cached_property
    def _marker(self) -> Marker:
        return Marker(Structure(self.structure.by, {}), self.table.schema)

    def _group_of(self, frame: pl.DataFrame) -> Codes:
        grouped = self.groups and self.structure.by and frame.height
        return self.groups.group_of(self._marker(frame)) if self.groups and grouped else zero_codes(frame.height)

    @property
    def rows(self) -> int:
        return sum(self.table.part_rows)

    @property
    def own_columns(self) -> tuple[str, ...]:
        """Those that `outcomes` needs."""
        return (*self._marker.columns, *(name for name in self.table.schema if name.startswith("__steelyard")))

    def outcomes(self, frame: pl.DataFrame) -> Outcomes:
        y, exposure = (frame.get_column(name).to_numpy() for name in (Y, EXPOSURE))
        lines = np.array([frame.get_column(f"{LINE}{place}").to_numpy() for place in range(len(self.constant))])
        return Outcomes(self.target, y, lines, self.constant[:, self._group_of(frame)] * exposure)

    def view[B](self, prepare: Callable[[pl.DataFrame], B], more: Sequence[str] = ()) -> View[B]:
        return View(self.table, tuple(dict.fromkeys([*self.own_columns, *more])), prepare)
