"""Presents a stack of quantised experts as the transpose of how it is stored."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from lorafold.deferred import torch
from lorafold.quantisation.base import PackableWeight
from lorafold.quantisation.grid import Grid, QuantisedTile
from lorafold.quantisation.scaled_grid import ScaledGrid
from lorafold.quantisation.slices import Slice
from lorafold.storage.tensors import CHUNK_ELEMENTS


@dataclass(frozen=True, eq=False, kw_only=True)
class TransposedStack(PackableWeight):
    """A stack that is (experts, in, out) once loaded, and is stored as (experts, out, in).

    Each of its rows has a value in every stored row of an expert, so its tiles are whole experts.
    A merge avoids such large tiles by editing `stored` instead.
    """

    stored: PackableWeight  # whose grids have blocks along the rows, and no offsets

    @staticmethod
    def of(stored: PackableWeight) -> TransposedStack:
        """Returns the stack with the last two axes of `stored` swapped."""
        experts, outs, ins = stored.shape
        return TransposedStack(
            name=stored.name,
            shape=(experts, ins, outs),
            scheme=stored.scheme,
            parts=stored.parts,
            stored=stored,
        )

    @property
    def width(self) -> int:
        return self.shape[2]

    @property
    def tile_rows(self) -> int:
        return self.shape[1]

    def read(self, rows: range) -> QuantisedTile:
        return self._swapped(rows, *self.stored.read(self._stored_rows(rows)))

    def pack(self, rows: range, grid: Grid, codes: torch.Tensor) -> Sequence[Slice | None]:
        return self.stored.pack(self._stored_rows(rows), *self._swapped(rows, grid, codes))

    def chunks(self, elements: range, step: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
        """Yields the values, holding one expert's codes and decoding only what each chunk needs."""
        (_, height, width), held = self.shape, None
        size = height * width
        for start in elements[::step]:
            stop, pieces = min(start + step, elements.stop), []
            for expert in range(start // size, -(-stop // size)):
                if held is None or held[0] != expert:
                    held = expert, self.stored.read(range(expert * width, (expert + 1) * width))
                span = range(max(start - expert * size, 0), min(stop - expert * size, size))
                pieces.append(_transposed_values(held[1], span))
            yield pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _stored_rows(self, rows: range) -> range:
        _, height, width = self.shape
        return range(rows.start // height * width, rows.stop // height * width)

    def _swapped(self, rows: range, grid: Grid, codes: torch.Tensor) -> QuantisedTile:
        """Transposes each expert in a tile, in either direction."""
        assert isinstance(grid, ScaledGrid) and grid.block
        experts = len(rows) // self.shape[1]
        scales, codes = (
            matrix.unflatten(0, (experts, -1)).mT.contiguous().flatten(0, 1)
            for matrix in (grid.scales, codes)
        )
        return QuantisedTile(replace(grid, scales=scales, block=grid.block[::-1]), codes)


def _transposed_values(expert: QuantisedTile, span: range) -> torch.Tensor:
    """Returns a flat range of the transpose of one stored expert."""
    grid, codes = expert
    assert isinstance(grid, ScaledGrid) and grid.block
    columns = grid.block[1]
    per_block = columns * len(codes)
    first, stop = span.start // per_block, -(-span.stop // per_block)
    part = replace(grid, scales=grid.scales[:, first:stop])
    values = part.decode(codes[:, first * columns : stop * columns]).T.reshape(-1)
    return values[span.start - first * per_block :][: len(span)]
