"""Each library doing the job its own best way: from the file to slopes with robust errors.

Peers that can absorb factors do so, although they then report no coefficients for the levels.
Every function returns the slopes of the numeric columns and their standard errors.
"""

import tempfile

import numpy as np
import polars as pl


class Unsupported(Exception):
    pass


def read(case, data):
    """With Polars, which is the fastest reader, and with factors as categories."""
    if not isinstance(data, pl.DataFrame):
        scan = pl.scan_csv if case.storage == "csv" else pl.scan_parquet
        data = scan(data).cast(dict.fromkeys(case.labels, pl.Categorical)).collect()
    return data.cast(dict.fromkeys(case.labels, pl.Categorical))


def absorbing_formula(case):
    return f"y ~ {' + '.join(case.numbers)}" + f" | {' + '.join(case.labels)}" * bool(case.labels)


def steelyard(case, data, inference="robust"):
    import steelyard as sy

    table = sy.fit("y ~ .", data, family=case.family, inference=inference).table()[1 : case.columns + 1]
    return table["estimate"].to_numpy(), table["std_error"].to_numpy()


def steelyard_auto(case, data):
    return steelyard(case, data, "auto")


def glum(case, data):
    from glum import GeneralizedLinearRegressor

    # In float32, glum's standard errors agree to only a few digits.
    frame = read(case, data).cast(dict.fromkeys(case.numbers, pl.Float64)).to_pandas()
    model = GeneralizedLinearRegressor(
        family=case.family,
        link="log" if case.family == "gamma" else "auto",
        alpha=0,
        drop_first=True,
        expected_information=True,
        robust=True,
    )
    model.fit(frame[case.numbers + case.labels], frame["y"].to_numpy(), store_covariance_matrix=True)
    return model.coef_[: case.columns], np.sqrt(np.diag(model.covariance_matrix_))[1 : case.columns + 1]


def pyfixest(case, data):
    import pyfixest as pf

    if case.kind == "gamma":
        raise Unsupported("no gamma family")
    frame, options = read(case, data).to_pandas(), {"vcov": "hetero", "copy_data": False, "lean": True}
    if case.kind == "logistic":
        fit = pf.feglm(absorbing_formula(case), frame, family="logit", **options)
    else:
        fit = (pf.feols if case.kind == "linear" else pf.fepois)(absorbing_formula(case), frame, **options)
    return fit.coef()[case.numbers].to_numpy(), fit.se()[case.numbers].to_numpy()


def hdfe_stream(case, data):
    import hdfe_stream as hdfe

    if case.kind == "gamma":
        raise Unsupported("no gamma family")
    data = pl.scan_csv(data) if case.storage == "csv" else data
    with tempfile.TemporaryDirectory() as folder:
        options = {"vcov": "hetero", "workdir": folder, "verbose": False}
        if case.kind == "logistic":
            fit = hdfe.feglm_stream(absorbing_formula(case), data, family="logit", **options)
        else:
            fitter = hdfe.feols_stream if case.kind == "linear" else hdfe.fepois_stream
            fit = fitter(absorbing_formula(case), data, **options)
        places = [list(fit.coefnames).index(name) for name in case.numbers]
        return np.asarray(fit.beta)[places], np.asarray(fit.se)[places]


def duckreg(case, data):
    from duckreg import DuckLogisticRegression

    if case.labels:
        raise Unsupported("no factors")
    if case.kind != "logistic":
        raise Unsupported("its robust errors need a rows-by-rows matrix")
    model = DuckLogisticRegression(":memory:", "rows", absorbing_formula(case), seed=0, method="irls")
    model.conn.execute(f"CREATE VIEW rows AS SELECT * FROM read_parquet('{data}')")
    model.fit()
    return model.point_estimate[1:], np.sqrt(np.diag(model.fit_vcov(robust=True)))[1:]


def statsmodels(case, data):
    import pandas as pd
    import statsmodels.api as sm

    if 8 * case.rows * (case.columns + sum(case.factors)) > 4e9:
        raise Unsupported("its dense matrix does not fit")
    frame = read(case, data).to_pandas()
    y = frame.pop("y").to_numpy(float)
    x = sm.add_constant(pd.get_dummies(frame, drop_first=True).to_numpy(float), prepend=False, has_constant="add")
    if case.kind == "linear":
        fit = sm.OLS(y, x, hasconst=True).fit(cov_type="HC1")
    elif case.kind == "gamma":
        fit = sm.GLM(y, x, sm.families.Gamma(sm.families.links.Log())).fit(cov_type="HC1")
    else:
        fit = (sm.Logit if case.kind == "logistic" else sm.Poisson)(y, x, check_rank=False).fit(cov_type="HC1", disp=0)
    return fit.params[: case.columns], fit.bse[: case.columns]


PEERS = {"glum": glum, "pyfixest": pyfixest, "hdfe-stream": hdfe_stream, "statsmodels": statsmodels, "duckreg": duckreg}
CONTESTANTS = {"steelyard": steelyard, "steelyard auto": steelyard_auto, **PEERS}
