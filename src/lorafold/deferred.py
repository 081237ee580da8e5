"""Heavy libraries, imported on first use so that `--help` and `inspect` start at once."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["gguf", "huggingface_hub", "numpy", "regex", "torch", "transformers", "yaml"]


class _Deferred:
    """A proxy for a module, which imports it when one of its attributes is first used."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> object:
        value = getattr(import_module(self._module), name)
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
