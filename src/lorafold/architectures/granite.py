"""Granite, its mixtures of experts, and the hybrids that also have Mamba-2's layers.

A config of the hybrid type that has no such layer becomes one of llama.cpp's other two Granites.
"""

from __future__ import annotations

from lorafold.architectures.core import gguf_orders as orders
from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.gguf_mappings import GgufMapping
from lorafold.architectures.core.gguf_orders import (
    Settings,
)
from lorafold.architectures.core.gguf_sources import (
    DENSE,
    PAIRED_ATTENTION,
    GgufSource,
    SourceTable,
    experts,
    renamed,
)
from lorafold.architectures.core.name_tables import mappings
from lorafold.architectures.core.rules import Rename
from lorafold.architectures.mamba import mamba2_mixer


def _has_experts(settings: Settings) -> bool:
    return bool(settings.get("num_local_experts"))


def _has_mamba(settings: Settings) -> bool:
    kinds = settings.get("layer_types")
    return not isinstance(kinds, list) or any(
        k not in ("attention", "full_attention") for k in kinds
    )


def _shared_mlp(is_beside_experts: bool) -> SourceTable:
    """Returns the table of the MLP that every token takes, which has one of two names in GGUF."""
    layers = {
        "gate": ("input", orders.FIRST_HALF),
        "up": ("input", orders.SECOND_HALF),
        "down": ("output", orders.UNCHANGED),
    }
    return {
        f"ffn_{stem}{'_shexp' * is_beside_experts}": GgufSource(
            f"shared_mlp.{name}_linear",
            rows=rows,
            is_written=lambda settings: _has_experts(settings) == is_beside_experts,
        )
        for stem, (name, rows) in layers.items()
    }


_DENSE = DENSE | PAIRED_ATTENTION
_SPARSE = (
    _DENSE
    | experts("block_sparse_moe.experts")
    | renamed({"ffn_gate_inp": "block_sparse_moe.router.layer"})
    | _shared_mlp(True)
    | _shared_mlp(False)
)
_HYBRID = ("granitemoehybrid",)

ARCHITECTURE = Architecture(
    # llama.cpp's dense Granite does not show which of these two spellings the model had.
    renames=(Rename("shared_mlp.output_linear", "mlp.down_proj"),),
    fusions=mappings("", "", {"shared_mlp.input_linear": "mlp.gate_proj mlp.up_proj"}),
    gguf=(
        GgufMapping("granite", ("granite",), _DENSE),
        GgufMapping("granitehybrid", _HYBRID, _SPARSE | mamba2_mixer("mamba"), is_for=_has_mamba),
        GgufMapping(
            "granitemoe", ("granitemoe", "granitemoeshared", *_HYBRID), _SPARSE, is_for=_has_experts
        ),
        GgufMapping("granite", _HYBRID, _SPARSE),
    ),
)
