"""Finds a diffusion model's blocks in a way that is the same in every layout."""

from __future__ import annotations

from collections.abc import Sequence

from lorafold.architectures import registry
from lorafold.architectures.core.architecture import LbwList
from lorafold.architectures.core.blocks import Block
from lorafold.architectures.core.components import OTHER, is_encoder
from lorafold.architectures.core.detection import DetectedLayout


def block_names(detected: DetectedLayout) -> dict[str, str]:
    """Returns, for each weight, a name whose first number is that of its block.

    The weights of the VAE, and of other components that are never adapted, get no block.
    """
    names = {}
    for name, module_path in detected.module_paths.items():
        name_table, module = detected.name_table_of(module_path), module_path.module
        if mapping := detected.mapping_of(module_path):
            module = mapping.parts[0]
            if (
                name_table
                and name_table.depth_name
                and (found := name_table.from_diffusers(module))
            ):
                module = name_table.depth_name(module, found[0].original)
        if is_encoder(module_path.component):
            module = f"{module_path.component}.{module}"
        names[name] = OTHER if module_path.component == OTHER else f"{module}.weight"
    return names


def lbw_list(length: int, blocks: Sequence[Block], detected: DetectedLayout) -> LbwList | None:
    """Returns what a list of this length means in LBW's format, if some family knows it."""
    models: Sequence[str] | None = None
    if not detected.is_whole:
        models = detected.name_table.models if detected.name_table else ()
    found = (a.lbw_list(length, blocks, models) for a in registry.ARCHITECTURES if a.lbw_list)
    return next(filter(None, found), None)


def main_blocks(detected: DetectedLayout, blocks: Sequence[Block]) -> list[list[Block]]:
    """Lists the possible sequences of blocks in the family's main stacks, without any refiners.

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
