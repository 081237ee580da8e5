"""Merges an mmpretrain checkpoint into the pretrained one that its config names."""

from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import lorafold
from lorafold.cli import compat
from lorafold.cli.compat import Parser
from lorafold.deferred import torch
from lorafold.errors import InputError, MismatchError


def main(arguments: list[str]) -> None:
    """Parses the arguments of mmpretrain's merge_lora_weight.py, and merges."""
    parser = Parser("mmpretrain", __doc__, "config.py epoch_100.pth merged.pth")
    parser.add_argument("cfg", help="the config, which is parsed and never run")
    parser.add_argument("src", help="the checkpoint with the factors")
    parser.add_argument("dst", help="the .pth file to write")
    flags = parser.parse_args(arguments)
    if not flags.dst.lower().endswith(".pth"):
        parser.error("dst must end in .pth")
    adapter = lorafold.inspect(flags.src, config=flags.cfg)
    if adapter.dialect != "mmpretrain":
        raise InputError(f"{flags.src} has no factors under backbone.module")
    if not (base := adapter.trained_on):
        raise InputError(
            f"{flags.cfg} names no pretrained checkpoint in model.backbone.module.init_cfg; "
            "set it there, or use lorafold merge BASE ADAPTER"
        )
    if doubts := [module.scale_source for module in adapter.modules if module.scale is None]:
        raise MismatchError(f"{doubts[0]}; is it the config that was trained with?")
    assumed = f"the base is {base}, by the config; the output is float32"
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
            raise InputError(f"cannot download {url}: {error}") from error
    return str(path)
