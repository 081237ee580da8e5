"""What an adapter can do to a part of a weight: overwrite it, add to it, or also rescale it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from lorafold.adapters.adapter import BaseInit, Magnitude
from lorafold.deferred import torch
from lorafold.linalg.precision import Precision
from lorafold.merging.recipes import Edit, Recipe, Step
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.updates import Adder, Update, product_adder
from lorafold.placement import Patch, Placement, Window, as_slice

Inputs = tuple[tuple[Placement, Recipe], ...]  # the whole weight of a module, before its edit
_Terms = list[tuple[Adder, float]]
_Part = tuple["torch.Tensor", "torch.Tensor"]


@dataclass(frozen=True, eq=False)
class Overwrite(Edit):
    placement: Placement
    values: LazyMatrix

    def prepare(self, elements: range, precision: Precision) -> Step | None:
        windows = self.placement.windows(elements)
        loaded = [(w, self.values.cut(w.outs, w.ins).load(precision)) for w in windows]

        def apply(tile: torch.Tensor, start: int) -> None:
            for window, values in loaded:
                if patch := window.within(tile, start):
                    patch.values.copy_(values[patch.outs, patch.ins])

        return apply if loaded else None


@dataclass(frozen=True, eq=False)
class Add(Edit):
    """W + strength · (scale · update − the part that training first took out of W)."""

    placement: Placement
    update: Update
    scale: float
    strength: float
    initial: BaseInit | None
    inputs: Inputs

    @property
    def needs_whole(self) -> bool:
        return self.initial is not None

    def prepare(self, elements: range, precision: Precision) -> Step | None:
        if not (windows := list(self.placement.windows(elements))):
            return None
        part = self._initial_part(precision)
        loaded = [(window, self._terms(window, part, precision)) for window in windows]

        def apply(tile: torch.Tensor, start: int) -> None:
            for window, terms in loaded:
                if patch := window.within(tile, start):
                    for add, scale in terms:
                        add(patch, self.strength * scale)

        return apply

    def _terms(self, window: Window, part: _Part | None, precision: Precision) -> _Terms:
        terms = [(self.update.load(window.outs, window.ins, precision), self.scale)]
        if part and self.initial:
            up, down = part[0][as_slice(window.outs)], part[1][:, as_slice(window.ins)]
            terms.append((product_adder(up, down), -self.scale if self.initial.scaled else -1.0))
        return terms

    def _initial_part(self, precision: Precision) -> _Part | None:
        if not self.initial:
            return None
        weight = whole_weight(self.update.shape, self.inputs, precision)
        return self.initial.part(weight, self.update.rank or 0)


@dataclass(frozen=True, eq=False)
class AddAndRescale(Add):
    """DoRA: with V the sum at strength 1 and W' = m · V / |V|, W + strength · (W' − W)."""

    magnitude: Magnitude

    @property
    def needs_whole(self) -> bool:
        return super().needs_whole or not self._has_norms_in_rows

    @property
    def _has_norms_in_rows(self) -> bool:
        """Whether each norm is that of one stored row, which a tile holds whole."""
        axis, placement = self.magnitude.axis, self.placement
        across = placement.rows if placement.transposed else placement.columns
        whole = [len(run.source) for run in across] == [self.update.shape[1 - axis]]
        return whole and self.magnitude.group == 1 and (axis == 0) != placement.transposed

    def prepare(self, elements: range, precision: Precision) -> Step | None:
        if not (windows := list(self.placement.windows(elements))):
            return None
        part, axis = self._initial_part(precision), self.magnitude.axis
        loaded = [(window, self._terms(window, part, precision)) for window in windows]
        magnitudes = self.magnitude.values.load(precision).repeat_interleave(self.magnitude.group)
        all_norms = None if self._has_norms_in_rows else self._norms(part, precision)

        def apply(tile: torch.Tensor, start: int) -> None:
            for window, terms in loaded:
                if not (patch := window.within(tile, start)):
                    continue
                values, along = patch.values, _along(window, patch, axis)
                before = None if self.strength == 1 else values.clone()
                for add, scale in terms:
                    add(patch, scale)
                norms = values.norm(dim=1 - axis) if all_norms is None else all_norms[along]
                factors = (magnitudes[along] / norms).masked_fill_(norms == 0, 0.0)
                values.mul_(factors.unsqueeze(1 - axis))
                if before is not None:
                    values.sub_(before).mul_(self.strength).add_(before)

        return apply

    def _norms(self, part: _Part | None, precision: Precision) -> torch.Tensor:
        axis = self.magnitude.axis
        squares = precision.zeros(self.update.shape[axis])
        for placement, recipe in self.inputs:
            terms = {w: self._terms(w, part, precision) for w in placement.windows()}
            for window, patch in _patches(placement, recipe, precision):
                for add, scale in terms[window]:
                    add(patch, scale)
                squares[_along(window, patch, axis)] += patch.values.square_().sum(1 - axis)
        group = self.magnitude.group
        return squares.view(-1, group).sum(1).sqrt_().repeat_interleave(group)


def whole_weight(shape: tuple[int, int], inputs: Inputs, precision: Precision) -> torch.Tensor:
    """As (out, in), before any update."""
    weight = precision.zeros(*shape)
    for placement, recipe in inputs:
        for window, patch in _patches(placement, recipe.original, precision):
            outs, ins = window.outs[patch.outs], window.ins[patch.ins]
            weight[as_slice(outs), as_slice(ins)] = patch.values
    return weight


def _along(window: Window, patch: Patch, axis: int) -> slice:
    return as_slice(window.ins[patch.ins] if axis else window.outs[patch.outs])


def _patches(
    placement: Placement, recipe: Recipe, precision: Precision
) -> Iterator[tuple[Window, Patch]]:
    windows = list(placement.windows())
    step = recipe.tile_elements(precision.device, placement.shape[1])
    for tile in recipe.tiles(range(recipe.spec.count), precision, step):
        for window in windows:
            if patch := window.within(tile.values, tile.start):
                yield window, patch
