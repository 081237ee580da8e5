"""Phi, Phi-3 and Phi-MoE. Phi-3 fuses Q, K and V, and also its MLP's inputs."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from lorafold.architectures.core.architecture import Architecture, ModelType, model_types
from lorafold.architectures.core.gguf_mappings import GgufMapping
from lorafold.architectures.core.gguf_sources import (
    DENSE,
    TOP,
    renamed,
)
from lorafold.architectures.core.widths import IllegalSizeError, WidthRequest, Widths
from lorafold.architectures.llama import ATTENTION, MIXTRAL_EXPERTS, MLP, LlamaWidths


class Phi3Widths(LlamaWidths):
    """The width table of Phi-3 and Phi-4, which is Llama's with fused readers.

    Heads keep their size, so the share of each that RoPE turns stays too.
    """

    MODEL_TYPES = ("phi3",)
    TENSORS: ClassVar = {
        "embed_tokens": "- R",
        "layers.#.{input,post_attention}_layernorm": "R*c",
        "layers.#.self_attn.qkv_proj": "H+KV+KV R",
        "layers.#.self_attn.o_proj": "R H",
        "layers.#.mlp.gate_up_proj": "M+M R",
        "layers.#.mlp.down_proj": "R M",
        "norm": "R*c",
        "{lm_head,score}": "- R",
    }
    EPSILON = ("rms_norm_eps", 1e-5)
    CALIBRATION = LlamaWidths.CALIBRATION._replace(
        sublayers=(
            replace(ATTENTION, readers={"qkv_proj": "H+KV+KV"}),
            replace(MLP, readers={"gate_up_proj": "M+M"}),
        )
    )

    def narrowed(self, request: WidthRequest) -> Widths:
        """With LongRoPE, the width and the number of heads follow each other.

        Its config counts the frequencies' factors against hidden / heads, whatever `head_dim` is.
        """
        rope = self.config.get("rope_scaling") or self.config.get("rope_parameters")
        if not (isinstance(rope, dict) and (rope.get("short_factor") or rope.get("long_factor"))):
            return super().narrowed(request)
        size = self.widths.head_dim
        hidden = request.hidden or (request.heads or self.widths.heads) * size
        heads = request.heads or hidden // size
        if hidden != heads * size:
            raise IllegalSizeError(f"with LongRoPE, the width must be {size} for each head")
        return super().narrowed(replace(request, hidden=hidden, heads=heads))


_PHI2 = DENSE | renamed(
    {"attn_output": "self_attn.dense", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
)
_PHI3 = DENSE | renamed({"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"})

ARCHITECTURE = Architecture(
    model_types=model_types("phi phi3", ModelType(body_prefix="model")),
    gguf=(
        GgufMapping(
            "phi2", ("phi",), _PHI2, top=TOP | renamed({"output_norm": "model.final_layernorm"})
        ),
        GgufMapping("phi3", ("phi3",), _PHI3),
        GgufMapping("phimoe", ("phimoe",), DENSE | MIXTRAL_EXPERTS),
    ),
    widths=Phi3Widths,
)
