"""Maps Ideogram 4, whose two layouts differ only in attention."""

from lorafold.architectures import z_image
from lorafold.architectures.core.name_tables import Naming, Shapes, has, links, same
from lorafold.architectures.core.traits import Traits, size

_BLOCK = z_image.BLOCK | {
    "attention.o": "attention.to_out.0",
    **same("attention.norm_q attention.norm_k adaln_modulation"),
}
_TOP = """
    input_proj llm_cond_norm llm_cond_proj t_embedding.mlp_in t_embedding.mlp_out adaln_proj
    embed_image_indicator final_layer.linear final_layer.adaln_modulation
"""
_NAMING = Naming(
    "Ideogram 4",
    links("layers.{}.", "layers.{}.", _BLOCK) + links("", "", same(_TOP)),
    traits=Traits(
        z_image.PROPORTIONS,
        (size({"layers": 34}, h=4608, a=4608, m=12288),),
        core=("input_proj", "llm_cond_proj"),
    ),
)


def recognises(shapes: Shapes) -> bool:
    return has(shapes, r"_attention_(qkv|o|to_\w+)$|_adaln_modulation$")


def naming(shapes: Shapes, is_whole: bool) -> Naming:
    return _NAMING
