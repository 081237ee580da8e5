"""OFT as kohya's scripts and LyCORIS train it, which rotates a layer's outputs block by block."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from lorafold.deferred import torch
from lorafold.errors import UnsupportedError
from lorafold.linalg.precision import Precision
from lorafold.methods import rotations
from lorafold.methods.keys import misshapen_error, require_roles, two_forms_error
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.method import AdapterMethod, MethodSettings, ModuleTensors
from lorafold.methods.settings import is_on
from lorafold.methods.transforms import LoadedWeightFunction, RowFunction, row_runs
from lorafold.storage.tensors import LazyTensor

KOHYA_PREFIX = "oft_unet_"  # that kohya's own OFT has in the place of `lora_unet_`
# For FLUX, kohya's scripts give Q, K, V and the MLP of a fused layer blocks of their own.
_PARTS = tuple(f"part{number}" for number in range(4))


@dataclass(frozen=True, kw_only=True)
class DiagOft(LoadedWeightFunction):
    """The function W′ = diag(gains) @ Rᵀ @ W, where R has orthogonal blocks on its diagonal."""

    kind = "oft"
    parts: tuple[LazyTensor, ...]  # the (count, size, size) blocks of each run of rows
    holds_rotations: bool  # the blocks are R's own, and not the parameters that R is made from
    constraint: LazyTensor | None  # the bound on the norm of a part, for each of its rows
    gains: LazyMatrix | None  # (out, 1)
    turns_bias: bool  # it was trained on the layer's outputs, and not on its weight

    @property
    def shape(self) -> tuple[int, None]:
        return sum(map(_height, self.parts)), None

    def row_groups(self, height: int, width: int) -> Iterator[range]:
        for part, start in zip(self.parts, self._starts, strict=True):
            yield from row_runs(range(start, start + _height(part)), width, part.shape[1])

    def load(self, precision: Precision) -> RowFunction:
        parts = [self._rotations(part, precision).mT for part in self.parts]
        gains = self.gains.load(precision) if self.gains else None

        def rotate(weight: torch.Tensor, rows: slice) -> torch.Tensor:
            pieces = []
            for blocks, start in zip(parts, self._starts, strict=True):
                first = max(start, rows.start)
                stop = min(start + len(blocks) * blocks.shape[1], rows.stop)
                if first < stop:
                    own = weight[first - rows.start : stop - rows.start]
                    pieces.append(rotations.mix_rows(own, blocks, first - start))
            rotated = torch.cat(pieces)
            return rotated if gains is None else rotated.mul_(gains[rows])

        return rotate

    def for_bias(self) -> DiagOft | None:
        return self if self.turns_bias else None

    @property
    def _starts(self) -> list[int]:
        return [0, *accumulate(map(_height, self.parts[:-1]))]

    def _rotations(self, part: LazyTensor, precision: Precision) -> torch.Tensor:
        blocks = rotations.load_whole(part, precision)
        if self.holds_rotations:
            return blocks
        skew = blocks - blocks.mT
        # To LyCORIS a constraint of 0 is none, and to kohya's scripts it allows no rotation.
        if self.constraint:
            limit = self.constraint.scalar() * _height(part)
            if limit > 0 or part.name.startswith(KOHYA_PREFIX):
                skew = rotations.within_norm(skew, max(limit, 0.0), (0, 1, 2))
        return rotations.cayley(skew)


def _height(blocks: LazyTensor) -> int:
    return math.prod(blocks.shape[:2])


def _read(tensors: ModuleTensors, settings: MethodSettings) -> DiagOft:
    parts = [tensors[role] for role in ("blocks", "rotations", *_PARTS) if role in tensors]
    if tensors.keys().isdisjoint({"blocks", "rotations"}):
        require_roles(tensors, *_PARTS[: len(parts)])
    elif len(parts) > 1:
        raise two_forms_error(*parts)
    for part in parts:
        if len(part.shape) == 4:
            raise UnsupportedError(
                f"{part.origin} is BOFT, as the four axes of {part.name} show, which lorafold "
                "does not apply; use its trainer's own tools"
            )
        rotations.require_square_blocks(part)
    gains, height = tensors.get("gains"), sum(map(_height, parts))
    if gains and (gains.count != height or gains.shape[:1] != (height,)):
        raise misshapen_error(gains, f"one value for each of {height} rows")
    return DiagOft(
        parts=tuple(parts),
        holds_rotations="rotations" in tensors,
        constraint=tensors.get("alpha"),
        gains=LazyMatrix.of(gains, 1) if gains else None,
        turns_bias=is_on(settings, "bypass_mode"),
    )


METHOD = AdapterMethod(
    name="OFT",
    read=_read,
    endings={
        "blocks": r"\.oft_blocks",
        "rotations": r"\.oft_diag",  # LyCORIS 2.0 saved R itself
        **{role: rf"\.oft_blocks\.{number}" for number, role in enumerate(_PARTS)},
    },
    companion_endings={"gains": ".rescale"},
)
