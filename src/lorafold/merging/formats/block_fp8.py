"""Makes the template for transformers' fp8, which has a scale for each square block of a weight."""

from __future__ import annotations

from lorafold.merging.formats.linear_layers import LinearFormat, choose_layers
from lorafold.merging.formats.loader_limits import LoaderLimits
from lorafold.merging.formats.templates import Template, made_up, zeros
from lorafold.merging.planning import MergePlan

# Kernels are tuned for blocks of 128. Without a GPU, transformers decodes only whole blocks.
_FORMAT = LinearFormat(
    "fp8",
    sizes=(128, 64, 32, 16),
    fits=lambda shape, size: not any(length % size for length in shape),
    unloadable=LoaderLimits.never_replaced,
)


def template(plan: MergePlan) -> Template:
    """Returns the template in which the linear layers of a model's blocks are fp8."""
    choice = choose_layers(plan, _FORMAT)
    packed = {}
    for name, shape in choice.weights.items():
        blocks = tuple(length // choice.size for length in shape)
        specs = {name: ("float8_e4m3fn", shape), f"{name}_scale_inv": ("float32", blocks)}
        packed[name] = zeros(plan.model.label, specs)
    settings = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [choice.size, choice.size],
        "modules_to_not_convert": choice.others,
    }
    return Template(made_up(plan, packed, settings), choice.warnings)
