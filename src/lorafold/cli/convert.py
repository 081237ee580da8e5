"""lorafold convert"""

from collections.abc import Iterator
from typing import Annotated

import lorafold
from lorafold.cli import options as o
from lorafold.cli import written
from lorafold.cli.terminal import progress_bar, show
from lorafold.wording import size_text, some


def command(
    adapter: Annotated[str, o.argument("ADAPTER", "A file, a folder or a Hub reference.")],
    to: Annotated[str, o.option("--to", "DIALECT", "peft, diffusers, kohya, comfy, gguf or mlx.")],
    output: o.Output = None,
    base: o.NamingBase = None,
    rank: o.Rank = None,
    conv_rank: o.ConvRank = None,
    max_size: o.MaxSize = None,
    max_error: o.MaxError = None,
    rule: o.Rule = None,
    pad: o.Pad = False,
    alpha: o.Alpha = None,
    depth_by: o.DepthBy = "block",
    only: o.Only = None,
    skip: o.Skip = None,
    config: o.Config = None,
    fused_parts: o.FusedParts = None,
    initial: o.Initial = None,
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
    """Write an adapter in another dialect, with the same update.

    \b
    Examples:
      lorafold convert style.safetensors -o for-diffusers.safetensors --to diffusers
      lorafold convert lokr.safetensors -o plain.safetensors --to kohya --rank 32
    """
    o.require_output(output, dry_run)
    with progress_bar(quiet) as progress:
        report = lorafold.convert(
            adapter,
            output,
            to=to,
            base=base,
            rank=rank,
            conv_rank=conv_rank,
            max_size=max_size,
            max_error=max_error,
            rule=rule,
            pad=pad,
            alpha=alpha,
            depth_by=depth_by,
            only=only,
            skip=skip,
            config=config,
            fused_parts=fused_parts,
            initial=initial,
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


def _lines(report: "lorafold.ConvertReport") -> Iterator[str]:
    source = f"{report.adapter} ({report.dialect}, {size_text(report.size_before_bytes)})"
    after = [("skipped", some(report.skipped)), ("left out", some(report.left_out, 8))]
    return written.lines(report, ("Converted", "Would convert"), [("adapter", source)], after)
