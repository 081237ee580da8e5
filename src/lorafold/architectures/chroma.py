"""Maps Chroma, which has FLUX.1's blocks, and one shared network in place of their modulations."""

from lorafold.architectures import flux
from lorafold.architectures.core.encoders import t5
from lorafold.architectures.core.name_tables import Naming, Shapes, embedder, links, same
from lorafold.architectures.core.traits import Traits

_GUIDANCE = same("in_proj out_proj norms.{}") | embedder("layers.{}", "layers.{}")
_NAMING = Naming(
    "Chroma",
    flux.BLOCKS
    + links("", "", flux.ENDS)
    + links("distilled_guidance_layer.", "distilled_guidance_layer.", _GUIDANCE),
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


def naming(shapes: Shapes, is_whole: bool) -> Naming:
    return _NAMING
