"""Sorts the weights of a comparison into their blocks and their roles."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from lorafold.architectures.core.blocks import BlockOrder, block_and_role, natural
from lorafold.architectures.core.components import SECOND_DENOISERS
from lorafold.architectures.core.depths import block_names
from lorafold.architectures.core.detection import DetectedLayout
from lorafold.comparing.weights import ComparedWeight
from lorafold.storage.tensors import TensorSpec

OUTSIDE = "other"  # stands for the weights that are in no block

Groups = dict[str, list[int]]  # the places of each group's weights in the list of all


def blocks_and_roles(weights: Sequence[ComparedWeight]) -> tuple[Groups, Groups]:
    """Groups weights by block, in the order in which data passes through, and by role.

    A diffusion model's blocks are those that `--block-weights` counts, in whatever layout.
    """
    specs = {w.name: next(filter(None, w.changes)).recipe.spec for w in weights}
    names = _block_and_role_names(specs)
    order = BlockOrder(name for name, _ in names)
    blocks: Groups = defaultdict(list)
    roles: Groups = defaultdict(list)
    places = range(len(names))
    for place in sorted(places, key=lambda i: (order.position(names[i][0]), natural(names[i][0]))):
        block, module = order.of(names[place][0]), names[place][1].removesuffix(".weight")
        inner, role = block_and_role(module)  # which also reads flattened names
        blocks[str(block or inner or OUTSIDE)].append(place)
        roles[role if inner else role.removeprefix(f"{block}.")].append(place)
    if OUTSIDE in blocks:
        blocks[OUTSIDE] = blocks.pop(OUTSIDE)
    return dict(blocks), dict(roles)


def _block_and_role_names(specs: Mapping[str, TensorSpec]) -> list[tuple[str, str]]:
    """Returns, for each weight, a name that shows its block and one that shows its role."""
    detected = DetectedLayout.of(specs, "the comparison", False)
    if not detected.is_known:
        return [(name, name) for name in specs]
    by_block, names = block_names(detected), []
    for name in specs:
        path = detected.module_paths[name]
        mapping = detected.mapping_of(path)
        module = mapping.parts[0] if mapping and len(mapping.parts) == 1 else path.module
        prefix = f"{path.component}." * (path.component in SECOND_DENOISERS)
        names.append((prefix + by_block[name], module + ".bias" * path.is_bias))
    return names
