"""Figures. They need no display, and users' text in them is never read as mathematics."""

import io
import os
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure as BaseFigure

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, printable
from steelyard.contracts.output import atomic_write, check_destination

MOST_PANELS = 12
MOST_LINES = 60
_FORMATS = ("png", "svg", "pdf")
INK, ACCENT = "#1f4e79", "#c0504d"
_LONGEST_LABEL = 45
_NAMED_PATHS, _MOST_PATHS = 10, 500


class Figure(BaseFigure):
    """Shows itself in a notebook without pyplot."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def check_image(path: str | os.PathLike[str], inputs: Iterable[str | Path]) -> str:
    check_destination(path, inputs)
    if (kind := Path(path).suffix.lower()[1:]) not in _FORMATS:
        raise SteelyardError(f"Cannot tell the format of {path} from its name. A plot ends in .png, .svg or .pdf.")
    return kind


def save(figure: Figure, path: str | os.PathLike[str], inputs: Sequence[str | Path]) -> None:
    kind = check_image(path, inputs)
    with atomic_write(path, inputs) as file:
        figure.savefig(file, format=kind, dpi=150)


def plain(text: str, most: int = _LONGEST_LABEL) -> str:
    text = printable(text)
    return (text if len(text) <= most else text[: most - 3] + "...").replace("$", r"\$")


def panels_for(
    title: str, names: Sequence[str], height: float, share_rows: bool = False, columns: int = 3
) -> tuple[Figure, list[Any]]:
    shown = names[:MOST_PANELS]
    columns = min(len(shown), columns)
    rows = -(-len(shown) // columns)
    figure = Figure(figsize=(max(4.2 * columns, 7), rows * height + 0.5), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, sharey=share_rows).ravel())
    for spare in axes[len(shown) :]:
        spare.remove()
    for panel, name in zip(axes, shown, strict=False):
        panel.set_title(plain(name), fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
    more = f" (the first {MOST_PANELS} of {len(names):,} terms)" * (len(names) > MOST_PANELS)
    figure.suptitle(textwrap.fill(plain(title, 300) + more, int(11 * figure.get_figwidth())), fontsize=10)
    return figure, axes[: len(shown)]


def intervals(title: str, labels: Sequence[str], panels: Mapping[str, Floats]) -> Figure:
    """Each panel has lines of estimates, lower and upper limits, with one column a label."""
    figure, axes = panels_for(title, list(panels), 1.0 + 0.22 * len(labels), share_rows=True)
    places = np.arange(len(labels))
    for panel, (estimates, lower, upper) in zip(axes, panels.values(), strict=False):
        given = np.isfinite(lower) | np.isfinite(upper)
        panel.hlines(places, np.fmin(lower, estimates), np.fmax(upper, estimates), INK)
        solid = given | ~given.any()
        panel.plot(estimates[solid], places[solid], "o", color=INK, markersize=4)
        if (bare := ~given & np.isfinite(estimates)).any() and given.any():
            panel.plot(estimates[bare], places[bare], "o", color=ACCENT, fillstyle="none", label="no interval")
        for edge, limits, head in zip(panel.get_xlim(), (lower, upper), "<>", strict=True):
            if (open_ := given & np.isnan(limits)).any():
                panel.hlines(places[open_], estimates[open_], edge, ACCENT, "dotted")
                panel.plot([edge] * open_.sum(), places[open_], head, color=ACCENT, label="no bound")
        if panel.get_legend_handles_labels()[0]:
            panel.legend(fontsize=8)
        panel.set_yticks(places, [plain(label) for label in labels])
        panel.set_ylim(len(labels) - 0.5, -0.5)
        panel.grid(axis="x", alpha=0.25)
    return figure


def replicates(title: str, panels: Mapping[str, tuple[Floats, Floats]]) -> Figure:
    """Each panel has replicates, and the estimate with its two limits."""
    figure, axes = panels_for(title, list(panels), 2.8)
    for panel, (values, marks) in zip(axes, panels.values(), strict=False):
        values = values[np.isfinite(values)]
        if len(values) and np.ptp(values) > 1e-12 * np.abs(values).max():
            panel.hist(values, bins=40, color=INK, alpha=0.7)
        for mark, style in zip(marks, ("-", "--", "--"), strict=True):
            panel.axvline(mark, color=ACCENT, linestyle=style)
        panel.locator_params(axis="x", nbins=5)
        panel.set_ylabel("replicates")
    return figure


def convergence(title: str, seconds: Floats, panels: Mapping[str, Floats]) -> Figure:
    figure, axes = panels_for(title, list(panels), 2.8)
    for panel, errors in zip(axes, panels.values(), strict=False):
        panel.axhspan(
            0.95 * errors[-1], 1.05 * errors[-1], color=INK, alpha=0.12, linewidth=0, label="within 5% of the last"
        )
        panel.plot(seconds, errors, "o-", color=INK, markersize=3)
        panel.set(xlabel="seconds", ylabel="standard error", xlim=(0, None))
        panel.legend(fontsize=8)
    return figure


def _along(title: str, along: tuple[str, Floats], chosen: int, label: str) -> tuple[Figure, Any]:
    figure, (panel,) = panels_for(title, [""], 4.0)
    name, places = along
    panel.axvline(places[chosen], color=ACCENT, linestyle="--", linewidth=1)
    panel.set(xlabel=f"{name}; the dashed line marks the chosen one", ylabel=label)
    if name == "penalty":
        panel.set_xscale("log")
    else:
        panel.locator_params(axis="x", integer=True)
    panel.xaxis.set_inverted(places[0] > places[-1])
    return figure, panel


def paths(title: str, along: tuple[str, Floats], lines: Any, names: Sequence[str], chosen: int) -> Figure:
    """`along` names the places on the path. `lines` is sparse, one a name. The largest where chosen are named."""
    figure, panel = _along(title, along, chosen, "coefficient times its column's standard deviation")
    sizes, reach = abs(lines[:, [chosen]]).toarray()[:, 0], abs(lines).max(axis=1).toarray()
    order = np.lexsort((-reach, -sizes))[: min(np.count_nonzero(reach), _MOST_PATHS)]
    for rank, line in reversed(list(enumerate(order))):
        named = {"label": " " + plain(names[line], 25), "color": f"C{rank}"}
        panel.plot(
            along[1],
            lines[[line]].toarray()[0],
            **named if rank < _NAMED_PATHS else {"color": "0.8", "linewidth": 0.8},
        )
    if len(order):
        figure.legend(loc="outside right center", fontsize=8, frameon=False, reverse=True)
    return figure


def error_curve(
    title: str, label: str, along: tuple[str, Floats], scores: Floats, errors: Floats | None, chosen: int
) -> Figure:
    figure, panel = _along(title, along, chosen, label)
    panel.plot(along[1], scores, ".-", color=INK, markersize=4)
    if errors is not None:
        panel.fill_between(
            along[1], scores - errors, scores + errors, color=INK, alpha=0.15, linewidth=0, label="one standard error"
        )
        panel.legend(fontsize=8, frameon=False)
    return figure


def curves(
    title: str, label: str, panels: Sequence[tuple[str, str, Floats]], dots: tuple[Floats, Floats] | None = None
) -> Figure:
    """Each panel has its name, that of its axis, and lines of x, estimates, lower and upper limits."""
    figure, axes = panels_for(title, [name for name, _, _ in panels], 4.0 if len(panels) == 1 else 3.0)
    for panel, (_, axis, (x, estimates, lower, upper)) in zip(axes, panels, strict=False):
        if dots:
            panel.plot(*dots, ".", color="0.6", markersize=3, label="means of bins")
            panel.legend(fontsize=8, frameon=False)
        panel.fill_between(x, lower, upper, color=INK, alpha=0.2, linewidth=0)
        panel.plot(x, estimates, color=INK)
        # Where there are hardly any rows, the band would flatten all the rest.
        if np.isfinite(upper - lower).any():
            typical = 4 * np.nanmedian(upper - lower)
            sure = upper - lower <= np.maximum(typical, np.abs(estimates - np.nanmedian(estimates)) / 2)
            low, high = panel.get_ylim()
            panel.set_ylim(max(low, lower[sure].min() - typical), min(high, upper[sure].max() + typical))
        panel.set(xlabel=plain(axis), ylabel=label * panel.get_subplotspec().is_first_col())
    return figure


def race(title: str, rows: Floats, errors: Floats, rates: Floats, chosen: int) -> Figure:
    """`errors` has one line a rate."""
    figure, (panel,) = panels_for(title, [""], 4.0)
    for place, (rate, line) in enumerate(zip(rates, errors, strict=True)):
        own = {"color": INK, "zorder": 3} if place == chosen else {"color": f"C{place + 1}", "linewidth": 0.8}
        panel.plot(rows, line, label=f"step size {rate:g}" + " (chosen)" * (place == chosen), **own)
    # A rate that is far too large would flatten the others.
    low, high = np.nanmin(errors), np.nanmax(errors[chosen])
    if low < high < np.inf:
        panel.set_ylim(low - (high - low) / 20, high + (high - low) / 3)
    panel.set(xlabel="rows", ylabel="mean deviance, scored before learning")
    panel.legend(fontsize=8, frameon=False)
    return figure
