"""Describes a dialect that adapters can be written in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.builder import Sheet
from lorafold.adapters.weight_updates import Change
from lorafold.architectures.core.name_tables import Naming


class Target(NamedTuple):
    name: str
    write: Callable[[Sequence[Change], Sheet], Adapter]
    has_original_names: Callable[[Naming], bool] = lambda _: False
    needs_dots: bool = True
    replaces: bool = (
        False  # it holds new values of any tensor, and the tokenizer that goes with them
    )
    adds: bool = False  # it holds differences of any tensor
    needs_config: bool = False  # of the base
    keeps_layout: bool = False  # no dialect was asked for, so the input's module names stay
