"""Numbers rounded to the digits that mean something."""

import math
from collections.abc import Sequence


def significant(value: float | None, digits: int = 4) -> str:
    if value is None:
        return ""
    if 10**digits <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:,.{digits}g}"


def to_match(value: float | None, error: float | None) -> str:
    """To the third digit of its standard error."""
    if value is None or not error or not math.isfinite(value + error):
        return significant(value)
    # The far end of an exponentiated interval can dwarf its standard error.
    if abs(value) > 1e15 * error:
        return significant(value)
    decimals = 2 - math.floor(math.log10(error))
    size = max(abs(value), error)
    if decimals > 9 or size >= 1e12:
        return f"{value:.{min(max(math.floor(math.log10(size)) + decimals, 2), 14)}e}"
    return f"{value:,.{max(decimals, 0)}f}"


def together(values: Sequence[float | None], error: float | None) -> list[str]:
    """An estimate and its limits. If all are whole, as a quantile's often are, they need no decimals."""
    if all(value is None or (value.is_integer() and abs(value) < 1e12) for value in values):
        return ["" if value is None else f"{value + 0.0:,.0f}" for value in values]
    return [to_match(value, error) for value in values]


def p_value(value: float | None) -> str:
    return "" if value is None else "<0.001" if value < 0.001 else f"{value:.3f}"
