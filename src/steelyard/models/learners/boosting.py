"""Gradient-boosted trees, by LightGBM."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import polars as pl
from scipy import sparse

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, quoted, suggestion
from steelyard.models.glm.families import Tweedie
from steelyard.models.learners.engine import Examples, Lesson, borrowed
from steelyard.models.learners.features import Array
from steelyard.models.target import Target

MOST_TREES = 5000
DEFAULTS: dict[str, Any] = {
    "learning_rate": 0.1,
    "num_leaves": 31,
    "min_data_in_leaf": 20,
    "lambda_l2": 1.0,
    "feature_fraction": 0.8,
    "cat_smooth": 50.0,
    "cat_l2": 50.0,
    "max_cat_threshold": 32,
    "extra_trees": False,
}
# LightGBM's others read or write files, or open ports.
_ALSO = (
    *("num_iterations", "max_depth", "max_bin", "lambda_l1", "min_gain_to_split", "min_sum_hessian_in_leaf"),
    *("bagging_fraction", "bagging_freq", "feature_fraction_bynode", "min_data_per_group", "max_cat_to_onehot"),
    *("path_smooth", "monotone_constraints", "interaction_constraints", "max_delta_step"),
)
_ALIASES = {
    "n_estimators": "num_iterations",
    "min_child_samples": "min_data_in_leaf",
    "min_child_weight": "min_sum_hessian_in_leaf",
    "min_split_gain": "min_gain_to_split",
    "colsample_bytree": "feature_fraction",
    "subsample": "bagging_fraction",
    "subsample_freq": "bagging_freq",
    "reg_alpha": "lambda_l1",
    "reg_lambda": "lambda_l2",
}
_OBJECTIVES = {"gaussian": "l2", "binomial": "binary", "negative_binomial": "poisson", "multinomial": "multiclass"}
# It stops once the held-out loss has not fallen over trees whose learning rates add up to this.
_PATIENCE = 2.5
# With less to do, its threads mostly spin waiting for each other, which on a busy machine takes many times as long.
_VALUES_A_THREAD = 300_000


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    known = [*DEFAULTS, *_ALSO]
    for name in options:
        if _ALIASES.get(name, name) not in known:
            raise SteelyardError(f"Boosting has no option {quoted(name)}. {suggestion(name, known)}")
    return {_ALIASES.get(name, name): value for name, value in options.items()}


def options_of(estimator: Any) -> dict[str, Any]:
    """Of LightGBM's own scikit-learn estimators, whose trees can then be saved as text."""
    given, usual = estimator.get_params(), type(estimator)().get_params()
    ours = ("n_jobs", "random_state", "verbose", "verbosity", "importance_type")
    wanted = {name: value for name, value in given.items() if name in _ALIASES or name in DEFAULTS}
    changed = {name: value for name, value in given.items() if name not in ours and value != usual.get(name)}
    return checked_options(wanted | changed)


@dataclass(frozen=True, eq=False)
class Boosted:
    text: str
    """LightGBM's own account of the trees."""
    ended_early: bool = False

    library: ClassVar[str] = "lightgbm"

    @cached_property
    def booster(self) -> Any:
        return borrowed("lightgbm", "Boosting").Booster(model_str=self.text)

    def lines(self, x: Array, target: Target) -> Floats:
        # The caller's threads each have a block.
        return self.booster.predict(x, num_threads=1).reshape(x.shape[0], -1).T

    def gains(self) -> Floats:
        return self.booster.feature_importance("gain").astype(float)

    @property
    def statistics(self) -> dict[str, float]:
        return {"trees": self.booster.current_iteration()}

    def to_record(self) -> dict[str, Any]:
        return {"text": self.text}

    @classmethod
    def from_record(cls, record: dict[str, Any], width: int) -> Boosted:
        loaded = cls(str(record["text"]))
        if loaded.booster.num_feature() != width:
            raise ValueError("its trees are for other columns")
        return loaded


def boost(lesson: Lesson, options: Mapping[str, Any], seconds: float = math.inf) -> Boosted:
    """Given rows that are held out, it keeps the number of trees that does best on them."""
    lightgbm, family, deadline = borrowed("lightgbm", "Boosting"), lesson.target.family, time.monotonic() + seconds
    settings = DEFAULTS | dict(options)
    most, fractions = settings.pop("num_iterations", MOST_TREES), (lesson.training.y % 1).any()
    values = sum(block.size for block in lesson.training.blocks)
    settings |= {
        "objective": "cross_entropy"
        if fractions and family.name == "binomial"
        else _OBJECTIVES.get(family.name, family.name),
        "num_class": family.outputs,
        "tweedie_variance_power": family.power if isinstance(family, Tweedie) else 1.5,
        "seed": lesson.seed % 2**31,
        "num_threads": int(np.clip(values // _VALUES_A_THREAD, 1, pl.thread_pool_size())),
        "deterministic": True,
        "force_col_wise": True,
        "verbosity": -1,
        "bin_construct_sample_cnt": 50_000,
    }
    factors = [place for place, variable in enumerate(lesson.features.variables) if variable.levels]

    def dataset(examples: Examples, **more: Any) -> Any:
        rates, weights = examples.rates
        x = examples.x if sparse.issparse(examples.blocks[0]) else list(examples.blocks)
        return lightgbm.Dataset(x, rates, weight=weights if np.ptp(weights) else None, params=settings, **more)

    training = dataset(lesson.training, categorical_feature=factors)
    booster, watched = lightgbm.Booster(settings, training), len(lesson.held_out) > 0
    if watched:
        booster.add_valid(dataset(lesson.held_out, reference=training, categorical_feature=factors), "held out")
    best, least, late, patience = 1, math.inf, False, _PATIENCE / settings["learning_rate"]
    for trees in range(1, most + 1):
        lesson.progress(None if watched else trees / most)
        exhausted, late = booster.update(), time.monotonic() > deadline and trees < most
        if not watched:
            best = trees
        elif (loss := booster.eval_valid()[0][2]) < least:
            best, least = trees, loss
        if exhausted or late or trees - best > max(patience, best / 10):
            break
    return Boosted(booster.model_to_string(best), late)
