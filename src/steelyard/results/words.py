"""The words of hashed terms that matter most."""

import numpy as np
import polars as pl

from steelyard.contracts.errors import SteelyardError, listed
from steelyard.models.contract import Predictor
from steelyard.models.glm.scoring import Scorer

_PRINTED = 10
_SCHEMA = {"term": pl.String, "favours": pl.String, "word": pl.String, "weight": pl.Float64}


def hashed_terms(predictor: Predictor) -> list[str]:
    variables = predictor.design.columns.variables if isinstance(predictor, Scorer) else ()
    return [variable.name for variable in variables if variable.hashed]


def top_words(predictor: Predictor, count: int) -> pl.DataFrame:
    if not isinstance(predictor, Scorer) or not hashed_terms(predictor):
        raise SteelyardError("The fit has no text() or hash() term, and so no words.")
    columns, leanings, rows = predictor.design.columns, predictor.leanings, []
    sides = [(label, line, 1) for label, line in leanings.items()]
    if None in leanings:
        sides = [("higher", leanings[None], 1), ("lower", leanings[None], -1)]
    for index, own in columns.hashed.items():
        variable = columns.variables[index]
        for label, line, sign in sides:
            pulls = sign * line[own]
            best = np.argsort(-pulls, kind="stable")[: min(count, np.count_nonzero(pulls > 0))].tolist()
            rows += [(variable.name, label, variable.labels[at], sign * pulls[at]) for at in best]
    return pl.DataFrame(rows, _SCHEMA, orient="row")


def lines(predictor: Predictor) -> list[str]:
    if not hashed_terms(predictor):
        return []
    groups = top_words(predictor, _PRINTED).partition_by("term", "favours", as_dict=True).items()
    subject = "a {} outcome" if None in getattr(predictor, "leanings", ()) else "{}"
    return [
        f"Most for {subject.format(favours)} in {term}: {listed(own['word'], _PRINTED)}"
        for (term, favours), own in groups
    ]


def as_coefficients(predictor: Predictor, count: int) -> pl.DataFrame:
    groups = top_words(predictor, 1).height
    words, unknown = top_words(predictor, max(count // max(groups, 1), 1)), pl.lit(None, pl.Float64)
    return words.select(term=pl.format("{}: {}", "favours", "word"), estimate="weight", lower=unknown, upper=unknown)
