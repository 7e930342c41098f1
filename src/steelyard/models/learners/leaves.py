"""The leaves of small trees as the terms of a lasso (Friedman and Popescu, 2008; He and others, 2014)."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import polars as pl
from scipy import special

from steelyard.contracts.arrays import Floats, Indices
from steelyard.contracts.plan import Plan
from steelyard.contracts.workspace import Workspace
from steelyard.design import records
from steelyard.design.rows import parse_roles
from steelyard.models.contract import Gatherer
from steelyard.models.glm.scoring import Scorer
from steelyard.models.learners.boosting import Boosted, boost
from steelyard.models.learners.engine import Lesson
from steelyard.models.learners.features import Array, Features
from steelyard.models.penalised.lasso import Lasso
from steelyard.models.target import Target
from steelyard.sources.frames import PolarsFrame

_SMALL_TREES = {"num_iterations": 40, "num_leaves": 8, "max_depth": 4, "learning_rate": 0.2, "max_cat_threshold": 8}
_LINKS = {"event": special.expit, "classes": lambda eta: special.softmax(eta, 0)}


@dataclass(frozen=True, eq=False)
class Leaves:
    trees: Boosted
    constants: Floats
    values: Floats
    """By linear predictor, tree and leaf."""

    library: ClassVar[str] = "leaves"

    def lines(self, x: Array, target: Target) -> Floats:
        cells = _cells(self.trees, x, self.values.shape[2])
        eta = np.array([own.ravel()[cells].sum(1) for own in self.values]) + self.constants[:, None]
        return _LINKS.get(target.kind, np.asarray if target.family.name == "gaussian" else np.exp)(eta)

    def gains(self) -> Floats:
        return self.trees.gains()

    @property
    def statistics(self) -> dict[str, float]:
        return self.trees.statistics | {"nonzero": int(np.count_nonzero(self.values))}

    def rules(self, features: Features, target: Target) -> dict[str, float]:
        """The coefficient of each leaf that has one, by its conditions."""
        found: dict[str, float] = {}
        trees = [tree["tree_structure"] for tree in self.trees.booster.dump_model()["tree_info"]]
        prefixes = [f"{label}: " for label in target.labels] if target.kind == "classes" else [""]
        for prefix, constant, values in zip(prefixes, self.constants, self.values, strict=True):
            own = {"Intercept": float(constant)}
            for tree, line in zip(trees, values, strict=True):
                for leaf, rule in _rules(tree, features, {}):
                    own[rule] = own.get(rule, 0.0) + line[leaf]
            ranked = sorted(own.items(), key=lambda pair: (pair[0] != "Intercept", -abs(pair[1])))
            found |= {prefix + rule: value for rule, value in ranked if value}
        return found

    def to_record(self) -> dict[str, Any]:
        return self.trees.to_record() | {"constants": self.constants, "values": self.values}

    @classmethod
    def from_record(cls, record: dict[str, Any], width: int) -> Leaves:
        trees, (outputs, _, leaves) = Boosted.from_record(record, width), record["values"].shape
        values = records.array(record["values"], (outputs, trees.booster.num_trees(), leaves))
        return cls(trees, records.array(record["constants"], (outputs,)), values)


def _cells(trees: Boosted, x: Array, leaves: int) -> Indices:
    """By row and tree, a number for the leaf that no other tree's has."""
    found = trees.booster.predict(x, pred_leaf=True, num_threads=1).reshape(x.shape[0], -1)
    return found + leaves * np.arange(found.shape[1])


def find_leaves(lesson: Lesson, options: Mapping[str, Any], gatherer: Gatherer, workspace: Workspace) -> Plan[Leaves]:
    """The lasso gets the rows that are held out. On the trees' own it would trust every leaf too much."""
    settings, rows, target = _SMALL_TREES | dict(options), lesson.held_out, lesson.target
    trees = boost(replace(lesson, held_out=rows.take(slice(0))), settings)
    shape = (target.family.outputs, trees.booster.num_trees(), int(settings["num_leaves"]))
    cells = pl.Series(_cells(trees, rows.x, shape[2])).arr.to_list()
    rates, weights = rows.rates
    source = PolarsFrame(pl.DataFrame({"y": rates, "w": weights, "leaf": cells}))
    family = {"negative_binomial": "poisson"}.get(target.family.name, target.family.name)
    power = getattr(target.family, "power", None)
    lasso = Lasso("y ~ hash(leaf)", family=family, power=power, folds=4, steps=25, frequencies=False)
    recipe = lasso.recipe(source, parse_roles({"sampling_weights": "w"}, source))
    fitted = yield from recipe.plan(source.open(source.columns, workspace), gatherer, workspace, lesson.seed)
    linear = fitted.predictor
    assert isinstance(linear, Scorer)
    lines = fitted.estimates.reshape(-1, linear.design.columns.layout.width)
    constants, values = np.full(shape[0], -50.0), np.zeros((shape[0], shape[1] * shape[2]))
    outputs = np.unique(rows.y).astype(np.int64) if target.kind == "classes" else np.arange(1)
    constants[outputs] = lines[:, 0]
    values[np.ix_(outputs, list(map(int, linear.design.columns.variables[0].labels)))] = lines[:, 1:]
    return Leaves(trees, constants, values.reshape(shape))


def _rules(node: dict[str, Any], features: Features, path: dict[object, str]) -> Iterator[tuple[int, str]]:
    if "split_feature" not in node:
        yield node.get("leaf_index", 0), " and ".join(path.values()) or "Intercept"
        return
    for side, condition in zip(("left_child", "right_child"), _conditions(node, features), strict=True):
        # A later bound on the same side of a number is the tighter, and takes the earlier one's place.
        bound = node["decision_type"] == "<=" and node["missing_type"] != "NaN"
        key = (node["split_feature"], side) if bound else condition
        yield from _rules(node[side], features, path | {key: condition})


def _conditions(node: dict[str, Any], features: Features) -> tuple[str, str]:
    starts = np.cumsum([0, *features.widths])
    place = int(np.searchsorted(starts, node["split_feature"], "right")) - 1
    variable, threshold = features.variables[place], node["threshold"]
    if variable.levels:
        labels = [variable.labels[int(code)] for code in str(threshold).split("||")]
        return f"{variable.name} in {labels}", f"{variable.name} not in {labels}"
    name = variable.name + (f"[{variable.labels[node['split_feature'] - starts[place]]}]" if variable.hashed else "")
    if threshold > 1e30:
        return f"{name} is not None", f"{name} is None"
    cut = threshold + features.centres[place]
    sides = [f"{name} {sign} {cut if abs(cut) > 1e-30 else 0:.7g}" for sign in ("<=", ">")]
    if node["missing_type"] == "NaN":
        sides[not node["default_left"]] = f"({sides[not node['default_left']]} or missing)"
    return sides[0], sides[1]
