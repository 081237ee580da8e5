"""HunyuanVideo, whose original layout has two spellings: Tencent's, and ComfyUI's.

ComfyUI's is like FLUX.1's. It is the one that is written, since ComfyUI reads it in every dialect.
"""

import re
from dataclasses import replace

from lorafold.architectures import flux
from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.encoders import EncoderKind, TextEncoder, clip
from lorafold.architectures.core.name_tables import NameTable, Shapes, embedder, has, mappings
from lorafold.architectures.core.traits import Traits, size

_REFINER = {
    "self_attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "self_attn.proj": "attn.to_out.0",
    "mlp.0": "ff.net.0.proj",
    "mlp.2": "ff.net.2",
    "adaLN_modulation.1": "norm_out.linear",
    "norm1": "norm1",
    "norm2": "norm2",
}
_TEXT = {
    "input_embedder": "proj_in",
    **embedder("t_embedder", "time_text_embed.timestep_embedder"),
    **embedder("c_embedder", "time_text_embed.text_embedder"),
}
_TOP = flux.EMBEDDERS | {"img_in.proj": "x_embedder.proj", "final_layer.linear": "proj_out"}
_COMFY = (
    flux.BLOCKS
    + flux.MODULATIONS
    + mappings(
        "txt_in.individual_token_refiner.blocks.{}.",
        "context_embedder.token_refiner.refiner_blocks.{}.",
        _REFINER,
    )
    + mappings("txt_in.", "context_embedder.", _TEXT)
    + mappings("", "", _TOP)
    + flux.FINAL_MODULATION
)
_TO_TENCENT = {
    r"_attn\.(qkv|proj)$": r"_attn_\1",
    r"_attn\.norm\.(q|k)\w+$": r"_attn_\1_norm",
    r"\.norm\.(q|k)\w+$": r".\1_norm",
    r"mlp\.0$": "mlp.fc1",
    r"mlp\.2$": "mlp.fc2",
    r"\.lin$": ".linear",
    r"c_embedder\.in_layer$": "c_embedder.linear_1",
    r"c_embedder\.out_layer$": "c_embedder.linear_2",
    r"(time_in|guidance_in|t_embedder)\.in_layer$": r"\1.mlp.0",
    r"(time_in|guidance_in|t_embedder)\.out_layer$": r"\1.mlp.2",
}


def _as_tencent(name: str) -> str:
    changed = (re.sub(old, new, name) for old, new in _TO_TENCENT.items())
    return next((other for other in changed if other != name), name)


# ComfyUI reads Tencent's spelling of the layers in blocks, but not of the embedders and norms.
_TO_COMFY = {
    r"_attn_q_norm$": "_attn.norm.query_norm",
    r"_attn_k_norm$": "_attn.norm.key_norm",
    r"\.q_norm$": ".norm.query_norm",
    r"\.k_norm$": ".norm.key_norm",
    r"(_in|_embedder)\.(mlp\.0|linear_1)$": r"\1.in_layer",
    r"(_in|_embedder)\.(mlp\.2|linear_2)$": r"\1.out_layer",
}
_TENCENT = [replace(mapping, original=_as_tencent(mapping.original)) for mapping in _COMFY]
_ONLY_TENCENT = r"_mlp_fc[12]$|_mod(ulation)?_linear$"
NAME_TABLE = NameTable(
    title="HunyuanVideo",
    mappings=_COMFY + _TENCENT,
    traits=Traits(
        proportions=flux.PROPORTIONS,
        published=(size({flux.DOUBLE: 20, flux.SINGLE: 40}, h=3072, a=3072, m=12288),),
        core=("x_embedder.proj", "time_text_embed.text_embedder.linear_1", "proj_out"),
        lookalikes=(flux.OVIS,),
    ),
    encoders=(
        TextEncoder(
            kind=EncoderKind.OTHER, folder="text_encoder", comfy="llama", kohya=None, width=4096
        ),
        clip("clip_l", 768, "text_encoder_2"),
    ),
    spellings=flux.SPELLINGS
    | {(dialect, old): new for dialect in ("comfy", "kohya") for old, new in _TO_COMFY.items()},
    cautions=flux.CAUTIONS
    | {
        ("kohya", _ONLY_TENCENT): (
            "musubi-tuner reads HunyuanVideo's fc1, fc2 and modulation layers under these names, "
            "but ComfyUI skips them; for ComfyUI, use --to comfy"
        ),
        ("kohya", r"_mlp_[02]$|_mod(ulation)?_lin$"): (
            "ComfyUI reads HunyuanVideo's MLP and modulation layers under these names, but "
            "musubi-tuner skips them"
        ),
    },
    doubt="FramePack has the same names in diffusers, and keeps them in every format",
    kernels={r"^x_embedder\.proj$": (1, 2, 2)},
)
_TENCENT_FIRST = replace(NAME_TABLE, mappings=_TENCENT + _COMFY)


def _name_table(shapes: Shapes, is_whole: bool) -> NameTable:
    """Returns the table that prefers the spelling which the modules show.

    Some names are the same in both spellings once flattened, so they follow the others.
    """
    return _TENCENT_FIRST if has(shapes, _ONLY_TENCENT) else NAME_TABLE


ARCHITECTURE = Architecture(name_table=_name_table, recognises=flux.recognises)
