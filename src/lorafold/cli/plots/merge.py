"""Draws the curves of a merge, and the scale that each block gets."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import lorafold
from lorafold.cli.plots.parts import canvas, label_blocks
from lorafold.cli.terminal import printable


def figure(report: "lorafold.MergeReport") -> Figure:
    """Returns the picture of a merge."""
    curves = {"strength": report.strength_curve, "alpha": report.alpha_curve}
    if all(value == 1 for _, value in report.strength_curve):
        del curves["strength"]  # a flat line would seem to deny each adapter's own strength
    given = {name: points for name, points in curves.items() if points}
    title = f"How strongly each block of {report.base} is changed"
    result = canvas(title, 10, 6.5 if given else 4.5)
    grid = result.add_gridspec(2 if given else 1, len(given) or 1)
    for column, (name, points) in enumerate(given.items()):
        _curve(result.add_subplot(grid[0, column]), name, points, report)
    _scales(result.add_subplot(grid[-1, :]), report)
    return result


def _curve(
    axes: Axes, name: str, points: Sequence[tuple[float, float]], report: "lorafold.MergeReport"
) -> None:
    knots, values = zip(*points, strict=True)
    line, used = [0, *knots, 1], sorted({module.depth for module in report.modules})
    axes.plot(line, np.interp(line, knots, values))
    axes.plot(used, np.interp(used, knots, values), "k.", markersize=4, label="adapted weights")
    axes.axhline(0, color="grey", linewidth=0.6)
    axes.set(
        xlabel=f"depth, from the first {report.depth_by} (0) to the last (1)", ylabel=f"--{name}"
    )
    axes.grid(alpha=0.3)
    axes.legend()


def _scales(axes: Axes, report: "lorafold.MergeReport") -> None:
    """Draws a bar for the mean scale of each block's modules, and a whisker for their range."""
    blocks = {b: i for i, b in enumerate(dict.fromkeys(m.block or "" for m in report.modules))}
    width = 0.8 / len(report.adapters)
    for index, adapter in enumerate(report.adapters):
        scales = defaultdict(list)
        for module in report.modules:
            if module.adapter == index:
                scales[blocks[module.block or ""]].append(module.scale * module.strength)
        places = np.array(list(scales)) - 0.4 + width * (index + 0.5)
        low, mean, high = (
            np.array([(min(row), fmean(row), max(row)) for row in scales.values()]).reshape(-1, 3).T
        )
        axes.bar(places, mean, width, label=" " + printable(adapter.source[-50:]))
        axes.vlines(places, low, high, color="black", linewidth=1)
    label_blocks(axes, list(blocks) or [""])
    axes.set_ylabel("multiplier of the update (strength × scale)")
    axes.grid(axis="y", alpha=0.3)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
