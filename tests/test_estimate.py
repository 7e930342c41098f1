"""`estimate` as users meet it: groups, contrasts, notes, plots and refusals."""

import pickle
import subprocess
import sys
from datetime import date

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.proportion import proportion_confint

import steelyard as sy
from steelyard.design import population
from steelyard.models.statistics.statistic import AGGREGATES
from tests.support import FLIGHTS, assert_same_table, make_frame, row


def test_the_table_has_the_usual_columns_after_the_groups():
    statistics = {"p95": "quantile(arr_delay, 0.95)", "rate": "sum(arr_delay) / sum(distance)"}
    result = sy.estimate(statistics, FLIGHTS, by=["origin", "month"], cluster="tailnum")
    table, flights = result.table(), pl.read_parquet(FLIGHTS).drop_nulls("arr_delay")
    assert table.columns == ["origin", "month", "term", "estimate", "std_error", "lower", "upper", "p_value", "note"]
    expected = (
        flights.group_by("origin", "month")
        .agg(
            p95=pl.col("arr_delay").quantile(0.95, "linear"),
            rate=pl.col("arr_delay").sum() / pl.col("distance").sum(),
            rows=pl.len(),
        )
        .sort("origin", "month")
    )
    assert table.select("origin", "month").unique(maintain_order=True).equals(expected.select("origin", "month"))
    np.testing.assert_allclose(table["estimate"], expected.select("p95", "rate").to_numpy().ravel())
    assert result.counts()["rows"][::2].to_list() == expected["rows"].to_list()
    assert (result.rows_used, result.rows_dropped) == (327_346, {"lack arr_delay": 9430})
    assert ((table["lower"] <= table["estimate"]) & (table["estimate"] <= table["upper"])).all()


def test_each_statistic_drops_its_own_missing_rows_together():
    data = {
        "a": [1.0, None, 3.0, float("inf"), None],
        "b": [1.0, 2.0, float("nan"), 8.0, None],
        "t": ["u", None, "v", "w", "x"],
    }
    result = sy.estimate(["sum(a) / sum(b)", "sum(a)", "sum(b)"], data)
    assert result.table()["estimate"].to_list() == [1, 4, 11] and result.counts()["rows"].to_list() == [1, 2, 3]
    assert (result.rows_used, result.rows_dropped) == (4, {"are left out of every statistic": 1})
    assert "Rows left out of sum(a): 2 that lack a, 1 that have an infinite or undefined a" in result.notes
    assert row(sy.estimate("count(t) / count()", data))["estimate"] == 0.8
    assert sy.estimate(["count(t)", "count()", "count(b > 1)"], data).table()["estimate"].to_list() == [4, 5, 2]


@pytest.mark.parametrize("inference", ["auto", "buckets", "blb", "bootstrap"])
def test_small_and_odd_groups_keep_their_rows_and_spoil_no_other(inference):
    rng = np.random.default_rng(0)
    values = {"ample": rng.normal(size=300), "constant": [0.1] * 50, "empty": [np.nan] * 5, "single": [2.0]}
    values["tied"] = [3.0] * 190 + [4.0] * 10
    frame = pl.concat(pl.DataFrame({"x": x}).with_columns(g=pl.lit(name)) for name, x in values.items())
    table = sy.estimate(["mean(x)", "median(x)"], frame, by="g", inference=inference).table()
    found = {(line["g"], line["term"]): line for line in table.to_dicts()}
    assert len(found) == 10 and not table.select(pl.col(pl.Float64).is_nan().any()).sum_horizontal().item()
    assert found["ample", "mean(x)"]["std_error"] == pytest.approx(stats.sem(values["ample"]), 0.1)
    assert [found["constant", "mean(x)"][end] for end in ("estimate", "lower", "upper")] == [0.1] * 3
    assert [found["tied", "median(x)"][end] for end in ("estimate", "lower", "upper")] == [3] * 3
    assert (found["single", "mean(x)"]["estimate"], found["single", "mean(x)"]["lower"]) == (2, None)
    assert found["single", "mean(x)"]["note"] == "1 row is too few for an interval"
    assert (found["empty", "mean(x)"]["estimate"], found["empty", "mean(x)"]["note"]) == (None, "no usable rows")


