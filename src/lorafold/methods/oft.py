"""OFT as PEFT trains it, which rotates a layer's inputs, or once its outputs, block by block.

PEFT has had three forms, which the keys tell apart:

- up to 0.13, `oft_r` alone has square blocks that rotate the outputs;
- in 0.14 and 0.15, `oft_r` rotates the inputs, and `oft_s` scales the outputs;
- since 0.16 ("v2"), `oft_R` has only the upper triangles of blocks that rotate the inputs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from lorafold.call_log import offered
from lorafold.deferred import torch
from lorafold.errors import InputError, UnsupportedError
from lorafold.linalg.precision import Precision
from lorafold.methods import rotations
from lorafold.methods.keys import (
    ADAPTER_NAME,
    misfit_error,
    misshapen_error,
    require_roles,
    two_forms_error,
)
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.method import AdapterMethod, MethodSettings, ModuleTensors
from lorafold.methods.settings import number_in, peft_version
from lorafold.methods.transforms import LoadedWeightFunction, RowFunction, row_runs
from lorafold.storage.tensors import LazyTensor

_MOST_TERMS = 1000  # of the Neumann series, which has long converged or overflowed by then


@dataclass(frozen=True, kw_only=True)
class OftBlocks:
    """The stored blocks of one module, with the settings that make rotations of them."""

    stored: LazyTensor  # (count, size, size), or (count, the elements above a block's diagonal)
    size: int
    is_shared: bool  # its one block is repeated along the whole axis
    limit: float | None  # constrained OFT's bound on the norm of all blocks together
    series: tuple[float, ...] | None = None  # the coefficients that stand in for the inverse

    @property
    def length(self) -> int | None:
        """The length of the axis that the blocks cover, or None if only the base shows it."""
        return None if self.is_shared else self.stored.shape[0] * self.size

    def loosened(self, factor: int) -> OftBlocks:
        """Returns the blocks with any limit multiplied by a factor."""
        return replace(self, limit=self.limit and self.limit * factor)

    def load(self, precision: Precision) -> torch.Tensor:
        """Returns the rotations R, as (count, size, size)."""
        values = rotations.load_whole(self.stored, precision)
        if values.ndim == 3:
            values = self._constrained(values)
            skew = (values - values.mT) / 2
        else:
            upper = precision.zeros(len(values), self.size, self.size)
            rows, columns = torch.triu_indices(self.size, self.size, 1, device=values.device)
            upper[:, rows, columns] = values
            skew = self._constrained(upper - upper.mT)
        # PEFT's exact form and its series turn opposite ways.
        if self.series is None:
            return rotations.cayley(-skew)
        return rotations.power_series(skew, self.series)

    def _constrained(self, blocks: torch.Tensor) -> torch.Tensor:
        if self.limit is None:
            return blocks
        return rotations.within_norm(blocks, self.limit / math.sqrt(len(blocks)), (1, 2))


@dataclass(frozen=True, kw_only=True)
class InputRotation(LoadedWeightFunction):
    """The function W′ = diag(gains) @ W @ Rᵀ. An embedding's table becomes W @ R."""

    kind = "oft"
    is_row_by_row = True
    blocks: OftBlocks
    gains: LazyMatrix | None = None  # (out, 1)
    is_embedding: bool = False
    sums_patches: bool = False  # a convolution was trained on the sum of its rotated patches

    @property
    def shape(self) -> tuple[int | None, int | None]:
        return self.gains.shape[0] if self.gains else None, self.blocks.length

    def fitted_to(self, shape: tuple[int, ...]) -> InputRotation:
        stored = self.blocks.stored
        count, rest = divmod(math.prod(shape[1:]), self.blocks.size)
        if rest or not count:
            raise misfit_error(stored, shape)
        if self.sums_patches and math.prod(shape[2:]) > 1:
            raise UnsupportedError(
                f"{stored.origin}: {stored.name} is OFT on a convolution, where PEFT before 0.22 "
                "summed overlapping patches, which no merged weight does; leave it out with "
                f'{offered("--skip")}, or set "peft_version" to "0.22.0" in its config to rotate '
                "the kernel as PEFT now does"
            )
        if not self.gains:
            return self
        # The releases that have gains reckon their limit by the outputs for each block.
        return replace(self, blocks=self.blocks.loosened(math.ceil(shape[0] / count) ** 2))

    def load(self, precision: Precision) -> RowFunction:
        blocks = self.blocks.load(precision)
        blocks = blocks if self.is_embedding else blocks.mT
        gains = self.gains.load(precision) if self.gains else None

        def rotate(weight: torch.Tensor, rows: slice) -> torch.Tensor:
            rotated = rotations.mix_columns(weight, blocks)
            return rotated if gains is None else rotated * gains[rows]

        return rotate


