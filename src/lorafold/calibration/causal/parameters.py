"""Presents the stored weights of a model as the parameters of transformers' class for it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lorafold.calibration.causal.configs import GGUF_REMEDY, causal_class, gguf_config
from lorafold.calibration.causal.uses import StoredMatrix, stored_keys, stored_matrices
from lorafold.calibration.tasks import TextTask, class_for
from lorafold.call_log import text_options
from lorafold.deferred import torch
from lorafold.errors import MismatchError, UnsupportedError
from lorafold.models.gguf_views import as_in_transformers
from lorafold.models.loading.skeleton import NoSkeletonError, Skeleton
from lorafold.models.loading.views import as_loaded
from lorafold.models.model import Model
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import FLOAT32
from lorafold.storage.shards import Shard
from lorafold.storage.tensors import CHUNK_ELEMENTS, LazyTensor


@dataclass(frozen=True, eq=False)
class _CurrentWeight(LazyTensor):
    """Whichever tensor a mapping has under a key at the time of reading, in float32."""

    weights: Mapping[str, LazyTensor]
    key: str

    @property
    def identity(self) -> Hashable:
        return self.weights[self.key].identity

    def chunks(self, elements: range, step: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
        return (chunk.float() for chunk in self.weights[self.key].chunks(elements, step))


class CausalModel:
    """A text model as transformers builds it, and where its parameters are stored.

    `model` is the decoded model, with the config that applies. `weights` are its decoded weights
    under their stored keys: llama.cpp's for a GGUF file, and otherwise those of `model.weights`.
    Only their shapes count here. `originals` are configs that a GGUF file may have been made from.
    `task` chooses the class; without one, the model must be a causal language model.
    It reads no weights, and refuses a model that cannot be run.
    """

    def __init__(
        self,
        model: Model,
        weights: Mapping[str, LazyTensor],
        originals: Iterable[Mapping[str, Any]] = (),
        task: TextTask | None = None,
    ) -> None:
        self.task = task or TextTask.CAUSAL
        self.label, self._model, self._is_gguf = model.label, model, model.checkpoint.is_gguf
        self.config = gguf_config(model, weights, originals) if self._is_gguf else model.config
        view = self._view(weights)
        self._gguf = view.gguf_layout
        plain = Model(Checkpoint(self.label, (Shard("", view.weights),)), self.config)
        config, label = self.config, self.label
        name = class_for(task, config, label) if task else causal_class(config, label)
        try:
            self.skeleton = Skeleton(plain, name)
        except NoSkeletonError as error:
            raise UnsupportedError(
                f"{self.label} cannot be run, since {error}; leave out {text_options()}"
            ) from error
        self.layouts = self.skeleton.layouts(view.weights)
        for name, parameter in self.skeleton.parameters.items():  # a tied head is not stored
            if stored := next((n for n in (name, *parameter.aliases) if n in self.layouts), None):
                self.layouts[name] = self.layouts[stored]

    def parameters(self, weights: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Returns the parameters by their names in memory. They follow changes to `weights`."""
        current: dict[str, LazyTensor] = {
            key: _CurrentWeight(FLOAT32, weight.shape, key, weight.origin, weights, key)
            for key, weight in weights.items()
        }
        loaded = as_loaded(self._view(current).weights, self.layouts, self.skeleton)
        return {name: loaded[name] for name in self.layouts if name in loaded}

    def keys_of(self, parameter: str) -> set[str]:
        """Returns the keys of the stored weights that a parameter is made of."""
        layout = self.layouts.get(parameter)
        return stored_keys(layout, self._gguf) if layout else set()

    def matrices_of(
        self, parameter: str, expert: int | None, is_transposed: bool
    ) -> dict[StoredMatrix, torch.Tensor | None]:
        """Returns the stored matrices behind a parameter, each with the order of its inputs."""
        return stored_matrices(self.layouts[parameter], expert, is_transposed, self._gguf)

    def misfit(self, parameter: str) -> MismatchError:
        """Returns the error for a parameter that the weights lack, or have in another shape."""
        remedy = GGUF_REMEDY if self._is_gguf else "check that the config is this model's"
        return MismatchError(
            f"{self.label} cannot be run, since it lacks {parameter} in the shape that its config "
            f"implies; {remedy}"
        )

    def _view(self, weights: Mapping[str, LazyTensor]) -> Model:
        """Returns the model with those weights, under transformers' names on disk."""
        model = self._model
        shard = replace(model.checkpoint.shards[0], tensors=dict(weights))
        checkpoint = replace(model.checkpoint, shards=(shard,))
        if not self._is_gguf:
            return Model(checkpoint, model.config)
        return as_in_transformers(checkpoint, (model.stored or model).checkpoint)
