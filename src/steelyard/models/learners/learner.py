"""`sy.Learner`: its options, and the plan that trains it."""

import math
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import CancelledError
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from steelyard.contracts.errors import SteelyardError, counted, first_line, quoted, require_choice, require_whole
from steelyard.contracts.plan import Plan
from steelyard.contracts.source import Source, Table
from steelyard.contracts.workspace import Workspace
from steelyard.design.dropping import no_usable_rows
from steelyard.design.folds import Folds, split_roles
from steelyard.design.inputs import Inputs
from steelyard.design.rows import Roles, columns_of, parse_roles
from steelyard.kernels.memory import return_freed_memory
from steelyard.models.blend import Blend
from steelyard.models.contract import Capabilities, Fitted, Gatherer, Predictor, named_values
from steelyard.models.glm.model import GLM
from steelyard.models.glm.recipe import GLMRecipe
from steelyard.models.guessing import learn_target
from steelyard.models.learners import boosting, scikit
from steelyard.models.learners.drawing import Drawing, Drawn
from steelyard.models.learners.engine import Engine, Examples, Lesson, borrowed
from steelyard.models.learners.features import Features
from steelyard.models.learners.leaves import Leaves, find_leaves
from steelyard.models.learners.predictor import LearnedPredictor
from steelyard.models.statistics.estimators import is_estimator
from steelyard.sources.opened import held_table
from steelyard.summaries.sample import sample_rows

NAMES = ("boosting", "leaves", *scikit.NAMED)
MOST_SUBSETS = 100
_SURVEY_ROWS, _HELD_OUT_ROWS, _LEAST_PARTS = 100_000, 30_000, 7
_LIBRARY_BYTES, _LEAST_BYTES, _MOST_LEAF_ROWS = 120 * 10**6, 60 * 10**6, 200_000
# What a library needs, as measured: copies of a row's features, and further bytes for it and for each of its classes.
_NEEDS = {True: (1.5, 70, 30), False: (4.0, 200, 30)}


@dataclass(frozen=True)
class Learner:
    """Boosting, or any scikit-learn estimator, on a formula's terms. It needs the `learners` extra.

    It trains on as many random rows as memory allows, and says so if that is not all of them. Gaps and new levels
    get predictions too. It has no error bars: judge it with `sy.evaluate`, and read it with `explain`.

    Args:
        formula: Numbers, factors, `text()` and `hash()`. It finds curves and interactions itself.
        learner: "boosting", "leaves" (a lasso on the leaves of small trees), "tree", "forest", "neighbours",
            "kernel-svm" or "neural-network"; or a scikit-learn estimator.
        family, exposure, power: As for `sy.GLM`. By default text is classes, zeros and ones are an event, and any
            other number is Gaussian.
        options: For the library. Without `num_iterations`, boosting holds out some rows to see when to stop.
        split: Which rows those are: "random", "group:COLUMN", or "time:COLUMN" for the latest.
        subsets: Train on so many disjoint subsets, and average their predictions.
        seconds: Boosting adds no more trees after this long.

    >>> import steelyard as sy
    >>> fit = sy.fit(sy.Learner("y ~ .", "forest"), sy.simulate("linear", rows=500, columns=2))
    >>> fit.table()["term"].to_list()
    ['x1', 'x2']
    """

    formula: str
    learner: Any = "boosting"
    _: KW_ONLY
    family: str | None = None
    exposure: str | None = None
    power: float | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    split: str = "random"
    subsets: int = 1
    seconds: float | None = None

    capabilities: ClassVar[Capabilities] = Capabilities(
        ("auto", "none"), ("precision_weights", "sampling_weights"), False, intervals=False, terms=("text", "hash")
    )

    def __post_init__(self) -> None:
        if not isinstance(self.options, Mapping):
            raise SteelyardError("options= takes a dict, such as {'num_leaves': 15}.")
        if isinstance(self.learner, type) or not (isinstance(self.learner, str) or is_estimator(self.learner)):
            raise SteelyardError("A learner is a name such as 'forest', or an estimator such as ExtraTreesRegressor().")
        if type(self.learner).__module__.startswith("lightgbm"):
            object.__setattr__(self, "options", boosting.options_of(self.learner) | dict(self.options))
            if self.family is None and "Classifier" in type(self.learner).__name__:
                object.__setattr__(self, "family", "multinomial")
            object.__setattr__(self, "learner", "boosting")
        if isinstance(self.learner, str):
            require_choice("learner", self.learner, NAMES)
        if self.boosts:
            object.__setattr__(self, "options", boosting.checked_options(self.options))
        if self.seconds is not None and not (self.boosts and isinstance(self.seconds, Real) and self.seconds > 0):
            raise SteelyardError(
                "seconds= goes with boosting, and must be above zero. For others, give fit time_limit=."
            )
        object.__setattr__(self, "subsets", require_whole("subsets", self.subsets, 1, MOST_SUBSETS))
        split_roles(self.split)
        self._glm()

    @property
    def name(self) -> str:
        return self.learner if isinstance(self.learner, str) else type(self.learner).__name__

    @property
    def boosts(self) -> bool:
        return self.name in NAMES[:2]

    def borrow(self) -> None:
        borrowed(
            "lightgbm" if self.boosts else f"sklearn.{scikit.NAMED.get(self.name, ['base'])[0]}",
            f"The learner {quoted(self.name)}",
        )

    def _glm(self) -> GLM:
        if self.exposure is not None and self.family not in ("poisson", "tweedie", "negative_binomial"):
            raise SteelyardError("A learner's exposure= goes with family='poisson', 'tweedie' or 'negative_binomial'.")
        return GLM(self.formula, family=self.family or "gaussian", exposure=self.exposure, power=self.power)

    def recipe(self, source: Source, roles: Roles) -> LearnerRecipe:
        recipe = self._glm().parsed(source, {**roles, **parse_roles(split_roles(self.split), source)}, self)
        if curves := [variable.name for variable in recipe.formula.variables if variable.curve]:
            raise SteelyardError(
                f"A learner finds its own curves. Write the plain number in place of {quoted(curves[0])}."
            )
        return LearnerRecipe(**vars(recipe), model=self)


