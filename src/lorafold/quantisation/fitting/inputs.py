"""Gathers the inputs that a matrix meets."""

from __future__ import annotations

from itertools import pairwise

from lorafold.deferred import torch

_BAND_COLUMNS = 512  # XᵀX is summed in bands this wide, and only on one side of its diagonal


class LayerInputs:
    """The inputs X of one layer, (tokens, width), held as X or as XᵀX, whichever is smaller.

    So an expert that gets few tokens takes little memory, and a long text takes no more than a
    short one.
    """

    def __init__(self, width: int) -> None:
        self.width, self.tokens = width, 0
        self._rows: list[torch.Tensor] = []
        self._moments: torch.Tensor | None = None
        self._is_mirrored = False

    def add(self, inputs: torch.Tensor) -> None:
        """Takes more inputs, which it does not keep a view of."""
        self.tokens += len(inputs)
        if self.tokens <= self.width:
            self._rows.append(inputs.clone())
            return
        self._rows.append(inputs)
        if self._moments is None:
            self._moments = inputs.new_zeros(self.width, self.width)
        while self._rows:
            rows = self._rows.pop(0)
            for start, stop in self._bands():
                self._moments[start:stop, :stop].addmm_(rows[:, start:stop].T, rows[:, :stop])
        self._is_mirrored = False

    def finish(self) -> None:
        """Gets ready for the methods below, which any number of threads may then call."""
        if self._moments is not None and not self._is_mirrored:
            for start, stop in self._bands():
                self._moments[:start, start:stop] = self._moments[start:stop, :start].T
            self._is_mirrored = True

    def diagonal(self) -> torch.Tensor:
        """Returns the diagonal of XᵀX."""
        if self._moments is not None:
            return self._moments.diagonal().clone()
        return torch.stack([torch.linalg.vector_norm(x, dim=0) ** 2 for x in self._rows]).sum(0)

    def times(self, columns: torch.Tensor) -> torch.Tensor:
        """Returns XᵀX @ columns."""
        if self._moments is not None:
            return self._moments @ columns
        product = torch.zeros_like(columns)
        for rows in self._rows:
            product.addmm_(rows.T, rows @ columns)
        return product

    def output_error(self, errors: torch.Tensor) -> float:
        """Returns the summed squares of what errors in a weight, (out, in), add to its outputs."""
        if self._moments is not None:
            return (errors @ self._moments).mul_(errors).sum().item()
        return sum((rows @ errors.T).square_().sum().item() for rows in self._rows)

    def _bands(self) -> list[tuple[int, int]]:
        return list(pairwise([*range(0, self.width, _BAND_COLUMNS), self.width]))
