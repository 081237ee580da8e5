"""Maps Ideogram 4, whose two layouts differ only in attention."""

from lorafold.architectures import z_image
from lorafold.architectures.core.name_tables import NameTable, Shapes, has, mappings, same
from lorafold.architectures.core.traits import Traits, size

_BLOCK = z_image.BLOCK | {
    "attention.o": "attention.to_out.0",
    **same("attention.norm_q attention.norm_k adaln_modulation"),
}
_TOP = """
    input_proj llm_cond_norm llm_cond_proj t_embedding.mlp_in t_embedding.mlp_out adaln_proj
    embed_image_indicator final_layer.linear final_layer.adaln_modulation
"""
_NAME_TABLE = NameTable(
    "Ideogram 4",
    mappings("layers.{}.", "layers.{}.", _BLOCK) + mappings("", "", same(_TOP)),
    traits=Traits(
        z_image.PROPORTIONS,
        (size({"layers": 34}, h=4608, a=4608, m=12288),),
        core=("input_proj", "llm_cond_proj"),
    ),
)


def recognises(shapes: Shapes) -> bool:
    return has(shapes, r"_attention_(qkv|o|to_\w+)$|_adaln_modulation$")


def name_table(shapes: Shapes, is_whole: bool) -> NameTable:
    return _NAME_TABLE
