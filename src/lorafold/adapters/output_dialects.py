"""Describes a dialect that adapters can be written in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.builder import AdapterBuilder
from lorafold.adapters.weight_updates import WeightUpdate
from lorafold.architectures.core.name_tables import NameTable


@dataclass(frozen=True, kw_only=True)
class OutputDialect:
    """A dialect that adapters can be written in: its writer, and what its files can hold."""

    name: str  # as `--to` takes it
    write: Callable[[Sequence[WeightUpdate], AdapterBuilder], Adapter]
    nearest_for: tuple[str, ...] = ()  # dialects that are only read, and by default become this
    # Whether it gives a family's modules their original names, rather than those of diffusers.
    has_original_names: Callable[[NameTable], bool] = lambda _: False
    needs_dots: bool = True  # its names have dots, which flattened names do not show
    replaces: bool = False  # it holds new values of any tensor, and a tokenizer to go with them
    adds: bool = False  # it holds differences of any tensor
    needs_config: bool = False  # its writer reads the base's config
    keeps_layout: bool = False  # no dialect was asked for, so the input's module names stay
