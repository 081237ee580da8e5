"""Describes how one output tensor is computed: a source, and edits applied tile by tile."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

from lorafold.deferred import torch
from lorafold.execution.tasks import TASK_BYTES, spans
from lorafold.linalg.precision import Precision
from lorafold.placement import Placement
from lorafold.quantisation.base import PackableWeight
from lorafold.quantisation.grid import QuantisedTile
from lorafold.storage.buffers import new_buffer
from lorafold.storage.tensors import LazyTensor, TensorSpec

# Small enough that a tile stays in a core's cache from its read to its write.
_TILE_ELEMENTS = {"cpu": 2**19}
_DEVICE_TILE_ELEMENTS = 2**23
_MOST_JOINED_TILES = 8

# A prepared edit. It changes a flat tile in place, given the index of the tile's first element.
Step = Callable[["torch.Tensor", int], None]


def tile_limit(device: str) -> int:
    """Returns the most elements that a tile has on a device, unless a single row has more."""
    return _TILE_ELEMENTS.get(device, _DEVICE_TILE_ELEMENTS)


class Edit(ABC):
    """A change to the part of a weight that `placement` covers, which is applied tile by tile."""

    placement: Placement

    @property
    def needs_whole(self) -> bool:
        """Whether preparing any part of the edit costs a pass over the whole weight."""
        return False

    @property
    def product_rank(self) -> int:
        """The inner size of the matrix product that it adds to each tile, or 0 if it has none."""
        return 0

    @abstractmethod
    def prepare(self, elements: range, precision: Precision) -> Step | None:
        """Reads what those elements of the weight need, and returns the step that changes them.

        It returns None if the edit does not touch them.
        """


class Tile(NamedTuple):
    """A flat run of a weight's elements, from `start` on, before and after its edits."""

    start: int
    stored: torch.Tensor | None  # the source's values in its own type, unless they were decoded
    values: torch.Tensor  # the exact result
    before: torch.Tensor | None  # the values before the updates, in some float type, if kept
    quantised: QuantisedTile | None = None  # the old grid and codes, if it is to be packed again


