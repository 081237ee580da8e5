"""The hashes of a safetensors file's contents that kohya's tools keep in its header."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping

from lorafold.storage import safetensors
from lorafold.storage.shards import Contents
from lorafold.storage.tensors import LazyTensor, bytes_of

_LENGTHS = {"sshs_model_hash": 64, "sshs_legacy_hash": 8, "modelspec.hash_sha256": 66}
KEYS = (*_LENGTHS, "modelspec.hash")
_LEGACY_SPAN = range(0x100000, 0x110000)


def placeholders(metadata: Mapping[str, str]) -> dict[str, str]:
    """As long as the hashes that `renewed` will give."""
    return {key: "0" * length for key, length in _LENGTHS.items() if key in metadata}


def renewed(metadata: Mapping[str, str], tensors: Mapping[str, LazyTensor]) -> dict[str, str]:
    """Those hashes that `metadata` has, for a file of these tensors."""
    if not placeholders(metadata):
        return {}
    # The legacy hash covers a span of the file as it would be with only kohya's own metadata.
    own = {key: value for key, value in metadata.items() if key.startswith("ss_")}
    plan = safetensors.plan(Contents(tensors, own))
    ((_, head),) = plan.frame({})
    whole, legacy, at = hashlib.sha256(), hashlib.sha256(_in_span(head, 0)), len(head)
    for data in _data(tensors, plan.offsets):
        whole.update(data)
        legacy.update(_in_span(data, at))
        at += len(data)
    digest = whole.hexdigest()
    hashes = dict(zip(_LENGTHS, (digest, legacy.hexdigest()[:8], f"0x{digest}"), strict=True))
    return {key: value for key, value in hashes.items() if key in metadata}


def _data(tensors: Mapping[str, LazyTensor], offsets: Mapping[str, int]) -> Iterator[memoryview]:
    for name in sorted(tensors, key=offsets.__getitem__):
        if tensors[name].count:
            yield from map(bytes_of, tensors[name].chunks(range(tensors[name].count)))


def _in_span(data: bytes | memoryview, at: int) -> bytes | memoryview:
    return data[max(0, _LEGACY_SPAN.start - at) : max(0, _LEGACY_SPAN.stop - at)]
