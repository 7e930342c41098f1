from datetime import date, datetime
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
from formulaic import model_matrix
from hypothesis import given, settings
from hypothesis import strategies as st

import steelyard as sy
from steelyard.design.expression import Expression
from steelyard.design.program import Program
from tests.brute import Dense
from tests.support import assert_same_table, assert_terms, make_frame

atoms = st.sampled_from(["x", "z", "g", "h", "C(k)", "np.log(w)", "poly(cost, 2)"])
terms = st.recursive(
    atoms, lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from("+*:"), inner), max_leaves=4
)


@settings(max_examples=120)
@given(st.sampled_from(["", "0 + "]), terms)
def test_any_formula_gives_formulaics_terms_and_fit(frame, start, right):
    formula = f"y ~ {start}{right}"
    y, x = model_matrix(formula, frame.to_pandas())
    expected = np.linalg.lstsq(x, y, rcond=None)[0][:, 0]
    table = sy.fit(formula, frame, inference="none").table()
    assert table["term"].to_list() == list(x.columns)
    np.testing.assert_allclose(table["estimate"], expected, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(
    "right",
    [
        "(x + z + g)**2 - x:z",
        "g / x",
        "x + g - 1",
        "-1 + x",
        "1",
        "C(g, contr.treatment('c')) * x",
        "bs(x, knots=[-1, 0.5], degree=2) + g",
        "bs(z, df=4):g + x",
        "poly(z, 3, raw=True)",
        "I(center(x) ** 2) + scale(z)",
    ],
)
def test_the_rest_of_the_grammar(frame, right):
    dense = Dense(f"y ~ {right}", frame)
    np.testing.assert_allclose(sy.fit(f"y ~ {right}", frame).table()["estimate"], dense.fit.params, rtol=1e-7)


@pytest.mark.parametrize("spelling", ["'c'", "reference='c'", "ref='c'", "Treatment('c')", "Treatment(reference='c')"])
def test_reference_levels(frame, spelling):
    assert list(sy.fit(f"y ~ C(g, {spelling})", frame).references.values()) == ["c"]


def test_dot_leaves_out_the_outcome_and_columns_with_a_role(frame):
    some = frame.select("cost", "x", "g", "w", "site", "z")
    options = {"cluster": "site", "precision_weights": "w"}
    assert_same_table(sy.fit("log(cost) ~ . - z", some, **options), sy.fit("log(cost) ~ x + g", some, **options))


@pytest.mark.parametrize(
    "name", ["net price", "durée", "\u00b5g", "a.b", "class", "^x$", "*", "a+b (€)", "2024", "it's"]
)
def test_any_column_name_can_be_used(frame, tmp_path, name):
    frame.rename({"z": name}).write_csv(tmp_path / "a.csv")
    fit = sy.fit(f"y ~ `{name}` + log(`{name}`)", tmp_path / "a.csv", where=f"`{name}` > 0")
    fit.save(tmp_path / "fit.sy")
    expected = sy.fit("y ~ z + log(z)", frame)
    assert_terms(
        fit, "estimate", zip(["Intercept", name, f"log(`{name}`)"], expected.table()["estimate"], strict=True), 1e-9
    )
    np.testing.assert_allclose(sy.load(tmp_path / "fit.sy").predict(tmp_path / "a.csv"), expected.predict(frame))
    assert fit.test(name).p_value == pytest.approx(expected.test("z").p_value)


ROW = pl.DataFrame(
    {
        "x": [4.0],
        "n": [2**60 + 1],
        "gap": [np.nan],
        "s": [" Ab"],
        "zip": ["007"],
        "small": pl.Series([0.1], dtype=pl.Float32),
        "d": [date(2024, 3, 31)],
        "iso": ["2024-03-30"],
        "t": [datetime(2024, 3, 31, 23, 30, 5, tzinfo=ZoneInfo("America/New_York"))],
    }
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-x ** 2 + 7 // 2 - 7 % 4 / 2", -14.5),
        ("log(x) == np.log(x) and log(8, 2) > 2.99", True),
        ("sqrt(x) + abs(-1) + round(1.26, 1) + clip(x, 0, 2) + maximum(x, 9)", 15.3),
        ("1 < x <= 4", True),
        ("(x > 5) | ~(x > 6)", True),
        ("n % 2", 1),
        ("n == 1152921504606846976", False),
        ("gap > 0", None),
        ("not gap > 0", None),
        ("minimum(gap, 1)", None),
        ("1 if gap > 0 else 2", None),
        ("gap is None and x is not None", True),
        ("fill_null(gap, x)", 4.0),
        ("x in [1, 4] and s not in ('a', 'b')", True),
        ("where(x > 1, 'high', 'low')", "high"),
        ("lower(strip(s)) == 'ab' and contains(s, 'A') and len(s) == 3", True),
        ("zip + 1", 8.0),
        ("small == 0.1", True),
        ("year(d) * 10000 + month(d) * 100 + day(d) + hour(d)", 20240331),
        ("weekday(d) == 7 and quarter(d) == 1 and dayofyear(d) == 91 and week(d) == 13", True),
        ("hour(t) * 60 + minute(t) + second(t) / 10", 1410.5),
        ("d >= '2024-03-31' and d < '2024-03-31 00:00:01' and d in ['2024-03-31']", True),
        ("t < '2024-04-01' and t > '2024-04-01T03:00:00Z'", True),
        ("number(d - iso) + month(iso)", 4.0),
        ("date(t) == d", True),
    ],
)
def test_expressions(text, expected):
    value = Program([Expression.parse(text, ROW.columns).compile(ROW.schema).expr], [text])(ROW)[0].item()
    assert value == pytest.approx(expected)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y x", "looks like"),
        ("y ~ x +", "ends too early"),
        ("y ~ x z", "Join terms with"),
        ("y ~ (x + z", "never closed"),
        ("y ~ x**2", r"write I\(x\*\*2\)"),
        ("y ~ I(x ^ 2)", r"with \*\*"),
        ("y ~ x > 1", r"inside I\(\)"),
        ("y ~ x | g", "ordinary term"),
        ("y ~ lg(x)", "Did you mean 'log'"),
        ("y ~ x + offset(z)", "through offset="),
        ("y ~ y + x", "both sides"),
        ("y ~ I(x > 0 & z > 1)", "in parentheses"),
        ("y ~ month(g)", "as a date"),
        ("y ~ 0", "no terms"),
        ("y ~ I(" + "-" * 500 + "x)", "may nest"),
        ("y ~ " + "(" * 500 + "x" + ")" * 500, "may nest"),
        ("y ~ " + "maximum(1, " * 40 + "x" + ")" * 40, "expands to more"),
    ],
)
def test_mistakes_are_explained(frame, formula, message):
    with pytest.raises(sy.SteelyardError, match=message):
        sy.fit(formula, frame)


@pytest.mark.parametrize(
    "code",
    [
        "open({path!r}, 'w')",
        "I(__import__('pathlib').Path({path!r}).touch())",
        "I(x.__class__)",
        "I([1 for a in x])",
        "I((lambda: 1)())",
    ],
)
def test_formulas_cannot_run_code(frame, tmp_path, code):
    with pytest.raises(sy.SteelyardError):
        sy.fit("y ~ " + code.format(path=str(tmp_path / "made")), frame)
    assert not list(tmp_path.iterdir())


PIECES = "x z g k 0 1 2.5 'a' None + - * : / ** ( ) ( ) , [ ] == > = . ` ~ and not in is"
PIECES += " if else C( I( log( bs( poly( scale( month( where( round("


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PIECES.split()), max_size=7).map(" ".join), st.sampled_from(["{}", "I({})", "C({})"]))
def test_any_text_fits_or_is_refused_cleanly(text, wrapper):
    try:
        fit = sy.fit("y ~ " + wrapper.format(text), make_frame(60).select("y", "x", "z", "g", "k"))
    except sy.SteelyardError as error:
        assert str(error)
    else:
        assert 0 < fit.rows_used <= 60
