"""Draws a comparison: the cosine and the distance of each pair, and the drift by block."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import lorafold
from lorafold.architectures.core.blocks import stack_of
from lorafold.cli.compare import short_names
from lorafold.cli.plots.parts import canvas, label_blocks
from lorafold.cli.terminal import percent, printable
from lorafold.comparing.grouping import OUTSIDE

_MAX_WRITTEN = 10  # inputs, for figures in the cells of a matrix and for a legend
_MAX_TICKS = 20
_MAX_BLOCK_TICKS = 70
_LONGEST_NAME = 32


def figure(report: "lorafold.CompareReport") -> Figure:
    """Returns the picture of a comparison."""
    names = _names(short_names(report)[1])
    subject = "updates" if report.compared == "updates" else "models"
    result = canvas(f"Comparison of {len(names)} {subject}", 11, 9.5)
    grid = result.add_gridspec(2, 1, height_ratios=(1, 1.25))
    top, bottom = result.add_subfigure(grid[0]), result.add_subfigure(grid[1])
    left, right = top.subplots(1, 2)
    cosines, distances = (
        np.array(m, float) for m in (report.overall.cosine, report.overall.distance)
    )
    farthest = np.nanmax(distances, initial=0) or 1
    title = "Cosine (1 is the same direction)"
    _matrix(left, cosines, title, (np.nanmin(cosines, initial=0.99), 1), is_share=False)
    title = "Distance, as a share of the row's norm"
    _matrix(right, distances, title, (0, farthest), is_share=True)
    step = -(-len(names) // _MAX_TICKS)
    left.set_yticks(range(len(names))[::step], names[::step])
    _by_block(bottom.subplots(2, 1, sharex=True), report, names)
    return result


def _names(short: Sequence[str]) -> list[str]:
    """Numbers the inputs, and keeps the ends of long names."""
    cut = [name if len(name) <= _LONGEST_NAME else f"…{name[-_LONGEST_NAME:]}" for name in short]
    return [f"#{index + 1} {printable(name)}" for index, name in enumerate(cut)]


def _matrix(
    axes: Axes, values: np.ndarray, title: str, limits: tuple[float, float], is_share: bool
) -> None:
    """Draws a figure for each pair of inputs, which is brighter where the two are more alike."""
    colours = colormaps["magma_r" if is_share else "viridis"].with_extremes(bad="0.85")
    image = axes.imshow(values, cmap=colours, aspect="auto", vmin=limits[0], vmax=limits[1])
    axes.figure.colorbar(image, ax=axes, format=PercentFormatter(1) if is_share else None, pad=0.02)
    places = range(len(values))[:: -(-len(values) // _MAX_TICKS)]
    axes.set_xticks(places, [f"#{place + 1}" for place in places])
    axes.set_yticks(places, [f"#{place + 1}" for place in places])
    axes.tick_params("x", rotation=90 * (len(values) > _MAX_WRITTEN))
    axes.set_title(title)
    if len(values) > _MAX_WRITTEN:
        return
    for (row, column), value in np.ndenumerate(values):
        is_dark = np.dot(image.cmap(image.norm(value))[:3], (0.3, 0.6, 0.1)) < 0.5
        text = "-" if np.isnan(value) else percent(value) if is_share else f"{value:z.3f}"
        style = {"color": "white" if is_dark else "black", "fontsize": 9 if len(values) < 7 else 6}
        axes.text(column, row, text, style, ha="center", va="center")


def _by_block(axes: Sequence[Axes], report: "lorafold.CompareReport", names: list[str]) -> None:
    """Draws each input's norm in each block, and how far it has drifted there."""
    norms, drifts = axes
    is_run = any(own.run for own in report.inputs)
    for index, own in enumerate(report.inputs):
        in_order = colormaps["viridis"](0.9 * index / (len(names) - 1))
        colour = in_order if is_run or len(names) > _MAX_WRITTEN else f"C{index}"
        is_named = index % -(-len(names) // _MAX_WRITTEN) == 0 or index == len(names) - 1
        values = [block.norms[index] for block in report.blocks]
        norms.plot(
            np.array(values, float), ".-", color=colour, label=names[index] if is_named else None
        )
        if own.against is not None:
            values = [block.distance[own.against][index] for block in report.blocks]
            drifts.plot(np.array(values, float), ".-", color=colour)
    norms.set_ylabel("size of each block (norm)")
    drifts.set_ylabel("distance from #1" + ", or in a run\nfrom the checkpoint before" * is_run)
    drifts.yaxis.set_major_formatter(PercentFormatter(1))
    for own_axes in axes:
        own_axes.set_ylim(0, 1.08 * own_axes.get_ylim()[1])
        own_axes.grid(alpha=0.3)
    _label_blocks(drifts, [block.name for block in report.blocks])
    norms.figure.legend(loc="outside upper center", ncols=4, frameon=False)


def _label_blocks(axes: Axes, blocks: list[str]) -> None:
    """Numbers the blocks of one or two stacks, and names those of more."""
    if len({stack_of(block) for block in blocks} - {OUTSIDE}) <= 2:
        label_blocks(axes, [block * (block != OUTSIDE) for block in blocks] or [""])
        return
    step = -(-len(blocks) // _MAX_BLOCK_TICKS)
    parts = [block.split(".") for block in blocks[::step]]
    names = [printable(".".join(own if len(own) < 3 else [own[0], own[-1]])) for own in parts]
    axes.set_xticks(range(len(blocks))[::step], names, rotation=90, fontsize=7)
