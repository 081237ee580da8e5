"""Qwen-Image, which has one layout. Its table only restores the dots of flattened names."""

from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.encoders import language_model
from lorafold.architectures.core.name_tables import NameTable, Shapes, has, mappings, same
from lorafold.architectures.core.traits import ATTENTION, FEED_FORWARD, Traits, size

_BLOCK = """
    attn.to_q attn.to_k attn.to_v attn.to_out.0 attn.add_q_proj attn.add_k_proj attn.add_v_proj
    attn.to_add_out attn.norm_q attn.norm_k attn.norm_added_q attn.norm_added_k img_mod.1 txt_mod.1
    img_mlp.net.0.proj img_mlp.net.2 txt_mlp.net.0.proj txt_mlp.net.2
"""
_TOP = """
    img_in txt_in txt_norm norm_out.linear proj_out time_text_embed.timestep_embedder.linear_1
    time_text_embed.timestep_embedder.linear_2
"""
NAME_TABLE = NameTable(
    title="Qwen-Image",
    mappings=mappings("transformer_blocks.{}.", "transformer_blocks.{}.", same(_BLOCK))
    + mappings("", "", same(_TOP)),
    traits=Traits(
        proportions=ATTENTION | FEED_FORWARD | {r"_mod\.1$": "6h h"},
        published=(size({"transformer_blocks": 60}, h=3072, a=3072, m=12288),),
        core=("img_in", "txt_in", "proj_out"),
    ),
    encoders=(language_model("qwen25_7b", 3584),),
)


def _recognises(shapes: Shapes) -> bool:
    """Says whether a module is Qwen-Image's own, or in block 59, which similar models lack."""
    return has(shapes, r"^transformer_blocks_(\d+_(img|txt)_m(od|lp)_|59_attn_to_)")


ARCHITECTURE = Architecture(name_table=NAME_TABLE, recognises=_recognises)
