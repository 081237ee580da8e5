"""Draws where a written adapter lost accuracy, and where it spent rank."""

from __future__ import annotations

from matplotlib.figure import Figure
from matplotlib.ticker import Formatter

from lorafold.cli.plots.parts import PERCENT, canvas, heat_map, map_height
from lorafold.cli.terminal import percent
from lorafold.operations.writing import WrittenAdapter
from lorafold.wording import size_text


def figure(report: WrittenAdapter) -> Figure:
    """Returns heat maps of the modules' errors, and of their ranks if those differ."""
    modules = report.modules
    panels: list[tuple[dict[str, float], str, str, Formatter | None]]
    panels = [({m.name: m.error for m in modules}, "What each module loses", "error", PERCENT)]
    if any(module.svd_error != module.error for module in modules):
        errors = {m.name: m.svd_error for m in modules}
        panels.append((errors, "What each would lose by the plain SVD", "error", PERCENT))
    if len({module.rank for module in modules}) > 1:
        panels.append(({m.name: m.rank for m in modules}, "The rank of each module", "rank", None))
    title = f"{report.output or 'The result'} ({size_text(report.size_bytes)})"
    height = map_height([module.name for module in modules]) * len(panels)
    result = canvas(f"{title}: {percent(report.error)} error in these modules", 11, height + 0.4)
    for number, panel in enumerate(panels if modules else (), 1):
        heat_map(result.add_subplot(len(panels), 1, number), *panel)
    return result
