"""Reads how ComfyUI says that each layer is quantised: in a tensor beside it, or in the header."""

from __future__ import annotations

from typing import Any

from lorafold.errors import InputError
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.files import parse_json_object
from lorafold.storage.tensors import LazyTensor, read_each, stored_bytes

HEADER_KEY = "_quantization_metadata"
MARKER = ".comfy_quant"
MODELOPT_HEADER_KEY = "quantization_config"
_PREFIX = "model.diffusion_model."  # which the header's names may lack


def layer_markers(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """Returns what is declared of each weight: its `format`, and that format's settings."""
    text = checkpoint.metadata.get(HEADER_KEY) or "{}"
    listed = parse_json_object(text, f"{HEADER_KEY} in {checkpoint.label}").get("layers")
    layers: dict[str, Any] = dict(listed) if isinstance(listed, dict) else {}
    layers |= {_PREFIX + layer: entry for layer, entry in layers.items()}
    tensors = checkpoint.tensors
    markers = {n.removesuffix(MARKER): t for n, t in tensors.items() if n.endswith(MARKER)}
    layers |= zip(markers, read_each(_marker_entry, list(markers.values())), strict=True)
    return {f"{layer}.weight": _flattened(entry) for layer, entry in layers.items()}


def layer_formats(checkpoint: Checkpoint) -> dict[str, str]:
    """Returns the format that is declared for each weight, such as `float8_e4m3fn` or `mxfp8`."""
    return {name: format_of(marker) for name, marker in layer_markers(checkpoint).items()}


def format_of(marker: dict[str, Any]) -> str:
    """Returns a marker's format with any rotation, as in `int8_tensorwise with convrot`."""
    rotations = [key for key, value in marker.items() if value in (True, "true") and "rot" in key]
    return " with ".join([str(marker.get("format")), *rotations])


def leaves_layout_open(checkpoint: Checkpoint) -> bool:
    """Returns whether a file's header says that NVFP4 in it may be in either library's order.

    modelopt can swizzle the scales of a diffusion model, and does not record whether it did.
    """
    return HEADER_KEY in checkpoint.metadata or MODELOPT_HEADER_KEY in checkpoint.metadata


def _marker_entry(marker: LazyTensor) -> object:
    try:
        return parse_json_object(stored_bytes(marker), marker.name)
    except InputError:
        return "something unreadable"


def _flattened(entry: object) -> dict[str, Any]:
    if not isinstance(entry, dict):
        return {"format": entry}
    nested = entry.get("params")
    return nested | entry if isinstance(nested, dict) else entry
