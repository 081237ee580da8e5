"""Llama, Mistral, Qwen2 and Qwen3. Heads keep their size, since RoPE pairs channels within them."""

from __future__ import annotations

from typing import ClassVar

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


class Llama(WidthTable):
    MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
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
    REQUIRED = ("norm.weight",)
    OBSOLETE = ("layers.#.self_attn.rotary_emb.inv_freq",)
    KEYS: ClassVar = {
        **WidthTable.KEYS,
        "kv_heads": "num_key_value_heads",
        "head_dim": "head_dim",
    }
    IS_TIED = False
    EPSILON = ("rms_norm_eps", 1e-6)
    LANGUAGE = CalibrationModules(
        "embed_tokens",
        "layers",
        "norm",
        (
            Sublayer(
                "input_layernorm",
                "self_attn",
                {"q_proj": "H", "k_proj": "KV", "v_proj": "KV"},
                "o_proj",
                "H",
            ),
            Sublayer(
                "post_attention_layernorm",
                "mlp",
                {"gate_proj": "M", "up_proj": "M"},
                "down_proj",
                "M",
            ),
        ),
    )

    def read_widths(self) -> Widths:
        plain = super().read_widths()
        usual = {"mistral": 8, "qwen2": 32, "qwen3": 32}.get(self.name, plain.heads)
        kv_heads = self.count(
            "num_key_value_heads",
            usual if "num_key_value_heads" not in self.config else plain.heads,
        )
        head_dim = self.count("head_dim", 128 if self.name == "qwen3" else plain.head_dim)
        return Widths(plain.hidden, plain.mlp, plain.heads, kv_heads, head_dim)

    def narrowed(self, request: WidthRequest) -> Widths:
        """Keeps as many key-value heads as the query heads can share equally."""
        old = self.widths
        hidden, heads = request.hidden or old.hidden, request.heads or old.heads
        kv_heads = max(count for count in range(1, old.kv_heads + 1) if not heads % count)
        if heads // kv_heads > (group := old.heads // old.kv_heads):
            raise IllegalSizeError(
                f"heads come in at most {old.kv_heads} equal groups of at most {group}"
            )
        if self.name == "llama" and hidden % heads:
            raise IllegalSizeError(f"LlamaConfig wants {heads} heads to divide the width {hidden}")
        return Widths(hidden, request.mlp or old.mlp, heads, kv_heads, old.head_dim)

    def slices(self, new: Widths) -> dict[str, KeptIndices]:
        old = self.widths
        group, kept_group = (w.heads // w.kv_heads * w.head_dim for w in (old, new))
        return super().slices(new) | {
            "H": leading_of_each(old.kv_heads, group, new.kv_heads, kept_group),
            "KV": KeptIndices(old.kv_heads * old.head_dim, range(new.kv_heads * old.head_dim)),
        }
