"""Splits a module's name, dotted or flattened, into its block and its role in that block."""

from __future__ import annotations

import re

_LEVEL = re.compile(r"(?:blocks?|layers?|(?<![a-z])h|resnets|attentions|stages?)[._]\d+(?=[._].)")
_SUBLAYER = re.compile(r"block\.\d+\.layer|(ffn|mlp|in|out|emb)[._]layers")  # parts of one block
_NUMBER = re.compile(r"(?<=[._])\d+(?![^._])")


def block_and_role(name: str) -> tuple[str, str]:
    """The block is empty for a module outside any. All experts of a layer have one role."""
    sublayer = _SUBLAYER.search(name)
    levels = _LEVEL.finditer(name, 0, sublayer.end() if sublayer else len(name))
    end = max((level.end() for level in levels), default=-1)
    return name[: max(end, 0)], re.sub(r"experts\.\d+", "experts.*", name[end + 1 :])


def stack_of(block: str) -> str:
    return _NUMBER.sub("*", block)
