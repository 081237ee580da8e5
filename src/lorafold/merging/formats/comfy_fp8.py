"""Makes the template for ComfyUI's scaled fp8, which has one scale for each linear layer.

It is the form with `scaled_fp8` and `scale_weight`, which old and new releases both load. An old
release would take the newer form's codes for the weights themselves.
"""

from __future__ import annotations

import re

from lorafold.architectures.core.architecture import LayerKind
from lorafold.architectures.core.blocks import is_in_block
from lorafold.architectures.core.components import DENOISER, NO_COMPONENT, T5, prefix_of
from lorafold.architectures.core.detection import DetectedLayout
from lorafold.architectures.core.identification import identify
from lorafold.architectures.core.layer_kinds import is_kind, may_be_embedding
from lorafold.architectures.core.name_tables import DIFFUSERS
from lorafold.errors import UnsupportedError
from lorafold.merging.formats.linear_layers import is_router
from lorafold.merging.formats.templates import Parts, Template, made_up, zeros
from lorafold.merging.planning import MergePlan

# A marker with two elements tells ComfyUI to multiply in 16 bits, since no input has a scale.
_MARKER, _MARKER_SHAPE = "scaled_fp8", (2,)
_CODES = "float8_e4m3fn"
_BESIDE_THE_BLOCKS = re.compile(r"(^|\.)(\w*_embed(der|ding)?|\w+_in|final_layer|head)\.")


def template(plan: MergePlan) -> Template:
    """Returns the template in which the linear layers of the denoiser's blocks are fp8.

    A lone T5 or language model counts as a denoiser, since ComfyUI loads those in this form too.
    """
    label = plan.model.label
    specs = {name: recipe.spec for name, recipe in plan.recipes.items()}
    detected = DetectedLayout.of(specs, label)
    if detected.is_known and identify(detected).layout == DIFFUSERS:
        raise UnsupportedError(
            f"{label} has diffusers' names, under which ComfyUI drops the scales of fp8; use the "
            "model's single file for ComfyUI as the base, or pass an fp8 file of it as --like"
        )
    components = (DENOISER,) if detected.has_prefix else (NO_COMPONENT, T5)
    packed: dict[str, Parts] = {}
    for name, (component, module, _) in detected.module_paths.items():
        spec = specs[name]
        is_matrix = len(spec.shape) == 2 and min(spec.shape) > 1 and spec.dtype.is_float
        if (
            is_matrix
            and component in components
            and name.endswith(".weight")
            and _is_linear(module)
        ):
            scale = name.removesuffix("weight") + "scale_weight"
            packed[name] = zeros(label, {name: (_CODES, spec.shape), scale: ("float32", ())})
    if not packed:
        raise UnsupportedError(
            f"{label} has no layers that ComfyUI loads as scaled fp8, which are the linear layers "
            "in the blocks of a denoiser, a T5 or a language model; leave out --quantize"
        )
    marker = (prefix_of(next(iter(packed))) if detected.has_prefix else "") + _MARKER
    return Template(
        made_up(plan, packed | {marker: zeros(label, {marker: (_CODES, _MARKER_SHAPE)})})
    )


def _is_linear(module: str) -> bool:
    """Says whether a module with a matrix is in a block, and is surely called as a linear layer."""
    is_table = may_be_embedding(module) and not module.rpartition(".")[2].isdecimal()
    is_other = is_table or is_kind(module, LayerKind.EMBEDDING) or is_router(module)
    return is_in_block(f"{module}.weight") and not is_other and not _BESIDE_THE_BLOCKS.match(module)
