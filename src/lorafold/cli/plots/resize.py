"""Where a resize lost accuracy, and where it spent rank."""

from matplotlib.figure import Figure

import lorafold
from lorafold.cli.plots.parts import PERCENT, canvas, heat_map, map_height
from lorafold.cli.terminal import percent
from lorafold.wording import size_text


def figure(report: "lorafold.ResizeReport") -> Figure:
    modules = report.modules
    sizes = f"{size_text(report.size_before_bytes)} to {size_text(report.size_bytes)}"
    panels = [({m.name: m.error for m in modules}, f"error, {report.method}", PERCENT)]
    if report.method != "svd":
        panels.append(({m.name: m.svd_error for m in modules}, "error, svd", PERCENT))
    mixed = len({module.rank for module in modules}) > 1
    height = map_height([module.name for module in modules]) * (len(panels) + mixed)
    result = canvas(f"{report.adapter}: {sizes}, error {percent(report.error)}", 11, height + 0.4)
    grid = result.subplots(len(panels) + mixed, squeeze=False)[:, 0]
    for axes, panel in zip(grid, panels, strict=False):
        heat_map(axes, *panel)
    if mixed:
        heat_map(grid[-1], {module.name: module.rank for module in modules}, "new rank")
    return result
