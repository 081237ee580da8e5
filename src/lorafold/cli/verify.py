"""lorafold verify"""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated

import typer

import lorafold
from lorafold.cli import options as o
from lorafold.cli.terminal import facts, progress_bar, show, table
from lorafold.wording import some

_SHOWN = 10


def command(
    merged: Annotated[str, o.argument("MERGED", "The checkpoint to check.")],
    base: Annotated[str, o.argument("BASE", "The model before the merge.")],
    adapters: Annotated[
        list[str] | None, o.argument("ADAPTER[:STRENGTH]...", "What it should hold.")
    ] = None,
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
    device: o.Device = "auto",
    workers: o.Workers = None,
    ray: o.Ray = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Tell whether a checkpoint holds an adapter. Exits with 0 only if so.

    \b
    Example:
      lorafold verify merged base my-adapter:0.8
    """
    with progress_bar(quiet) as progress:
        report = lorafold.verify(
            merged,
            base,
            adapters or (),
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
            device=device,
            workers=workers,
            ray=ray,
            progress=progress,
        )
    show(report, as_json, _lines)
    if not report.faithful:
        raise typer.Exit(1)


def _lines(report: "lorafold.VerifyReport") -> Iterator[str]:
    odd = [module for module in report.modules if module.status != "merged"]
    if odd:
        title = "module" if len(odd) <= _SHOWN else f"the first {_SHOWN} (--json has all)"
        rows = [(m.name, m.expected_strength, round(m.strength, 3), m.status) for m in odd[:_SHOWN]]
        yield from table((title, "expected", "found", "status"), rows)
        yield ""
    yield f"{report.merged}: {'a faithful merge' if report.faithful else report.verdict}"
    counts = Counter(module.status for module in report.modules)
    yield from facts(
        [
            ("modules", ", ".join(f"{count:,} {status}" for status, count in counts.items())),
            ("applied", f"{report.share:.3g} times the update" if report.modules else ""),
            ("not replaced", some(report.not_replaced)),
            ("changed", some(report.changed)),
            ("missing", some(report.missing)),
            ("unexpected", some(report.unexpected)),
        ]
    )
