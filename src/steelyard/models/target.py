"""What a model predicts, in the one form in which every kind of prediction is scored.

An outcome is a number, or the place of a label. Predictions are *lines*: one of expected values, which for two labels
is the chance of the second; or with more labels, one of chances for each.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import polars as pl
from scipy import special

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, listed, quoted
from steelyard.contracts.source import Intent, Schema
from steelyard.design import records
from steelyard.design.program import Program
from steelyard.design.rows import Roles, columns_of, total_offset
from steelyard.design.variables import LEVEL_TYPES, Level, Variable
from steelyard.kernels.keys import ABSENT
from steelyard.models.glm.classes import ClassLoss, Softmax
from steelyard.models.glm.families import Binomial, Family, Gaussian, family_from_record

# As in scikit-learn, no chance is nearer than this to 0 or 1.
LEAST_CHANCE = float(np.finfo(float).eps)


@dataclass(frozen=True)
class Target:
    outcome: Variable
    family: Family
    roles: Roles = field(default_factory=dict)
    """Any offset and exposure."""
    calibrated: bool = True
    """False if its predictions only rank the rows or the labels."""
    decided: bool = False
    """Whether they are just labels."""
    quantile: float | None = None
    """Which, if they are of a quantile and not of the mean."""

    @classmethod
    def of(cls, outcome: Variable, family: Family, roles: Roles, calibrated: bool = True) -> Target:
        if isinstance(family, ClassLoss):
            family = Binomial("logit") if outcome.width == 2 else Softmax(classes=outcome.width)
        return cls(outcome, family, {role: roles[role] for role in ("offset", "exposure") if role in roles}, calibrated)

    @property
    def kind(self) -> str:
        """number, event or classes."""
        return "classes" if self.family.coupled else "event" if isinstance(self.family, Binomial) else "number"

    @property
    def labels(self) -> tuple[Level, ...]:
        return tuple(self.outcome.labels) or (False, True)

    @property
    def event_note(self) -> str:
        other, event = self.labels
        return f"The event is {self.outcome.name} = {quoted(event)}, against {quoted(other)}."

    @property
    def lacking(self) -> str:
        """Why a row has no outcome."""
        return " or ".join([f"lack {self.outcome.name}", *(one.text for one in self.roles.values())])

    @property
    def columns(self) -> tuple[str, ...]:
        return columns_of([self.outcome.expression, *self.roles.values()])

    @property
    def intent(self) -> Intent:
        name, levels = self.outcome.expression.bare_column, self.outcome.levels
        return Intent(text=frozenset([name] if name and levels and levels.type == "text" else []))

    def reader(self, schema: Schema) -> Callable[[pl.DataFrame], tuple[Floats, Floats]]:
        """To each row's outcome, or NaN; and its exposure, by which a constant rate is multiplied."""
        exprs = [self.outcome.compile(schema), *(one.compile(schema).as_number() for one in self.roles.values())]
        program = Program(exprs, [self.outcome.name, *(one.text for one in self.roles.values())])

        def read(frame: pl.DataFrame) -> tuple[Floats, Floats]:
            outcomes, *given = program(frame)
            y = self._places(outcomes) if self.outcome.levels else outcomes.to_numpy()
            offset = total_offset(dict(zip(self.roles, (one.to_numpy() for one in given), strict=True)), self.roles)
            y = np.where(np.isfinite(y if offset is None else y + offset), y, np.nan)
            if self.kind != "classes":
                self.family.check(y[y == y], self.outcome.name)
            return y, np.exp(offset) if offset is not None and self.family.link_name == "log" else np.ones(len(y))

        return read

    def _places(self, labels: pl.Series) -> Floats:
        """A class that is new gets the place after the last, for which the chance is zero."""
        assert self.outcome.levels
        places, missing = self.outcome.levels.find(labels), labels.is_null().to_numpy()
        new = (places == ABSENT) & ~missing
        if new.any() and (self.kind == "event" or ((new | missing).all() and new.sum() > len(self.labels))):
            raise SteelyardError(
                f"The outcome {quoted(self.outcome.name)} includes {quoted(labels.filter(new)[0])}, but the model "
                f"knows only {listed(map(quoted, self.labels))}. Spell it as those are, or leave it out with where=."
            )
        return np.where(missing, np.nan, np.minimum(places, len(self.labels)))

    def lines(self, predictions: pl.DataFrame) -> Floats:
        """From what any predictor of this outcome gives. NaN where it gives nothing."""
        names = [name for name in predictions.columns[1:] if name != "cold"]
        if not names:
            return predictions.to_series().cast(pl.Float64).to_numpy()[None]
        found = predictions[:, 1:].to_numpy().T
        found = special.softmax(found, 0) if names[0].startswith("score") else found
        if self.kind == "event":
            return found[-1:]
        own = {name.partition("[")[2][:-1]: line for name, line in zip(names, found, strict=True)}
        return np.array([own.get(str(label), 0 * found[0]) for label in self.labels])

    def predictions(self, lines: Floats) -> pl.DataFrame:
        """As a GLM of the family gives them."""
        if self.kind != "classes":
            return pl.DataFrame({"prediction": lines[0]}, nan_to_null=True)
        chances = {f"probability[{label}]": line for label, line in zip(self.labels, lines, strict=True)}
        likeliest = self.labelled(np.where(np.isnan(lines[0]), np.nan, lines.argmax(0)))
        return pl.DataFrame({"prediction": likeliest, **chances}, nan_to_null=True)

    def labelled(self, places: np.ndarray) -> pl.Series:
        assert self.outcome.levels
        labels = pl.Series([*self.labels, None], dtype=LEVEL_TYPES[self.outcome.levels.type])
        return labels.gather(np.nan_to_num(places, nan=len(self.labels)).astype(np.int64))

    def perfect(self, y: Floats) -> Floats:
        """The lines that foresee these outcomes."""
        return (np.arange(len(self.labels))[:, None] == y) * 1.0 if self.kind == "classes" else y[None]

    def constant(self, y: Floats, exposure: Floats, weights: Floats) -> Floats:
        """The best lines that ignore the row, for an exposure of one."""
        if self.quantile is not None:
            return np.quantile(y, [self.quantile], method="inverted_cdf", weights=weights)
        return self.perfect(y) @ weights / (exposure @ weights)

    def chances(self, lines: Floats) -> Floats:
        """Of every label."""
        return np.vstack([1 - lines, lines]) if self.kind == "event" else lines

    def deviance(self, y: Floats, lines: Floats) -> Floats:
        """Of each row. For a quantile, the pinball loss."""
        if self.kind == "classes":
            return -2 * np.log(np.maximum((self.perfect(y) * lines).sum(0), LEAST_CHANCE))
        if self.quantile is not None:
            return (y - lines[0]) * (self.quantile - (y < lines[0]))
        if isinstance(self.family, Gaussian):
            return (y - lines[0]) ** 2
        if self.kind == "event":
            chance = np.clip(lines[0], LEAST_CHANCE, 1 - LEAST_CHANCE)
            if (y * y == y).all():
                return -2 * np.log(np.where(y > 0, chance, 1 - chance))
            return 2 * (special.rel_entr(y, chance) + special.rel_entr(1 - y, 1 - chance))
        forward, least = self.family.link.forward, 1e-100
        fitted, best = (self.family.terms(y, forward(np.maximum(mean, least))).deviance for mean in (lines[0], y))
        return fitted - best

    def to_record(self) -> dict[str, Any]:
        family = None if self.kind == "classes" else {"family": self.family.name, "family_options": asdict(self.family)}
        roles = {role: records.expression_to_record(expression) for role, expression in self.roles.items()}
        return {"outcome": records.variable_to_record(self.outcome), "family": family, "roles": roles}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Target:
        roles = {role: records.expression_from_record(saved) for role, saved in record["roles"].items()}
        family = Softmax() if record["family"] is None else family_from_record(record["family"])
        return cls.of(records.outcome_from_record(record["outcome"]), family, roles)
