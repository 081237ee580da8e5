"""Works out which rows and columns of an fp8 weight lie under each of its scales."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from lorafold.errors import InputError
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import shape_text

Block = tuple[int, int]
_USUAL_BLOCK = (128, 128)


def block_of(
    codes: LazyTensor, scale: LazyTensor, is_stack: bool, settings: Mapping[str, Any]
) -> Block | None:
    """Returns the rows and columns under each scale, or None if the shapes leave them open.

    For a stack, these are within one of its matrices. Raises `InputError` if no block fits.
    """
    declared = list(_declared_blocks(settings))
    if not is_stack:
        size = codes.shape[0], codes.count // codes.shape[0]
        counts = scale.shape[0], scale.count // scale.shape[0]
        return _fitting(size, counts, declared) or _refuse(codes, scale)
    experts, height, width = codes.shape
    if scale.shape[0] != experts:
        _refuse(codes, scale)
    if scale.count == experts:
        return height, width
    if len(scale.shape) == 2:  # one for each output, on whichever axis those are
        fits = {(1, width): height, (height, 1): width}
        blocks = [block for block, count in fits.items() if count == scale.shape[1]]
        return blocks[0] if len(blocks) == 1 else None
    counts = scale.shape[1], scale.count // experts // scale.shape[1]
    if counts == (width, 1):
        # FBGEMM's stacks are (in, out), but it saves the scales of down_proj's outputs this way up.
        if settings.get("quant_method") == "fbgemm_fp8" and codes.name.endswith("down_proj"):
            return height, 1
        if width != height and not declared:
            return None
    if counts == (1, width):
        return height, 1
    # transformers gives the gate and `up` a scale each, also without blocks or within one.
    if counts == (2, 1) and settings.get("weight_block_size", ()) is None and not height % 2:
        return height // 2, width
    halves = [(height // 2, columns) for rows, columns in declared if height <= rows]
    declared += [block[::-1] for block in declared] + halves
    return _fitting((height, width), counts, declared) or _refuse(codes, scale)


def _declared_blocks(settings: Mapping[str, Any]) -> Iterator[Block]:
    """Yields the blocks that a config states, in transformers' words or in compressed-tensors'."""
    stated = [settings.get("weight_block_size")]
    groups = settings.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        match group:
            case {"weights": {"block_structure": [*block]}}:
                stated.append(block)
            case {"weights": {"block_structure": str(text)}}:  # as early releases wrote it
                stated.append([int(n) for n in text.split("x") if n.isdecimal()])
            case {"weights": {"group_size": int(size), "type": "float", "num_bits": 8}}:
                stated.append([1, size])
    for entry in stated:
        match entry:
            case [int(rows), int(columns)] if min(rows, columns) > 0:
                yield rows, columns


def _fitting(size: Block, counts: Block, declared: list[Block]) -> Block | None:
    """Returns a block that gives those counts: a declared one, the usual, or an even split."""
    (height, width), (down, across) = size, counts
    options = list(declared) or [_USUAL_BLOCK] * (down < height)
    if not height % down and not width % across and (not declared or down == height):
        options.append((height // down, width // across))
    for rows, columns in options:
        if rows and (-(-height // rows), -(-width // columns)) == counts:
            return min(rows, height), min(columns, width)
    return None


def _refuse(codes: LazyTensor, scale: LazyTensor) -> NoReturn:
    raise InputError(
        f"{scale.origin}: {scale.name} ({shape_text(scale.shape)}) does not tile {codes.name} "
        f"({shape_text(codes.shape)}); keep the model's config.json beside it"
    )
