"""Gemma 1 to 4, and 3n. Up to Gemma 3 a norm's gain is one plus its weight."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from lorafold.architectures.core.architecture import Architecture, ModelType, model_types
from lorafold.architectures.core.gguf_mappings import GgufMapping
from lorafold.architectures.core.gguf_sources import (
    DENSE,
    NORMS,
    TOP,
    GgufSource,
    Stacking,
    ValueChange,
    bare,
    renamed,
    without_adapters,
)
from lorafold.architectures.core.widths import Widths
from lorafold.architectures.llama import ATTENTION, MLP, LlamaWidths

_BETWEEN_NORMS = (
    replace(ATTENTION, norm_after="post_attention_layernorm"),
    replace(MLP, norm="pre_feedforward_layernorm", norm_after="post_feedforward_layernorm"),
)


class GemmaWidths(LlamaWidths):
    """The width table of Gemma 1 to 3.

    The model multiplies its embedding by √hidden, so a narrow stream starts out smaller, and the
    writers are scaled to match. Every norm then sees the mean square that it saw before, so epsilon
    stays, and a norm after a sublayer needs no factor. Heads keep their size, and with it their
    `query_pre_attn_scalar`.
    """

    MODEL_TYPES = ("gemma", "gemma2", "gemma3_text")
    TENSORS: ClassVar = {
        **LlamaWidths.TENSORS,
        "layers.#.self_attn.o_proj": "R*s H",
        "layers.#.mlp.down_proj": "R*s M",
    }
    DEFAULT_KV_HEADS: ClassVar = {"gemma": 16, "gemma2": 4, "gemma3_text": 4}
    DEFAULT_HEAD_DIM: ClassVar = dict.fromkeys(MODEL_TYPES, 256)
    HEADS_DIVIDE_WIDTH = ("gemma2", "gemma3_text")
    GAIN_OFFSET = 1.0
    IS_TIED = True

    def __init__(self, config: Mapping[str, Any], label: str) -> None:
        super().__init__(config, label)
        if self.name != "gemma":
            del self.tensors["layers.#.{input,post_attention}_layernorm"]
            self.tensors["layers.#.{input,pre_feedforward}_layernorm"] = "R*c"
            self.tensors["layers.#.post_{attention,feedforward}_layernorm"] = "R"
            self.CALIBRATION = self.CALIBRATION._replace(sublayers=_BETWEEN_NORMS)
        if config.get("use_bidirectional_attention"):  # an encoder, such as EmbeddingGemma
            self.CALIBRATION = self.CALIBRATION._replace(final_norm=None)

    def stream_scale(self, new: Widths) -> float:
        return math.sqrt(new.hidden / self.widths.hidden)

    def new_epsilon(self, new: Widths) -> float:
        return self.epsilon


_NORMS = NORMS | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_SHIFTED_TOP = TOP | renamed({"output_norm": "model.norm"}, ValueChange.PLUS_ONE)
_SHIFTED = DENSE | renamed(_NORMS, ValueChange.PLUS_ONE)

# Gemma 3n and 4 have token embeddings for each layer.
_PER_LAYER_TOP = TOP | without_adapters(
    renamed(
        {
            "per_layer_token_embd": "model.embed_tokens_per_layer",
            "per_layer_model_proj": "model.per_layer_model_projection",
            "per_layer_proj_norm": "model.per_layer_projection_norm",
        }
    )
)
_PER_LAYER = DENSE | renamed(
    _NORMS
    | {
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    }
)
_3N_TOP = _PER_LAYER_TOP | {
    stem: GgufSource(f"model.{name}.{{}}", stacking=Stacking.MODULES, takes_adapter=False)
    for stem, name in (
        ("altup_proj", "altup_projections"),
        ("altup_unembd_proj", "altup_unembed_projections"),
    )
}
_3N = (
    _PER_LAYER
    | renamed(
        {
            "altup_correct_coef": "altup.correction_coefs",
            "altup_predict_coef": "altup.prediction_coefs",
            "altup_router_norm": "altup.router_norm",
            "laurel_l": "laurel.linear_left",
            "laurel_r": "laurel.linear_right",
            "laurel_post_norm": "laurel.post_laurel_norm",
        }
    )
    | {
        "altup_router": GgufSource("altup.modality_router", takes_adapter=False),
        "altup_correct_scale.weight": bare("altup.correct_output_scale"),
    }
)
_4 = (
    _PER_LAYER
    | renamed(
        {
            "ffn_gate_inp": "router.proj",
            "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
            "post_ffw_norm_1": "post_feedforward_layernorm_1",
            "post_ffw_norm_2": "post_feedforward_layernorm_2",
        }
    )
    | {
        "ffn_gate_up_exps.weight": GgufSource(
            "experts.gate_up_proj", is_bare=True, stacking=Stacking.EXPERTS
        ),
        # llama.cpp multiplies this layer by each expert's scale, but not its adapter.
        "ffn_down_exps.weight": GgufSource(
            "experts.down_proj", is_bare=True, stacking=Stacking.EXPERTS, takes_adapter=False
        ),
        "ffn_down_exps.scale": bare("router.per_expert_scale"),
        "ffn_gate_inp.scale": bare("router.scale"),
        "layer_output_scale.weight": bare("layer_scalar"),
    }
)

ARCHITECTURE = Architecture(
    model_types=model_types("gemma gemma2 gemma3_text", ModelType(body_prefix="model")),
    gguf=(
        GgufMapping(
            "gemma", ("gemma",), DENSE | renamed(NORMS, ValueChange.PLUS_ONE), top=_SHIFTED_TOP
        ),
        GgufMapping("gemma2", ("gemma2",), _SHIFTED, top=_SHIFTED_TOP),
        GgufMapping("gemma3", ("gemma3_text", "gemma3"), _SHIFTED, top=_SHIFTED_TOP),
        GgufMapping("gemma3n", ("gemma3n_text", "gemma3n"), _3N, top=_3N_TOP),
        GgufMapping("gemma4", ("gemma4_text", "gemma4"), _4, top=_PER_LAYER_TOP),
    ),
    widths=GemmaWidths,
)
