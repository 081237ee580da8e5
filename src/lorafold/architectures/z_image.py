"""Z-Image, which has Lumina's stacks, but keeps most of its original names in diffusers."""

from lorafold.architectures.core.architecture import Architecture, LayerKind
from lorafold.architectures.core.encoders import language_model
from lorafold.architectures.core.name_tables import NameTable, Shapes, has, mappings, same
from lorafold.architectures.core.traits import ATTENTION, Traits, size

# Ideogram 4 reuses these two.
BLOCK = {
    "attention.qkv": "attention.to_q attention.to_k attention.to_v",
    **same("feed_forward.w1 feed_forward.w2 feed_forward.w3"),
    **same("attention_norm1 attention_norm2 ffn_norm1 ffn_norm2"),
}
PROPORTIONS = {r"\.to_[qkv]$": "h h", r"\.w[13]$": "m h", r"\.w2$": "h m"} | ATTENTION

_BLOCK = BLOCK | {
    "attention.out": "attention.to_out.0",
    **{f"attention.{p}_norm": f"attention.norm_{p}" for p in "qk"},
    "adaLN_modulation.0": "adaLN_modulation.0",
}
_STACKS = ("layers.{}.", "noise_refiner.{}.", "context_refiner.{}.")
_TOP = {
    "x_embedder": "all_x_embedder.2-1",
    "final_layer.linear": "all_final_layer.2-1.linear",
    "final_layer.adaLN_modulation.1": "all_final_layer.2-1.adaLN_modulation.1",
    **same("t_embedder.mlp.0 t_embedder.mlp.2 cap_embedder.0 cap_embedder.1"),
    **same("x_pad_token cap_pad_token"),
}
NAME_TABLE = NameTable(
    title="Z-Image",
    mappings=[mapping for stack in _STACKS for mapping in mappings(stack, stack, _BLOCK)]
    + mappings("", "", _TOP),
    traits=Traits(
        proportions=PROPORTIONS,
        published=(size({"layers": 30}, h=3840, a=3840, m=10240),),
        core=("all_x_embedder.2-1", "cap_embedder.1"),
    ),
    encoders=(language_model("qwen3_4b", 2560),),
    kohya_takes_both_layouts=True,
    comfy_takes_diffusers_layers=True,
    cautions={
        ("kohya", "_attention_to_"): (
            "musubi-tuner reads Z-Image's attention under these names, but ComfyUI skips them; "
            "for ComfyUI, use --to comfy"
        )
    },
)


def _recognises(shapes: Shapes) -> bool:
    return has(shapes, r"_attention_(qkv|out|to_\w+)$|_adaLN_modulation_0$")


ARCHITECTURE = Architecture(
    name_table=NAME_TABLE,
    recognises=_recognises,
    layer_kinds={LayerKind.BARE_PARAMETER: r"_pad_token$"},
)
