"""Loads a tokenizer from copies of its files, so that it may lie on the Hub and runs no code."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lorafold.deferred import transformers
from lorafold.errors import InputError
from lorafold.storage.sources import Location
from lorafold.weights.models import CONFIG
from lorafold.weights.tokenizers import TEMPLATE, TOKENIZER, VOCABULARY


def load_tokenizer(places: Iterable[Location | None], label: str, scratch: Path) -> Any:
    """From the first of the places that has one."""
    folders = [place.folder for place in places if place]
    folder = next((f for f in folders if any(map(VOCABULARY.fullmatch, f.names))), None)
    if folder is None:
        raise InputError(f"{label} has no tokenizer; pass --tokenizer")
    names = [n for n in folder.names if TOKENIZER.fullmatch(n) or TEMPLATE.fullmatch(n)]
    own = folder.find("tokenizer_config.json")
    if not own or "tokenizer_class" not in own.read_json():
        names.append(CONFIG)  # whose model type would otherwise override that class
    for name in names:
        if "/" not in name and (file := folder.find(name)):
            (scratch / name).write_bytes(file.unmarked().read())
    try:
        return transformers.AutoTokenizer.from_pretrained(scratch, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain ones
        cause = " ".join(str(error).replace(str(scratch), folder.label).split())
        raise InputError(f"cannot load the tokenizer in {folder.label}: {cause}") from error
