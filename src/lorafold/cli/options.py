"""Declares the options that commands share, under the names of the library's arguments.

None has a default here: an option that is not given is not passed on, so the library's holds.
"""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

_Command = TypeVar("_Command", bound=Callable[..., None])


def dialect_names() -> list[str]:
    """Returns the values of `--to`. It imports the dialects, which start-up does without."""
    from lorafold.dialects.writing import OUTPUT_DIALECTS

    return list(OUTPUT_DIALECTS)


def argument(metavar: str, text: str) -> Any:
    """Returns the declaration of a positional argument, with `text` as its help."""
    return typer.Argument(metavar=metavar, help=text, hidden=True)


def option(
    flags: str, metavar: str, text: str, kind: Any = str, words: str | Callable[[], list[str]] = ""
) -> Any:
    """Returns the annotation that declares an option of type `kind`, with `text` as its help.

    `flags` and `words` are separated by spaces. `words` are the values that the shell offers, or a
    function that lists them when they are needed. Without them, the shell offers paths.
    """

    def complete(incomplete: str) -> list[str]:
        offered = words.split() if isinstance(words, str) else words()
        return [word for word in offered if word.startswith(incomplete)]

    settings = typer.Option(
        *flags.split(),
        metavar=metavar or None,
        help=text,
        show_default=False,
        autocompletion=complete if words else None,
    )
    return Annotated[kind | None, settings]


def switch(flags: str, text: str) -> Any:
    """Returns the annotation that declares an option which takes no value."""
    return option(flags, "", text, bool)


def with_options(names: str, *, common: str, **own: Any) -> Callable[[_Command], _Command]:
    """Returns a decorator that gives a command the named options, and `--json` and `--quiet`.

    `names` are separated by spaces, and the command gets their values as `**options`. The help
    lists those in `common` first, and the others under their `HEADINGS`. `own` declares those that
    are not shared, or that mean something else in this command.
    """

    def decorate(command: _Command) -> _Command:
        *arguments, rest = inspect.signature(command).parameters.values()
        options = [
            rest.replace(name=name, kind=rest.KEYWORD_ONLY, default=None, annotation=described)
            for name in f"{names} json quiet".split()
            for described in [own.get(name) or _OPTIONS[name]]
        ]
        vars(command)["__signature__"] = inspect.Signature([*arguments, *options])
        vars(command)["common"] = common
        return command

    return decorate


SCHEDULE = "strength alpha depth_by block_weights"
SIZES = "rank conv_rank max_size max_error rule pad"
HINTS = "config fused_parts initial fan_in_fan_out qkv_order"
TEXTS = "calibrate evaluate windows window_tokens tokenizer"
SOURCE = "a file, a folder, or a Hub name such as org/name"
FORMATS = "{formats}"  # in an option's help, it stands for the values of --to

HEADINGS = {
    "Size": f"{SIZES} tables",
    "Method": "method density no_refit heal heal_by",
    "Strength": SCHEDULE,
    "Choosing modules": "only skip allow_unmatched",
    "Output": "to for_ dtype quantize like rounding max_shard_size",
    "Running the model on text (needs the calibrate extra)": TEXTS,
    "Facts that the files may lack (an error says when one is needed)": f"base {HINTS}",
    "Speed and large models": "device workers stream resume ray",
    "Other options": "each seed plot json quiet help",
}


def output(text: str) -> Any:
    """Returns the declaration of `-o`, whose help `text` says what the command can write."""
    return option("--output -o", "OUT", text)


def evaluate(text: str) -> Any:
    """Returns the declaration of `--evaluate`, where `text` says what the command reports."""
    return option("--evaluate", "TEXT", f"Run the model on this text file, and report {text}.")


def calibrate(text: str) -> Any:
    """Returns the declaration of `--calibrate`, where `text` says what the command fits."""
    sample = "a text or JSON Lines file like the model's real use"
    return option("--calibrate", "TEXT", f"{text} TEXT is {sample}. May repeat.", list[str])


def to(default: str) -> Any:
    """Returns the declaration of `--to`, where `default` is a sentence on leaving it out."""
    text = f"The format to write: {FORMATS}. {default}"
    return option("--to", "DIALECT", text, words=dialect_names)


def rank(default: str) -> Any:
    """Returns the declaration of `--rank`, where `default` is a sentence on leaving it out."""
    return option("--rank", "N", f"The highest rank that any module may have. {default}", int)


def dtype(default: str) -> Any:
    """Returns the declaration of `--dtype`, where `default` says which types hold without it."""
    text = f"The type to write: float32, bfloat16, float16 or float64. Default: {default}."
    return option("--dtype", "TYPE", text, words="float32 bfloat16 float16 float64")


