import numpy as np
import polars as pl
import pytest
from scipy import stats

import steelyard as sy
from steelyard.procedures.clusters import inference as clustering
from steelyard.procedures.clusters import jackknife
from tests.brute import Dense
from tests.support import FLIGHTS, assert_same_table, assert_terms, by_term, make_frame

OUTCOMES = {"gaussian": "y", "binomial": "event", "poisson": "count", "gamma": "cost"}


def with_level(frame, name, rows):
    return frame.with_columns(g=pl.when(pl.int_range(pl.len()).is_in(rows)).then(pl.lit(name)).otherwise("g"))


def half_widths(fit):
    return {term: upper - by_term(fit)[term] for term, upper in by_term(fit, "upper").items()}


@pytest.mark.parametrize("family", OUTCOMES)
@pytest.mark.parametrize("terms", ["x * g + z", "0 + g:h + x", "g + x:g + h"])
def test_sandwiches_match_the_dense_formulas(frame, family, terms):
    formula = f"{OUTCOMES[family]} ~ {terms}"
    dense = Dense(formula, frame, family)
    assert_terms(sy.fit(formula, frame, family=family), "estimate", dense.named(dense.fit.params), 1e-7)
    assert_terms(sy.fit(formula, frame, family=family, inference="robust"), "std_error", dense.hc1(), 1e-7)
    clustered = sy.fit(formula, frame, family=family, inference="robust", cluster="site")
    assert_terms(clustered, "std_error", dense.cr1("site"), 1e-7)
    assert_terms(sy.fit(formula, frame, family=family, cluster="site"), "std_error", dense.jackknife("site"), 1e-7)


@pytest.mark.parametrize("level", ["0 first", "rare"])
@pytest.mark.parametrize("terms", ["x + g + h", "x * g"])
@pytest.mark.parametrize("family", ["gaussian", "gamma"])
def test_thin_terms_follow_the_rule(family, terms, level):
    frame, formula = with_level(make_frame(450), level, range(6)), f"{OUTCOMES[family]} ~ {terms}"
    dense, fit = Dense(formula, frame, family), sy.fit(formula, frame, family=family)
    errors, widths, _ = dense.thin(dense.fit.scale)
    assert_terms(fit, "std_error", errors, 1e-4)
    assert half_widths(fit) == pytest.approx(widths, rel=2e-3)


def test_rare_events_cost_degrees_of_freedom():
    frame = make_frame(450).with_columns(event=pl.col("y") > 2)
    dense, fit = Dense("event ~ x + g", frame, "binomial"), sy.fit("event ~ x + g", frame, family="binomial")
    errors, widths, _ = dense.thin(1.0, 1 / dense.information - 6)
    assert_terms(fit, "std_error", errors, 1e-4)
    assert half_widths(fit) == pytest.approx(widths, rel=2e-3)


def test_only_thin_terms_are_widened():
    frame = with_level(make_frame(20_000), "rare", range(5))
    auto, robust = sy.fit("y ~ x + g", frame), sy.fit("y ~ x + g", frame, inference="robust")
    dense = Dense("y ~ x + g", frame)
    expected = half_widths(robust) | {"g[T.rare]": pytest.approx(dense.thin(dense.fit.scale)[1]["g[T.rare]"], rel=1e-3)}
    assert half_widths(auto) == expected
    assert auto.test("g[T.rare]").p_value == pytest.approx(by_term(auto, "p_value")["g[T.rare]"])
    assert auto.test("x").p_value == pytest.approx(by_term(auto, "p_value")["x"])


@pytest.mark.parametrize("family", ["gaussian", "gamma"])
def test_a_level_with_one_row_is_withheld(frame, family):
    fit = sy.fit(f"{OUTCOMES[family]} ~ x + g", with_level(frame, "lone", [7]), family=family)
    withheld = fit.table().filter(pl.col("std_error").is_null())
    assert withheld["term"].to_list() == ["g[T.lone]"]
    assert withheld["estimate"][0] is not None and "one row" in withheld["note"][0]


