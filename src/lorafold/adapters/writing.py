"""The dialects that can be written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.changes import Change
from lorafold.adapters.dialects import gguf, mlx
from lorafold.adapters.dialects.diffusion.writing import write_comfy, write_diffusers, write_kohya
from lorafold.adapters.dialects.peft.writing import write_peft
from lorafold.adapters.sheets import Sheet
from lorafold.errors import UsageError
from lorafold.layouts.diffusion.links import Naming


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


_TARGETS = (
    Target("peft", write_peft, replaces=True),
    Target("diffusers", write_diffusers),
    Target(
        "kohya",
        write_kohya,
        lambda naming: not naming.kohya_keeps_diffusers_names,
        False,
        adds=True,
    ),
    Target("comfy", write_comfy, lambda _: True, adds=True),
    Target("gguf", gguf.write, needs_config=True),
    Target("mlx", mlx.write),
)
TARGETS = {target.name: target for target in _TARGETS}


def nearest_target(dialect: str) -> Target:
    kin = {"onetrainer": "kohya", "lycoris": "kohya", "xlabs": "comfy", "plain": "comfy"}
    return TARGETS.get(kin.get(dialect, dialect), TARGETS["peft"])._replace(keeps_layout=True)


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise UsageError(f"--to is one of {', '.join(TARGETS)}, not {name!r}")
    return TARGETS[name]
