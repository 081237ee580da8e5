"""Names the layers of text encoders: CLIP (OpenCLIP's names too), T5 and language models."""

import re

from lorafold.architectures.core.encoders import EncoderKind
from lorafold.architectures.core.name_tables import NameTable, flat, mappings, same

_OPEN_CLIP_BLOCK = {
    "attn.in_proj": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "attn.out_proj": "self_attn.out_proj",
    "mlp.c_fc": "mlp.fc1",
    "mlp.c_proj": "mlp.fc2",
    "ln_1": "layer_norm1",
    "ln_2": "layer_norm2",
}
_OPEN_CLIP_TOP = {
    "token_embedding": "embeddings.token_embedding",
    "positional_embedding": "embeddings.position_embedding",
    "ln_final": "final_layer_norm",
}
_LAYERS = "text_model.encoder.layers.{}."
_T5_BLOCK = " ".join(
    [f"layer.0.SelfAttention.{p}" for p in "qkvo"]
    + [f"layer.1.DenseReluDense.{p}" for p in ("wi", "wi_0", "wi_1", "wo")]
    + ["layer.0.layer_norm", "layer.1.layer_norm"]
    + ["layer.0.SelfAttention.relative_attention_bias"]
)
_LANGUAGE_BLOCK = " ".join(
    [f"self_attn.{p}_proj" for p in "qkvo"]
    + [f"mlp.{p}_proj" for p in ("gate", "up", "down")]
    + [f"self_attn.{p}_norm" for p in "qk"]
    + [f"{p}_layernorm" for p in "input post_attention pre_feedforward post_feedforward".split()]
)
# A language model's layers are under one of these, depending on the class that holds it.
_WRAPPERS = ("", "model.", "language_model.", "model.language_model.", "language_model.model.")
_WRAPPER = re.compile(r"^(?:(?:language_)?model[._])*(?=layers[._]\d|embed_tokens$|norm$)")
# Qwen-VL's image tower is under `model.` in transformers' memory, but not in its files or ComfyUI.
_IMAGE_TOWER = re.compile(r"^model[._](?=visual[._])")
_KINDS = {
    EncoderKind.CLIP: re.compile(
        r"text_(model|projection)|transformer_resblocks|(token|positional)_embedding|ln_final"
        r"|embeddings_token_embedding|final_layer_norm|encoder_layers_\d"
    ),
    EncoderKind.T5: re.compile(r"encoder_(block_\d|final_layer_norm)|shared$"),
    EncoderKind.OTHER: _WRAPPER,
}

# OpenCLIP's projection is a bare parameter, which `components.split_ending` calls by this name.
BARE_PROJECTION = "text_projection_matrix"

NAME_TABLE = NameTable(
    title="text encoder",
    mappings=mappings("transformer.resblocks.{}.", _LAYERS, _OPEN_CLIP_BLOCK)
    + mappings("", "text_model.", _OPEN_CLIP_TOP)
    + mappings("", "", {BARE_PROJECTION: "text_projection"}, transposed=True)
    + mappings("encoder.layers.{}.", _LAYERS, same(" ".join(_OPEN_CLIP_BLOCK.values())))
    + mappings("", "text_model.", same(" ".join(_OPEN_CLIP_TOP.values())))
    + mappings("encoder.block.{}.", "encoder.block.{}.", same(_T5_BLOCK))
    + mappings("", "", same("encoder.final_layer_norm"))
    + [
        mapping
        for wrapper in _WRAPPERS
        for mapping in mappings(
            wrapper + "layers.{}.", wrapper + "layers.{}.", same(_LANGUAGE_BLOCK)
        )
    ],
)


def kind_of(module: str) -> EncoderKind | None:
    """Returns the kind of encoder that has a module of this name, if the name tells."""
    return next((kind for kind, pattern in _KINDS.items() if pattern.match(flat(module))), None)


def rewrapped(module: str, wrapper: str = "") -> str:
    """Returns a language model's module under another prefix, and its image tower under none."""
    return _IMAGE_TOWER.sub("", _WRAPPER.sub(wrapper, module))
