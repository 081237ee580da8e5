"""Reads the integer schemes in the `config_groups` of a compressed-tensors config."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lorafold import limits
from lorafold.deferred import regex
from lorafold.errors import InputError


@dataclass(frozen=True)
class IntegerScheme:
    """The way in which one config group quantises the weights of the layers that it targets."""

    targets: tuple[str, ...]  # names of layers, patterns after "re:", and names of classes
    bits: int
    is_symmetric: bool
    rows: int | None  # the rows under one scale, or None if the tensor has one scale
    columns: int | None  # the columns under one scale, or None for all of them

    def block(self, shape: tuple[int, ...]) -> tuple[int, int] | None:
        """Returns the rows and columns under each scale of a weight, or None if it has only one."""
        return (self.rows, min(self.columns or shape[-1], shape[-1])) if self.rows else None

    def distance_to(self, layer: str, origin: str) -> int:
        """Returns 0 if it targets the layer by name, 1 by pattern, 2 by class, and otherwise 3.

        The last does not rule it out, since a model may rename its layers as it loads them.
        """
        patterns = [target[3:] for target in self.targets if target.startswith("re:")]
        ways = (
            layer in self.targets,
            any(_matches(pattern, layer, origin) for pattern in patterns),
            ("Embedding" if "embed" in layer.rpartition(".")[2] else "Linear") in self.targets,
            True,
        )
        return ways.index(True)


def integer_schemes(settings: Mapping[str, Any]) -> list[IntegerScheme]:
    """Returns the schemes of the groups that have integer weights in a known strategy."""
    groups = settings.get("config_groups")
    schemes = []
    for name, group in groups.items() if isinstance(groups, dict) else ():
        match group:
            case [*targets] if preset := re.fullmatch(r"W([1-8])A(8|16)(_ASYM)?", name.upper()):
                is_by_row = preset[0] == "W8A8"
                weights = {"num_bits": int(preset[1]), "symmetric": not preset[3]}
                scheme = _scheme(targets, weights | {"group_size": -1 if is_by_row else 128})
            case {"weights": dict(weights), "targets": [*targets]}:
                scheme = _scheme(targets, weights)
            case {"weights": dict(weights)}:
                scheme = _scheme([], weights)
            case _:
                scheme = None
        if scheme:
            schemes.append(scheme)
    return schemes


def _scheme(targets: list[Any], weights: Mapping[str, Any]) -> IntegerScheme | None:
    bits, size = weights.get("num_bits", 8), weights.get("group_size")
    if weights.get("type", "int") != "int" or type(bits) is not int or not 1 <= bits <= 8:
        return None
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    block: tuple[int | None, int | None]
    match weights.get("strategy") or implied, size, weights.get("block_structure"):
        case "tensor", _, _:
            block = None, None
        case "channel", _, _:
            block = 1, None
        case "group", int(columns), _ if columns > 0:
            block = 1, columns
        case "block", _, [int(rows), int(columns)] if min(rows, columns) > 0:
            block = rows, columns
        case _:
            return None
    is_symmetric = bool(weights.get("symmetric", True))
    return IntegerScheme(tuple(map(str, targets)), bits, is_symmetric, *block)


def _matches(pattern: str, layer: str, origin: str) -> bool:
    """Returns whether a pattern matches the start of a layer's name, within a time limit."""
    repeats = math.prod(float(count) + 1 for count in re.findall(r"\{\s*(\d+)", pattern))
    try:
        if len(pattern) > limits.PATTERN_CHARACTERS or repeats > limits.PATTERN_REPEATS:
            raise OverflowError("it is too large")
        return bool(regex.match(pattern, layer, timeout=limits.PATTERN_SECONDS))
    except Exception as cause:  # the compiler raises many types
        raise InputError(
            f"{origin}: the target {pattern!r:.200} in config.json is not a usable regular "
            f"expression ({cause}); correct it"
        ) from cause
