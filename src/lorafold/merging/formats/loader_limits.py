"""Asks the installed transformers which linear layers it could not load quantised."""

from __future__ import annotations

from lorafold.deferred import torch
from lorafold.models.loading.skeleton import Skeleton


class LoaderLimits(Skeleton):
    """A model without weights, on which the steps of loading a quantised one are tried."""

    def never_replaced(self) -> set[str]:
        """Names the linear layers that get no fp8 kernel, and so would ignore their scales."""
        kept_wide = self._network._keep_in_fp32_modules or ()
        return {
            name
            for name, layer in self._linear_layers().items()
            if type(layer) is not torch.nn.Linear or any(f".{w}." in f".{name}." for w in kept_wide)
        }

    def needing_a_weight(self) -> set[str]:
        """Names the linear layers whose `.weight` loading uses, which a packed layer lacks.

        It runs the model's initialisation, as loading does, with those weights taken away.
        """
        layers = self._linear_layers()
        taken = {layer: layer._parameters.pop("weight") for layer in layers.values()}
        while taken:
            try:
                self._network.initialize_weights()
                break
            except AttributeError as error:
                layer = _owner_in(error)
                if layer not in taken:
                    break
                layer._parameters["weight"] = taken.pop(layer)
            except Exception:  # a step that needs values, which is no sign against any layer
                break
        for layer, weight in taken.items():
            layer._parameters["weight"] = weight
        return {name for name, layer in layers.items() if layer not in taken}

    def _linear_layers(self) -> dict[str, torch.nn.Linear]:
        modules = self._network.named_modules()
        return {
            name: module
            for name, module in modules
            if isinstance(module, torch.nn.Linear) and "weight" in module._parameters
        }


def _owner_in(error: AttributeError) -> torch.nn.Linear | None:
    """Returns the linear layer on which an attribute was not found."""
    return error.obj if isinstance(error.obj, torch.nn.Linear) else None
