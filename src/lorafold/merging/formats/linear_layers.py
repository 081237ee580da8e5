"""Chooses the layers of a transformers model that its loaders can take quantised."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from lorafold.architectures.core.blocks import is_in_block
from lorafold.architectures.generic import LLAMA_STYLE
from lorafold.errors import UnsupportedError
from lorafold.merging.formats.loader_limits import LoaderLimits
from lorafold.merging.planning import MergePlan
from lorafold.models.loading.model_types import loads_as_stored
from lorafold.models.loading.parameters import ParameterKind
from lorafold.models.loading.skeleton import NoSkeletonError
from lorafold.models.model import BUFFERS, CONFIG, updated
from lorafold.storage.tensors import TensorSpec
from lorafold.wording import counted, some

Shape = tuple[int, ...]

_TOWER = re.compile(r"vision|visual|audio|multi_?modal|image")
_ROUTER = re.compile(r"(^|\.)(gate|shared_expert_gate|router)(\.|$)")
_ENOUGH = 0.95  # the share of the weights that a larger group or block must still divide


@dataclass(frozen=True)
class LinearFormat:
    """What a format of `--quantize` asks of a layer."""

    name: str
    sizes: Sequence[int]  # of its groups or blocks, from the most usual down
    fits: Callable[[Shape, int], bool]  # says whether a size divides a matrix
    unloadable: Callable[[LoaderLimits], set[str]]  # the layers that transformers fails on
    needs_all_experts: bool = False  # transformers takes any experts for quantised ones


@dataclass(frozen=True)
class LinearLayer:
    """A module that a loader would quantise, unless the config names it as an exception."""

    names: tuple[str, ...]  # in memory, and then on disk if that differs
    weights: dict[str, Shape]  # the stored matrices
    is_wanted: bool  # it is in a block of the language model, and is no router
    is_loadable: bool = True
    holds_experts: bool = False

    @property
    def count(self) -> int:
        """The number of its weights."""
        return sum(map(math.prod, self.weights.values()))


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


def choose_layers(plan: MergePlan, target: LinearFormat) -> LayerChoice:
    """Returns the layers for `--quantize`, and the first size that nearly all of them fit."""
    layers = _layers(plan, target)
    wanted = [layer for layer in layers if layer.is_wanted]
    required = [layer for layer in wanted if layer.holds_experts and target.needs_all_experts]
    fitting = {
        size: [layer for layer in wanted if _fits(layer, target, size)]
        for size in target.sizes
        if all(_fits(layer, target, size) for layer in required)
    }
    counts = {size: sum(layer.count for layer in own) for size, own in fitting.items()}
    if not (most := max(counts.values(), default=0)):
        cause = "its blocks have no plain linear layers that transformers can load in that format"
        if any(layer.is_loadable for layer in wanted):
            cause = f"the sizes of its layers are not multiples of {target.sizes[-1]}"
        raise UnsupportedError(
            f"{plan.model.label} cannot be quantised to {target.name}, since {cause}; try another "
            "--quantize, or convert it to GGUF with llama.cpp"
        )
    size = next(size for size, count in counts.items() if count >= _ENOUGH * most)
    chosen = {layer.names for layer in fitting[size]}
    causes = {
        True: f"whose size the group size {size} does not divide",
        False: "that transformers cannot load in that format",
    }
    left = [layer for layer in wanted if layer.names not in chosen]
    warnings = tuple(
        f"--quantize {target.name} leaves out {counted(len(names), 'layer')} {cause}: {some(names)}"
        for is_loadable, cause in causes.items()
        if (names := [layer.names[0] for layer in left if layer.is_loadable == is_loadable])
    )
    weights = {key: shape for layer in fitting[size] for key, shape in layer.weights.items()}
    others = (name for layer in layers if layer.names not in chosen for name in layer.names)
    return LayerChoice(size, weights, list(dict.fromkeys(others)), warnings)


def _fits(layer: LinearLayer, target: LinearFormat, size: int) -> bool:
    return layer.is_loadable and all(target.fits(shape, size) for shape in layer.weights.values())


def _layers(plan: MergePlan, target: LinearFormat) -> list[LinearLayer]:
    """Lists the model's linear layers. Llama's names show them without importing transformers."""
    model = replace(plan.model, config=updated(plan.model.config, plan.config_changes))
    if not model.model_type:
        raise UnsupportedError(
            f"--quantize {target.name} needs a model of transformers, and {model.label} has no "
            f"{CONFIG} that names its model type; give the model's folder as the base"
        )
    specs = {name: recipe.spec for name, recipe in plan.recipes.items()}
    has_llamas_names = all(LLAMA_STYLE.fullmatch(name) or BUFFERS.search(name) for name in specs)
    if not (has_llamas_names and loads_as_stored(model)):
        try:
            return list(_in_transformers(LoaderLimits(model), specs, model.label, target))
        except NoSkeletonError as error:
            if not has_llamas_names:
                raise UnsupportedError(
                    f"--quantize {target.name} must know which layers of {model.label} are linear, "
                    f"but {error}; pass --like with a quantised copy of this base instead"
                ) from None
    projections = [
        LinearLayer((name.removesuffix(".weight"),), {name: spec.shape}, True)
        for name, spec in specs.items()
        if name.endswith("_proj.weight") and len(spec.shape) == 2
    ]
    return [*projections, LinearLayer(("lm_head",), {}, False)]


def _in_transformers(
    skeleton: LoaderLimits, specs: Mapping[str, TensorSpec], label: str, target: LinearFormat
) -> Iterator[LinearLayer]:
    layouts, unloadable = skeleton.layouts(specs), target.unloadable(skeleton)
    stacks: dict[str, dict[str, Shape]] = {}
    for name, parameter in skeleton.parameters.items():
        module, layout = name.rpartition(".")[0], layouts.get(name)
        stored = {key: specs[key].shape for key in (layout.sources if layout else ())}
        if parameter.kind is ParameterKind.STACK and stored:
            stacks[module] = stacks.get(module, {}) | stored
        elif parameter.kind in (ParameterKind.LINEAR, ParameterKind.MATRIX):
            is_core = is_in_block(name) and not _TOWER.search(name) and not is_router(module)
            is_plain = parameter.suits_lora and bool(layout and layout.is_copy)
            yield LinearLayer(
                _names(module, stored),
                stored,
                is_wanted=is_core and parameter.kind is ParameterKind.LINEAR,
                is_loadable=is_plain and module not in unloadable,
            )
    for module, stored in stacks.items():
        if stack := next((key for key, shape in stored.items() if len(shape) != 2), None):
            raise UnsupportedError(
                f"{label} stores its experts in stacks, such as {stack}, which --quantize "
                f"{target.name} cannot write; pass --like with a quantised copy of this base"
            )
        yield LinearLayer(_names(module, stored), stored, True, holds_experts=True)


def _names(module: str, keys: Iterable[str]) -> tuple[str, ...]:
    return module, *(key.removesuffix(".weight") for key in keys)
