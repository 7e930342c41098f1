"""Other libraries' fits. Each takes a frame, and returns a function from a frame to its predictions."""

import numpy as np
import polars as pl

PATH_STEPS = 50


def path_shares(sparse):
    """Words are not standardised, and their path must go further down to take in as many."""
    return np.geomspace(1, 1e-3 if sparse else 0.02, PATH_STEPS)


def numbers(frame):
    return frame.drop("y").to_numpy()


def fitted(model, frame, method="predict", prepare=numbers):
    model.fit(prepare(frame), frame["y"].to_numpy())
    return lambda new: getattr(model, method)(prepare(new))


def linear(coefficients, link=lambda eta: eta):
    return lambda new: link(coefficients[0] + numbers(new) @ coefficients[1:])


def with_ones(frame):
    return frame.drop("y").select(pl.lit(1.0), pl.all()).to_numpy()


def logistic(eta):
    return 1 / (1 + np.exp(-eta))


def sklearn(path, method="predict", **options):
    """Such as "svm.LinearSVC"."""

    def fit(frame):
        module, name = path.split(".")
        return fitted(getattr(__import__(f"sklearn.{module}", fromlist=[name]), name)(**options), frame, method)

    return fit


def robust_ols(frame):
    import statsmodels.api as sm

    return linear(sm.OLS(frame["y"].to_numpy(), with_ones(frame)).fit(cov_type="HC1").params)


def rlm(frame):
    import statsmodels.api as sm

    return linear(sm.RLM(frame["y"].to_numpy(), with_ones(frame)).fit().params)


def quantreg(frame):
    import statsmodels.api as sm

    return linear(sm.QuantReg(frame["y"].to_numpy(), with_ones(frame)).fit(0.9).params)


def pyfixest_quantile(frame):
    import pyfixest

    formula = f"y ~ {' + '.join(frame.columns[1:])}"
    return linear(pyfixest.quantreg(formula, frame.to_pandas(), "hetero", 0.9, "pfn", seed=0).coef().to_numpy())


def conquer(frame):
    from quantes.linear import low_dim

    return linear(low_dim(numbers(frame), frame["y"].to_numpy()).norm_ci(tau=0.9)["beta"])


def pygam(frame):
    from pygam import LinearGAM

    return fitted(LinearGAM(), frame)


def spline_ridge(frame):
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import SplineTransformer

    return fitted(make_pipeline(SplineTransformer(18, knots="quantile"), Ridge(solver="cholesky")), frame)


def lowess(frame):
    from statsmodels.nonparametric.smoothers_lowess import lowess

    x = frame["x1"].to_numpy()
    found = lowess(frame["y"].to_numpy(), x, frac=0.05, it=0, delta=0.01 * np.ptp(x))
    return lambda new: np.interp(new["x1"].to_numpy(), *found.T)


def fourier_ridge(frame):
    from sklearn.kernel_approximation import RBFSampler
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline

    return fitted(make_pipeline(RBFSampler(gamma=0.25, n_components=200, random_state=0), Ridge(1e-3)), frame)


def mnlogit(frame):
    import statsmodels.api as sm

    found = sm.MNLogit(frame["y"].to_numpy(), with_ones(frame)).fit(disp=0, cov_type="HC1")
    return lambda new: found.predict(with_ones(new))


def svc(frame, prepare=numbers, **options):
    from sklearn.svm import LinearSVC

    return fitted(LinearSVC(C=1 / (2 * frame.height * 1e-4), **options), frame, prepare=prepare)


def hashed(frame):
    from sklearn.feature_extraction.text import HashingVectorizer

    return HashingVectorizer(alternate_sign=False, norm=None).transform(frame["text"].to_list())


def text_bayes(frame):
    from sklearn.naive_bayes import MultinomialNB

    return fitted(MultinomialNB(), frame, prepare=hashed)


def subsampled(frame):
    from glum import GeneralizedLinearRegressor

    kept = frame.filter((pl.col("y") == 1) | pl.Series(np.random.default_rng(0).random(frame.height) < 0.05))
    x, y, model = numbers(kept), kept["y"].to_numpy(), GeneralizedLinearRegressor(family="binomial", alpha=0)
    model.fit(x, y, sample_weight=np.where(y, 1.0, 20.0), store_covariance_matrix=True)
    return lambda new: model.predict(numbers(new))


def river(frame):
    """Each row is scored and then learned, as ours are."""
    from river import linear_model

    model = linear_model.LogisticRegression()
    for x, y in zip(frame.drop("y").iter_rows(named=True), frame["y"], strict=True):
        model.predict_proba_one(x)
        model.learn_one(x, y)
    return linear(np.array([model.intercept, *(model.weights[name] for name in frame.columns[1:])]), logistic)


