"""Mamba and Mamba-2, whose state space layers some hybrid models have too."""

from __future__ import annotations

from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.gguf_mappings import GgufMapping
from lorafold.architectures.core.gguf_sources import (
    TOP,
    GgufSource,
    SourceTable,
    ValueChange,
    bare,
    convolution,
    flattened,
    renamed,
)


def mamba2_mixer(module: str) -> SourceTable:
    """Returns the table of a Mamba-2 layer, whose vectors llama.cpp stores as matrices."""
    return {
        "ssm_in": GgufSource(f"{module}.in_proj"),
        "ssm_conv1d": convolution(f"{module}.conv1d"),
        "ssm_dt.bias": bare(f"{module}.dt_bias"),
        "ssm_a": GgufSource(
            f"{module}.A_log", is_bare=True, values=ValueChange.NEGATED_EXP, reshape=flattened
        ),
        "ssm_d": GgufSource(f"{module}.D", is_bare=True, reshape=flattened),
        "ssm_norm": GgufSource(f"{module}.norm", reshape=flattened),
        "ssm_out": GgufSource(f"{module}.out_proj"),
    }


_TOP = TOP | renamed({"token_embd": "backbone.embeddings", "output_norm": "backbone.norm_f"})
_NORM = renamed({"attn_norm": "norm"})
_MAMBA = renamed({f"ssm_{layer}": f"mixer.{layer}_proj" for layer in ("in", "x", "dt", "out")}) | {
    "ssm_conv1d": convolution("mixer.conv1d"),
    "ssm_a": GgufSource(
        "mixer.A_log", is_bare=True, values=ValueChange.NEGATED_EXP, takes_adapter=False
    ),
    "ssm_d": bare("mixer.D"),
}

ARCHITECTURE = Architecture(
    gguf=(
        GgufMapping(
            "mamba", ("mamba", "falcon_mamba"), _NORM | _MAMBA, top=_TOP, blocks="backbone.layers"
        ),
        GgufMapping(
            "mamba2", ("mamba2",), _NORM | mamba2_mixer("mixer"), top=_TOP, blocks="backbone.layers"
        ),
    )
)
