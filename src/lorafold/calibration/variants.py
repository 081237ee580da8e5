"""Builds networks for variants of one model, so that their answers can be compared.

A variant is run as the reference is: for the same task, and with the same labels and tokens. So a
base borrows from the reference what only training gave it, which is a task head or new tokens.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lorafold.calibration.causal.configs import gguf_config
from lorafold.calibration.causal.network import CausalNetwork
from lorafold.calibration.causal.parameters import CausalModel
from lorafold.calibration.tasks import TextTask
from lorafold.deferred import torch
from lorafold.errors import MismatchError
from lorafold.models.heads import LABEL_LAYER
from lorafold.models.model import Model, updated
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import FLOAT32
from lorafold.storage.files import File
from lorafold.storage.hub import Progress
from lorafold.storage.shards import Shard
from lorafold.storage.tensors import CHUNK_ELEMENTS, LazyTensor

_LABEL_SETTINGS = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type")


@dataclass(frozen=True, kw_only=True)
class Variant:
    """A model to run text through, which may be a base with adapters that no file holds."""

    name: str  # what the report calls it
    model: Model  # the checkpoint that it is, or is made from
    weights: Mapping[str, LazyTensor]  # under the names of `model.weights`
    config_changes: dict[str, Any] = field(default_factory=dict)
    files: Mapping[str, File] = field(default_factory=dict)  # such as its tokenizer and pooling
    is_for_embeddings: bool = False  # it was trained for its last states, whatever head it has

    @property
    def own_config(self) -> dict[str, Any]:
        """Its config of transformers, which is empty for a GGUF file or for bare weights."""
        has_one = self.model.model_type and not self.model.checkpoint.is_gguf
        return self.model.config if has_one else {}

    def described(self, originals: Sequence[Mapping[str, Any]]) -> Model:
        """Returns its weights with a config. If it has none, one of the `originals` serves."""
        model, config = self.model, self.own_config
        if model.checkpoint.is_gguf:
            config = gguf_config(model, model.decoded_tensors, originals)
        config = config or dict(next(filter(None, originals), {}))
        checkpoint = Checkpoint(model.label, (Shard("", dict(self.weights)),))
        return Model(checkpoint, updated(config, self.config_changes))


@dataclass(frozen=True, eq=False)
class _GrownTable(LazyTensor):
    """A table with a row for each token, which goes on with the last rows of a longer one."""

    own: LazyTensor
    longer: LazyTensor

    @property
    def identity(self) -> Hashable:
        return self.own.identity, self.longer.identity

    def chunks(self, elements: range, step: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
        for start in elements[::step]:
            stop = min(start + step, elements.stop)
            seam = max(start, min(stop, self.own.count))
            parts = (self.own, range(start, seam)), (self.longer, range(seam, stop))
            yield torch.cat([c for t, span in parts if span for c in t.chunks(span, len(span))])


class VariantNetworks:
    """The network of a reference, and a maker of networks that answer in the same form."""

    def __init__(
        self, reference: Model, task: TextTask, device: str, progress: Progress | None
    ) -> None:
        self._model, self._task, self._device = reference, task, device
        self._advance = progress or (lambda stage, done, total: None)
        runnable = CausalModel(reference, reference.weights, task=task)
        self.reference = CausalNetwork(runnable, reference.weights, device, self._advance)
        self._parameters = runnable.parameters(reference.weights)

    def like_reference(self, model: Model, is_base: bool) -> tuple[CausalNetwork, tuple[str, ...]]:
        """Returns a model's network, and the names of the parameters that it had to borrow."""
        runnable = CausalModel(self._in_same_form(model), model.weights, task=self._task)
        own, borrowed = runnable.parameters(model.weights), dict[str, LazyTensor]()
        parts = self.reference.parts
        lendable = [name for name in (*parts.tables, *parts.outside) if name in self._parameters]
        for name, wanted in runnable.skeleton.parameters.items():
            ours = own.get(name)
            if ours and ours.shape == wanted.shape:
                continue
            # The text part of a multimodal model has the same tables under another prefix.
            tables = [n for n in parts.tables if n.split(".")[-2:] == name.split(".")[-2:]]
            source = name if name in lendable else next(iter(tables), "")
            if not (theirs := self._parameters.get(source)) or theirs.shape != wanted.shape:
                continue
            if ours and LABEL_LAYER.fullmatch(name) and not is_base:
                raise MismatchError(
                    f"{model.label} has {ours.shape[0]} labels where the reference has "
                    f"{theirs.shape[0]}, so their answers cannot be compared; leave out --evaluate"
                )
            if not ours or LABEL_LAYER.fullmatch(name):
                borrowed[name] = theirs
            elif ours.count < theirs.count and self._has_row_for_each_token(ours, theirs):
                borrowed[name] = _GrownTable(FLOAT32, theirs.shape, name, ours.origin, ours, theirs)
        network = CausalNetwork(runnable, model.weights, self._device, self._advance, borrowed)
        return network, tuple(borrowed)

    def _has_row_for_each_token(self, ours: LazyTensor, theirs: LazyTensor) -> bool:
        is_as_wide = ours.shape[1:] == theirs.shape[1:] or ours.shape[0] == theirs.shape[0] == 1
        return is_as_wide and self._model.setting("vocab_size") in theirs.shape

    def _in_same_form(self, model: Model) -> Model:
        """Gives a model's config the labels of the reference, and at least as many tokens."""
        config = {key: value for key, value in model.config.items() if key not in _LABEL_SETTINGS}
        config |= {k: v for k, v in self._model.config.items() if k in _LABEL_SETTINGS}
        ours, theirs = (own.setting("vocab_size") for own in (model, self._model))
        if isinstance(ours, int) and isinstance(theirs, int) and ours < theirs:
            config = updated(config, model.with_setting("vocab_size", theirs))
        return replace(model, config=config)
