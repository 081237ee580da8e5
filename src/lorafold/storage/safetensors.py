"""Reads and lays out safetensors files, since their library cannot read or write by offset."""

from __future__ import annotations

import json
from typing import Any

from lorafold import limits
from lorafold.errors import InputError, UnsupportedError
from lorafold.storage.dtypes import DTYPES
from lorafold.storage.files import File, parse_json_object
from lorafold.storage.shards import Contents, FilePlan, Shard
from lorafold.storage.tensors import FileTensor

_LENGTH_BYTES = 8
_BY_CODE = {dtype.code: dtype for dtype in DTYPES.values()}


def recognises(head: bytes) -> bool:
    """Returns whether a file with these first bytes is safetensors."""
    return head[_LENGTH_BYTES:].lstrip().startswith(b"{")


def read(file: File, name: str) -> Shard:
    """Reads the header of a safetensors file, and none of its tensors' values.

    The file is refused unless its tensors fill it exactly, with no gap and no overlap.
    """
    with file.open() as stream:
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        if length > file.size_bytes - _LENGTH_BYTES:
            raise _damaged(file, f"its header claims {length:,} of its {file.size_bytes:,} bytes")
        limits.require_within(limits.HEADER_BYTES, length, file.label, "bytes of header")
        text = stream.read(length)
    limits.require_within(limits.TENSORS, text.count(b'"data_offsets"'), file.label, "tensors")
    header = parse_json_object(text, f"the header of {file.label}")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise _damaged(file, "its metadata is not a map of strings")

    end = _LENGTH_BYTES + length
    tensors = {key: _tensor(file, key, entry, end) for key, entry in header.items()}
    for tensor in sorted(tensors.values(), key=lambda t: (t.offset_bytes, t.size_bytes)):
        if tensor.offset_bytes != end:
            raise _damaged(file, f"{tensor.name} does not start where the tensor before it ends")
        end += tensor.size_bytes
    if end != file.size_bytes:
        fault = "truncated" if end > file.size_bytes else "too long"
        raise _damaged(file, f"it is {fault}, at {file.size_bytes:,} bytes instead of {end:,}")
    return Shard(name, dict(tensors), file=file, metadata=metadata)


def _tensor(file: File, name: str, entry: Any, data_start: int) -> FileTensor:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(start), int(stop)]}:
            if code not in _BY_CODE:
                raise UnsupportedError(f"{file.label}: {name} has the unknown type {code}")
            if all(type(length) is int and 0 <= length < 2**48 for length in shape):
                dtype = _BY_CODE[code]
                limits.require_tensor(name, shape, (stop - start) // dtype.size_bytes, file.label)
                tensor = FileTensor(
                    dtype,
                    tuple(shape),
                    name,
                    file.label,
                    file=file,
                    offset_bytes=data_start + start,
                )
                if tensor.size_bytes == stop - start:
                    return tensor
            raise _damaged(file, f"the shape of {name} does not fit its bytes")
    raise _damaged(file, f"the entry for {name} is malformed")


def _damaged(file: File, cause: str) -> InputError:
    return InputError(f"{file.label} is damaged: {cause}; download or save it again")


def plan(contents: Contents) -> FilePlan:
    """Returns the layout of a safetensors file with these contents."""
    spans, end = {}, 0
    # The widest types come first, as in the library, which aligns every tensor without padding.
    for name, spec in sorted(contents.tensors.items(), key=lambda item: -item[1].dtype.size_bytes):
        spans[name] = (end, end + spec.size_bytes)
        end += spec.size_bytes
    header: dict[str, object] = {"__metadata__": dict(contents.metadata)}
    if not contents.metadata:
        header.clear()
    for name, spec in contents.tensors.items():
        header[name] = {"dtype": spec.dtype.code, "shape": spec.shape, "data_offsets": spans[name]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    offsets = {name: len(head) + start for name, (start, _) in spans.items()}
    return FilePlan(len(head) + end, offsets, lambda _: [(0, head)])
