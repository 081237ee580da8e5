"""Qwen-Image 2.1, whose gated MLP is fused in ComfyUI's files."""

from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.encoders import language_model
from lorafold.architectures.core.name_tables import NameTable, Shapes, has, mappings, same
from lorafold.architectures.core.traits import ATTENTION, Traits, size

_BLOCK = {
    **same("attn.to_q attn.to_k attn.to_v attn.to_out.0 attn.norm_q attn.norm_k img_mlp.out"),
    "img_mlp.gate_up": "img_mlp.gate_layer img_mlp.proj",
}
_TOP = """
    img_in txt_in.in_layer txt_in.out_layer txt_in.text_norm modulation.1 norm_out.linear proj_out
    time_text_embed.timestep_embedder.linear_1 time_text_embed.timestep_embedder.linear_2
"""
NAME_TABLE = NameTable(
    title="Qwen-Image 2.1",
    mappings=mappings("transformer_blocks.{}.", "transformer_blocks.{}.", _BLOCK)
    + mappings("", "", same(_TOP)),
    traits=Traits(
        proportions=ATTENTION | {r"_mlp\.(gate_layer|proj)$": "m h", r"_mlp\.out$": "h m"},
        published=(size({"transformer_blocks": 32}, h=4096, a=4096, m=12288),),
        core=("img_in", "modulation.1", "proj_out"),
    ),
    encoders=(language_model("qwen3vl_8b", 4096),),
)


def _recognises(shapes: Shapes) -> bool:
    return has(shapes, r"_img_mlp_(gate_up|gate_layer|proj|out)$|^modulation_1$")


ARCHITECTURE = Architecture(name_table=NAME_TABLE, recognises=_recognises)
