"""Presents the change of a saved embedding or head as an update that is read in tiles of rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from lorafold.adapters.adapter import Replacement
from lorafold.deferred import torch
from lorafold.linalg.factored import Factors, gram_of
from lorafold.linalg.precision import Precision
from lorafold.matching.replacements import may_resize
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.updates import FullRankUpdate, Update
from lorafold.models.heads import LABEL_LAYER
from lorafold.placement import Patch, as_slice
from lorafold.storage.tensors import LazyTensor

_TILE_ELEMENTS = 2**21


def is_table(replacement: Replacement) -> bool:
    """Says whether a whole tensor has a row for each token, as an embedding or a head has."""
    name, tensor = replacement.parameter, replacement.tensor
    is_matrix = len(tensor.shape) == 2 and tensor.dtype.holds_weights and not replacement.frozen
    return is_matrix and may_resize(name) and not LABEL_LAYER.fullmatch(name)


@dataclass(frozen=True, eq=False, kw_only=True)
class TableChange(FullRankUpdate):
    """(new − old + any update of the table) / scale, for tables of shape (tokens, width).

    Its SVD comes from the (width, width) Gram matrix, so no table is ever whole in memory.
    """

    kind = "table"
    new: LazyTensor  # if it has fewer rows than `old`, the others count as unchanged
    old: LazyTensor
    update: Update | None  # as (tokens, width), on top of `new`
    update_scale: float
    scale: float
    is_embedding: bool  # then its shape is (width, tokens), as PEFT's factors have it
    true_rank: int  # a bound, which is low if only a few tokens were trained
    highest_rank: int  # that it may get

    @property
    def shape(self) -> tuple[int, int]:
        tokens, width = self.old.shape
        return (width, tokens) if self.is_embedding else (tokens, width)

    @property
    def rank(self) -> int:
        return self.true_rank

    def to_dense(self, precision: Precision) -> torch.Tensor:
        values = torch.cat(list(self._tiles(precision)))
        return values.T if self.is_embedding else values

    def singular_values(self) -> torch.Tensor:
        """Returns all singular values, falling, in float64."""
        return self._directions[0].sqrt()[: min(self.shape)]

    def leading(self, rank: int, precision: Precision) -> tuple[Factors, float]:
        """Returns the best factors of that rank, and the squared norm of what they leave out."""
        squares, vectors = self._directions
        basis = precision.take(vectors[:, :rank])
        by_token = torch.cat([tile @ basis for tile in self._tiles(precision)])
        pair = Factors(basis, by_token.T) if self.is_embedding else Factors(by_token, basis.T)
        return pair.truncated(rank), float(squares[rank:].sum())

    @cached_property
    def _directions(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The squared singular values, falling, and the singular vectors: (width, width)."""
        gram = torch.zeros(self.old.shape[1], self.old.shape[1], dtype=torch.float64)
        for tile in self._tiles(Precision()):
            gram += gram_of(tile[tile.any(dim=1)])
        squares, vectors = torch.linalg.eigh(gram)
        return squares.flip(0).clamp_min(0), vectors.flip(1)

    def _tiles(self, precision: Precision) -> Iterator[torch.Tensor]:
        (tokens, width), saved = self.old.shape, range(self.new.shape[0])
        add = self.update.load(saved, range(width), precision) if self.update else None
        step = max(1, _TILE_ELEMENTS // width)
        for start in saved[::step]:
            rows = saved[start : start + step]
            tile = LazyMatrix.of(self.new).cut(rows).load(precision)
            tile -= LazyMatrix.of(self.old).cut(rows).load(precision)
            if add:
                add(Patch(tile, as_slice(rows), slice(None)), self.update_scale)
            yield tile.div_(self.scale)
        yield precision.zeros(tokens - len(saved), width)
