"""Translates the names of trainers that write PEFT's files for a model of their own making.

Tinker and Megatron stack the factors of experts, Unsloth keeps gpt-oss's experts in lists, and
Tinker has its own names for some layers. PEFT itself loads none of these on a transformers model.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from lorafold.adapters.adapter import Adapter, Module
from lorafold.adapters.expert_axis import ExpertFactors
from lorafold.architectures.core.alternative_names import NameIndex
from lorafold.architectures.core.experts import IN_LIST, NUMBERED_LAYERS
from lorafold.models.model import Model
from lorafold.storage.tensors import LazyTensor

TINKER, UNSLOTH, MEGATRON = "tinker", "unsloth", "megatron"
_STACK = re.compile(r"(.*\.experts)\.(w[123]|(?:gate|up|gate_up|down)_proj)")
_BY_NUMBER = {number: name for name, number in NUMBERED_LAYERS.items()}
_TINKER_HEAD = re.compile(r"(.*\.)?unembed_tokens\.weight")
_TINKER_LAYERS = re.compile(
    r"(unembed_tokens|experts\.w[123]|linear_attn\.in_proj_[qkv]|mixer\.gate_proj)$"
)
_TINKER_ATTENTION = re.compile(r"(?<=\d)\.attn(?=\.[qkvo]_proj\.weight$)")  # in gpt-oss
_UNSLOTH_ROUTER = re.compile(r"(?<=\.mlp\.router)\.linear(?=\.(weight|bias)$)")


def is_placeholder(stem: str, tensors: Mapping[str, LazyTensor]) -> bool:
    """Says whether a module is the empty one that Tinker saves for experts that have no gate."""
    return bool(_STACK.fullmatch(stem)) and not any(tensor.count for tensor in tensors.values())


def has_expert_axis(stem: str, tensors: Mapping[str, LazyTensor]) -> bool:
    """Says whether a module's factors hold all experts of a layer, along their first axis."""
    return bool(_STACK.fullmatch(stem)) and any(len(t.shape) == 3 for t in tensors.values())


def stack_name(stem: str) -> str:
    """Returns transformers' name for the experts' layer that a module with such an axis changes."""
    parent, _, layer = stem.rpartition(".")
    if layer == "w1" and parent.endswith(".mixer.experts"):  # Nemotron's experts have no gate
        return f"{parent}.up_proj"
    return f"{parent}.{_BY_NUMBER.get(layer, layer)}"


def translated(adapter: Adapter) -> Adapter:
    """Returns the adapter with transformers' names, and with its trainer's name as the dialect."""
    parameters = [module.parameter for module in adapter.modules]
    has_short_names = any(map(_TINKER_ATTENTION.search, parameters))
    gpt_oss = replace(adapter.training, model_type="gpt_oss")
    if any(_TINKER_LAYERS.search(module.name) for module in adapter.modules):
        modules = tuple(map(_from_tinker, adapter.modules))
        training = gpt_oss if has_short_names else adapter.training
        return replace(adapter, dialect=TINKER, modules=modules, training=training)
    if any(isinstance(module.update, ExpertFactors) for module in adapter.modules):
        return replace(adapter, dialect=MEGATRON)
    router = next(filter(_UNSLOTH_ROUTER.search, parameters), None)
    if router or any(map(IN_LIST.fullmatch, parameters)):
        cause = router and f"the files do not say what type of layer {router} is in transformers"
        return replace(
            adapter, dialect=UNSLOTH, training=gpt_oss, bind=_bind, open_without_base=cause
        )
    return replace(adapter, bind=_bind) if has_short_names else adapter


def _from_tinker(module: Module) -> Module:
    if _TINKER_HEAD.fullmatch(module.parameter) or module.parameter == "model.lm_head.weight":
        return replace(module, parameter="lm_head.weight")
    return replace(module, parameter=_TINKER_ATTENTION.sub(".self_attn", module.parameter))


def _bind(model: Model, adapter: Adapter) -> tuple[Model, Adapter]:
    """Takes transformers' name for a layer where the base has that one, and not the trainer's."""
    index = NameIndex(model.weights, model.label)

    def renamed(module: Module) -> Module:
        name = _UNSLOTH_ROUTER.sub("", _TINKER_ATTENTION.sub(".self_attn", module.parameter))
        if name == module.parameter or index.find(module.parameter) or not index.find(name):
            return module
        return replace(module, parameter=name)

    return model, replace(adapter, modules=tuple(map(renamed, adapter.modules)))
