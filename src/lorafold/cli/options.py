"""Declares the options that commands share, under the names of the library's arguments.

None has a default here: an option that is not given is not passed on, so the library's holds.
"""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand

from lorafold.cli.terminal import print_notice

_Command = TypeVar("_Command", bound=Callable[..., None])


class Command(TyperCommand):
    """A command whose help shows arguments as they are typed, without typer's braces and types."""

    @property
    def _arguments(self) -> list[Any]:
        return [entry for entry in self.params if entry.param_type_name == "argument"]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Warns of a repeated option, which a user may think gives each adapter its own value."""
        typed = [word.partition("=")[0] for word in args]
        for entry in self.params:
            if (
                not entry.multiple
                and sum(map(typed.count, entry.opts)) > 1
                and entry not in self._arguments
            ):
                print_notice(
                    "warning", f"{entry.opts[0]} is repeated, and only the last one counts"
                )
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Returns the words of the usage line, with the arguments before the options."""
        return [*(entry.metavar for entry in self._arguments), "[OPTIONS]"]

    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        """Writes the description, and then the list of arguments."""
        super().format_help_text(ctx, formatter)
        with formatter.section("Arguments"):
            formatter.write_dl([(entry.metavar, entry.help) for entry in self._arguments])

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Lists the options. The help of `--to` is made only now, since it needs the dialects."""
        entries: list[Any] = self.params
        for entry in entries:
            if entry.name == "to":
                *others, last = dialect_names()
                entry.help = f"{', '.join(others)} or {last}."
        super().format_options(ctx, formatter)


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


def with_options(names: str, **own: Any) -> Callable[[_Command], _Command]:
    """Returns a decorator that gives a command the named options, and `--json` and `--quiet`.

    `names` are separated by spaces, and the command gets their values as `**options`. `own`
    declares those that are not shared, or that mean something else in this command.
    """

    def decorate(command: _Command) -> _Command:
        *arguments, rest = inspect.signature(command).parameters.values()
        options = [
            rest.replace(name=name, kind=rest.KEYWORD_ONLY, default=None, annotation=described)
            for name in f"{names} json quiet".split()
            for described in [own.get(name) or _OPTIONS[name]]
        ]
        vars(command)["__signature__"] = inspect.Signature([*arguments, *options])
        return command

    return decorate


SCHEDULE = "strength alpha depth_by block_weights"
SIZES = "rank conv_rank max_size max_error rule pad"
HINTS = "config fused_parts initial fan_in_fan_out qkv_order"
TEXTS = "calibrate evaluate windows window_tokens tokenizer"
SOURCE = "A file, a folder or a Hub reference."

_OPTIONS = {
    "output": option(
        "--output -o", "OUT", "A folder, or a .safetensors, .pth, .pt, .bin, .ckpt or .gguf file."
    ),
    # `Command.format_options` fills in the help of --to.
    "to": option("--to", "DIALECT", "", words=dialect_names),
    "base": option("--base", "BASE", "The base model, where names or DoRA call for it."),
    "strength": option(
        "--strength",
        "CURVE",
        "Multiplies each adapter's own strength: 0.8, a line over depth (1..0.5), or depth:value "
        "points (0:1,0.5:2,1:0). Default 1.",
    ),
    "alpha": option("--alpha", "CURVE", "Supplies or overrides alpha."),
    "depth_by": option(
        "--depth-by", "UNIT", "What depth counts: block (default) or tensor.", words="block tensor"
    ),
    "block_weights": option("--block-weights", "LIST", "A multiplier for each block of the base."),
    "only": option("--only", "REGEX", "Use only the modules that match. May repeat.", list[str]),
    "skip": option("--skip", "REGEX", "Skip the modules that match. May repeat.", list[str]),
    "allow_unmatched": switch(
        "--allow-unmatched", "Go on without tensors that have no place in the base."
    ),
    "config": option("--config", "FILE", "The trainer's config, if it is not beside the adapter."),
    "fused_parts": option(
        "--fused-parts", "MASK", "The adapted parts of a fused weight: 1,0,1 is Q and V."
    ),
    "initial": option("--initial", "FILE", "PiSSA's initial factors, as in init_pissa.pth."),
    "fan_in_fan_out": switch(
        "--fan-in-fan-out/--no-fan-in-fan-out",
        "Whether square weights are stored (in, out), where the files do not show it.",
    ),
    "qkv_order": option(
        "--qkv-order",
        "ORDER",
        "How the base orders the rows of a fused QKV weight, where its files do not show it: "
        "stacked (Q, then K, then V) or interleaved (head by head).",
        words="stacked interleaved",
    ),
    "rank": option("--rank", "N", "The highest rank of any module.", int),
    "conv_rank": option("--conv-rank", "N", "Likewise for convolutions. Default: --rank.", int),
    "max_size": option("--max-size", "SIZE", "The least error within a file of, say, 20MB."),
    "max_error": option(
        "--max-error", "SHARE", "The smallest file within an error of, say, 0.05.", float
    ),
    "rule": option(
        "--rule", "NAME=P", "For each module: sv_fro=0.95, sv_ratio=10 or sv_cumulative=0.9."
    ),
    "pad": switch("--pad", "Write one rank and no patterns, for vLLM and llama.cpp."),
    "calibrate": option(
        "--calibrate", "TEXT", "Text or JSON Lines like the model's use. May repeat.", list[str]
    ),
    "evaluate": option(
        "--evaluate", "TEXT", "Run the model on this text, and report whether it answers the same."
    ),
    "each": switch("--each", "The source is a folder of adapters. An output mirrors its tree."),
    "windows": option("--windows", "N", "Windows of calibration text. Default 32.", int),
    "window_tokens": option("--window-tokens", "N", "Tokens in a window. Default 256.", int),
    "tokenizer": option("--tokenizer", "FOLDER", "The tokenizer, if the model has none."),
    "dtype": option(
        "--dtype",
        "TYPE",
        "float32, bfloat16, float16 or float64. Default: each tensor's own.",
        words="float32 bfloat16 float16 float64",
    ),
    "quantize": option(
        "--quantize",
        "TYPE",
        "same keeps the base's quantisation. fp8, int4 or int8 quantises the result, as Q8_0, "
        "Q6_K, Q5_K_M, Q4_K_M or Q4_0 does for a GGUF base.",
        words="same fp8 int4 int8 Q8_0 Q6_K Q5_K_M Q4_K_M Q4_0",
    ),
    "like": option("--like", "MODEL", "Write in the format of this quantised copy of the base."),
    "rounding": option(
        "--rounding",
        "MODE",
        "nearest (default), or stochastic, which is unbiased.",
        words="nearest stochastic",
    ),
    "seed": option("--seed", "N", "The seed of all random choices. Default 0.", int),
    "max_shard_size": option(
        "--max-shard-size", "SIZE", "Reshard into files of at most, say, 5GB."
    ),
    "device": option(
        "--device", "DEVICE", "auto (default), cpu, cuda[:N] or mps.", words="auto cpu cuda mps"
    ),
    "workers": option("--workers", "N", "Threads. Default: one a core, up to 8.", int),
    "resume": switch("--resume", "Keep an interrupted run's work, and go on from it."),
    "ray": option(
        "--ray", "WHERE", "Run on Ray: local, auto, or a cluster's address.", words="local auto"
    ),
    "plot": option("--plot", "FILE", "Draw the report, as .png, .svg or .pdf."),
    "dry_run": switch("--dry-run", "Plan and report, but write nothing."),
    "force": switch("--force", "Replace an existing output."),
    "json": switch("--json", "Print the report as one JSON object."),
    "quiet": switch("--quiet -q", "Show no progress."),
}
