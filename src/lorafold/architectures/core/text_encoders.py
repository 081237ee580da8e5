"""Names the layers of text encoders: CLIP (OpenCLIP's names too), T5 and language models."""

import re

from lorafold.architectures.core.encoders import Kind
from lorafold.architectures.core.name_tables import Naming, flat, links, same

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
)
_LANGUAGE_BLOCK = " ".join(
    [f"self_attn.{p}_proj" for p in "qkvo"] + [f"mlp.{p}_proj" for p in ("gate", "up", "down")]
)
# A language model's layers are under one of these, depending on the class that holds it.
_WRAPPERS = ("", "model.", "language_model.", "model.language_model.", "language_model.model.")
_WRAPPER = re.compile(r"^(?:(?:language_)?model[._])*(?=layers[._]\d|embed_tokens$|norm$)")
_KINDS = {
    Kind.CLIP: re.compile(
        r"text_(model|projection)|transformer_resblocks|(token|positional)_embedding|ln_final"
        r"|embeddings_token_embedding|final_layer_norm|encoder_layers_\d"
    ),
    Kind.T5: re.compile(r"encoder_(block_\d|final_layer_norm)|shared$"),
    Kind.OTHER: _WRAPPER,
}

# OpenCLIP's projection is a bare parameter, which `components.split_ending` calls by this name.
BARE_PROJECTION = "text_projection_matrix"

NAMING = Naming(
    "text encoder",
    links("transformer.resblocks.{}.", _LAYERS, _OPEN_CLIP_BLOCK)
    + links("", "text_model.", _OPEN_CLIP_TOP)
    + links("", "", {BARE_PROJECTION: "text_projection"}, transposed=True)
    + links("encoder.layers.{}.", _LAYERS, same(" ".join(_OPEN_CLIP_BLOCK.values())))
    + links("", "text_model.", same(" ".join(_OPEN_CLIP_TOP.values())))
    + links("encoder.block.{}.", "encoder.block.{}.", same(_T5_BLOCK))
    + [
        link
        for wrapper in _WRAPPERS
        for link in links(wrapper + "layers.{}.", wrapper + "layers.{}.", same(_LANGUAGE_BLOCK))
    ],
)


def kind_of(module: str) -> Kind | None:
    """Gives the kind of encoder that has a module of this name; None if the name does not tell."""
    return next((kind for kind, pattern in _KINDS.items() if pattern.match(flat(module))), None)


def rewrapped(module: str, wrapper: str = "") -> str:
    """Puts a language model's module under another wrapper. Other names stay as they are."""
    return _WRAPPER.sub(wrapper, module)
