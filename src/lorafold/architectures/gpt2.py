"""GPT-2 and its relatives, whose linear layers store (in, out), and which fuse Q, K and V."""

from __future__ import annotations

from typing import ClassVar

from lorafold.architectures.core.architecture import Architecture, LayerKind, ModelType, model_types
from lorafold.architectures.core.gguf_mappings import GgufMapping
from lorafold.architectures.core.gguf_sources import (
    TOP,
    GgufSource,
    renamed,
)
from lorafold.architectures.core.widths import CalibrationModules, Widths, WidthTable


class Gpt2Widths(WidthTable):
    """GPT-2's width table."""

    MODEL_TYPES = ("gpt2",)
    PREFIX = r"transformer\."
    TENSORS: ClassVar = {
        "{wte,wpe}": "- R",
        "{h.#.ln_1,h.#.ln_2,ln_f}.weight": "R*c",
        "{h.#.ln_1,h.#.ln_2,ln_f}.bias": "R",
        "h.#.attn.c_attn": "R Q*q+Q+H",
        "h.#.attn.c_proj": "H R",
        "h.#.mlp.c_fc": "R M",
        "h.#.mlp.c_proj": "M R",
        "{lm_head,score,classifier,qa_outputs,multiple_choice_head.summary}.weight": "- R",
        "{classifier,qa_outputs,multiple_choice_head.summary}.bias": "-",
    }
    REQUIRED = ("wpe.weight", "ln_f.weight")
    OBSOLETE = ("h.#.attn.{bias,masked_bias}",)
    KEYS: ClassVar = {"hidden": "n_embd", "mlp": "n_inner", "heads": "n_head"}
    LAYERS = "n_layer"
    EPSILON = ("layer_norm_epsilon", 1e-5)
    BIAS_AXIS = -1
    ALSO_LOADED_WITH_HEAD = ("GPT2Model",)
    CALIBRATION = CalibrationModules("wte", "h", "ln_f")

    def factors(self, new: Widths) -> dict[str, float]:
        is_scaled = self.config.get("scale_attn_weights", True)
        return super().factors(new) | ({} if is_scaled else {"q": 1.0})


_TOP = (
    TOP
    | renamed({"token_embd": "transformer.wte", "output_norm": "transformer.ln_f"})
    | {"position_embd": GgufSource("transformer.wpe", takes_adapter=False)}
)
_NORMS = renamed({"attn_norm": "ln_1", "ffn_norm": "ln_2"})
_LAYERS = {
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_CONV1D = {stem: GgufSource(name, transposed=True) for stem, name in _LAYERS.items()}

ARCHITECTURE = Architecture(
    model_types={"gpt2": ModelType(body_prefix="transformer", uses_conv1d=True)}
    | model_types("openai-gpt imagegpt decision_transformer clvp", ModelType(uses_conv1d=True)),
    layer_kinds={
        LayerKind.TOKEN_EMBEDDING: r"(^|\.)(wte|tokens_embed)$",
        LayerKind.EMBEDDING: r"(^|[._])(wte|wpe)$",
        LayerKind.PERHAPS_CONV1D: r"(^|\.)(q_attn|c_proj)$",
        LayerKind.WIDENING_CONV1D: r"(^|\.)(c_attn|c_fc)$",
    },
    gguf=(
        GgufMapping("gpt2", ("gpt2",), _NORMS | _CONV1D, top=_TOP, blocks="transformer.h"),
        GgufMapping(
            "starcoder",
            ("gpt_bigcode",),
            _NORMS | renamed(_LAYERS),
            top=_TOP,
            blocks="transformer.h",
            # Without this, the rows of Q, K and V are in an order that the converter overlooks.
            is_for=lambda settings: settings.get("multi_query") is not False,
        ),
    ),
    widths=Gpt2Widths,
)
