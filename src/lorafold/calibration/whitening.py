"""Evens out the gradients of linear layers over the directions of their inputs.

A few directions hold most of a layer's input. They fill its gradient with noise, and a step along
them changes the output most. Multiplying the gradient by the inverse of the inputs' second moments
tripled what thirty steps gained on validation text.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lorafold.calibration.network import watching
from lorafold.deferred import torch, transformers

MEASURED_BATCHES = 6
MOMENTUM = 0.6  # of Adam, which with whitened gradients did better than the usual 0.9
_DAMPING = 0.5  # as a share of the mean square, so that rare directions are not trusted too far


class GradientWhitener:
    """The inverse second moments of the inputs of each linear layer in a module.

    `run` must send some text through the module.
    """

    def __init__(self, module: Any, run: Callable[[], object]) -> None:
        kinds = (torch.nn.Linear, transformers.Conv1D)
        self._layers = {n: m for n, m in module.named_modules() if isinstance(m, kinds)}
        self._inverses: dict[str, torch.Tensor] = {}
        last_name, last_inputs = "", None

        def add(name: str, inputs: torch.Tensor, _: torch.Tensor) -> None:
            nonlocal last_name, last_inputs
            if inputs is last_inputs:  # as for Q, K and V, which then share one matrix
                self._inverses[name] = self._inverses[last_name]
                return
            rows = inputs[:, 1:].flatten(0, 1)  # the first token's are often huge
            if name not in self._inverses:
                self._inverses[name] = rows.new_zeros(rows.shape[1], rows.shape[1])
            self._inverses[name].addmm_(rows.T, rows)
            last_name, last_inputs = name, inputs

        with watching(self._layers, add):
            run()
        for squares in set(self._inverses.values()):
            squares.div_(squares.diagonal().mean().clamp_min(1e-30)).diagonal().add_(_DAMPING)
            squares.copy_(torch.cholesky_inverse(torch.linalg.cholesky(squares)))

    def apply(self) -> None:
        """Whitens the gradients that the layers' weights have now."""
        for name, inverse in self._inverses.items():
            layer = self._layers[name]
            if (gradient := layer.weight.grad) is not None:
                is_plain = isinstance(layer, torch.nn.Linear)
                layer.weight.grad = gradient @ inverse if is_plain else inverse @ gradient