@dataclass(frozen=True)
class LearnerRecipe(GLMRecipe):
    model: Learner

    def plan(self, table: Table, gatherer: Gatherer, workspace: Workspace, seed: int) -> Plan[Fitted]:
        model, columns = self.model, tuple(self.columns)
        model.borrow()
        sample, rows = yield from sample_rows(table, columns, _SURVEY_ROWS)
        if not rows:
            raise no_usable_rows({}, sum(table.part_rows))
        family = self.family if model.family else None
        target = yield from learn_target(table, self.formula.outcome, family, self.roles)
        variables, held = self.formula.variables, held_table(sample, table.schema)
        features = yield from Features.learned(variables, held, sample, model.boosts)
        notes = features.notes(sample, table.schema)
        del sample, held
        most, limit = self._most_rows(features, target.family.outputs, workspace)
        share, folds = min(most / rows, 1 / model.subsets), None
        if model.boosts and (model.name == "leaves" or "num_iterations" not in model.options):
            cells = 2 if model.name == "leaves" else int(np.clip(share * rows // _HELD_OUT_ROWS, _LEAST_PARTS, 100))
            folds = yield from Folds(cells - ("time" in self.roles), self.roles, table.schema, seed).learn(table)
        drawing, started = Drawing(table, columns, target, features, self.roles, folds, seed), time.monotonic()
        engines, dropped, used = [], Counter[str](), 0
        for subset in range(model.subsets):
            drawn = yield from drawing.between(subset * share, (subset + 1) * share)
            if rows > _SURVEY_ROWS:
                return_freed_memory()
            lesson = self._lesson(drawing, drawn, workspace, notes)
            seconds = ((model.seconds or math.inf) - (time.monotonic() - started)) / (model.subsets - subset)
            engines.append((yield from self._trained(lesson, seconds, gatherer, workspace)))
            dropped, used = dropped + drawn.dropped, used + len(lesson.training) + len(lesson.held_out)
            del drawn, lesson
        inputs = Inputs.of(table.schema, columns_of([*(one.expression for one in variables), *target.roles.values()]))
        members = [LearnedPredictor(target, features, engine, inputs) for engine in engines]
        predictor: Predictor = Blend(target, members, np.ones(len(members))) if members[1:] else members[0]
        notes += [f"It is the mean of {model.subsets} fits, to disjoint random subsets."] * (model.subsets > 1)
        if undrawn := rows - used - dropped.total():
            dropped["were not drawn"] = undrawn
            notes.append(f"It was trained on {counted(used, 'random row')}: as many as {limit}. subsets= uses more.")
        if any(getattr(engine, "ended_early", False) for engine in engines):
            notes.append("It was still adding trees when its time ran out.")
        return self._fitted(predictor, members, used, dict(dropped), notes)

    def _most_rows(self, features: Features, outputs: int, workspace: Workspace) -> tuple[float, str]:
        copies, each, by_class = _NEEDS[self.model.boosts]
        row_bytes = features.row_bytes if self.model.boosts else 4 * sum(features.widths)
        fitting = max(workspace.spare - _LIBRARY_BYTES, _LEAST_BYTES) / (copies * row_bytes + each + by_class * outputs)
        practical = {"leaves": _MOST_LEAF_ROWS, **scikit.MOST_ROWS}.get(self.model.name, math.inf)
        return min((fitting, "memory_limit allows"), (practical, "this learner can take in good time"))

    def _lesson(self, drawing: Drawing, drawn: Drawn, workspace: Workspace, notes: list[str]) -> Lesson:
        training, held_out = Examples.joined(drawn.training), Examples.joined(drawn.held_out)
        if not len(training) + len(held_out):
            raise no_usable_rows(drawn.dropped, sum(drawing.table.part_rows))
        if drawing.folds and not (len(training) and len(held_out)):
            raise SteelyardError("There are too few rows, groups or times to hold some out. Give num_iterations.")
        if not np.ptp(training.y):
            raise SteelyardError(f"The outcome {quoted(self.outcome.text)} is the same in every row that was drawn.")
        progress = partial(workspace.progress, f"Training {self.model.name}")
        return Lesson(drawing.target, drawing.features, training, held_out, drawing.seed, progress, notes)

    def _trained(self, lesson: Lesson, seconds: float, gatherer: Gatherer, workspace: Workspace) -> Plan[Engine]:
        model = self.model
        try:
            if model.name == "leaves":
                return (yield from find_leaves(lesson, model.options, gatherer, workspace))
            if model.boosts:
                return boosting.boost(lesson, model.options, seconds)
            return scikit.train(lesson, model.learner, model.options)
        except SteelyardError, CancelledError:
            raise
        except Exception as error:
            raise SteelyardError(f"{model.name} raised {type(error).__name__}: {first_line(error)}.") from error

    def _fitted(
        self,
        predictor: Predictor,
        members: list[LearnedPredictor],
        used: int,
        dropped: dict[str, int],
        notes: list[str],
    ) -> Fitted:
        """The table has the rules of a lasso on leaves; or each term's share of what the trees' splits gained."""
        first, gains = members[0], [member.engine.gains() for member in members]
        names = [variable.name for variable in first.features.variables]
        if isinstance(first.engine, Leaves) and not members[1:]:
            values = first.engine.rules(first.features, first.target)
        elif gains[0] is None:
            values = dict.fromkeys(names, math.nan)
            notes.append("It has no coefficients. See what it relies on with explain.")
        else:
            total = first.features.by_variable(np.sum(np.array(gains), axis=0))
            values = dict(zip(names, total / (total.sum() or 1), strict=True))
            notes.append("Each estimate is the term's share of what the splits gained in training. explain is surer.")
        if first.target.outcome.levels and first.target.kind == "event":
            notes.append(first.target.event_note)
        statistics = first.engine.statistics.keys()
        return Fitted(
            title=f"{self.model.name[0].upper()}{self.model.name[1:]} ({first.target.family.name}): {self.shown}",
            predictor=predictor,
            **named_values(values),
            statistics={name: sum(member.engine.statistics[name] for member in members) for name in statistics},
            rows_used=used,
            dropped=dropped,
            notes=notes,
        )
