"""Notices where the PEFT file that torchtune writes beside its own is not the trained adapter."""

from __future__ import annotations

from collections.abc import Iterator

from lorafold.adapters.adapter import Adapter
from lorafold.dialects.torchtune.names import ROTATES_NEIGHBOURS
from lorafold.models.model import CONFIG


def export_warnings(adapter: Adapter) -> Iterator[str]:
    """Warns if the export has rows of Q or K in the wrong order.

    torchtune reorders `lora_B` for every family, even Qwen, and DoRA's magnitudes for none.
    """
    checkpoint = adapter.checkpoint
    rotated = [module for module in adapter.modules if module.name.endswith(("q_proj", "k_proj"))]
    if (
        adapter.dialect != "peft"
        or not rotated
        or not (own := checkpoint.beside("adapter_model.pt"))
    ):
        return
    model_type = file.read_json().get("model_type") if (file := checkpoint.beside(CONFIG)) else None
    if not ROTATES_NEIGHBOURS.get(str(model_type), True) or any(m.dora for m in rotated):
        yield (
            "torchtune writes the rows of Q and K in the wrong order when it exports Qwen or DoRA "
            f"adapters for PEFT; if {adapter.label} is such an export, name {own.label} instead"
        )
