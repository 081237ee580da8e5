"""Finds the stored weights that a parameter is made of, and how they meet the layer's inputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from lorafold.architectures.core.gguf_layouts import GgufLayout
from lorafold.deferred import torch
from lorafold.models.loading.strips import StoredLayout
from lorafold.placement import as_slice


class StoredMatrix(NamedTuple):
    """A matrix in a stored weight that a layer multiplies its inputs by."""

    key: str  # of the weight
    expert: int | None  # the index on its first axis, if it is a stack of matrices
    is_transposed: bool  # the matrix is stored as (in, out)


def stored_matrices(
    layout: StoredLayout, expert: int | None, is_transposed: bool, gguf: GgufLayout | None
) -> dict[StoredMatrix, torch.Tensor | None]:
    """Returns the stored matrices behind a parameter, or behind one expert in it.

    `is_transposed` says that the parameter is (in, out). Each matrix comes with the layer's input
    for each of its own, or with None if they have the same order.
    """
    found: dict[StoredMatrix, torch.Tensor | None] = {}
    for matrix in _in_checkpoint(layout, expert, is_transposed):
        found |= _in_gguf(matrix, gguf) if gguf else {matrix: None}
    return found


def stored_keys(layout: StoredLayout, gguf: GgufLayout | None) -> set[str]:
    """Returns the keys of all the stored weights that a parameter is made of."""
    if not gguf:
        return set(layout.sources)
    return {part.key for name in layout.sources for part in gguf.by_parameter.get(name, ())}


def _in_checkpoint(
    layout: StoredLayout, expert: int | None, is_transposed: bool
) -> Iterator[StoredMatrix]:
    if layout.is_copy:
        yield StoredMatrix(layout.sources[0], expert, is_transposed)
        return
    strips = layout.matrices[expert or 0] if (expert or 0) < len(layout.matrices) else ()
    # Strips cut a parameter's rows. If those are its inputs, no strip meets all of them.
    for strip in () if is_transposed and len(strips) > 1 else strips:
        yield StoredMatrix(strip.tensor, strip.expert, is_transposed != strip.transposed)


def _in_gguf(matrix: StoredMatrix, gguf: GgufLayout) -> dict[StoredMatrix, torch.Tensor | None]:
    found: dict[StoredMatrix, torch.Tensor | None] = {}
    for part in gguf.by_parameter.get(matrix.key, ()):
        for placement in part.placements:
            is_transposed = matrix.is_transposed != placement.transposed
            order = torch.full([placement.shape[not is_transposed]], -1)
            for run in placement.rows if matrix.is_transposed else placement.columns:
                order[as_slice(run.target)] = torch.tensor(run.source)
            if (order >= 0).all():
                expert = matrix.expert if part.is_stack else placement.expert
                is_same = torch.equal(order, torch.arange(part.matrix[not matrix.is_transposed]))
                found[StoredMatrix(part.key, expert, is_transposed)] = None if is_same else order
    return found
