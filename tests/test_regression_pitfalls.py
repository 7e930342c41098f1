"""Inputs on which regression tools have given wrong answers without an error."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import steelyard as sy
from steelyard.models.glm import search
from steelyard.solvers import newton
from tests.brute import Dense
from tests.support import assert_same_table, assert_terms, by_term, make_frame


def noted(fit):
    return {term: note.split(":")[0] for term, note in by_term(fit, "note").items() if note}


def test_levels_are_collected_by_value_over_all_files(frame, tmp_path):
    parts = [frame.filter(pl.col("g") == level) for level in "dbca"]
    for number, part in enumerate(parts):
        table = part.to_arrow()
        coded = table["g"].cast(pa.string()).dictionary_encode()
        pq.write_table(table.set_column(table.column_names.index("g"), "g", coded), tmp_path / f"{number}.parquet")
    assert_same_table(sy.fit("y ~ x + g", tmp_path), sy.fit("y ~ x + g", frame))


def test_levels_without_rows_get_no_column(frame):
    expected = sy.fit("y ~ x * g", frame.filter(pl.col("g") != "a"))
    declared = frame.filter(pl.col("g") != "a").cast({"g": pl.Enum(list("abzcd"))})
    unusable = frame.with_columns(y=pl.when(pl.col("g") != "a").then("y"))
    for fit in (
        sy.fit("y ~ x * g", frame, where="g != 'a'"),
        sy.fit("y ~ x * g", declared),
        sy.fit("y ~ x * g", unusable),
    ):
        assert_same_table(fit, expected)
        assert fit.references == {"g": "b"}


def test_declared_order_sets_the_reference(frame):
    ordered = frame.cast({"g": pl.Enum(list("cabd"))})
    assert sy.fit("y ~ g", ordered).references == sy.fit("y ~ g", ordered.to_pandas()).references == {"g": "c"}


def test_an_id_as_a_factor_is_refused_by_name():
    frame = make_frame(50_000).with_columns(id=pl.format("u{}", pl.int_range(pl.len())))
    with pytest.raises(sy.SteelyardError, match="'id' has more than 12,000 levels"):
        sy.fit("y ~ x + id", frame)
    with pytest.raises(sy.SteelyardError, match=r"usable rows for .* 'id'.*lasso"):
        sy.fit("y ~ x + id", frame.head(300))
    wide = frame.with_columns(a=pl.int_range(pl.len()) % 3000, b=pl.int_range(pl.len()) % 4001)
    with pytest.raises(sy.SteelyardError, match=r"'C\(b\)', and needs about .* GB"):
        sy.fit("y ~ C(a) + C(b)", wide, memory_limit="500MB")


def test_five_thousand_levels():
    frame = make_frame(60_000).with_columns(zone=pl.int_range(pl.len()) % 5000)
    fit = sy.fit("y ~ x + z + C(zone)", frame, inference="robust")
    within = frame.select(pl.col("x", "y", "z") - pl.col("x", "y", "z").mean().over("zone"))
    dense = Dense("y ~ 0 + x + z", within)
    assert fit.table().height == 5002
    assert by_term(fit)["x"] == pytest.approx(dense.fit.params[0], rel=1e-10)
    assert by_term(fit, "std_error")["x"] == pytest.approx(dense.hc1()["x"] * (59_998 / 54_998) ** 0.5, rel=1e-9)


def test_learned_state_comes_from_all_rows(tmp_path):
    frame = make_frame(150_000).with_columns(x=pl.col("x") + 1000 * (pl.int_range(pl.len()) // 50_000))
    formula = "y ~ bs(x, df=5) + poly(z, 2) + center(w) + scale(cost)"
    dense, fit = Dense(formula, frame), sy.fit(formula, frame)
    assert_terms(fit, "estimate", dense.named(dense.fit.params), 1e-6)
    fit.save(tmp_path / "fit.sy")
    np.testing.assert_allclose(
        sy.load(tmp_path / "fit.sy").predict(frame.tail(9))["prediction"], dense.fit.mu[-9:], 1e-7
    )


@pytest.mark.parametrize(("outcome", "family"), [("y", "gaussian"), ("event", "binomial")])
@pytest.mark.parametrize("terms", ["u + g", "0 + g + u", "u * g", "g + u:g", "u * x"])
@pytest.mark.parametrize(("shift", "scale"), [(1e9, 1.0), (50.0, 2.0**-10)])
def test_slopes_survive_a_large_offset(frame, outcome, family, terms, shift, scale):
    near, far = (frame.with_columns(u=pl.col("site") % 10 * scale + add) for add in (0.0, shift))
    expected, fit = (sy.fit(f"{outcome} ~ {terms}", data, family=family, inference="robust") for data in (near, far))
    assert not noted(fit)
    # The product of u and x is itself rounded, to about seven digits of its variation.
    rel = 1e-5 if terms == "u * x" else 1e-8
    for column in ("estimate", "std_error"):
        slopes = {term: value for term, value in by_term(expected, column).items() if term.startswith("u")}
        assert {term: by_term(fit, column)[term] for term in slopes} == pytest.approx(slopes, rel=rel)
    np.testing.assert_allclose(fit.predict(far, interval="mean"), expected.predict(near, interval="mean"), atol=rel)


@pytest.mark.parametrize(("outcome", "family"), [("y", "gaussian"), ("count", "poisson")])
@pytest.mark.parametrize(
    ("terms", "dropped"),
    [
        ("x + z + I(x - 2 * z) + w", ["I(x - 2 * z)"]),
        ("I(x - 2 * z) + z + x + g", ["x"]),
        ("I(0 * x + 0.1) + x", ["I(0 * x + 0.1)"]),
        ("I(x + 0.3 - x) + z", ["I(x + 0.3 - x)"]),
        ("g + price + x", ["price"]),
        ("price + g + x", ["g[T.d]"]),
        ("0 + price + g + x", ["g[d]"]),
        ("price + x * g", ["g[T.d]"]),
        ("g + region + x", ["region[T.south]"]),
        ("region + g + x", ["g[T.d]"]),
        ("g + price + x + z + I(x + z)", ["price", "I(x + z)"]),
    ],
)
def test_dependent_columns_are_dropped_in_formula_order(frame, outcome, family, terms, dropped):
    frame = frame.with_columns(
        price=pl.col("g").replace_strict(dict(zip("abcd", (0.1, 7.3, 2.9, 1.7), strict=True))),
        region=pl.when(pl.col("g") < "c").then(pl.lit("north")).otherwise(pl.lit("south")),
    )
    fit = sy.fit(f"{outcome} ~ {terms}", frame, family=family, inference="robust")
    assert noted(fit) == dict.fromkeys(dropped, "dropped")
    dense = Dense(f"{outcome} ~ {terms}", frame, family, without=dropped)
    assert_terms(fit, "estimate", dense.named(dense.fit.params) | dict.fromkeys(dropped), 1e-7)
    assert_terms(fit, "std_error", dense.hc1() | dict.fromkeys(dropped), 1e-7)


class TestSeparation:
    @pytest.mark.parametrize(
        "options",
        [
            {"family": "binomial"},
            {"family": "binomial", "link": "probit"},
            {"family": "binomial", "link": "cloglog"},
            {"family": "poisson"},
            {"family": "tweedie"},
            {"family": "negative_binomial", "theta": 2},
        ],
    )
    @pytest.mark.parametrize(
        ("terms", "level", "withheld"),
        [
            ("g", "c", ["g[T.c]"]),
            ("g", "a", ["Intercept", "g[T.b]", "g[T.c]", "g[T.d]"]),
            ("(g == 'c')", "c", ["g == 'c'"]),
            ("(g != 'c')", "c", ["Intercept", "g != 'c'"]),
        ],
    )
    def test_a_group_without_events(self, frame, options, terms, level, withheld):
        frame = frame.with_columns(event=pl.col("event") * (pl.col("g") != level))
        fit = sy.fit(f"event ~ x + {terms}", frame, **options)
        assert noted(fit) == dict.fromkeys(withheld, "separation")
        assert all(by_term(fit, "upper")[term] is None for term in withheld)
        rest = sy.fit(f"event ~ x + {terms}", frame, where=f"g != '{level}'", **options)
        assert by_term(fit)["x"] == pytest.approx(by_term(rest)["x"], rel=1e-8)
        assert by_term(fit, "std_error")["x"] == pytest.approx(by_term(rest, "std_error")["x"], rel=1e-6)
        assert fit.deviance == pytest.approx(rest.deviance, rel=1e-8)
        assert fit.predict(frame.filter(pl.col("g") == level))["prediction"].max() == 0

    def test_a_level_of_events_only(self, frame):
        frame = frame.with_columns(event=(pl.col("event") == 1) | (pl.col("g") == "d"))
        fit = sy.fit("event ~ x + g", frame, family="binomial", cluster="site")
        assert noted(fit) == {"g[T.d]": "separation"}
        assert fit.predict(frame.filter(g="d"))["prediction"].min() == 1

    @pytest.mark.parametrize("link", ["logit", "probit"])
    def test_a_number_that_separates_completely(self, frame, link):
        fit = sy.fit("(x > 0.2) ~ x + z", frame, family="binomial", link=link)
        assert fit.table()["upper"].null_count() == 3
        assert fit.predict(frame)["prediction"].to_list() == (frame["x"] > 0.2).to_list()

    def test_a_number_that_separates_but_for_ties(self, frame):
        frame = frame.with_columns(event=pl.when(pl.col("k") == 2).then("event").otherwise(pl.col("k") == 3))
        fit = sy.fit("event ~ k + x", frame, family="binomial")
        assert set(noted(fit)) == {"Intercept", "k"}
        assert by_term(fit)["x"] == pytest.approx(
            by_term(sy.fit("event ~ x", frame, family="binomial", where="k == 2"))["x"]
        )

    @pytest.mark.parametrize("outcome", [0, 1])
    def test_an_outlier_is_not_separation(self, frame, outcome):
        frame = pl.concat([frame.select("x", "event"), pl.DataFrame({"x": [999_999_999.0], "event": [outcome]})])
        fit = sy.fit("event ~ x", frame, family="binomial", inference="classical")
        assert not noted(fit)
        residuals = frame["event"] - fit.predict(frame)["prediction"]
        assert abs(residuals.sum()) < 1e-6 and abs((residuals * frame["x"]).sum()) < 1e-3


@pytest.mark.parametrize("rows", [1500, 120_000])
@pytest.mark.parametrize(
    ("outcome", "options"),
    [
        ("event", {"family": "binomial"}),
        ("event", {"family": "binomial", "link": "cloglog"}),
        ("event", {"family": "binomial", "link": "probit"}),
        ("count", {"family": "poisson"}),
        ("count", {"family": "negative_binomial", "theta": 3}),
        ("cost", {"family": "gamma"}),
        ("count", {"family": "tweedie"}),
    ],
)
def test_a_few_predictors_near_900(rows, outcome, options):
    from scipy import special, stats

    frame = make_frame(rows).with_columns(
        pl.when(pl.int_range(pl.len()).is_in([3, 4, 6])).then(900 + pl.col("x")).otherwise("x").alias("x")
    )
    x, y = frame["x"].to_numpy(), frame[outcome].to_numpy()
    likelihood = {
        "binomial": lambda eta: special.log_expit(eta * (2 * y - 1)),
        "probit": lambda eta: special.log_ndtr(eta * (2 * y - 1)),
        "cloglog": lambda eta: np.where(y, np.log(-np.expm1(-np.exp(eta))), -np.exp(eta)),
        "poisson": lambda eta: y * eta - np.exp(eta),
        "negative_binomial": lambda eta: stats.nbinom.logpmf(y, 3, 3 / (3 + np.exp(eta))),
        "gamma": lambda eta: -y * np.exp(-eta) - eta,
        "tweedie": lambda eta: -y * np.exp(-eta / 2) - np.exp(eta / 2),
    }[options.get("link", options["family"])]
    table = sy.fit(f"{outcome} ~ x", frame, inference="classical", **options).table()
    (a, b), (da, db) = table["estimate"], table["std_error"] / 100
    best = likelihood(a + b * x).sum()
    assert all(likelihood(a + i * da + (b + j * db) * x).sum() < best for i, j in ((1, 0), (-1, 0), (0, 1), (0, -1)))


def test_not_converging_is_an_error(frame, monkeypatch):
    monkeypatch.setattr(newton, "MOST_EVALUATIONS", 2)
    with pytest.raises(sy.SteelyardError, match="did not converge"):
        sy.fit("event ~ x", frame, family="binomial")


@pytest.mark.parametrize(
    ("outcome", "family"), [("event", "binomial"), ("count", "negative_binomial"), ("y", "gaussian")]
)
def test_a_file_sorted_by_the_outcome(outcome, family):
    frame = make_frame(200_000)
    assert_same_table(
        *(sy.fit(f"{outcome} ~ x + g", data, family=family) for data in (frame.sort(outcome), frame)), 1e-7
    )


@pytest.mark.parametrize("kind", ["logistic", "poisson", "gamma"])
def test_large_data_takes_two_passes_and_is_accurate(kind, monkeypatch):
    family = "binomial" if kind == "logistic" else kind
    data = sy.simulate(kind, rows=2_000_000, columns=4, factors=[30]).collect().sort("y")
    passes, evaluate = [], search.Search._evaluate
    monkeypatch.setattr(search.Search, "_evaluate", lambda *given: passes.append(1) or evaluate(*given))
    quick = sy.fit("y ~ .", data, family=family).table()
    assert len(passes) == 2
    monkeypatch.setattr(search, "_TOLERANCE", 1e-11)
    exact = sy.fit("y ~ .", data, family=family).table()
    assert ((quick["estimate"] - exact["estimate"]) / exact["std_error"]).abs().max() < 1e-3
    np.testing.assert_allclose(quick["std_error"], exact["std_error"], rtol=2e-5)


@pytest.mark.parametrize(("outcome", "family"), [("y", "gaussian"), ("cost", "gamma"), ("count", "poisson")])
@pytest.mark.parametrize("options", [{}, {"inference": "robust"}, {"cluster": "site"}, {"inference": "classical"}])
def test_rescaling_precision_weights_changes_nothing(frame, outcome, family, options):
    fits = [
        sy.fit(f"{outcome} ~ x + g", frame, family=family, precision_weights=w, **options) for w in ("w", "w * 1e6")
    ]
    if family == "poisson" and options.get("inference") == "classical":
        # The dispersion is fixed at one, so a weight is a real exposure, as in R.
        np.testing.assert_allclose(fits[0].table()["std_error"], 1000 * fits[1].table()["std_error"])
    else:
        assert_same_table(*fits, 1e-7)


def test_two_labels_and_booleans_are_outcomes(frame):
    frame = frame.with_columns(label=pl.col("event").replace_strict({0: "no", 1: "yes"}), flag=pl.col("event") == 1)
    for outcome in ("label", "flag", "label == 'yes'"):
        assert_same_table(
            sy.fit(f"{outcome} ~ x", frame, family="binomial"), sy.fit("event ~ x", frame, family="binomial")
        )
    assert "The event is label = 'yes', against 'no'." in sy.fit("label ~ x", frame, family="binomial").notes


def test_counts_that_are_not_overdispersed(frame):
    fit = sy.fit("k ~ x", frame, family="negative_binomial")
    assert "upper limit" in fit.notes[0]
    assert_terms(fit, "estimate", by_term(sy.fit("k ~ x", frame, family="poisson")), 1e-5)


@pytest.mark.parametrize(("theta", "mean"), [(20, 1000), (50, 30), (0.2, 5)])
def test_theta_is_found_however_large_the_counts(theta, mean):
    from scipy import optimize, stats

    rng = np.random.default_rng(0)
    x = rng.normal(size=500)
    y = rng.poisson(rng.gamma(theta, mean * np.exp(0.7 * x) / theta))

    def loss(p):
        return -stats.nbinom.logpmf(y, np.exp(p[2]), 1 / (1 + np.exp(p[0] + p[1] * x - p[2]))).sum()

    best = optimize.minimize(loss, [np.log(mean), 0.7, np.log(theta)], method="Nelder-Mead", tol=1e-9)
    fit = sy.fit("y ~ x", {"x": x, "y": y}, family="negative_binomial")
    assert [*fit.table()["estimate"], np.log(fit.statistics["theta"])] == pytest.approx(best.x, abs=1e-4)


@pytest.mark.parametrize("term", ["g", "(g == 'a')"])
@pytest.mark.parametrize("level", ["a", "z"])
@pytest.mark.parametrize("ratio", [1 / 30, 1e-3])
def test_a_rare_level_is_not_thrown_past_its_answer(term, level, ratio):
    rng = np.random.default_rng(0)
    x, rare = rng.normal(size=30_000), np.arange(30_000) < 2
    y = np.ceil(rng.gamma(2, 500 * np.exp(x) * np.where(rare, ratio, 1)))
    data = {"x": x, "y": y, "g": np.where(rare, level, "m")}
    fit = sy.fit(f"y ~ x + {term.replace('a', level)}", data, family="negative_binomial", theta=2)
    mean = fit.predict(data)["prediction"].to_numpy()
    scores = (y - mean) / (2 + mean)
    assert not noted(fit) and [scores[rare].sum(), scores.sum(), scores @ x] == pytest.approx([0, 0, 0], abs=1e-6)


def test_vanishing_weight_is_not_called_separation():
    data = {"g": ["a"] * 100 + ["b"] * 100, "y": np.tile([0.9, 1.1], 100) * np.repeat([1, 1e6], 100)}
    with pytest.raises(sy.SteelyardError, match="reference level"):
        sy.fit("y ~ g", data, link="log")
    assert by_term(sy.fit("y ~ C(g, 'b')", data, link="log"))["C(g, 'b')[T.a]"] == pytest.approx(np.log(1e-6))


def test_perfect_and_saturated_fits():
    line = sy.fit("y ~ x", {"x": [1, 2, 3, 4], "y": [3, 5, 7, 9]})
    assert by_term(line) == pytest.approx({"Intercept": 1, "x": 2}) and line.r_squared == 1
    assert sy.fit("y ~ x", {"x": [1, 2], "y": [3, 7]}).table()["std_error"].null_count() == 2
    counts = sy.fit("n ~ 0 + g", {"g": ["a", "b"], "n": [4, 25]}, family="poisson", inference="classical")
    assert by_term(counts, "std_error") == pytest.approx({"g[a]": 0.5, "g[b]": 0.2})


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ cots", {}, "no column 'cots'.*Did you mean 'cost'"),
        ("y ~ x", {"cluster": "Site"}, "Did you mean 'site'"),
        ("y ~ x", {"where": "x > 100"}, "No usable rows"),
        ("y ~ log(-z)", {}, r"No usable rows: 1,500 have an infinite or undefined log\(-z\)"),
        ("count - 1 ~ x", {"family": "poisson"}, "includes -1"),
        ("count ~ x", {"family": "gamma"}, "above zero"),
        ("k ~ x", {"family": "binomial"}, "between 0 and 1"),
        ("g ~ x", {"family": "binomial"}, "two labels"),
        ("g ~ x", {}, "needs numbers"),
        ("0 * event ~ x", {"family": "binomial"}, "the same in every usable row"),
        ("y ~ x", {"precision_weights": "x"}, "cannot be negative"),
        ("y ~ x", {"frequency_weights": "w"}, "counts rows"),
        ("y ~ x", {"weights": "w"}, "which kind"),
        ("y ~ x", {"famly": "poisson"}, "Did you mean 'family'"),
        ("y ~ x", {"family": "poison"}, "Did you mean 'poisson'"),
        ("y ~ x", {"link": "logit"}, "no link 'logit'"),
        ("y ~ x", {"exposure": "w"}, "needs a log"),
        ("y ~ x", {"power": 1.5}, "tweedie"),
        ("y ~ x", {"confidence": 95}, "between 0 and 1"),
        ("y ~ x", {"inference": "hc3"}, "Unknown inference"),
        ("y ~ x", {"inference": "classical", "cluster": "site"}, "cannot allow for cluster"),
        ("y ~ x", {"memory_limit": "lots"}, "such as '500MB'"),
        ("y ~ I(x * 1e200)", {}, "too large"),
        ("y ~ poly(k, 3)", {}, "more than 3 distinct"),
        ("y ~ C(g, reference='q')", {}, "Choose from 'a', 'b'"),
    ],
)
def test_bad_input_names_its_cause(frame, formula, options, message):
    with pytest.raises(sy.SteelyardError, match=message):
        sy.fit(formula, frame, **options)


def test_more_coefficients_than_rows_points_to_the_lasso():
    with pytest.raises(sy.SteelyardError, match=r"30 usable rows for 101 coefficients.*lasso"):
        sy.fit("y ~ .", sy.simulate("linear", rows=30, columns=100))
