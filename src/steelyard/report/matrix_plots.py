"""Figures of low-rank fits, and of denoising."""

from collections.abc import Sequence

import numpy as np

from steelyard.contracts.arrays import Floats
from steelyard.report.plots import ACCENT, INK, Figure, panels_for


def tuning(title: str, label: str, tried: Floats, chosen: int | None) -> Figure:
    """`tried` has lines of ranks, penalties, emphases and scores."""
    figure, (panel,) = panels_for(title, [""], 4.0)
    for rank, emphasis in dict.fromkeys(zip(tried[0], tried[2], strict=True)):
        own = tried[:, (tried[0] == rank) & (tried[2] == emphasis)]
        name = f"rank {rank:g}" + f", emphasis {emphasis:g}" * bool(emphasis)
        panel.plot(*own[1::2, np.argsort(own[1])], ".-", label=name)
    if chosen is not None:
        panel.plot(*tried[1::2, chosen], "o", color="black", fillstyle="none", markersize=11, label="chosen")
    panel.set(xscale="log", xlabel="penalty", ylabel=f"held-out {label.replace('_', ' ')}")
    panel.xaxis.set_inverted(True)
    panel.legend(fontsize=8, frameon=False)
    return figure


def spectrum(title: str, sizes: Floats) -> Figure:
    figure, (panel,) = panels_for(title, [""], 4.0)
    panel.bar(np.arange(len(sizes)) + 1, sizes, color=INK)
    panel.set(xlabel="component", ylabel="root mean square of what it adds to an entry")
    panel.locator_params(axis="x", integer=True, min_n_ticks=1)
    return figure


def tradeoff(title: str, names: Sequence[str], rows: Floats, seconds: Floats, chosen: str, at_hand: float) -> Figure:
    figure, (panel,) = panels_for(title, [""], 4.0)
    panel.plot(rows, seconds, "o-", color=INK)
    for name, *place in zip(names, rows, seconds, strict=True):
        mark = {"color": ACCENT, "fontweight": "bold"} if name == chosen else {}
        panel.annotate(name + " (used)" * (name == chosen), place, (6, 6), textcoords="offset points", **mark)
    panel.axvline(at_hand, color=ACCENT, linestyle="--", linewidth=1)
    panel.set(yscale="log", xlabel="rows needed; the dashed line marks those at hand", ylabel="seconds to project")
    if at_hand > 10 * rows.max() or rows.max() > 10 * at_hand:
        panel.set_xscale("log")
    else:
        panel.locator_params(axis="x", integer=True)
    panel.margins(0.2)
    return figure


def matrices(title: str, panels: dict[str, Floats]) -> Figure:
    figure, axes = panels_for(title, list(panels), 3.8)
    reach = max(np.abs(values).max() for values in panels.values()) or 1.0
    for panel, values in zip(axes, panels.values(), strict=True):
        image = panel.imshow(values, cmap="RdBu_r", vmin=-reach, vmax=reach, aspect="auto", interpolation="nearest")
        panel.locator_params(integer=True, min_n_ticks=1)
    figure.colorbar(image, ax=axes)
    return figure