@dataclass(frozen=True)
class OutputRotation(LoadedWeightFunction):
    """The function W′ = Rᵀ @ W, in which R is cut to size if its blocks reach beyond W."""

    kind = "oft"
    blocks: OftBlocks

    @property
    def shape(self) -> tuple[int | None, int | None]:
        return None, None

    def fitted_to(self, shape: tuple[int, ...]) -> OutputRotation:
        stored, size = self.blocks.stored, self.blocks.size
        needed = math.ceil(shape[0] / stored.shape[0])
        if size > needed or (size < needed and not self.blocks.is_shared):
            raise misfit_error(stored, shape)
        return self

    def row_groups(self, height: int, width: int) -> Iterator[range]:
        return row_runs(range(height), width, self.blocks.size)

    def load(self, precision: Precision) -> RowFunction:
        blocks = self.blocks.load(precision).mT
        return lambda weight, rows: rotations.mix_rows(weight, blocks, rows.start)


def _read(tensors: ModuleTensors, settings: MethodSettings) -> InputRotation | OutputRotation:
    own = [tensor for role, tensor in tensors.items() if role in _ENDINGS]
    if str(settings.get("peft_type")).upper() != "OFT":
        raise UnsupportedError(
            f"{own[0].origin} is OFT, as {own[0].name} shows, but lacks the settings that define "
            "its rotations; pass PEFT's config as --config, or use its trainer's own tools if "
            "that is OneTrainer"
        )
    if tensors.keys().isdisjoint({"triangles", "embedding"}):
        return _read_squares(tensors, settings)
    if len(own) > 1:
        raise two_forms_error(*own)
    return _read_triangles(own[0], settings, is_embedding="embedding" in tensors)


def _read_triangles(
    stored: LazyTensor, settings: MethodSettings, is_embedding: bool
) -> InputRotation:
    elements = math.prod(stored.shape[1:])
    size = (1 + math.isqrt(1 + 8 * elements)) // 2
    if len(stored.shape) != 2 or not stored.shape[0] or size * (size - 1) != 2 * elements:
        raise misshapen_error(stored, "one row for the upper triangle of each block")
    blocks = _blocks(stored, size, settings)
    if settings.get("use_cayley_neumann", True):
        blocks = replace(blocks, series=_series(stored, settings))
    is_old = peft_version(settings) < (0, 22, 0)
    return InputRotation(blocks=blocks, is_embedding=is_embedding, sums_patches=is_old)


def _read_squares(
    tensors: ModuleTensors, settings: MethodSettings
) -> InputRotation | OutputRotation:
    (stored,) = require_roles(tensors, "squares")
    _, size = rotations.require_square_blocks(stored)
    blocks = _blocks(stored, size, settings)
    if "gains" not in tensors and "oft_block_size" not in settings:
        return OutputRotation(blocks.loosened(size**2))
    (gains,) = require_roles(tensors, "gains")
    if gains.shape[1:] != (1,) or not gains.count:
        raise misshapen_error(gains, "one column")
    return InputRotation(blocks=blocks, gains=LazyMatrix.of(gains))


def _blocks(stored: LazyTensor, size: int, settings: MethodSettings) -> OftBlocks:
    return OftBlocks(
        stored=stored,
        size=size,
        is_shared=bool(settings.get("block_share")) and stored.shape[0] == 1,
        limit=number_in(settings, "eps", 6e-5, stored) if settings.get("coft") else None,
    )


def _series(stored: LazyTensor, settings: MethodSettings) -> tuple[float, ...]:
    """Returns the coefficients of Q, Q² and so on. Since 0.18 the last of three or more is 1."""
    terms = int(number_in(settings, "num_cayley_neumann_terms", 5, stored))
    if terms > _MOST_TERMS:
        raise InputError(f"{stored.origin}: num_cayley_neumann_terms is above {_MOST_TERMS}")
    if terms <= 2 or peft_version(settings) < (0, 18, 0):
        return (2.0,) * (terms - 1)
    return (2.0,) * max(2, terms - 2) + (1.0,)


_ENDINGS = {
    "triangles": rf"\.oft_R{ADAPTER_NAME}\.weight",
    "embedding": rf"\.oft_embedding_R{ADAPTER_NAME}\.weight",
    "squares": rf"\.oft_r{ADAPTER_NAME}",
    "gains": rf"\.oft_s{ADAPTER_NAME}",
}
METHOD = AdapterMethod(
    name="PEFT's OFT",
    read=_read,
    endings=_ENDINGS,
    peft_type="OFT",
    peft_endings=_ENDINGS,
    peft_fields=(
        *"oft_block_size block_share coft eps use_cayley_neumann num_cayley_neumann_terms".split(),
        *"module_dropout init_weights".split(),
    ),
)
