"""The math that the kinds of OFT share: orthogonal blocks, made from skew-symmetric ones."""

from __future__ import annotations

from collections.abc import Sequence

from lorafold.deferred import torch
from lorafold.linalg.precision import Precision
from lorafold.methods.keys import misshapen_error
from lorafold.methods.matrices import LazyMatrix
from lorafold.storage.tensors import LazyTensor

_LARGEST_BATCHED = 128  # torch's threaded solver can hang on a batch of larger matrices


def require_square_blocks(blocks: LazyTensor) -> tuple[int, int]:
    """Returns the number and the size of a tensor's square blocks, and refuses any other shape."""
    if len(blocks.shape) != 3 or blocks.shape[1] != blocks.shape[2] or not blocks.count:
        raise misshapen_error(blocks, "a stack of square blocks")
    return blocks.shape[0], blocks.shape[1]


def load_whole(tensor: LazyTensor, precision: Precision) -> torch.Tensor:
    """Reads a tensor in its stored shape, and refuses values that are not finite."""
    return LazyMatrix.of(tensor).load(precision).view(tensor.shape)


def within_norm(blocks: torch.Tensor, limit: float, axes: tuple[int, ...]) -> torch.Tensor:
    """Returns the blocks, scaled down wherever their norm over those axes exceeds the limit."""
    norms = torch.linalg.vector_norm(blocks, dim=axes, keepdim=True)
    return blocks * torch.where(norms > limit, limit / norms, 1.0)


def cayley(skew: torch.Tensor) -> torch.Tensor:
    """Returns the rotation (I + Q) (I − Q)⁻¹ for each skew-symmetric block Q."""
    identity = _identity(skew)
    batches = skew.split(len(skew) if skew.shape[-1] <= _LARGEST_BATCHED else 1)
    return torch.cat([torch.linalg.solve(identity - q, identity + q) for q in batches])


def power_series(skew: torch.Tensor, coefficients: Sequence[float]) -> torch.Tensor:
    """Returns I + c₁ Q + c₂ Q² + … for each block Q, given c₁, c₂ and so on."""
    total, power = _identity(skew).expand_as(skew).clone(), skew
    for number, coefficient in enumerate(coefficients):
        power = power @ skew if number else skew
        total.add_(power, alpha=coefficient)
    return total


def mix_columns(weight: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
    """Returns W @ diag(blocks). A single block is repeated as often as W needs."""
    size = blocks.shape[-1]
    grouped = weight.reshape(len(weight), weight.shape[1] // size, size).transpose(0, 1)
    return (grouped @ blocks).transpose(0, 1).reshape(weight.shape)


def mix_rows(weight: torch.Tensor, blocks: torch.Tensor, first_row: int) -> torch.Tensor:
    """Returns some rows of diag(blocks) @ W, given the same rows of W, which begin a block.

    A single block is repeated as often as W needs, and the last is cut where W ends within it.
    """
    size = blocks.shape[-1]
    if missing := -len(weight) % size:
        padded = torch.nn.functional.pad(weight, (0, 0, 0, missing))
        return mix_rows(padded, blocks, first_row)[: len(weight)]
    count = len(weight) // size
    own = blocks if len(blocks) == 1 else blocks.narrow(0, first_row // size, count)
    return (own @ weight.reshape(count, size, weight.shape[1])).view(weight.shape)


def _identity(blocks: torch.Tensor) -> torch.Tensor:
    return torch.eye(blocks.shape[-1], dtype=blocks.dtype, device=blocks.device)