def test_no_events_in_a_group_is_not_certainty():
    data = {"paid": [0.0] * 100 + [0.0, 7.5] * 50, "g": ["none"] * 100 + ["some"] * 100}
    table = sy.estimate(["mean(paid)", "count(paid > 0)"], data, by="g").table()
    assert table["upper"].is_null().to_list() == [True, True, False, False]
    assert row(sy.estimate("auc(paid > 0, paid)", data))["upper"] is None


def test_a_hundred_thousand_groups():
    rng = np.random.default_rng(2)
    frame = pl.DataFrame({"id": rng.integers(0, 100_000, 1_200_000), "x": rng.normal(size=1_200_000)})
    frame = frame.with_columns(pl.format("a long user name {}", "id").alias("id"))
    result = sy.estimate(["mean(x)", "median(x)"], frame, by="id", memory_limit="10MB")
    x = pl.col("x")
    error = pl.when(pl.len() >= 10).then(x.std() / pl.len().sqrt())
    expected = frame.group_by("id").agg(mean=x.mean(), median=x.median(), error=error).sort("id")
    table = result.table()
    assert table["id"][::2].equals(expected["id"])
    np.testing.assert_allclose(table["estimate"], expected.select("mean", "median").to_numpy().ravel(), atol=1e-14)
    np.testing.assert_allclose(table["std_error"][::2].to_numpy(), expected["error"].to_numpy(), 1e-9)
    assert len(repr(result)) < 10_000 and len(result.notes) < 25


@pytest.mark.parametrize("rows", [3000, 300_000])
def test_what_a_few_rows_decide_gets_no_interval(rows):
    data = {"x": np.random.default_rng(3).standard_cauchy(rows)}
    table = sy.estimate(
        ["mean(x)", "sd(x)", "max(x)", "max(x) - median(x)", "median(x)", "trimmed_mean(x, 0.1)"], data
    ).table()
    assert table["lower"].is_null().to_list() == [True] * 4 + [False] * 2 == table["note"].is_not_null().to_list()
    assert table["estimate"].null_count() == 0 and row(sy.estimate("mean(x)", data, diagnostic=False))["lower"]


def test_a_contrast_of_independent_groups(frame):
    result = sy.estimate("mean(y)", frame, by="g")
    first, second = (frame.filter(g=level)["y"] for level in "da")
    found, welch = row(result.contrast("d", "a")), stats.ttest_ind(first, second, equal_var=False)
    assert (found["g"], found["estimate"]) == ("d - a", pytest.approx(first.mean() - second.mean()))
    assert found["estimate"] / found["std_error"] == pytest.approx(welch.statistic)
    assert (found["lower"], found["upper"]) == pytest.approx(tuple(welch.confidence_interval()), abs=0.01)


def test_a_ratio_has_fiellers_limits(frame):
    result = sy.estimate("mean(cost)", frame, by="g", inference="robust")
    (a, b), (low_a, low_b) = (result.table()[column][:2] for column in ("estimate", "lower"))
    expected = np.sort(np.roots([b * b - (b - low_b) ** 2, -2 * a * b, a * a - (a - low_a) ** 2]))
    found = row(result.contrast("a", "b", ratio=True))
    assert (found["estimate"], found["lower"], found["upper"]) == pytest.approx((a / b, *expected))
    assert (
        "zero"
        in row(sy.estimate("mean(x - x ** 3 / 3)", frame, by="g", confidence=0.9999).contrast("a", "b", ratio=True))[
            "note"
        ]
    )


def test_a_contrast_of_proportions_combines_their_limits():
    data = {"y": [1] * 2 + [0] * 38 + [1] * 30 + [0] * 30, "g": [1] * 40 + [2] * 60}
    (low, _), (_, high) = proportion_confint([30, 2], [60, 40], method="beta")
    found = row(sy.estimate("mean(y)", data, by="g").contrast(2, "1"))
    assert found["lower"] == pytest.approx(0.45 - np.hypot(0.5 - low, high - 0.05))


@pytest.mark.parametrize(
    ("pairs", "inference", "rel"), [(300, "auto", 1e-3), (150_000, "auto", 0.05), (300, "bootstrap", 0.15)]
)
def test_groups_that_share_clusters_keep_their_covariance(pairs, inference, rel):
    rng = np.random.default_rng(4)
    before = 10 * rng.normal(size=pairs)
    after = before + rng.normal(size=pairs)
    data = {
        "x": np.append(before, after),
        "id": np.tile(np.arange(pairs), 2),
        "when": np.repeat(["before", "after"], pairs),
    }
    found = row(sy.estimate("mean(x)", data, by="when", cluster="id", inference=inference).contrast("after", "before"))
    assert found["std_error"] == pytest.approx(stats.sem(after - before), rel)
    assert found["upper"] - found["lower"] < 6 * stats.sem(after - before)


