"""The levels that torch's wrappers add to the names of a model that is compiled or distributed."""

import re

# `torch.compile`, activation checkpointing, FSDP and Lightning; and, at the start, DDP. In a
# config's regular expressions the dot may be escaped.
_WRAPPERS = re.compile(
    r"(?<![a-zA-Z0-9_])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module"
    r"|_forward_module)\\?\."
)
_PARALLEL = re.compile(r"^(\^?)(?:module\\?\.)+")


def unwrapped(name: str) -> str:
    """Returns a dotted name, or a pattern for one, as the model without its wrappers has it."""
    if "module" not in name and "_orig_mod" not in name:
        return name
    return _PARALLEL.sub(r"\1", _WRAPPERS.sub("", name))
