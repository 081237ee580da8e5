"""Reads how ComfyUI says that each layer is quantised: in a tensor beside it, or in the header."""

from __future__ import annotations

from typing import Any

from lorafold.errors import InputError
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.files import parse_json_object
from lorafold.storage.tensors import LazyTensor, read_each, stored_bytes

HEADER_KEY = "_quantization_metadata"
_MARKER = ".comfy_quant"
_PREFIX = "model.diffusion_model."  # which the header's names may lack


def layer_formats(checkpoint: Checkpoint) -> dict[str, str]:
    """Returns the format that is declared for each weight, such as `float8_e4m3fn` or `mxfp8`."""
    text = checkpoint.metadata.get(HEADER_KEY) or "{}"
    listed = parse_json_object(text, f"{HEADER_KEY} in {checkpoint.label}").get("layers")
    layers: dict[str, Any] = dict(listed) if isinstance(listed, dict) else {}
    layers |= {_PREFIX + layer: entry for layer, entry in layers.items()}
    tensors = checkpoint.tensors
    markers = {n.removesuffix(_MARKER): t for n, t in tensors.items() if n.endswith(_MARKER)}
    layers |= zip(markers, read_each(_marker_entry, list(markers.values())), strict=True)
    return {f"{layer}.weight": _format(entry) for layer, entry in layers.items()}


def _marker_entry(marker: LazyTensor) -> object:
    try:
        return parse_json_object(stored_bytes(marker), marker.name)
    except InputError:
        return "something unreadable"


def _format(entry: object) -> str:
    if not isinstance(entry, dict):
        return str(entry)
    rotations = [key for key, value in entry.items() if value is True and "rot" in key]
    return " with ".join([str(entry.get("format")), *rotations])
