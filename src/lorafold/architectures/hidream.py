"""HiDream, which has one layout. Its table only restores the dots of flattened names."""

from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.encoders import CLIP_G, CLIP_L, EncoderKind, TextEncoder, t5
from lorafold.architectures.core.name_tables import NameTable, Shapes, has, unchanged
from lorafold.architectures.core.traits import Traits, size

_STACKS = {"double_stream_blocks": 16, "single_stream_blocks": 32}
_ATTENTION = "to_q to_k to_v to_out q_rms_norm k_rms_norm".split()
_MLPS = ("ff_i", "ff_i.shared_experts", "ff_i.experts.{}", "ff_t")
_BLOCK = [f"attn1.{layer}{stream}" for layer in _ATTENTION for stream in ("", "_t")]
_BLOCK += [f"{mlp}.w{n}" for mlp in _MLPS for n in "123"] + ["ff_i.gate", "adaLN_modulation.1"]
_TOP = """
    x_embedder.proj caption_projection.{}.linear final_layer.linear final_layer.adaLN_modulation.1
    t_embedder.timestep_embedder.linear_1 t_embedder.timestep_embedder.linear_2
    p_embedder.pooled_embedder.linear_1 p_embedder.pooled_embedder.linear_2
"""
_NAMES = [f"{stack}.{{}}.block.{layer}" for stack in _STACKS for layer in _BLOCK] + _TOP.split()
NAME_TABLE = NameTable(
    title="HiDream",
    mappings=list(map(unchanged, _NAMES)),
    traits=Traits(
        proportions={r"\.attn1\.to_": "h h"},
        published=(size(_STACKS, h=2560),),
        core=("x_embedder.proj",),
    ),
    encoders=(
        CLIP_L,
        CLIP_G,
        t5("text_encoder_3", "lora_te3_"),
        TextEncoder(
            kind=EncoderKind.OTHER, folder="text_encoder_4", comfy="llama", kohya=None, width=4096
        ),
    ),
)


def _recognises(shapes: Shapes) -> bool:
    return has(shapes, r"^(double|single)_stream_blocks_")


ARCHITECTURE = Architecture(name_table=NAME_TABLE, recognises=_recognises)
