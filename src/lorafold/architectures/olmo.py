"""OLMo 1 to 3, and OLMoE. From OLMo 2 on, each norm follows its sublayer."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import ClassVar

from lorafold.architectures.core.architecture import Architecture, ModelType, model_types
from lorafold.architectures.core.gguf_mappings import GgufMapping
from lorafold.architectures.core.gguf_sources import (
    DENSE,
    PAIRED_ATTENTION,
    SPARSE,
    renamed,
)
from lorafold.architectures.core.widths import IllegalSizeError, WidthRequest, Widths
from lorafold.architectures.llama import ATTENTION, MLP, LlamaWidths


class OlmoWidths(LlamaWidths):
    """The width table of OLMo 1, whose LayerNorms have no gains and a fixed epsilon.

    The readers take the factor that gains would, so `clip_qkv` meets the values that it met before.
    """

    MODEL_TYPES = ("olmo",)
    TENSORS: ClassVar = {
        "embed_tokens": "- R*s",
        "layers.#.self_attn.q_proj": "H R*c",
        "layers.#.self_attn.{k,v}_proj": "KV R*c",
        "layers.#.self_attn.o_proj": "R*s H",
        "layers.#.mlp.{gate,up}_proj": "M R*c",
        "layers.#.mlp.down_proj": "R*s M",
        "{lm_head,score}": "- R*c",
    }
    REQUIRED = ()
    EPSILON = ("", 1e-5)  # no config states it
    NORMS_SUBTRACT_MEAN = True

    def narrowed(self, request: WidthRequest) -> Widths:
        if request.hidden == 1:
            raise IllegalSizeError("a LayerNorm leaves nothing of a single channel")
        return super().narrowed(request)

    def stream_scale(self, new: Widths) -> float:
        """Keeps the stream's variance, and so the effect of epsilon, unless the head is tied.

        A tied embedding has to take the head's factor. Epsilon then counts for a little less.
        """
        scale = math.sqrt(new.hidden / self.widths.hidden)
        return 1 / scale if self.config.get("tie_word_embeddings") else scale

    def new_epsilon(self, new: Widths) -> float:
        return self.epsilon


class Olmo2Widths(LlamaWidths):
    """The width table of OLMo 2 and 3, whose sublayers read the stream without a norm.

    Queries and keys have norms across all heads, so `h` and `k` are to those what `c` is to the
    stream's. The rows before them take `c / h` and `c / k`, since all norms share one epsilon.
    """

    MODEL_TYPES = ("olmo2", "olmo3")
    TENSORS: ClassVar = {
        "embed_tokens": "- R",
        "layers.#.self_attn.q_proj": "H*query_rows R",
        "layers.#.self_attn.k_proj": "KV*key_rows R",
        "layers.#.self_attn.v_proj": "KV R",
        "layers.#.self_attn.q_norm": "H*h",
        "layers.#.self_attn.k_norm": "KV*k",
        "layers.#.self_attn.o_proj": "R H",
        "layers.#.mlp.{gate,up}_proj": "M R",
        "layers.#.mlp.down_proj": "R M",
        "layers.#.post_{attention,feedforward}_layernorm": "R*c",
        "norm": "R*c",
        "{lm_head,score}": "- R",
    }
    EPSILON = ("rms_norm_eps", 1e-5)
    CALIBRATION = LlamaWidths.CALIBRATION._replace(
        sublayers=(
            replace(
                ATTENTION,
                norm=None,
                norm_after="post_attention_layernorm",
                norms_across_heads={"q_norm": "q_proj", "k_norm": "k_proj"},
            ),
            replace(MLP, norm=None, norm_after="post_feedforward_layernorm"),
        )
    )

    def factors(self, new: Widths) -> dict[str, float]:
        old, factors = self.widths, super().factors(new)
        c, h = factors["c"], math.sqrt(old.heads / new.heads)
        k = math.sqrt(old.kv_heads / new.kv_heads)
        return factors | {"h": h, "k": k, "query_rows": c / h, "key_rows": c / k}


_NORM_AFTER = DENSE | renamed({"post_ffw_norm": "post_feedforward_layernorm"})

ARCHITECTURE = Architecture(
    model_types=model_types("olmo olmo2 olmo3", ModelType(body_prefix="model")),
    gguf=(
        GgufMapping("olmo", ("olmo",), DENSE | PAIRED_ATTENTION),
        GgufMapping("olmo2", ("olmo2", "olmo3"), _NORM_AFTER),
        GgufMapping("olmoe", ("olmoe",), SPARSE),
    ),
    widths=(OlmoWidths, Olmo2Widths),
)
