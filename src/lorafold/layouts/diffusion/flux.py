"""FLUX.1, as Black Forest Labs names it."""

from lorafold.layouts.diffusion.links import Naming, Shapes, has, links

WIDTHS = (3072,)

_DOUBLE = {
    "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
    "img_mod.lin": "norm1.linear",
    "txt_mod.lin": "norm1_context.linear",
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
}
_SINGLE = {
    "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp*4",
    "linear1_qkv": "attn.to_q attn.to_k attn.to_v",  # no weight, but the rows that XLabs adapts
    "linear2": "proj_out",
    "modulation.lin": "norm.linear",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
}
_TOP = {"img_in": "x_embedder", "txt_in": "context_embedder", "final_layer.linear": "proj_out"}
_TOP |= {
    f"{ours}_in.{layer}_layer": f"time_text_embed.{theirs}_embedder.linear_{number}"
    for ours, theirs in {"time": "timestep", "vector": "text", "guidance": "guidance"}.items()
    for layer, number in {"in": 1, "out": 2}.items()
}
_NAMING = Naming(
    "FLUX",
    links("double_blocks.{}.", "transformer_blocks.{}.", _DOUBLE)
    + links("single_blocks.{}.", "single_transformer_blocks.{}.", _SINGLE)
    + links("", "", _TOP)
    + links("", "", {"final_layer.adaLN_modulation.1": "norm_out.linear"}, swapped=True),
    t5="text_encoder_2",
)


def recognises(shapes: Shapes) -> bool:
    return has(shapes, r"^(double_blocks_\d+_(img|txt)_|single_blocks_\d+_linear)") or has(
        shapes, r"^single_transformer_blocks_\d+_(attn_to_[qkv]|proj_mlp|proj_out|norm_linear)$"
    )


def naming(shapes: Shapes, is_whole: bool) -> Naming:
    return _NAMING
