"""Holds what GPTQ and AWQ share: their config files, and a grid of unsigned codes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lorafold.deferred import torch
from lorafold.errors import InputError
from lorafold.quantisation import bit_packing
from lorafold.quantisation.act_order import ActOrderGrid, ColumnOrder
from lorafold.quantisation.base import PackableWeight
from lorafold.quantisation.grid import Grid, QuantisedTile
from lorafold.quantisation.levels import IntegerLevels
from lorafold.quantisation.unexplained import RelatedKeys
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.tensors import LazyTensor

# AutoGPTQ's and AutoAWQ's own configs, which in older models are the only ones.
CONFIG_FILES = {"gptq": "quantize_config.json", "awq": "quant_config.json"}
_TINY = 1e-30


@dataclass(frozen=True, eq=False, kw_only=True)
class ZeroPointWeight(PackableWeight):
    """A weight whose values are `scale * (code - zero_point)`, in groups of each row.

    Its parts begin with the codes, the scales and the zero points. If it `is_symmetric`, every zero
    point stays in the middle of the codes, since the fastest kernels then do not read them.
    """

    bits: int
    group_size: int
    is_symmetric: bool

    def tile_of(
        self,
        codes: torch.Tensor,
        scales: torch.Tensor,
        zero_points: torch.Tensor,
        order: ColumnOrder | None = None,
        avoids_zero: bool = False,
    ) -> QuantisedTile:
        """Returns the tile for unpacked parts, each of which has one row for each output."""
        middle = 1 << self.bits - 1
        grid = (_NonZeroPointGrid if avoids_zero else ActOrderGrid)(
            levels=IntegerLevels(0, 2 * middle - 1),
            scales=scales.contiguous(),
            zero_points=zero_points.contiguous(),
            block=(1, self.group_size),
            order=order,
        )
        # Whatever the config says, the stored zero points are what the codes were made for.
        if self.is_symmetric and ((zero_points == middle).all() or not scales.any()):
            grid = ActOrderGrid(
                levels=IntegerLevels(-middle, middle - 1),
                scales=grid.scales,
                block=grid.block,
                order=order,
            )
            codes = bit_packing.centred(codes, self.bits)
        return QuantisedTile(grid, codes)

    def parts_of(
        self, grid: Grid, codes: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Undoes `tile_of`, and returns the codes, the scales and the zero points."""
        assert isinstance(grid, ActOrderGrid)
        if grid.zero_points is not None:
            return codes, grid.scales, grid.zero_points
        middles = torch.full(grid.scales.shape, 1 << self.bits - 1, dtype=torch.uint8)
        return bit_packing.uncentred(codes, self.bits), grid.scales, middles


class _NonZeroPointGrid(ActOrderGrid):
    """A grid whose new zero points are at least 1."""

    def extremes(self, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        least, most = super().extremes(target)
        return torch.where(most > 0, least.clamp_max(-_TINY), least), most  # keeps a code below 0

    def afresh(self, target: torch.Tensor, peak: float | None) -> Grid:
        grid = super().afresh(target, peak)
        assert isinstance(grid, ActOrderGrid)
        assert grid.zero_points is not None
        return replace(grid, zero_points=grid.zero_points.clamp_min(1))  # for groups of zeros


def settings_of(
    method: str, checkpoint: Checkpoint, settings: Mapping[str, Any]
) -> Mapping[str, Any] | None:
    """Returns a method's settings from `config.json` and its own file, or None if it has none."""
    if str(settings.get("quant_method") or method).lower() != method:
        return None
    if not any(key.endswith(".qweight") for key in checkpoint.tensors):
        return None
    file = checkpoint.beside(CONFIG_FILES[method])
    own = file.read_json() if file else {}
    if str(own.get("quant_method") or method).lower() != method:
        own = {}
    is_named = own or settings.get("quant_method")
    if file and len({layout_of(config) for config in (own, settings)} - {None}) > 1:
        raise InputError(
            f"{file.label} names the format {layout_of(own)}, and config.json names "
            f"{layout_of(settings)}; correct the one that is wrong"
        )
    return {**own, **settings} if is_named else None


def layout_of(settings: Mapping[str, Any]) -> str | None:
    """Returns the name that GPTQ's or AWQ's settings give to the layout of the tensors, if any."""
    if settings.get("is_marlin_format"):
        return "marlin"
    if settings.get("backend") == "llm-awq":
        return "llm-awq"
    keys = ("checkpoint_format", "format") + ("version",) * (settings.get("quant_method") != "gptq")
    names = dict.fromkeys(str(settings[key]).lower() for key in keys if settings.get(key))
    return " and ".join(names) or None


def packed_layers(
    checkpoint: Checkpoint, optional: tuple[str, ...] = ()
) -> Iterator[tuple[str, dict[str, LazyTensor], list[str]]]:
    """Yields each layer that has a `qweight`, with its parts and any other keys beside them."""
    tensors = checkpoint.tensors
    related = RelatedKeys(tensors)
    for layer in (key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")):
        keys = [f"{layer}.{role}" for role in ("qweight", "scales", "qzeros", *optional)]
        if missing := [key for key in keys[:3] if key not in tensors]:
            raise InputError(f"{checkpoint.label} lacks {missing[0]}; download the model again")
        parts = {key: tensors[key] for key in keys if key in tensors}
        yield layer, parts, [key for key in related.of(f"{layer}.weight") if key not in parts]


def misfit(codes: LazyTensor) -> InputError:
    """Returns the error for a layer whose tensors lack the shapes that its config implies."""
    return InputError(
        f"{codes.origin}: {codes.name} and the tensors beside it do not fit the bits and the "
        "group_size in the model's config; keep its own config beside it, or download it again"
    )
