"""Wan 2.1 and 2.2, with VACE. SkyReels V2 and ChronoEdit have the same two layouts."""

from lorafold.architectures.core.architecture import Architecture, LayerKind
from lorafold.architectures.core.encoders import EncoderKind, TextEncoder
from lorafold.architectures.core.name_tables import NameTable, Shapes, has, mappings
from lorafold.architectures.core.traits import ATTENTION, FEED_FORWARD, Traits, size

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
    "img_emb.emb_pos": "image_embedder.pos_embed",
}
_TOP = {
    "patch_embedding": "patch_embedding",
    "vace_patch_embedding": "vace_patch_embedding",
    "head.head": "proj_out",
    "head.modulation": "scale_shift_table",
}
_VACE = {"before_proj": "proj_in", "after_proj": "proj_out"}
_STACKS = [
    mapping
    for block in ("blocks.{}.", "vace_blocks.{}.")
    for mapping in mappings(f"{block}self_attn.", f"{block}attn1.", _ATTENTION)
    + mappings(f"{block}cross_attn.", f"{block}attn2.", _ATTENTION)
    + mappings(block, block, _BLOCK)
]
NAME_TABLE = NameTable(
    title="Wan",
    mappings=_STACKS
    + mappings("vace_blocks.{}.", "vace_blocks.{}.", _VACE)
    + mappings("", "condition_embedder.", _CONDITIONS)
    + mappings("", "", _TOP),
    traits=Traits(
        proportions={r"^condition_embedder\.": "* *"} | ATTENTION | FEED_FORWARD,
        published=(
            size({"blocks": 30}, h=1536, a=1536, m=8960),
            size({"blocks": 30}, h=3072, a=3072, m=14336),
            size({"blocks": 40}, h=5120, a=5120, m=13824),
        ),
        core=(
            "blocks.*attn1.to_q",
            "condition_embedder.time_proj",
            "proj_out",
            "scale_shift_table",
        ),
    ),
    encoders=(
        TextEncoder(kind=EncoderKind.T5, folder="text_encoder", comfy="umt5xxl", kohya=None),
    ),
    kernels={"patch_embedding$": (1, 2, 2)},
)


def may_be_pair(width: int) -> bool:
    """Says whether a model of this width may be one of Wan 2.2's two, as the small ones are not."""
    return width not in (1536, 3072)


def _recognises(shapes: Shapes) -> bool:
    return has(shapes, r"^(vace_)?blocks_\d+_((self|cross)_attn_|attn[12]_to_|ffn_net_)")


ARCHITECTURE = Architecture(
    name_table=NAME_TABLE,
    recognises=_recognises,
    layer_kinds={LayerKind.BARE_PARAMETER: r"(?<!adaln_)modulation$|img_emb[._]emb_pos$"},
)
