"""Reads how a user names an adapter: its source, and any strength and alpha of its own."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

from lorafold.adapters.curves import Curve
from lorafold.errors import UsageError
from lorafold.storage.sources import Source

# A source, "source:strength:alpha=alpha", (source, strength) or (source, strength, alpha).
OneAdapter: TypeAlias = (
    "Source | tuple[Source, float | str] | tuple[Source, float | str, float | str | None]"
)
Adapters: TypeAlias = "OneAdapter | Iterable[OneAdapter]"

_NUMBER = r"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
_POINTS = re.compile(rf":({_NUMBER}:{_NUMBER},[^/\\]*)$")
_ALPHA = re.compile(r":alpha=([^/\\]*)$")
_FORMS = "ADAPTER:0.7, ADAPTER:1..0.5 or ADAPTER:0.7:alpha=16"


@dataclass(frozen=True)
class NamedAdapter:
    """An adapter as the user named it, before it is opened."""

    source: Source
    strength: float = 1.0
    strength_curve: Curve | None = None  # a strength that varies with depth; `strength` is then 1
    alpha: Curve | None = None


def parse_adapters(adapters: Adapters) -> list[NamedAdapter]:
    """Reads one adapter or a list of them."""
    if isinstance(adapters, str | os.PathLike | Mapping) or _has_own_values(adapters):
        return [parse_adapter(adapters)]
    if not isinstance(adapters, Iterable):
        raise UsageError(
            f"expected an adapter or a list of adapters, not a {type(adapters).__name__}"
        )
    return [parse_adapter(adapter) for adapter in adapters]


def _has_own_values(given: object) -> bool:
    """Tells `(adapter, strength)` from a tuple of adapters."""
    if not isinstance(given, tuple) or len(given) < 2:
        return False
    if isinstance(given[1], str) and not os.path.exists(given[1]):
        return re.fullmatch(r"[-+\d.:,]*\d[-+\d.:,]*", given[1]) is not None
    return isinstance(given[1], Real)


def parse_adapter(adapter: Any) -> NamedAdapter:
    """Reads one adapter. An existing path is taken whole, whatever colons it has."""
    match adapter:
        case str() if ":" in adapter and not os.path.exists(adapter):
            return _with_values(*_split(adapter))
        case str() if re.fullmatch(r"-?\d*\.?\d+", adapter) and not os.path.exists(adapter):
            raise UsageError(f"{adapter} is no adapter; a strength is written ADAPTER:{adapter}")
        case (source, strength):
            return _with_values(source, strength, None)
        case (source, strength, alpha):
            return _with_values(source, strength, alpha)
        case str() | os.PathLike() | Mapping():
            return NamedAdapter(adapter)
    raise UsageError(f"expected an adapter or (adapter, strength), not a {type(adapter).__name__}")


def _split(text: str) -> tuple[str, str, str | None]:
    """Returns the source, the strength and the alpha in `source:strength:alpha=alpha`."""
    alpha = None
    if found := _ALPHA.search(text):
        text, alpha = text[: found.start()], found[1]
    source, colon, strength = text.rpartition(":")
    if not colon or os.path.exists(text) or re.search(r"[/\\]", strength):  # a drive, or hf://
        return text, "1", alpha
    if points := _POINTS.search(text):
        return text[: points.start()], points[1], alpha
    if re.search(rf":{_NUMBER}$", source) and not os.path.exists(source):
        raise UsageError(f"{text} has two numbers after the adapter; write {_FORMS}")
    return source, strength, alpha


def _with_values(source: Source, strength: float | str, alpha: float | str | None) -> NamedAdapter:
    curve = _curve(strength, "strength")
    own_alpha = None if alpha is None else _curve(alpha, "alpha")
    if curve.varies:
        return NamedAdapter(source, strength_curve=curve, alpha=own_alpha)
    return NamedAdapter(source, curve.at(0), alpha=own_alpha)


def _curve(value: float | str, meaning: str) -> Curve:
    try:
        return Curve.parse(value, f"an adapter's {meaning}")
    except UsageError:
        if re.fullmatch(rf"({_NUMBER}:{_NUMBER},?){{2,}}", str(value)):
            raise  # its depths are wrong, which that message says
        raise UsageError(
            f"an adapter's {meaning}, {value!r}, is not a number or a curve; write {_FORMS}"
        ) from None
