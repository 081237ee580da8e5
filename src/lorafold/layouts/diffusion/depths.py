"""A diffusion model's blocks, the same in every layout, and kohya's lists of their weights."""

from __future__ import annotations

import re
from collections.abc import Sequence

from lorafold.layouts.blocks import Block
from lorafold.layouts.diffusion.components import ENCODERS, OTHER
from lorafold.layouts.diffusion.families import Survey

_DOWN, _MIDDLE, _UP = "input_blocks", Block("middle_block", 0), "output_blocks"
# By length: the model, how many input blocks it has, and the input and output blocks in the list.
_LBW = {
    12: ("SDXL", 9, (4, 5, 7, 8), range(6)),
    17: ("SD1.5", 12, (1, 2, 4, 5, 7, 8), range(3, 12)),
    20: ("SDXL", 9, range(9), range(9)),
    26: ("SD1.5", 12, range(12), range(12)),
}


def block_names(survey: Survey) -> dict[str, str]:
    """A name for each weight whose first number is its block's. None of the VAE has a block."""
    names = {}
    for name, address in survey.addresses.items():
        naming, module = survey.naming_of(address), address.module
        link = naming.resolve(module) if naming else None
        if naming and link:
            module = link.parts[0]
            found = naming.from_diffusers(module) if naming.component == "unet" else None
            if found and "block" in module + found[0].original:
                module = re.sub(r"^middle_block\.\d", str(_MIDDLE), found[0].original)
        if address.component in ENCODERS:
            module = f"{address.component}.{module}"
        names[name] = OTHER if address.component == OTHER else f"{module}.weight"
    return names


def lbw_blocks(length: int, blocks: Sequence[Block]) -> tuple[str, list[Block] | None] | None:
    """The model that an LBW list is for and, if it is this one, the blocks after BASE."""
    inputs = sum(block.stack == _DOWN for block in blocks)
    if not inputs or length not in _LBW:
        return None
    model, count, down, up = _LBW[length]
    if inputs != count and inputs in {entry[1] for entry in _LBW.values()}:
        return model, None
    return model, [*(Block(_DOWN, n) for n in down), _MIDDLE, *(Block(_UP, n) for n in up)]
