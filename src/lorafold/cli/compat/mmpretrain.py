"""Merges an mmpretrain checkpoint into the pretrained one that its config names."""

from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import lorafold
from lorafold.cli import compat
from lorafold.cli.compat import Parser
from lorafold.deferred import torch
from lorafold.errors import InputError, MismatchError

_HELP = """
Merge an mmpretrain adapter, as its merge_lora_weight.py does.

Examples:
  # Merge a checkpoint into the pretrained model that config.py names
  lorafold compat mmpretrain config.py epoch_100.pth merged.pth
"""


def main(arguments: list[str]) -> None:
    """Parses the arguments of mmpretrain's merge_lora_weight.py, and merges."""
    parser = Parser("mmpretrain", _HELP)
    text = "The training config, which names the base. It is read, and never run."
    parser.add_argument("cfg", metavar="CFG", help=text)
    parser.add_argument("src", metavar="SRC", help="The checkpoint that LoRA training saved.")
    parser.add_argument("dst", metavar="DST", help="The .pth file to write.")
    flags = parser.parse(arguments)
    if not flags.dst.lower().endswith(".pth"):
        parser.error(f"the output must end in .pth, and {flags.dst} does not")
    adapter = lorafold.inspect(flags.src, config=flags.cfg)
    if adapter.dialect != "mmpretrain":
        raise InputError(
            f"{flags.src} is not a LoRA checkpoint of mmpretrain, since it has no LoRA tensors "
            "under backbone.module; for other adapters, use lorafold merge BASE ADAPTER"
        )
    if not (base := adapter.trained_on):
        raise InputError(
            f"{flags.cfg} names no pretrained checkpoint in model.backbone.module.init_cfg; "
            "set it there, or use lorafold merge BASE ADAPTER"
        )
    if doubts := [module.scale_source for module in adapter.modules if module.scale is None]:
        raise MismatchError(f"{doubts[0]}; check that {flags.src} was trained with {flags.cfg}")
    assumed = f"the base is {base}, as the config says; the output is float32"
    base = _downloaded(base) if urlsplit(base).scheme in ("http", "https") else base
    compat.run_merge(base, flags.src, flags.dst, assumed=assumed, config=flags.cfg, dtype="float32")


def _downloaded(url: str) -> str:
    """Returns the path of a checkpoint in torch's cache, and downloads it if it is not there.

    So the copy that was fetched for training is used.
    """
    path = Path(torch.hub.get_dir(), "checkpoints", PurePosixPath(urlsplit(url).path).name)
    if not path.is_file():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path))
        except (OSError, ValueError) as error:
            raise InputError(
                f"cannot download the base from {url} ({error}); fetch it by hand to {path}"
            ) from error
    return str(path)
