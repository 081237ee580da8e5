"""Options that mean the same on every command that has them."""

from typing import Annotated, Any

import typer


def option(name: str, metavar: str | None, text: str, *more_names: str) -> Any:
    return typer.Option(name, *more_names, metavar=metavar, help=text, show_default=False)


def argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text, show_default=False)


Output = Annotated[
    str | None,
    option(
        "--output",
        "OUT",
        "A folder, or a .safetensors, .pth, .pt, .bin, .ckpt or .gguf file.",
        "-o",
    ),
]
Strength = Annotated[
    str,
    option(
        "--strength",
        "CURVE",
        "Multiplies each adapter's own strength: 0.8, a line over depth (1..0.5), or depth:value "
        "points (0:1,0.5:2,1:0). Default 1.",
    ),
]
Alpha = Annotated[str | None, option("--alpha", "CURVE", "Supplies or overrides alpha.")]
DepthBy = Annotated[
    str,
    option(
        "--depth-by", "block|tensor", "What a curve's depth counts. Default: the base's blocks."
    ),
]
BlockWeights = Annotated[
    str | None, option("--block-weights", "LIST", "One multiplier for each block of the base.")
]
Only = Annotated[str | None, option("--only", "REGEX", "Use only the modules that match.")]
Skip = Annotated[str | None, option("--skip", "REGEX", "Leave out the modules that match.")]
AllowUnmatched = Annotated[
    bool, option("--allow-unmatched", None, "Go on without tensors that have no place in the base.")
]
Config = Annotated[
    str | None, option("--config", "FILE", "The trainer's config, if it is not beside the adapter.")
]
FusedParts = Annotated[
    str | None,
    option("--fused-parts", "MASK", "The adapted parts of a fused weight: 1,0,1 is Q and V."),
]
Initial = Annotated[
    str | None, option("--initial", "FILE", "PiSSA's initial factors, as in init_pissa.pth.")
]
FanInFanOut = Annotated[
    bool | None,
    option(
        "--fan-in-fan-out/--no-fan-in-fan-out",
        None,
        "Whether square weights are stored (in, out), where the files do not show it.",
    ),
]
DType = Annotated[
    str | None,
    option("--dtype", "TYPE", "float32, bfloat16, float16 or float64. Default: each tensor's own."),
]
Rounding = Annotated[
    str, option("--rounding", "MODE", "nearest (default), or stochastic, which is unbiased.")
]
Seed = Annotated[int, option("--seed", "N", "Of all random choices. Default 0.")]
MaxShardSize = Annotated[
    str | None, option("--max-shard-size", "SIZE", "Reshard into files of at most, say, 5GB.")
]
Device = Annotated[str, option("--device", "DEVICE", "auto (default), cpu, cuda[:N] or mps.")]
Workers = Annotated[int | None, option("--workers", "N", "Threads. Default: one a core, up to 8.")]
Rank = Annotated[int | None, option("--rank", "N", "The highest rank of any module.")]
ConvRank = Annotated[
    int | None, option("--conv-rank", "N", "Likewise for convolutions. Default: --rank.")
]
MaxSize = Annotated[
    str | None, option("--max-size", "SIZE", "The least error within a file of, say, 20MB.")
]
MaxError = Annotated[
    float | None, option("--max-error", "SHARE", "The smallest file within an error of, say, 0.05.")
]
Rule = Annotated[
    str | None,
    option("--rule", "NAME=P", "For each module: sv_fro=0.95, sv_ratio=10 or sv_cumulative=0.9."),
]
NamingBase = Annotated[
    str | None, option("--base", "BASE", "The base model, where names or DoRA call for it.")
]
Pad = Annotated[
    bool, option("--pad", None, "Write one rank and no patterns, for vLLM and llama.cpp.")
]
To = Annotated[str | None, option("--to", "DIALECT", "peft, diffusers, kohya, comfy, gguf or mlx.")]
Calibrate = Annotated[
    list[str] | None,
    option("--calibrate", "TEXT", "Text or JSON Lines like the model's use. May repeat."),
]
Windows = Annotated[int, option("--windows", "N", "Of calibration text. Default 32.")]
WindowTokens = Annotated[int, option("--window-tokens", "N", "In a window. Default 256.")]
Tokenizer = Annotated[
    str | None, option("--tokenizer", "FOLDER", "The model's tokenizer, if it has none of its own.")
]
Plot = Annotated[str | None, option("--plot", "FILE", "Draw the report, as .png, .svg or .pdf.")]
Resume = Annotated[
    bool, option("--resume", None, "Keep an interrupted run's work, and go on from it.")
]
Ray = Annotated[
    str | None, option("--ray", "WHERE", "Run on Ray: local, auto, or a cluster's address.")
]
DryRun = Annotated[bool, option("--dry-run", None, "Plan and report, but write nothing.")]
Force = Annotated[bool, option("--force", None, "Replace an existing output.")]
Json = Annotated[bool, option("--json", None, "Print the report as one JSON object.")]
Quiet = Annotated[bool, option("--quiet", None, "Show no progress.", "-q")]


def require_output(output: str | None, dry_run: bool) -> None:
    if output is None and not dry_run:
        raise typer.BadParameter("name the output, or pass --dry-run", param_hint="-o")
