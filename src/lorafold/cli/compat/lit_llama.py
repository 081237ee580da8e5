"""Merges a lit-llama adapter, into a file beside it whose stem ends in -lora-merged-weights."""

import sys
from pathlib import Path

from lorafold.cli import compat
from lorafold.cli.compat import Parser

_ALPHA = 16
_PATHS = {
    "lora_path": "out/lora/alpaca/lit-llama-lora-finetuned.pth",
    "checkpoint_path": "checkpoints/lit-llama/7B/lit-llama.pth",
}


def main(arguments: list[str]) -> None:
    """Parses the flags of lit-llama's convert_lora_weights.py, and merges."""
    parser = Parser("lit-llama", __doc__, "--lora_path l.pth --checkpoint_path lit-llama.pth")
    for name, default in _PATHS.items():
        parser.flag(name, "default %(default)s", type=Path, default=Path(default))
    parser.flag("dtype", "of every float tensor (default bfloat16)", default="bfloat16")
    devices = ("auto", "cpu", "cuda", "gpu", "mps")
    parser.flag("accelerator", "default auto", choices=devices, default="auto")
    flags = parser.parse_args(arguments)
    adapter, gpu = flags.lora_path, "mps" if sys.platform == "darwin" else "cuda"
    compat.run_merge(
        flags.checkpoint_path,
        adapter,
        adapter.parent / f"{adapter.stem}-lora-merged-weights{adapter.suffix}",
        assumed=f"alpha is {_ALPHA}, as in lit-llama's training script; "
        "for another, use lorafold merge",
        alpha=_ALPHA,
        dtype={"half": "float16", "float": "float32"}.get(flags.dtype, flags.dtype),
        device=gpu if flags.accelerator == "gpu" else flags.accelerator,
    )
