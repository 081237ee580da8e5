"""lorafold combine"""

from collections.abc import Iterator
from typing import Annotated

import lorafold
from lorafold.cli import options as o
from lorafold.cli import written
from lorafold.cli.terminal import progress_bar, show
from lorafold.wording import some


def command(
    adapters: Annotated[list[str], o.argument("ADAPTER[:STRENGTH]...", "In any dialects.")],
    output: o.Output = None,
    method: Annotated[
        str, o.option("--method", "NAME", "sum (default, exact), ties or dare.")
    ] = "sum",
    density: Annotated[
        float | None, o.option("--density", "SHARE", "What ties and dare keep. Default 0.5.")
    ] = None,
    to: o.To = None,
    base: o.NamingBase = None,
    rank: o.Rank = None,
    conv_rank: o.ConvRank = None,
    max_size: o.MaxSize = None,
    max_error: o.MaxError = None,
    rule: o.Rule = None,
    pad: o.Pad = False,
    strength: o.Strength = "1",
    alpha: o.Alpha = None,
    depth_by: o.DepthBy = "block",
    block_weights: o.BlockWeights = None,
    only: o.Only = None,
    skip: o.Skip = None,
    config: o.Config = None,
    fused_parts: o.FusedParts = None,
    fan_in_fan_out: o.FanInFanOut = None,
    dtype: o.DType = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    workers: o.Workers = None,
    dry_run: o.DryRun = False,
    force: o.Force = False,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Make one adapter of several.

    \b
    Examples:
      lorafold combine style.safetensors:0.8 noise.safetensors:-0.3 -o both.safetensors
      lorafold combine code maths -o both --method ties --density 0.3 --rank 16
    """
    o.require_output(output, dry_run)
    with progress_bar(quiet) as progress:
        report = lorafold.combine(
            adapters,
            output,
            method=method,
            density=density,
            to=to,
            base=base,
            rank=rank,
            conv_rank=conv_rank,
            max_size=max_size,
            max_error=max_error,
            rule=rule,
            pad=pad,
            strength=strength,
            alpha=alpha,
            depth_by=depth_by,
            block_weights=block_weights,
            only=only,
            skip=skip,
            config=config,
            fused_parts=fused_parts,
            fan_in_fan_out=fan_in_fan_out,
            dtype=dtype,
            seed=seed,
            device=device,
            workers=workers,
            dry_run=dry_run,
            force=force,
            progress=progress,
        )
    show(report, as_json, _lines)


def _lines(report: "lorafold.CombineReport") -> Iterator[str]:
    before = [
        ("adapter", f"{a.source} ({a.dialect}) at strength {a.strength:g}") for a in report.adapters
    ]
    before.append(("method", report.method))
    after = [("skipped", some(report.skipped)), ("left out", some(report.left_out, 8))]
    return written.lines(report, ("Combined", "Would combine"), before, after)
