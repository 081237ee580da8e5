"""Makes the templates for compressed-tensors' int4 and int8, whose activations stay in 16 bits."""

from __future__ import annotations

from lorafold.deferred import torch
from lorafold.merging.formats.linear_layers import LinearFormat, choose_layers
from lorafold.merging.formats.loader_limits import LoaderLimits
from lorafold.merging.formats.templates import Template, made_up, usual_dtype, zeros
from lorafold.merging.planning import MergePlan
from lorafold.storage.sources import in_memory

_GROUP_SIZES = (128, 64, 32, 16, 8)  # of int4, with the usual one first
_FORMAT = "pack-quantized"
_WORD_BITS = 32


def template(plan: MergePlan, bits: int) -> Template:
    """Returns the symmetric template: int4 with a scale for each group, or int8 for each row."""
    label, per_word, has_groups = plan.model.label, _WORD_BITS // bits, bits == 4
    target = LinearFormat(
        f"int{bits}",
        sizes=_GROUP_SIZES if has_groups else (per_word,),
        fits=lambda shape, size: not shape[1] % size,
        unloadable=LoaderLimits.needing_a_weight,
        needs_all_experts=True,
    )
    choice = choose_layers(plan, target)
    packed, scale_type = {}, usual_dtype(plan).name
    for name, (height, width) in choice.weights.items():
        specs = {
            f"{name}_packed": ("int32", (height, width // per_word)),
            f"{name}_scale": (scale_type, (height, width // choice.size if has_groups else 1)),
        }
        shape = in_memory(f"{name}_shape", torch.tensor([height, width]), label)
        packed[name] = zeros(label, specs) | {shape.name: shape}
    weights = {
        "num_bits": bits,
        "type": "int",
        "symmetric": True,
        "strategy": "group" if has_groups else "channel",
        "group_size": choice.size if has_groups else None,
        "dynamic": False,
    }
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None}
    settings = {
        "quant_method": "compressed-tensors",
        "format": _FORMAT,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group | {"format": _FORMAT}},
        "ignore": choice.others,
    }
    return Template(made_up(plan, packed, settings), choice.warnings)
