"""lorafold resize"""

from collections.abc import Iterator
from typing import Annotated

import lorafold
from lorafold.cli import options as o
from lorafold.cli import plots
from lorafold.cli.terminal import facts, percent, progress_bar, show, span, table
from lorafold.wording import counted, size_text, some

_WORST = 5


def command(
    adapter: Annotated[str, o.argument("ADAPTER", "A file, a folder or a Hub reference.")],
    output: o.Output = None,
    rank: o.Rank = None,
    conv_rank: o.ConvRank = None,
    max_size: o.MaxSize = None,
    max_error: o.MaxError = None,
    rule: o.Rule = None,
    pad: o.Pad = False,
    method: Annotated[
        str, o.option("--method", "NAME", "svd (default, optimal), or random: gaussian, sparse.")
    ] = "svd",
    density: Annotated[
        float, o.option("--density", "SHARE", "Of a sparse projection. Default 0.1.")
    ] = 0.1,
    seed: o.Seed = 0,
    base: Annotated[
        str | None,
        o.option("--base", "BASE", "The base model, for calibration, DoRA and the like."),
    ] = None,
    calibrate: o.Calibrate = None,
    evaluate: Annotated[
        str | None,
        o.option("--evaluate", "TEXT", "Report the KL to the unreduced adapter on this."),
    ] = None,
    windows: o.Windows = 32,
    window_tokens: o.WindowTokens = 256,
    tokenizer: o.Tokenizer = None,
    config: o.Config = None,
    fused_parts: o.FusedParts = None,
    initial: o.Initial = None,
    fan_in_fan_out: o.FanInFanOut = None,
    dtype: o.DType = None,
    device: o.Device = "auto",
    workers: o.Workers = None,
    plot: o.Plot = None,
    dry_run: o.DryRun = False,
    force: o.Force = False,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Lower an adapter's ranks, and report the error.

    \b
    Examples:
      lorafold resize style.safetensors -o small.safetensors --max-size 20MB
      lorafold resize my-adapter --rank 8 --dry-run
    """
    o.require_output(output, dry_run)
    plots.check(plot)
    with progress_bar(quiet) as progress:
        report = lorafold.resize(
            adapter,
            output,
            rank=rank,
            conv_rank=conv_rank,
            max_size=max_size,
            max_error=max_error,
            rule=rule,
            pad=pad,
            method=method,
            density=density,
            seed=seed,
            base=base,
            calibrate=calibrate,
            evaluate=evaluate,
            windows=windows,
            window_tokens=window_tokens,
            tokenizer=tokenizer,
            config=config,
            fused_parts=fused_parts,
            initial=initial,
            fan_in_fan_out=fan_in_fan_out,
            dtype=dtype,
            device=device,
            workers=workers,
            dry_run=dry_run,
            force=force,
            progress=progress,
        )
    show(report, as_json, lines)
    plots.draw("resize", report, plot)


def lines(report: "lorafold.ResizeReport", every_module: bool = False) -> Iterator[str]:
    modules, is_random = report.modules, report.method != "svd"
    every_module = every_module or report.dry_run or len(modules) <= 2 * _WORST
    shown = modules if every_module else sorted(modules, key=lambda m: -m.error)[:_WORST]
    title = "module" if every_module else f"the {_WORST} largest errors (--json has all)"
    header = (title, "rank", "error", "SVD's")[: 3 + is_random]
    rows = (
        (m.name, f"{m.rank_before} > {m.rank}", percent(m.error), percent(m.svd_error))
        for m in shown
    )
    yield from table(header, (row[: len(header)] for row in rows))
    yield ""
    verb = "Would resize" if report.dry_run else "Resized"
    yield f"{verb} {counted(len(modules), 'module')}" + (
        f" into {report.output}" if report.output else ""
    )
    yield from facts(_facts(report))


def _facts(report: "lorafold.ResizeReport") -> Iterator[tuple[str, str]]:
    modules, carried = report.modules, report.carried
    yield "adapter", f"{report.adapter} ({report.dialect})"
    yield "rank", f"{span(m.rank for m in modules)}, from {span(m.rank_before for m in modules)}"
    yield "size", f"{size_text(report.size_bytes)}, from {size_text(report.size_before_bytes)}"
    best = f" by {report.method} projection; the SVD has {percent(report.svd_error)}"
    yield "error", f"{percent(report.error)} of the update{best * (report.method != 'svd')}"
    if report.kl is not None:
        plain = f"; the plain SVD has {report.svd_kl:.3g}" if report.svd_kl != report.kl else ""
        yield "KL", f"{report.kl:.3g} nats a token, from the unreduced adapter{plain}"
    yield "carried", f"{counted(len(carried), 'tensor')}: {some(carried)}" if carried else ""
    yield "left out", some(report.left_out, 8)
