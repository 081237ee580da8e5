"""Models how much an error in each direction of a layer's inputs costs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.quantisation.fitting.inputs import LayerInputs
from lorafold.quantisation.rounding import seeded

_RANK_SHARE = 0.5  # of the width; the directions beyond it are too weak for a text to rank
_MOST_RANK = 1024  # this bounds the cost of a wide layer
_POWER_STEPS = 2
# Damping stands for the inputs that the text never showed. It is a share of each input's own
# energy, and a share of the median input's, which grows when there are few tokens for the width.
_OWN_DAMPING, _LEAST_DAMPING, _DAMPING_BY_WIDTH = 0.03, 0.05, 0.25
_UPDATE_RANK = 64  # the number of an update's strongest directions that are stressed
_UPDATE_STRENGTH = 5.0  # the mean strength that they gain, where a typical input's is 1


@dataclass(frozen=True, eq=False)
class InputMetric:
    """The damped H of a layer, as D (V diag(strengths - floor) Vᵀ + floor I) D.

    D is diag(sizes), which gives the middle factor a diagonal of about 1. V has the strongest
    directions, and all the others cost the same `floor`. So products with H and with its shifted
    inverse are both cheap, and no second matrix of the width squared is ever formed.
    """

    sizes: torch.Tensor  # (width,)
    directions: torch.Tensor  # V, (width, rank), with orthonormal columns
    strengths: torch.Tensor  # (rank,)
    floor: float

    @staticmethod
    def of(inputs: LayerInputs, more_damping: float = 0.0) -> InputMetric | None:
        """Returns the metric of some inputs, or None if they are all zero or not finite."""
        energies, width = inputs.diagonal(), inputs.width
        if not energies.any() or not energies.isfinite().all():
            return None
        unit = energies[energies > 0].median()
        shared = _LEAST_DAMPING + _DAMPING_BY_WIDTH * width / inputs.tokens + more_damping
        damping = (energies * _OWN_DAMPING + unit * shared)[:, None]
        sizes = (energies[:, None] + damping).sqrt_()

        def times(columns: torch.Tensor) -> torch.Tensor:
            columns = columns / sizes
            return inputs.times(columns).addcmul_(damping, columns).div_(sizes)

        rank = max(1, min(int(width * _RANK_SHARE), _MOST_RANK, inputs.tokens))
        basis = torch.randn(width, rank, generator=seeded(0, width)).to(sizes)
        for _ in range(_POWER_STEPS):
            basis = torch.linalg.qr(times(basis))[0]
        strengths, rotation = torch.linalg.eigh(basis.T @ times(basis))
        floor = max((width - strengths.sum().item()) / max(1, width - rank), _OWN_DAMPING / 2)
        sizes = sizes[:, 0] / unit.sqrt()
        return InputMetric(sizes, basis @ rotation, strengths.clamp_min(floor), floor)

    def stressing(self, update: Iterable[torch.Tensor]) -> InputMetric:
        """Returns the metric in which the inputs that an update responds to count for more.

        Those are the inputs of the text that it was trained on, which the calibration text may
        lack. `update` yields its rows in any number of parts, each (out, in).
        """
        (width, rank), sizes = self.directions.shape, self.sizes[:, None]
        probes = torch.randn(width, min(_UPDATE_RANK, width - rank), generator=seeded(1, width))
        probes = probes.to(sizes)
        sketch = sum((rows.T @ (rows @ probes) for rows in update), torch.zeros_like(probes))
        if not sketch.any() or not sketch.isfinite().all():
            return self
        # By Nyström's formula, root @ rootᵀ is the update's own Gram matrix, up to a factor.
        sketch /= sketch.abs().amax()
        values, vectors = torch.linalg.eigh(probes.T @ sketch)
        is_real = values > values[-1] * 1e-4
        root = sketch @ (vectors[:, is_real] / values[is_real].sqrt())
        root /= torch.linalg.matrix_norm(root)
        root *= _UPDATE_STRENGTH**0.5 / torch.linalg.matrix_norm(root.T @ root) / sizes
        basis = root
        for _ in range(2):  # once is not enough for a direction that is nearly among the old ones
            basis = torch.linalg.qr(basis - self.directions @ (self.directions.T @ basis))[0]
        old = torch.cat([self.strengths, self.strengths.new_full(basis.shape[1:], self.floor)])
        basis = torch.cat([self.directions, basis], 1)
        inner = basis.T @ root
        strengths, rotation = torch.linalg.eigh(old.diag().addmm_(inner, inner.T))
        return InputMetric(
            self.sizes, basis @ rotation, strengths.clamp_min(self.floor), self.floor
        )

    def times(self, errors: torch.Tensor) -> torch.Tensor:
        """Returns errors @ H, for errors that are (out, in)."""
        return self._filtered(errors, self.strengths, self.floor).mul_(self.sizes)

    def shrunk(self, errors: torch.Tensor, pull: float) -> torch.Tensor:
        """Returns the E that minimises E H Eᵀ + pull |(E - errors) D|²."""
        kept, rest = pull / (self.strengths + pull), pull / (self.floor + pull)
        return self._filtered(errors, kept, rest).div_(self.sizes)

    def _filtered(self, errors: torch.Tensor, gains: torch.Tensor, rest: float) -> torch.Tensor:
        """Multiplies the part of errors @ D in each direction by its gain, or else by `rest`."""
        scaled = errors * self.sizes
        along = (scaled @ self.directions).mul_(gains - rest)
        return scaled.addmm_(along, self.directions.T, beta=rest)