_OPTIONS = {
    "output": output(
        "Where to write the adapter: a folder, or a file such as NAME.safetensors. A PEFT adapter "
        "needs a folder."
    ),
    "base": option(
        "--base",
        "BASE",
        "The model that the adapter was trained on, for jobs that read it, such as --evaluate or "
        "DoRA. Default: the one that the adapter's config names.",
    ),
    "strength": option(
        "--strength",
        "CURVE",
        "Multiply every adapter's strength by a number such as 0.8, or by a curve over the model's "
        "depth: 1..0.5 falls from the first block to the last, and 0:1,0.5:2,1:0 joins "
        "depth:value points. Default: 1.",
    ),
    "alpha": option(
        "--alpha",
        "CURVE",
        "The alpha that the adapter was trained with, as a number or a curve. Default: the one in "
        "the adapter's files.",
    ),
    "depth_by": option(
        "--depth-by",
        "UNIT",
        "What a curve's depth counts: block for the model's blocks, or tensor for the adapted "
        "weights. Default: block.",
        words="block tensor",
    ),
    "block_weights": option(
        "--block-weights",
        "LIST",
        "One more multiplier for each block of the model, such as 1,1,0.5,0. Default: 1 for all.",
    ),
    "only": option(
        "--only",
        "REGEX",
        "Use only the modules whose names match. May repeat. Default: all.",
        list[str],
    ),
    "skip": option(
        "--skip", "REGEX", "Leave out the modules whose names match. May repeat.", list[str]
    ),
    "allow_unmatched": switch(
        "--allow-unmatched",
        "Go on when some of the adapter's tensors match nothing in the base. Without this, they "
        "are an error.",
    ),
    "config": option(
        "--config", "FILE", "The trainer's config. Default: the one beside the adapter."
    ),
    "fused_parts": option(
        "--fused-parts",
        "MASK",
        "Which parts of a fused QKV weight were trained: 1,0,1 means Q and V.",
    ),
    "initial": option(
        "--initial", "FILE", "The factors that PiSSA's training began from, as in init_pissa.pth."
    ),
    "fan_in_fan_out": switch(
        "--fan-in-fan-out/--no-fan-in-fan-out",
        "Whether the base stores its square weights as (in, out), as GPT-2 does. Default: as the "
        "files show.",
    ),
    "qkv_order": option(
        "--qkv-order",
        "ORDER",
        "How the base orders the rows of a fused QKV weight: stacked (Q, then K, then V) or "
        "interleaved (head by head). Default: as the files show.",
        words="stacked interleaved",
    ),
    "conv_rank": option(
        "--conv-rank", "N", "The highest rank of a convolution. Default: as --rank.", int
    ),
    "max_size": option(
        "--max-size",
        "SIZE",
        "Fit the file into this size, such as 20MB, with the ranks that give the least error.",
    ),
    "max_error": option(
        "--max-error",
        "SHARE",
        "Write the smallest file whose error is at most this; 0.05 means 5% of the update.",
        float,
    ),
    "rule": option(
        "--rule",
        "NAME=P",
        "Choose each module's rank by one of kohya's rules: sv_fro=0.95 keeps that share of its "
        "norm, sv_cumulative=0.9 that share of its singular values' sum, and sv_ratio=10 the "
        "singular values above a tenth of the largest.",
    ),
    "pad": switch(
        "--pad", "Fill all modules up to one rank with zeros, as vLLM and llama.cpp expect."
    ),
    "each": switch(
        "--each", "ADAPTER is a folder of many adapters. Do each, and mirror the folder in OUT."
    ),
    "windows": option(
        "--windows", "N", "How many pieces of text to calibrate on. Default: 32.", int
    ),
    "window_tokens": option(
        "--window-tokens", "N", "The length of each piece of text, in tokens. Default: 256.", int
    ),
    "tokenizer": option("--tokenizer", "FOLDER", "The tokenizer. Default: the model's own."),
    "seed": option("--seed", "N", "The seed of all random choices. Default: 0.", int),
    "device": option(
        "--device",
        "DEVICE",
        "Where to compute: auto, cpu, cuda, cuda:N or mps. Default: auto, which uses the CPU, but "
        "runs text on a CUDA GPU if there is one.",
        words="auto cpu cuda mps",
    ),
    "workers": option(
        "--workers", "N", "The number of threads. Default: one for each core, up to 8.", int
    ),
    "resume": switch(
        "--resume",
        "Keep the work of a run that is interrupted, and go on from it. Give this on the first "
        "run too.",
    ),
    "ray": option(
        "--ray",
        "WHERE",
        "Run on Ray: local starts it here, auto joins a running cluster, or give a cluster's "
        "address. Needs the ray extra.",
        words="local auto",
    ),
    "plot": option("--plot", "FILE", "Draw each module's error, as a .png, .svg or .pdf."),
    "dry_run": switch("--dry-run", "Report what would be done, and write no result."),
    "force": switch("--force", "Replace an earlier result at OUT."),
    "json": switch("--json", "Print the report as one JSON object, for scripts."),
    "quiet": switch("--quiet -q", "Show no progress bar."),
}
