"""The one exception that users see, and the wording that its messages share."""

import difflib
from collections.abc import Collection, Iterable
from numbers import Real


class SteelyardError(Exception):
    """Something that the user can fix. The message names the cause and the remedy."""

    __module__ = "steelyard"

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(value: object, most: int = 80) -> str:
    text = str(value)
    return f"'{text}'" if len(text) <= most else f"'{text[: most - 3]}...'"


def listed(items: Iterable[object], most: int = 6) -> str:
    """`a, b, c and 12 more`."""
    names = [str(item) for item in items]
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def counted(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"


def suggestion(name: str, known: Collection[str]) -> str:
    """A sentence with the nearest known name, or with the choices when none is near."""
    folded = {other.casefold().strip(): other for other in known}
    nearest = difflib.get_close_matches(name.casefold().strip(), folded, n=1)
    if nearest:
        return f"Did you mean {quoted(folded[nearest[0]])}?"
    return f"The choices are {listed(map(quoted, known), 12)}." if known else "There are none."


def require_choice(option: str, value: object, known: Collection[str]) -> None:
    if not isinstance(value, str) or value not in known:
        raise SteelyardError(f"Unknown {option} {quoted(value)}. {suggestion(str(value), known)}")


def require_whole(name: str, value: object, least: int, most: int) -> int:
    if not isinstance(value, Real) or not least <= float(value) <= most or value % 1:
        raise SteelyardError(f"{name} must be a whole number from {least:,} to {most:,}, not {value!r}.")
    return int(value)  # type: ignore[call-overload]


def require_positive(name: str, value: object) -> float:
    if not isinstance(value, Real) or isinstance(value, bool) or not 1e-100 < float(value) < 1e100:
        raise SteelyardError(f"{name} must be a number above zero, and of ordinary size, not {quoted(value)}.")
    return float(value)


def too_large() -> SteelyardError:
    return SteelyardError("Some values are too large to square. Rescale any column beyond 1e150.")


def first_line(error: BaseException) -> str:
    """A library's complaint without its advice, which speaks of options that we do not have."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return text.strip().splitlines()[0][:300].rstrip(".")
