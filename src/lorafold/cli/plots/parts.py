"""Draws the parts that several pictures have."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import groupby

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import Formatter, MaxNLocator, PercentFormatter

from lorafold.architectures.core.blocks import block_and_role, natural, stack_of
from lorafold.cli.terminal import printable

PERCENT = PercentFormatter(1)
_MAX_ROLES = 60
_MAX_TICKS = 24


def canvas(title: str, width: float, height: float) -> Figure:
    """Returns an empty figure with a title. Its width and height are in inches."""
    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(printable(title), fontweight="bold")
    return figure


def map_height(names: list[str]) -> float:
    """Returns the height in inches that `heat_map` needs for modules of those names."""
    return 1.8 + 0.17 * min(_MAX_ROLES, len({block_and_role(name)[1] for name in names}))


def heat_map(
    axes: Axes, values: Mapping[str, float], title: str, label: str, ticks: Formatter | None = None
) -> None:
    """Draws a value for each module, with blocks across and roles down.

    Modules that share a cell show their mean.
    """
    cells = defaultdict(list)
    for name in sorted(values, key=natural):
        cells[block_and_role(name)].append(values[name])
    blocks = {block: i for i, block in enumerate(dict.fromkeys(block for block, _ in cells))}
    roles = {role: i for i, role in enumerate(dict.fromkeys(role for _, role in cells))}
    grid = np.full((len(roles), len(blocks)), np.nan)
    for (block, role), found in cells.items():
        grid[roles[role], blocks[block]] = np.mean(found)
    image = axes.imshow(grid, aspect="auto", interpolation="nearest", vmin=0)
    axes.set_title(title)
    whole = all(isinstance(value, int) for value in values.values())
    marks = MaxNLocator(5, integer=whole)
    axes.figure.colorbar(image, ax=axes, label=label, format=ticks, ticks=marks, pad=0.01)
    step = -(-len(roles) // _MAX_ROLES)
    axes.set_yticks(range(len(roles))[::step], [printable(r[-40:]) for r in roles][::step])
    label_blocks(axes, list(blocks))


def label_blocks(axes: Axes, blocks: list[str]) -> None:
    """Writes the blocks' numbers under the axis, and the names of their stacks as its label."""
    numbers = [".".join(str(n) for _, n in natural(block) if n >= 0) or "other" for block in blocks]
    step = -(-len(blocks) // _MAX_TICKS)
    axes.set_xticks(range(len(blocks))[::step], numbers[::step])
    axes.tick_params("x", rotation=90 if any("." in number for number in numbers) else 0)
    stacks = [(stack, len(list(group))) for stack, group in groupby(map(stack_of, blocks))]
    for edge in np.cumsum([count for _, count in stacks])[:-1]:
        axes.axvline(edge - 0.5, color="crimson", linewidth=1)
    names = [printable(stack) for stack, _ in stacks if stack]
    listed = " | ".join(names[:3]) + " | ..." * (len(names) > 3)
    axes.set_xlabel(f"block of {listed}" if names else "")
