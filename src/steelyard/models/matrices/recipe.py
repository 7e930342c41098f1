"""The plan of a completion: read the entries, fit biases, tune and fit factors, and calibrate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, counted
from steelyard.contracts.plan import Plan
from steelyard.contracts.source import Intent, Schema, Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.columns import Coefficients
from steelyard.design.expression import Expression
from steelyard.design.inputs import Inputs
from steelyard.design.records import array
from steelyard.design.rows import Roles, columns_of
from steelyard.design.variables import Variable
from steelyard.kernels.entries import CALIBRATION
from steelyard.kernels.hashing import stream
from steelyard.models.contract import Capabilities, Fitted, Gatherer, Predictor, named_values
from steelyard.models.matrices.calibration import Calibration
from steelyard.models.matrices.dividing import Divider
from steelyard.models.matrices.entries import Band, Lists
from steelyard.models.matrices.factors import Factors
from steelyard.models.matrices.predictor import MatrixPredictor
from steelyard.models.matrices.reading import Read, Reader
from steelyard.models.matrices.solver import Aim
from steelyard.models.matrices.tuning import LEAST_HELD, RANKS, Solved, Tuner, Wishes, fit_biases
from steelyard.summaries.moments import Moments

CAPABILITIES = Capabilities(("auto", "none"), (), clusters=False, intervals=False, plots=("tuning", "spectrum"))
_MERGED = {"mean": "averaged", "sum": "added up", "last": "given the last one's value"}
TRIED = ("rank", "penalty", "emphasis", "score")
# Where a block has fewer entries a row than this many times the rank, dividing costs much accuracy.
_ENOUGH = 4
_MOST_PENALTY, _EXTREME = 1e12, 30


@dataclass(frozen=True, eq=False)
class Search:
    kind: ClassVar[str] = "search"
    tried: Floats
    """One line for each of `TRIED`."""
    chosen: int | None

    def to_record(self) -> dict[str, Any]:
        return {"tried": self.tried, "chosen": self.chosen}

    @classmethod
    def from_record(cls, record: dict[str, Any], predictor: Predictor, coefficients: Coefficients) -> Search:
        return Search(array(record["tried"], (len(TRIED), record["tried"].shape[1])), record["chosen"])


@dataclass(frozen=True, eq=False)
class Seen(Search):
    kind: ClassVar[str] = "seen"
    lists: Lists
    """With an empty one last, for a new user."""
    repeats: str

    def to_record(self) -> dict[str, Any]:
        return super().to_record() | vars(self.lists) | {"repeats": self.repeats}

    @classmethod
    def from_record(cls, record: dict[str, Any], predictor: Predictor, coefficients: Coefficients) -> Seen:
        (users, items), search = predictor.variables, Search.from_record(record, predictor, coefficients)
        starts = array(record["starts"], (users.width + 2,), np.int64)
        columns = array(record["columns"], (starts[-1],), np.uint32)
        if starts[0] or (np.diff(starts) < 0).any() or columns.max(initial=0) >= items.width:
            raise ValueError("its lists of items are out of order")
        return cls(search.tried, search.chosen, Lists(starts, columns), str(record["repeats"]))


def _moments(band: Band) -> Moments:
    moments, values = Moments(), band.ordered[2].astype(float)
    moments.update((values, np.ones(len(values))))
    return moments


@dataclass(frozen=True)
class MatrixRecipe:
    outcome: Expression
    ids: tuple[Variable, Variable]
    recommends: bool
    wishes: Wishes
    """In the values' own units."""
    biases: bool
    repeats: str
    divide: str | None
    blocks: int
    roles: Roles

    capabilities: ClassVar[Capabilities] = CAPABILITIES
    watched: ClassVar[Sequence[Expression]] = ()

    @property
    def columns(self) -> Sequence[str]:
        return columns_of([self.outcome, *(one.expression for one in self.ids)])

    @property
    def intent(self) -> Intent:
        return Intent(labels=frozenset(filter(None, (one.expression.bare_column for one in self.ids))))

    def factors(self, schema: Schema) -> Sequence[Expression]:
        return [one.expression for one in self.ids]

    def plan(self, table: Table, gatherer: Gatherer, workspace: Workspace, seed: int) -> Plan[Fitted]:
        key, wishes = stream(seed, "matrix"), self.wishes
        reader = Reader(table, self.outcome, self.ids, wishes.implicit, self.biases, self.repeats, wishes.robust)
        read = yield from reader.read(workspace, stream(key, "held"))
        entries, moments, unit = read.entries, Moments(), 1.0 if wishes.implicit else read.scale
        for own in (yield from entries.on_bands(0, _moments, "Sorting the entries")):
            moments.merge(own)
        spread = moments.squares / moments.weight
        if self.recommends and not wishes.implicit and moments.least == moments.greatest:
            raise SteelyardError(
                "Every rating is the same. If a row says only that the user likes the item, give implicit=True."
            )
        if self.biases:
            start, aim = yield from fit_biases(entries, moments.mean, spread)
        else:
            start, aim = replace(Factors.empty(entries.shape), noise=spread + moments.mean**2), Aim()
        penalties, threshold = (
            [min(one / unit, _MOST_PENALTY) for one in wishes.penalties],
            wishes.threshold and wishes.threshold / unit,
        )
        wishes = replace(wishes, penalties=penalties, threshold=threshold)
        solver = (
            Divider(entries, wishes, self.divide, self.blocks, workspace, key)
            if self.divide
            else Tuner(entries, wishes, key)
        )
        solved = yield from solver.solve(start, aim)
        fitted = self._fitted(table.schema, read, moments, start, solved)
        entries.store.discard()
        return fitted

    def _with_newcomers(self, factors: Factors) -> Factors:
        """A new id has the biases to fall back on; or where there are none, the mean of the others' factors."""
        lines = [np.vstack([own, own.mean(0, keepdims=True) * (not self.biases)]) for own in factors.factors]
        return Factors.of(lines, [np.append(own, 0) for own in factors.biases], factors.noise)

    def _fitted(self, schema: Schema, read: Read, moments: Moments, start: Factors, solved: Solved) -> Fitted:
        entries, aim, implicit = read.entries, solved.aim, self.wishes.implicit
        unit, cells = 1.0 if implicit else read.scale, entries.cells(CALIBRATION)
        rehearsal = self._with_newcomers(solved.rehearsal)
        ends = [read.shift + unit * end for end in (moments.least, moments.greatest)]
        ends = ends if self.repeats == "sum" else [read.moments.least, read.moments.greatest]
        rows, columns = (np.append(side.counts(), np.float32(0)) for side in entries.sides)
        predictor = MatrixPredictor(
            Variable(self.outcome.text.strip("`"), self.outcome),
            read.ids,
            ("user", "item") if self.recommends else ("row", "column"),
            Inputs.of(schema, columns_of(one.expression for one in self.ids)),
            self._with_newcomers(solved.factors),
            (rows, columns),
            aim,
            read.shift,
            read.scale,
            read.shift + unit * moments.mean,
            (ends[0], ends[1]) if self.recommends and not implicit else None,
            None if implicit else Calibration.of(entries, rehearsal, cells, aim.centre, self.wishes.robust),
        )
        values = {"rank": solved.factors.rank, "penalty": aim.penalty * unit}
        values |= (
            {"emphasis": aim.emphasis}
            if implicit
            else {"threshold": aim.threshold * unit}
            if self.wishes.robust
            else {}
        )
        if read.shift and not self.biases:
            values["mean"] = read.shift
        if self.biases:
            values["mean"] = predictor.mean
            values |= {
                f"{word}_bias_sd": unit * one**0.5 for word, one in zip(predictor.words, aim.variances, strict=True)
            }
        if len(cells.rows) >= LEAST_HELD and not implicit:
            typical = np.median(cells.values) if self.wishes.robust else moments.mean
            truth, plain = (
                read.shift + unit * cells.values.astype(float),
                start.at(cells) if self.biases else typical,
            )
            for name, found in (("held_out", solved.rehearsal.at(cells)), ("baseline", plain + 0 * truth)):
                errors = np.abs(truth - predictor.in_units(found))
                values |= (
                    {f"{name}_median_error": np.median(errors)}
                    if self.wishes.robust
                    else {f"{name}_rmse": np.sqrt(np.mean(errors**2))}
                )
        return Fitted(
            title=self._title(read),
            predictor=predictor,
            **named_values(values),
            statistics={**values, "entries": entries.count()},
            rows_used=int(read.moments.weight),
            dropped=read.dropped,
            notes=self._notes(read, solved) + self._warnings(read, moments, values),
            detail=self._detail(read, solved, unit),
        )

    def _title(self, read: Read) -> str:
        kind = "Recommender" if self.recommends else "Robust factorisation" if self.wishes.robust else "Completion"
        how = ["implicit"] * self.wishes.implicit + [f"{self.divide} of {self.blocks} blocks"] * bool(self.divide)
        sides = " and ".join(f"{one.name} ({one.width:,})" for one in read.ids)
        return f"{', '.join([kind, *how])}: {self.outcome.text} by {sides}"

    def _detail(self, read: Read, solved: Solved, unit: float) -> Search:
        lines = [(aim.rank, aim.penalty * unit, aim.emphasis, score) for aim, score in solved.tried]
        tried = np.array(lines, float).reshape(-1, len(TRIED)).T.copy()
        tried[-1] = 1 / tried[-1] if self.wishes.implicit else unit * np.sqrt(tried[-1])
        chosen = next((at for at, (aim, _) in enumerate(solved.tried) if aim is solved.aim), None)
        if not self.recommends:
            return Search(tried, chosen)
        lists = read.entries.every_list()
        return Seen(tried, chosen, Lists(np.append(lists.starts, lists.starts[-1]), lists.columns), self.repeats)

    def _warnings(self, read: Read, moments: Moments, values: dict[str, float]) -> list[str]:
        notes, errors = [], [value for name, value in values.items() if name.startswith(("held_out", "baseline"))]
        if errors and values["rank"] and errors[0] >= errors[1]:
            remedy = " Noisy values without outliers do better with robust=False." * self.wishes.robust
            notes.append(f"On held-out entries it is no better than its baseline.{remedy}")
        far = max(moments.greatest - moments.mean, moments.mean - moments.least)
        if not (self.wishes.robust or self.wishes.implicit) and far**2 * moments.weight > _EXTREME**2 * moments.squares:
            span = f"{read.moments.least:g} to {read.moments.greatest:g}"
            notes.append(f"The values run from {span}, and the extremes sway the fit. Drop them, or give robust=True.")
        return notes

    def _notes(self, read: Read, solved: Solved) -> list[str]:
        entries, wishes, notes = read.entries, self.wishes, []
        if repeated := int(read.moments.weight) - entries.count():
            notes.append(
                f"{counted(repeated, 'row')} repeated a pair of ids. Each such pair was {_MERGED[self.repeats]}."
            )
        if not solved.converged:
            notes.append(
                "The fit was still improving when it ended. A larger penalty or tolerance would settle sooner."
            )
        if not (self.divide or solved.tried or wishes.penalties or wishes.rank == 0):
            notes.append("There are too few entries to choose a rank and a penalty by. Give them.")
        elif wishes.rank is None and not solved.factors.rank:
            notes.append("No factors improved on the held-out entries, so it has none.")
        if wishes.rank is None and solved.factors.rank == RANKS[-1]:
            notes.append(f"No rank above {RANKS[-1]} is tried unless it is given, and one might be better still.")
        each = entries.count() / self.blocks / min(entries.shape)
        if (
            self.divide
            and each < _ENOUGH * max(solved.aim.rank / (self.blocks if self.divide == "partition" else 1), 1) * 0.9
        ):
            notes.append(
                f"Each block has only {each:.3g} entries for an id that is not divided. Fewer blocks may fit better."
            )
        return notes
