"""FLUX.1, whose original layout is that of Black Forest Labs."""

from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.encoders import CLIP_L, t5
from lorafold.architectures.core.name_tables import NameTable, Shapes, embedder, has, mappings
from lorafold.architectures.core.traits import ATTENTION, FEED_FORWARD, Traits, size

DOUBLE, SINGLE = "transformer_blocks", "single_transformer_blocks"


def with_scales(norms: dict[str, str]) -> dict[str, str]:
    """Returns a table of norms that also knows each by the name of its parameter, `NAME.scale`.

    An adapter for ComfyUI has that name wherever ComfyUI's own norm has no `.weight`.
    """
    return norms | {f"{original}.scale": diffusers for original, diffusers in norms.items()}


# FLUX.1's relatives reuse these parts of its table.
DOUBLE_ATTENTION = {
    "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
} | with_scales(
    {
        "img_attn.norm.query_norm": "attn.norm_q",
        "img_attn.norm.key_norm": "attn.norm_k",
        "txt_attn.norm.query_norm": "attn.norm_added_q",
        "txt_attn.norm.key_norm": "attn.norm_added_k",
    }
)
SINGLE_NORMS = with_scales({"norm.query_norm": "attn.norm_q", "norm.key_norm": "attn.norm_k"})
SPELLINGS = {("kohya", r"\.scale$"): ""}
_NORMS = r"_((q|k|query|key)_norm|norms_\d+)(_scale)?$"
CAUTIONS = {
    ("kohya", _NORMS): (
        "ComfyUI's releases of 2025 skip this family's RMS norms under kohya's names, though "
        "today's takes them"
    ),
    ("comfy", _NORMS): (
        "today's ComfyUI finds this family's RMS norms as NAME.diff, and its releases of 2025 as "
        "NAME.scale.diff; the first is written, unless the input has the second"
    ),
}
_DOUBLE = DOUBLE_ATTENTION | {
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
}
_SINGLE = SINGLE_NORMS | {
    "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp*4",
    "linear1_qkv": "attn.to_q attn.to_k attn.to_v",  # no weight, but the rows that XLabs adapts
    "linear2": "proj_out",
}
BLOCKS = mappings("double_blocks.{}.", DOUBLE + ".{}.", _DOUBLE)
BLOCKS += mappings("single_blocks.{}.", SINGLE + ".{}.", _SINGLE)
_MODULATIONS = {"img_mod.lin": "norm1.linear", "txt_mod.lin": "norm1_context.linear"}
MODULATIONS = mappings("double_blocks.{}.", DOUBLE + ".{}.", _MODULATIONS)
MODULATIONS += mappings("single_blocks.{}.", SINGLE + ".{}.", {"modulation.lin": "norm.linear"})
ENDS = {"img_in": "x_embedder", "txt_in": "context_embedder", "final_layer.linear": "proj_out"}
FINAL_MODULATION = mappings(
    "", "", {"final_layer.adaLN_modulation.1": "norm_out.linear"}, swapped=True
)
EMBEDDERS = {
    **embedder("time_in", "time_text_embed.timestep_embedder"),
    **embedder("vector_in", "time_text_embed.text_embedder"),
    **embedder("guidance_in", "time_text_embed.guidance_embedder"),
}
PROPORTIONS = {
    r"^single.*\.to_[qkv]$": "h h",
    r"\.proj_mlp$": "4h h",
    r"\d\.proj_out$": "h 5h",
    r"\.norm1(_context)?\.linear$": "6h h",
    r"\.norm\.linear$": "3h h",
    **ATTENTION,
    **FEED_FORWARD,
}
PUBLISHED = size({DOUBLE: 19, SINGLE: 38}, h=3072, a=3072, m=12288)
OVIS = size({DOUBLE: 6, SINGLE: 27}, h=3072)  # its gated MLP makes `linear1` taller

NAME_TABLE = NameTable(
    title="FLUX",
    mappings=BLOCKS + MODULATIONS + mappings("", "", ENDS | EMBEDDERS) + FINAL_MODULATION,
    traits=Traits(
        proportions=PROPORTIONS,
        published=(PUBLISHED,),
        core=("x_embedder", "time_text_embed.text_embedder.linear_1", "proj_out"),
        lookalikes=(OVIS,),
    ),
    encoders=(CLIP_L, t5("text_encoder_2", "lora_te3_")),
    cautions=CAUTIONS,
    spellings=SPELLINGS,
)


def recognises(shapes: Shapes) -> bool:
    """Says whether any module is in a double or a single block, as in FLUX.1 and its relatives."""
    return has(shapes, r"^(double|single|single_transformer)_blocks_")


ARCHITECTURE = Architecture(name_table=NAME_TABLE, recognises=recognises)
