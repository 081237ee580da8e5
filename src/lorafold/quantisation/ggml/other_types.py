"""The grids of types that only the gguf package knows, and of weights that become Q8_0."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from lorafold.deferred import gguf, numpy, torch
from lorafold.errors import UnsupportedError
from lorafold.quantisation.ggml.q8 import Q8_0
from lorafold.quantisation.grid import Grid, QuantisedTile
from lorafold.storage.dtypes import GgmlType


@dataclass(frozen=True)
class WidenedGrid(Grid):
    """The grid of a weight that is read in its own type, and written as Q8_0."""

    own: Grid

    @property
    def name(self) -> str:
        return self.own.name

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return self.own.decode(codes)

    def nearest(self, target: torch.Tensor) -> torch.Tensor:
        return self.own.nearest(target)

    def fitted_to(self, target: torch.Tensor) -> Grid:
        return Q8_0.holding(target)

    def shortcut(
        self, target: torch.Tensor, old_codes: torch.Tensor | None
    ) -> QuantisedTile | None:
        return Q8_0.encoded(target) if target.is_cpu else None


@dataclass(frozen=True, eq=False)
class LibraryGrid(Grid):
    """The values of a type that only the gguf package knows. Its codes are whole stored blocks."""

    kind: GgmlType
    weight_label: str
    old_blocks: torch.Tensor | None  # those of them that decode to the target are kept

    @property
    def name(self) -> str:
        return self.kind.name

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        kind = gguf.GGMLQuantizationType(self.kind.number)
        try:
            with numpy.errstate(all="ignore"):  # what is not finite is refused later, by name
                values = gguf.dequantize(codes.cpu().view(1, -1).numpy(), kind)
        except NotImplementedError:
            raise UnsupportedError(
                f"{self.weight_label} is {self.name}, which gguf cannot decode; upgrade the gguf "
                "package, or use a copy of the model in another type"
            ) from None
        return torch.from_numpy(values).view(len(codes), -1).to(codes.device)

    def fitted_to(self, target: torch.Tensor) -> Grid:
        return replace(self)  # a new grid, since `nearest` puts new scales into the blocks

    def afresh(self, target: torch.Tensor, peak: float | None) -> Grid:
        return replace(self, old_blocks=None)

    def nearest(self, target: torch.Tensor) -> torch.Tensor:
        blocks = _encoded(values := target.cpu(), self.kind)
        if self.old_blocks is not None:
            is_unmoved = (self.decode(self.old_blocks) == values).all(1)
            blocks[is_unmoved] = self.old_blocks[is_unmoved]
        return blocks.to(target.device)


@cache
def library_can_encode(kind: GgmlType) -> bool:
    """Returns whether the gguf package has a quantiser for the type."""
    with suppress(NotImplementedError):
        return _encoded(torch.ones(kind.elements, dtype=torch.float32), kind) is not None
    return False


def _encoded(values: torch.Tensor, kind: GgmlType) -> torch.Tensor:
    with numpy.errstate(all="ignore"):
        stored = gguf.quantize(values.view(1, -1).numpy(), gguf.GGMLQuantizationType(kind.number))
    return torch.from_numpy(stored).view(-1, kind.block_bytes)
