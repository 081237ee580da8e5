"""PixArt-Alpha and Sigma."""

from lorafold.layouts.diffusion.encoders import t5
from lorafold.layouts.diffusion.links import Naming, Shapes, has, links
from lorafold.layouts.diffusion.traits import ATTENTION, FEED_FORWARD, Traits, size

_BLOCK = {
    "attn.qkv": "attn1.to_q attn1.to_k attn1.to_v",
    "attn.proj": "attn1.to_out.0",
    "cross_attn.q_linear": "attn2.to_q",
    "cross_attn.kv_linear": "attn2.to_k attn2.to_v",
    "cross_attn.proj": "attn2.to_out.0",
    "mlp.fc1": "ff.net.0.proj",
    "mlp.fc2": "ff.net.2",
    "scale_shift_table": "scale_shift_table",
}
_TOP = {
    "x_embedder.proj": "pos_embed.proj",
    "t_block.1": "adaln_single.linear",
    "y_embedder.y_proj.fc1": "caption_projection.linear_1",
    "y_embedder.y_proj.fc2": "caption_projection.linear_2",
    "final_layer.linear": "proj_out",
    "final_layer.scale_shift_table": "scale_shift_table",
}
_TOP |= {
    f"{ours}_embedder.mlp.{step}": f"adaln_single.emb.{theirs}_embedder.linear_{number}"
    for ours, theirs in {"t": "timestep", "csize": "resolution", "ar": "aspect_ratio"}.items()
    for step, number in {0: 1, 2: 2}.items()
}
_NAMING = Naming(
    "PixArt",
    links("blocks.{}.", "transformer_blocks.{}.", _BLOCK) + links("", "", _TOP),
    traits=Traits(
        ATTENTION | FEED_FORWARD,
        (size({"transformer_blocks": 28}, h=1152, a=1152, m=4608),),
        core=("adaln_single.linear", "pos_embed.proj", "proj_out"),
    ),
    encoders=(t5(),),
    kernels={"^pos_embed.proj$": (2, 2)},
)


def recognises(shapes: Shapes) -> bool:
    return has(shapes, "_cross_attn_(q|kv)_linear$") or has(
        shapes, "^adaln_single_linear$", "^pos_embed_proj$"
    )


def naming(shapes: Shapes, is_whole: bool) -> Naming:
    return _NAMING
