"""lorafold shrink"""

from collections.abc import Iterator
from dataclasses import astuple
from typing import Annotated

import lorafold
from lorafold.cli import options as o
from lorafold.cli.terminal import facts, progress_bar, show, table
from lorafold.wording import counted, size_text, some

_WIDTHS = ("hidden", "MLP", "heads", "key-value heads", "head size")


def command(
    model: Annotated[
        str, o.argument("MODEL", "A folder, a pipeline, a Hub reference, or a file with --config.")
    ],
    output: o.Output = None,
    hidden: Annotated[int | None, o.option("--hidden", "N", "The residual stream's width.")] = None,
    mlp: Annotated[int | None, o.option("--mlp", "N", "The units of each MLP.")] = None,
    heads: Annotated[int | None, o.option("--heads", "N", "The attention heads.")] = None,
    method: Annotated[
        str | None,
        o.option("--method", "NAME", "slice, activation or rotate. Default: the best possible."),
    ] = None,
    calibrate: o.Calibrate = None,
    evaluate: Annotated[
        str | None, o.option("--evaluate", "TEXT", "Report perplexity on this, before and after.")
    ] = None,
    no_refit: Annotated[
        bool, o.option("--no-refit", None, "Rotate without the least-squares refit.")
    ] = False,
    windows: o.Windows = 32,
    window_tokens: o.WindowTokens = 256,
    config: Annotated[
        str | None, o.option("--config", "FILE", "The model's config, if it has none of its own.")
    ] = None,
    tokenizer: o.Tokenizer = None,
    dtype: o.DType = None,
    device: o.Device = "auto",
    workers: o.Workers = None,
    dry_run: o.DryRun = False,
    force: o.Force = False,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Narrow a model into a smaller one that stock libraries load.

    \b
    Examples:
      lorafold shrink pixart-sigma -o small --hidden 1024 --dtype float16
      lorafold shrink HuggingFaceTB/SmolLM2-135M -o small --mlp 1152 --calibrate sample.txt
    """
    o.require_output(output, dry_run)
    with progress_bar(quiet) as progress:
        report = lorafold.shrink(
            model,
            output,
            hidden=hidden,
            mlp=mlp,
            heads=heads,
            method=method,
            calibrate=calibrate,
            evaluate=evaluate,
            refit=not no_refit,
            windows=windows,
            window_tokens=window_tokens,
            config=config,
            tokenizer=tokenizer,
            dtype=dtype,
            device=device,
            workers=workers,
            dry_run=dry_run,
            force=force,
            progress=progress,
        )
    show(report, as_json, _lines)


def _lines(report: "lorafold.ShrinkReport") -> Iterator[str]:
    rows: list[tuple[object, ...]] = [
        *zip(_WIDTHS, astuple(report.widths_before), astuple(report.widths), strict=True),
        ("parameters", f"{report.parameters_before:,}", f"{report.parameters:,}"),
        ("size", size_text(report.size_before_bytes), size_text(report.size_bytes)),
    ]
    if report.perplexity is not None:
        rows.append(("perplexity", f"{report.perplexity_before:,.2f}", f"{report.perplexity:,.2f}"))
    yield from table(("", "before", "after"), rows)
    yield ""
    verb = "Would shrink" if report.dry_run else "Shrank"
    into = f" into {report.output}" if report.output else ""
    yield f"{verb} {report.model} ({report.architecture}){into}"
    texts = (f"{text.source} ({counted(text.tokens, 'token')})" for text in report.calibration)
    yield from facts(
        [
            ("method", report.method + ", refitted" * report.refit),
            ("calibration", ", ".join(texts)),
            ("config", report.config_file or ""),
            ("left out", some(report.left_out, 8)),
        ]
    )
