"""Krea 2, whose two layouts differ in their names, and in the shape of a block's modulation."""

from lorafold.architectures.core.architecture import Architecture, LayerKind
from lorafold.architectures.core.encoders import language_model
from lorafold.architectures.core.name_tables import (
    DIFFUSERS,
    ORIGINAL,
    NameTable,
    Shapes,
    embedder,
    has,
    mappings,
    unpaired,
)
from lorafold.architectures.core.traits import Traits, size
from lorafold.architectures.flux import with_scales

_BLOCK = {
    **{f"attn.w{p}": f"attn.to_{p}" for p in "qkv"},
    **with_scales({f"attn.qknorm.{p}norm": f"attn.norm_{p}" for p in "qk"}),
    **{f"mlp.{p}": f"ff.{p}" for p in ("gate", "up", "down")},
    "attn.wo": "attn.to_out.0",
    "attn.gate": "attn.to_gate",
    **with_scales({"prenorm": "norm1", "postnorm": "norm2"}),
}
_STACKS = {
    "blocks": "transformer_blocks",
    "txtfusion.layerwise_blocks": "text_fusion.layerwise_blocks",
    "txtfusion.refiner_blocks": "text_fusion.refiner_blocks",
}
_TOP = {
    "first": "img_in",
    **embedder("tmlp", "time_embed", ("0", "2")),
    "tproj.1": "time_mod_proj",
    **embedder("txtmlp", "txt_in", ("1", "3")),
    "txtfusion.projector": "text_fusion.projector",
    "last.linear": "final_layer.linear",
    **with_scales({"txtmlp.0": "txt_in.norm", "last.norm": "final_layer.norm"}),
    "last.modulation.lin": "final_layer.scale_shift_table",
}
_PROPORTIONS = {
    r"^text_fusion\.": "* *",
    r"\.to_(q|gate)$": "a h",
    r"\.to_[kv]$": "k h",
    r"\.to_out\.0$": "h a",
    r"\.ff\.(gate|up)$": "m h",
    r"\.ff\.down$": "h m",
}
NAME_TABLE = NameTable(
    title="Krea 2",
    mappings=[
        mapping for a, b in _STACKS.items() for mapping in mappings(a + ".{}.", b + ".{}.", _BLOCK)
    ]
    + mappings("", "", _TOP)
    # A block's modulation is one vector in the original layout, and six rows in diffusers'.
    + unpaired(ORIGINAL, ["blocks.{}.mod.lin"])
    + unpaired(DIFFUSERS, ["transformer_blocks.{}.scale_shift_table"]),
    traits=Traits(
        proportions=_PROPORTIONS,
        published=(size({"transformer_blocks": 28}, h=6144, a=6144, k=1536, m=16384),),
        core=("time_mod_proj", "text_fusion.projector"),
    ),
    encoders=(language_model("qwen3vl_4b", 2560),),
    comfy_takes_diffusers_layers=True,
    spellings={("comfy", r"(norm|^txtmlp\.0)$"): r"\1.scale"},  # its norms have no `.weight`
    cautions={
        ("kohya", r"(norm|^txtmlp_0)(_scale)?$"): (
            "ComfyUI skips Krea 2's norms under kohya's names; for ComfyUI, use --to comfy"
        )
    },
)


def _recognises(shapes: Shapes) -> bool:
    return has(shapes, r"_attn_(w[qkvo]|to_gate)$|_ff_(gate|up|down)$|^(txtfusion|text_fusion)_")


ARCHITECTURE = Architecture(
    name_table=NAME_TABLE,
    recognises=_recognises,
    layer_kinds={
        LayerKind.BARE_PARAMETER: r"^last[._]modulation[._]lin$|^blocks[._]\d+[._]mod[._]lin$"
    },
)
