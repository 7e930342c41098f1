"""Any scikit-learn estimator, and a few by name. They are saved by skops, which stores no code."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, listed
from steelyard.kernels.hashing import stream, uniforms
from steelyard.models.learners.engine import Lesson, borrowed
from steelyard.models.learners.features import Array
from steelyard.models.target import Target

NAMED: dict[str, tuple[str, str, str, dict[str, Any]]] = {
    "tree": ("tree", "DecisionTreeClassifier", "DecisionTreeRegressor", {"max_leaf_nodes": 32, "min_samples_leaf": 20}),
    "forest": (
        *("ensemble", "RandomForestClassifier", "RandomForestRegressor"),
        {"min_samples_leaf": 5, "max_features": 0.33, "max_leaf_nodes": 4000, "n_jobs": -1},
    ),
    "neighbours": ("neighbors", "KNeighborsClassifier", "KNeighborsRegressor", {"n_neighbors": 25}),
    "kernel-svm": ("svm", "SVC", "SVR", {}),
    "neural-network": ("neural_network", "MLPClassifier", "MLPRegressor", {"early_stopping": True}),
}
MOST_ROWS = {"kernel-svm": 20_000, "neighbours": 100_000}
"""Beyond these, training or predicting takes minutes."""
_STANDARDISED = ("kernel-svm", "neural-network")
_KERNELS = "ConstantKernel DotProduct Matern Product RBF Sum WhiteKernel"
# Beside scikit-learn's estimators and NumPy's arrays, which skops trusts itself. None of these calls what it holds.
_TRUSTED = [
    *(f"sklearn.calibration.{name}" for name in ("_CalibratedClassifier", "_SigmoidCalibration")),
    *(f"sklearn.neural_network._stochastic_optimizers.{name}Optimizer" for name in ("Adam", "SGD")),
    *(
        f"sklearn.metrics._dist_metrics.{name}Distance{bits}"
        for name in ("Euclidean", "Manhattan")
        for bits in (32, 64)
    ),
    *("sklearn.neighbors._kd_tree.KDTree", "sklearn.neighbors._ball_tree.BallTree", "sklearn.tree._tree.Tree"),
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    *(f"sklearn.gaussian_process.kernels.{name}" for name in _KERNELS.split()),
    *(f"sklearn.feature_selection._univariate_selection.{name}" for name in ("f_classif", "f_regression", "chi2")),
    *(f"sklearn.model_selection._split.{name}" for name in ("KFold", "StratifiedKFold", "TimeSeriesSplit")),
    *("sklearn.gaussian_process._gpc._BinaryGaussianProcessClassifierLaplace", "sklearn.utils._bunch.Bunch"),
    *(f"scipy.interpolate._bsplines.{name}" for name in ("BSpline", "_BSpline")),
    "sklearn._loss.loss.HalfTweedieLossIdentity",
    *("numpy.dtype", "scipy.sparse._csr.csr_matrix", "scipy.sparse._csr.csr_array"),
]


@dataclass(frozen=True, eq=False)
class Scikit:
    estimator: Any
    shift: float
    scale: float
    """These take its predictions back to the outcome's units."""
    rows: int
    usual: Floats
    """The mean of each line in training. One row's worth of it keeps a chance or a rate from being zero."""

    library: ClassVar[str] = "scikit-learn"

    def lines(self, x: Array, target: Target) -> Floats:
        x, usual = _as_taken(self.estimator, x), self.usual[:, None]
        if not hasattr(self.estimator, "predict_proba") and hasattr(self.estimator, "classes_"):
            lines = target.perfect(self.estimator.predict(x).astype(float))
        elif not hasattr(self.estimator, "predict_proba"):
            lines = np.reshape(self.estimator.predict(x), (1, -1)).astype(float) * self.scale + self.shift
            if target.family.name == "gaussian":
                return lines
            lines = np.clip(lines, 0, 1 if target.kind == "event" else None)
        else:
            lines = np.zeros((len(target.labels), x.shape[0]))
            lines[self.estimator.classes_] = self.estimator.predict_proba(x).T
            lines = lines[-len(usual) :]
        return (self.rows * lines + usual) / (self.rows + 1)

    def gains(self) -> Floats | None:
        return getattr(self.estimator, "feature_importances_", None)

    @property
    def statistics(self) -> dict[str, float]:
        return {}

    def to_record(self) -> dict[str, Any]:
        skops = borrowed("skops.io", "Saving a scikit-learn estimator")
        name = type(self.estimator).__name__
        try:
            content = skops.dumps(self.estimator)
            strangers = sorted(set(skops.get_untrusted_types(data=content)) - set(_TRUSTED))
        except Exception as error:
            strangers = [str(error)]
        if strangers:
            raise SteelyardError(
                f"This {name} cannot be saved, since loading its {listed(strangers)} is not known to be safe, "
                "and could run code. Leave that part out, or use the fit without saving it."
            )
        return vars(self) | {"estimator": np.frombuffer(content, np.uint8)}

    @classmethod
    def from_record(cls, record: dict[str, Any], width: int) -> Scikit:
        skops = borrowed("skops.io", "Loading a scikit-learn estimator")
        estimator = skops.loads(record["estimator"].tobytes(), trusted=_TRUSTED)
        if getattr(estimator, "n_features_in_", width) != width:
            raise ValueError("its estimator is for other columns")
        return cls(estimator, float(record["shift"]), float(record["scale"]), int(record["rows"]), record["usual"])