def test_groups_keep_their_types_and_declared_order():
    frame = make_frame(200).with_columns(
        day=pl.date(2024, 1, 1 + pl.col("k")),
        size=pl.col("h").cast(pl.Enum(list("wvu"))),
        g=pl.col("g").replace("a", None),
    )
    result = sy.estimate("mean(y)", frame, by=["size", "day", "x > 0"], where="z > 1.5")
    assert result.table()["size"].unique(maintain_order=True).to_list() == list("wvu")
    assert result.table().schema["day"] == pl.Date and result.table().schema["x > 0"] == pl.Boolean
    assert_same_table(
        result.contrast(("u", date(2024, 1, 2), True), ("u", date(2024, 1, 3), False)),
        result.contrast(["u", "2024-01-02", "true"], ["u", "2024-01-03", "False"]),
    )
    assert sy.estimate("mean(y)", frame, by="g").rows_dropped == {"lack g": frame["g"].null_count()}


def test_a_result_holds_no_rows_and_survives_pickling():
    small, large = (sy.estimate(["mean(y)", "median(y)"], make_frame(rows), by="g") for rows in (5000, 100_000))
    assert len(pickle.dumps(large)) < len(pickle.dumps(small)) + 200
    assert repr(pickle.loads(pickle.dumps(large))) == repr(large)  # noqa: S301


def test_plots_show_the_numbers_and_keep_text_as_text(frame, tmp_path):
    frame = frame.with_columns(pl.col("g").replace("a", r"$\bad{$ <b>"))
    result = sy.estimate(["mean(y)", "sd(y)"], frame, by="g")
    figure = result.plot(output=tmp_path / "a.svg")
    assert figure.axes[0].lines[0].get_xdata().tolist() == result.table()["estimate"][::2].to_list()
    assert "<b>" not in (tmp_path / "a.svg").read_text() + result._repr_html_()
    resampled = sy.estimate("mean(y)", frame, inference="blb")
    for one, options in ((result, {"term": "mean(y)", "group": "b"}), (resampled, {})):
        bars = one.plot("replicates", **options).axes[0].patches
        middles = np.repeat([bar.get_center()[0] for bar in bars], [int(bar.get_height()) for bar in bars])
        assert middles.std() == pytest.approx(one.table()["std_error"][2 if options else 0], 0.1)
    figure = resampled.plot("convergence", output=tmp_path / "b.png")
    assert figure.axes[0].lines[0].get_ydata()[-1] == row(resampled)["std_error"]
    assert figure._repr_png_()[:4] == (tmp_path / "b.png").read_bytes()[:4] == b"\x89PNG"
    with pytest.raises(sy.SteelyardError, match="rows were resampled"):
        result.plot("convergence")


@pytest.mark.parametrize(
    ("statistic", "options", "message"),
    [
        ("mean(costt)", {}, "Did you mean 'cost'"),
        ("meen(y)", {}, "Did you mean 'mean'"),
        ("y", {}, "inside a statistic"),
        ("mean(y) + x", {}, "inside a statistic"),
        ("1 + 2", {}, "no statistic"),
        ("mean(y > mean(y))", {}, "cannot be inside"),
        ("mean(y) > 0", {}, "not a number"),
        ("quantile(y)", {}, r"quantile\(x, share\)"),
        ("quantile(y, 95)", {}, "between 0 and 1"),
        ("trimmed_mean(y, 0.5)", {}, "below 0.5"),
        ("mean(y, weights=w)", {}, "Weights are given to estimate"),
        ("mean(g)", {}, "needs numbers"),
        ("proportion(count)", {}, "true or false"),
        ("auc(x, event)", {}, "outcome must be"),
        ("log_loss(event, z)", {}, "between 0 and 1"),
        ("mean(__import__('os'))", {}, "no function"),
        ([], {}, "takes a statistic"),
        ("mean(y)", {"where": "z > 9"}, "No usable rows"),
        ("mean(y)", {"where": "z > 9", "by": "g", "cluster": "site", "strata": "h"}, "No usable rows"),
        ("mean(y)", {"where": "z > 9", "inference": "blb"}, "No usable rows"),
        ("mean(y)", {"weights": "w"}, "which kind"),
        ("mean(y)", {"precision_weights": "w"}, "precision-weighted"),
        ("mean(y)", {"frequency_weights": "w"}, "counts rows"),
        ("mean(y)", {"sampling_weights": "x"}, "negative"),
        ("mean(y)", {"clusters": "site"}, "Did you mean 'cluster'"),
        ("mean(y)", {"inference": "classical", "cluster": "site"}, "Classical"),
        ("mean(y)", {"gamma": 0.6}, "goes with inference"),
        ("mean(y)", {"inference": "blb", "gamma": 7}, "at most 1"),
        ("mean(y)", {"inference": "blb", "interval": "bca"}, "bootstrap"),
        ("mean(y)", {"inference": "blb", "block_length": 5}, "needs time="),
        ("mean(y)", {"time": "x", "cluster": "site"}, "not both"),
        ("mean(y)", {"columns": ["y"]}, "go with a function"),
        ("mean(y)", {"seed": -1}, "whole number"),
        ("mean(y)", {"by": 3}, "column name"),
    ],
)
def test_mistakes_are_named(frame, statistic, options, message):
    with pytest.raises(sy.SteelyardError, match=message):
        sy.estimate(statistic, frame, **options)


