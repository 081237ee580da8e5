"""Knows where ComfyUI's LoRA loader departs from the trainers, and the forms that it gets right.

The loader logs what it cannot apply and goes on, so each departure would pass for a weak adapter.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from lorafold.adapters.weight_updates import WeightUpdate
from lorafold.architectures.core.components import is_encoder
from lorafold.architectures.core.encoders import EncoderKind
from lorafold.architectures.core.name_tables import flat
from lorafold.architectures.core.text_encoders import kind_of
from lorafold.deferred import torch
from lorafold.linalg.precision import Precision
from lorafold.methods.lora import read_product
from lorafold.methods.method import ModuleTensors
from lorafold.storage.sources import in_memory
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import some

# The roles of the two factors beside each Tucker core.
_BESIDE_CORE = {
    "mid": ("up", "down"),
    "hada_t1": ("hada_w1_a", "hada_w1_b"),
    "hada_t2": ("hada_w2_a", "hada_w2_b"),
    "lokr_t2": ("lokr_w2_a", "lokr_w2_b"),
}
_CLIP_LAYER = re.compile(r"text_model_encoder_layers_\d+_(mlp_fc\d|self_attn_\w+_proj)")
_REMEDY = "--to comfy writes names that it reads"


def is_misread(tensors: ModuleTensors) -> bool:
    """Says whether ComfyUI skips or misapplies a module that has these tensors, by role."""
    tensors = {_plain(role): tensor for role, tensor in tensors.items()}
    return bool(_failing_cores(tensors) or _failing_factors(tensors))


def in_working_form(tensors: ModuleTensors) -> dict[str, LazyTensor]:
    """Returns tensors of the same update, method and rank, which ComfyUI applies correctly."""
    result = {_plain(role): tensor for role, tensor in tensors.items()}
    for core in _failing_cores(result):
        product = read_product(result, *_BESIDE_CORE[core], core)
        rows, columns = product.shape
        is_double = result.pop(core).dtype.native == torch.float64
        up, down = product.factors(range(rows), range(columns), Precision(is_double))
        if core == "mid":  # LoCon keeps its kernel's axes, and LoHa and LoKr flatten them
            up = up.reshape(*up.shape, *[1] * len(product.kernel))
            down = down.reshape(len(down), -1, *product.kernel)
        for role, factor in zip(_BESIDE_CORE[core], (up, down), strict=True):
            result[role] = in_memory(role, factor.contiguous())
    for role in _failing_factors(result):
        result[role] = in_memory(role, result[role].load().flatten(1))
    return {role: result[_plain(role)] for role in tensors if _plain(role) in result}


def _plain(role: str) -> str:
    """Returns a role without the name of its method, which a module's tensors have before it."""
    return role.rpartition(" ")[2]


def _failing_cores(tensors: ModuleTensors) -> list[str]:
    """Lists the Tucker cores that have to be multiplied into their neighbours.

    ComfyUI takes a square core of a 2-D kernel, in LoCon or in both halves of LoHa. In LoKr, the
    Kronecker product fails on the strides that the core leaves.
    """
    cores = [role for role in _BESIDE_CORE if role in tensors]
    shapes = (tensors[role].shape for role in cores)
    is_plain = all(len(shape) == 4 and shape[0] == shape[1] for shape in shapes)
    return [] if is_plain and cores in (["mid"], ["hada_t1", "hada_t2"]) else cores


def _failing_factors(tensors: ModuleTensors) -> list[str]:
    """Lists the factors of LoHa and LoKr that ComfyUI takes only as matrices, but are not."""
    return [
        role
        for role, tensor in tensors.items()
        if role.startswith(("hada_w", "lokr_w")) and len(tensor.shape) > 2
        if (role, len(tensor.shape)) != ("lokr_w2", 4)
    ]


def kohya_name_warnings(changes: Sequence[WeightUpdate]) -> Iterator[str]:
    """Yields warnings about the modules that ComfyUI does not find under kohya's names."""
    if bare := [change.name for change in changes if change.parameter]:
        yield (
            f"ComfyUI finds only layers and norms by kohya's names, and will skip {some(bare)}; "
            + _REMEDY
        )
    encoders = [c for c in changes if is_encoder(c.module_path.component) and not c.parameter]
    if lost := [change.name for change in encoders if not _is_found_in_kohya(change)]:
        yield (
            f"ComfyUI finds only some of a text encoder's layers by kohya's names, and will skip "
            f"{some(lost)}; {_REMEDY}"
        )
    if any(kind_of(change.module_path.module) is EncoderKind.OTHER for change in encoders):
        yield (
            "ComfyUI's releases of 2025 skip a language model under kohya's names, though today's "
            f"takes it; {_REMEDY}"
        )


def _is_found_in_kohya(change: WeightUpdate) -> bool:
    module = flat(change.module_path.module)
    if module == "text_projection":
        return change.prefix != "lora_te_"
    return kind_of(module) in (EncoderKind.T5, EncoderKind.OTHER) or bool(
        _CLIP_LAYER.fullmatch(module)
    )
