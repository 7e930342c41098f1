"""Time that the race leaves over goes on boosting: steps in random directions from its best options so far."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from steelyard.kernels.hashing import stream, uniforms
from steelyard.models.learners.boosting import DEFAULTS
from steelyard.models.learners.learner import Learner
from steelyard.procedures.racing.entries import Entry
from steelyard.procedures.racing.race import HOPELESS, Racing

_MOST_TRIES, _MOST_MISSES = 40, 12
# The least, the greatest, and the usual size of a step in the logarithm.
_RANGES = {
    "num_leaves": (2, 1000, 0.7),
    "learning_rate": (0.02, 0.4, 0.4),
    "min_data_in_leaf": (2, 1000, 0.9),
    "lambda_l2": (0.01, 1000.0, 1.5),
    "feature_fraction": (0.1, 1.0, 0.3),
    "cat_smooth": (5.0, 2000.0, 0.9),
    "cat_l2": (1.0, 2000.0, 0.9),
    "max_cat_threshold": (1, 64, 1.0),
}
_FLIP = 0.3


def _stepped(options: dict[str, Any], key: np.uint64, way: int) -> dict[str, Any]:
    *chances, flip = uniforms(key, len(_RANGES) + 1)
    moved = {"extra_trees": options["extra_trees"] != bool(flip < _FLIP and way > 0)}
    for (name, (least, most, size)), step in zip(_RANGES.items(), special.ndtri(chances), strict=True):
        value = float(np.clip(options[name] * np.exp(way * size * step), least, most))
        moved[name] = round(value) if isinstance(least, int) else float(f"{value:.2g}")
    return options | moved


def tune(racing: Racing) -> None:
    """A step that fails is next tried the other way. The best try is entered."""
    start = next((entry for entry in racing.scored if entry.candidate.tunable), None)
    if not racing.timed or start is None or start.ended == HOPELESS:
        return
    best, misses, tries, way, spent = start, 0, 0, 1, 0.0
    while tries < _MOST_TRIES and misses < _MOST_MISSES and racing.left > 1.2 * best.trials[-1].seconds:
        model = best.candidate.model
        assert isinstance(model, Learner)
        key = stream(racing.trainer.seed, "tuning", tries - (way < 0))
        model = replace(model, options=_stepped(DEFAULTS | dict(model.options), key, way))
        entry = Entry(replace(start.candidate, name="boosting (tuned)", model=model), start.trials[-1].share, ended="")
        racing.attempt(entry, min(racing.left, 4 * best.trials[-1].seconds))
        tries, spent = tries + 1, spent + entry.spent
        if entry.trials and racing.sign * (entry.marks[0] - best.marks[0]) > 0:
            racing.entries = [*(one for one in racing.entries if one is start or one is not best), entry]
            best, misses, way = entry, 0, 1
        else:
            misses, way = misses + 1, -way
    if best is not start:
        best.candidate, best.spent = replace(best.candidate, note=f"the best of {tries} tries"), spent
        best.ended = start.ended
        racing.forget_beaten()