def test_limits_and_unknown_groups(frame, monkeypatch):
    with pytest.raises(sy.SteelyardError, match=r"no group 'A'\. Did you mean 'a'"):
        sy.estimate("mean(y)", frame, by="g").contrast("A", "b")
    monkeypatch.setattr(population, "MOST_GROUPS", 20)
    with pytest.raises(sy.SteelyardError, match="more than 20 groups"):
        sy.estimate("mean(y)", frame, by="site")


pieces = st.sampled_from(["x", "g", "event", "0.5", "0", "x > 0", "'a'", "None"])
trees = st.recursive(
    pieces,
    lambda inner: (
        st.builds(
            lambda name, parts: f"{name}({', '.join(parts)})",
            st.sampled_from([*AGGREGATES, "log"]),
            st.lists(inner, max_size=2),
        )
        | st.builds("({} {} {})".format, inner, st.sampled_from(["+", "/", "**", "<", "and"]), inner)
    ),
    max_leaves=5,
)


@given(trees)
def test_any_text_gives_a_table_or_a_clear_error(text):
    try:
        table = sy.estimate(text, make_frame(60), by="h").table()
    except sy.SteelyardError as error:
        assert str(error).endswith((".", "?"))
    else:
        assert table.height == 3 and not (table["lower"] > table["upper"]).any()
        assert (table["upper"].is_not_null() | table["note"].is_not_null()).all()


def test_strata_narrow_a_quantile_and_are_not_taken_for_a_tail():
    rng, strata = np.random.default_rng(0), np.arange(2000) % 20
    medians = np.median(strata + 2 * rng.normal(size=(1000, 2000)), axis=1)
    found = row(sy.estimate("median(x)", {"x": strata + 2 * rng.normal(size=2000), "s": strata}, strata="s"))
    assert found["std_error"] == pytest.approx(medians.std(), 0.35)
    cut = {"x": np.sort(rng.normal(size=1_500_000)), "s": np.arange(1_500_000) // 1500}
    assert row(sy.estimate("mean(x)", cut, strata="s"))["note"] is None
    assert "only one cluster: 20" in sy.estimate("mean(s)", {"s": strata}, strata="s", cluster="s").notes[-1]


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
@pytest.mark.long
@pytest.mark.parametrize(
    "call",
    [
        "['median(x1)', 'auc(y, x1)', 'sd(x2)'], data, by='f1'",
        "'mean(x1)', data, by='cluster'",
        "lambda frame, weights: frame['x1'].to_numpy() @ weights, data, columns=['x1'], diagnostic=False",
    ],
)
def test_memory_does_not_grow_with_rows(call):
    def peak(rows):
        code = (
            "import steelyard as sy;"
            f"data = sy.simulate('logistic', rows={rows}, columns=2, factors=[5], clusters=10**5);"
            f"sy.estimate({call}, memory_limit='50MB');"
            "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        )
        return 1024 * int(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)

    # Holding one column of the further rows would take 8 bytes each.
    assert peak(16_000_000) - peak(4_000_000) < 6 * 12_000_000
