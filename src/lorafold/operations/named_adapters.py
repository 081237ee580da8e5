"""Reads how a user names an adapter: its source, and any strength and alpha of its own."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

from lorafold.adapters.curves import Curve
from lorafold.dialects.peft.live import LiveModel, active_adapters, is_live_model
from lorafold.errors import UsageError
from lorafold.storage.sources import Source

# A source, "source:strength:alpha=alpha", (source, strength) or (source, strength, alpha).
_Given: TypeAlias = "Source | LiveModel"
_Value: TypeAlias = "float | str"
OneAdapter: TypeAlias = "_Given | tuple[_Given, _Value] | tuple[_Given, _Value, _Value | None]"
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
    """Reads one adapter or a list of them. A PEFT model stands for all its active adapters."""
    if _is_one(adapters) or _has_own_values(adapters):
        return _parse(adapters)
    if not isinstance(adapters, Iterable):
        raise UsageError(
            f"expected an adapter or a list of adapters, not a {type(adapters).__name__}"
        )
    return [named for adapter in adapters for named in _parse(adapter)]


def parse_adapter(adapter: OneAdapter) -> NamedAdapter:
    """Reads the adapter of a command that takes only one."""
    named, *others = _parse(adapter)
    if others:
        raise UsageError(
            f"the model has {len(others) + 1} active adapters; choose one with set_adapter(), or "
            "make one of them with lorafold.combine"
        )
    return named


def _is_one(given: object) -> bool:
    return isinstance(given, str | os.PathLike | Mapping) or is_live_model(given)


def _has_own_values(given: object) -> bool:
    """Tells `(adapter, strength)` from a tuple of adapters."""
    if not isinstance(given, tuple) or len(given) < 2:
        return False
    if isinstance(given[1], str) and not os.path.exists(given[1]):
        return re.fullmatch(r"[-+\d.:,]*\d[-+\d.:,]*", given[1]) is not None
    return isinstance(given[1], Real)


def _parse(adapter: Any) -> list[NamedAdapter]:
    """Reads one entry. An existing path is taken whole, whatever colons it has."""
    match adapter:
        case str() if ":" in adapter and not os.path.exists(adapter):
            return _with_values(*_split(adapter))
        case str() if re.fullmatch(r"-?\d*\.?\d+", adapter) and not os.path.exists(adapter):
            raise UsageError(
                f"{adapter} is a number, not an adapter; a strength is written ADAPTER:{adapter}"
            )
        case (source, strength):
            return _with_values(source, strength, None)
        case (source, strength, alpha):
            return _with_values(source, strength, alpha)
        case _ if _is_one(adapter):
            return _with_values(adapter, 1.0, None)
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


def _with_values(given: Any, strength: _Value, alpha: _Value | None) -> list[NamedAdapter]:
    curve = _curve(strength, "strength")
    own_alpha = None if alpha is None else _curve(alpha, "alpha")
    constant, varying = (1.0, curve) if curve.varies else (curve.at(0), None)
    sources = active_adapters(given) if is_live_model(given) else [given]
    return [NamedAdapter(source, constant, varying, own_alpha) for source in sources]


def _curve(value: float | str, meaning: str) -> Curve:
    try:
        return Curve.parse(value, f"an adapter's {meaning}")
    except UsageError:
        if re.fullmatch(rf"({_NUMBER}:{_NUMBER},?){{2,}}", str(value)):
            raise  # its depths are wrong, which that message says
        raise UsageError(
            f"an adapter's {meaning}, {value!r}, is not a number or a curve; write {_FORMS}"
        ) from None
