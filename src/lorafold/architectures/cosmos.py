"""Cosmos Predict 2, and Anima, which adds a network between the text encoder and the denoiser."""

from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.encoders import language_model, t5
from lorafold.architectures.core.name_tables import NameTable, Shapes, embedder, has, mappings, same
from lorafold.architectures.core.traits import ATTENTION, FEED_FORWARD, Traits, size

_ATTENTION = {
    **{f"{p}_proj": f"to_{p}" for p in "qkv"},
    **{f"{p}_norm": f"norm_{p}" for p in "qk"},
    "output_proj": "to_out.0",
}
_STEPS = ("1", "2")
_BLOCK = {
    "mlp.layer1": "ff.net.0.proj",
    "mlp.layer2": "ff.net.2",
    **embedder("adaln_modulation_self_attn", "norm1", _STEPS),
    **embedder("adaln_modulation_cross_attn", "norm2", _STEPS),
    **embedder("adaln_modulation_mlp", "norm3", _STEPS),
}
_TOP = {
    "x_embedder.proj.1": "patch_embed.proj",
    **embedder("t_embedder.1", "time_embed.t_embedder", ("linear_1", "linear_2")),
    "t_embedding_norm": "time_embed.norm",
    **embedder("final_layer.adaln_modulation", "norm_out", _STEPS),
    "final_layer.linear": "proj_out",
    "crossattn_proj.0": "crossattn_proj.0",
}
_CONDITIONER = [
    f"{attention}.{layer}"
    for attention in ("self_attn", "cross_attn")
    for layer in "q_proj k_proj v_proj o_proj q_norm k_norm".split()
]
_CONDITIONER += "mlp.0 mlp.2 norm_self_attn norm_cross_attn norm_mlp".split()
_STACK = "transformer_blocks"
NAME_TABLE = NameTable(
    title="Cosmos 2",
    mappings=mappings("blocks.{}.self_attn.", _STACK + ".{}.attn1.", _ATTENTION)
    + mappings("blocks.{}.cross_attn.", _STACK + ".{}.attn2.", _ATTENTION)
    + mappings("blocks.{}.", _STACK + ".{}.", _BLOCK)
    + mappings("", "", _TOP)
    + mappings(
        "llm_adapter.blocks.{}.", "text_conditioner.blocks.{}.", same(" ".join(_CONDITIONER))
    )
    + mappings("llm_adapter.", "text_conditioner.", same("embed in_proj out_proj norm")),
    traits=Traits(
        proportions={r"\.attn2\.to_[kv]$": "a c"} | ATTENTION | FEED_FORWARD,
        published=(
            size({_STACK: 28}, h=2048, a=2048, c=1024, m=8192),
            size({_STACK: 36}, h=5120, a=5120, c=1024, m=20480),
        ),
        core=("patch_embed.proj", "time_embed.t_embedder.linear_1", "proj_out"),
        lookalikes=(size({_STACK: 28}, h=4096),),  # Cosmos 1
    ),
    encoders=(t5(), language_model("qwen3_06b", 1024)),
    own_folders=("text_conditioner",),
)


def _recognises(shapes: Shapes) -> bool:
    own = r"_attn_output_proj$|_cross_attn_\w_proj$|_mlp_layer\d$|_adaln_modulation_|^llm_adapter_"
    return has(shapes, own + r"|_norm\d_linear_\d$|^text_conditioner_")


ARCHITECTURE = Architecture(name_table=NAME_TABLE, recognises=_recognises)
