"""Maps Chroma, which has FLUX.1's blocks, and one shared network in place of their modulations."""

from lorafold.architectures import flux
from lorafold.architectures.core.encoders import t5
from lorafold.architectures.core.name_tables import NameTable, Shapes, embedder, mappings, same
from lorafold.architectures.core.traits import Traits

_GUIDANCE = same("in_proj out_proj norms.{}") | embedder("layers.{}", "layers.{}")
_NAME_TABLE = NameTable(
    "Chroma",
    flux.BLOCKS
    + mappings("", "", flux.ENDS)
    + mappings("distilled_guidance_layer.", "distilled_guidance_layer.", _GUIDANCE),
    traits=Traits(
        flux.PROPORTIONS,
        (flux.PUBLISHED,),
        core=("distilled_guidance_layer.in_proj",),
        lookalikes=(flux.OVIS,),
    ),
    encoders=(t5(),),
    models=("Chroma", "FLUX"),
)

recognises = flux.recognises


def name_table(shapes: Shapes, is_whole: bool) -> NameTable:
    return _NAME_TABLE
