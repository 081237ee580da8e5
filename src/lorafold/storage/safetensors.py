"""Reads and lays out safetensors files, since their library cannot read or write by offset."""

from __future__ import annotations

import json
from typing import Any

from lorafold import limits
from lorafold.errors import InputError, UnsupportedError
from lorafold.storage.dtypes import DTYPES
from lorafold.storage.files import File, parse_json_object
from lorafold.storage.shards import Contents, FilePlan, Shard
from lorafold.storage.tensors import FileTensor, TensorSpec

_LENGTH_BYTES = 8
_BY_CODE = {dtype.code: dtype for dtype in DTYPES.values()}
_INTEGER = frozenset({int})
_Sizes = dict[tuple[str, tuple[int, ...]], int]  # in bytes, by the code of a type and a shape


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
            raise _damaged(
                file,
                f"its header claims {length:,} bytes, but the whole file has {file.size_bytes:,}",
            )
        limits.require_within(limits.HEADER_BYTES, length, file.label, "bytes of header")
        text = stream.read(length)
    limits.require_within(limits.TENSORS, text.count(b'"data_offsets"'), file.label, "tensors")
    header = parse_json_object(text, f"the header of {file.label}")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise _damaged(file, "its metadata is not a map of strings")

    data_start, sizes, end = _LENGTH_BYTES + length, _Sizes(), 0
    tensors = {key: _tensor(file, key, entry, data_start, sizes) for key, entry in header.items()}
    for span, key in sorted((entry["data_offsets"], key) for key, entry in header.items()):
        if span[0] != end:
            raise _damaged(file, f"{key} does not start where the tensor before it ends")
        end = span[1]
    end += data_start
    if end != file.size_bytes:
        fault = "truncated" if end > file.size_bytes else "too long"
        raise _damaged(file, f"it is {fault}, at {file.size_bytes:,} bytes instead of {end:,}")
    return Shard(name, dict(tensors), file=file, metadata=metadata)


def _tensor(file: File, name: str, entry: Any, data_start: int, sizes: _Sizes) -> FileTensor:
    """Returns the tensor of one entry. `sizes` has the types and shapes checked so far."""
    try:
        code, shape, (start, stop) = entry["dtype"], entry["shape"], entry["data_offsets"]
    except (TypeError, KeyError, ValueError):
        raise _damaged(file, f"the entry for {name} is malformed") from None
    if (type(code), type(shape), type(start), type(stop)) != (str, list, int, int):
        raise _damaged(file, f"the entry for {name} is malformed")
    if not (dtype := _BY_CODE.get(code)):
        raise UnsupportedError(
            f"{file.label}: {name} has the unknown type {code}; use a copy of the file in float32, "
            "bfloat16 or float16"
        )
    if not _INTEGER.issuperset(map(type, shape)):
        raise _damaged(file, f"the shape of {name} does not fit its bytes")
    shape = tuple(shape)
    if sizes.get((code, shape)) != stop - start or len(name) > limits.NAME_CHARACTERS:
        if not all(0 <= length < 2**48 for length in shape):
            raise _damaged(file, f"the shape of {name} does not fit its bytes")
        limits.require_tensor(name, shape, (stop - start) // dtype.size_bytes, file.label)
        if TensorSpec(dtype, shape).size_bytes != stop - start:
            raise _damaged(file, f"the shape of {name} does not fit its bytes")
        sizes[code, shape] = stop - start
    return FileTensor(dtype, shape, name, file.label, file=file, offset_bytes=data_start + start)


def _damaged(file: File, cause: str) -> InputError:
    return InputError(f"{file.label} is damaged: {cause}; download or save it again")


def plan(contents: Contents) -> FilePlan:
    """Returns the layout of a safetensors file with these contents."""
    spans, end = {}, 0
    # The widest types come first, as in the library, which aligns every tensor without padding.
    for name, spec in sorted(contents.tensors.items(), key=lambda item: -item[1].dtype.size_bytes):
        spans[name] = (end, end := end + spec.size_bytes)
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
