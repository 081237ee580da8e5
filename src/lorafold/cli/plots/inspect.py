"""Draws an adapter's spectra, what each rank would cost, and where its update lies."""

from collections import defaultdict
from itertools import zip_longest
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import lorafold
from lorafold.cli.plots.parts import PERCENT, canvas, heat_map, map_height
from lorafold.cli.terminal import printable
from lorafold.wording import size_text

_COLOURS = 10


def figure(report: "lorafold.InspectReport") -> Figure:
    """Returns the picture of an adapter that was inspected with its spectrum."""
    height = map_height([module.name for module in report.modules])
    result = canvas(f"The ranks and the update of {report.source}", 11, 4 + height)
    grid = result.add_gridspec(2, 2, height_ratios=[3.6, height])
    top, bottom = result.add_subfigure(grid[0, :]), result.add_subfigure(grid[1, :])
    left, right = top.subplots(1, 2)
    _spectra(left, report)
    _costs(right, report)
    norms = {module.name: module.norm or 0.0 for module in report.modules}
    heat_map(bottom.subplots(), norms, "Where the update is large", "norm")
    return result


def _spectra(axes: Axes, report: "lorafold.InspectReport") -> None:
    """Draws a faint line for each module, and the median of each of the commonest roles."""
    roles = defaultdict(list)
    for module in report.modules:
        if (values := module.singular_values) and values[0]:
            roles[module.role].append(shares := np.array(values) / values[0])
            axes.plot(range(1, len(shares) + 1), shares, color="grey", alpha=0.12, linewidth=0.6)
    for role in sorted(roles, key=lambda role: -len(roles[role]))[:_COLOURS]:
        median = np.median(list(zip_longest(*roles[role], fillvalue=0.0)), axis=1)
        axes.plot(range(1, len(median) + 1), median, ".-", label=" " + printable(role[-30:]))
    axes.set(
        xlabel="singular value, from the largest", ylabel="share of the largest", ylim=(0, 1.02)
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if roles:
        above: dict[str, Any] = {
            "loc": "lower center",
            "bbox_to_anchor": (0.5, 1),
            "frameon": False,
        }
        title = "Each module's singular values (grey), and the median of each layer type"
        axes.legend(fontsize=7, ncols=3, title=title, title_fontsize=8, **above)


def _costs(axes: Axes, report: "lorafold.InspectReport") -> None:
    costs = report.rank_costs
    axes.plot([cost.error for cost in costs], "o-")
    axes.set_xticks(range(len(costs)), [f"{c.rank}\n{size_text(c.size_bytes)}" for c in costs])
    axes.set_title("What resizing to each rank would lose")
    axes.set(xlabel="rank, and the file's size", ylabel="error in the update", ylim=(0, None))
    axes.yaxis.set_major_formatter(PERCENT)
    axes.grid(alpha=0.3)
