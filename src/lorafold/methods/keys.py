"""Splits an adapter's keys into the module that each belongs to and its role there."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from lorafold.errors import InputError, MismatchError, UnsupportedError
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import shape_text, some

# A regex for the adapter's own name, which the keys of a raw PEFT state dict have after the role.
ADAPTER_NAME = r"(?:\.(?!weight$|bias$)[^.]+)?"


@dataclass(frozen=True)
class KeyGroups:
    """An adapter's tensors, sorted into those of each module and those that belong to none."""

    modules: dict[str, dict[str, LazyTensor]]  # by the key's stem, then by role
    others: dict[str, LazyTensor]


def group_by_module(tensors: Mapping[str, LazyTensor], roles: Mapping[str, str]) -> KeyGroups:
    """Sorts an adapter's tensors by their module and their role, such as `up` or `alpha`.

    `roles` maps each role to a regex for the endings of its keys. What precedes the ending is the
    module's name. Every tensor but an alpha or another scalar has to be of a float type.
    """
    role_of = {f"role{number}": role for number, role in enumerate(roles)}
    endings = "|".join(f"(?P<{group}>{roles[role]})" for group, role in role_of.items())
    # No ending begins in the middle of a word, and not trying them there saves most of the time.
    pattern = re.compile(f"(?:^|(?![a-zA-Z0-9]))(?:{endings})$")
    groups = KeyGroups({}, {})
    for key, tensor in tensors.items():
        found = pattern.search(key)
        if not found or not found.lastgroup:
            groups.others[key] = tensor
            continue
        module = groups.modules.setdefault(key[: found.start()], {})
        first = module.setdefault(role := role_of[found.lastgroup], tensor)
        if first is not tensor:
            raise InputError(
                f"{tensor.origin} holds both {first.name} and {tensor.name}; "
                "save each adapter in a file of its own"
            )
        if not tensor.dtype.is_float and role != "alpha" and tensor.shape:
            raise UnsupportedError(
                f"{tensor.origin}: {key} is {tensor.dtype.name}, not a float; save the adapter in "
                "float32, bfloat16 or float16"
            )
    return groups


def require_roles(tensors: Mapping[str, LazyTensor], *roles: str) -> list[LazyTensor]:
    """Returns a module's tensors of those roles, and refuses a file that lacks one."""
    if missing := [role for role in roles if role not in tensors]:
        present = next(iter(tensors.values()))
        raise InputError(
            f"{present.origin} has {present.name} but not the {missing[0]} tensor that goes with "
            "it; the file is incomplete, so download or save it again"
        )
    return [tensors[role] for role in roles]


def two_forms_error(*tensors: LazyTensor) -> InputError:
    """Returns the error for tensors of one module that cannot belong together."""
    return InputError(
        f"{tensors[0].origin} gives one module two forms: {some([t.name for t in tensors])}; "
        "save each adapter in a file of its own"
    )


def misshapen_error(tensor: LazyTensor, expected: str) -> InputError:
    """Returns the error for a tensor whose shape is not one that its method saves."""
    return InputError(
        f"{tensor.origin}: {tensor.name} is {shape_text(tensor.shape)}, but should hold "
        f"{expected}; the file is damaged, or was saved as ZeRO-3 or FSDP shards without gathering"
    )


def misfit_error(tensor: LazyTensor, layer: tuple[int, ...]) -> MismatchError:
    """Returns the error for a module's tensor that does not go with the shape of its weight."""
    return MismatchError(
        f"{tensor.origin}: {tensor.name} is {shape_text(tensor.shape)}, which does not fit its "
        f"weight in the base ({shape_text(layer)}); was it trained on another model?"
    )


def shape_error(*factors: LazyTensor) -> InputError:
    """Returns the error for factors whose shapes cannot be multiplied."""
    shapes = " and ".join(f"{factor.name} ({shape_text(factor.shape)})" for factor in factors)
    cause = "they cannot be multiplied"
    if not all(factor.count and len(factor.shape) > 1 for factor in factors):
        cause += "; were they saved as ZeRO-3 or FSDP shards, without gathering?"
    return InputError(f"{factors[0].origin} has the factors {shapes}, but {cause}")
