"""Describes a dialect that adapters can be written in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.builder import AdapterBuilder
from lorafold.adapters.weight_updates import WeightUpdate
from lorafold.architectures.core.name_tables import NameTable


class OutputDialect(NamedTuple):
    name: str
    write: Callable[[Sequence[WeightUpdate], AdapterBuilder], Adapter]
    has_original_names: Callable[[NameTable], bool] = lambda _: False
    needs_dots: bool = True
    replaces: bool = (
        False  # it holds new values of any tensor, and the tokenizer that goes with them
    )
    adds: bool = False  # it holds differences of any tensor
    needs_config: bool = False  # of the base
    keeps_layout: bool = False  # no dialect was asked for, so the input's module names stay
