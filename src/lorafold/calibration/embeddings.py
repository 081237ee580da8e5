"""Turns a model's last states into sentence embeddings, as its sentence-transformers files say."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

from lorafold.adapters.companions import MODULES
from lorafold.deferred import torch
from lorafold.errors import InputError, UnsupportedError
from lorafold.models.model import CONFIG
from lorafold.storage.containers import read_shard
from lorafold.storage.files import File

_Step: TypeAlias = "Callable[[torch.Tensor], torch.Tensor]"


def _weighted_mean(states: torch.Tensor) -> torch.Tensor:
    weights = torch.arange(1, states.shape[1] + 1).to(states)
    return weights @ states / weights.sum()


# Each way to pool (examples, positions, width), with the flag that older configs have for it. Those
# configs join the results in this order.
_POOLINGS: dict[str, tuple[str, _Step]] = {
    "cls": ("cls_token", lambda states: states[:, 0]),
    "max": ("max_tokens", lambda states: states.amax(1)),
    "mean": ("mean_tokens", lambda states: states.mean(1)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda s: s.sum(1) / s.shape[1] ** 0.5),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda states: states[:, -1]),
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class Embedder:
    """The steps from the last states of a model to one vector for each example.

    `files` are those beside the model. If they list no steps, the states are averaged. A step
    that is not known here is refused.
    """

    def __init__(self, files: Mapping[str, File]) -> None:
        self._files = files
        listed = _listed_steps(files[MODULES]) if MODULES in files else []
        self._steps = [
            self._step(kind, path)
            for kind, path in listed
            if kind not in ("Transformer", "Dropout")
        ]
        if not lists_pooling(files):
            self._steps.insert(0, _POOLINGS["mean"][1])

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        """Returns (examples, width) for the states of examples without padding."""
        try:
            for step in self._steps:
                states = step(states)
        except (KeyError, RuntimeError) as error:
            raise InputError(
                f"the steps in {self._files[MODULES].label} do not fit the model ({error}); copy "
                "that file and its folders from the original model"
            ) from error
        return states

    def _step(self, kind: str, path: str) -> _Step:
        match kind:
            case "Pooling":
                return _pooling(self._file(path, CONFIG))
            case "Dense":
                return _dense(self._file(path, CONFIG), self._weights(path))
            case "LayerNorm":
                return partial(_layer_norm, self._weights(path))
            case "Normalize":
                return partial(torch.nn.functional.normalize, dim=-1)
        raise UnsupportedError(
            f"{self._files[MODULES].label} lists a step of type {kind}, which --evaluate cannot "
            "run; leave that option out"
        )

    def _file(self, path: str, *names: str) -> File:
        if file := next(filter(None, (self._files.get(f"{path}/{n}") for n in names)), None):
            return file
        raise InputError(
            f"{self._files[MODULES].label} lists {path}, but {path}/{names[0]} is not beside it; "
            "copy it there from the original model"
        )

    def _weights(self, path: str) -> dict[str, torch.Tensor]:
        tensors = read_shard(self._file(path, *_WEIGHTS), path).tensors
        return {name: tensor.load().float() for name, tensor in tensors.items()}


def lists_pooling(files: Mapping[str, File]) -> bool:
    """Tells whether the files beside a model make it one for sentence embeddings."""
    return MODULES in files and any(kind == "Pooling" for kind, _ in _listed_steps(files[MODULES]))


def _listed_steps(file: File) -> list[tuple[str, str]]:
    """Returns the class and the folder of each step in `modules.json`."""
    try:
        steps = json.loads(file.as_utf8().read())
        return [(step["type"].rpartition(".")[2], str(step["path"])) for step in steps]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{file.label} is not a list of steps, each with a type and a path; download it again"
        ) from error


def _pooling(file: File) -> _Step:
    config: dict[str, Any] = file.read_json()
    flagged = [mode for mode, (flag, _) in _POOLINGS.items() if config.get(f"pooling_mode_{flag}")]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = [str(mode) for mode in (named if isinstance(named, list) else [named])]
    if unknown := next((mode for mode in modes if mode not in _POOLINGS), None):
        raise UnsupportedError(
            f"{file.label} pools by {unknown}, which --evaluate cannot run; leave that option out"
        )
    return lambda states: torch.cat([_POOLINGS[mode][1](states) for mode in modes], -1)


def _dense(file: File, weights: Mapping[str, torch.Tensor]) -> _Step:
    config = file.read_json()
    name = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    if name not in _ACTIVATIONS:
        raise UnsupportedError(
            f"{file.label} names the activation {name}, which --evaluate cannot run; leave that "
            "option out"
        )
    activation, linear = getattr(torch.nn, name)(), torch.nn.functional.linear

    def apply(inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = activation(
            linear(inputs, weights["linear.weight"], weights.get("linear.bias"))
        )
        if not config.get("use_residual"):
            return outputs
        shortcut = weights.get("residual.weight")
        return outputs + (inputs if shortcut is None else linear(inputs, shortcut))

    return apply


def _layer_norm(weights: Mapping[str, torch.Tensor], inputs: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.layer_norm(
        inputs, inputs.shape[-1:], weights["norm.weight"], weights["norm.bias"]
    )
