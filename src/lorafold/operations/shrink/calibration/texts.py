"""Turns text and JSON Lines files into batches of token windows."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import closing
from io import TextIOWrapper
from typing import Any

from lorafold.deferred import torch
from lorafold.errors import InputError
from lorafold.storage.files import File

_BATCH_TOKENS = 2048
_CHARACTERS_PER_TOKEN = 128  # of a large file, only this many for each wanted token are read
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_TEXT_FIELDS = (
    ("text",),
    ("content",),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "input", "output"),
    ("instruction", "output"),
    ("question", "answer"),
)


def windows_of(file: File, tokenizer: Any, count: int, length: int, spread: bool) -> torch.Tensor:
    """Windows from a file's start or spread over it, inside the tokenizer's special tokens.

    A file too short for one window gives one shorter window.
    """
    text = _beginning(file, tokenizer, count * length * _CHARACTERS_PER_TOKEN)
    tokens = tokenizer(text, add_special_tokens=False)["input_ids"]
    if len(tokens) < 2 or not text.strip():
        raise InputError(f"{file.label} holds no text to speak of")
    probe = tokenizer("a", return_special_tokens_mask=True)
    added = probe["special_tokens_mask"]
    first = added.index(0) if 0 in added else len(added)
    head = probe["input_ids"][:first]
    tail = [token for token, is_added in zip(probe["input_ids"], added, strict=True) if is_added]
    step = max(1, min(length - len(tail), len(tokens)))
    starts = list(range(0, len(tokens) - step + 1, step))
    count = min(count, len(starts))
    starts = [starts[i * len(starts) // count if spread else i] for i in range(count)]
    return torch.tensor([[*head, *tokens[at : at + step], *tail[first:]] for at in starts])


def batches(windows: list[torch.Tensor]) -> list[torch.Tensor]:
    return [b for same in windows for b in same.split(max(1, _BATCH_TOKENS // same.shape[1]))]


def _beginning(file: File, tokenizer: Any, characters: int) -> str:
    with file.open() as stream, closing(TextIOWrapper(stream, "utf-8-sig")) as lines:
        try:
            if file.label.lower().endswith(_JSON_LINES):
                return "\n\n".join(_documents(lines, file.label, tokenizer, characters))
            text = lines.read(characters)
        except UnicodeDecodeError as error:
            raise InputError(f"{file.label} is not UTF-8 text ({error.reason})") from error
    if "\0" in text:
        raise InputError(f"{file.label} is not UTF-8 text (it holds zero bytes)")
    return text


def _documents(lines: TextIOWrapper, label: str, tokenizer: Any, characters: int) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if characters <= 0:
            return
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{label}, line {number}, is not JSON; JSON Lines has one record on each line"
            ) from error
        document = _document(record, f"{label}, line {number},", tokenizer)
        characters -= len(document)
        # JSON can spell half of a surrogate pair, which no tokenizer takes.
        yield document.encode(errors="replace").decode()


def _document(record: object, place: str, tokenizer: Any) -> str:
    if isinstance(record, str):
        return record
    if not isinstance(record, dict):
        raise InputError(f"{place} should be a string or an object, not a {type(record).__name__}")
    for fields in _TEXT_FIELDS:
        if all(isinstance(record.get(field), str) for field in fields):
            return "\n".join(record[field] for field in fields if record[field])
    match record.get("messages"):
        case [*messages] if tokenizer.chat_template:
            try:
                return str(tokenizer.apply_chat_template(messages, tokenize=False))
            except Exception as error:  # a template raises what it likes
                raise InputError(f"{place} does not fit the chat template: {error}") from error
        case [*messages] if all(isinstance(m, dict) and "content" in m for m in messages):
            return "\n".join(str(message["content"]) for message in messages)
    raise InputError(
        f'{place} has the fields {", ".join(record) or "(none)"}; name the one to read "text", '
        'or give "messages"'
    )
