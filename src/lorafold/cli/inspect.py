"""Declares the command `lorafold inspect`, and turns its report into text."""

import math
from collections import Counter
from collections.abc import Iterator
from statistics import fmean
from typing import Annotated, Any

import lorafold
from lorafold.cli import options as o
from lorafold.cli.running import run_command
from lorafold.cli.terminal import facts, labelled, percent, table, value_range
from lorafold.wording import counted, size_text, some

_METADATA_LINES = 12
_LAYOUTS = {
    "shared": "the same in the original model and in diffusers",
    "mixed": "some are the original model's, and some are diffusers'",
    "original": "the original model's",
    "diffusers": "diffusers'",
}
_SPECTRUM_KEY = (
    ("norm", "the size of these modules' update (its Frobenius norm)"),
    ("eff. rank", "the effective rank: about how many ranks a module really uses"),
)


@o.with_options(
    f"each base spectrum {o.HINTS} plot",
    common="base spectrum each plot",
    each=o.switch("--each", "PATH is a folder of many adapters. List them, and mark duplicates."),
    base=o.option("--base", "BASE", "Also say whether the adapter fits this model."),
    spectrum=o.switch(
        "--spectrum", "Also read the weights, and show the error and size of each lower rank."
    ),
    plot=o.option("--plot", "FILE", "Draw what --spectrum finds, as a .png, .svg or .pdf."),
)
def command(
    path: Annotated[str, o.argument("PATH", f"The adapter or model: {o.SOURCE}.")], **options: Any
) -> None:
    """Describe an adapter or a model.

    Examples:
      # Show an adapter's format, rank and layers, and whether it fits a model
      lorafold inspect my-adapter --base HuggingFaceTB/SmolLM2-135M
      # See what each lower rank would lose, and draw it
      lorafold inspect style.safetensors --spectrum --plot style.png
      # List all the adapters in a folder
      lorafold inspect loras --each
    """
    spectrum = bool(options["spectrum"] or options["plot"])
    is_quick = not spectrum and not options["each"]
    options |= {"spectrum": spectrum, "quiet": options["quiet"] or is_quick}
    run_command(lorafold.inspect, path, options=options, lines=_lines, figure="inspect")


def _lines(report: "lorafold.InspectReport") -> Iterator[str]:
    yield from _verdict(report)
    yield from facts(report, [*_facts(report), *_metadata(report)])
    if report.modules:
        yield from ("", *_roles(report))
    if report.rank_costs:
        yield from ("", *labelled(_SPECTRUM_KEY), "", "What lorafold resize would give:")
        costs = ((c.rank, percent(c.error), size_text(c.size_bytes)) for c in report.rank_costs)
        yield from table(("--rank", "error", "size"), costs)


def _verdict(report: "lorafold.InspectReport") -> Iterator[str]:
    what = f"an adapter in {report.dialect} format" if report.dialect else "a whole model"
    yield f"{report.source} is {what} ({size_text(report.size_bytes)})."
    if (fit := report.fit) and fit.fits:
        yield f"It fits {fit.base}, and changes {counted(fit.weights_changed, 'weight')} there."
    elif fit:
        yield f"It does not fit {fit.base}."
    if fit and fit.fits and any(module.scale is None for module in report.modules):
        yield "Its alpha is unknown, so it merges only with --alpha."


def _facts(report: "lorafold.InspectReport") -> Iterator[tuple[str, str]]:
    modules, extra = report.modules, report.extra_tensors
    yield "why not", (report.fit.problem or "") if report.fit and not report.fit.fits else ""
    yield "family", report.family or ""
    yield "may also fit", ", ".join(report.lookalikes)
    yield "layer names", _LAYOUTS.get(report.layout or "", report.layout or "")
    yield "class", report.architecture or ""
    yield "task", report.task or ""
    yield "base", report.trained_on or ""
    yield "made by", report.recipe.text if report.recipe else ""
    yield "modules", ", ".join(f"{n:,} {k}" for k, n in Counter(m.kind for m in modules).items())
    if scaled := [module for module in modules if module.kind != "dense"]:
        yield "rank", value_range(m.rank for m in scaled)
        yield "alpha", value_range(m.alpha for m in scaled)
        sources = some(dict.fromkeys(m.scale_source for m in scaled), 2)
        scales = value_range(m.scale for m in scaled)
        yield "scale", f"{scales}, from {sources}" if scales else f"unknown: {sources}"
    yield "also holds", f"{counted(len(extra), 'tensor')}: {some(extra)}" if extra else ""
    types = [f"{count:,} {name}" for name, count in report.dtypes.items()]
    is_sum = sum(report.dtypes.values()) == report.parameters  # packed words hold several each
    total = f"{report.parameters:,}{': ' if is_sum else ', stored as '}"
    yield "parameters", total + ", ".join(types) if types[1:] or not is_sum else types[0]
    yield "quantised", report.quantisation or ""
    yield "blocks", str(report.blocks or "")
    tensors = counted(sum(shard.tensor_count for shard in report.shards), "tensor")
    shards = [f"{shard.name} ({size_text(shard.size_bytes)})" for shard in report.shards]
    yield "files", f"{tensors} in {some(shards, 8)}"


def _metadata(report: "lorafold.InspectReport") -> Iterator[tuple[str, str]]:
    from lorafold.publishing.provenance import KEY  # the recipe has a line of its own

    entries = [f"{key}: {value}" for key, value in sorted(report.metadata.items()) if key != KEY]
    entries = [" ".join(entry.split()) for entry in entries]  # diffusers indents its JSON
    lines = [entry if len(entry) <= 64 else f"{entry[:61]}..." for entry in entries]
    if len(lines) > _METADATA_LINES:
        lines[_METADATA_LINES:] = [f"and {len(lines) - _METADATA_LINES} more, which --json has"]
    return (("" if index else "metadata", line) for index, line in enumerate(lines))


def _roles(report: "lorafold.InspectReport") -> Iterator[str]:
    """Returns a table with a heading for each stack of blocks, and a row for each role in it."""
    from lorafold.architectures.core.blocks import stack_of

    stacks: dict[str, dict[str, list[int]]] = {}
    for index, module in enumerate(report.modules):
        roles = stacks.setdefault(stack_of(module.block or "outside the blocks"), {})
        roles.setdefault(module.role, []).append(index)
    header = ["layer", "modules", "shape", "rank", "scale"]
    header += ["norm", "eff. rank"] * bool(report.rank_costs)
    rows: list[list[object]] = []
    for stack, roles in stacks.items():
        rows.append([stack])
        for role, indexes in roles.items():
            group = [report.modules[index] for index in indexes]
            shapes = {module.shape for module in group}
            ranks = [m.effective_rank for m in group if m.effective_rank is not None]
            row = [
                f"  {role}",
                len(group),
                "mixed" if len(shapes) > 1 else "x".join(str(n or "?") for n in group[0].shape),
                value_range(m.rank for m in group) or None,
                value_range(m.scale for m in group) or None,
                math.hypot(*(m.norm or 0 for m in group)),
                f"{fmean(ranks):.1f}" if ranks else None,
            ]
            rows.append(row[: len(header)])
    return table(header, rows)
