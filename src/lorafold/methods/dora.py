"""DoRA, which adds an update and then gives each row or column of the weight a trained norm."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, partial

from lorafold.deferred import torch
from lorafold.errors import UnsupportedError
from lorafold.linalg.factored import Factors
from lorafold.linalg.precision import Precision
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.transforms import (
    ADDITION,
    EffectOnWeight,
    Operands,
    PatchStep,
    Transform,
    WeightFunction,
    WeightLoader,
    WindowLoader,
)
from lorafold.methods.updates import Update
from lorafold.placement import Patch, Window, as_slice
from lorafold.storage.tensors import LazyTensor

_TILE_ELEMENTS = 2**19


@dataclass(frozen=True)
class Dora(Transform):
    """DoRA's transform: W′ = m · V / |V|, where V is the weight that `inner` makes of W.

    The norms |V| are those of slices. A slice is a row of the (out, in) weight, or a group of
    neighbouring columns.
    """

    magnitudes: LazyMatrix  # m, as (slices, 1)
    axis: int  # 0 if the slices are rows, and 1 if they are columns
    group: int = 1  # how many neighbouring columns share a magnitude, as a kernel's taps do
    inner: Transform = ADDITION

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("dora", *self.inner.kinds)

    def needs_whole_weight(self, operands: Operands) -> bool:
        return self.inner.needs_whole_weight(operands) or not self._has_norms_in_tiles(operands)

    def prepare(self, operands: Operands, precision: Precision) -> WindowLoader:
        load_inner = self.inner.prepare(operands, precision)
        magnitudes = self._load_magnitudes(precision)
        all_norms = None
        if not self._has_norms_in_tiles(operands):
            all_norms = self._all_norms(operands, load_inner, precision)

        def load(window: Window) -> PatchStep:
            apply_inner = load_inner(window)

            def step(patch: Patch, strength: float) -> None:
                values, slices = patch.values, self._slices_in(window, patch)
                before = None if strength == 1 else values.clone()
                apply_inner(patch, 1.0)
                norms = values.norm(dim=1 - self.axis) if all_norms is None else all_norms[slices]
                self._rescale(values, magnitudes[slices], norms)
                if before is not None:
                    values.sub_(before).mul_(strength).add_(before)

            return step

        return load

    def as_update(self, update: Update, scale: float, weight: WeightLoader) -> tuple[Update, float]:
        change = partial(self._change, *self.inner.as_update(update, scale, weight))
        return EffectOnWeight("dora", update.shape, weight, change), 1.0

    def _change(
        self, update: Update, scale: float, weight: torch.Tensor, precision: Precision
    ) -> torch.Tensor:
        """Returns W′ − W for a whole weight, where V = W + scale · update."""
        values = update.to_dense(precision).mul_(scale).add_(weight)
        norms = values.norm(dim=1 - self.axis).view(-1, self.group).norm(dim=1)
        self._rescale(values, self._load_magnitudes(precision), norms.repeat_interleave(self.group))
        return values.sub_(weight)

    def _rescale(self, values: torch.Tensor, magnitudes: torch.Tensor, norms: torch.Tensor) -> None:
        """Turns V into m · V / |V| in place. A slice of zeros stays zero."""
        values.mul_((magnitudes / norms).masked_fill_(norms == 0, 0.0).unsqueeze(1 - self.axis))

    def _load_magnitudes(self, precision: Precision) -> torch.Tensor:
        """Returns one magnitude for each row or column, repeated within a group."""
        return self.magnitudes.load(precision).repeat_interleave(self.group)

    def _has_norms_in_tiles(self, operands: Operands) -> bool:
        return self.group == 1 and operands.has_whole_slices(self.axis)

    def _all_norms(
        self, operands: Operands, load_inner: WindowLoader, precision: Precision
    ) -> torch.Tensor:
        """Returns |V| for each row or column, from one pass over the weight's tiles."""
        squares, load_once = precision.zeros(operands.update.shape[self.axis]), cache(load_inner)
        for window, patch in operands.base.patches(precision):
            load_once(window)(patch, 1.0)
            squares[self._slices_in(window, patch)] += patch.values.square_().sum(1 - self.axis)
        return squares.view(-1, self.group).sum(1).sqrt_().repeat_interleave(self.group)

    def _slices_in(self, window: Window, patch: Patch) -> slice:
        return as_slice(window.ins[patch.ins] if self.axis else window.outs[patch.outs])


def refuse_on_weight_function(magnitudes: LazyTensor, inner: Transform) -> None:
    """Refuses DoRA's magnitudes on a module that adds no update to its weight."""
    if isinstance(inner, WeightFunction):
        raise UnsupportedError(
            f"{magnitudes.origin} has DoRA's {magnitudes.name} on a module of {inner.kind}, which "
            "lorafold does not apply; use its trainer's own tools"
        )


@dataclass(frozen=True)
class DoraRefit:
    """The sums from which DoRA's magnitudes are fitted anew once its update has a lower rank.

    DoRA's weight is m · V / |V| with V = W + D. Changing D turns V, and so changes the best m. Each
    field has one value for each slice that has a magnitude.
    """

    old_with_new: torch.Tensor  # the cosine between V under the old and the new update
    base_along_old: torch.Tensor  # <W, V / |V|>
    base_squared: torch.Tensor

    @staticmethod
    def of(weight: torch.Tensor, old: Factors, new: Factors, axis: int, group: int) -> DoraRefit:
        """Computes the sums for a weight and its old and new scaled factors, a tile at a time.

        A slice is a row (axis 0), or `group` neighbouring columns (axis 1).
        """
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
        """Returns the magnitudes that bring the new weight closest to the old."""
        return magnitudes * self.old_with_new

    def squared_update(self, magnitudes: torch.Tensor) -> float:
        """Returns the squared norm of the old weight's difference from the base."""
        squares = magnitudes.square() - 2 * magnitudes * self.base_along_old + self.base_squared
        return max(0.0, squares.sum().item())

    def squared_error(self, old: torch.Tensor, new: torch.Tensor) -> float:
        """Returns the squared distance between the weights under old and new magnitudes."""
        squares = old.square() - 2 * old * new * self.old_with_new + new.square()
        return max(0.0, squares.sum().item())
