"""Loads a tokenizer from copies of its files, so that it may lie on the Hub and runs no code."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

from lorafold.deferred import transformers
from lorafold.errors import InputError
from lorafold.models.model import CONFIG
from lorafold.models.tokenizers import VOCABULARY, is_tokenizer_file, with_tokenizer
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.files import File
from lorafold.storage.hub import HubAccess
from lorafold.storage.sources import Location, locate


def load_tokenizer(
    locations: Iterable[Location | None], trained: Mapping[str, File], label: str, scratch: Path
) -> Any:
    """Returns transformers' tokenizer from the first of the `locations` that has one.

    `trained` holds the tokenizer files that were saved with an adapter, which replace those of the
    location. The files are copied into `scratch`, and `label` is what messages call the model.
    """
    folders = [location.folder for location in locations if location]
    folder = next((f for f in folders if any(map(VOCABULARY.fullmatch, f.names))), None)
    names = filter(is_tokenizer_file, folder.names if folder else ())
    files = with_tokenizer({n: f for n in names if folder and (f := folder.find(n))}, trained)
    if not (vocabulary := next(filter(VOCABULARY.fullmatch, reversed(files)), None)):
        raise InputError(f"{label} has no tokenizer; pass --tokenizer with a folder that holds one")
    origin = str(PurePath(files[vocabulary].label).parent)
    settings = files.get("tokenizer_config.json")
    if not settings or "tokenizer_class" not in settings.read_json():
        # The model's config is copied only now, since its model type would override a class that
        # the tokenizer's own config names.
        configs = (f.find(CONFIG) for f in ([folder] if folder else folders))
        if config := next(filter(None, configs), None):
            files[CONFIG] = config
    for name, file in files.items():
        if "/" not in name:
            (scratch / name).write_bytes(file.as_utf8().read())
    try:
        return transformers.AutoTokenizer.from_pretrained(scratch, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        cause = " ".join(str(error).replace(str(scratch), origin).split())
        raise InputError(
            f"cannot load the tokenizer in {origin}: {cause}. Pass another copy as --tokenizer"
        ) from error


def load_gguf_tokenizer(checkpoint: Checkpoint) -> Any:
    """Returns the tokenizer that transformers makes of a GGUF file's header."""
    path = checkpoint.paths[0]
    try:
        return transformers.PreTrainedTokenizerFast.from_pretrained(
            path.parent, gguf_file=path.name
        )
    except Exception as error:  # the tokenizers library raises plain Exceptions
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"cannot load the tokenizer in {checkpoint.label} ({cause}); pass --tokenizer"
        ) from error


def config_beside(tokenizer: str | os.PathLike[str] | None) -> dict[str, Any]:
    """Returns the model's config in the folder that `--tokenizer` names, or an empty one."""
    file = None if tokenizer is None else locate(tokenizer, HubAccess()).folder.find(CONFIG)
    return file.read_json() if file else {}
