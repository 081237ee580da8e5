"""FLUX.2, which has FLUX.1's original names, but gated MLPs and a `linear1` that is never split."""

from lorafold.architectures import flux
from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.encoders import language_model
from lorafold.architectures.core.name_tables import NameTable, Shapes, embedder, has, mappings
from lorafold.architectures.core.traits import ATTENTION, Traits, size
from lorafold.architectures.flux import DOUBLE, SINGLE

_DOUBLE = flux.DOUBLE_ATTENTION | {
    "img_mlp.0": "ff.linear_in",
    "img_mlp.2": "ff.linear_out",
    "txt_mlp.0": "ff_context.linear_in",
    "txt_mlp.2": "ff_context.linear_out",
}
_SINGLE = flux.SINGLE_NORMS | {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}
_MODULATIONS = "double_stream_modulation_img double_stream_modulation_txt single_stream_modulation"
_TOP = {
    **flux.ENDS,
    **embedder("time_in", "time_guidance_embed.timestep_embedder"),
    **embedder("guidance_in", "time_guidance_embed.guidance_embedder"),
    **{f"{name}.lin": f"{name}.linear" for name in _MODULATIONS.split()},
}
_PROPORTIONS = ATTENTION | {
    r"\.linear_in$": "2m h",
    r"\.linear_out$": "h m",
    r"\.to_qkv_mlp_proj$": "9h h",
    r"\.to_out$": "h 4h",
}
NAME_TABLE = NameTable(
    title="FLUX.2",
    mappings=mappings("double_blocks.{}.", DOUBLE + ".{}.", _DOUBLE)
    + mappings("single_blocks.{}.", SINGLE + ".{}.", _SINGLE)
    + mappings("", "", _TOP)
    + flux.FINAL_MODULATION,
    traits=Traits(
        proportions=_PROPORTIONS,
        published=tuple(
            size({DOUBLE: double, SINGLE: single}, h=width, a=width, m=3 * width)
            for width, double, single in ((6144, 8, 48), (4096, 8, 24), (3072, 5, 20))
        ),
        core=("single_stream_modulation.linear",),
    ),
    encoders=(
        language_model("mistral3_24b", 5120),
        language_model("qwen3_8b", 4096),
        language_model("qwen3_4b", 2560),
    ),
    cautions=flux.CAUTIONS,
    spellings=flux.SPELLINGS,
)


def _recognises(shapes: Shapes) -> bool:
    return flux.recognises(shapes) or has(shapes, "_linear_(in|out)$|_stream_modulation")


ARCHITECTURE = Architecture(name_table=NAME_TABLE, recognises=_recognises)
