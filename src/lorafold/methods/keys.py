"""Splits an adapter's keys into the module that each belongs to and its role there."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from lorafold.errors import InputError, UnsupportedError
from lorafold.storage.tensors import LazyTensor


@dataclass(frozen=True)
class KeyGroups:
    modules: dict[str, dict[str, LazyTensor]]  # by the key's stem, then by role
    others: dict[str, LazyTensor]


def group_by_module(tensors: Mapping[str, LazyTensor], roles: Mapping[str, str]) -> KeyGroups:
    """`roles` maps each role to a regex for the endings of its keys."""
    endings = "|".join(f"(?P<{role}>{ending})" for role, ending in roles.items())
    pattern = re.compile(f"(?:{endings})$")
    groups = KeyGroups({}, {})
    for key, tensor in tensors.items():
        found = pattern.search(key)
        if not found or not found.lastgroup:
            groups.others[key] = tensor
            continue
        module = groups.modules.setdefault(key[: found.start()], {})
        first = module.setdefault(found.lastgroup, tensor)
        if first is not tensor:
            raise InputError(
                f"{tensor.origin} holds both {first.name} and {tensor.name}; "
                "save each adapter in a file of its own"
            )
        if not tensor.dtype.is_float and found.lastgroup != "alpha":
            raise UnsupportedError(f"{tensor.origin}: {key} is {tensor.dtype.name}, not a float")
    return groups


def require_roles(tensors: Mapping[str, LazyTensor], *roles: str) -> list[LazyTensor]:
    if missing := [role for role in roles if role not in tensors]:
        present = next(iter(tensors.values()))
        raise InputError(
            f"{present.origin} has {present.name} but not the {missing[0]} tensor that goes with "
            "it; the file is incomplete"
        )
    return [tensors[role] for role in roles]
