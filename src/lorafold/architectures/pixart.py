"""PixArt-Alpha and PixArt-Sigma: their names in both layouts, and their width table."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from lorafold.architectures.core.architecture import Architecture, LayerKind
from lorafold.architectures.core.encoders import t5
from lorafold.architectures.core.name_tables import (
    ORIGINAL,
    NameTable,
    Shapes,
    has,
    mappings,
    unpaired,
)
from lorafold.architectures.core.traits import ATTENTION, FEED_FORWARD, Traits, size
from lorafold.architectures.core.widths import (
    IllegalSizeError,
    KeptIndices,
    WidthRequest,
    Widths,
    WidthTable,
)

_BLOCK = {
    "attn.qkv": "attn1.to_q attn1.to_k attn1.to_v",
    "attn.proj": "attn1.to_out.0",
    "cross_attn.q_linear": "attn2.to_q",
    "cross_attn.kv_linear": "attn2.to_k attn2.to_v",
    "cross_attn.proj": "attn2.to_out.0",
    "mlp.fc1": "ff.net.0.proj",
    "mlp.fc2": "ff.net.2",
    "scale_shift_table": "scale_shift_table",
}
_TOP = {
    "x_embedder.proj": "pos_embed.proj",
    "t_block.1": "adaln_single.linear",
    "y_embedder.y_proj.fc1": "caption_projection.linear_1",
    "y_embedder.y_proj.fc2": "caption_projection.linear_2",
    "final_layer.linear": "proj_out",
    "final_layer.scale_shift_table": "scale_shift_table",
}
_TOP |= {
    f"{ours}_embedder.mlp.{step}": f"adaln_single.emb.{theirs}_embedder.linear_{number}"
    for ours, theirs in {"t": "timestep", "csize": "resolution", "ar": "aspect_ratio"}.items()
    for step, number in {0: 1, 2: 2}.items()
}
NAME_TABLE = NameTable(
    title="PixArt",
    mappings=mappings("blocks.{}.", "transformer_blocks.{}.", _BLOCK)
    + mappings("", "", _TOP)
    + unpaired(ORIGINAL, ["y_embedder.y_embedding", "pos_embed"]),
    traits=Traits(
        proportions=ATTENTION | FEED_FORWARD,
        published=(size({"transformer_blocks": 28}, h=1152, a=1152, m=4608),),
        core=("adaln_single.linear", "pos_embed.proj", "proj_out"),
    ),
    encoders=(t5(),),
    kernels={"^pos_embed.proj$": (2, 2)},
)


def _recognises(shapes: Shapes) -> bool:
    return has(shapes, "_cross_attn_(q|kv)_linear$") or has(
        shapes, "^adaln_single_linear$", "^pos_embed_proj$"
    )


_EXPANSION = 4
_GATED = ("geglu", "swiglu")


class PixArtWidths(WidthTable):
    """PixArt's width table.

    Its norms have no gain to take the factor `c`, so the layers that read them take it, and the
    shifts that those layers also see are divided by it. Cross-attention reads the stream without a
    norm. The role `T` is an embedder's inner size, `S` a size condition's, and `C` the caption's.
    """

    WEIGHTS_NAME = "diffusion_pytorch_model.safetensors"
    TENSORS: ClassVar = {
        "pos_embed.proj": "R - - -",
        "adaln_single.emb.timestep_embedder.linear_1": "T -",
        "adaln_single.emb.timestep_embedder.linear_2": "R T",
        "adaln_single.emb.{resolution,aspect_ratio}_embedder.linear_1": "S -",
        "adaln_single.emb.{resolution,aspect_ratio}_embedder.linear_2": "S S",
        # Shift, scale and gate, for attention and then for the MLP.
        "adaln_single.linear": "R/c+R+R+R/c+R+R R",
        "transformer_blocks.#.scale_shift_table": "1/c+1+1+1/c+1+1 R",
        "caption_projection.linear_1": "T -",
        "caption_projection.linear_2": "C T",
        "transformer_blocks.#.norm{1,2}.weight": "R",
        "transformer_blocks.#.norm{1,2}.bias": "R/c",
        "transformer_blocks.#.attn1.to_q": "Q*q R*c",
        "transformer_blocks.#.attn1.to_k": "Q R*c",
        "transformer_blocks.#.attn1.to_v": "H R*c",
        "transformer_blocks.#.attn2.to_q": "Q*q R",
        "transformer_blocks.#.attn2.to_k": "Q C",
        "transformer_blocks.#.attn2.to_v": "H C",
        "transformer_blocks.#.attn{1,2}.to_out.0": "R H",
        "transformer_blocks.#.ff.net.0.proj": "M R*c",
        "transformer_blocks.#.ff.net.2": "R M",
        "scale_shift_table": "1/c+1 R",
        "proj_out": "- R*c",
    }
    REQUIRED = ("pos_embed.proj.weight", "adaln_single.linear.weight", "proj_out.weight")
    OBSOLETE = ("caption_projection.y_embedding", "pos_embed.pos_embed")
    KEYS: ClassVar = {"heads": "num_attention_heads", "head_dim": "attention_head_dim"}
    LAYERS = "num_layers"
    EPSILON = ("norm_eps", 1e-6)

    def __init__(self, config: Mapping[str, Any], label: str) -> None:
        super().__init__(config, label)
        self.name = "pixart"
        conditions = config.get("use_additional_conditions")
        self.has_thirds = (
            config.get("sample_size", 128) == 128 if conditions is None else conditions
        )
        self.has_projection = config.get("caption_channels") is not None
        if config.get("activation_fn") in _GATED:
            self.tensors["transformer_blocks.#.ff.net.0.proj"] = "M+M R*c"

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        name = config.get("_class_name")
        is_older = name == "Transformer2DModel" and config.get("norm_type") == "ada_norm_single"
        return is_older or name == "PixArtTransformer2DModel"

    def read_widths(self) -> Widths:
        heads, head_dim = self.count("num_attention_heads"), self.count("attention_head_dim")
        return Widths(
            hidden=heads * head_dim,
            mlp=_EXPANSION * heads * head_dim,
            heads=heads,
            kv_heads=heads,
            head_dim=head_dim,
        )

    def narrowed(self, request: WidthRequest) -> Widths:
        new = super().narrowed(request)
        if new.hidden % 4:
            raise IllegalSizeError("the position embedding needs a width that 4 divides")
        if self.has_thirds and new.hidden % 3:
            raise IllegalSizeError("the size conditions need a width that 3 divides")
        if request.mlp not in (None, _EXPANSION * new.hidden):
            raise IllegalSizeError(f"the MLP is always {_EXPANSION} times --hidden")
        return replace(new, mlp=_EXPANSION * new.hidden)

    def slices(self, new: Widths) -> dict[str, KeptIndices]:
        old, kept = self.widths.hidden, new.hidden
        # The position table is rebuilt from the width, as four quarters of falling frequencies.
        quarter = [round(i * old / kept) for i in range(kept // 4)]
        stream = [start + i for start in range(0, old, old // 4) for i in quarter]
        third = stream[: kept // 3]
        if self.has_thirds:  # one embedder fills two of them, so they must keep the same channels
            stream = [start + i for start in range(0, old, old // 3) for i in third]
        caption = self.count("cross_attention_dim", old)
        return super().slices(new) | {
            "R": KeptIndices(old, stream),
            "S": KeptIndices(old // 3, third),
            "T": KeptIndices(old, range(kept)),
            "C": KeptIndices(caption, range(kept if self.has_projection else caption)),
        }

    def settings(self, new: Widths) -> dict[str, object]:
        caption = {"cross_attention_dim": new.hidden} if self.has_projection else {}
        return super().settings(new) | caption


ARCHITECTURE = Architecture(
    name_table=NAME_TABLE,
    recognises=_recognises,
    layer_kinds={LayerKind.BARE_PARAMETER: r"scale_shift_table\w*$|y_embedder[._]y_embedding$"},
    widths=PixArtWidths,
)
