"""Splits and joins the narrow fields that share the bytes of GGUF's blocks.

Every type uses one pattern. In a run of bytes, the lowest bits of each byte hold the first run of
fields, the bits above those hold the second, and so on.
"""

from __future__ import annotations

from lorafold.deferred import torch


def split_fields(stored: torch.Tensor, bits: int, run_bytes: int) -> torch.Tensor:
    """Returns the fields of (blocks, bytes) in order, each in a byte of its own."""
    words, mask = _in_words(_dense(stored), bits, run_bytes)
    runs = words.view(-1, run_bytes // words.itemsize)
    fields = torch.stack([(runs >> shift).bitwise_and_(mask) for shift in range(0, 8, bits)], 1)
    return fields.view(torch.uint8).view(len(stored), -1)


def join_fields(fields: torch.Tensor, bits: int, run_bytes: int, lowest: int = 0) -> torch.Tensor:
    """Undoes `split_fields`, and takes from each byte only that many bits, from `lowest` up."""
    words, mask = _in_words(fields.contiguous(), bits, run_bytes)
    words = (words >> lowest).bitwise_and_(mask) if lowest else words & mask
    first, *others = words.view(-1, 8 // bits, run_bytes // words.itemsize).unbind(1)
    for place, other in enumerate(others, 1):
        first = first.add(other, alpha=1 << place * bits)
    return first.view(torch.uint8).view(len(fields), -1)


def halves_of(stored: torch.Tensor) -> torch.Tensor:
    """Returns the float16 numbers that some columns of bytes hold."""
    return _dense(stored).view(torch.float16)


def joined(*columns: torch.Tensor) -> torch.Tensor:
    """Returns the stored blocks that have the bytes of those tensors side by side."""
    parts = [part.reshape(-1).view(torch.uint8).view(part.shape[0], -1) for part in columns]
    blocks = parts[0].new_empty(parts[0].shape[0], sum(part.shape[1] for part in parts))
    for place, part in zip(blocks.split([part.shape[1] for part in parts], 1), parts, strict=True):
        copy_rows(place, part)
    return blocks


def copy_rows(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Copies short rows to a tensor of the same type, and returns it. Either may have gaps.

    NumPy can take a whole row for one item, which is up to twice as fast as torch's loop over each.
    """
    if not (target.is_cpu and source.is_cpu and target.stride(1) == source.stride(1) == 1):
        return target.copy_(source)
    row = f"V{source.shape[1] * source.itemsize}"
    target.numpy().view(row)[:] = source.numpy().view(row)
    return target


def _dense(stored: torch.Tensor) -> torch.Tensor:
    """Returns a copy that is aligned for any type, which a slice of a single block may not be."""
    return copy_rows(stored.new_empty(stored.shape), stored)


def _in_words(dense: torch.Tensor, bits: int, run_bytes: int) -> tuple[torch.Tensor, int]:
    """Returns the bytes eight at a time if the runs allow it, and the mask of their low bits."""
    flat, mask = dense.view(-1).view(torch.uint8), (1 << bits) - 1
    if run_bytes % 8 or flat.storage_offset() % 8:
        return flat, mask
    return flat.view(torch.int64), mask * 0x0101010101010101
