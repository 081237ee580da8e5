"""Reads loralib's own files, which show neither a layer's type nor which parts are adapted."""

from __future__ import annotations

from dataclasses import replace

from lorafold.adapters.adapter import Adapter, Module, Orientation
from lorafold.adapters.files import AdapterFiles
from lorafold.adapters.packings import FusedPacking, KernelPacking
from lorafold.dialects.loralib.pairs import LoralibTrainer, in_blocks, part_count, stems
from lorafold.methods.keys import shape_error

_TRAINER = LoralibTrainer("loralib", "1, or 128 in its GPT-2 example", Orientation.DOUBTFUL)


def recognises(files: AdapterFiles) -> bool:
    """Says whether the file has loralib's keys."""
    return bool(stems(files))


def read(files: AdapterFiles) -> Adapter:
    """Reads the adapter, and leaves to the base what only that can show about each layer."""
    adapter, mask = _TRAINER.read(files), files.given_fused_parts()
    return replace(adapter, modules=tuple(_laid_out(m, mask) for m in adapter.modules))


def _laid_out(module: Module, mask: tuple[bool, ...] | None) -> Module:
    count, rows = part_count(module), module.update.shape[0]
    if rows % count:
        raise shape_error(*module.tensors.values())
    if count == 1:  # it may also be one part of a merged layer, which only the base shows
        part = in_blocks(module, mask).packing if mask and sum(mask) == 1 else None
        return replace(module, packing=KernelPacking(otherwise=part))
    if mask:
        return in_blocks(module, mask)
    return replace(module, packing=FusedPacking(count, (rows // count,) * count))