def test_a_reference_with_one_row_withholds_its_contrasts_only(frame):
    errors = by_term(sy.fit("y ~ x + g", with_level(frame, "0", [7])), "std_error")
    assert [term for term, error in errors.items() if error] == ["x"]


def test_sampling_weights_give_design_based_errors(frame):
    dense = Dense("y ~ x + g", frame, weights="w")
    assert_terms(sy.fit("y ~ x + g", frame, sampling_weights="w", inference="robust"), "std_error", dense.hc1(), 1e-8)
    assert_same_table(*(sy.fit("y ~ x + g", frame, sampling_weights=w) for w in ("w", "1000 * w")))
    assert sy.fit("y ~ x", frame, sampling_weights="w").aic is None
    with pytest.raises(sy.SteelyardError, match="sampling_weights"):
        sy.fit("y ~ x", frame, sampling_weights="w", inference="classical")


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("terms", ["x * g + h", "x + C(site)"])
@pytest.mark.parametrize("spilled", [False, True])
def test_both_forms_of_the_jackknife_agree(frame, monkeypatch, family, terms, spilled):
    def fit():
        return sy.fit(f"{OUTCOMES[family]} ~ {terms}", frame, family=family, cluster="site")

    subtracted = fit()
    monkeypatch.setattr(clustering, "_FEW_CLUSTERS", 0)
    monkeypatch.setattr(jackknife, "_LEAST_SHARE", 0.0)
    monkeypatch.setattr(jackknife, "_ENTRIES_A_PASS", 500)
    monkeypatch.setattr(clustering, "_TABLE_SHARE", 0 if spilled else 1)
    assert_same_table(fit(), subtracted, 1e-7)


def test_effects_nested_in_clusters_are_withheld_and_slopes_are_not(frame):
    errors = by_term(sy.fit("y ~ x + C(site)", frame, cluster="site"), "std_error")
    assert [term for term, error in errors.items() if error] == ["x"]
    assert errors["x"] == pytest.approx(Dense("y ~ x + C(site)", frame).jackknife("site")["x"], rel=1e-7)


