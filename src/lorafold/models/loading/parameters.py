"""Tells from a model's modules how PEFT can attach a LoRA to each parameter."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from importlib import import_module
from typing import Any

from lorafold.architectures.generic import EXPERT_STACKS
from lorafold.architectures.registry import model_type_named
from lorafold.deferred import torch

# Layers, as `ParentClass.attribute`, whose parent reads their weight or stride instead of only
# calling them. PEFT's wrapper is then bypassed, or fails.
_BYPASSED = re.compile(
    r"Mixer\.(conv1d|dt_proj)$|^MultiheadAttention\.|^DisentangledSelfAttention\.in_proj$"
    r"|Router\.classifier$|^LSHSelfAttention\.|^MobileBertLMPredictionHead\.|AltUp\.\w+_coefs$"
    r"|(Encoder|AudioModel)\.conv[12]$|RecurrentBlock\.conv_1d$"
)
_ORDINARY_SUBCLASSES = frozenset({"FalconLinear"})  # with their own `forward`, but the same result


class ParameterKind(Enum):
    """The kinds of parameter that PEFT treats differently."""

    LINEAR = auto()
    CONV1D = auto()  # GPT-2's linear layer, which stores (in, out)
    CONVOLUTION = auto()
    EMBEDDING = auto()
    MATRIX = auto()  # reached only through `target_parameters`, as a router's weight is
    STACK = auto()  # likewise, with a matrix for each expert
    OTHER = auto()


@dataclass(frozen=True, kw_only=True)
class Parameter:
    """A parameter or buffer of a model in memory, with what PEFT can do to it."""

    shape: tuple[int, ...]
    kind: ParameterKind
    aliases: tuple[str, ...] = ()  # the other names of the same tensor
    suits_lora: bool = False  # a LoRA on it acts exactly as a change of its value would
    is_transposed: bool = False  # a stack that PEFT takes for (experts, in, out)


def parameters_of(network: Any) -> dict[str, Parameter]:
    """Describes every entry of a model's state dict, in order."""
    tensors = network.state_dict(keep_vars=True)
    names: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), []).append(name)
    modules = dict(network.named_modules(remove_duplicate=False))
    stacks = Counter(name.rpartition(".")[0] for name, t in tensors.items() if t.ndim == 3)
    found = {}
    for name, tensor in tensors.items():
        path, _, attribute = name.rpartition(".")
        module = modules.get(path)
        kind = _kind(module, path, attribute, tensor)
        aliases = tuple(other for other in names[id(tensor)] if other != name)
        # PEFT's keys omit the parameter's name, so several stacks must have the usual ones.
        is_ambiguous = (
            kind is ParameterKind.STACK and stacks[path] > 1 and attribute not in EXPERT_STACKS
        )
        suits = not (aliases or is_ambiguous or kind is ParameterKind.OTHER)
        suits = suits and not any(_obstacles(network, modules, path, kind))
        is_transposed = kind is ParameterKind.STACK and bool(
            getattr(module, "is_transposed", False)
        )
        found[name] = Parameter(
            shape=tuple(tensor.shape),
            kind=kind,
            aliases=aliases,
            suits_lora=suits,
            is_transposed=is_transposed,
        )
    return found


def _has_own_forward(module: Any) -> bool:
    """Tells whether a subclass of one of torch's layers may compute something else."""
    return (
        not type(module).forward.__module__.startswith("torch.")
        and type(module).__name__ not in _ORDINARY_SUBCLASSES
    )


def _kind(module: Any, path: str, attribute: str, tensor: torch.Tensor) -> ParameterKind:
    nn = torch.nn
    if not path or not isinstance(tensor, nn.Parameter) or ".parametrizations." in f".{path}":
        return ParameterKind.OTHER
    if attribute == "weight":
        if isinstance(module, nn.Linear) and not _has_own_forward(module):
            return ParameterKind.LINEAR
        if isinstance(module, import_module("transformers.pytorch_utils").Conv1D):
            return ParameterKind.CONV1D
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            return ParameterKind.CONVOLUTION
        if isinstance(module, nn.Embedding):
            return ParameterKind.EMBEDDING
    if tensor.ndim == 3 and "expert" in (path + type(module).__name__).lower():
        return ParameterKind.OTHER if "bias" in attribute else ParameterKind.STACK
    return (
        ParameterKind.MATRIX if tensor.ndim == 2 and attribute == "weight" else ParameterKind.OTHER
    )


def _obstacles(
    network: Any, modules: dict[str, Any], path: str, kind: ParameterKind
) -> Iterator[bool]:
    """Tests each reason for which a LoRA may not act as a change of the weight would."""
    module = modules[path]
    parent, _, attribute = path.rpartition(".")
    yield bool(_BYPASSED.search(f"{type(modules[parent]).__name__}.{attribute}"))
    yield attribute in model_type_named(network.config.model_type).refused_by_peft
    # PEFT's own convolution pads with zeros, and knows no groups
    if kind is ParameterKind.CONVOLUTION:
        yield module.groups > 1 or module.padding_mode != "zeros" or _has_own_forward(module)
    # nothing shows that another module's weight is used in its `forward`
    if kind is ParameterKind.MATRIX:
        yield not isinstance(module, torch.nn.Linear)
