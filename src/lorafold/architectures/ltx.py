"""LTX-Video, whose blocks have nearly the same names in both layouts."""

from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.encoders import t5
from lorafold.architectures.core.name_tables import (
    NameMapping,
    NameTable,
    Shapes,
    has,
    mappings,
    same,
)
from lorafold.architectures.core.traits import ATTENTION, FEED_FORWARD, Traits, size

STACK = "transformer_blocks"
BLOCK = STACK + ".{}."


def attention(name: str) -> list[NameMapping]:
    """Returns the mappings of the attention that has this name in every block."""
    table = same("to_q to_k to_v to_out.0") | {f"{p}_norm": f"norm_{p}" for p in "qk"}
    return mappings(f"{BLOCK}{name}.", f"{BLOCK}{name}.", table)


def modulation(original: str, diffusers: str) -> list[NameMapping]:
    """Returns the mappings of a network that turns the timestep into modulations."""
    layers = same("emb.timestep_embedder.linear_1 emb.timestep_embedder.linear_2 linear")
    return mappings(f"{original}.", f"{diffusers}.", layers)


def stream(mode: str) -> list[NameMapping]:
    """Returns the mappings of the layers for video, or of their twins under the prefix `mode`."""
    top = same("caption_projection.linear_1 caption_projection.linear_2 scale_shift_table proj_out")
    return (
        attention(f"{mode}attn1")
        + attention(f"{mode}attn2")
        + mappings(BLOCK + mode, BLOCK + mode, same("ff.net.0.proj ff.net.2 scale_shift_table"))
        + mappings(mode, mode, top | {"patchify_proj": "proj_in"})
        + modulation(f"{mode}adaln_single", f"{mode}time_embed")
    )


NAME_TABLE = NameTable(
    title="LTX-Video",
    mappings=stream(""),
    article="an",
    traits=Traits(
        proportions=ATTENTION | FEED_FORWARD,
        published=(
            size({STACK: 28}, h=2048, a=2048, m=8192),
            size({STACK: 48}, h=4096, a=4096, m=16384),
        ),
        core=("proj_in", "time_embed.linear", "proj_out"),
    ),
    encoders=(t5(),),
)


def recognises(shapes: Shapes) -> bool:
    """Says whether the modules include LTX's input projection, in either layout."""
    return has(shapes, "^patchify_proj$") or has(shapes, "^proj_in$", "^time_embed_linear$")


ARCHITECTURE = Architecture(name_table=NAME_TABLE, recognises=recognises)
