"""Splits a safetensors header into its metadata and its table of tensors, parsing only the first.

The adapters of one library share a few tables, so a table that was seen before need not be parsed
again. Nothing here judges a file: whatever looks unusual goes to the ordinary reader.
"""

from __future__ import annotations

import hashlib
import json
import math
import re
from dataclasses import dataclass
from typing import Any

from lorafold import limits
from lorafold.storage import safetensors
from lorafold.storage.dtypes import DTYPES
from lorafold.storage.files import File

_LENGTH_BYTES = 8
_METADATA = re.compile(r'"__metadata__"\s*:\s*')
_DTYPES = {dtype.code: dtype for dtype in DTYPES.values()}
_DOWN = (".lora_down.weight", ".lora_A.weight")  # (rank, in)
_UP = (".lora_up.weight", ".lora_B.weight")  # (out, rank)


@dataclass(frozen=True)
class SplitHeader:
    """A safetensors header whose table of tensors is still text."""

    metadata: dict[str, str]
    table: str  # the header, with null in place of the metadata
    data: range  # the bytes of the file that follow the header

    @staticmethod
    def of(file: File) -> SplitHeader | None:
        """Reads a file's header, or returns None if that is no ordinary safetensors header."""
        with file.open() as stream:
            head = stream.read(2 * _LENGTH_BYTES)
            length = int.from_bytes(head[:_LENGTH_BYTES], "little")
            if not safetensors.recognises(head) or length > limits.HEADER_BYTES:
                return None
            stream.seek(_LENGTH_BYTES)
            raw = stream.read(length)
            data = range(_LENGTH_BYTES + length, stream.seek(0, 2))
        metadata: Any = {}
        try:
            text = raw.decode()
            if found := _METADATA.search(text):
                metadata, end = json.JSONDecoder().raw_decode(text, found.end())
                text = f"{text[: found.end()]}null{text[end:]}"
        except (ValueError, RecursionError):
            return None
        if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
            return None
        return SplitHeader(metadata, text.rstrip(), data)

    @property
    def key(self) -> tuple[bytes, int]:
        """A value that is equal for files that differ only in their metadata and their values."""
        return hashlib.sha256(self.table.encode()).digest(), len(self.data)

    def parsed(self) -> ParsedTable | None:
        """Parses the table, or returns None unless its tensors fill the file exactly."""
        try:
            entries = json.loads(self.table)
            entries.pop("__metadata__", None)
            return _parsed(entries, len(self.data))
        except (ValueError, RecursionError, LookupError, TypeError):
            return None


@dataclass(frozen=True)
class ParsedTable:
    """The tensors of a safetensors file in the order of their names, and its LoRA ranks."""

    specs: list[tuple[str, str, list[int]]]  # each one's name, type and shape
    spans: list[list[int]]  # where each starts and ends, counted from the end of the header
    ranks: tuple[int, ...]
    outline: bytes  # is equal for tables that differ only in their ranks, float types and order


def _parsed(entries: dict[str, Any], data_bytes: int) -> ParsedTable | None:
    specs, spans, outline = [], [], []
    downs, ups = {}, {}
    for name, entry in sorted(entries.items()):
        code, shape, span = entry["dtype"], entry["shape"], entry["data_offsets"]
        dtype = _DTYPES[code]
        if math.prod(shape) * dtype.size_bytes != span[1] - span[0] or span[1] <= span[0]:
            return None
        specs.append((name, code, shape))
        spans.append(span)
        if name.endswith(_DOWN):
            downs[name.rpartition(".lora_")[0]], shape = shape[0], shape[1:]
        elif name.endswith(_UP):
            ups[name.rpartition(".lora_")[0]], shape = shape[1], [shape[0], *shape[2:]]
        outline.append((name, dtype.is_float, shape))
    starts, ends = map(list, zip(*sorted(spans), strict=True))
    ranks = tuple(sorted(set(downs.values())))
    if [*starts, data_bytes] != [0, *ends] or downs != ups:
        return None
    if not all(type(rank) is int and rank > 0 for rank in ranks):
        return None
    return ParsedTable(specs, spans, ranks, digest(outline))


def digest(value: object) -> bytes:
    """Returns a hash of a value in JSON's types."""
    return hashlib.sha256(json.dumps(value, check_circular=False).encode()).digest()
