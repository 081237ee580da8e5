"""A tokenizer's files, and the special tokens and chat templates that they state."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lorafold import limits
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.files import File

VOCABULARY = re.compile(
    r"tokenizer\.(json|model)|vocab\.(json|txt)|(spiece|sentencepiece.*)\.model"
)
TOKENIZER = re.compile(
    VOCABULARY.pattern + r"|(tokenizer_config|special_tokens_map|added_tokens)\.json|merges\.txt"
)
TEMPLATE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.*")
DEFAULT_TEMPLATE = "default"
# Loaders let these override the rest of a tokenizer, so the base's must not outlive its own.
OVERRIDING = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json")
_SETTINGS = "tokenizer_config.json"


def is_tokenizer_file(name: str) -> bool:
    """Says whether a file of this name in a model's folder holds its tokenizer or chat template."""
    return bool(TOKENIZER.fullmatch(name) or TEMPLATE.fullmatch(name))


def tokenizer_files(checkpoint: Checkpoint) -> dict[str, File]:
    """Returns the tokenizer's files in a checkpoint that was given as a folder."""
    location = checkpoint.location
    names = location.folder.names if location and checkpoint.is_folder else []
    wanted = filter(is_tokenizer_file, names)
    return {name: file for name in wanted if (file := checkpoint.beside(name))}


def with_tokenizer(files: Mapping[str, File], own: Mapping[str, File]) -> dict[str, File]:
    """Returns a base's files under an adapter's tokenizer, without those that would override it."""
    stale = set(OVERRIDING) if any(map(VOCABULARY.fullmatch, own)) else set()
    if Tokenizer(own).chat_templates:
        stale.update(filter(TEMPLATE.fullmatch, files))
    return {name: file for name, file in files.items() if name not in stale} | dict(own)


@dataclass(frozen=True)
class Tokenizer:
    """The special tokens and chat templates in a tokenizer's files, read without any library."""

    files: Mapping[str, File]

    def special_token(self, role: str) -> str | None:
        """Returns the text of the `eos`, `bos` or `pad` token."""
        stated = [self._settings, self._json("special_tokens_map.json")]
        # transformers reads the older map only where the config does not list its tokens.
        for settings in stated if "added_tokens_decoder" in self._settings else reversed(stated):
            match settings.get(f"{role}_token"):
                case str(text) | {"content": str(text)}:
                    return text
        return None

    def token_id(self, text: str) -> int | None:
        """Returns a token's number, or None if only a SentencePiece model could tell it."""
        if text in self.added_tokens:
            return self.added_tokens[text]
        match self._whole.get("model"), self.files.get("vocab.txt"):
            case {"vocab": dict(vocabulary)}, _:
                pass
            case {"vocab": list(pieces)}, _:  # of a unigram model, each with its score
                vocabulary = {p[0]: n for n, p in enumerate(pieces) if p and isinstance(p, list)}
            case _, File() as lines:
                vocabulary = {token: n for n, token in enumerate(_text(lines).splitlines())}
            case _:
                vocabulary = self._json("vocab.json")
        number = vocabulary.get(text)
        return number if type(number) is int else None

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """The numbers of the special tokens, and of others that were added to the vocabulary."""
        entries = [{"content": t, "id": n} for t, n in self._json("added_tokens.json").items()]
        if isinstance(listed := self._whole.get("added_tokens"), list):
            entries += listed
        if isinstance(decoder := self._settings.get("added_tokens_decoder"), dict):
            numbered = (item for item in decoder.items() if item[0].isdecimal())
            entries += [e | {"id": int(n)} for n, e in numbered if isinstance(e, dict)]
        tokens = {}
        for entry in entries:
            match entry:
                case {"content": str(text), "id": int(number)}:
                    tokens[text] = number
        return tokens

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        """The chat templates by name, of which the usual one is `default`."""
        templates = {
            DEFAULT_TEMPLATE if "/" not in name else name.rpartition("/")[2][:-6]: _text(file)
            for name, file in self.files.items()
            if TEMPLATE.fullmatch(name) and name.endswith(".jinja")
        }
        stated = self._settings.get("chat_template")
        match templates or stated or self._json("chat_template.json").get("chat_template"):
            case str(text):
                return {DEFAULT_TEMPLATE: text}
            case list(entries):
                named = (entry for entry in entries if isinstance(entry, dict))
                return {str(entry.get("name")): str(entry.get("template")) for entry in named}
        return templates

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return self._json(_SETTINGS)

    @cached_property
    def _whole(self) -> dict[str, Any]:
        return self._json("tokenizer.json")

    def _json(self, name: str) -> dict[str, Any]:
        return self.files[name].read_json() if name in self.files else {}


def _text(file: File) -> str:
    return file.as_utf8().read_within(limits.HEADER_BYTES).decode(errors="replace")
