"""Opens the base that an adapter is for, and tells whether a given base is another model."""

from __future__ import annotations

import os
import re

from lorafold.adapters.adapter import Adapter
from lorafold.errors import InputError, UsageError
from lorafold.models.model import Model
from lorafold.models.opening import open_model
from lorafold.storage.hub import HubAccess
from lorafold.storage.sources import Source

_FILE_ENDING = re.compile(r"([-._](b?f16|f32|i?q\d\w*))?\.(gguf|safetensors)$")
_QUANTISED_COPY = re.compile(r"(-unsloth)?-(bnb-\dbit|gptq|awq|fp8|[48]bit)$")


def open_base(base: Source, adapter: Adapter, access: HubAccess) -> Model:
    """Opens a base, and in a folder with several files prefers the one of the adapter's trainer."""
    return open_model(base, access, adapter.training.weights_name)


def open_named_base(
    adapter: Adapter, access: HubAccess, remedy: str = "give the base before the adapter"
) -> Model:
    """Opens the base that the adapter's own config names, at the revision that it names."""
    name, revision = adapter.training.base, adapter.training.revision
    if not name:
        raise UsageError(
            f"{adapter.label} does not name its base; give the base before it, in the order BASE "
            "ADAPTER"
        )
    pinned = revision and not os.path.exists(name)
    try:
        return open_base(f"hf://{name}@{revision}" if pinned else name, adapter, access)
    except InputError as error:
        raise InputError(f"{adapter.label} names the base {name}, but {error}; {remedy}") from error


def other_base_warning(adapter: Adapter, model: Model) -> str | None:
    """Returns a warning if the adapter names another base than this model.

    Mirrors and renamed organisations keep a model's own name, so only that is compared.
    """
    trained_on, location = adapter.training.base, model.checkpoint.location
    if not trained_on or not location:
        return None
    paths = [model.label, *(str(path.absolute()) for path in model.checkpoint.paths)]
    known = {part for path in paths for part in _parts(path)}
    known |= {_FILE_ENDING.sub("", part) for part in known}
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
