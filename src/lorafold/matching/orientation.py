"""Whether a layer stores (out, in) or (in, out). A square weight's shape does not tell."""

from __future__ import annotations

from collections.abc import Container
from functools import cached_property

from lorafold.adapters.adapter import Module, Orientation
from lorafold.architectures.core.layer_kinds import is_token_embedding
from lorafold.architectures.generic import CONV1D_LAYERS, CONV1D_MODELS
from lorafold.call_log import took_effect
from lorafold.errors import MismatchError
from lorafold.models.model import Model
from lorafold.storage.tensors import MetaTensor

_WIDENING_LAYERS = ("c_attn", "c_fc")


def _layer(name: str) -> str:
    return name.removesuffix(".weight").rpartition(".")[2]


def may_be_table(name: str, weights: Container[str]) -> bool:
    """An embedding is stored transposed whatever the linear layers are, and has no bias."""
    return name.removesuffix("weight") + "bias" not in weights


class Orientations:
    def __init__(self, model: Model, declared: bool | None) -> None:
        """`declared` is the user's word on square weights."""
        self.model, self._declared = model, declared

    def declared(self, target: str) -> bool | None:
        """Returns the user's word, for a weight whose orientation its shape does not settle."""
        if not isinstance(self.model.weights.get(target), MetaTensor):  # or else there is no base
            took_effect("fan_in_fan_out")
        return self._declared

    def options(self, module: Module, target: str) -> tuple[bool, ...]:
        """The values of `transposed` that may be right, the likelier first."""
        if module.orientation in (Orientation.PLAIN, Orientation.TRANSPOSED):
            return (module.orientation is Orientation.TRANSPOSED,)
        known = self._by_architecture(module, target)
        return (False, True) if known is not False or self._declared else (False,)

    def is_transposed(self, target: str) -> bool:
        """Of a linear layer, with no factors to go by."""
        declared = self.declared(target)
        if _layer(target) not in CONV1D_LAYERS:
            return bool(declared)
        shown = self._shown_by_base(target) if declared is None else declared
        return self.model.model_type in CONV1D_MODELS if shown is None else shown

    def settle(self, module: Module, target: str, votes: set[bool]) -> bool:
        """For a weight that fits both ways. `votes` are the ways that oblong ones fitted."""
        if (declared := self.declared(target)) is not None:
            return declared
        if module.orientation is Orientation.DOUBTFUL and is_token_embedding(target):
            return True
        named_so = "emb" in _layer(target) and may_be_table(target, self.model.weights)
        if module.orientation is Orientation.DOUBTFUL and named_so:
            raise unsettled(target, self.model)
        if (shown := self._shown_by_base(target)) is not None:
            return shown
        if len(votes) == 1 and _layer(target) not in CONV1D_LAYERS:
            return next(iter(votes))
        if self.model.model_type:
            return self.model.model_type in CONV1D_MODELS and _layer(target) in CONV1D_LAYERS
        raise unsettled(target, self.model)

    def _by_architecture(self, module: Module, target: str) -> bool | None:
        if module.orientation is Orientation.DOUBTFUL:
            return None
        shown = self._shown_by_base(target)
        return shown if _layer(target) in CONV1D_LAYERS else bool(shown)

    def _shown_by_base(self, target: str) -> bool | None:
        votes = self._votes[_layer(target) in CONV1D_LAYERS]
        return next(iter(votes)) if len(votes) == 1 else None

    @cached_property
    def _votes(self) -> dict[bool, set[bool]]:
        """How oblong layers are stored, for those that are named like Conv1D and the others."""
        votes: dict[bool, set[bool]] = {False: set(), True: set()}
        weights = self.model.weights
        for name, weight in weights.items():
            if len(set(weight.shape)) == len(weight.shape) == 2 and name.endswith(".weight"):
                group = votes[_layer(name) in CONV1D_LAYERS]
                bias = weights.get(name.removesuffix("weight") + "bias")
                if bias and bias.count in weight.shape:
                    group.add(bias.count == weight.shape[1])
                elif _layer(name) in _WIDENING_LAYERS:
                    group.add(weight.shape[1] > weight.shape[0])
        return votes


def unsettled(target: str, model: Model) -> MismatchError:
    return MismatchError(
        f"{target} is square, and nothing in {model.label} shows which way round it is stored; "
        "pass --fan-in-fan-out if it is (in, out), as in GPT-2, or else --no-fan-in-fan-out"
    )
