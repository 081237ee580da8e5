"""Rebuilds mmpretrain's classifier from the pretrained backbone and the adapter's head."""

from __future__ import annotations

import math
from collections import OrderedDict
from dataclasses import replace
from typing import Any

from lorafold.adapters.adapter import Adapter, Replacement
from lorafold.deferred import torch
from lorafold.dialects.mmpretrain.settings import ConfigNode
from lorafold.errors import InputError, MismatchError
from lorafold.models.model import Model
from lorafold.storage.shards import Envelope
from lorafold.storage.sources import in_memory
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import some

_BACKBONE = "backbone."
_POSITIONS = "backbone.pos_embed"
# The rows that each network has in its position table before those of the patches.
_TOKEN_ROWS = {
    "VisionTransformer": 1,
    "BEiTViT": 1,
    "ViTEVA02": 1,
    "DistilledVisionTransformer": 2,
    "DeiT3": 0,
}


def assemble(
    backbone: ConfigNode, meta: dict[str, Any], model: Model, adapter: Adapter
) -> tuple[Model, Adapter]:
    """Returns the classifier that an adapter is merged into, and the adapter as it applies to it.

    The classifier has the base's backbone under `backbone.`, and the adapter's neck and head. The
    base's other tensors are left out. Its position table is resampled to the image size of
    training, and the adapter then lists that table as a replacement. `backbone` is the config's
    `model.backbone`, and `meta` is saved beside the weights.
    """
    prefix = _BACKBONE if model.is_assembled else _backbone_prefix(backbone, model)
    tensors = {r.parameter: r.tensor for r in adapter.replacements}
    tensors = {name: t for name, t in tensors.items() if not name.startswith(_BACKBONE)}
    if model.is_assembled:  # by an earlier adapter, whose head stays
        tensors = {n: t for n, t in model.weights.items() if not n.startswith(prefix)} | tensors
    dropped = tuple(name for name in model.weights if not name.startswith(prefix))
    dropped = () if model.is_assembled else dropped
    for name, tensor in model.weights.items():
        if name.startswith(prefix):
            tensors[_BACKBONE + name.removeprefix(prefix)] = tensor
    network = backbone.inner("module")
    if _POSITIONS in tensors and network.type not in _TOKEN_ROWS:
        warning = f"{_POSITIONS} is kept as it is, which is right only at the pretrained image size"
        adapter = replace(adapter, warnings=(*adapter.warnings, warning))
    elif _POSITIONS in tensors and (table := _resampled_positions(tensors[_POSITIONS], network)):
        tensors[_POSITIONS] = table
        replacements = (Replacement(_POSITIONS, table), *adapter.replacements)
        adapter = replace(
            adapter, replacements=tuple({r.parameter: r for r in replacements}.values())
        )

    first = model.checkpoint.shards[0]
    shard = replace(
        first,
        tensors={name: replace(tensor, name=name) for name, tensor in tensors.items()},
        envelope=Envelope(
            {"state_dict": OrderedDict(), "meta": meta}, ("state_dict",), kept=("meta",)
        ),
        left_out=(*first.left_out, *(name for name in dropped if name not in tensors)),
    )
    checkpoint = replace(model.checkpoint, shards=(shard,), index_name=None)
    return Model(checkpoint, {}, is_assembled=True), adapter


def _backbone_prefix(backbone: ConfigNode, model: Model) -> str:
    """Returns the prefix of the backbone's names in the base.

    The config's `init_cfg` gives it. Where that names no checkpoint, the base's own names show it.
    """
    if not backbone.pretrained.entries:
        return _BACKBONE if any(name.startswith(_BACKBONE) for name in model.weights) else ""
    prefix: str = backbone.pretrained.get("prefix", str, "").removesuffix(".")
    if not prefix:
        return "module." if all(name.startswith("module.") for name in model.weights) else ""
    if not any(name.startswith(f"{prefix}.") for name in model.weights):
        raise MismatchError(
            f"{backbone.label} takes the backbone from under {prefix!r}, but {model.label} has "
            f"names like {some(model.weights, 1)}; is it the pretrained checkpoint?"
        )
    return f"{prefix}."


def _resampled_positions(table: LazyTensor, network: ConfigNode) -> LazyTensor | None:
    """Returns the position table as the network resamples it on loading, or None if it fits.

    The table is (1, tokens + patches, width), and only the square grid of patches is interpolated.
    """
    patch = _size_pair(network, "patch_size", 16)
    stride = _size_pair(network.inner("patch_cfg"), "stride", patch)
    grid = [
        -(-side // s) for side, s in zip(_size_pair(network, "img_size", 224), stride, strict=True)
    ]
    tokens = _TOKEN_ROWS[network.type] if network.get("with_cls_token", bool, True) else 0
    rows = table.shape[1] if len(table.shape) == 3 else 0
    if rows == tokens + math.prod(grid):
        return None
    if not tokens and rows == math.prod(grid) + 1:
        return in_memory(table.name, table.load()[:, 1:], table.origin)
    side = math.isqrt(max(0, rows - tokens))
    if not side or side**2 != rows - tokens:
        raise MismatchError(
            f"{table.origin}: {table.name} is no square grid, so it cannot be resampled; check "
            "that the base is the pretrained checkpoint"
        )
    values, mode = table.load().float(), network.get("interpolate_mode", str, "bicubic")
    if mode not in ("bicubic", "bilinear"):
        raise InputError(f"{network.label}: interpolate_mode {mode!r} is not bicubic or bilinear")
    image = values[:, tokens:].reshape(1, side, side, -1).permute(0, 3, 1, 2)
    image = torch.nn.functional.interpolate(image, grid, mode=mode, align_corners=False)
    resized = torch.cat([values[:, :tokens], image.flatten(2).mT], 1)
    return in_memory(table.name, resized.to(table.dtype.native), table.origin)


def _size_pair(settings: ConfigNode, key: str, default: Any) -> tuple[int, ...]:
    """Returns a setting that is one size or two as (height, width)."""
    value = settings.get(key, (int, list, tuple), default)
    sides = (value, value) if isinstance(value, int) else tuple(value)
    if len(sides) != 2 or not all(type(side) is int and 0 < side < 2**14 for side in sides):
        raise InputError(f"{settings.label}: {key} should be a size or two sizes")
    return sides
