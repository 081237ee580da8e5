"""How one output tensor is made: a stored tensor, and edits that are applied tile by tile."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from lorafold.deferred import torch
from lorafold.execution.tasks import TASK_BYTES, spans
from lorafold.linalg.precision import Precision
from lorafold.placement import Placement
from lorafold.quantisation.base import Encoder
from lorafold.storage.tensors import LazyTensor, TensorSpec

# Small enough that a tile stays in a core's cache from its read to its write.
_TILE_ELEMENTS = {"cpu": 2**19}
_DEVICE_TILE_ELEMENTS = 2**23

Step = Callable[["torch.Tensor", int], None]  # changes a flat tile that starts at that element


class Edit(ABC):
    placement: Placement

    @property
    def needs_whole(self) -> bool:
        """Whether preparing any part of it costs a pass over the whole weight."""
        return False

    @abstractmethod
    def prepare(self, elements: range, precision: Precision) -> Step | None:
        """Reads what those elements of the target need. None if it does not touch them."""


class Tile(NamedTuple):
    start: int
    stored: torch.Tensor
    values: torch.Tensor
    before: torch.Tensor | None  # the values before the updates, if that was asked for


@dataclass(frozen=True, eq=False)
class Recipe:
    source: LazyTensor
    spec: TensorSpec
    is_replaced: bool = False  # the source comes from an adapter
    overwrites: tuple[Edit, ...] = ()
    updates: tuple[Edit, ...] = ()
    encoder: Encoder | None = None  # if it is stored as codes
    outputs: tuple[str, ...] = ()  # the names of those codes and their scales
    follows: str | None = None  # the codes with which this scale is written

    @property
    def stored(self) -> TensorSpec:
        return self.encoder.specs[0] if self.encoder else self.spec

    @property
    def edits(self) -> tuple[Edit, ...]:
        return self.overwrites + self.updates

    @property
    def is_copy(self) -> bool:
        unchecked = self.is_replaced and self.source.dtype.is_float
        is_made = self.edits or self.encoder or self.follows or unchecked
        return self.source.dtype == self.spec.dtype and not is_made

    @property
    def original(self) -> Recipe:
        return replace(self, updates=())

    def tile_elements(self, device: str, width: int = 1) -> int:
        """Whole rows, under `width` and under every edit's idea of a row."""
        width = math.lcm(
            width,
            self.encoder.unit if self.encoder else 1,
            *(edit.placement.shape[1] or 1 for edit in self.edits),
        )
        return max(1, _TILE_ELEMENTS.get(device, _DEVICE_TILE_ELEMENTS) // width) * width

    def spans(self, device: str) -> Iterator[range]:
        """The stretches that are each one task's."""
        tile = self.tile_elements(device)
        step = tile * max(1, TASK_BYTES // self.spec.dtype.size_bytes // tile)
        is_one = any(edit.needs_whole for edit in self.edits)
        is_one = is_one or bool(self.encoder and self.encoder.is_one_task)
        return spans(self.spec.count, max(step, self.spec.count * is_one))

    def tiles(
        self,
        elements: range,
        precision: Precision,
        step: int | None = None,
        keeps_before: Callable[[int], bool] = lambda _: False,
    ) -> Iterator[Tile]:
        """Each is valid until the next is taken. `keeps_before` is given a tile's number."""
        overwrites, updates = (
            [ready for edit in edits if (ready := edit.prepare(elements, precision))]
            for edits in (self.overwrites, self.updates)
        )
        step = step or self.tile_elements(precision.device)
        buffer = precision.empty(min(step, len(elements)))
        for start, stored in zip(elements[::step], self.source.chunks(elements, step), strict=True):
            values = (buffer if len(stored) == len(buffer) else buffer[: len(stored)]).copy_(stored)
            for apply in overwrites:
                apply(values, start)
            before = values.clone() if updates and keeps_before(start // step) else None
            for apply in updates:
                apply(values, start)
            yield Tile(start, stored, values, before)
