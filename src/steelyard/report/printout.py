"""A result as a terminal or a notebook shows it. Users' text is escaped, and so stays text."""

import html
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import polars as pl

from steelyard.contracts.errors import listed, printable
from steelyard.report import numbers

ROWS_IN_REPR = 60


@dataclass(frozen=True)
class Printout:
    heading: Sequence[str]
    rows: Sequence[Sequence[str]]
    """The first names the columns."""
    footing: Sequence[str] = field(default=())
    notes: Sequence[str] = field(default=())

    def shortened(self, most: int) -> Printout:
        if len(self.rows) <= most + 5:
            return self
        gap = [f"... {len(self.rows) - most - 1:,} more in .table()"] + [""] * (len(self.rows[0]) - 1)
        return replace(self, rows=[*self.rows[: most + 1], gap])

    def text(self) -> str:
        rows = [[printable(cell) for cell in row] for row in self.rows]
        widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
        table = []
        for row in rows:
            padding = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
            cells = [row[0] + padding[0], *(pad + cell for pad, cell in zip(padding[1:], row[1:], strict=True))]
            table.append("   ".join(cells).rstrip())
        after = [*filter(None, self.footing), *(f"! {note}" for note in self.notes)]
        return "\n".join([*map(printable, self.heading), "", *table, *[""] * bool(after), *map(printable, after)])

    def html(self) -> str:
        def escape(text: str) -> str:
            return html.escape(printable(text))

        def line(cells: Sequence[str], tag: str) -> str:
            sides = ["left"] + ["right"] * (len(cells) - 1)
            return "".join(
                f'<{tag} style="text-align:{s}">{escape(c)}</{tag}>' for c, s in zip(cells, sides, strict=True)
            )

        body = "".join(f"<tr>{line(row, 'td')}</tr>" for row in self.rows[1:])
        return (
            # These classes keep a notebook from reading dollar signs as mathematics.
            f'<div class="tex2jax_ignore mathjax_ignore"><p><strong>{escape(self.heading[0])}</strong><br>'
            f"{'<br>'.join(map(escape, self.heading[1:]))}</p>"
            f"<table><thead><tr>{line(self.rows[0], 'th')}</tr></thead><tbody>{body}</tbody></table>"
            f"<p>{'<br>'.join(map(escape, [*self.footing, *self.notes]))}</p></div>"
        )


class Printed(ABC):
    """A result that shows itself."""

    @abstractmethod
    def _printout(self) -> Printout: ...

    def summary(self) -> str:
        """The printout, with every line."""
        return self._printout().text()

    def __repr__(self) -> str:
        return self._printout().shortened(ROWS_IN_REPR).text()

    def _repr_html_(self) -> str:
        return self._printout().shortened(ROWS_IN_REPR).html()


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def row_lines(used: int, read: int, dropped: Mapping[str, int], options: Mapping[str, str]) -> list[str]:
    """Which rows were used, and in which roles."""
    causes = listed((f"{count:,} {cause}" for cause, count in dropped.items()), 5)
    roles = "; ".join(f"{role.replace('_', ' ')}: {text}" for role, text in options.items())
    return [f"{used:,} of {read:,} rows" + f"; {causes}" * bool(causes), *[roles] * bool(roles)]


def estimate_rows(
    table: pl.DataFrame, label: str = "estimate", extra: Mapping[str, Sequence[str]] | None = None
) -> list[list[str]]:
    """A result table as text, with any `extra` columns, and without any that is empty throughout."""
    extra = extra or {}
    rows = [["", label, "std error", "interval", "p", *extra, ""]]
    for place, row in enumerate(table.iter_rows(named=True)):
        error = row["std_error"]
        estimate, *ends = numbers.together([row["estimate"], row["lower"], row["upper"]], error)
        interval = f"[{ends[0] or '?'}, {ends[1] or '?'}]" if any(ends) else ""
        cells = [estimate, numbers.to_match(error, error), interval, numbers.p_value(row["p_value"])]
        rows.append([row["term"], *cells, *(column[place] for column in extra.values()), "!" if row["note"] else ""])
    used = [0, *(index for index in range(1, len(rows[0])) if any(row[index] for row in rows[1:]))]
    return [[row[index] for index in used] for row in rows]
