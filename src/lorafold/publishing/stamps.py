"""Reads the recipe of a file or folder, and puts that of the running call into an output."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial

from lorafold import limits
from lorafold.errors import InputError
from lorafold.publishing.provenance import KEY, Provenance
from lorafold.storage import gguf
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.containers import ARCHIVE, container_of
from lorafold.storage.shards import Shard

CARD = "README.md"
IN_CARD = re.compile(rf"^<!-- {re.escape(KEY)} (.*) -->\r?$", re.MULTILINE)
# Returns the recipe of the running call. It is given the base that a merge has opened, since the
# arguments may name only an adapter.
Recorder = Callable[[Checkpoint | None], Provenance]
_RECORDER: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def read_provenance(checkpoint: Checkpoint) -> Provenance | None:
    """Returns the recipe of a file or folder, or None if it has none. It reads no tensor.

    The recipe is in the weights' headers. A folder's card has it too, and is asked where the
    weights have no header, or where only some of a pipeline's components are new.
    """
    found = [Provenance.from_json(text) for text in dict.fromkeys(_stored(checkpoint))]
    if len(found) == 1:
        return found[0]
    if not found:
        has_archive = any(container_of(shard) is ARCHIVE for shard in checkpoint.shards)
        return _in_card(checkpoint) if has_archive else None
    if (of_card := _in_card(checkpoint)) in found:
        return of_card
    return Provenance(version=None, problem="its files have different recipes")


def _stored(checkpoint: Checkpoint) -> Iterator[object]:
    for shard in checkpoint.shards:
        if KEY in shard.metadata:
            yield shard.metadata[KEY]
        if shard.header and KEY in shard.header:
            yield shard.header[KEY].value


def _in_card(checkpoint: Checkpoint) -> Provenance | None:
    card = checkpoint.beside(CARD) if checkpoint.is_folder else None
    with suppress(InputError):
        if card and (found := IN_CARD.findall(card.read_text(limits.CONFIG_BYTES))):
            return Provenance.from_json(found[-1])
    return None


def card_comment(provenance: Provenance) -> str:
    """Returns the line that holds the recipe in a card, which a reader of the card does not see."""
    text = provenance.to_json().replace("<", "\\u003c").replace(">", "\\u003e")
    return f"<!-- {KEY} {text} -->"


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    """Makes `current_provenance` ask this recorder, for the code in the block."""
    plain = cache(partial(recorder, None))  # a command may ask several times
    token = _RECORDER.set(lambda base: recorder(base) if base else plain())
    try:
        yield
    finally:
        _RECORDER.reset(token)


def current_provenance(merged_base: Checkpoint | None = None) -> Provenance | None:
    """Returns the recipe of the call that runs on this thread, or None outside any call.

    Ask only once the inputs are open, since their Hub commits are not known before.
    """
    recorder = _RECORDER.get()
    return recorder(merged_base) if recorder else None


def stamped(checkpoint: Checkpoint, provenance: Provenance | None) -> Checkpoint:
    """Returns a checkpoint whose headers have this recipe, in place of any earlier one.

    Every safetensors shard gets it. Of GGUF's parts only the first does, which has the settings.
    """
    text = provenance.to_json() if provenance else None
    shards = [
        _stamped_shard(shard, None if index and checkpoint.is_gguf else text)
        for index, shard in enumerate(checkpoint.shards)
    ]
    return replace(checkpoint, shards=tuple(shards))


def _stamped_shard(shard: Shard, text: str | None) -> Shard:
    metadata = {key: value for key, value in shard.metadata.items() if key != KEY}
    header = shard.header and {key: entry for key, entry in shard.header.items() if key != KEY}
    if text:
        # Once a header has any entry, transformers requires it to state its format.
        metadata = (metadata or {"format": "pt"}) | {KEY: text}
        header = None if header is None else header | {KEY: gguf.entry(KEY, text)}
    return replace(shard, metadata=metadata, header=header)
