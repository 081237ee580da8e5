"""Merges, resizes, extracts, combines and converts LoRA adapters, from file to file.

The memory that a job takes does not grow with the model or the adapter, unless it returns the
tensors or trains a model. Only the names in `__all__` are public.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from lorafold.errors import LorafoldError

if TYPE_CHECKING:
    from lorafold.operations.combine import CombineReport, combine
    from lorafold.operations.compare.api import compare
    from lorafold.operations.compare.report import CompareReport
    from lorafold.operations.convert import ConvertReport, convert
    from lorafold.operations.each.report import EachReport
    from lorafold.operations.extract.api import extract
    from lorafold.operations.extract.report import ExtractReport
    from lorafold.operations.inspect.api import inspect
    from lorafold.operations.inspect.report import InspectReport
    from lorafold.operations.merge.api import merge
    from lorafold.operations.merge.report import MergeReport
    from lorafold.operations.metadata.api import metadata
    from lorafold.operations.metadata.report import MetadataReport
    from lorafold.operations.resize.api import ResizeReport, resize
    from lorafold.operations.shrink import ShrinkReport, shrink
    from lorafold.operations.verify.api import VerifyReport, verify

__all__ = [
    "CombineReport",
    "CompareReport",
    "ConvertReport",
    "EachReport",
    "ExtractReport",
    "InspectReport",
    "LorafoldError",
    "MergeReport",
    "MetadataReport",
    "ResizeReport",
    "ShrinkReport",
    "VerifyReport",
    "combine",
    "compare",
    "convert",
    "extract",
    "inspect",
    "merge",
    "metadata",
    "resize",
    "shrink",
    "verify",
]

_SINGLE_MODULES = ("combine", "convert", "shrink")  # the other commands are packages

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Imports a command when it is first used, so that the others cost nothing at start-up."""
        if name not in __all__:
            raise AttributeError(f"module 'lorafold' has no attribute {name!r}")
        command = name.removesuffix("Report").lower()
        module = command if command in _SINGLE_MODULES else f"{command}.api"
        return getattr(import_module(f"lorafold.operations.{module}"), name)

    def __dir__() -> list[str]:
        return __all__
