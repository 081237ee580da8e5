"""Ideogram 4, whose two layouts differ only in attention."""

from lorafold.architectures import z_image
from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.encoders import language_model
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
NAME_TABLE = NameTable(
    title="Ideogram 4",
    mappings=mappings("layers.{}.", "layers.{}.", _BLOCK) + mappings("", "", same(_TOP)),
    article="an",
    traits=Traits(
        proportions=z_image.PROPORTIONS,
        published=(size({"layers": 34}, h=4608, a=4608, m=12288),),
        core=("input_proj", "llm_cond_proj"),
    ),
    encoders=(language_model("qwen3vl_8b", 4096),),
)


def _recognises(shapes: Shapes) -> bool:
    return has(shapes, r"_attention_(qkv|o|to_\w+)$|_adaln_modulation$")


ARCHITECTURE = Architecture(name_table=NAME_TABLE, recognises=_recognises)
