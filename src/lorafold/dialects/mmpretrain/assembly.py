"""The classifier that training built: the pretrained backbone under the adapter's own head."""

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
    prefix = _BACKBONE if model.is_assembled else _prefix(backbone, model)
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
        doubt = f"{_POSITIONS} is kept as it is, which is right only at the pretrained image size"
        adapter = replace(adapter, warnings=(*adapter.warnings, doubt))
    elif _POSITIONS in tensors and (table := _resized(tensors[_POSITIONS], network)):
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


def _prefix(backbone: ConfigNode, model: Model) -> str:
    """Of the backbone's names in the base. With no config, the base shows it."""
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


def _resized(table: LazyTensor, network: ConfigNode) -> LazyTensor | None:
    """As the network resamples it on loading; None if it has the right size."""
    patch = _pair(network, "patch_size", 16)
    stride = _pair(network.inner("patch_cfg"), "stride", patch)
    grid = [-(-side // s) for side, s in zip(_pair(network, "img_size", 224), stride, strict=True)]
    tokens = _TOKEN_ROWS[network.type] if network.get("with_cls_token", bool, True) else 0
    rows = table.shape[1] if len(table.shape) == 3 else 0
    if rows == tokens + math.prod(grid):
        return None
    if not tokens and rows == math.prod(grid) + 1:
        return in_memory(table.name, table.load()[:, 1:], table.origin)
    side = math.isqrt(max(0, rows - tokens))
    if not side or side**2 != rows - tokens:
        raise MismatchError(f"{table.origin}: {table.name} is no square grid, to be resampled")
    values, mode = table.load().float(), network.get("interpolate_mode", str, "bicubic")
    if mode not in ("bicubic", "bilinear"):
        raise InputError(f"{network.label}: interpolate_mode {mode!r} is not bicubic or bilinear")
    image = values[:, tokens:].reshape(1, side, side, -1).permute(0, 3, 1, 2)
    image = torch.nn.functional.interpolate(image, grid, mode=mode, align_corners=False)
    resized = torch.cat([values[:, :tokens], image.flatten(2).mT], 1)
    return in_memory(table.name, resized.to(table.dtype.native), table.origin)


def _pair(settings: ConfigNode, key: str, default: Any) -> tuple[int, ...]:
    value = settings.get(key, (int, list, tuple), default)
    sides = (value, value) if isinstance(value, int) else tuple(value)
    if len(sides) != 2 or not all(type(side) is int and 0 < side < 2**14 for side in sides):
        raise InputError(f"{settings.label}: {key} should be a size or two sizes")
    return sides
