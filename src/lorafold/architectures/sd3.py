"""Stable Diffusion 3 and 3.5, whose original layout is Stability's."""

import re

from lorafold.architectures.core.architecture import Architecture, LayerKind
from lorafold.architectures.core.encoders import CLIP_G, CLIP_L, t5
from lorafold.architectures.core.name_tables import NameTable, Shapes, has, mappings, usual_width
from lorafold.architectures.core.traits import ATTENTION, FEED_FORWARD, Traits, size

_BLOCK = {
    "x_block.attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "x_block.attn2.qkv": "attn2.to_q attn2.to_k attn2.to_v",
    "context_block.attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "x_block.attn.proj": "attn.to_out.0",
    "x_block.attn2.proj": "attn2.to_out.0",
    "context_block.attn.proj": "attn.to_add_out",
    "x_block.mlp.fc1": "ff.net.0.proj",
    "x_block.mlp.fc2": "ff.net.2",
    "context_block.mlp.fc1": "ff_context.net.0.proj",
    "context_block.mlp.fc2": "ff_context.net.2",
    "x_block.adaLN_modulation.1": "norm1.linear",
    "context_block.adaLN_modulation.1": "norm1_context.linear",
    **{f"x_block.attn.ln_{p}": f"attn.norm_{p}" for p in "qk"},
    **{f"x_block.attn2.ln_{p}": f"attn2.norm_{p}" for p in "qk"},
    **{f"context_block.attn.ln_{p}": f"attn.norm_added_{p}" for p in "qk"},
}
_TOP = {
    "x_embedder.proj": "pos_embed.proj",
    "pos_embed": "pos_embed.pos_embed",
    "context_embedder": "context_embedder",
    "t_embedder.mlp.0": "time_text_embed.timestep_embedder.linear_1",
    "t_embedder.mlp.2": "time_text_embed.timestep_embedder.linear_2",
    "y_embedder.mlp.0": "time_text_embed.text_embedder.linear_1",
    "y_embedder.mlp.2": "time_text_embed.text_embedder.linear_2",
    "final_layer.linear": "proj_out",
}
_TRAITS = Traits(
    proportions=ATTENTION | FEED_FORWARD,
    published=tuple(
        size({"transformer_blocks": n}, h=64 * n, a=64 * n, m=256 * n) for n in (24, 38)
    ),
    core=("pos_embed.proj", "context_embedder", "proj_out"),
)
_CONTEXT_MODULATION = re.compile(r"_(\d+)_(norm1_context_linear|context_block_adaLN_modulation_1)$")


def _recognises(shapes: Shapes) -> bool:
    return has(shapes, "^joint_blocks_") or has(shapes, "^pos_embed_proj$", "_attn_add_k_proj$")


def _name_table(shapes: Shapes, is_whole: bool) -> NameTable:
    """Returns the table, with the last block's context modulation if the shapes show it.

    That one has only a shift and a scale, which diffusers keeps the other way round.
    """
    swapped, width = {"final_layer.adaLN_modulation.1": "norm_out.linear"}, usual_width(shapes)
    for name, shape in shapes.items():
        if (found := _CONTEXT_MODULATION.search(name)) and shape[0] == 2 * (*shape, width)[1]:
            ours = f"joint_blocks.{found[1]}.context_block.adaLN_modulation.1"
            swapped[ours] = f"transformer_blocks.{found[1]}.norm1_context.linear"
    return NameTable(
        title="SD3",
        mappings=mappings("", "", swapped, swapped=True)
        + mappings("joint_blocks.{}.", "transformer_blocks.{}.", _BLOCK)
        + mappings("", "", _TOP),
        article="an",
        traits=_TRAITS,
        first_clip_has_projection=True,
        encoders=(CLIP_L, CLIP_G, t5("text_encoder_3", "lora_te3_")),
    )


ARCHITECTURE = Architecture(
    name_table=_name_table,
    recognises=_recognises,
    layer_kinds={LayerKind.BARE_PARAMETER: r"pos_embed$"},
)
