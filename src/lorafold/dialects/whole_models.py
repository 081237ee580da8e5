"""Opens an argument that must be a whole model, and says so if it is an adapter instead."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.files import ADAPTER_WEIGHTS_NAMES, AdapterHints
from lorafold.call_log import new_call_log
from lorafold.dialects.reading import read_adapter
from lorafold.errors import InputError, LorafoldError, UnsupportedError, UsageError
from lorafold.models.model import Model
from lorafold.models.opening import open_model
from lorafold.storage.checkpoints import WEIGHTS_NAMES, Checkpoint
from lorafold.storage.hub import HubAccess
from lorafold.storage.opening import open_checkpoint
from lorafold.storage.pipelines import WholePipeline
from lorafold.storage.sources import Source

AS_BASE_OPTION = "--base takes the model that the adapter was trained on"
_HEADERS_ONLY = HubAccess(download=False)


def open_whole_model(
    source: Source, access: HubAccess, remedy: str, preferred: str | None = None
) -> Model:
    """Opens a model as `open_model` does. An adapter is refused, with `remedy` as the next step."""
    with naming_an_adapter(source, remedy):
        model = open_model(source, access, preferred)
    _refuse_adapter((model.stored or model).checkpoint, remedy)
    return model


def open_given_base(
    base: Source, adapter: Adapter, access: HubAccess, remedy: str = AS_BASE_OPTION
) -> Model:
    """Opens the base that the user gave for an adapter, and refuses another adapter."""
    return open_whole_model(base, access, remedy, adapter.training.weights_name)


@contextmanager
def naming_an_adapter(source: Source, remedy: str) -> Iterator[None]:
    """Replaces the error of a block that opens a model, if its cause is that this is an adapter.

    A trainer's checkpoint, for example, has the optimiser's files beside the adapter's, and would
    be refused for having several files of weights.
    """
    try:
        yield
    except (InputError, UnsupportedError, UsageError) as error:
        checkpoint = None
        if not isinstance(error.__cause__, OSError):  # a failed read would only fail again
            with suppress(LorafoldError):
                names = (*WEIGHTS_NAMES, *ADAPTER_WEIGHTS_NAMES)
                checkpoint = open_checkpoint(source, _HEADERS_ONLY, names)
        if checkpoint:
            _refuse_adapter(checkpoint, remedy)
        raise


def _refuse_adapter(checkpoint: Checkpoint, remedy: str) -> None:
    if adapter := _lone_adapter(checkpoint):
        base = f" for {adapter.training.base}" if adapter.training.base else ""
        raise InputError(f"{adapter.label} is an adapter{base}, not a model; {remedy}") from None


def _lone_adapter(checkpoint: Checkpoint) -> Adapter | None:
    """Returns the adapter in a checkpoint, unless there is none or a model is saved with it."""
    if checkpoint.index_name or isinstance(checkpoint, WholePipeline):
        return None  # these are models, and may have very many names to go through
    try:
        with new_call_log():  # what the reader notes has no bearing on the call
            adapter = read_adapter(checkpoint, _HEADERS_ONLY, AdapterHints())
    except LorafoldError:
        return None
    # A model with its adapter inside has at least the matrix that each module changes.
    matrices = sum(len(own.tensor.shape) > 1 for own in adapter.replacements)
    return adapter if matrices < len(adapter.modules) else None
