"""MiniMax H3, whose fused attention is stacked in some files and interleaved in others."""

from dataclasses import replace
from functools import cache

from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.encoders import language_model
from lorafold.architectures.core.name_tables import NameTable, Shapes, embedder, has, mappings, same
from lorafold.architectures.core.traits import ATTENTION, Traits, size

_HEAD_ROWS = 128  # in every published model
_BLOCK = {
    "attn.out_proj": "attn.to_out.0",
    **{f"attn.{p}_norm": f"attn.norm_{p}" for p in "qk"},
    "mlp.fc2": "ff.net.2",
    **same("norm1 norm2 adaln_proj.linear"),
}
_STACKS = {
    "blocks.{}.": "transformer_blocks.{}.",
    "token_refiner.blocks.{}.": "token_refiner.refiner_blocks.{}.",
}
_TOP = {
    "video_patch_proj": "proj_in",
    "audio_patch_proj": "audio_proj_in",
    "condition_proj": "context_embedder",
    **embedder("time_embedder", "time_embedder", ("proj_in", "proj_out")),
    "token_refiner.final_norm": "token_refiner.final_norm",
    "final_layer.norm": "norm_out.norm",
    "final_layer.adaln_proj.linear": "norm_out.linear",
    "final_layer.video_out": "proj_out",
    "final_layer.audio_out": "audio_proj_out",
}
_TRAITS = Traits(
    proportions=ATTENTION | {r"\.net\.0\.proj$": "2m h", r"\.net\.2$": "h m"},
    published=(size({"transformer_blocks": 50}, h=5376, a=7168, m=14336),),
    core=("proj_in", "context_embedder"),
)


def _recognises(shapes: Shapes) -> bool:
    """Says whether any name or shape is particular to MiniMax H3.

    Other models have `qkv_proj` too, but not attention wider than they are, or a gated MLP.
    """

    def first(ending: str) -> tuple[int, ...]:
        return next((s for name, s in shapes.items() if name.endswith(ending) and s[1:]), (0, 0))

    (rows, width), gated, inner = first("_qkv_proj"), first("_mlp_fc1")[0], first("_mlp_fc2")[1]
    if rows and (rows > 3 * width or gated == 2 * inner > 0):
        return True
    return has(shapes, r"_adaln_proj_linear$|_patch_proj$|^token_refiner_")


def _name_table(shapes: Shapes, is_whole: bool) -> NameTable:
    """Returns the table for the size of a head, which a norm of Q shows where there is one."""
    norms = (s[0] for name, s in shapes.items() if name.endswith(("attn_q_norm", "attn_norm_q")))
    return _table_for(next(norms, 0) or _HEAD_ROWS)


@cache
def _table_for(head_rows: int) -> NameTable:
    table = mappings("", "", _TOP)
    for original, diffusers in _STACKS.items():
        (fused,) = mappings(original, diffusers, {"attn.qkv_proj": "attn.to_q attn.to_k attn.to_v"})
        table += [replace(fused, head_rows=head_rows), *mappings(original, diffusers, _BLOCK)]
        table += mappings(original, diffusers, {"mlp.fc1": "ff.net.0.proj"}, swapped=True)
    return NameTable(
        title="MiniMax H3",
        mappings=table,
        traits=_TRAITS,
        encoders=(language_model("qwen3vl_32b", 5120),),
        has_alpha_in_header=True,
    )


ARCHITECTURE = Architecture(name_table=_name_table, recognises=_recognises)
