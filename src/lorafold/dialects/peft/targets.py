"""Fills the config fields that select modules, so that PEFT picks exactly those in the file.

PEFT takes a listed name for the ending of others too: `proj_out` selects `blocks.0.proj_out`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

_NO_TARGETS = "dummy-target-modules"  # PEFT's own word for an adapter without factors


def target_fields(
    targets: Sequence[str], has_parameters: bool, modules: Collection[str] | None
) -> dict[str, Any]:
    """Returns the fields that select `targets` among the model's `modules`, if those are known."""
    if not targets:
        return {"target_modules": [] if has_parameters else _NO_TARGETS}
    if modules is None and any("." not in name and name != "lm_head" for name in targets):
        return {"target_modules": "|".join(map(re.escape, targets))}
    # For a mixture of experts PEFT widens a pattern to its last segments, but keeps a list.
    wanted = set(targets)
    others = [m for m in modules or () if m not in wanted and not wanted.isdisjoint(_tails(m))]
    return {"target_modules": list(targets)} | ({"exclude_modules": others} if others else {})


def saved_modules(
    declared: Iterable[str], carried: Sequence[str], adapted: Iterable[str], tensors: Iterable[str]
) -> list[str]:
    """Returns the `declared` modules that PEFT can copy whole, by their full paths.

    `carried` names the whole tensors in the file, and `tensors` those of the model. PEFT fails on a
    saved module that lacks a tensor, and drops the factors of any layer that is named like a part
    of one. The tensors of a module that is not listed are loaded in place instead.
    """
    declared, in_file = set(declared), set(carried)
    paths = (path for name in carried for path in _parents(name))
    found = [path for path in dict.fromkeys(paths) if not declared.isdisjoint(_tails(path))]
    adapted = set(adapted)
    others = [*(name for name in tensors if name not in in_file), *(f"{m}.x" for m in adapted)]
    owners = {path for name in others for path in _parents(name)}
    blocked = {tail for path in owners for tail in _tails(path)}
    return [p for p in found if p not in blocked and adapted.isdisjoint(_parents(p))]


def _tails(name: str) -> Iterator[str]:
    segments = name.split(".")
    return (".".join(segments[start:]) for start in range(len(segments)))


def _parents(name: str) -> Iterator[str]:
    return (name[:end] for end, character in enumerate(name) if character == ".")
