"""Narrowed tensors, computed a few rows at a time whenever they are read."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lorafold.architectures.core.axes import FIXED, ROW, Axis, LabelledTensor
from lorafold.architectures.core.widths import KeptIndices
from lorafold.deferred import torch
from lorafold.quantisation.rounding import cast_checked
from lorafold.storage.dtypes import DType
from lorafold.storage.tensors import CHUNK_ELEMENTS, LazyTensor, row_tiles

_TILE_ELEMENTS = 2**18


class AxisPick(NamedTuple):
    """The positions that one axis of a tensor keeps, and the factor that each is multiplied by."""

    positions: torch.Tensor  # (kept,), rising
    factors: torch.Tensor | None = None  # (kept,), or None if nothing is scaled
    offset: float = 0.0  # is added before the factors apply, and subtracted after


@dataclass(frozen=True)
class PruningMask:
    """The indices that each role of an axis keeps, with the factors that rescale what is kept."""

    kept: Mapping[str, KeptIndices]  # by role
    factors: Mapping[str, float]  # the architecture's scale factors, by their letters
    # By role and block. An entry here overrides that in `kept`.
    kept_in_block: Mapping[tuple[str, int | None], KeptIndices] = field(default_factory=dict)
    # Further factors for the gains of single norms, by the tensors' keys.
    gain_factors: Mapping[str, float] = field(default_factory=dict)

    def indices(self, role: str, block: int | None) -> KeptIndices:
        """Returns what a role keeps in a block."""
        return self.kept_in_block.get((role, block), self.kept[role])

    def shape(self, part: LabelledTensor) -> tuple[int, ...]:
        """Returns the shape that a tensor has after pruning."""
        return tuple(
            sum(len(kept.positions) for kept, _ in self._chunks(part, axis, length))
            for axis, length in zip(part.axes, part.tensor.shape, strict=True)
        )

    def cut(self, part: LabelledTensor, dtype: DType) -> LazyTensor:
        """Returns a tensor pruned and in that type, or the tensor itself if nothing changes."""
        source = part.tensor
        picks = [self._pick(part, *axis) for axis in zip(part.axes, source.shape, strict=True)]
        if dtype == source.dtype and not any(picks):
            return source
        return PrunedTensor(
            dtype, self.shape(part), source.name, source.origin, source=source, picks=tuple(picks)
        )

    def _chunks(
        self, part: LabelledTensor, axis: Axis, length: int
    ) -> Iterator[tuple[KeptIndices, float]]:
        """Yields the kept indices and the factor of each part of an axis, which may be fused."""
        own_factor = self.gain_factors.get(part.key, 1.0)
        whole = {FIXED: KeptIndices(length, range(length)), ROW: KeptIndices(1, [0])}
        for chunk in axis:
            kept = whole.get(chunk.role) or self.indices(chunk.role, part.block)
            yield kept, chunk.scale(self.factors) * own_factor

    def _pick(self, part: LabelledTensor, axis: Axis, length: int) -> AxisPick | None:
        """Returns what an axis keeps, or None if it stays as it is."""
        chunks = list(self._chunks(part, axis, length))
        is_scaled = any(factor != 1 for _, factor in chunks)
        if not is_scaled and all(len(kept.positions) == kept.size for kept, _ in chunks):
            return None
        positions, factors, start = [], [], 0
        for kept, factor in chunks:
            positions.append(start + torch.tensor(kept.positions))
            factors.append(torch.full(positions[-1].shape, factor, dtype=torch.float64))
            start += kept.size
        return AxisPick(
            torch.cat(positions), torch.cat(factors) if is_scaled else None, part.offset
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class DerivedTensor(LazyTensor):
    """A tensor whose rows are computed from those of `source` as it is read, and rounded once."""

    source: LazyTensor

    @property
    def identity(self) -> Hashable:
        return id(self)

    def rows(self, rows: range) -> Iterator[torch.Tensor]:
        """Yields those rows in order, in pieces of any height and any floating-point type."""
        raise NotImplementedError

    def in_kept_columns(self, values: torch.Tensor) -> torch.Tensor:
        """Narrows the last axis of other values as it does its source's, but scales nothing."""
        raise NotImplementedError

    def chunks(self, elements: range, step: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
        width = self.count // self.shape[0]
        pieces = self.rows(range(elements.start // width, -(-elements.stop // width)))
        buffer = torch.empty(min(step, len(elements)), dtype=self.dtype.native)
        piece, skipped = buffer[:0], elements.start % width
        for start in elements[::step]:
            chunk = unfilled = buffer[: elements.stop - start]
            while len(unfilled):
                if not len(piece):
                    piece = cast_checked(next(pieces), self.dtype, self.name).view(-1)[skipped:]
                    skipped = 0
                count = min(len(piece), len(unfilled))
                unfilled[:count] = piece[:count]
                piece, unfilled = piece[count:], unfilled[count:]
            yield chunk


@dataclass(frozen=True, eq=False, kw_only=True)
class PrunedTensor(DerivedTensor):
    """A tensor that selects and scales its source's rows and columns as it is read.

    The ordinary copy task can therefore write it, in flat memory.
    """

    picks: tuple[AxisPick | None, ...]  # one for each axis; None leaves an axis as it is

    @staticmethod
    def whole(source: LazyTensor, dtype: DType, name: str, origin: str) -> PrunedTensor:
        """Returns a tensor that keeps all of its source, and only rounds it to a type."""
        picks = (None,) * len(source.shape)
        return PrunedTensor(dtype, source.shape, name, origin, source=source, picks=picks)

    def in_kept_columns(self, values: torch.Tensor) -> torch.Tensor:
        pick = self.picks[-1]
        return values if pick is None else values[..., pick.positions]

    def rows(self, rows: range) -> Iterator[torch.Tensor]:
        first, *others = self.picks
        kept_rows = torch.arange(self.shape[0]) if first is None else first.positions
        wanted, done = kept_rows[rows.start : rows.stop], rows.start
        span = range(int(wanted[0]), int(wanted[-1]) + 1)
        for start, tile in row_tiles(self.source, _TILE_ELEMENTS, span):
            count = int(torch.searchsorted(kept_rows[: rows.stop], start + len(tile))) - done
            if not count:
                continue
            here = slice(done, done + count)
            factors = None if first is None or first.factors is None else first.factors[here]
            own = AxisPick(kept_rows[here] - start, factors, first.offset if first else 0.0)
            for axis, pick in enumerate([own, *others]):
                tile = _picked(tile, axis, pick) if pick else tile
            done += count
            yield tile


@dataclass(frozen=True, eq=False, kw_only=True)
class RotatedTensor(DerivedTensor):
    """A tensor whose first or last axis is taken into another basis as it is read.

    It is basisᵀ·source for the first axis, which loads the whole source, and source·basis for the
    last.
    """

    basis: torch.Tensor  # (old width, new width)
    is_first: bool  # whether the first axis is rotated, rather than the last

    def in_kept_columns(self, values: torch.Tensor) -> torch.Tensor:
        return values @ torch.nn.functional.normalize(self.basis, dim=0).to(values)

    def rows(self, rows: range) -> Iterator[torch.Tensor]:
        if self.is_first:
            yield self.basis.T[rows.start : rows.stop] @ self.source.load().to(self.basis.dtype)
            return
        for _, tile in row_tiles(self.source, 4 * _TILE_ELEMENTS, rows):
            yield tile.to(self.basis.dtype) @ self.basis


def _picked(tile: torch.Tensor, axis: int, pick: AxisPick) -> torch.Tensor:
    positions, factors, offset = pick
    if int(positions[-1] - positions[0]) + 1 == len(positions):
        tile = tile.narrow(axis, int(positions[0]), len(positions))
    else:
        tile = tile.index_select(axis, positions)
    if factors is None:
        return tile
    wide = torch.promote_types(tile.dtype, torch.float32)
    factors = factors.to(wide).view(-1, *[1] * (tile.ndim - axis - 1))
    return tile * factors + offset * (factors - 1) if offset else tile * factors
