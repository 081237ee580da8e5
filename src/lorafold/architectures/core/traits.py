"""Describes the shapes and sizes by which a model family is told from its neighbours."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

WIDTH = "h"  # the letter of the hidden size


class PublishedSize(NamedTuple):
    """The widths, such as the hidden size, and the numbers of blocks of one released model."""

    lengths: Mapping[str, int]  # by the letters of `Traits.proportions`
    blocks: Mapping[str, int]  # how many each main stack has, by diffusers' name, in order


def size(blocks: Mapping[str, int], **lengths: int) -> PublishedSize:
    """Builds a `PublishedSize`, as in `size({"blocks": 30}, h=1536)`."""
    return PublishedSize(lengths, blocks)


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The facts about a family, other than its names, that identify it.

    `proportions` maps a regex on a layer's name in diffusers to its rows and columns. Each is a
    multiple of a letter, as in "4h h", or `*` for any length. A letter stands for one length
    throughout a model, so the proportions also hold in tiny and narrowed models.
    """

    proportions: Mapping[str, str] = field(default_factory=dict)
    published: tuple[PublishedSize, ...] = ()
    # Regexes for layers that all its models have. One with others in their place is not of it.
    core: tuple[str, ...] = ()
    # Models that have the family's names in diffusers, but another original layout.
    lookalikes: tuple[PublishedSize, ...] = ()
    # Its names are another family's diffusers names, so only a prefix or a layer of its own tells.
    borrows_names: bool = False

    def measure(self, layer: str, shape: tuple[int, int], lengths: dict[str, int]) -> bool:
        """Adds what a layer shows to `lengths`, and says whether it agrees with what was there."""
        rule = next((r for name, r in self.proportions.items() if re.search(name, layer)), "* *")
        agrees = True
        for term, length in zip(rule.split(), shape, strict=True):
            if term != "*":
                unit, rest = divmod(length, int(term[:-1] or 1))
                agrees &= not rest and lengths.setdefault(term[-1], unit) == unit
        return agrees


# Attention of inner size `a`, and an ungated feed-forward of inner size `m`, as diffusers has them.
ATTENTION = {r"\.(to_[qkv]|add_[qkv]_proj)$": "a h", r"\.to_(out\.0|add_out)$": "h a"}
FEED_FORWARD = {r"\.net\.0\.proj$": "m h", r"\.net\.2$": "h m"}
