"""Wan 2.1 and 2.2."""

from lorafold.layouts.diffusion.links import Naming, Shapes, has, links

WIDTHS = (1536, 3072, 5120)

_ATTENTION = {
    **{p: f"to_{p}" for p in "qkv"},
    **{f"{p}_img": f"add_{p}_proj" for p in "kv"},
    **{f"norm_{p}": f"norm_{p}" for p in "qk"},
    "o": "to_out.0",
    "norm_k_img": "norm_added_k",
}
_BLOCK = {
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
    "norm3": "norm2",
    "modulation": "scale_shift_table",
}
_CONDITIONS = {
    "time_embedding.0": "time_embedder.linear_1",
    "time_embedding.2": "time_embedder.linear_2",
    "text_embedding.0": "text_embedder.linear_1",
    "text_embedding.2": "text_embedder.linear_2",
    "time_projection.1": "time_proj",
    "img_emb.proj.0": "image_embedder.norm1",
    "img_emb.proj.1": "image_embedder.ff.net.0.proj",
    "img_emb.proj.3": "image_embedder.ff.net.2",
    "img_emb.proj.4": "image_embedder.norm2",
}
_TOP = {
    "patch_embedding": "patch_embedding",
    "head.head": "proj_out",
    "head.modulation": "scale_shift_table",
}
_NAMING = Naming(
    "Wan",
    links("blocks.{}.self_attn.", "blocks.{}.attn1.", _ATTENTION)
    + links("blocks.{}.cross_attn.", "blocks.{}.attn2.", _ATTENTION)
    + links("blocks.{}.", "blocks.{}.", _BLOCK)
    + links("", "condition_embedder.", _CONDITIONS)
    + links("", "", _TOP),
    kernels={"^patch_embedding$": (1, 2, 2)},
)


def recognises(shapes: Shapes) -> bool:
    return has(shapes, r"^blocks_\d+_((self|cross)_attn_[qkvo]$|attn[12]_to_|ffn_net_)")


def naming(shapes: Shapes, is_whole: bool) -> Naming:
    return _NAMING
