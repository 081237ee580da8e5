"""Lumina Image 2.0, whose fused attention has fewer rows for K and V than for Q."""

import math
import re
from functools import cache

from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.encoders import language_model
from lorafold.architectures.core.name_tables import (
    ORIGINAL,
    NameTable,
    Shapes,
    embedder,
    has,
    mappings,
    same,
    unpaired,
)
from lorafold.architectures.core.traits import ATTENTION, Traits, size

_BLOCK = {
    "attention.out": "attn.to_out.0",
    **{f"attention.{p}_norm": f"attn.norm_{p}" for p in "qk"},
    **{f"feed_forward.w{n}": f"feed_forward.linear_{n}" for n in "123"},
    "attention_norm2": "norm2",
    **same("ffn_norm1 ffn_norm2"),
}
_MODULATED = {"adaLN_modulation.1": "norm1.linear", "attention_norm1": "norm1.norm"}
_STACKS = {
    "layers.{}.": _MODULATED,
    "noise_refiner.{}.": _MODULATED,
    "context_refiner.{}.": {"attention_norm1": "norm1"},
}
_TOP = {
    "x_embedder": "x_embedder",
    **{f"cap_embedder.{n}": f"time_caption_embed.caption_embedder.{n}" for n in "01"},
    **embedder("t_embedder.mlp", "time_caption_embed.timestep_embedder", ("0", "2")),
    **embedder("final_layer", "norm_out", ("adaLN_modulation.1", "linear")),
}
_TRAITS = Traits(
    proportions={r"\.to_[kv]$": "k h", r"ward\.linear_[13]$": "m h", r"ward\.linear_2$": "h m"}
    | ATTENTION,
    published=(size({"layers": 26}, h=2304, a=2304, k=768, m=9216),),
    core=("x_embedder", "time_caption_embed.caption_embedder.1", "norm_out.linear_2"),
)
_KEYS = re.compile(r"_\d+_(?:attention_(qkv)|attn_to_[kv])$")


def _recognises(shapes: Shapes) -> bool:
    return has(shapes, r"^(layers|\w+_refiner)_\d+_(attention_(qkv|out)|attn_to_\w+)$")


def _name_table(shapes: Shapes, is_whole: bool) -> NameTable:
    """Returns the table whose fused attention has the proportions that the shapes show.

    Q has as many rows as the model is wide, and K and V share the rest.
    """
    for name, shape in shapes.items():
        if len(shape) == 2 and (found := _KEYS.search(name)):
            rows, width = shape
            if 0 < (keys := (rows - width) // 2 if found[1] else rows) <= width:
                unit = math.gcd(width, keys)
                return _table_for(width // unit, keys // unit)
    return _table_for(3, 1)


@cache
def _table_for(queries: int, keys: int) -> NameTable:
    fused = {"attention.qkv": f"attn.to_q*{queries} attn.to_k*{keys} attn.to_v*{keys}"}
    table = [
        mapping for at, own in _STACKS.items() for mapping in mappings(at, at, fused | _BLOCK | own)
    ]
    return NameTable(
        title="Lumina 2",
        mappings=table + mappings("", "", _TOP) + unpaired(ORIGINAL, ["norm_final"]),
        traits=_TRAITS,
        encoders=(language_model("gemma2_2b", 2304), language_model("gemma3_4b", 2560)),
    )


ARCHITECTURE = Architecture(name_table=_name_table, recognises=_recognises)
