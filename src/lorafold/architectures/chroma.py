"""Chroma, which has FLUX.1's blocks, and one shared network in place of their modulations."""

from lorafold.architectures import flux
from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.encoders import t5
from lorafold.architectures.core.name_tables import NameTable, embedder, mappings, same
from lorafold.architectures.core.traits import Traits

_GUIDANCE = same("in_proj out_proj") | embedder("layers.{}", "layers.{}")
_GUIDANCE |= flux.with_scales(same("norms.{}"))
NAME_TABLE = NameTable(
    title="Chroma",
    mappings=flux.BLOCKS
    + mappings("", "", flux.ENDS)
    + mappings("distilled_guidance_layer.", "distilled_guidance_layer.", _GUIDANCE),
    traits=Traits(
        proportions=flux.PROPORTIONS,
        published=(flux.PUBLISHED,),
        core=("distilled_guidance_layer.in_proj",),
        lookalikes=(flux.OVIS,),
    ),
    encoders=(t5(),),
    cautions=flux.CAUTIONS,
    spellings=flux.SPELLINGS,
    models=("Chroma", "FLUX"),
)


ARCHITECTURE = Architecture(name_table=NAME_TABLE, recognises=flux.recognises)
