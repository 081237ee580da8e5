"""Finds the numbered blocks that a model repeats, and the order in which data passes through them.

Two parsers read block numbers, because they answer different questions. `split_block` takes the
first number of a dotted name, whatever the stack is called: strengths by depth need one sequence of
blocks in any model, and get a base's dotted names. `block_and_role` takes the innermost level that
is named like a block, in flattened names too: `inspect` groups an adapter's own keys, and wants
modules of one role side by side. So `down_blocks.0.attentions.1.proj_in` is in `down_blocks.0` for
the first, and in `down_blocks.0.attentions.1` for the second.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

_LEVEL = re.compile(r"(?:blocks?|layers?|(?<![a-z])h|resnets|attentions|stages?)[._]\d+(?=[._].)")
_SUBLAYER = re.compile(r"block\.\d+\.layer|(ffn|mlp|in|out|emb)[._]layers")  # parts of one block
_NUMBER = re.compile(r"(?<=[._])\d+(?![^._])")


def block_and_role(name: str) -> tuple[str, str]:
    """Splits a module's name, dotted or flattened, into its innermost block and the rest.

    The block is empty for a module outside any. All experts of a layer get the same role.
    """
    sublayer = _SUBLAYER.search(name)
    levels = _LEVEL.finditer(name, 0, sublayer.end() if sublayer else len(name))
    end = max((level.end() for level in levels), default=-1)
    return name[: max(end, 0)], re.sub(r"experts\.\d+", "experts.*", name[end + 1 :])


def stack_of(block: str) -> str:
    """Returns a block's name with `*` for each number, which all blocks of its stack share."""
    return _NUMBER.sub("*", block)


_NUMBERED = re.compile(r"(?:(.*?)\.)??(\d+)\.(.+)")
_STACK_WORDS = re.compile(r"(^|[._])(h|layers?|\w*blocks?|stages?)$|^$")
# Files are often sorted by name, which puts a decoder before its encoder. Earlier is shallower.
_STACK_ORDER = (
    "vision|visual|audio",
    "text_encoder|text_model|cond_stage|conditioner|^t5",
    "encoder",
    "down|input",
    "",
    "mid|single",
    "decoder|up_|output",
)
_AT_THE_INPUT = re.compile(r"emb(?!ed_out)|wte|wpe|shared|stem|patch|_in\b|\bconv\d|\bt_block|ln0")


class Block(NamedTuple):
    """One numbered block, such as number 3 of the stack `model.layers`."""

    stack: str
    number: int

    def __str__(self) -> str:
        return f"{self.stack}.{self.number}".lstrip(".")


def split_block(name: str) -> tuple[Block, str] | None:
    """Splits a dotted name into its first numbered level and the rest. None if it has none."""
    found = _NUMBERED.fullmatch(name)
    return (Block(found[1] or "", int(found[2])), found[3]) if found else None


def natural(name: str) -> list[tuple[str, int]]:
    """Returns a sort key under which block 10 follows block 9."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d{0,18})", name)]


def is_at_the_input(name: str) -> bool:
    """Says whether a weight outside any block comes before the blocks, rather than after them."""
    return bool(_AT_THE_INPUT.search(name))


class BlockOrder:
    """The blocks that some weights' names show, in the order in which data passes through them."""

    def __init__(self, names: Iterable[str]) -> None:
        numbers: dict[str, set[int]] = defaultdict(set)
        real: set[str] = set()
        for block, rest in filter(None, map(split_block, names)):
            numbers[block.stack].add(block.number)
            # `time_embed.0.weight` is a step of one layer, not a block.
            if "." in rest or _STACK_WORDS.search(block.stack):
                real.add(block.stack)
        self._stacks = {s: sorted(numbers[s]) for s in sorted(real, key=_stack_key)}
        self.ordered = [Block(stack, n) for stack, found in self._stacks.items() for n in found]
        self.positions = {block: position for position, block in enumerate(self.ordered)}

    def of(self, name: str) -> Block | None:
        """Returns the block that a weight is in, or None if it is outside any."""
        found = split_block(name)
        return found[0] if found and found[0] in self.positions else None

    def depth(self, name: str) -> float:
        """Returns a weight's depth within its stack, from 0 to 1.

        A lone block is at 0.5. A weight outside any block is at 0 if it comes before them, else at
        1.
        """
        if not (block := self.of(name)):
            return 0.0 if is_at_the_input(name) else 1.0
        first, last = self._stacks[block.stack][0], self._stacks[block.stack][-1]
        return (block.number - first) / (last - first) if last > first else 0.5

    def position(self, name: str) -> int:
        """Returns the index of a weight's block, or an index just before or after all blocks."""
        if block := self.of(name):
            return self.positions[block]
        return -1 if is_at_the_input(name) else len(self.ordered)


def _stack_key(stack: str) -> tuple[int, list[tuple[str, int]]]:
    ranks = (rank for rank, words in enumerate(_STACK_ORDER) if words and re.search(words, stack))
    return next(ranks, _STACK_ORDER.index("")), natural(stack)


def is_in_block(parameter: str) -> bool:
    """Says whether a parameter belongs to a layer of a numbered block, as `h.0.mlp.weight` does.

    It is false for `classifier.0.weight`, whose number counts the steps of a head.
    """
    return bool(re.search(r"\.\d+\.\w+\.", parameter))


def is_numbered(parameter: str) -> bool:
    """Says whether a parameter lies under any number, be it a block's or a step's in a head."""
    return bool(re.search(r"\.\d+\.", parameter))
