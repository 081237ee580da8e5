"""Declares the command `lorafold convert`, and turns its report into text."""

import json
import shlex
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Annotated, Any

import lorafold
from lorafold.cli import adjusting, evaluation, written
from lorafold.cli import options as o
from lorafold.cli.running import run_command
from lorafold.errors import UsageError
from lorafold.wording import some


@o.with_options(
    f"output each to for_ base {o.SIZES} tables {o.SCHEDULE} only skip {evaluation.OPTIONS} "
    f"{o.HINTS} dtype seed device workers plot dry_run force",
    common="output to for_ each dry_run force",
    to=o.to("It is required, unless --for is given."),
    for_=o.option(
        "--for",
        "RUNTIME",
        "Write a PEFT adapter that this server loads, and show the command that serves it. The "
        "one choice is vllm.",
        words="vllm",
    ),
    rank=o.rank("Default: no limit."),
    tables=adjusting.TABLES,
    dtype=o.dtype("that of the adapter, or float32 where it would round twice"),
    evaluate=o.evaluate("whether the result answers like the original adapter"),
)
def command(adapter: Annotated[str, adjusting.ADAPTER], **options: Any) -> None:
    """Convert an adapter to another program's format.

    Examples:
      # Convert an adapter for diffusers
      lorafold convert style.safetensors -o new.safetensors --to diffusers
      # Turn a LoKr into a plain LoRA of rank 32
      lorafold convert lokr.safetensors -o new.safetensors --to kohya --rank 32
      # Convert for ComfyUI, and bake in a strength of 0.7
      lorafold convert style.safetensors:0.7 -o weaker.safetensors --to comfy
      # Write an adapter that vLLM can serve
      lorafold convert my-adapter -o served --to peft --for vllm
      # Convert every adapter in a folder
      lorafold convert loras --each -o comfy-loras --to comfy
    """
    if options["to"] is None and options["for_"]:
        options["to"] = "peft"
    if options["to"] is None:
        raise UsageError(
            f"name the format to write with --to, which is one of {', '.join(o.dialect_names())}"
        )
    own_lines = partial(_lines, strength=adjusting.strength_facts(adapter, dict(options)))
    run_command(lorafold.convert, adapter, options=options, lines=own_lines, figure="written")


def _lines(report: "lorafold.ConvertReport", strength: Iterable[str]) -> Iterator[str]:
    verb = "Would convert" if report.dry_run else "Converted"
    yield from written.lines(
        report,
        f"{verb} {written.amount(report)} to {report.to} format",
        adapter=f"{report.adapter} ({report.dialect} format)",
        strength=strength,
        skipped=some(report.skipped),
        saved_weights=adjusting.table_facts(report.tables),
        size=written.size_change(report.size_before_bytes, report.size_bytes),
    )
    yield from _serving_lines(report)


def _serving_lines(report: "lorafold.ConvertReport") -> Iterator[str]:
    """Yields the command that serves the result, broken so that it can be pasted into a shell."""
    if not (serving := report.serving):
        return
    yield ""
    if serving.is_supported is False:
        yield (
            f"vLLM {serving.runtime_version} has no LoRA for {serving.architecture}. To serve this "
            "adapter, merge it into its base with lorafold merge."
        )
        return
    yield f"To serve it with vLLM (checked against the source of {serving.runtime_version}):"
    path = report.output or "OUT"
    module, is_stacked = f"adapter={path}", "--enable-mixed-moe-lora-format" in serving.arguments
    if is_stacked or "," in path:  # vLLM reads a value with a comma as JSON
        module = json.dumps({"name": "adapter", "path": path, "is_3d_lora_weight": is_stacked})
    yield f"  vllm serve {shlex.quote(serving.base or 'BASE')} \\"
    yield f"    {' '.join(serving.arguments)} \\"
    yield f"    --lora-modules {shlex.quote(module)}"