def test_many_nested_effects_do_not_inflate_the_slope():
    frame = make_frame(6000).with_columns(pair=pl.int_range(pl.len()) // 2)
    within = frame.select("pair", pl.col("x", "y") - pl.col("x", "y").mean().over("pair"))
    expected = Dense("y ~ 0 + x", within).cr1("pair")["x"]
    assert by_term(sy.fit("y ~ x + C(pair)", frame, cluster="pair"), "std_error")["x"] == pytest.approx(expected, 1e-3)


def test_one_treated_cluster_is_withheld(frame):
    fit = sy.fit("y ~ x + (site == 3)", frame, cluster="site")
    assert [term for term, note in by_term(fit, "note").items() if note] == ["site == 3"]


def test_many_even_clusters_give_cr1():
    frame = make_frame(40_000).with_columns(site=pl.int_range(pl.len()) % 4000)
    assert_same_table(*(sy.fit("y ~ x + g", frame, cluster="site", inference=kind) for kind in ("auto", "robust")))


@pytest.mark.parametrize("inference", ["robust", "auto"])
def test_spilling_clusters_to_disk_changes_nothing(inference, scratch, monkeypatch):
    rows = pl.int_range(pl.len())
    ids = (
        pl.when(rows % 3 == 0).then(pl.lit("a cluster with a third of the rows")).otherwise(pl.format("u{}", rows // 4))
    )
    frame = with_level(make_frame(130_000), "rare", [1, 5, 10, 14]).with_columns(user=ids)
    in_memory = sy.fit("y ~ x * g", frame, cluster="user", inference=inference)
    written = []
    monkeypatch.setattr("pathlib.Path.unlink", lambda path: written.append(path))
    assert_same_table(sy.fit("y ~ x * g", frame, cluster="user", inference=inference, memory_limit="2MB"), in_memory)
    assert written and not list(scratch.iterdir())
    dense = Dense("y ~ x * g", frame)
    expected = (dense.cr1("user"), 1e-8) if inference == "robust" else (dense.jackknife("user"), 2e-3)
    assert_terms(in_memory, "std_error", *expected)


def test_more_clusters_than_can_be_indexed():
    frame = make_frame(320_000).with_row_index("id")
    clustered = sy.fit("y ~ x + g", frame, cluster="id")
    assert "320,000 clusters" in clustered.inference
    assert_terms(clustered, "std_error", by_term(sy.fit("y ~ x + g", frame, inference="robust"), "std_error"), 1e-9)


def test_one_cluster_is_refused(frame):
    with pytest.raises(sy.SteelyardError, match="at least two"):
        sy.fit("y ~ x", frame, cluster="site", where="site == 1")


def test_flights_agree_with_statsmodels():
    formula, frame = "arr_delay ~ dep_delay + distance + carrier", pl.read_parquet(FLIGHTS).drop_nulls("arr_delay")
    expected = Dense(formula, frame).cr1("dest")
    assert_terms(sy.fit(formula, FLIGHTS, cluster="dest", inference="robust"), "std_error", expected, 1e-8)


class TestHypotheses:
    @pytest.mark.parametrize(
        ("ours", "theirs"),
        [
            ("x = z", "x = z"),
            ("2 * x - z / 4 == 1", "2 * x - 0.25 * z = 1"),
            ("g[T.b] = g[T.c] = g[T.d]", "g[T.b] = g[T.c], g[T.c] = g[T.d]"),
            ("g : x", "x:g[T.b], x:g[T.c], x:g[T.d]"),
            (["x", "x:g[T.b] + x = 0.3"], "x, x:g[T.b] + x = 0.3"),
            ("k", "C(k)[T.2], C(k)[T.3]"),
        ],
    )
    def test_agree_with_statsmodels(self, frame, ours, theirs):
        import statsmodels.formula.api as smf

        expected = smf.ols("y ~ x * g + z + C(k)", frame.to_pandas()).fit(cov_type="HC1").f_test(theirs)
        test = sy.fit("y ~ x * g + z + C(k)", frame, inference="robust").test(ours)
        assert (test.statistic, test.p_value) == pytest.approx((expected.fvalue, expected.pvalue), rel=1e-7)

    def test_one_restriction_has_an_estimate(self, frame):
        fit = sy.fit("event ~ x + z", frame, family="binomial", inference="classical")
        dense, row = Dense("event ~ x + z", frame, "binomial"), fit.test("x - z = 0.1").table().row(0, named=True)
        contrast = np.array([0, 1, -1])
        assert row["estimate"] == pytest.approx(contrast @ dense.fit.params - 0.1)
        assert row["std_error"] == pytest.approx(np.sqrt(contrast @ dense.inverse @ contrast))
        assert row["p_value"] == pytest.approx(2 * stats.norm.sf(abs(row["estimate"]) / row["std_error"]))

    def test_too_few_clusters_for_the_restrictions(self, frame):
        test = sy.fit("y ~ C(site)", frame, cluster="g", inference="robust").test("site")
        assert test.p_value is None and "too many" in test.notes[0]

    @pytest.mark.parametrize(
        ("text", "message"),
        [
            ("xx", "Did you mean 'x'"),
            ("x * z = 0", "not a linear"),
            ("g[T.a] = 0", "reference level"),
            ("1 = 1", "linear"),
        ],
    )
    def test_mistakes(self, frame, text, message):
        with pytest.raises(sy.SteelyardError, match=message):
            sy.fit("y ~ x + z + g", frame).test(text)


def test_exponentiated_table_and_confidence(frame):
    fit = sy.fit("event ~ x", frame, family="binomial", confidence=0.8, inference="classical")
    plain, ratios = fit.table(), fit.table(exp=True)
    np.testing.assert_allclose(plain["upper"] - plain["estimate"], plain["std_error"] * stats.norm.ppf(0.9))
    np.testing.assert_allclose(
        ratios.select("estimate", "lower", "upper"), np.exp(plain.select("estimate", "lower", "upper"))
    )
    assert ratios["p_value"].equals(plain["p_value"])
    assert sy.fit("y ~ x", frame, inference="none").table()["std_error"].null_count() == 2
