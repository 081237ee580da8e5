"""Heavy libraries, imported on first use so that `--help` and `inspect` start at once."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

__all__ = ["gguf", "huggingface_hub", "numpy", "regex", "torch", "transformers", "yaml"]

EXTRAS = {"calibrate": ("psutil", "transformers>=5"), "ray": ("ray>=2.40",)}  # as in pyproject.toml


def install_command(extra: str) -> str:
    """Returns the shell command that adds an extra's packages to the environment that runs this.

    It names the packages and not `lorafold[extra]`, since lorafold is on no package index.
    """
    packages = " ".join(f'"{name}"' if ">" in name else name for name in EXTRAS[extra])
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    if os.path.exists(Path(sys.prefix, "pipx_metadata.json")):
        return f"pipx inject {Path(sys.prefix).name} {packages}"
    if not find_spec("pip"):  # uv makes its environments without pip
        return f"uv pip install --python {python} {packages}"
    return f"{python} -m pip install {packages}"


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
