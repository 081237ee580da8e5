"""CLIP under OpenCLIP's names and those of transformers, with and without `text_model`; and T5."""

from lorafold.layouts.diffusion.links import Naming, links, same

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

# OpenCLIP's projection is a bare parameter, which `components.split_ending` calls by this name.
BARE_PROJECTION = "text_projection_matrix"

NAMING = Naming(
    "text encoder",
    links("transformer.resblocks.{}.", _LAYERS, _OPEN_CLIP_BLOCK)
    + links("", "text_model.", _OPEN_CLIP_TOP)
    + links("", "", {BARE_PROJECTION: "text_projection"}, transposed=True)
    + links("encoder.layers.{}.", _LAYERS, same(" ".join(_OPEN_CLIP_BLOCK.values())))
    + links("", "text_model.", same(" ".join(_OPEN_CLIP_TOP.values())))
    + links("encoder.block.{}.", "encoder.block.{}.", same(_T5_BLOCK)),
)
