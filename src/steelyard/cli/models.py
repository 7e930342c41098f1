"""The models of the `fit` command, and the options that only some of them have."""

from collections.abc import Callable
from typing import Any

import click

MODELS = {
    "glm": "GLM",
    "lasso": "Lasso",
    "stepwise": "Stepwise",
    "split-and-conquer": "SplitAndConquer",
    "loess": "Loess",
    "huber": "Huber",
    "quantile": "Quantile",
    "svm": "SVM",
    "naive-bayes": "NaiveBayes",
    "lda": "LDA",
    "online": "Online",
    "completion": "Completion",
    "recommender": "Recommender",
    "denoiser": "Denoiser",
    "learner": "Learner",
}
LEARNERS = ("boosting", "leaves", "tree", "forest", "neighbours", "kernel-svm", "neural-network")
_COUNT = {"type": int, "metavar": "N"}
_NUMBER = {"type": float}
_COLUMN = {"metavar": "COLUMN"}
_SWITCH = {"is_flag": True}

MODEL_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "family": ("gaussian (default), binomial, poisson, gamma, tweedie, negative_binomial or multinomial.", {}),
    "link": ("If not the family's usual one: probit, cloglog, log or inverse.", {}),
    "offset": ("Added to the linear predictor.", {"metavar": "EXPR"}),
    "exposure": ("Its logarithm is added to the linear predictor.", {"metavar": "EXPR"}),
    "power": ("Tweedie variance power. Default: 1.5.", _NUMBER),
    "theta": ("Negative binomial shape. Default: estimated.", _NUMBER),
    "penalty": ("Paths and matrices: one to use; or, repeated, several to choose among.", _NUMBER | {"multiple": True}),
    "mix": ("lasso: from 0 for ridge to 1, the default.", _NUMBER),
    "rule": ("Paths: how to choose. min (default), 1se, aic, bic or cp.", {}),
    "folds": ("Paths: 10 by default, or for svm 5.", _COUNT),
    "split": ("Paths and boosting: random, group:COLUMN or time:COLUMN.", {}),
    "nested": ("Paths: also find the error of the whole procedure.", _SWITCH),
    "steps": ("Paths: their length. 100 by default, or for svm 12.", _COUNT),
    "unpenalised": ("Paths: keep this term, unshrunk. May be repeated.", {"metavar": "TERM", "multiple": True}),
    "standardize": ("Paths: scale each penalty by its column's spread.", _SWITCH),
    "frequencies": ("Paths: see how often terms are kept on halves.", _SWITCH),
    "votes": ("split-and-conquer: the subsets that must choose a column. Default: by BIC.", _COUNT),
    "span": ("loess: the share of the rows in a neighbourhood. Default: chosen.", _NUMBER),
    "threshold": ("huber: in scales. Default: 1.345. Robust matrices: in the values' units.", _NUMBER),
    "quantile": ("quantile: which. Default: 0.5.", _NUMBER),
    "smoothing": ("naive-bayes: added to every count. Default: 1.", _NUMBER),
    "half_life": ("online: forget, by half in this many rows.", _NUMBER),
    "rates": ("online: a step size to race. May be repeated.", _NUMBER | {"multiple": True}),
    "replicas": ("online: for error bars. Default: 15.", _COUNT),
    "row": ("completion: the ids of its rows.", _COLUMN),
    "column": ("completion: those of its columns.", _COLUMN),
    "user": ("recommender: the ids of its users.", _COLUMN),
    "item": ("recommender: those of its items.", _COLUMN),
    "implicit": ("recommender: a row says only that the user likes the item.", _SWITCH),
    "emphasis": ("recommender: the extra weight of such a row. Default: chosen.", _NUMBER),
    "rank": ("Matrices: the most factors. Default: chosen.", _COUNT),
    "biases": ("Matrices: a mean, and a bias for each id.", _SWITCH),
    "solver": ("Matrices: als (default) or nuclear.", {}),
    "robust": ("Matrices: allow for sparse outliers.", _SWITCH),
    "duplicates": ("Matrices: mean, sum, last or error.", {}),
    "divide": ("Matrices: proj-ens, proj, rp, rp-ens, nys, nys-ens or partition.", {}),
    "blocks": ("Matrices: how many to divide into. Default: 10.", _COUNT),
    "tolerance": ("Matrices: the gain at which to end. Default: 0.001.", _NUMBER),
    "signal": ("denoiser: cut, sparse-pca, ordering or matching.", {}),
    "risk": ("denoiser: the expected sum of squared errors that will do.", _NUMBER),
    "onto": ("denoiser: l1, hypersimplex, nuclear, elliptope or hull. Default: chosen.", {}),
    "amplitude": ("denoiser: the size of the signal's entries.", _NUMBER),
    "block": ("denoiser: the rows in sparse-pca's block.", _COUNT),
    "band": ("denoiser: an ordering's value on each diagonal. Repeat it.", _NUMBER | {"multiple": True}),
    "noise": ("denoiser: its standard deviation. Default: estimated.", _NUMBER),
    "radius": ("denoiser: of the set, without --signal.", _NUMBER),
    "height": ("denoiser: the matrix's rows, if it is not square.", _COUNT),
    "options": (
        "Learners: for the library, such as num_leaves=15. May be repeated.",
        {"metavar": "NAME=VALUE", "multiple": True},
    ),
    "seconds": ("boosting: add no more trees after this long.", _NUMBER),
}


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, (text, settings) in reversed(MODEL_OPTIONS.items()):
        flag = f"--{name.replace('_', '-')}" + f"/--no-{name}" * (settings is _SWITCH)
        command = click.option(flag, help=text, **settings | ({"default": None} if settings is _SWITCH else {}))(
            command
        )
    return click.option("--model", default="glm", help=f"Or {', '.join([*list(MODELS)[1:-1], *LEARNERS])}.")(command)
