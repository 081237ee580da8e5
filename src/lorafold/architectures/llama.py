"""Llama, and the models that have its layers: Mistral, Mixtral and SmolLM3."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from lorafold.architectures.core.architecture import Architecture, ModelType, model_types
from lorafold.architectures.core.gguf_mappings import GgufMapping
from lorafold.architectures.core.gguf_sources import (
    DENSE,
    PAIRED_ATTENTION,
    experts,
    mlp,
    renamed,
)
from lorafold.architectures.core.widths import (
    CalibrationModules,
    IllegalSizeError,
    KeptIndices,
    Sublayer,
    WidthRequest,
    Widths,
    WidthTable,
    leading_of_each,
)

ATTENTION = Sublayer(
    norm="input_layernorm",
    module="self_attn",
    readers={"q_proj": "H", "k_proj": "KV", "v_proj": "KV"},
    writer="o_proj",
    role="H",
)
MLP = Sublayer(
    norm="post_attention_layernorm",
    module="mlp",
    readers={"gate_proj": "M", "up_proj": "M"},
    writer="down_proj",
    role="M",
)


class LlamaWidths(WidthTable):
    """The width table of Llama and Mistral.

    Heads keep their size, since RoPE pairs the channels within them. The role `KV` is that of the
    key and value channels, of which there may be fewer than of the queries'.
    """

    MODEL_TYPES: ClassVar[tuple[str, ...]] = ("llama", "mistral")
    PREFIX = r"model\.|transformer\."
    TENSORS: ClassVar = {
        "embed_tokens": "- R",
        "layers.#.{input,post_attention}_layernorm": "R*c",
        "layers.#.self_attn.q_proj": "H R",
        "layers.#.self_attn.{k,v}_proj": "KV R",
        "layers.#.self_attn.{q,k}_norm": "-",
        "layers.#.self_attn.o_proj": "R H",
        "layers.#.mlp.{gate,up}_proj": "M R",
        "layers.#.mlp.down_proj": "R M",
        "norm": "R*c",
        "{lm_head,score,qa_outputs}": "- R",
    }
    REQUIRED: ClassVar[tuple[str, ...]] = ("norm.weight",)
    OBSOLETE = ("layers.#.self_attn.rotary_emb.inv_freq",)
    KEYS: ClassVar = {
        **WidthTable.KEYS,
        "kv_heads": "num_key_value_heads",
        "head_dim": "head_dim",
    }
    # What transformers assumes where a config leaves them out, by model type.
    DEFAULT_KV_HEADS: ClassVar[Mapping[str, int]] = {"mistral": 8}
    DEFAULT_HEAD_DIM: ClassVar[Mapping[str, int]] = {}
    # The model types whose config refuses a width that the number of heads does not divide.
    HEADS_DIVIDE_WIDTH: ClassVar[tuple[str, ...]] = ("llama",)
    IS_TIED = False
    EPSILON = ("rms_norm_eps", 1e-6)
    CALIBRATION = CalibrationModules("embed_tokens", "layers", "norm", (ATTENTION, MLP))

    def read_widths(self) -> Widths:
        plain = super().read_widths()
        usual = self.DEFAULT_KV_HEADS.get(self.name, plain.heads)
        kv_heads = self.count(
            "num_key_value_heads",
            usual if "num_key_value_heads" not in self.config else plain.heads,
        )
        head_dim = self.count("head_dim", self.DEFAULT_HEAD_DIM.get(self.name, plain.head_dim))
        return Widths(
            hidden=plain.hidden,
            mlp=plain.mlp,
            heads=plain.heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
        )

    def narrowed(self, request: WidthRequest) -> Widths:
        """Keeps as many key-value heads as the query heads can share equally."""
        old = self.widths
        hidden, heads = request.hidden or old.hidden, request.heads or old.heads
        kv_heads = max(count for count in range(1, old.kv_heads + 1) if not heads % count)
        if heads // kv_heads > (group := old.heads // old.kv_heads):
            raise IllegalSizeError(
                f"heads come in at most {old.kv_heads} equal groups of at most {group}"
            )
        if self.name in self.HEADS_DIVIDE_WIDTH and hidden % heads:
            raise IllegalSizeError(f"its config wants {heads} heads to divide the width {hidden}")
        return Widths(
            hidden=hidden,
            mlp=request.mlp or old.mlp,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=old.head_dim,
        )

    def slices(self, new: Widths) -> dict[str, KeptIndices]:
        old = self.widths
        group, kept_group = (w.heads // w.kv_heads * w.head_dim for w in (old, new))
        return super().slices(new) | {
            "H": leading_of_each(old.kv_heads, group, new.kv_heads, kept_group),
            "KV": KeptIndices(old.kv_heads * old.head_dim, range(new.kv_heads * old.head_dim)),
        }


LLAMA_BLOCK = DENSE | PAIRED_ATTENTION
MIXTRAL_EXPERTS = experts() | renamed({"ffn_gate_inp": "block_sparse_moe.gate"})
_LLAMA4_BLOCK = (
    DENSE
    | mlp("feed_forward")
    | mlp("feed_forward.shared_expert", "_shexp")
    | experts("feed_forward.experts", transposed=True)
    | renamed({"ffn_gate_inp": "feed_forward.router"})
)

ARCHITECTURE = Architecture(
    model_types=model_types(
        "llama mistral ministral granite smollm3", ModelType(body_prefix="model")
    ),
    gguf=(
        GgufMapping("llama", ("llama", "mistral", "mixtral"), LLAMA_BLOCK | MIXTRAL_EXPERTS),
        GgufMapping("llama4", ("llama4_text", "llama4"), _LLAMA4_BLOCK),
        GgufMapping("mistral3", ("ministral3", "mistral3"), LLAMA_BLOCK),
        GgufMapping("smollm3", ("smollm3",), LLAMA_BLOCK),
        GgufMapping("arcee", ("arcee",), LLAMA_BLOCK),
    ),
    mlx_modules=r"lm_head|model\.layers\.\d+\.(self_attn|mlp)\.\w+_proj",
    widths=LlamaWidths,
)
