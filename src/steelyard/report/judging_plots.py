"""Figures of how good predictions are, and of what they rest on."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import polars as pl
from matplotlib.ticker import LogLocator

from steelyard.contracts.arrays import Floats
from steelyard.report.plots import ACCENT, INK, MOST_LINES, Figure, panels_for, plain

_MOST_LEVELS, _MOST_CURVES = 15, 10
_GUIDE = {"color": "0.6", "linestyle": "--", "linewidth": 1}


class Binned(Protocol):
    def means(self, count: int) -> tuple[Floats, Floats, Floats, Floats]: ...

    def from_the_top(self) -> tuple[Floats, Floats, Floats]: ...


def _calibration(panel: Any, bins: Binned, bars: bool) -> None:
    predicted, observed, spread, rows = bins.means(10)
    errors = 1.96 * spread / np.sqrt(rows) if bars else None
    panel.axline((predicted[0], predicted[0]), slope=1, **_GUIDE)
    panel.errorbar(predicted, observed, errors, fmt="o", color=INK, markersize=4)
    panel.set(xlabel="mean prediction, by tenths of the rows", ylabel="mean outcome" + ", with 95% intervals" * bars)


def _lift(panel: Any, bins: Binned, bars: bool) -> None:
    rows, outcome, _ = (line[1:] for line in bins.from_the_top())
    shown = rows >= min(0.01, rows[-1])
    panel.axhline(1, **_GUIDE)
    panel.plot(rows[shown], (outcome / rows)[shown], color=INK, marker="o" * bool(len(rows) < 20))
    panel.set(xlabel="share of the rows, from the highest prediction", ylabel="their mean outcome over that of all")


def _roc(panel: Any, bins: Binned, bars: bool) -> None:
    _, events, others = bins.from_the_top()
    panel.plot([0, 1], [0, 1], **_GUIDE)
    panel.plot(others, events, color=INK)
    panel.set(xlabel="false positive rate", ylabel="true positive rate")


def _residuals(panel: Any, bins: Binned, bars: bool) -> None:
    predicted, observed, spread, _ = bins.means(25)
    gaps = observed - predicted
    panel.axhline(0, **_GUIDE)
    panel.fill_between(predicted, gaps - spread, gaps + spread, color=INK, alpha=0.15, linewidth=0)
    panel.plot(predicted, gaps, "o-", color=INK, markersize=3)
    panel.set(xlabel="prediction", ylabel="outcome less prediction: mean and spread")


_DRAW = {"calibration": _calibration, "lift": _lift, "roc": _roc, "residuals": _residuals}


def by_prediction(title: str, bins: Binned, kinds: Sequence[str], bars: bool) -> Figure:
    """`bars` is whether rows are independent, so that a bin's mean can have an interval."""
    figure, axes = panels_for(title, kinds, 3.8, columns=2 if len(kinds) == 4 else 3)
    for panel, kind in zip(axes, kinds, strict=True):
        _DRAW[kind](panel, bins, bars)
    return figure


def drift(title: str, table: pl.DataFrame) -> Figure:
    shown = table[: MOST_LINES // 2]
    figure, (panel,) = panels_for(title, ["drift"], 1.2 + 0.24 * shown.height)
    bars = panel.barh(range(shown.height), shown["distance"], color=INK, tick_label=list(map(plain, shown["column"])))
    panel.bar_label(bars, [plain(text or "", 60) for text in shown["largest_change"]], fontsize=7, padding=3)
    panel.set(xlabel="share of the rows that would have to change", xmargin=0.7, ylim=(shown.height - 0.5, -0.5))
    return figure


def dependence(title: str, curves: Mapping[str, pl.DataFrame]) -> Figure:
    """Each frame has a column's values, and then one or more lines of mean predictions."""
    figure, axes = panels_for(title, list(curves), 2.9, share_rows=True)
    for panel, curve in zip(axes, curves.values(), strict=False):
        values = curve.to_series()
        if labelled := values.dtype in (pl.String, pl.Boolean):
            curve = curve[:_MOST_LEVELS].sort(curve.columns[-1])
            panel.set_xticks(range(curve.height), [plain(str(one), 12) for one in curve.to_series()], rotation=60)
        elif values.dtype == pl.Duration:
            values = values.dt.total_seconds() / 86_400
        elif values.dtype.is_temporal():
            panel.tick_params(axis="x", labelrotation=45)
        for line in curve.get_columns()[1 : 1 + _MOST_CURVES]:
            places = range(curve.height) if labelled else values.to_numpy()
            look = {"color": INK} if curve.width == 2 else {"label": " " + plain(line.name, 25)}
            panel.plot(places, line, "o" if labelled else ".-", markersize=4, **look)
        panel.set_ylabel("mean prediction" * panel.get_subplotspec().is_first_col())
    if axes[0].get_legend_handles_labels()[0]:
        axes[0].legend(fontsize=7, frameon=False)
    return figure


def learning(title: str, score: str, curves: Mapping[str, pl.DataFrame], chosen: str) -> Figure:
    """Each frame has rows, seconds and estimates."""
    figure, axes = panels_for(title, ["by rows", "by time"], 4.2, share_rows=True)
    for place, (name, curve) in enumerate(list(curves.items())[:_MOST_CURVES]):
        look = {"color": ACCENT, "linewidth": 2.2, "zorder": 3} if name == chosen else {"color": f"C{(place + 4) % 10}"}
        axes[0].plot(curve["rows"], curve["estimate"], ".-", label=" " + plain(name, 25), **look)
        axes[1].plot(curve["seconds"].cum_sum(), curve["estimate"], ".-", **look)
    axes[0].set(xscale="log", xlabel="training rows", ylabel=f"validation {plain(score)}")
    axes[1].set(xscale="log", xlabel="seconds in all")
    for panel in axes:
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        panel.xaxis.set_major_formatter("{x:,.12g}")
        panel.minorticks_off()
    figure.legend(loc="outside right center", fontsize=8, frameon=False)
    return figure
