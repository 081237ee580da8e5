"""Makes the template for transformers' fp8, which has a scale for each square block of a weight."""

from __future__ import annotations

from lorafold.errors import UnsupportedError
from lorafold.merging.formats.linear_layers import choose_layers
from lorafold.merging.formats.templates import Template, made_up, zeros
from lorafold.merging.planning import MergePlan

# Kernels are tuned for the first. Without a GPU, transformers decodes only blocks that are whole.
_BLOCK_SIZES = (128, 64, 32, 16)
_OWN_LINEAR_CLASS = ("falcon",)  # model types whose layers transformers never replaces


def template(plan: MergePlan) -> Template:
    """Returns the template in which the linear layers of a model's blocks are fp8."""
    model = plan.model
    if model.model_type in _OWN_LINEAR_CLASS:
        raise UnsupportedError(
            f"{model.label} is a {model.model_type}, whose layers transformers does not run in "
            "fp8; use --quantize int8"
        )
    choice = choose_layers(
        plan, "fp8", _BLOCK_SIZES, lambda shape, size: not any(n % size for n in shape)
    )
    packed = {}
    for name, shape in choice.weights.items():
        blocks = tuple(length // choice.size for length in shape)
        specs = {name: ("float8_e4m3fn", shape), f"{name}_scale_inv": ("float32", blocks)}
        packed[name] = zeros(model.label, specs)
    settings = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [choice.size, choice.size],
        "modules_to_not_convert": choice.others,
    }
    return Template(made_up(plan, packed, settings), choice.warnings)
