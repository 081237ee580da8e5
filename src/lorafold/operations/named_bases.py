"""Opens the base that an adapter's config names, for commands that can often do without one."""

from __future__ import annotations

from contextlib import suppress

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.bases import open_named_base
from lorafold.errors import InputError, UnsupportedError
from lorafold.execution.options import OutputRequest
from lorafold.models.model import Model
from lorafold.storage.hub import HubAccess, Progress


def named_base_if_any(
    adapter: Adapter, request: OutputRequest, progress: Progress | None
) -> Model | None:
    """Returns the named base, or None if there is none or it cannot be reached."""
    if adapter.training.base:
        with suppress(InputError):
            return _opened(adapter, request, progress)
    return None


def required_base(
    adapter: Adapter, refusal: str, request: OutputRequest, progress: Progress | None
) -> Model:
    """Returns the named base. `refusal` is the error's text if there is none to be had."""
    if not adapter.training.base:
        raise UnsupportedError(refusal)
    try:
        return _opened(adapter, request, progress)
    except InputError as error:
        cause = error.__cause__ or error
        raise UnsupportedError(
            f"{refusal} (it names {adapter.training.base}, but {cause})"
        ) from error


def _opened(adapter: Adapter, request: OutputRequest, progress: Progress | None) -> Model:
    """A base on the Hub is read by ranges, unless all the adapted weights are needed."""
    model = open_named_base(adapter, HubAccess(download=adapter.reads_base, progress=progress))
    request.check([*adapter.checkpoint.paths, *model.checkpoint.paths])
    return model
