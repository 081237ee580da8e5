"""A diffusion model's blocks, the same in every layout, and kohya's lists of their weights."""

from __future__ import annotations

import re
from collections.abc import Sequence

from lorafold.architectures.core.blocks import Block
from lorafold.architectures.core.components import OTHER, is_encoder
from lorafold.architectures.core.detection import DetectedLayout

_DOWN, _MIDDLE, _UP = "input_blocks", Block("middle_block", 0), "output_blocks"
# By length: the model, how many input blocks it has, and the input and output blocks in the list.
_LBW = {
    12: ("SDXL", 9, (4, 5, 7, 8), range(6)),
    17: ("SD1.5", 12, (1, 2, 4, 5, 7, 8), range(3, 12)),
    20: ("SDXL", 9, range(9), range(9)),
    26: ("SD1.5", 12, range(12), range(12)),
}


def block_names(detected: DetectedLayout) -> dict[str, str]:
    """A name for each weight whose first number is its block's. None of the VAE has a block."""
    names = {}
    for name, module_path in detected.module_paths.items():
        name_table, module = detected.name_table_of(module_path), module_path.module
        if mapping := detected.mapping_of(module_path):
            module = mapping.parts[0]
            found = (
                name_table.from_diffusers(module)
                if name_table and name_table.component == "unet"
                else None
            )
            if found and "block" in module + found[0].original:
                module = re.sub(r"^middle_block\.\d", str(_MIDDLE), found[0].original)
        if is_encoder(module_path.component):
            module = f"{module_path.component}.{module}"
        names[name] = OTHER if module_path.component == OTHER else f"{module}.weight"
    return names


def lbw_blocks(
    length: int, blocks: Sequence[Block], detected: DetectedLayout
) -> tuple[str, list[Block] | None] | None:
    """The model that an LBW list is for and, if it is this one, the blocks after BASE."""
    if length not in _LBW or not any(b.stack in (_DOWN, _MIDDLE.stack, _UP) for b in blocks):
        return None
    model, count, down, up = _LBW[length]
    if detected.is_whole:
        inputs = sum(block.stack == _DOWN for block in blocks)
        is_other = inputs != count and inputs in {entry[1] for entry in _LBW.values()}
    else:  # an adapter need not have every block, but its shapes may show the model
        models = detected.name_table.models if detected.name_table else ()
        is_other = bool(models) and all((m == "SDXL") != (model == "SDXL") for m in models)
    if is_other:
        return model, None
    return model, [*(Block(_DOWN, n) for n in down), _MIDDLE, *(Block(_UP, n) for n in up)]


def main_blocks(detected: DetectedLayout, blocks: Sequence[Block]) -> list[list[Block]]:
    """Lists what the blocks of the family's main stacks may be, which leaves out any refiners.

    For a base they are among its own `blocks`. For an adapter they are those of each published
    model that it could be for, so that a block keeps its place whichever others are adapted.
    """
    found = []
    for evidence in detected.verdict.likely if detected.is_known else ():
        for size in evidence.published or evidence.name_table.traits.published:
            if detected.is_whole:
                found.append([b for stack in size.blocks for b in blocks if b.stack == stack])
            elif evidence.is_within(size):
                found.append(
                    [Block(s, n) for s, count in size.blocks.items() for n in range(count)]
                )
    return [own for index, own in enumerate(found) if own and own not in found[:index]]
