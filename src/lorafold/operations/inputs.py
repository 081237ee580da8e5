"""Reads the arguments that name adapters, and finds the base that an adapter names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.files import ConfigSource, Hints
from lorafold.errors import InputError, UsageError
from lorafold.matching.curves import number, numbers
from lorafold.storage.hub import Access
from lorafold.storage.sources import Source
from lorafold.weights.models import Model
from lorafold.weights.opening import open_model

Adapters: TypeAlias = "Source | Iterable[Source | tuple[Source, float]]"

_QUANTISED_COPY = re.compile(r"(-unsloth)?-(bnb-\dbit|gptq|awq|fp8|[48]bit)$")


def with_strengths(adapters: Adapters) -> list[tuple[Source, float]]:
    """Each is a source, `"source:strength"` or `(source, strength)`."""
    is_pair = isinstance(adapters, tuple) and isinstance((None, *adapters)[-1], int | float)
    if isinstance(adapters, str | os.PathLike | Mapping) or is_pair:
        return [_with_strength(adapters)]
    if not isinstance(adapters, Iterable):
        raise UsageError(
            f"expected an adapter or a list of adapters, not a {type(adapters).__name__}"
        )
    return [_with_strength(adapter) for adapter in adapters]


def _with_strength(adapter: object) -> tuple[Source, float]:
    match adapter:
        case str() if ":" in adapter and not os.path.exists(adapter):  # noqa: PTH110
            source, _, strength = adapter.rpartition(":")
            if re.search(r"[/\\]", strength):  # a drive, or hf://
                return adapter, 1.0
            if curve := re.search(r":(-?[\d.]+:-?[\d.]+(,.*)?)$", adapter):
                strength = curve[1]
        case (source, strength):
            pass
        case str() | os.PathLike() | Mapping():
            return adapter, 1.0
        case _:
            raise UsageError(
                f"expected an adapter or (adapter, strength), not a {type(adapter).__name__}"
            )
    try:
        return source, number(strength)
    except ValueError:
        raise UsageError(
            f"an adapter's strength, {strength!r}, is not a number; a curve goes in --strength"
        ) from None


def hints_of(
    config: ConfigSource | None, fused_parts: str | Iterable[int] | None, initial: Source | None
) -> Hints:
    mask = None if fused_parts is None else numbers(fused_parts, "--fused-parts")
    if mask is not None and (not any(mask) or not set(mask) <= {0, 1}):
        raise UsageError(
            f"--fused-parts is 1 for each adapted part and 0 for the others, not {fused_parts!r}"
        )
    return Hints(config, None if mask is None else tuple(map(bool, mask)), initial)


def open_base(base: Source, adapter: Adapter, access: Access) -> Model:
    return open_model(base, access, adapter.training.weights_name)


def open_named_base(adapter: Adapter, access: Access) -> Model:
    name, revision = adapter.training.base, adapter.training.revision
    if not name:
        raise UsageError(f"{adapter.label} does not name its base; give the base before it")
    pinned = revision and not os.path.exists(name)  # noqa: PTH110
    try:
        return open_base(f"hf://{name}@{revision}" if pinned else name, adapter, access)
    except InputError as error:
        raise InputError(
            f"{adapter.label} names the base {name}, but {error}; give the base before the adapter"
        ) from error


def other_base_warning(adapter: Adapter, model: Model) -> str | None:
    """Mirrors and renamed organisations keep a model's own name, so only that is compared."""
    trained_on, location = adapter.training.base, model.checkpoint.location
    if not trained_on or not location:
        return None
    paths = [model.label, *(str(path.absolute()) for path in model.checkpoint.paths)]
    known = {part for path in paths for part in _parts(path)}
    known.add(_parts(str(model.config.get("_name_or_path") or "/"))[-1])
    parts = _parts(trained_on)
    own_name = parts[-3] if parts[-2:-1] == ["snapshots"] and len(parts) > 2 else parts[-1]
    if _QUANTISED_COPY.sub("", own_name) in known:
        return None
    return (
        f"{adapter.label} was trained on {trained_on}, and this base is {model.label}; "
        "the result is right only if the two hold the same weights"
    )


def _parts(name: str) -> list[str]:
    return re.split(r"[/\\@]|--", name.lower().rstrip("/\\"))
