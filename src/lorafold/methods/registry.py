"""Lists the adapter methods, and finds the one that a module's tensors or a PEFT config show."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import chain

from lorafold.errors import InputError
from lorafold.methods import adalora, diag_oft, glora, ia3, loha, lokr, lora, oft, peft_glora
from lorafold.methods.keys import KeyGroups
from lorafold.methods.method import SHARED_ROLES, AdapterMethod, ModuleTensors
from lorafold.storage.tensors import LazyTensor

# Where the keys of a module in a single file fit several methods, the first of them reads it.
METHODS: tuple[AdapterMethod, ...] = (
    lora.METHOD,
    adalora.METHOD,
    loha.METHOD,
    lokr.METHOD,
    oft.METHOD,
    diag_oft.METHOD,
    ia3.METHOD,
    ia3.LYCORIS_METHOD,
    glora.METHOD,
    peft_glora.METHOD,
)


def single_file_endings() -> dict[str, str]:
    """Returns the key ending of every method's qualified roles, in kohya's and like files."""
    return dict(chain.from_iterable(m.qualified(m.endings).items() for m in METHODS))


def claim_companions(groups: KeyGroups) -> None:
    """Moves into each module of a single file the tensors that are its method's only beside it."""
    for method in (method for method in METHODS if method.companion_endings):
        telling = method.qualified(method.endings).keys()
        for role, ending in method.qualified(method.companion_endings).items():
            for stem, tensors in groups.modules.items():
                if stem + ending in groups.others and not telling.isdisjoint(tensors):
                    tensors[role] = groups.others.pop(stem + ending)


def copied_endings() -> dict[str, str]:
    """Returns the key ending of each qualified role that is copied to kohya and ComfyUI."""
    return dict(chain.from_iterable(m.qualified(m.copied_endings).items() for m in METHODS))


def method_with_peft_type(peft_type: str) -> AdapterMethod | None:
    """Returns the method that a PEFT config names, or None if lorafold lacks it."""
    return next((method for method in METHODS if method.peft_type == peft_type), None)


def method_with_peft_ending(ending: str) -> AdapterMethod | None:
    """Returns the first method whose keys in a PEFT folder may have that ending, if any."""
    return next((method for method in METHODS if _role_of(ending, method.peft_endings)), None)


def method_in_single_file(
    module: str, tensors: ModuleTensors
) -> tuple[AdapterMethod, dict[str, LazyTensor]]:
    """Returns the first method that has all of a module's keys, and the tensors by its roles.

    `tensors` are by the first role of any method that fits each key. A mixture of two methods is
    refused.
    """
    own = {role: tensor for role, tensor in tensors.items() if role not in SHARED_ROLES}
    for method in METHODS:
        endings = method.qualified(method.endings)
        if own.keys() <= endings.keys() | method.qualified(method.companion_endings).keys():
            return method, dict(tensors)
        roles = {old: _role_of(t.name.removeprefix(module), endings) for old, t in own.items()}
        if all(roles.values()):
            return method, {roles.get(role) or role: tensor for role, tensor in tensors.items()}
    by_method = {role.rpartition(" ")[0] or lora.METHOD.name: t for role, t in own.items()}
    forms = " and ".join(f"{tensor.name} is {name}" for name, tensor in by_method.items())
    raise InputError(
        f"{next(iter(own.values())).origin} gives one module two forms: {forms}; save each "
        "adapter in a file of its own"
    )


def _role_of(ending: str, endings: Mapping[str, str]) -> str | None:
    return next((role for role, pattern in endings.items() if re.fullmatch(pattern, ending)), None)
