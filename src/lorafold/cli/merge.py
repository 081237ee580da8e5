"""Declares the command `lorafold merge`, and turns its report into text."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import lorafold
from lorafold.cli import options as o
from lorafold.cli.running import run_command
from lorafold.cli.terminal import facts, labelled, table, value_range, whereabouts
from lorafold.wording import counted, size_text, some

_KEY = (
    ("depth", "the module's place, from 0 at the start of the model to 1 at its end"),
    ("scale", "the adapter's own multiplier, which is usually alpha / rank"),
    ("strength", "your multiplier; the update is added scale × strength times"),
)


@o.with_options(
    f"output {o.SCHEDULE} only skip allow_unmatched {o.HINTS} dtype quantize like "
    f"{o.TEXTS} rounding seed "
    "max_shard_size device workers stream resume ray plot dry_run force",
    common="output dtype quantize dry_run force",
    output=o.output(
        "Where to write the model: a folder, or a .safetensors, .pth, .pt, .bin, .ckpt or .gguf "
        "file."
    ),
    dtype=o.dtype("each tensor keeps its own"),
    quantize=o.option(
        "--quantize",
        "TYPE",
        "Quantise the result to fp8, int8 or int4, or a GGUF base to Q8_0, Q6_K, Q5_K_M, Q4_K_M or "
        "Q4_0. By default a quantised base keeps its format, except that bitsandbytes becomes "
        "16-bit and changed K-quants become Q8_0; --quantize same keeps those too.",
        words="same fp8 int4 int8 Q8_0 Q6_K Q5_K_M Q4_K_M Q4_0",
    ),
    like=o.option(
        "--like",
        "MODEL",
        "Quantise the result in the format of this quantised copy of the base. To write GGUF from "
        "a safetensors base, name a GGUF file of that base here.",
    ),
    rounding=o.option(
        "--rounding",
        "MODE",
        "How to round to the output's type: nearest, or stochastic, which keeps a small update on "
        "average but adds noise. Default: nearest.",
        words="nearest stochastic",
    ),
    max_shard_size=o.option(
        "--max-shard-size",
        "SIZE",
        "Split the model into files of at most this size, such as 5GB. Default: as the base is.",
    ),
    calibrate=o.calibrate("Round a quantised result so that it keeps more of the fine-tune."),
    evaluate=o.evaluate("how far rounding moves its answers (as KL divergence)"),
    stream=o.switch("--stream", "Read a base on the Hub piece by piece, and keep no copy of it."),
    plot=o.option("--plot", "FILE", "Draw each block's strength, as a .png, .svg or .pdf."),
)
def command(
    base: Annotated[str, o.argument("BASE", f"The model to merge into: {o.SOURCE}.")],
    adapters: Annotated[
        list[str] | None,
        o.argument(
            "ADAPTER[:STRENGTH]...",
            "The adapters, which are applied in order. ADAPTER:0.7 applies one at strength 0.7.",
        ),
    ] = None,
    **options: Any,
) -> None:
    """Merge adapters into a base model.

    Examples:
      # Merge an adapter into a model from the Hub, and write a folder
      lorafold merge HuggingFaceTB/SmolLM2-135M my-adapter -o merged
      # Leave out the base when the adapter's config names it
      lorafold merge my-adapter -o merged
      # Add one adapter at 0.8, subtract another, and save in float16
      lorafold merge base code:0.8 maths:-0.3 -o merged --dtype float16
      # Write a file for Ollama or llama.cpp, given a GGUF file of the base
      lorafold merge base my-adapter -o tuned.gguf --like model-Q8_0.gguf
    """
    run_command(lorafold.merge, base, adapters or (), options=options, lines=lines, figure="merge")


def lines(report: "lorafold.MergeReport") -> Iterator[str]:
    """Yields the report of a merge as text. A dry run also gets a table of its modules."""
    deed = "Would merge" if report.dry_run else "Merged"
    deed += f" {counted(len(report.modules), 'module')} into the base"
    if not report.adapters:
        deed = f"{'Would write' if report.dry_run else 'Wrote'} the base, with no adapter"
    yield f"{deed}."
    yield whereabouts(report.output, report.size_bytes, report.dry_run)
    yield from facts(report, _facts(report))
    if report.dry_run and report.modules:
        header = ("module", "depth", "rank", "alpha", "scale", "strength")
        rows = ((m.name, m.depth, m.rank, m.alpha, m.scale, m.strength) for m in report.modules)
        yield from ("", *table(header, rows), "", *labelled(_KEY))


def _facts(report: "lorafold.MergeReport") -> Iterator[tuple[str, str]]:
    yield "base", report.base + (f" ({report.quantisation})" if report.quantisation else "")
    if sent := report.streamed:
        retries = f", {sent.retries:,} of them repeated" if sent.retries else ""
        amount = f"{size_text(sent.size_bytes)} in {counted(sent.requests, 'request')}{retries}"
        yield "streamed", amount if sent.requests else "nothing, since the cache has the base"
    if report.output_quantisation != report.quantisation:
        yield "written as", report.output_quantisation or "floats, with no quantisation"
    for index, adapter in enumerate(report.adapters):
        modules = [module for module in report.modules if module.adapter == index]
        kinds = Counter(module.kind for module in modules).items()
        yield "adapter", f"{adapter.source} ({adapter.dialect} format)"
        yield "  modules", ", ".join(f"{count:,} {kind}" for kind, count in kinds)
        if scaled := [module for module in modules if module.rank is not None] or modules:
            terms = (
                ("alpha", value_range(m.alpha for m in scaled)),
                ("rank", value_range(m.rank for m in scaled)),
            )
            detail = ", ".join(f"{name} {value}" for name, value in terms if value)
            sources = some(dict.fromkeys(module.scale_source for module in scaled))
            scale = value_range(module.scale for module in scaled) + (detail and f" ({detail})")
            yield "  scale", f"{scale}, from {sources}"
            yield "  strength", value_range(module.strength for module in modules)
    for name, points in (("strength", report.strength_curve), ("alpha", report.alpha_curve or ())):
        course = ", ".join(f"{value:g} at {depth:g}" for depth, value in points)
        yield "curve", f"{name} by depth: {course}" if points[1:] else ""
    for label, names in (("replaced", report.replaced), ("added", report.added)):
        yield label, f"{counted(len(names), 'tensor')}: {some(names)}" if names else ""
    yield "skipped", some(report.skipped)
    if report.unmatched:
        yield "unmatched", f"not in the base, so not merged: {', '.join(report.unmatched)}"
    yield "config", f"changed {', '.join(report.config_changes)}" if report.config_changes else ""
    if report.adapter_files:
        yield "copied", f"{some(report.adapter_files, 8)}, from the adapter"
    yield "not copied", some(report.left_out, 8)
    if loss := report.rounding:
        fate = "would survive plain rounding" if report.dry_run else "survived"
        yield "rounding", f"{loss.kept:.1%} of the update {fate}"
        yield "  error", f"{loss.error:.1%} of the update (by Frobenius norm)"
        sample = f"{loss.sampled:,} measured"
        yield "  unmoved", f"{loss.unchanged:.0%} of the values round back to the base's ({sample})"
    yield from _text_facts(report)


def _text_facts(report: "lorafold.MergeReport") -> Iterator[tuple[str, str]]:
    if fit := report.calibration:
        texts = ", ".join(f"{own.source} ({counted(own.tokens, 'token')})" for own in fit.sources)
        held_back = f"{fit.held_back_tokens:,} were held back to check the fit"
        yield "calibration", f"{texts}, of which {held_back}"
        yield "  fitted", f"{counted(len(fit.fitted), 'weight')}, rounded to suit that text"
        for label, names in (("  no better", fit.no_better), ("  not fitted", fit.not_fitted)):
            yield label, f"plain rounding stays in {some(names)}" if names else ""
    if report.kl is not None:
        plain = f"; plain rounding has {report.plain_kl:.3g}" if fit else ""
        yield "KL", f"{report.kl:.3g} nats a token from the unrounded merge (0 is exact){plain}"
