"""The UNet of SD1.5, SD2 and SDXL.

The original layout (LDM) numbers the blocks in one sequence, and diffusers numbers them by level,
so the table depends on how many blocks a level has.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cache

from lorafold.architectures.core.architecture import Architecture, LbwList
from lorafold.architectures.core.blocks import Block
from lorafold.architectures.core.encoders import CLIP_G, CLIP_L, LONE_CLIP_H, LONE_CLIP_L
from lorafold.architectures.core.name_tables import (
    DIFFUSERS,
    ORIGINAL,
    NameMapping,
    NameTable,
    Shapes,
    has,
    mappings,
    same,
    unpaired,
)
from lorafold.architectures.core.traits import Traits

_LEVELS = 4
_RESNET = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
}
_INNER = [f"attn{n}.to_{p}" for n in (1, 2) for p in ("q", "k", "v", "out.0")]
_INNER += "ff.net.0.proj ff.net.2 norm1 norm2 norm3".split()
_ATTENTION = same(
    "norm proj_in proj_out " + " ".join(f"transformer_blocks.{{}}.{n}" for n in _INNER)
)
_TOP = {
    "input_blocks.0.0": "conv_in",
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
    "time_embed.0": "time_embedding.linear_1",
    "time_embed.2": "time_embedding.linear_2",
    "label_emb.0.0": "add_embedding.linear_1",
    "label_emb.0.2": "add_embedding.linear_2",
}
_KERNELS = {r"conv(1|2|_in|_out|)$": (3, 3), "conv_shortcut$": (1, 1)}
_BY_TEXT_WIDTH = {768: "SD1.5", 1024: "SD2", 1280: "SDXL", 2048: "SDXL"}
_VAGUE_TITLES = {"SD1.5 or SD2": ("SD1.5", "SD2"), "SD UNet": ("SD1.5", "SD2", "SDXL")}
_ENCODERS = {"SD1.5": (LONE_CLIP_L,), "SD2": (LONE_CLIP_H,), "SDXL": (CLIP_L, CLIP_G)}
_TRAITS = Traits(core=("conv_in", ".*attn2.to_k", "time_embedding.linear_1", "conv_out"))
_LDM = r"^((in|out)put_blocks_\d+|middle_block)_\d_(op$|conv$|skip_|proj_|transformer_|\w+_layers)"


_DOWN, _MIDDLE, _UP = "input_blocks", Block("middle_block", 0), "output_blocks"
# LoRA Block Weight's lists, by their length: the model, how many input blocks it has, and the
# input and output blocks that the list has a number for.
_LBW = {
    12: ("SDXL", 9, (4, 5, 7, 8), range(6)),
    17: ("SD1.5", 12, (1, 2, 4, 5, 7, 8), range(3, 12)),
    20: ("SDXL", 9, range(9), range(9)),
    26: ("SD1.5", 12, range(12), range(12)),
}


def _recognises(shapes: Shapes) -> bool:
    return has(shapes, _LDM + r"|^((down|up)_blocks_\d|mid_block)_(resnets|attentions|\w+plers)_")


def _name_table(shapes: Shapes, is_whole: bool) -> NameTable:
    """Returns the table for the model and the depth that the shapes show.

    With only some of a UNet's modules, of unusual sizes, the LDM names may stay unknown.
    """
    if not _recognises(shapes):
        return _table_for("SD UNet", 2, frozenset({0}))
    title, resnets = _title(shapes), _resnets(shapes, is_whole)
    bare = {0} if title != "SDXL" else {2}  # the levels on the way up that have no attention
    if is_whole and resnets:
        bare = {
            level
            for level in range(_LEVELS)
            if not has(
                shapes, f"^(up_blocks_{level}_attentions|output_blocks_{level * (resnets + 1)}_1)_"
            )
        }
    return _table_for(title, resnets, frozenset(bare))


@cache
def _table_for(title: str, resnets: int | None, bare: frozenset[int]) -> NameTable:
    """Builds a table. `bare` holds the levels on the way up that have no attention."""
    table = list(_mappings(resnets or _LEVELS, bare))
    if not resnets:
        originals = (re.sub(r"(?<=put_blocks\.)\d+", "{}", mapping.original) for mapping in table)
        diffusers = unpaired(DIFFUSERS, (mapping.parts[0] for mapping in table))
        table = diffusers + unpaired(ORIGINAL, dict.fromkeys(originals))
    models = _VAGUE_TITLES.get(title, (title,))
    return NameTable(
        title=title,
        mappings=table,
        article="an",
        component="unet",
        names_depend_on_sizes=True,
        depth_name=_depth_name,
        traits=_TRAITS,
        encoders=tuple(encoder for model in models for encoder in _ENCODERS[model]),
        kohya_keeps_diffusers_names=title != "SDXL" or not resnets,
        kohya_takes_both_layouts=True,
        kernels=_KERNELS | ({"proj_(in|out)$": (1, 1)} if title == "SD1.5" else {}),
        models=models,
    )


def _title(shapes: Shapes) -> str:
    text = next((s[1] for name, s in shapes.items() if name.endswith("attn2_to_k") and s[1:]), 0)
    if title := _BY_TEXT_WIDTH.get(text):
        return title
    if has(shapes, "^(label_emb|add_embedding)|transformer_blocks_[1-9]"):
        return "SDXL"
    return "SD1.5 or SD2" if has(shapes, "^(down_blocks_0_att|input_blocks_1_1)") else "SD UNet"


def _resnets(shapes: Shapes, is_whole: bool) -> int | None:
    """Returns the number of ResNets in a level on the way down, if known.

    The way up has one more.
    """

    def numbers(pattern: str) -> list[int]:
        return [int(found[1]) for name in shapes if (found := re.match(pattern, name))]

    counted = "resnets" if is_whole and has(shapes, "_resnets_") else "(?:resnets|attentions)"
    down = max(numbers(rf"down_blocks_\d_{counted}_(\d)"), default=-1) + 1
    up = max(numbers(rf"up_blocks_\d_{counted}_(\d)"), default=-1)
    halvings = numbers(r"input_blocks_(\d+)_0_op")
    if not is_whole and all(shape[0] % 320 == 0 for n, shape in shapes.items() if "_blocks_" in n):
        return 2  # as in every published model of these widths
    if halvings:
        return min(halvings) - 1
    if down and (is_whole or down == up):
        return down
    return max(numbers(r"input_blocks_(\d+)"), default=2) or 2 if is_whole else None


def _mappings(resnets: int, bare: frozenset[int]) -> Iterator[NameMapping]:
    yield from mappings("", "", _TOP)
    yield from mappings("middle_block.0.", "mid_block.resnets.0.", _RESNET)
    yield from mappings("middle_block.1.", "mid_block.attentions.0.", _ATTENTION)
    yield from mappings("middle_block.2.", "mid_block.resnets.1.", _RESNET)
    for level in range(_LEVELS):
        first, down, up = level * (resnets + 1), f"down_blocks.{level}.", f"up_blocks.{level}."
        pairs = [(f"input_blocks.{first + j + 1}", down, j) for j in range(resnets)]
        pairs += [(f"output_blocks.{first + j}", up, j) for j in range(resnets + 1)]
        for ours, theirs, j in pairs:
            yield from mappings(f"{ours}.0.", f"{theirs}resnets.{j}.", _RESNET)
            yield from mappings(f"{ours}.1.", f"{theirs}attentions.{j}.", _ATTENTION)
        yield from mappings(
            "input_blocks.", down, {f"{first + resnets + 1}.0.op": "downsamplers.0.conv"}
        )
        for place in (1, 2) if level in bare else (2, 1):
            upsampler = {f"{first + resnets}.{place}.conv": "upsamplers.0.conv"}
            yield from mappings("output_blocks.", up, upsampler)


def _depth_name(diffusers: str, original: str) -> str:
    """Returns LDM's name for a module in a block, since LDM numbers the blocks in one sequence."""
    if "block" not in diffusers + original:
        return diffusers
    return re.sub(r"^middle_block\.\d", str(_MIDDLE), original)


def _lbw_list(length: int, blocks: Sequence[Block], models: Sequence[str] | None) -> LbwList | None:
    if length not in _LBW or not any(b.stack in (_DOWN, _MIDDLE.stack, _UP) for b in blocks):
        return None
    model, count, down, up = _LBW[length]
    if models is None:
        inputs = sum(block.stack == _DOWN for block in blocks)
        is_other = inputs != count and inputs in {entry[1] for entry in _LBW.values()}
    else:  # an adapter need not have every block, but its shapes may show the model
        is_other = bool(models) and all((m == "SDXL") != (model == "SDXL") for m in models)
    listed = [*(Block(_DOWN, n) for n in down), _MIDDLE, *(Block(_UP, n) for n in up)]
    return LbwList(model, None if is_other else listed)


ARCHITECTURE = Architecture(name_table=_name_table, recognises=_recognises, lbw_list=_lbw_list)
