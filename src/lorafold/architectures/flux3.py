"""FLUX.3, whose blocks are all of one kind: a stack for each mode, and then a joint one."""

from lorafold.architectures import flux
from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.encoders import language_model
from lorafold.architectures.core.name_tables import NameTable, Shapes, embedder, has, mappings
from lorafold.architectures.core.traits import ATTENTION, Traits, size

_BLOCK = flux.SINGLE_NORMS | {
    **{f"{p}_proj": f"attn.to_{p}" for p in "qkv"},
    "qkv": "attn.to_q attn.to_k attn.to_v",  # in some of ComfyUI's bases
    "attn_out": "attn.to_out.0",
    "mlp_in": "ff.linear_in",
    "mlp_out": "ff.linear_out",
}
_MODES = ("image", "image_cond")
_STACKS = {
    **{f"content_mode_blocks.{mode}": f"mode_blocks.{mode}" for mode in _MODES},
    "txt_mode_blocks": "txt_mode_blocks",
    "single_blocks": flux.SINGLE,
}
_TOP = {
    **{f"emb_in.{mode}": f"x_embedders.{mode}" for mode in _MODES},
    **embedder("time_in", "timestep_embedder"),
    **embedder("ref_time_in", "target_timestep_embedder"),
    "txt_in": "context_embedder",
    "final_layer.image.linear": "proj_out",
}
_TOP |= {
    f"{stage}_stream_modulations.{mode}.lin": f"{stage}_stream_modulations.{mode}.linear"
    for stage in ("early", "single")
    for mode in (*_MODES, "txt")
}
NAME_TABLE = NameTable(
    title="FLUX.3",
    mappings=[
        mapping for a, b in _STACKS.items() for mapping in mappings(a + ".{}.", b + ".{}.", _BLOCK)
    ]
    + mappings("", "", _TOP)
    + mappings("", "", {"final_layer.image.adaLN_modulation.1": "norm_out.linear"}, swapped=True),
    traits=Traits(
        proportions=ATTENTION | {r"\.linear_in$": "2m h", r"\.linear_out$": "h m"},
        published=(size({flux.SINGLE: 28}, h=3072, a=3072, m=9216),),
        core=("single_stream_modulations.txt.linear",),
    ),
    encoders=(language_model("qwen3vl_4b", 2560),),
    spellings=flux.SPELLINGS,
    cautions={
        (dialect, "_qkv$"): (
            "ComfyUI applies FLUX.3's fused qkv only to a base that fuses it too; converting to "
            "diffusers and back cuts it into q_proj, k_proj and v_proj, which fit either base"
        )
        for dialect in ("comfy", "kohya")
    },
)


def _recognises(shapes: Shapes) -> bool:
    return has(shapes, r"mode_blocks_|^single_blocks_|_ff_linear_(in|out)$")


ARCHITECTURE = Architecture(name_table=NAME_TABLE, recognises=_recognises)
