"""Chooses the layers of a transformers model that its loaders can take quantised."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lorafold.architectures.core.blocks import is_in_block
from lorafold.architectures.generic import LLAMA_STYLE
from lorafold.deferred import transformers
from lorafold.errors import UnsupportedError
from lorafold.merging.planning import MergePlan
from lorafold.models.loading.parameters import ParameterKind
from lorafold.models.loading.skeleton import NoSkeletonError, Skeleton
from lorafold.models.model import BUFFERS, CONFIG, updated
from lorafold.wording import counted, some

Shape = tuple[int, ...]

_TOWER = re.compile(r"vision|visual|audio|multi_?modal|image")
_ROUTER = re.compile(r"(^|\.)(gate|shared_expert_gate|router)(\.|$)")
_ENOUGH = 0.95  # the share of the weights that a larger group or block must still divide


@dataclass(frozen=True)
class LinearLayer:
    """A module that a loader would quantise, unless the config names it as an exception."""

    names: tuple[str, ...]  # in memory, and then on disk if that differs
    weights: dict[str, Shape]  # the stored matrices, which are several for experts
    is_suitable: bool  # it is in a block, and is only ever called

    @property
    def count(self) -> int:
        """The number of its weights."""
        return sum(height * width for height, width in self.weights.values())


@dataclass(frozen=True)
class LayerChoice:
    """The weights to quantise, the size of their groups, and the modules that stay as they are."""

    size: int
    weights: dict[str, Shape]
    others: list[str]
    warnings: tuple[str, ...]


def is_router(module: str) -> bool:
    """Says whether a module's name is that of a layer which chooses or weighs experts."""
    return bool(_ROUTER.search(module))


def choose_layers(
    plan: MergePlan, option: str, sizes: Sequence[int], fits: Callable[[Shape, int], bool]
) -> LayerChoice:
    """Returns the layers for `--quantize`, and the first of `sizes` that nearly all of them fit."""
    label, layers = plan.model.label, _layers(plan, option)
    suitable = [layer for layer in layers if layer.is_suitable]
    fitting = {
        size: [own for own in suitable if all(fits(s, size) for s in own.weights.values())]
        for size in sizes
    }
    counts = {size: sum(layer.count for layer in own) for size, own in fitting.items()}
    if not (most := max(counts.values())):
        cause = f"whose sizes are multiples of {sizes[-1]}" if suitable else "in its blocks"
        raise UnsupportedError(
            f"{label} has no plain linear layers {cause}, and transformers loads only those as "
            f"{option}; convert it to GGUF with llama.cpp, or leave out --quantize"
        )
    size = next(size for size in sizes if counts[size] >= _ENOUGH * most)
    chosen = {layer.names for layer in fitting[size]}
    odd = [layer.names[0] for layer in suitable if layer.names not in chosen]
    warning = f"{option} leaves out {counted(len(odd), 'layer')} that {size} does not divide"
    return LayerChoice(
        size,
        {key: shape for layer in fitting[size] for key, shape in layer.weights.items()},
        list(dict.fromkeys(n for own in layers if own.names not in chosen for n in own.names)),
        (f"--quantize {warning}: {some(odd)}",) if odd else (),
    )


def _layers(plan: MergePlan, option: str) -> list[LinearLayer]:
    """Lists the model's linear layers. Llama's names show them without importing transformers."""
    model = replace(plan.model, config=updated(plan.model.config, plan.config_changes))
    if not model.model_type:
        raise UnsupportedError(
            f"--quantize {option} needs a model of transformers, and {model.label} has no {CONFIG} "
            "that names its model type; give the model's folder as the base"
        )
    specs = {name: recipe.spec for name, recipe in plan.recipes.items()}
    if all(LLAMA_STYLE.fullmatch(name) or BUFFERS.search(name) for name in specs):
        return [LinearLayer(("lm_head",), {}, False)] + [
            LinearLayer((name.removesuffix(".weight"),), {name: spec.shape}, True)
            for name, spec in specs.items()
            if name.endswith("_proj.weight")
        ]
    try:
        skeleton = Skeleton(model)
    except NoSkeletonError as error:
        raise UnsupportedError(
            f"--quantize {option} must know which layers of {model.label} are linear, but {error}; "
            "pass --like with a quantised copy of this base instead"
        ) from None
    kept_wide = getattr(transformers, skeleton.architecture)._keep_in_fp32_modules or ()
    layouts, layers = skeleton.layouts(specs), []
    stacks: dict[str, dict[str, Shape]] = {}
    for name, parameter in skeleton.parameters.items():
        module, layout = name.rpartition(".")[0], layouts.get(name)
        stored = {key: specs[key].shape for key in (layout.sources if layout else ())}
        if parameter.kind is ParameterKind.STACK and stored:
            _require_separate_experts(stored, model.label, option)
            stacks[module] = stacks.get(module, {}) | stored
        elif parameter.kind in (ParameterKind.LINEAR, ParameterKind.MATRIX):
            is_plain = parameter.kind is ParameterKind.LINEAR and parameter.suits_lora
            is_plain = is_plain and bool(layout and layout.is_copy)
            is_wide = any(f".{word}." in f".{name}" for word in kept_wide)
            is_core = is_in_block(name) and not _TOWER.search(name) and not is_router(module)
            names = (module, *(key.removesuffix(".weight") for key in stored))
            layers.append(LinearLayer(names, stored, is_plain and is_core and not is_wide))
    for module, stored in stacks.items():
        names = (module, *(key.removesuffix(".weight") for key in stored))
        layers.append(LinearLayer(names, stored, not _TOWER.search(module)))
    return layers


def _require_separate_experts(stored: dict[str, Shape], label: str, option: str) -> None:
    if stack := next((key for key, shape in stored.items() if len(shape) != 2), None):
        raise UnsupportedError(
            f"{label} stores its experts in stacks, such as {stack}, which --quantize {option} "
            "cannot write; pass --like with a quantised copy of this base instead"
        )
