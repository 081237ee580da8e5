"""Heavy libraries, imported on first use so that `--help` and `inspect` start at once."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

__all__ = ["gguf", "huggingface_hub", "numpy", "regex", "torch", "transformers", "yaml"]


class _Deferred:
    """A proxy for a module, which imports it when one of its attributes is first used."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> object:
        module, inner = import_module(self._module), f"{self._module}.{name}"
        # A package that loads lazily has no attribute for a submodule that is not yet imported.
        if not hasattr(module, name) and hasattr(module, "__path__") and find_spec(inner):
            import_module(inner)
        value = getattr(module, name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    import gguf
    import huggingface_hub
    import numpy
    import regex
    import torch
    import transformers
    import yaml
else:
    gguf = _Deferred("gguf")
    huggingface_hub = _Deferred("huggingface_hub")
    numpy = _Deferred("numpy")
    regex = _Deferred("regex")
    yaml = _Deferred("yaml")
    transformers = _Deferred("transformers")
    torch = _Deferred("torch")
