"""lorafold merge"""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated

import lorafold
from lorafold.cli import options as o
from lorafold.cli import plots
from lorafold.cli.terminal import facts, progress_bar, show, span, table
from lorafold.wording import counted, size_text, some


def command(
    base: Annotated[str, o.argument("BASE", "A file, a folder or a Hub reference.")],
    adapters: Annotated[
        list[str] | None, o.argument("ADAPTER[:STRENGTH]...", "Likewise; applied in order.")
    ] = None,
    output: o.Output = None,
    strength: o.Strength = "1",
    alpha: o.Alpha = None,
    depth_by: o.DepthBy = "block",
    block_weights: o.BlockWeights = None,
    only: o.Only = None,
    skip: o.Skip = None,
    allow_unmatched: o.AllowUnmatched = False,
    config: o.Config = None,
    fused_parts: o.FusedParts = None,
    initial: o.Initial = None,
    fan_in_fan_out: o.FanInFanOut = None,
    dtype: o.DType = None,
    rounding: o.Rounding = "nearest",
    seed: o.Seed = 0,
    max_shard_size: o.MaxShardSize = None,
    device: o.Device = "auto",
    workers: o.Workers = None,
    resume: o.Resume = False,
    ray: o.Ray = None,
    plot: o.Plot = None,
    dry_run: o.DryRun = False,
    force: o.Force = False,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Fold adapters into a base model.

    An adapter alone is enough when its config names its base.

    \b
    Examples:
      lorafold merge HuggingFaceTB/SmolLM2-135M my-adapter -o merged
      lorafold merge base style:0.8 noise:-0.3 -o merged --dtype float16
    """
    o.require_output(output, dry_run)
    plots.check(plot)
    with progress_bar(quiet, resume) as progress:
        report = lorafold.merge(
            base,
            adapters or (),
            output,
            strength=strength,
            alpha=alpha,
            depth_by=depth_by,
            block_weights=block_weights,
            only=only,
            skip=skip,
            allow_unmatched=allow_unmatched,
            config=config,
            fused_parts=fused_parts,
            initial=initial,
            fan_in_fan_out=fan_in_fan_out,
            dtype=dtype,
            rounding=rounding,
            seed=seed,
            max_shard_size=max_shard_size,
            device=device,
            workers=workers,
            resume=resume,
            ray=ray,
            dry_run=dry_run,
            force=force,
            progress=progress,
        )
    show(report, as_json, lines)
    plots.draw("merge", report, plot)


def lines(report: "lorafold.MergeReport") -> Iterator[str]:
    if report.dry_run and report.modules:
        header = ("module", "depth", "rank", "alpha", "scale", "strength")
        yield from table(
            header,
            ((m.name, m.depth, m.rank, m.alpha, m.scale, m.strength) for m in report.modules),
        )
        yield ""
    verb = "Would merge" if report.dry_run else "Merged"
    place = f"into {report.output}" if report.output else "in all"
    modules = counted(len(report.modules), "module")
    yield f"{verb} {modules} {place} ({size_text(report.size_bytes)})"
    yield from facts(_facts(report))


def _facts(report: "lorafold.MergeReport") -> Iterator[tuple[str, str]]:
    yield "base", report.base + (f" ({report.quantisation})" if report.quantisation else "")
    for index, adapter in enumerate(report.adapters):
        modules = [module for module in report.modules if module.adapter == index]
        kinds = ", ".join(f"{n:,} {kind}" for kind, n in Counter(m.kind for m in modules).items())
        yield "adapter", f"{adapter.source} ({adapter.dialect}{kinds and ': '}{kinds})"
        if scaled := [module for module in modules if module.rank is not None] or modules:
            terms = (
                ("alpha", span(m.alpha for m in scaled)),
                ("rank", span(m.rank for m in scaled)),
            )
            detail = ", ".join(f"{name} {value}" for name, value in terms if value)
            sources = some(dict.fromkeys(module.scale_source for module in scaled))
            scale = span(module.scale for module in scaled) + (detail and f" ({detail})")
            yield "  scale", f"{scale}, from {sources}"
            yield "  strength", span(module.strength for module in modules)
    for label, names in (("replaced", report.replaced), ("added", report.added)):
        yield label, f"{counted(len(names), 'tensor')}: {some(names)}" if names else ""
    yield "skipped", some(report.skipped)
    yield "unmatched", ", ".join(report.unmatched)
    yield "config", ", ".join(f"set {key}" for key in report.config_changes).replace(", set", ",")
    yield "tokenizer", "the adapter's" if report.adapter_files else ""
    yield "left out", some(report.left_out, 8)
    if loss := report.rounding:
        yield (
            "rounding",
            f"{loss.kept:.1%} of the update survived, with {loss.error:.1%} error; "
            f"{loss.unchanged:.0%} of adapted weights unchanged ({loss.sampled:,} measured)",
        )
