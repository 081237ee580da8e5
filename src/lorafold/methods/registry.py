"""Lists the adapter methods, and finds the one that a module's tensors or a PEFT config show."""

from __future__ import annotations

from lorafold.methods import adalora, loha, lokr, lora
from lorafold.methods.keys import two_forms_error
from lorafold.methods.method import SHARED_ROLES, AdapterMethod, ModuleTensors

METHODS: tuple[AdapterMethod, ...] = (
    lora.METHOD,
    adalora.METHOD,
    loha.METHOD,
    lokr.METHOD,
)


def single_file_endings() -> dict[str, str]:
    """Returns the key ending of every method's roles in kohya's, ComfyUI's and like files."""
    return {role: ending for method in METHODS for role, ending in method.endings.items()}


def copied_endings() -> dict[str, str]:
    """Returns the key ending of each role that is copied to kohya's and ComfyUI's dialect."""
    return {role: ending for method in METHODS for role, ending in method.copied_endings.items()}


def peft_endings() -> dict[str, str]:
    """Returns the key ending of every method's roles in a PEFT folder."""
    return {role: ending for method in METHODS for role, ending in method.peft_endings.items()}


def method_with_peft_type(peft_type: str) -> AdapterMethod | None:
    """Returns the method that a PEFT config names, or None if lorafold lacks it."""
    return next((method for method in METHODS if method.peft_type == peft_type), None)


def method_with_peft_role(role: str) -> AdapterMethod:
    """Returns the first method that has a tensor of that role in a PEFT folder."""
    return next(method for method in METHODS if role in method.peft_endings)


def method_in_single_file(tensors: ModuleTensors) -> AdapterMethod:
    """Returns the method that one module's tensors belong to, and refuses a mixture of two."""
    found = {
        next(method.name for method in METHODS if role in method.endings): tensor
        for role, tensor in tensors.items()
        if role not in SHARED_ROLES
    }
    if len(found) > 1:
        raise two_forms_error(*found.values())
    return next((method for method in METHODS if method.name in found), lora.METHOD)
