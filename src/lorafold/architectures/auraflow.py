"""AuraFlow, whose two layouts fuse nothing."""

from lorafold.architectures.core.architecture import Architecture, LayerKind
from lorafold.architectures.core.encoders import EncoderKind, TextEncoder
from lorafold.architectures.core.name_tables import NameTable, Shapes, embedder, has, mappings
from lorafold.architectures.core.traits import ATTENTION, Traits, size
from lorafold.architectures.flux import SINGLE


def _attention(stream: str) -> dict[str, str]:
    return {f"attn.{stream}{p}": f"attn.to_{p}" for p in "qkv"} | {
        f"attn.{stream}o": "attn.to_out.0"
    }


def _mlp(original: str, diffusers: str) -> dict[str, str]:
    layers = embedder(original, diffusers, ("c_fc1", "c_fc2"))
    return layers | {f"{original}.c_proj": f"{diffusers}.out_projection"}


_JOINT = "joint_transformer_blocks"
_DOUBLE = {
    **_attention("w2"),
    **{f"attn.w1{p}": f"attn.add_{p}_proj" for p in "qkv"},
    "attn.w1o": "attn.to_add_out",
    **_mlp("mlpX", "ff"),
    **_mlp("mlpC", "ff_context"),
    "modX.1": "norm1.linear",
    "modC.1": "norm1_context.linear",
}
_SINGLE = _attention("w1") | _mlp("mlp", "ff") | {"modCX.1": "norm1.linear"}
_TOP = {
    **embedder("t_embedder.mlp", "time_step_proj", ("0", "2")),
    "register_tokens": "register_tokens",
    "positional_encoding": "pos_embed.pos_embed",
    "init_x_linear": "pos_embed.proj",
    "cond_seq_linear": "context_embedder",
    "final_linear": "proj_out",
}
NAME_TABLE = NameTable(
    title="AuraFlow",
    mappings=mappings("double_layers.{}.", _JOINT + ".{}.", _DOUBLE)
    + mappings("single_layers.{}.", SINGLE + ".{}.", _SINGLE)
    + mappings("", "", _TOP)
    + mappings("", "", {"modF.1": "norm_out.linear"}, swapped=True),
    article="an",
    traits=Traits(
        proportions=ATTENTION | {r"\.ff\w*\.linear_\d$": "m h", r"\.out_projection$": "h m"},
        published=(size({_JOINT: 4, SINGLE: 32}, h=3072, a=3072, m=8192),),
        core=("time_step_proj.linear_1", "proj_out"),
    ),
    encoders=(
        TextEncoder(kind=EncoderKind.T5, folder="text_encoder", comfy="pile_t5xl", kohya=None),
    ),
)


def _recognises(shapes: Shapes) -> bool:
    return has(shapes, r"^(double_layers|single_layers|joint_transformer_blocks)_|_ff_linear_\d$")


ARCHITECTURE = Architecture(
    name_table=NAME_TABLE,
    recognises=_recognises,
    layer_kinds={LayerKind.BARE_PARAMETER: r"^(register_tokens|positional_encoding)$"},
)