def _as_taken(estimator: Any, x: Array) -> Array:
    takes_sparse = borrowed("sklearn.utils", "An estimator").get_tags(estimator).input_tags.sparse
    return x.toarray() if sparse.issparse(x) and not takes_sparse else x


def _fresh(learner: Any, options: Mapping[str, Any], classifies: bool, seed: int) -> Any:
    if isinstance(learner, str):
        module, classifier, regressor, defaults = NAMED[learner]
        kind = getattr(borrowed(f"sklearn.{module}", f"The {learner}"), classifier if classifies else regressor)
        learner = kind(**defaults)
    estimator = borrowed("sklearn.base", "An estimator").clone(learner).set_params(**options)
    unseeded = (
        name for name, value in estimator.get_params().items() if name.endswith("random_state") and value is None
    )
    return estimator.set_params(**dict.fromkeys(unseeded, seed % 2**32))


def train(lesson: Lesson, learner: Any, options: Mapping[str, Any]) -> Scikit:
    target, examples = lesson.target, lesson.training
    labelled = target.kind != "number" and not (examples.y % 1).any()
    estimator = _fresh(learner, options, labelled, lesson.seed)
    classifies = borrowed("sklearn.base", "An estimator").is_classifier(estimator)
    if classifies > labelled or (target.kind == "classes" and not classifies):
        raise SteelyardError(
            f"{type(estimator).__name__} predicts {'labels' if classifies else 'numbers'}, but the outcome is "
            f"{'a number. If it is a label, give family=multinomial' if classifies else 'a label'}."
        )
    step, last = estimator.steps[-1] if hasattr(estimator, "steps") else (None, estimator)
    weighs = borrowed("sklearn.utils.validation", "An estimator").has_fit_parameter(last, "sample_weight")
    if classifies and hasattr(estimator, "decision_function") and not hasattr(estimator, "predict_proba"):
        calibration = borrowed("sklearn.calibration", "An estimator")
        estimator = calibration.CalibratedClassifierCV(estimator, cv=3, ensemble=False)
        weighs = weighs and step is None
    y, weights = examples.rates
    usual = target.perfect(y) @ weights / len(y)
    if np.ptp(weights) and not weighs:
        # Each row then comes its weight's number of times, give or take one.
        places = np.arange(len(y)) + uniforms(stream(lesson.seed, "weights"), 1)
        drawn = np.searchsorted(np.cumsum(weights), places).clip(max=len(y) - 1)
        examples = examples.take(drawn)
        lesson.notes.append(
            f"It takes no weights, so rows were drawn by them: {len(np.unique(drawn)):,} distinct ones."
        )
        y, weights = examples.rates[0], np.ones(len(examples))
    standardised = not classifies and isinstance(learner, str) and learner in _STANDARDISED
    shift, scale = (float(y.mean()), float(y.std()) or 1.0) if standardised else (0.0, 1.0)
    lesson.progress(None)
    with warnings.catch_warnings(action="ignore", category=borrowed("sklearn.exceptions", "").ConvergenceWarning):
        estimator.fit(
            _as_taken(estimator, examples.x),
            y.astype(np.int64) if classifies else (y - shift) / scale,
            **({f"{step}__sample_weight" if step else "sample_weight": weights} if np.ptp(weights) else {}),
        )
    # The caller's threads each have a block to predict, and a sum in threads would vary in its last digit.
    if "n_jobs" in estimator.get_params(deep=False):
        estimator.set_params(n_jobs=None)
    # A search is needed no more once it has found its best.
    trained = Scikit(getattr(estimator, "best_estimator_", estimator), shift, scale, len(y), usual)
    # One that cannot predict must fail now.
    trained.lines(examples.blocks[0][:1], target)
    return trained
