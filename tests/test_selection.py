"""Forward stepwise against refitting, and split and conquer against the fit to all the rows."""

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf

import steelyard as sy
from benchmarks import tables
from tests.support import by_term, counting_reads, make_frame


def forward(frame, terms, start=()):
    """Each step's fit, the long way."""
    data, taken = frame.to_pandas(), list(start)
    fits = [smf.ols(f"y ~ {' + '.join(['1', *taken])}", data).fit()]
    while rest := [term for term in terms if term not in taken]:
        trials = {term: smf.ols(f"y ~ {' + '.join([*taken, term])}", data).fit() for term in rest}
        taken.append(
            min(trials, key=lambda term: trials[term].ssr + 2 * trials[term].df_model * fits[-1].ssr / len(data))
        )
        fits.append(trials[taken[-1]])
    return fits


@pytest.mark.parametrize("start", [(), ("w",)])
def test_steps_are_those_of_refitting(frame, start):
    terms = ["x", "z", "g", "h", "w", "cost", "C(site)"]
    fit = sy.fit(sy.Stepwise(f"y ~ {' + '.join(terms)}", rule="bic", unpenalised=start), frame)
    expected = forward(frame, terms, start)
    np.testing.assert_allclose(fit.path()["deviance"], [one.ssr for one in expected])
    best = min(expected, key=lambda one: one.bic)
    assert {term: value for term, value in by_term(fit).items() if value} == pytest.approx(dict(best.params))
    assert fit.plot().axes and fit.plot("error").axes and fit.penalty is None


def test_every_fold_makes_its_own_steps():
    frame, terms = make_frame(120).with_columns(fold=pl.col("site") % 3), ["x", "z", "w", "cost", "h"]
    fit = sy.fit(sy.Stepwise(f"y ~ {' + '.join(terms)} + I(2 * x)", split="group:fold", folds=3), frame)
    squares = np.zeros(6)
    for fold in range(3):
        test = frame.filter(fold=fold).to_pandas()
        squares += [
            ((one.predict(test) - test["y"]) ** 2).sum() for one in forward(frame.filter(pl.col("fold") != fold), terms)
        ]
    np.testing.assert_allclose(fit.path()["cv_error"], np.append(squares, squares[-1]) / 120)


@pytest.mark.parametrize(("make", "family"), [(tables.few_matter, "gaussian"), (tables.few_matter_binary, "binomial")])
def test_split_and_conquer_finds_the_full_fit(make, family):
    frame = make(np.random.default_rng(0), 60_000).sort("y")
    with counting_reads() as reads:
        fit = sy.fit(sy.SplitAndConquer("y ~ .", family=family, subsets=5), frame)
    kept = {term: value for term, value in by_term(fit).items() if value}
    full = sy.fit(f"y ~ {' + '.join(list(kept)[1:])}", frame, family=family)
    strong = {f"x{j + 1}" for j, slope in enumerate(tables._slopes(50, 10)) if abs(slope) > 0.05}
    assert strong <= kept.keys() <= {"Intercept", *(f"x{j}" for j in range(1, 11))} and len(reads) < 40
    gaps = np.array(list(kept.values())) - full.table()["estimate"]
    assert (gaps.abs() / full.table()["std_error"]).max() < (1e-6 if family == "gaussian" else 0.3)
    assert fit.path().filter("chosen")["deviance"][0] == pytest.approx(full.deviance, rel=1e-4)
    assert fit.frequencies().filter(pl.col("term").is_in(strong))["frequency"].min() > 0.5


def test_votes_can_be_given(frame):
    fit = sy.fit(sy.SplitAndConquer("y ~ x + w + g", subsets=6, votes=5), frame)
    assert [term for term, value in by_term(fit).items() if value] == ["Intercept", "x"] and "6 subsets" in repr(fit)
    with pytest.raises(sy.SteelyardError, match="more than the 2 subsets"):
        sy.fit(sy.SplitAndConquer("y ~ x", votes=11), frame)


def test_an_interaction_waits_for_its_parts(frame):
    data = frame.with_columns(y=pl.col("y") + 5 * pl.col("z") * (pl.col("h") == "v"))
    entered = sy.fit(sy.Stepwise("y ~ h * z + x"), data).path_coefficients().group_by("term").agg(pl.min("step"))
    steps = dict(entered.iter_rows())
    assert steps["h[T.v]:z"] == 1 + max(steps["z"], steps["h[T.v]"])


def test_split_and_conquer_on_awkward_outcomes(frame):
    assert by_term(sy.fit(sy.SplitAndConquer("I(0 * y + 1) ~ x"), frame)) == pytest.approx({"Intercept": 1, "x": 0})
    assert "perfectly" in sy.fit(sy.SplitAndConquer("x > 0 ~ I(2 * x) + z", family="binomial"), frame).notes[0]
    few = sy.fit(sy.SplitAndConquer("y ~ x1"), sy.simulate("linear", rows=100_000, columns=1), where="x1 > 3.4")
    assert few.statistics["subsets"] == 2