@dataclass(frozen=True, eq=False)
class Recipe:
    """The way to compute one output tensor: a source, the edits to it, and the form of the result.

    `spec` is the result's shape and float type. A weight that stays quantised has `packed` too,
    and its recipe writes every key in `outputs`. Each of those but the first has a recipe that
    only holds its place, with `written_by`.
    """

    source: LazyTensor
    spec: TensorSpec
    _: KW_ONLY
    is_replaced: bool = False  # the source comes from an adapter
    overwrites: tuple[Edit, ...] = ()  # edits that replace parts, which are applied first
    updates: tuple[Edit, ...] = ()
    packed: PackableWeight | None = None  # the weight whose format the result takes
    has_new_scales: bool = False  # `packed` gives only the format, and its own values mean nothing
    outputs: tuple[str, ...] = ()  # the keys of that weight's parts in the output
    written_by: str | None = None  # the key of the codes whose recipe writes this tensor

    @property
    def stored(self) -> TensorSpec:
        """The type and shape of the tensor in the output; for a packed weight, of its codes."""
        return self.packed.output_specs()[0] if self.packed else self.spec

    @property
    def edits(self) -> tuple[Edit, ...]:
        """All the edits, in the order in which they are applied."""
        return self.overwrites + self.updates

    @property
    def is_copy(self) -> bool:
        """Whether the output is the source's bytes.

        A float tensor from an adapter is never just copied, so that NaNs in it are caught.
        """
        is_unchecked = self.is_replaced and self.source.dtype.is_float
        is_computed = self.edits or self.packed or self.written_by or is_unchecked
        return self.source.dtype == self.spec.dtype and not is_computed

    @property
    def is_quick(self) -> bool:
        """Whether it only updates the base's own weight, in a format that is quick to round to."""
        is_own = self.source is self.packed and not (self.has_new_scales or self.is_replaced)
        return bool(is_own and self.packed and self.packed.is_quick)

    @property
    def original(self) -> Recipe:
        """The recipe without its updates."""
        return replace(self, updates=())

    def with_update(self, edit: Edit) -> Recipe:
        """Returns the recipe with one more update, after all that it has."""
        fields: dict[str, Any] = {**vars(self), "updates": (*self.updates, edit)}
        return Recipe(**fields)  # which is quicker than `replace`

    @property
    def row_elements(self) -> int:
        """The fewest elements that are whole rows of every edit and of what is packed together."""
        packed = self.packed.tile_rows * self.packed.width if self.packed else 1
        return math.lcm(packed, *(edit.placement.shape[1] or 1 for edit in self.edits))

    def tile_elements(self, device: str, width: int = 1) -> int:
        """Returns the number of elements in a tile on that device, a multiple of `width`."""
        width = math.lcm(width, self.row_elements)
        return max(1, tile_limit(device) // width) * width

    def tall_tile_elements(self, device: str) -> int:
        """Returns the number of elements in a tile that is tall enough for the updates' ranks.

        A matrix product repacks all of `down` for each tile. At a high rank, that costs as much as
        the arithmetic unless a tile has a few times as many rows as `down`.
        """
        tile = self.tile_elements(device)
        wanted = (2 * edit.product_rank * edit.placement.shape[1] for edit in self.updates)
        most = _MOST_JOINED_TILES if device == "cpu" else 1
        return tile * min(most, max(1, max(wanted, default=0) // tile))

    def spans(self, device: str) -> Iterator[range]:
        """Yields the range of elements that each task computes, in whole tiles."""
        tile = self.tile_elements(device)
        step = tile * max(1, TASK_BYTES // self.spec.dtype.size_bytes // tile)
        # By the size of floats, a task on 8-bit codes is brief, and one on columns has short runs.
        if self.is_quick or (self.packed and self.packed.packs_columns):
            step = tile * max(1, TASK_BYTES * self.spec.count // self.stored.size_bytes // tile)
        is_one_task = any(edit.needs_whole for edit in self.edits)
        is_one_task = is_one_task or bool(self.packed and self.packed.has_tensor_scale)
        return spans(self.spec.count, max(step, self.spec.count * is_one_task))

    def tiles(
        self,
        elements: range,
        precision: Precision,
        step: int | None = None,
        keeps_before: Callable[[int], bool] = lambda _: False,
    ) -> Iterator[Tile]:
        """Yields those elements with the edits applied, `step` at a time.

        A tile is valid only until the next is taken. `keeps_before` is given a tile's number, and
        says whether that tile gets its `before`.
        """
        overwrites, updates = (
            [ready for edit in edits if (ready := edit.prepare(elements, precision))]
            for edits in (self.overwrites, self.updates)
        )
        step = step or self.tile_elements(precision.device)
        buffer = new_buffer(min(step, len(elements)), precision.dtype, precision.device)
        for start, stored, values, old in self._read(elements, step, buffer):
            for apply in overwrites:
                apply(values, start)
            before = None
            if updates and keeps_before(start // step):
                before = _copy_of(values) if overwrites or stored is None else stored
            for apply in updates:
                apply(values, start)
            yield Tile(start, stored, values, before, old)

    def _read(
        self, elements: range, step: int, buffer: torch.Tensor
    ) -> Iterator[tuple[int, torch.Tensor | None, torch.Tensor, QuantisedTile | None]]:
        """Fills the buffer with each tile of the source in turn.

        It yields a `Tile`'s `start`, `stored`, `values` and `quantised`.
        """
        starts, weight = elements[::step], self.packed
        is_source = self.source is weight  # whose codes are then read only once
        chunks = [None] * len(starts) if is_source else self.source.chunks(elements, step)
        for start, stored in zip(starts, chunks, strict=True):
            stop = min(start + step, elements.stop)
            values = buffer if stop - start == buffer.numel() else buffer[: stop - start]
            old = weight.read(weight.rows_around(range(start, stop))) if weight else None
            if stored is not None:
                values.copy_(stored)
            elif old and values.is_cpu and values.dtype == torch.float32:
                old.grid.decode_into(old.codes, values)
            elif old:
                values.copy_(old.grid.decode(old.codes).reshape(-1))
            yield start, stored, values, old


def _copy_of(values: torch.Tensor) -> torch.Tensor:
    return new_buffer(len(values), values.dtype, str(values.device)).copy_(values)
