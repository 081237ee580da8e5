"""ViT, DINOv2 and Swin, whose layers transformers renames on loading."""

from __future__ import annotations

from typing import ClassVar

from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.rules import renames
from lorafold.architectures.core.widths import KeptIndices, Widths, WidthTable

# A block's modules by their names in memory, with their names on disk.
_ATTENTION = {
    "attention.q_proj": "attention.attention.query",
    "attention.k_proj": "attention.attention.key",
    "attention.v_proj": "attention.attention.value",
    "attention.o_proj": "attention.output.dense",
}
_MLP = {"mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"}
_BLOCK_NORMS = {name: name for name in ("layernorm_before", "layernorm_after")}
_SWIN_ATTENTION = {
    ours: theirs.replace("attention.attention", "attention.self")
    for ours, theirs in _ATTENTION.items()
}

_NORMS = "{layernorm,encoder.layer.#.layernorm_before,encoder.layer.#.layernorm_after"
_NORMS += ",layers.#.layernorm_before,layers.#.layernorm_after}"


class VitWidths(WidthTable):
    """ViT's width table, under the names on disk and those in memory. `P` is the pooler's size."""

    MODEL_TYPES = ("vit",)
    PREFIX = r"vit\."
    REQUIRED = ("embeddings.cls_token", "embeddings.position_embeddings", "layernorm.weight")
    TENSORS: ClassVar = {
        "embeddings.{cls_token,mask_token,position_embeddings}": "- - R",
        "embeddings.patch_embeddings.projection": "R - - -",
        f"{_NORMS}.weight": "R*c",
        f"{_NORMS}.bias": "R",
        "{encoder.layer.#.attention.attention.query,layers.#.attention.q_proj}": "Q*q R",
        "{encoder.layer.#.attention.attention.key,layers.#.attention.k_proj}": "Q R",
        "{encoder.layer.#.attention.attention.value,layers.#.attention.v_proj}": "H R",
        "{encoder.layer.#.attention.output.dense,layers.#.attention.o_proj}": "R H",
        "{encoder.layer.#.intermediate.dense,layers.#.mlp.fc1}": "M R",
        "{encoder.layer.#.output.dense,layers.#.mlp.fc2}": "R M",
        "pooler.dense": "P R",
        "classifier": "- R",
        "decoder.0": "- R - -",
    }

    def slices(self, new: Widths) -> dict[str, KeptIndices]:
        pooled = self.count("pooler_output_size", self.widths.hidden)
        kept = new.hidden if pooled == self.widths.hidden else pooled
        return super().slices(new) | {"P": KeptIndices(pooled, range(kept))}

    def settings(self, new: Widths) -> dict[str, object]:
        following = {
            "pooler_output_size": len(self.slices(new)["P"].positions),
            "head_dim": new.head_dim,
        }
        return super().settings(new) | {k: v for k, v in following.items() if self.config.get(k)}


ARCHITECTURE = Architecture(
    renames=(
        *renames("layers.{}.", "encoder.layer.{}.", _ATTENTION | _MLP | _BLOCK_NORMS),
        *renames("encoder.layer.{}.", "encoder.layer.{}.", _ATTENTION),  # DINOv2
        *renames("blocks.{}.", "blocks.{}.", _SWIN_ATTENTION | _MLP),
    ),
    widths=VitWidths,
)
