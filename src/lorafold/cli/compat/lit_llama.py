"""Merges a lit-llama adapter, into a file beside it whose stem ends in -lora-merged-weights."""

import sys
from pathlib import Path

from lorafold.cli import compat
from lorafold.cli.compat import Parser

_ALPHA = 16
_PATHS = {
    "lora_path": ("The adapter.", "out/lora/alpaca/lit-llama-lora-finetuned.pth"),
    "checkpoint_path": ("The base model.", "checkpoints/lit-llama/7B/lit-llama.pth"),
}
_HELP = """
Merge a lit-llama adapter, as its convert_lora_weights.py does.

Examples:
  # Merge lora.pth, and write lora-lora-merged-weights.pth beside it
  lorafold compat lit-llama --lora_path lora.pth --checkpoint_path lit-llama.pth
"""


def main(arguments: list[str]) -> None:
    """Parses the flags of lit-llama's convert_lora_weights.py, and merges."""
    parser = Parser("lit-llama", _HELP)
    for name, (text, default) in _PATHS.items():
        parser.flag(
            name, f"{text} By default it is {default}.", "FILE", type=Path, default=Path(default)
        )
    parser.flag("dtype", "The type to write. Default: bfloat16.", "TYPE", default="bfloat16")
    devices = ("auto", "cpu", "cuda", "gpu", "mps")
    text = f"Where to compute: {', '.join(devices)}. Default: auto, which is the CPU."
    parser.flag("accelerator", text, "DEVICE", choices=devices, default="auto")
    flags = parser.parse(arguments)
    adapter, gpu = flags.lora_path, "mps" if sys.platform == "darwin" else "cuda"
    compat.run_merge(
        flags.checkpoint_path,
        adapter,
        adapter.parent / f"{adapter.stem}-lora-merged-weights{adapter.suffix}",
        assumed=f"alpha is {_ALPHA}, as in lit-llama's training script; "
        "for another, use lorafold merge",
        alpha_source="lit-llama's training script",
        alpha=_ALPHA,
        dtype={"half": "float16", "float": "float32"}.get(flags.dtype, flags.dtype),
        device=gpu if flags.accelerator == "gpu" else flags.accelerator,
    )
