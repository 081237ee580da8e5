"""Computes the hashes of a safetensors file's contents that kohya's tools keep in its header."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping

from lorafold.storage import safetensors
from lorafold.storage.shards import Contents
from lorafold.storage.tensors import LazyTensor, bytes_of

_HASH_LENGTHS = {"sshs_model_hash": 64, "sshs_legacy_hash": 8, "modelspec.hash_sha256": 66}
KEYS = (*_HASH_LENGTHS, "modelspec.hash")
_LEGACY_SPAN = range(0x100000, 0x110000)  # the bytes of a file that the legacy hash covers


def placeholders(metadata: Mapping[str, str]) -> dict[str, str]:
    """Returns zeros in place of each hash that `metadata` has, as long as the real hash.

    With them, a file's header has its final size before any value is known.
    """
    return {key: "0" * length for key, length in _HASH_LENGTHS.items() if key in metadata}


def renewed(metadata: Mapping[str, str], tensors: Mapping[str, LazyTensor]) -> dict[str, str]:
    """Returns each hash that `metadata` has, computed anew for a file of these tensors.

    This reads all the tensors' values, unless `metadata` has no hash.
    """
    if not placeholders(metadata):
        return {}
    # The legacy hash covers a span of the file as it would be with only kohya's own metadata.
    kohya_metadata = {key: value for key, value in metadata.items() if key.startswith("ss_")}
    plan = safetensors.plan(Contents(tensors, metadata=kohya_metadata))
    ((_, head),) = plan.frame({})
    of_data, of_span, offset_bytes = (
        hashlib.sha256(),
        hashlib.sha256(_legacy_part(head, 0)),
        len(head),
    )
    for data in _data_in_file_order(tensors, plan.offsets):
        of_data.update(data)
        of_span.update(_legacy_part(data, offset_bytes))
        offset_bytes += len(data)
    digest = of_data.hexdigest()
    hashes = dict(zip(_HASH_LENGTHS, (digest, of_span.hexdigest()[:8], f"0x{digest}"), strict=True))
    return {key: value for key, value in hashes.items() if key in metadata}


def _data_in_file_order(
    tensors: Mapping[str, LazyTensor], offsets: Mapping[str, int]
) -> Iterator[memoryview]:
    for name in sorted(tensors, key=offsets.__getitem__):
        if tensors[name].count:
            yield from map(bytes_of, tensors[name].chunks(range(tensors[name].count)))


def _legacy_part(data: bytes | memoryview, offset_bytes: int) -> bytes | memoryview:
    """Returns the part of `data`, which starts at that offset, that the legacy hash covers."""
    return data[
        max(0, _LEGACY_SPAN.start - offset_bytes) : max(0, _LEGACY_SPAN.stop - offset_bytes)
    ]
