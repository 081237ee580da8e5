"""Tells whether a layer stores (out, in) or (in, out), which a square weight's shape does not."""

from __future__ import annotations

from collections.abc import Container
from functools import cache, cached_property, partial

from lorafold.adapters.adapter import Module, Orientation
from lorafold.architectures.core.architecture import LayerKind
from lorafold.architectures.core.layer_kinds import is_kind, is_token_embedding, may_be_embedding
from lorafold.architectures.registry import model_type_named
from lorafold.call_log import took_effect
from lorafold.errors import MismatchError
from lorafold.models.model import Model
from lorafold.storage.tensors import MetaTensor


def _is_kind(name: str, kind: LayerKind) -> bool:
    return is_kind(name.removesuffix(".weight"), kind)


def lacks_bias(name: str, weights: Container[str]) -> bool:
    """Says whether a weight could be an embedding's, which it cannot be if it has a bias.

    An embedding is stored (in, out), whichever way the model's linear layers are.
    """
    return name.removesuffix("weight") + "bias" not in weights


class Orientations:
    """The evidence on which way round a model stores each weight. "Transposed" is (in, out)."""

    def __init__(self, model: Model, declared: bool | None) -> None:
        """Takes as `declared` what the user said of square weights, with --fan-in-fan-out."""
        self.model, self._declared = model, declared
        self._uses_conv1d = model_type_named(model.model_type).uses_conv1d
        self._may_be_conv1d = cache(partial(_is_kind, kind=LayerKind.PERHAPS_CONV1D))

    def declared(self, target: str) -> bool | None:
        """Returns what the user said, for a weight whose shape leaves its orientation open."""
        if not isinstance(self.model.weights.get(target), MetaTensor):  # or else there is no base
            took_effect("fan_in_fan_out")
        return self._declared

    def options(self, module: Module, target: str) -> tuple[bool, ...]:
        """Returns the values of `transposed` that may be right for a module, the likelier first."""
        if module.orientation in (Orientation.PLAIN, Orientation.TRANSPOSED):
            return (module.orientation is Orientation.TRANSPOSED,)
        known = self._by_architecture(module, target)
        return (False, True) if known is not False or self._declared else (False,)

    def is_transposed(self, target: str) -> bool:
        """Says whether a linear layer is stored (in, out), where there are no factors to go by."""
        declared = self.declared(target)
        if not self._may_be_conv1d(target):
            return bool(declared)
        shown = self._shown_by_base(target) if declared is None else declared
        return self._uses_conv1d if shown is None else shown

    def settle(self, module: Module, target: str, votes: set[bool]) -> bool:
        """Says whether a weight that fits both ways is stored (in, out), and refuses if unsure.

        `votes` are the values of `transposed` with which the adapter's oblong modules fitted.
        """
        if (declared := self.declared(target)) is not None:
            return declared
        if module.orientation is Orientation.DOUBTFUL and is_token_embedding(target):
            return True
        if (
            module.orientation is Orientation.DOUBTFUL
            and may_be_embedding(target.removesuffix(".weight"))
            and lacks_bias(target, self.model.weights)
        ):
            raise unsettled(target, self.model)
        if (shown := self._shown_by_base(target)) is not None:
            return shown
        if len(votes) == 1 and not self._may_be_conv1d(target):
            return next(iter(votes))
        if self.model.model_type:
            return self._uses_conv1d and self._may_be_conv1d(target)
        raise unsettled(target, self.model)

    def _by_architecture(self, module: Module, target: str) -> bool | None:
        if module.orientation is Orientation.DOUBTFUL:
            return None
        shown = self._shown_by_base(target)
        return shown if self._may_be_conv1d(target) else bool(shown)

    def _shown_by_base(self, target: str) -> bool | None:
        votes = self._votes[self._may_be_conv1d(target)]
        return next(iter(votes)) if len(votes) == 1 else None

    @cached_property
    def _votes(self) -> dict[bool, set[bool]]:
        """The ways that oblong layers are stored, by whether they are named like a Conv1D."""
        votes: dict[bool, set[bool]] = {False: set(), True: set()}
        weights = self.model.weights
        for name, weight in weights.items():
            if len(set(weight.shape)) == len(weight.shape) == 2 and name.endswith(".weight"):
                group = votes[is_conv1d := self._may_be_conv1d(name)]
                bias = weights.get(name.removesuffix("weight") + "bias")
                if bias and bias.count in weight.shape:
                    group.add(bias.count == weight.shape[1])
                elif is_conv1d and _is_kind(name, LayerKind.WIDENING_CONV1D):
                    group.add(weight.shape[1] > weight.shape[0])
        return votes


def unsettled(target: str, model: Model) -> MismatchError:
    """Returns the error for a square weight whose orientation nothing shows."""
    return MismatchError(
        f"{target} is square, and nothing in {model.label} shows which way round it is stored; "
        "pass --fan-in-fan-out if it is (in, out), as in GPT-2, or else --no-fan-in-fan-out"
    )
