"""The codec for ComfyUI's int8, NVFP4 and MXFP8, each of which a marker names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lorafold.quantisation.base import Found, QuantisedWeight
from lorafold.quantisation.comfy_int8 import int8_weight
from lorafold.quantisation.comfy_markers import (
    MARKER,
    MODELOPT_HEADER_KEY,
    format_of,
    layer_markers,
)
from lorafold.quantisation.fp8 import Mxfp8
from lorafold.quantisation.nvfp4 import Nvfp4
from lorafold.quantisation.swizzled import swizzled_weight
from lorafold.quantisation.unexplained import (
    RelatedKeys,
    UnexplainedWeight,
    activation_keys,
    unless_beside_strays,
)
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.tensors import LazyTensor


def find(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Found:
    """Finds the marked weights that are not plain or scaled fp8, which has a codec of its own."""
    tensors, markers = checkpoint.tensors, layer_markers(checkpoint)
    marked = {
        name: marker
        for name, marker in markers.items()
        if (codes := tensors.get(name)) and codes.dtype.size_bytes == 1
        if format_of(marker) != codes.dtype.name
    }
    if not marked:
        return Found()
    related, weights = RelatedKeys(tensors), []
    own_markers = {name.removesuffix(".weight") + MARKER for name in marked}
    # modelopt writes the same markers for codes that are not in ComfyUI's order.
    is_modelopt = MODELOPT_HEADER_KEY in checkpoint.metadata
    for name, marker in marked.items():
        if not is_modelopt and (weight := _weight(name, marker, tensors)):
            weights.append(weight)
        else:
            keys = [name, *(key for key in related.of(name) if key not in own_markers)]
            parts, cause = {key: tensors[key] for key in keys}, f"marked as {format_of(marker)}"
            cause += " by modelopt" * is_modelopt
            weights.append(UnexplainedWeight.of(parts, tensors[name].shape, cause))
    weights = unless_beside_strays(weights, tensors, own_markers)
    return Found(weights, own_markers | activation_keys(tensors))


def _weight(
    name: str, marker: dict[str, Any], tensors: Mapping[str, LazyTensor]
) -> QuantisedWeight | None:
    """Returns a marked weight, or None unless its format is known and its tensors fit that."""
    codes, scales = tensors[name], tensors.get(f"{name}_scale")
    if not scales or len(codes.shape) != 2 or not codes.count:
        return None
    parts = {name: codes, f"{name}_scale": scales}
    bias = tensors.get(name.removesuffix("weight") + "bias")
    match format_of(marker), codes.dtype.name, scales.dtype.name:
        case "int8_tensorwise", "int8", _:
            return int8_weight(name, parts, rotation=None)
        case "int8_tensorwise with convrot", "int8", _:
            return int8_weight(name, parts, rotation=marker.get("convrot_groupsize", 256) or 0)
        case "mxfp8", "float8_e4m3fn", "uint8" | "float8_e8m0fnu":
            return swizzled_weight(name, parts, Mxfp8(), marker.get("orig_shape"), bias)
        case "nvfp4", "uint8", "uint8" | "float8_e4m3fn":
            scale = tensors.get(f"{name}_scale_2")
            if scale and scale.count == 1 and scale.dtype.holds_weights:
                parts[f"{name}_scale_2"] = scale
                return swizzled_weight(name, parts, Nvfp4(scale), marker.get("orig_shape"), bias)
    return None
