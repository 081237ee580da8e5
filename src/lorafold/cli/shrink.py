"""Declares the command `lorafold shrink`, and turns its report into text."""

from collections.abc import Iterator
from dataclasses import astuple
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import lorafold
from lorafold.cli import options as o
from lorafold.cli.running import run_command
from lorafold.cli.terminal import facts, table, whereabouts
from lorafold.wording import counted, size_text, some

if TYPE_CHECKING:
    from lorafold.shrinking.healing.healer import Healing

_WIDTHS = ("hidden size", "MLP size", "attention heads", "key-value heads", "head size")


@o.with_options(
    f"output hidden mlp heads method no_refit heal heal_by {o.TEXTS} config dtype device workers "
    "dry_run force",
    common="output hidden mlp heads calibrate evaluate dry_run force",
    output=o.output("Where to write the model: a folder, or a file such as NAME.safetensors."),
    hidden=o.option("--hidden", "N", "The new hidden size.", int),
    mlp=o.option("--mlp", "N", "The new width of each MLP (its intermediate size).", int),
    heads=o.option("--heads", "N", "The new number of attention heads.", int),
    method=o.option(
        "--method",
        "NAME",
        "What to keep: slice keeps the first channels, and needs no text; activation keeps the "
        "most active ones; rotate keeps the main directions, and refits each layer. Default: the "
        "best that the model and the text allow.",
        words="slice activation rotate",
    ),
    no_refit=o.switch("--no-refit", "With rotate, leave out the refit of each layer."),
    heal=o.option(
        "--heal",
        "STEPS",
        "After the cut, train the result to answer like the original, for up to this many steps. "
        "With auto, it stops when that no longer helps. Default: no training.",
        words="auto",
    ),
    heal_by=o.option(
        "--heal-by",
        "FORM",
        "What --heal trains at a time: model, or block to save memory. Default: auto, which takes "
        "the whole model if it fits.",
        words="auto model block",
    ),
    dtype=o.dtype("each tensor keeps its own"),
    calibrate=o.calibrate("Choose what to keep by running the model, which loses far less."),
    evaluate=o.evaluate("its perplexity before and after"),
    config=o.option("--config", "FILE", "The model's config.json. Default: the one beside it."),
)
def command(
    model: Annotated[str, o.argument("MODEL", f"The model to shrink: {o.SOURCE}.")], **options: Any
) -> None:
    """Make a whole model smaller by narrowing its layers.

    Examples:
      # Cut a model to a hidden size of 1024, as a start for further training
      lorafold shrink pixart-sigma -o small --hidden 1024 --dtype float16
      # Narrow the MLPs, and keep what matters most on a sample of text
      lorafold shrink my-llama -o small --mlp 1152 --calibrate sample.txt
      # Narrow the MLPs, and then train the result toward the original
      lorafold shrink my-llama -o healed --mlp 1152 --heal auto

    Give at least one of --hidden, --mlp and --heads. The result loads in plain transformers or
    diffusers.
    """
    options["refit"] = not options.pop("no_refit")
    own_lines = partial(_lines, heal=options["heal"])
    run_command(lorafold.shrink, model, options=options, lines=own_lines)


def _lines(report: "lorafold.ShrinkReport", heal: str | None) -> Iterator[str]:
    verb = "Would shrink" if report.dry_run else "Shrank"
    deed = (
        f"{verb} the model to {report.parameters / report.parameters_before:.1%} of its parameters"
    )
    if heal and report.dry_run:
        deed += ", and heal it"
    elif report.healing and report.healing.steps:
        deed += ", and healed it"
    yield f"{deed}."
    yield whereabouts(report.output, report.size_bytes, report.dry_run)
    texts = (f"{text.source} ({counted(text.tokens, 'token')})" for text in report.calibration)
    yield from facts(
        report,
        [
            ("model", f"{report.model} ({report.architecture})"),
            ("method", report.method + ", then a refit of each layer" * report.refit),
            ("calibration", ", ".join(texts)),
            ("healing", _healing(report.healing) if report.healing else _planned_healing(heal)),
            ("new config", report.config_file or ""),
            ("not copied", some(report.left_out, 8)),
        ],
    )
    rows: list[tuple[object, ...]] = [
        *zip(_WIDTHS, astuple(report.widths_before), astuple(report.widths), strict=True),
        ("parameters", f"{report.parameters_before:,}", f"{report.parameters:,}"),
        ("size", size_text(report.size_before_bytes), size_text(report.size_bytes)),
    ]
    if report.perplexity is not None:
        both = f"{report.perplexity_before:,.2f}", f"{report.perplexity:,.2f}"
        rows.append(("perplexity (lower is better)", *both))
    yield from ("", *table(("", "before", "after"), rows))


def _planned_healing(heal: str | None) -> str:
    """Returns what `--heal` would do, for a dry run that has trained nothing."""
    if not heal:
        return ""
    length = (
        "for as long as that helps" if heal == "auto" else f"for up to {counted(int(heal), 'step')}"
    )
    return f"would train the result to answer like the original, {length}"


def _healing(healing: "Healing") -> str:
    if not healing.steps:
        return "training gained nothing on held-back text, so the result is the model as it was cut"
    steps = counted(healing.steps, "step")
    trained = (
        f"the whole model for {steps}" if healing.by == "model" else f"each block for up to {steps}"
    )
    return (
        f"trained {trained}; on held-back text, its gap from the original went from "
        f"{healing.loss_before:.3g} to {healing.loss:.3g} (0 is no gap)"
    )