def river_race(frame):
    """Four step sizes, each with sixteen Poisson-weighted copies."""
    from river import ensemble, linear_model, optim

    models = [
        ensemble.BaggingClassifier(linear_model.LogisticRegression(optim.SGD(rate)), 16, 0)
        for rate in (3e-4, 1e-3, 4e-3, 0.016)
    ]
    for x, y in zip(frame.drop("y").iter_rows(named=True), frame["y"], strict=True):
        for model in models:
            model.models[0].predict_proba_one(x)
            model.learn_one(x, y)
    first = models[1].models[0]
    return linear(np.array([first.intercept, *(first.weights[name] for name in frame.columns[1:])]), logistic)


def standardised(frame):
    x = frame.drop("y").to_numpy(order="fortran", writable=True)
    centres, scales = x.mean(0), x.std(0)
    x -= centres
    x /= scales
    return x, lambda new: (numbers(new) - centres) / scales


def adelie_multinomial(frame):
    import adelie as ad
    from scipy.special import softmax

    (x, scale), marks = standardised(frame), np.eye(5)[frame["y"].to_numpy()]
    # It divides the loss by the number of classes, and here has a group for each coefficient.
    options = {"groups": None, "lmda_path": np.array([1e-3]) / 5 / 5**0.5, "progress_bar": False, "n_threads": 2}
    state = ad.grpnet(x, ad.glm.multinomial(marks), **options)
    return lambda new: softmax(scale(new) @ state.betas[-1].toarray().reshape(-1, 5) + state.intercepts[-1], 1)


def adelie_bic(frame):
    import adelie as ad

    (x, scale), y = standardised(frame), frame["y"].to_numpy().astype(float)
    state = ad.grpnet(x, ad.glm.binomial(y), lmda_path_size=16, min_ratio=3e-3, progress_bar=False, n_threads=2)
    slopes = state.betas.toarray()
    eta = x @ slopes.T + state.intercepts
    best = np.argmin(2 * (np.logaddexp(0, eta) - y[:, None] * eta).sum(0) + np.log(len(y)) * (slopes != 0).sum(1))
    return lambda new: logistic(scale(new) @ slopes[best] + state.intercepts[best])


def path_inputs(frame):
    """The matrix, the outcome, and a function that makes such a matrix. Only columns that have rows are kept."""
    y = frame["y"].to_numpy().astype(float)
    if "text" not in frame:
        return (*standardised(frame), y)
    x = hashed(frame)
    used = np.unique(x.indices)
    return x[:, used].tocsc(), lambda new: hashed(new)[:, used], y


def path_penalties(x, y):
    return np.abs(x.T @ (y - y.mean())).max() / len(y) * path_shares(not isinstance(x, np.ndarray))


def _last_of_path(frame, prepare, intercept, slopes):
    link = logistic if "text" in frame else lambda eta: eta
    return lambda new: link(prepare(new) @ slopes + intercept)


def adelie_path(frame):
    import adelie as ad

    x, prepare, y = path_inputs(frame)
    glm, matrix = (ad.glm.binomial(y), ad.matrix.sparse(x, n_threads=2)) if "text" in frame else (ad.glm.gaussian(y), x)
    state = ad.grpnet(matrix, glm, lmda_path=path_penalties(x, y), early_exit=False, progress_bar=False, n_threads=2)
    return _last_of_path(frame, prepare, state.intercepts[-1], state.betas[-1].toarray()[0])


def adelie_cv(frame):
    import adelie as ad

    (x, prepare, y), options = path_inputs(frame), {"progress_bar": False, "early_exit": False, "n_threads": 2}
    glm, least = ad.glm.gaussian(y), path_shares(False)[-1]
    found = ad.cv_grpnet(x, glm, n_folds=5, lmda_path_size=PATH_STEPS, min_ratio=least, seed=0, **options)
    state = ad.grpnet(x, glm, lmda_path=found.lmdas[: found.best_idx + 1], **options)
    return _last_of_path(frame, prepare, state.intercepts[-1], state.betas[-1].toarray()[0])


def skglm_path(frame):
    from skglm import Lasso, SparseLogisticRegression

    x, prepare, y = path_inputs(frame)
    model = (SparseLogisticRegression if "text" in frame else Lasso)(
        warm_start=True, tol=1e-5 if "text" in frame else 1e-4
    )
    for penalty in path_penalties(x, y):
        model.set_params(alpha=penalty).fit(x, y)
    return _last_of_path(frame, prepare, np.ravel(model.intercept_)[0], np.ravel(model.coef_))


def glum_path(frame):
    from glum import GeneralizedLinearRegressor

    x, prepare, y = path_inputs(frame)
    family = "binomial" if "text" in frame else "normal"
    model = GeneralizedLinearRegressor(
        family=family, l1_ratio=1.0, alpha=path_penalties(x, y).tolist(), alpha_search=True
    ).fit(x, y)
    return _last_of_path(frame, prepare, model.intercept_, model.coef_)
