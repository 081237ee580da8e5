"""Packs codes of 1 to 8 bits into words, and unpacks them.

compressed-tensors, GPTQ and MLX all store a row as one stream of bits, with the first code in the
lowest bits of the first word. A code may therefore lie across two words.
"""

from __future__ import annotations

import math

from lorafold.deferred import torch

WORD_BITS = 32


def words_for(count: int, bits: int) -> int:
    """Returns the number of words that hold so many codes."""
    return -(-count * bits // WORD_BITS)


def codes_in_whole_words(bits: int) -> int:
    """Returns the least number of codes that fills whole words."""
    return WORD_BITS // math.gcd(WORD_BITS, bits)


def unpack_bits(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """Returns the first `count` codes of each row of words, in a new uint8 tensor."""
    stream = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return stream[:, :count].clone()
    if bits == 4:
        pairs = stream.to(torch.int16)
        codes = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F)
    else:  # eight codes fill `bits` bytes, and are moved apart within one int64
        octets = _padded(_padded(stream, bits).view(len(words), -1, bits), 8)
        codes = octets.view(torch.int64)
        for mask, used, lane in _halvings(bits):
            codes = codes & mask | (codes >> used & mask) << lane
    return codes.view(torch.uint8).view(len(words), -1)[:, :count]


def pack_bits(codes: torch.Tensor, bits: int, dtype: torch.dtype) -> torch.Tensor:
    """Returns each row of uint8 codes as words of a 32-bit type, and fills the last with zeros."""
    height, count = codes.shape
    stream = _padded(codes, WORD_BITS).view(-1)
    if bits == 4:
        pairs = stream.view(torch.int16)
        stream = (pairs >> 4).bitwise_or_(pairs).to(torch.uint8)
    elif bits < 8:
        octets = stream.view(torch.int64)
        for mask, used, lane in reversed(_halvings(bits)):
            octets = octets & mask | (octets >> lane & mask) << used
        stream = octets.view(torch.uint8).view(-1, 8)[:, :bits].contiguous()
    return stream.view(-1).view(dtype).view(height, -1)[:, : words_for(count, bits)]


def centred(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Returns unsigned codes as int8, counted from the middle of their range."""
    return (codes - (1 << bits - 1)).view(torch.int8)


def uncentred(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Undoes `centred`."""
    return codes.view(torch.uint8) + (1 << bits - 1)


def _halvings(bits: int) -> list[tuple[int, int, int]]:
    """Returns three steps that each cut every run of codes in an int64 in two.

    A step has the mask of the lower halves, the bits that a half uses, and the bits that it gets.
    """
    sizes = [(bits * codes, 8 * codes) for codes in (4, 2, 1)]
    return [
        (sum((2**used - 1) << place for place in range(0, 64, 2 * lane)), used, lane)
        for used, lane in sizes
    ]


def _padded(values: torch.Tensor, multiple: int) -> torch.Tensor:
    """Returns a dense tensor whose last axis is filled with zeros up to a multiple."""
    missing = -values.shape[-1] % multiple
    return (torch.nn.functional.pad(values, (0, missing)) if missing else values).contiguous()
