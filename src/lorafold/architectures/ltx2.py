"""LTX-2, which adds a stream for audio to LTX-Video, and attention between the two streams."""

from lorafold.architectures import ltx
from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.encoders import EncoderKind, TextEncoder
from lorafold.architectures.core.name_tables import NameTable, Shapes, has, mappings, same
from lorafold.architectures.core.traits import ATTENTION, FEED_FORWARD, Traits, size
from lorafold.architectures.ltx import BLOCK, STACK

_CROSSING = ("audio_to_video_attn", "video_to_audio_attn")
_MODULATIONS = {
    "av_ca_video_scale_shift_adaln_single": "av_cross_attn_video_scale_shift",
    "av_ca_audio_scale_shift_adaln_single": "av_cross_attn_audio_scale_shift",
    "av_ca_a2v_gate_adaln_single": "av_cross_attn_video_a2v_gate",
    "av_ca_v2a_gate_adaln_single": "av_cross_attn_audio_v2a_gate",
    "prompt_adaln_single": "prompt_adaln",
    "audio_prompt_adaln_single": "audio_prompt_adaln",
}
_BLOCK = {
    "scale_shift_table_a2v_ca_video": "video_a2v_cross_attn_scale_shift_table",
    "scale_shift_table_a2v_ca_audio": "audio_a2v_cross_attn_scale_shift_table",
    **same("prompt_scale_shift_table audio_prompt_scale_shift_table"),
    **{
        f"{name}.to_gate_logits": f"{name}.to_gate_logits"
        for name in ("attn1", "attn2", "audio_attn1", "audio_attn2", *_CROSSING)
    },
}
NAME_TABLE = NameTable(
    title="LTX-2",
    mappings=ltx.stream("")
    + ltx.stream("audio_")
    + [mapping for name in _CROSSING for mapping in ltx.attention(name)]
    + [mapping for names in _MODULATIONS.items() for mapping in ltx.modulation(*names)]
    + mappings(BLOCK, BLOCK, _BLOCK),
    article="an",
    traits=Traits(
        proportions={"audio": "* *"} | ATTENTION | FEED_FORWARD,
        published=(size({STACK: 48}, h=4096, a=4096, m=16384),),
        core=("proj_in", "audio_proj_in", "time_embed.linear", "proj_out"),
    ),
    # ComfyUI keeps a projection beside this encoder, and so does not take `lora_te_` for it.
    encoders=(
        TextEncoder(
            kind=EncoderKind.OTHER,
            folder="text_encoder",
            comfy="gemma3_12b",
            kohya=None,
            width=3840,
        ),
    ),
)


def _recognises(shapes: Shapes) -> bool:
    return ltx.recognises(shapes) or has(shapes, "_audio_|^audio_(patchify|adaln|time)|^av_")


ARCHITECTURE = Architecture(name_table=NAME_TABLE, recognises=_recognises)
