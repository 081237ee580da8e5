"""Turns text and JSON Lines files into batches of token windows."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import closing
from io import TextIOWrapper
from itertools import islice
from typing import Any

from lorafold.deferred import torch
from lorafold.errors import InputError
from lorafold.storage.files import File
from lorafold.wording import some

EVALUATED_WINDOWS = 16  # taken from the start of the evaluation text
_BATCH_TOKENS = 2048
_CHARACTERS_PER_TOKEN = 128  # of a large file, only this many for each wanted token are read
_MOST_SPREAD_CHARACTERS = 2**22  # beyond which many windows lie closer together
_JSON_ENDINGS = (".jsonl", ".ndjson", ".json")
# Groups of field names. A record's text comes from the first group of which it has any field,
# and is those fields joined in this order.
_FIELD_GROUPS = (
    "text",
    "messages",
    "conversations",
    "system instruction prompt question context input completion chosen response output answer",
    "content",
    "value",
)


def windows_of(
    file: File, tokenizer: Any, count: int, length: int, spread: bool, least: int = 1
) -> torch.Tensor:
    """Returns up to `count` windows of a file's text as tokens: (windows, length).

    They are spread evenly over the part of the file that is read if `spread`, and else taken from
    its start. Each includes the special tokens that the tokenizer puts around a text. A file too
    short for `least` windows gives that many shorter ones.
    """
    wanted = count * length
    characters = min(wanted * _CHARACTERS_PER_TOKEN, max(_MOST_SPREAD_CHARACTERS, 8 * wanted))
    text = _read_start(file, tokenizer, characters)
    tokens = tokenizer(text, add_special_tokens=False)["input_ids"]
    if len(tokens) < 2 or not text.strip():
        raise InputError(f"{file.label} holds no text, or too little to use; give a longer file")
    head, tail = special_tokens(tokenizer)
    step = max(1, min(length - len(head) - len(tail), len(tokens) // least))
    starts = list(range(0, len(tokens) - step + 1, step))
    count = min(count, len(starts))
    starts = [starts[i * len(starts) // count if spread else i] for i in range(count)]
    return torch.tensor([[*head, *tokens[at : at + step], *tail] for at in starts])


def lines_of(
    file: File, tokenizer: Any, count: int, length: int, most_tokens: int
) -> list[torch.Tensor]:
    """Returns the first lines of a file's text as tokens, in one tensor for each length.

    A line of more than `length` tokens is cut into pieces, which count as lines. It stops after
    `count` lines, or once they have `most_tokens`.
    """
    text = _read_start(file, tokenizer, most_tokens * _CHARACTERS_PER_TOKEN)
    head, tail = special_tokens(tokenizer)
    step = max(1, length - len(head) - len(tail))
    filled = filter(None, map(str.strip, text.split("\n")))
    lines = (tokenizer(line, add_special_tokens=False)["input_ids"] for line in filled)
    pieces = (line[at : at + step] for line in lines for at in range(0, len(line), step))
    by_length: dict[int, list[list[int]]] = {}
    for piece in islice(pieces, count):
        by_length.setdefault(len(piece), []).append([*head, *piece, *tail])
        if (most_tokens := most_tokens - len(piece)) <= 0:
            break
    if not by_length:
        raise InputError(f"{file.label} holds no text, or too little to use; give a longer file")
    return [torch.tensor(same) for same in by_length.values()]


def special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Returns the tokens that go before and after any text, which a one-letter text shows."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    added = probe["special_tokens_mask"]
    first = added.index(0) if 0 in added else len(added)
    special = [token for token, is_added in zip(probe["input_ids"], added, strict=True) if is_added]
    return special[:first], special[first:]


def batches(windows: list[torch.Tensor]) -> list[torch.Tensor]:
    """Splits each file's windows into batches of a bounded number of tokens."""
    return [b for same in windows for b in same.split(max(1, _BATCH_TOKENS // same.shape[1]))]


def _read_start(file: File, tokenizer: Any, characters: int) -> str:
    """Returns about that many characters from the start of a text file or of its JSON records."""
    refusal = f"{file.label} is not UTF-8 text; save it as UTF-8, or if it is compressed, unpack it"
    file.read(64)  # refuses a Git LFS pointer
    with file.open() as stream, closing(TextIOWrapper(stream, "utf-8-sig")) as lines:
        try:
            if file.label.lower().endswith(_JSON_ENDINGS):
                return "\n\n".join(_documents(_records(lines, file.label), tokenizer, characters))
            text = lines.read(characters)
        except UnicodeDecodeError as error:
            raise InputError(refusal) from error
    if "\0" in text:
        raise InputError(refusal)
    return text


def _records(lines: TextIOWrapper, label: str) -> Iterator[tuple[str, object]]:
    """Yields each record of JSON Lines or of one JSON array, after its place for messages."""
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for index, (number, line) in enumerate(filled):
        is_array = not index and _opens_array(line, label)
        try:
            if is_array:
                records = enumerate(json.loads(line + lines.read()), 1)
                yield from ((f"{label}, record {n},", record) for n, record in records)
            else:
                yield f"{label}, line {number},", json.loads(line)
        except (json.JSONDecodeError, RecursionError) as error:
            wrong = number + getattr(error, "lineno", 1) - 1 if is_array else number
            raise InputError(
                f"{label}, line {wrong}, is not JSON; write one record on each line, or one array"
            ) from error


def _opens_array(first_line: str, label: str) -> bool:
    """Whether a file is one array. In JSON Lines, an array that ends on its line is a record."""
    text = first_line.strip()
    return text.startswith("[") and (label.lower().endswith(".json") or not text.endswith("]"))


def _documents(
    records: Iterator[tuple[str, object]], tokenizer: Any, characters: int
) -> Iterator[str]:
    """Yields the text of each record, until that many characters have been yielded."""
    for place, record in records:
        if document := _record_text(record, place, tokenizer):
            characters -= len(document)
            # JSON can spell half of a surrogate pair, which no tokenizer takes.
            yield document.encode(errors="replace").decode()
        if characters <= 0:
            return


def _record_text(record: object, place: str, tokenizer: Any) -> str:
    """Returns the text of a record. A conversation goes through the tokenizer's chat template."""
    match record:
        case None | str():
            return record or ""
        case [{"role": _}, *_] if tokenizer.chat_template:
            try:
                return str(tokenizer.apply_chat_template(record, tokenize=False))
            except Exception as error:  # a template can raise any type of error
                raise InputError(
                    f"{place} does not fit the chat template ({error}); correct that conversation, "
                    "or give plain text"
                ) from error
        case list():
            return "\n".join(
                filter(None, (_record_text(part, place, tokenizer) for part in record))
            )
        case dict():
            for group in _FIELD_GROUPS:
                if parts := [record[field] for field in group.split() if field in record]:
                    is_chat = all(isinstance(part, list) for part in parts)
                    return _record_text(
                        [m for part in parts for m in part] if is_chat else parts, place, tokenizer
                    )
            raise InputError(
                f"{place} has the fields {some(record, 8) or '(none)'}; rename the one to read to "
                '"text"'
            )
    raise InputError(
        f"{place} holds a {type(record).__name__} where text should be; give each record as a "
        "string, or with a field called text"
    )
