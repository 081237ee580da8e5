"""The files that go beside the merged weights: the base's, under the adapter's tokenizer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from lorafold.adapters.adapter import Adapter
from lorafold.errors import MismatchError
from lorafold.storage.files import File
from lorafold.weights.models import Model
from lorafold.weights.tokenizers import TEMPLATE, VOCABULARY, tokenizer_files

# Loaders let these override the rest of a tokenizer, so the base's must not outlive its own.
_OVERRIDING = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json")


def side_files(model: Model, adapters: Sequence[Adapter]) -> tuple[dict[str, File], list[str]]:
    """The files to copy, and the names of those that come from an adapter."""
    files, _ = model.checkpoint.side_files()
    owners = [
        (adapter, own) for adapter in adapters if (own := tokenizer_files(adapter.checkpoint))
    ]
    if not owners or not model.config:
        return files, []
    grown = [entry for entry in owners if entry[0].replacements]
    adapter, own = (grown or owners)[0]
    for other, theirs in grown[1:]:
        name = next((n for n in _OVERRIDING if n in own and n in theirs), None)
        if name and own[name].read_json() != theirs[name].read_json():
            raise MismatchError(
                f"{adapter.label} and {other.label} bring different tokenizers; merge one after "
                "the other if the last should win"
            )
    if any(map(VOCABULARY.fullmatch, own)):
        files = {name: file for name, file in files.items() if name not in _OVERRIDING}
    settings = own.get("tokenizer_config.json")
    if any(map(TEMPLATE.fullmatch, own)) or (settings and "chat_template" in settings.read_json()):
        files = {name: file for name, file in files.items() if not TEMPLATE.fullmatch(name)}
    return files | own, list(own)


def untaken(adapters: Sequence[Adapter], files: Mapping[str, File]) -> Iterator[str]:
    """The adapters' tokenizer files whose content is not among the output's `files`."""
    for adapter in adapters:
        for name, own in tokenizer_files(adapter.checkpoint).items():
            taken = files.get(name)
            if not taken or (taken.label != own.label and taken.read() != own.read()):
                yield own.label
