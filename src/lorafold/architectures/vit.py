"""ViT, under the names in its files and those that transformers gives it in memory."""

from __future__ import annotations

from typing import ClassVar

from lorafold.architectures.core.widths import KeptIndices, Widths, WidthTable

_NORMS = "{layernorm,encoder.layer.#.layernorm_before,encoder.layer.#.layernorm_after"
_NORMS += ",layers.#.layernorm_before,layers.#.layernorm_after}"


class Vit(WidthTable):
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
