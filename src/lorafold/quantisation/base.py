"""Defines what a codec provides: a way to find its weights, and to decode and pack their rows."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from lorafold.deferred import torch
from lorafold.quantisation.grid import Grid, QuantisedTile
from lorafold.quantisation.slices import Slice
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import DTYPES, FLOAT32, DType
from lorafold.storage.tensors import CHUNK_ELEMENTS, FileTensor, LazyTensor, TensorSpec


class Codec(Protocol):
    """A quantisation format. Each is a module with this one function, listed in `CODECS`."""

    def find(self, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Found:
        """Returns the weights that are stored in this format, judging by names and shapes.

        It is called for every model. `checkpoint` has only the tensors that no earlier codec has
        claimed, and `settings` is the model's `quantization_config`, or empty.
        """


@dataclass(frozen=True)
class Found:
    """What a codec claims of a model.

    Each of `weights` takes the place of the stored tensors that it is made of. `companions` are
    the keys of other tensors that mean nothing without the codes, such as markers and the scales
    of activations. They are copied while the model stays quantised, and dropped otherwise.
    `claims_config` says that the codec understands the model's `quantization_config`; a model
    whose config no codec claims is refused.
    """

    weights: Sequence[LazyTensor] = ()
    companions: Collection[str] = ()
    claims_config: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantisedWeight(LazyTensor):
    """A weight that is stored as codes and scales, and that reads as a float32 tensor.

    `name` and `shape` are those that it would have in an unquantised model. Unless it is a
    `PackableWeight`, a merge writes it as plain floats of `plain_dtype`.
    """

    dtype: DType = field(default=FLOAT32, init=False)
    origin: str = field(init=False)
    scheme: str  # the format, as reports call it
    parts: Mapping[str, LazyTensor]  # the stored tensors by their keys, with the codes first
    plain_dtype: DType = DTYPES["bfloat16"]
    found_as: str = ""  # the name that its codec gave it, which stays if the weight is renamed

    def __post_init__(self) -> None:
        object.__setattr__(self, "origin", self.stored_codes.origin)
        object.__setattr__(self, "found_as", self.found_as or self.name)

    @property
    def stored_codes(self) -> LazyTensor:
        """The stored tensor that holds the codes."""
        return next(iter(self.parts.values()))

    @property
    def anchor(self) -> FileTensor | None:
        return self.stored_codes.anchor

    @property
    def identity(self) -> Hashable:
        return tuple(part.identity for part in self.parts.values())

    @property
    def width(self) -> int:
        """The number of elements in each of the rows that the weight is read and packed by.

        By default, a row is one index of the first axis. A format whose blocks take no notice of
        the weight's shape calls each block a row.
        """
        return self.count // self.shape[0]

    @property
    def tile_rows(self) -> int:
        """The number of rows that must be read and packed together, as those under one scale."""
        return 1

    @abstractmethod
    def decode(self, rows: range) -> torch.Tensor:
        """Returns the values of those rows in float32, in row-major order.

        The rows begin at a multiple of `tile_rows`, and end at one or at the weight's end.
        """

    def in_own_format(self) -> QuantisedWeight:
        """Returns the weight as `--quantize same` writes it, if the default is another format."""
        return self

    def rows_around(self, elements: range) -> range:
        """Returns the fewest rows that hold those elements and can be decoded together."""
        width, together = self.width, self.tile_rows
        first, stop = elements.start // width, -(-elements.stop // width)
        return range(
            first - first % together, min(stop + -stop % together, -(-self.count // width))
        )

    def chunks(self, elements: range, step: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
        for start in elements[::step]:
            stop = min(start + step, elements.stop)
            rows = self.rows_around(range(start, stop))
            first = rows.start * self.width
            yield self.decode(rows).reshape(-1)[start - first : stop - first]


class PackableWeight(QuantisedWeight):
    """A quantised weight that a merge writes back in its own format.

    The merge reads a tile, adds the update to its values, has `round_tile` choose a new grid and
    new codes, and packs those. Tiles are independent, and may be computed in any order.
    """

    @abstractmethod
    def read(self, rows: range) -> QuantisedTile:
        """Reads the grid and the codes of those rows."""

    @abstractmethod
    def pack(self, rows: range, grid: Grid, codes: torch.Tensor) -> Sequence[Slice | None]:
        """Returns what to store for those rows: one slice for each of `parts`, in that order.

        None stands for a part that never changes, which is copied. The codes are on the CPU.
        """

    def decode(self, rows: range) -> torch.Tensor:
        grid, codes = self.read(rows)
        return grid.decode(codes)

    def output_specs(self) -> Sequence[TensorSpec]:
        """Returns the type and shape in which `pack` writes each part, without reading any."""
        return [TensorSpec(part.dtype, part.shape) for part in self.parts.values()]

    @property
    def has_tensor_scale(self) -> bool:
        """Whether all tiles share a scale.

        One task then writes the whole weight, and starts again whenever that scale has to grow.
        """
        return False

    @property
    def packs_columns(self) -> bool:
        """Whether its rows are stored as columns, so that a short task would write short runs."""
        return False

    @property
    def is_quick(self) -> bool:
        """Whether a tile is decoded and rounded in so few passes that its fixed costs matter.

        Such a weight gets larger tiles and tasks, on whose size its nearest codes must not depend.
        """
        return False

    @property
    def type_name(self) -> str:
        """The type that `pack` writes, as warnings call it."""
        return self.scheme

    @property
    def can_round_stochastically(self) -> bool:
        """Whether the grids that it is written on have `steps`."""
        return True
