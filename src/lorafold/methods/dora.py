"""DoRA's weight is m · V / |V| with V = W + D. Changing D changes the norms, and so the best m."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.linalg.factored import Factors

_TILE_ELEMENTS = 2**19


@dataclass(frozen=True)
class DoraRefit:
    """For each slice that has a magnitude."""

    old_with_new: torch.Tensor  # the cosine between V under the old and the new update
    base_along_old: torch.Tensor  # <W, V / |V|>
    base_squared: torch.Tensor

    @staticmethod
    def of(weight: torch.Tensor, old: Factors, new: Factors, axis: int, group: int) -> DoraRefit:
        """A slice is a row (axis 0), or `group` neighbouring columns (axis 1)."""
        sums = old.up.new_zeros(5, weight.shape[axis], dtype=torch.float64)
        step = max(1, _TILE_ELEMENTS // weight.shape[1])
        for start in range(0, len(weight), step):
            rows = slice(start, start + step)
            w = weight[rows].to(sums)
            v, u = (w + pair.up[rows] @ pair.down for pair in (old, new))
            products = ((v, v), (u, u), (v, u), (w, v), (w, w))
            parts = [torch.linalg.vecdot(a, b, dim=1 - axis) for a, b in products]
            sums[:, slice(None) if axis else rows] += torch.stack(parts)
        vv, uu, vu, wv, ww = sums.view(5, -1, group).sum(2)
        cosines = (vu / (vv * uu).sqrt()).nan_to_num(0.0, 0.0, 0.0)
        return DoraRefit(cosines, (wv / vv.sqrt()).nan_to_num(0.0, 0.0, 0.0), ww)

    def refitted(self, magnitudes: torch.Tensor) -> torch.Tensor:
        """Those that bring the new weight closest to the old."""
        return magnitudes * self.old_with_new

    def squared_update(self, magnitudes: torch.Tensor) -> float:
        """Of the old weight's difference from the base."""
        squares = magnitudes.square() - 2 * magnitudes * self.base_along_old + self.base_squared
        return max(0.0, squares.sum().item())

    def squared_error(self, old: torch.Tensor, new: torch.Tensor) -> float:
        squares = old.square() - 2 * old * new * self.old_with_new + new.square()
        return max(0.0, squares.sum().item())
